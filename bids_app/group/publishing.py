"""Writing of a run's results: tables, maps, figures, the methods text with its references, and the report."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import quote

from bids_app.core.atlases import pack
from bids_app.core.measures import FREE_WATER_MEASURES, BlockSpec
from bids_app.core.runtime.jobs import run_jobs
from bids_app.dataset import files
from bids_app.dataset.images import write_image
from bids_app.group import outputs
from bids_app.group.contract import AnalysisResult
from bids_app.group.features.clusters import WHITE_MATTER_ATLASES
from bids_app.group.study.measurements import StudyFeatures
from bids_app.group.summary.run import format_participant_counts
from bids_app.participant.registry import MODALITIES
from bids_app.report.canvas import render_figure
from bids_app.report.group_page import render_group_report

_MAX_SERIAL_FIGURES = 12  # rendering this many takes less time than starting a worker
_PAPER_PATTERN = re.compile(r"(\w+) et al\. (\d{4})(?:, [^;,]+ \d+:\w+)?")  # captures first author and year
_VOLUME_ATLASES = ("Neuromorphometrics", "Infratentorial", "Nuclei")
_ATLASES_BY_BLOCK_KIND = {
    "volumes": _VOLUME_ATLASES,
    "staging-volumes": _VOLUME_ATLASES,
    "planimetry": ("Infratentorial",),
    "skeleton": WHITE_MATTER_ATLASES,
}


def collect_atlas_sources(specs: Iterable[BlockSpec], atlases: Iterable[str]) -> dict[str, dict[str, str]]:
    """Return the source records, by name, of the bundled atlases that `specs` depend on and of `atlases`."""
    atlas_names = set[str | None](atlases)
    for spec in specs:
        if spec.modality:
            atlas_names |= {*_ATLASES_BY_BLOCK_KIND.get(spec.kind, ()), *MODALITIES[spec.modality].credited_atlases}
        if spec.kind == "bundled":
            atlas_names |= set(_VOLUME_ATLASES if spec.atlas == "parkscan" else [spec.atlas])
        if spec.kind == "roi":
            atlas_names |= {spec.atlas, "Parkinsonism" if spec.measures == FREE_WATER_MEASURES else None}
    return {name: source for name, source in pack.load_atlas_sources().items() if name in atlas_names}


def _split_citation(citation: str) -> dict[str, str]:
    """Return the full references in `citation`, by short citation. One that names no paper is returned whole."""
    papers = {f"{match[1]} {match[2]}": match[0] for match in _PAPER_PATTERN.finditer(citation)}
    return papers or {" ".join(citation.split()[:2]): citation}


def build_atlas_credits(sources: Mapping[str, Mapping[str, str]]) -> AnalysisResult:
    """Return the methods paragraph and references for `sources`, from `collect_atlas_sources`."""
    references_by_source = {source["name"]: _split_citation(source["citation"]) for source in sources.values()}
    source_list = "; ".join(f"{name} ({', '.join(references)})" for name, references in references_by_source.items())
    return AnalysisResult(
        methods=[f"These templates and atlases were used: {source_list}."] if references_by_source else [],
        references={
            citation: reference
            for references in references_by_source.values()
            for citation, reference in references.items()
        },
    )


def list_cited_references(results: Iterable[AnalysisResult]) -> list[str]:
    """List, in alphabetical order, the references that the methods of `results` cite."""
    references = {
        citation: reference
        for result in results
        for citation, reference in result.references.items()
        if citation in " ".join(result.methods)
    }
    return sorted(references.values(), key=str.casefold)


def _write_figures(
    results_directory: Path, results: list[AnalysisResult], nprocs: int
) -> tuple[dict[str, bytes], dict[str, str]]:
    """Render and save the figures. Return, by figure name, the image to embed and the relative URL of the SVG."""
    factories = {name: factory for result in results for name, factory in result.figures.items()}
    worker_count = nprocs if len(factories) > _MAX_SERIAL_FIGURES else 1
    rendered_figures = run_jobs("Figures", render_figure, list(factories.values()), worker_count)
    images = {}
    urls = {}
    for encodings, name in zip(rendered_figures, factories, strict=True):
        if encodings:
            stem = f"figures/{outputs.escape_file_name(name)}"
            for extension in ("png", "svg"):
                files.write_bytes(results_directory / f"{stem}.{extension}", encodings[extension])
            images[name] = encodings.get("webp", encodings["svg"])
            urls[name] = quote(f"{stem}.svg")
    return images, urls


def write_group_outputs(
    results_directory: Path,
    analysis_name: str,
    measurements: StudyFeatures,
    results: list[AnalysisResult],
    notes: list[str],
) -> None:
    """Write the files of `results`, the feature tables, methods.txt and report.html to `results_directory`."""
    for result in results:
        for path, table in result.tables.items():
            outputs.write_described_table(results_directory / f"{path}.tsv", table, result.column_descriptions)
        for path, document in result.documents.items():
            files.write_json(results_directory / f"{path}.json", document)
        for path, image in result.images.items():
            write_image(
                results_directory / f"{path}.nii.gz", image() if callable(image) else image, is_standard_space=True
            )
    outputs.write_feature_tables(results_directory, map(measurements.get_block, measurements.block_specs))

    normative_specs = [spec for result in results if result.model_components for spec in result.model_components.norms]
    atlases = [atlas for result in results for atlas in result.atlases]
    study = measurements.study
    sources = collect_atlas_sources([*measurements.block_specs, *normative_specs], atlases)
    results_with_methods = [result for result in (*results, build_atlas_credits(sources)) if result.methods]
    paragraphs = [" ".join(result.methods) for result in results_with_methods]
    citations = list_cited_references(results_with_methods)
    reference_list = "\n".join(["References", *citations])
    files.write_text(results_directory / "methods.txt", "\n\n".join([*paragraphs, reference_list]) + "\n")
    images, urls = _write_figures(results_directory, results, study.options.nprocs)
    page = render_group_report(
        sections=[(result.section, result.findings) for result in results if result.section],
        pairs=[result.pair_results for result in results],
        images=images,
        paths=urls,
        shared_context={
            "linked": {path.stem for path in study.options.output_dir.glob("sub-*.html")},
            "blocks": study.feature_store.block_specs,
            "has_quality_page": (results_directory / "quality.html").exists(),
        },
        title=f"Study report: {analysis_name}",
        participant_counts=format_participant_counts(study),
        notes=notes,
        methods=paragraphs,
        citations=citations,
        sources=sources,
        simulated=study.is_simulated,
    )
    files.write_text(results_directory / "report.html", page)
