"""The planning, execution and outputs of the pairwise voxelwise tests that TBSS and VBM share."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import sparse

from bids_app.core.imaging.volume import Volume
from bids_app.core.measures import BlockSpec
from bids_app.core.messages import Message
from bids_app.core.runtime.jobs import run_jobs
from bids_app.group.analyses.voxelwise import findings, tables
from bids_app.group.analyses.voxelwise.bootstrap import resample_within_sites
from bids_app.group.analyses.voxelwise.inference import VoxelwiseContrast, run_tfce_test
from bids_app.group.analyses.voxelwise.tables import ContrastKey, VoxelwiseMethod, VoxelwiseMetric
from bids_app.group.analysis import PermutationOptions
from bids_app.group.confounds import get_regression_skip_reason, merge_skip_notes
from bids_app.group.contract import PAIR_COLUMNS, AnalysisPlan, AnalysisResult
from bids_app.group.features.sets import FeatureSet
from bids_app.group.features.voxel_set import VoxelSet
from bids_app.group.outputs import escape_file_name
from bids_app.group.permutations import list_permutation_count_notes
from bids_app.group.study.measurements import StudyFeatures
from bids_app.group.study.study import Study
from bids_app.report.brains import find_separated_peaks, plot_statistical_maps
from bids_app.report.display_names import to_upper_first
from bids_app.report.group_page import FigureFactory, ReportSection
from bids_app.stats.effects import impute_group_means
from bids_app.stats.metrics import ALPHA
from bids_app.stats.variables import add_age_squared, encode_variables

type GroupPairs = list[tuple[str, str]]
type SignificanceMap = tuple[VoxelSet, np.ndarray, pd.DataFrame]  # tested voxels, thresholded t values, clusters


def plot_cluster_slices(significance_maps: Mapping[str, SignificanceMap]) -> Figure:
    """Plot one row per metric, sliced through the peaks of two clusters, since fixed slices could miss a small one.

    The clusters are the largest in each direction, or else the two largest. A single cluster gets a second set of
    slices far from its peak.
    """
    maps = {}
    for metric_name, (voxels, t_values, clusters) in significance_maps.items():
        by_size = clusters.sort_values("size", ascending=False, kind="stable")
        top_clusters = by_size.iloc[np.argsort(by_size["direction"].duplicated(), kind="stable")[:2]]
        image = voxels.to_volume(t_values)
        peaks = find_separated_peaks(image, [(row.x, row.y, row.z) for row in top_clusters.itertuples()])
        maps[to_upper_first(metric_name)] = (image, peaks)
    return plot_statistical_maps(maps, "t")


@dataclass(frozen=True, eq=False)
class _VoxelwiseJob:
    features: FeatureSet
    adjacency: sparse.csr_array
    is_group_b: np.ndarray
    covariates: pd.DataFrame
    sites: np.ndarray
    seed: int


def _merge_skip_reasons(
    method: VoxelwiseMethod, skip_reasons: Mapping[tuple[str, str], Message | None]
) -> list[Message]:
    return merge_skip_notes(
        [(pair, method.name, reason) for pair, reason in skip_reasons.items() if reason], "compared"
    )


def plan_voxelwise_analysis(
    method: VoxelwiseMethod,
    study: Study,
    baseline_groups: pd.Series,
    blocks: Sequence[BlockSpec],
    permutation_count: int,
    run: Callable[[GroupPairs, StudyFeatures], AnalysisResult],
) -> AnalysisPlan:
    """Plan to call `run` on every pair of groups that has enough participants in `baseline_groups`."""
    if baseline_groups.empty:
        note = Message(
            "voxelwise_without_scans", t"{method.name} was skipped: there are no usable {method.scan_description}."
        )
        return AnalysisPlan(notes=[note])
    if not permutation_count:
        note = Message("voxelwise_without_permutations", t"{method.name} was skipped: it needs --permutations.")
        return AnalysisPlan(notes=[note])
    covariates = study.get_covariates((method.modality,))
    skip_reasons = {}
    notes = list(covariates.notes)
    steps = []
    for pair in combinations(study.groups, 2):
        labels = baseline_groups[baseline_groups.isin(pair)]
        skip_reasons[pair] = get_regression_skip_reason(pair, labels, covariates.table)
        if not skip_reasons[pair]:
            steps.append(f"{method.name} compares {' and '.join(pair)} in {len(labels)} people.")
    pairs = [pair for pair, reason in skip_reasons.items() if not reason]
    notes += _merge_skip_reasons(method, skip_reasons)
    if not pairs:
        return AnalysisPlan(notes=notes)
    test_count = len(pairs) * len(method.metric_display_names)
    notes += list_permutation_count_notes(method.name, permutation_count, test_count)
    return AnalysisPlan(run=partial(run, pairs), blocks=blocks, notes=notes, steps=steps)


def _compute_contrast(job: _VoxelwiseJob, resample_count: int, extent_exponent: float) -> VoxelwiseContrast:
    resamples = resample_within_sites(job.sites, resample_count, np.random.default_rng(job.seed))
    terms = impute_group_means(encode_variables(add_age_squared(job.covariates)), job.is_group_b)
    design = job.features.build_design(pd.DataFrame(terms, job.covariates.index))
    return run_tfce_test(design, job.is_group_b, resamples, job.adjacency, extent_exponent)


def _build_figure_factories(
    method: VoxelwiseMethod,
    clusters: pd.DataFrame,
    contrasts: Mapping[ContrastKey, VoxelwiseContrast],
    metrics: Mapping[str, VoxelwiseMetric],
) -> dict[str, FigureFactory]:
    """Return a figure factory for each pair that has a significant cluster."""
    maps_by_figure: dict[str, dict[str, SignificanceMap]] = defaultdict(dict)
    for (group_a, group_b, metric), rows in clusters.groupby([*PAIR_COLUMNS, "metric"], sort=False):
        contrast = contrasts[group_a, group_b, metric]
        significance_map = metrics[metric].cluster_finder.voxels, contrast.t_values * (contrast.p_fwe < ALPHA), rows
        maps_by_figure[f"{method.name.lower()}_{group_a}_{group_b}"][method.metric_display_names[metric]] = (
            significance_map
        )
    return {name: partial(plot_cluster_slices, maps) for name, maps in maps_by_figure.items()}


def _build_image_factories(
    directory: str, contrasts: Mapping[ContrastKey, VoxelwiseContrast], metrics: Mapping[str, VoxelwiseMetric]
) -> dict[str, Callable[[], Volume]]:
    """Return a factory for each statistical map, by path. P-values are stored as 1 - p, so the background is 0."""
    images: dict[str, Callable[[], Volume]] = {}
    for (group_a, group_b, metric), contrast in contrasts.items():
        stem = f"{directory}/{escape_file_name(group_a)}_vs_{escape_file_name(group_b)}_{escape_file_name(metric)}"
        for name, values in (("t", contrast.t_values), ("tfce", contrast.tfce_scores), ("1-pfwe", 1 - contrast.p_fwe)):
            images[f"{stem}_{name}"] = partial(metrics[metric].cluster_finder.voxels.to_volume, values)
    return images


def run_voxelwise_comparisons(
    method: VoxelwiseMethod,
    study: Study,
    pairs: GroupPairs,
    metrics: Mapping[str, VoxelwiseMetric],
    options: PermutationOptions,
) -> tuple[AnalysisResult, dict[ContrastKey, VoxelwiseContrast]]:
    """Test each of `pairs` in each of `metrics`. Return the outputs, and each test's contrast."""
    covariates = study.get_covariates((method.modality,)).table
    sites = study.records.get_sites((method.modality,)).fillna("")
    jobs = {}
    skip_reasons = {}
    for pair in pairs:
        for name, metric in metrics.items():
            baseline_groups = study.records.get_baseline_groups(metric.block.visits)
            labels = baseline_groups[baseline_groups.isin(pair)]
            # Check again, because the block excludes participants who lack most of the voxels.
            if reason := get_regression_skip_reason(pair, labels, covariates):
                skip_reasons[pair] = reason
                continue
            jobs[*pair, name] = _VoxelwiseJob(
                features=FeatureSet((metric.block,)).drop_weight_mappers(),
                adjacency=metric.cluster_finder.adjacency,
                is_group_b=(labels == pair[1]).to_numpy(),
                covariates=covariates.loc[labels.index],
                sites=sites[labels.index].to_numpy(str),
                seed=options.derive_seed(pair),
            )
    notes = _merge_skip_reasons(method, skip_reasons)
    if not jobs:
        return AnalysisResult(notes=notes), {}

    compute_contrast = partial(
        _compute_contrast, resample_count=options.permutations, extent_exponent=method.extent_exponent
    )
    working_bytes = max(job.features.working_bytes for job in jobs.values())
    results = list(run_jobs(method.name, compute_contrast, list(jobs.values()), options.nprocs, working_bytes))
    contrasts = dict(zip(jobs, results, strict=True))
    group_sizes = {key: np.bincount(job.is_group_b) for key, job in jobs.items()}
    summary, clusters = tables.build_voxelwise_tables(contrasts, group_sizes, metrics, options.permutations)
    directory = method.name.lower()
    summary_view = findings.format_voxelwise_summary(method, summary)
    used_covariates = [((method.modality,), job.covariates) for job in jobs.values()]
    within_sites = any(len(set(job.sites)) > 1 for job in jobs.values())
    context = {
        "method": method,
        "directory": directory,
        "summary": summary_view,
        "clusters": findings.format_cluster_table(method, clusters),
    }
    result = AnalysisResult(
        tables={f"{directory}/summary": summary, f"{directory}/clusters": clusters},
        column_descriptions=tables.VOXELWISE_COLUMN_DESCRIPTIONS,
        images=_build_image_factories(directory, contrasts, metrics),
        figures=_build_figure_factories(method, clusters, contrasts, metrics),
        findings=list(findings.build_voxelwise_findings(method, summary_view, clusters)),
        pair_results=findings.build_voxelwise_pair_results(method, summary_view),
        section=ReportSection(
            directory, method.title, Path(__file__).with_name("section.html"), context, method.introduction
        ),
        methods=findings.describe_voxelwise_methods(
            method, summary["metric"], options.permutations, used_covariates, within_sites
        ),
        atlases=method.atlases,
        references=findings.VOXELWISE_REFERENCES,
        notes=notes,
    )
    return result, contrasts
