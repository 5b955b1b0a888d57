"""Entry points of VBM, which compares each pair of groups in smoothed grey matter and cortical thickness."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from bids_app.core.atlases import pack
from bids_app.core.measures import BlockSpec
from bids_app.core.messages import Message
from bids_app.core.runtime.jobs import run_jobs
from bids_app.dataset.saved_scan import ScanDerivatives
from bids_app.group.analyses.voxelwise.analysis import VbmOptions
from bids_app.group.analyses.voxelwise.comparison import GroupPairs, plan_voxelwise_analysis, run_voxelwise_comparisons
from bids_app.group.analyses.voxelwise.inference import VOLUME_EXTENT_EXPONENT, VoxelwiseContrast
from bids_app.group.analyses.voxelwise.tables import ContrastKey, VoxelwiseMethod, VoxelwiseMetric
from bids_app.group.contract import AnalysisPlan, AnalysisResult
from bids_app.group.features import smoothed
from bids_app.group.features.clusters import GREY_MATTER_ATLASES, ClusterFinder
from bids_app.group.features.sets import MIN_OBSERVED_FRACTION, FeatureBlock
from bids_app.group.features.specs import build_imaging_block_specs
from bids_app.group.features.voxel_set import VoxelSet
from bids_app.group.study.measurements import StudyFeatures
from bids_app.group.study.study import Study
from bids_app.participant.anat.modality import T1W
from bids_app.stats.metrics import ALPHA

VBM_METHOD = VoxelwiseMethod(
    name="VBM",
    modality=T1W.name,
    scan_description="T1w scans",
    domain_description="at each voxel",
    extent_exponent=VOLUME_EXTENT_EXPONENT,
    metric_display_names={"gm": "grey matter", "thickness": "cortical thickness"},
    title="Where grey matter differs",
    introduction="Voxel-based morphometry (VBM) compares the groups at each voxel of smoothed grey matter and cortex.",
    atlases=GREY_MATTER_ATLASES,
)
_MAX_UNREPORTED_MISSING_FRACTION = 0.02  # of the tested voxels
_MAX_LEGACY_ATLAS_VERSION = 2  # of the stage "tissues"; the Infratentorial atlas changed with the next
_REGION_COLUMN_DESCRIPTIONS = {
    "share": "Of the region's tested voxels, those that differ in this direction with p_fwe under 0.05",
    "mean_t": "Over all of the region's tested voxels",
}


def select_vbm_baseline_scans(study: Study) -> pd.Series:
    """Return each participant's group, indexed by their first usable T1w scan that has the maps."""
    records = study.records
    return records.get_baseline_groups(
        records.derivatives.select_visits_with_maps(
            T1W.name, tuple(VBM_METHOD.metric_display_names), records.get_scans(T1W.name).index
        )
    )


def _smooth_scan_maps(scan: ScanDerivatives, fwhm_mm: float) -> list[np.ndarray]:
    return [
        smoothed.compute_smoothed_vector(scan.read_masked_standard_map(measure), measure, fwhm_mm)
        for measure in VBM_METHOD.metric_display_names
    ]


def _load_metrics(study: Study, options: VbmOptions) -> tuple[dict[str, VoxelwiseMetric], list[Message]]:
    """Read and smooth the baseline maps. Also return notes on the scans that have missing voxels."""
    visits = select_vbm_baseline_scans(study).index
    brain_voxels = VoxelSet(smoothed.get_downsampled_brain_mask())
    scans = [study.records.derivatives.get_scan(T1W.name, visit) for visit in visits]
    rows = list(run_jobs("Smoothing", partial(_smooth_scan_maps, fwhm_mm=options.vbm_fwhm), scans, options.nprocs))
    is_legacy = study.records.derivatives.get_method_versions()["tissues"] <= _MAX_LEGACY_ATLAS_VERSION
    legacy_atlases = [pack.load_legacy_infratentorial_atlas()] if is_legacy else []
    metrics = {}
    notes = []
    for measure, vectors in zip(VBM_METHOD.metric_display_names, zip(*rows, strict=True), strict=True):
        values = np.array(vectors, np.float32)
        metric_name = VBM_METHOD.metric_display_names[measure]
        is_tested = smoothed.select_testable_voxels(values, measure)
        if not is_tested.any():
            notes.append(
                Message(
                    "vbm_without_common_voxels",
                    t"VBM of {metric_name} was skipped: the scans have no voxel of it in common.",
                )
            )
            continue
        missing_fractions = pd.Series(np.isnan(values[:, is_tested]).mean(1), visits)
        is_incomplete = missing_fractions > _MAX_UNREPORTED_MISSING_FRACTION
        incomplete_scans = [
            f"{visit[0]} ({fraction:.0%})" for visit, fraction in missing_fractions[is_incomplete].items()
        ]
        if incomplete_scans:
            notes.append(
                Message(
                    "vbm_voxels_missing",
                    t"Missing part of VBM's {metric_name}, which is imputed or, if over half, excludes the "
                    t"participant: {incomplete_scans:list30}.",
                )
            )
        keep_mask = (missing_fractions <= 1 - MIN_OBSERVED_FRACTION).to_numpy()
        spec = BlockSpec(f"vbm-{measure}", "smoothed", (measure,))
        block = FeatureBlock(
            spec, values[np.ix_(keep_mask, is_tested)], visits[keep_mask], pd.RangeIndex(is_tested.sum())
        )
        cluster_finder = ClusterFinder(
            brain_voxels.select_subset(is_tested), list(study.atlases.values()), VBM_METHOD.atlases, legacy_atlases
        )
        metrics[measure] = VoxelwiseMetric(block, cluster_finder)
    return metrics, notes


def _iter_region_tables(
    contrasts: Mapping[ContrastKey, VoxelwiseContrast], metrics: Mapping[str, VoxelwiseMetric]
) -> Iterator[pd.DataFrame]:
    """Yield the significant fraction of each region, per test and direction, since a cluster can span many regions."""
    for (group_a, group_b, measure), contrast in contrasts.items():
        for direction, sign in (("lower", -1), ("higher", 1)):
            is_significant = (contrast.p_fwe < ALPHA) & (sign * contrast.t_values > 0)
            voxels = pd.DataFrame(
                {
                    "region": metrics[measure].cluster_finder.region_names,
                    "is_significant": is_significant,
                    "t": contrast.t_values,
                }
            )
            table = voxels.groupby("region").agg(
                size=("is_significant", "sum"), share=("is_significant", "mean"), mean_t=("t", "mean")
            )
            table = table[table["size"] > 0].sort_values("mean_t", ascending=sign < 0).reset_index()
            keys = {"metric": measure, "group_a": group_a, "group_b": group_b, "direction": direction}
            yield table.assign(**keys)[[*keys, *table.columns]]


def run_vbm_analysis(pairs: GroupPairs, measurements: StudyFeatures, options: VbmOptions) -> AnalysisResult:
    metrics, notes = _load_metrics(measurements.study, options)
    result, contrasts = run_voxelwise_comparisons(VBM_METHOD, measurements.study, pairs, metrics, options)
    if not contrasts:
        return AnalysisResult(notes=[*notes, *result.notes])
    tables = {**result.tables, "vbm/regions": pd.concat(_iter_region_tables(contrasts, metrics), ignore_index=True)}
    preprocessing_sentence = (
        "For voxel-based morphometry, modulated grey matter and cortical thickness were smoothed by "
        f"{options.vbm_fwhm:g} mm FWHM, the latter within the cortex, and sampled every "
        f"{smoothed.SMOOTHED_SPACING_MM:g} mm."
    )
    return replace(
        result,
        tables=tables,
        column_descriptions={**result.column_descriptions, **_REGION_COLUMN_DESCRIPTIONS},
        methods=[preprocessing_sentence, *result.methods],
        notes=[*notes, *result.notes],
    )


def plan_vbm_analysis(study: Study, options: VbmOptions) -> AnalysisPlan:
    # Requesting the regional means of the same maps adds any study template, and their methods and credits.
    blocks = [build_imaging_block_specs(())[f"{measure}-roi"] for measure in VBM_METHOD.metric_display_names]
    return plan_voxelwise_analysis(
        VBM_METHOD,
        study,
        select_vbm_baseline_scans(study),
        blocks,
        options.permutations,
        partial(run_vbm_analysis, options=options),
    )
