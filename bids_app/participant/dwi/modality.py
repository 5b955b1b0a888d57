"""The record of the diffusion modality."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bids_app.core.formatting import join_with_and
from bids_app.core.measures import DIFFUSION_DEFINITION, FREE_WATER_MEASURES, BlockSpec
from bids_app.core.messages import Message
from bids_app.dataset.query import ScanQuery
from bids_app.participant.anat.modality import T1W
from bids_app.participant.modality import (
    FeatureSetCatalog,
    InputCheck,
    Modality,
    StatusesByModality,
    StatusFields,
    TemplateSupport,
)
from bids_app.report.captions import ORIENTATION_CAPTION, FigureCaption

if TYPE_CHECKING:
    import pandas as pd

    from bids_app.participant.jobs import ScanJob
    from bids_app.participant.options import QualityOptions, ScanOptions

DIFFUSION_ATLASES = ("Eve", "JHU", "Nuclei", "Parkinsonism")
PREPROCESSED_DWI_ROLE = "desc-preproc_dwi"
# Every image that may serve to correct distortion.
FIELDMAP_QUERY = ScanQuery(
    "field map",
    ("fmap", "dwi"),
    ("epi", "sbref", "fieldmap", "phasediff", "phase1", "phase2", "magnitude", "magnitude1", "magnitude2"),
)
_DISTORTION_PHRASES = {
    "reverse": "corrected from opposite phase encodings",
    "fieldmap": "corrected from a field map",
    "t1w": "corrected against the T1w",
    "none": "not corrected",
}
_CAPTIONS = {
    "overlays_dwi": FigureCaption(
        "Whole brain",
        "The red line should hold the whole brain. The corpus callosum should be red and the internal capsule blue. "
        f"The orange lines should lie on the bright tracts. {ORIENTATION_CAPTION}",
        "The first rows show the unweighted image, fractional anisotropy by direction, and that anisotropy warped to "
        "the template. ",
    ),
    "brainstem_dwi": FigureCaption(
        "Brainstem and nuclei",
        "These regions are averaged on the template. The peduncles should lie on bright anisotropy, and no outline "
        "should reach far into fluid, which is white in the second row. Each bar is 10 mm.",
    ),
    "motion_dwi": FigureCaption(
        "Motion",
        "This shows motion and artefacts, volume by volume. Dashed lines are limits, and any striped volume is red.",
    ),
}
_FEATURE_SETS = FeatureSetCatalog(
    measures_by_prefix={
        "dti": ("fa", "md"),
        "fa": ("fa",),
        "md": ("md",),
        "ad": ("ad",),
        "rd": ("rd",),
        "fw": FREE_WATER_MEASURES,
    },
    atlases=DIFFUSION_ATLASES,
    special_blocks=tuple(BlockSpec(f"skeleton-{metric}", "skeleton", (metric,)) for metric in ("fa", "md", "ad", "rd")),
    default_sets=("dti-roi", "fw-roi"),
    additional_sets=(
        "ad-roi",
        "rd-roi",
        *(f"{prefix}-{atlas}" for atlas in DIFFUSION_ATLASES[1:] for prefix in ("dti", "ad", "rd", "fw")),
    ),
    normative_sets=("dti-roi", "fw-roi"),
    user_atlas_prefixes=("dti",),
)


def _list_input_files(job: ScanJob) -> list[Path]:
    from bids_app.participant.dwi.preflight import list_dwi_input_files

    return list_dwi_input_files(job)


def _check_inputs(job: ScanJob) -> InputCheck:
    from bids_app.participant.dwi.preflight import check_dwi_inputs

    return check_dwi_inputs(job)


def _run_stage(job: ScanJob, visit_statuses: StatusesByModality, temporary_directory: Path) -> StatusFields:
    from bids_app.participant.dwi.stage import run_dwi_stage

    return run_dwi_stage(job, visit_statuses.get(T1W.name), temporary_directory)


def _load_template_support() -> TemplateSupport:
    from bids_app.participant.dwi.template import DWI_TEMPLATE_SUPPORT

    return DWI_TEMPLATE_SUPPORT


def _get_settings(options: ScanOptions) -> dict[str, Any]:
    if options.derivatives:
        return {"b0_threshold": options.b0_threshold, "derivatives": "qsiprep"}
    settings = {"b0_threshold": options.b0_threshold, "distortion": options.distortion}
    if options.denoise == "none":  # the default is omitted, so that outputs without this setting are reused
        settings["denoise"] = "none"
    return settings


def _list_required_outputs(options: ScanOptions) -> list[str]:
    """Return the role of the preprocessed series if `options` requests it. QSIPrep's series is never copied."""
    return [f"{PREPROCESSED_DWI_ROLE}.nii.gz"] if options.save_preprocessed and not options.derivatives else []


def _list_borrowed_stages(protocol: Mapping[str, Any]) -> list[str]:
    return ["tissues"] if protocol.get("distortion") == "t1w" else []


def _describe_methods(stages: set[str], protocols: Sequence[Mapping[str, str]]) -> Iterator[str]:
    from bids_app.core.atlases.pack import TEMPLATE_SPACE

    distortion_counts = Counter(protocol.get("distortion", "none") for protocol in protocols)
    if "qsiprep" in distortion_counts:
        yield "Diffusion series were preprocessed with QSIPrep."
    else:
        yield "Diffusion series were corrected for motion and eddy currents, and outlier slices were left out."
        if denoised_count := sum(protocol.get("denoising") == "mppca" for protocol in protocols):
            yield (
                f"Noise was removed by MP-PCA (Veraart 2016) in {denoised_count} of the {len(protocols)} series that "
                "were used."
            )
        phrases = (
            _DISTORTION_PHRASES[method] + (f" in {count} series" if len(distortion_counts) > 1 else "")
            for method, count in distortion_counts.most_common()
        )
        yield f"Susceptibility distortion was {join_with_and(phrases)}."
    yield (
        "Tensors were fitted by non-linear least squares through DIPY (Garyfallidis 2014), and registered to "
        f"{TEMPLATE_SPACE} by fractional anisotropy (FA) and mean diffusivity (MD)."
    )


def _list_exclusion_criteria(options: QualityOptions) -> Iterator[str]:
    yield f"a diffusion series moved over {options.qc_step_mm:g} mm between volumes"
    yield f"it had over {options.qc_striped_volumes} striped volumes"


def _list_study_notes(scans: pd.DataFrame) -> Iterator[Message]:
    void_volumes = scans.reindex(columns=["void_volume"])["void_volume"]
    if visits := void_volumes.index[void_volumes > 0].tolist():
        yield Message(
            "study_has_signal_voids", t"Part of the brain has no diffusion signal, and is missing, in: {visits:list12}."
        )


DIFFUSION = Modality(
    definition=DIFFUSION_DEFINITION,
    check_inputs=_check_inputs,
    run=_run_stage,
    auxiliary_queries=(T1W.query, FIELDMAP_QUERY),
    list_input_files=_list_input_files,
    get_settings=_get_settings,
    list_required_outputs=_list_required_outputs,
    list_borrowed_stages=_list_borrowed_stages,
    captions=_CAPTIONS,
    feature_sets=_FEATURE_SETS,
    load_template_support=_load_template_support,
    credited_atlases=("FA", "intracranial", "priors"),
    methods_subject="Diffusion series",
    describe_methods=_describe_methods,
    references={
        "Garyfallidis 2014": "Garyfallidis et al. 2014, Frontiers in Neuroinformatics 8:8",
        "Veraart 2016": "Veraart et al. 2016, NeuroImage 142:394",
    },
    list_exclusion_criteria=_list_exclusion_criteria,
    list_study_notes=_list_study_notes,
)
