"""Construction of a study's own templates, and remeasurement of its scans after registration to them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from bids_app.core.atlases import pack
from bids_app.core.atlases.regional import RegionalMeasure
from bids_app.core.errors import DataError
from bids_app.core.imaging.deformable import RegistrationLevel
from bids_app.core.imaging.template import StudyTemplate, TemplateSubject, find_medoid_index
from bids_app.core.messages import Message
from bids_app.core.runtime.jobs import run_jobs
from bids_app.dataset.layout import VisitId
from bids_app.dataset.participant_derivatives import ParticipantDerivatives
from bids_app.dataset.saved_scan import ScanDerivatives, get_standard_map_role
from bids_app.dataset.scan_outputs import ScanOutputWriter
from bids_app.dataset.status import ProcessingStatus, read_regional_table
from bids_app.participant.modality import TemplateSupport
from bids_app.participant.registry import MODALITIES

MAX_TEMPLATE_SCANS = 100  # More scans would not sharpen the mean.
_MIN_TEMPLATE_SCANS = 3
_REGISTRATION_BYTES = 700_000_000  # the memory of one job
_LEVEL_COUNT_BY_ITERATION = (0, 1, 2)  # of the modality's registration levels
_DISPLACEMENT_POINT_STRIDE = 10  # gives about 5,000 intracranial points
# A representative scan must have at least this fraction of the coverage at this percentile of the cohort.
_MIN_RELATIVE_COVERAGE = 0.95
_REFERENCE_COVERAGE_PERCENTILE = 90


def get_template_support(modality: str) -> TemplateSupport:
    """Return the template support of `modality`. Raises `ValueError` if its record has none."""
    load_support = MODALITIES[modality].load_template_support
    if load_support is None:
        raise ValueError(f"modality {modality!r} has a measure with uses_study_template, but no load_template_support")
    return load_support()


def read_template_subject(scan: ScanDerivatives) -> TemplateSubject:
    """Read the images by which `scan` is registered to a study's template."""
    return get_template_support(scan.modality).read_subject(scan)


def _resample_scan(scan: ScanDerivatives, template: StudyTemplate, levels: list[RegistrationLevel]) -> np.ndarray:
    return template.resample_subject(read_template_subject(scan), levels)


def _read_displacement_and_coverage(scan: ScanDerivatives) -> tuple[np.ndarray, float]:
    """Return the displacements from standard space, and the covered voxel count, or 0 if `scan` is ineligible."""
    can_represent_study = get_template_support(scan.modality).can_represent_study
    is_eligible = can_represent_study is None or can_represent_study(scan)
    points = pack.load_intracranial_points()[:, ::_DISPLACEMENT_POINT_STRIDE]
    return scan.read_warp().compute_displacement(points), scan.read_standard_map("coverage").data.sum() * is_eligible


def _find_representative_index(scans: list[ScanDerivatives], title: str, nprocs: int) -> int:
    """Return the index of the scan whose warp is the medoid, among those of `scans` that have nearly full coverage."""
    displacements, coverages = zip(*run_jobs(title, _read_displacement_and_coverage, scans, nprocs), strict=True)
    min_coverage = _MIN_RELATIVE_COVERAGE * np.percentile(coverages, _REFERENCE_COVERAGE_PERCENTILE)
    candidate_indices = np.flatnonzero(np.array(coverages) >= min_coverage)
    return int(candidate_indices[find_medoid_index(np.array(displacements)[candidate_indices])])


def build_study_template(
    kind: str, derivatives: ParticipantDerivatives, modality: str, visits: pd.Index, nprocs: int
) -> tuple[StudyTemplate, pd.Index]:
    """Build a template from the `modality` scans of `visits`, and return it with the visits that contributed.

    If `kind` is "representative", the template is a single scan. If it is "study", the template is the iterated mean
    of at most `MAX_TEMPLATE_SCANS` scans.

    Raises
    ------
    DataError
        If there are too few `visits`.
    """
    if len(visits) < _MIN_TEMPLATE_SCANS:
        raise DataError(
            f"only {len(visits)} {modality} scans are in no validation set, and a template needs "
            f"{_MIN_TEMPLATE_SCANS}; use --matching all, --split-column or --template mni"
        )
    levels = get_template_support(modality).levels
    grid = pack.load_t1w_template().grid.with_spacing(levels[-1].spacing_mm)
    title = f"Template ({modality})"
    if kind == "representative":
        scans = [derivatives.get_scan(modality, visit) for visit in visits]
        index = _find_representative_index(scans, title, nprocs)
        return StudyTemplate.from_subject(read_template_subject(scans[index]), grid), visits[[index]]
    visits = visits[np.unique(np.linspace(0, len(visits) - 1, MAX_TEMPLATE_SCANS).round().astype(int))]
    scans = [derivatives.get_scan(modality, visit) for visit in visits]
    template = StudyTemplate.create_empty(grid)
    for level_count in _LEVEL_COUNT_BY_ITERATION:
        resample_scan = partial(_resample_scan, template=template, levels=levels[:level_count])
        template = template.average_subjects(run_jobs(title, resample_scan, scans, nprocs, _REGISTRATION_BYTES))
    return template, visits


def _restore_measure(atlas: str, region: str, measure: str, value: float, reason: str | float) -> RegionalMeasure:
    """Rebuild a row of a stored regional table, whose `reason` is NaN if it has none."""
    message = Message("measure_reason_stored", t"{reason}") if isinstance(reason, str) else None
    return RegionalMeasure(atlas, region, measure, value, message)


def _remeasure_scan(
    job: tuple[str, ScanDerivatives], template: StudyTemplate, scratch_directory: Path
) -> ProcessingStatus:
    """Write the outputs that depend on the warp to `scratch_directory`, and return a status that refers to them."""
    stem, scan = job
    support = get_template_support(scan.modality)
    subject = support.read_subject(scan)
    warp = template.compose_subject_warp(template.register_subject(subject, support.levels))
    maps, new_rows = support.remeasure(scan, subject, warp)
    writer = ScanOutputWriter(scratch_directory, scratch_directory / scan.modality, stem, pack.OUTPUT_GRID)
    for measure, image in maps.items():
        writer.write_standard_image(get_standard_map_role(measure), image)
    writer.write_transform_to_standard(scan.native_space, warp, spacing_mm=2)
    new_rows_by_key = {(row.atlas, row.region, row.measure): row for row in new_rows}
    stored_rows = read_regional_table(scan.output_directory, scan.status).itertuples(index=False)
    role = next(name for name in scan.status.outputs if name.endswith("_stats.tsv")).removesuffix(".tsv")
    writer.write_measures(role, [new_rows_by_key.get(tuple(row[:3])) or _restore_measure(*row) for row in stored_rows])
    return scan.status.model_copy(update={"outputs": scan.status.outputs | writer.written_paths})


def measure_with_template(
    derivatives: ParticipantDerivatives,
    modality: str,
    visits: pd.Index,
    template: StudyTemplate,
    scratch_directory: Path,
    nprocs: int,
) -> ParticipantDerivatives:
    """Register the `modality` scans of `visits` to `template`, and recompute their warps, maps and regional means.

    The result is a copy of `derivatives` that refers to the new files, which are in `scratch_directory`.
    """
    jobs = [(str(VisitId(*visit)), derivatives.get_scan(modality, visit)) for visit in visits]
    remeasure_scan = partial(_remeasure_scan, template=template, scratch_directory=scratch_directory)
    statuses = run_jobs(f"Aligning ({modality})", remeasure_scan, jobs, nprocs, _REGISTRATION_BYTES)
    new_statuses = {
        (participant_id, session_id, modality): status
        for status, (participant_id, session_id) in zip(statuses, visits, strict=True)
    }
    return replace(derivatives, statuses=derivatives.statuses | new_statuses)
