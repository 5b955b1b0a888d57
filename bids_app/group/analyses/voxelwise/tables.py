"""The definition of a voxelwise method, and its output tables of tests and clusters."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_app.group.analyses.voxelwise.inference import VoxelwiseContrast
from bids_app.group.features.clusters import CLUSTER_COLUMNS, ClusterFinder
from bids_app.group.features.sets import FeatureBlock
from bids_app.group.permutations import describe_bound_column
from bids_app.stats.metrics import ALPHA, apply_holm_correction_to_bounds, is_at_permutation_floor

type ContrastKey = tuple[str, str, str]  # (group_a, group_b, metric)


@dataclass(frozen=True, kw_only=True)
class VoxelwiseMethod:
    """The settings and the wording that distinguish TBSS from VBM."""

    name: str  # its lower-case form names the output directory
    modality: str
    scan_description: str  # as in "there are no usable diffusion scans"
    domain_description: str  # as in "groups were compared on the skeleton"
    extent_exponent: float  # of TFCE
    metric_display_names: Mapping[str, str]  # in the form used within a sentence
    title: str  # of its section in the report
    introduction: str  # the sentence that opens that section
    atlases: tuple[str, ...]  # the bundled atlases that label its clusters


@dataclass(frozen=True, eq=False)
class VoxelwiseMetric:
    """One metric's values at the tested voxels."""

    block: FeatureBlock
    cluster_finder: ClusterFinder  # whose voxels are the block's columns


VOXELWISE_COLUMN_DESCRIPTIONS = CLUSTER_COLUMNS | {
    "direction": "Whether group_b is lower or higher than group_a",
    "p_fwe": "Corrected over the voxels and both directions, but not over metrics or pairs",
    "p_holm": "The minimum p_fwe of each test, corrected by Holm's method over all the tests",
    "permutations": "The number of bootstrap resamples",
    **describe_bound_column("p_fwe"),
    **describe_bound_column("p_holm"),
}


def build_voxelwise_tables(
    contrasts: Mapping[ContrastKey, VoxelwiseContrast],
    group_sizes: Mapping[ContrastKey, np.ndarray],
    metrics: Mapping[str, VoxelwiseMetric],
    permutation_count: int,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the table of tests and the table of significant clusters. `group_sizes` holds each test's (n_a, n_b)."""
    rows = []
    cluster_tables = []
    for (group_a, group_b, metric), contrast in contrasts.items():
        keys = {"metric": metric, "group_a": group_a, "group_b": group_b}
        finder = metrics[metric].cluster_finder
        (n_a, n_b) = group_sizes[group_a, group_b, metric]
        row = keys | {"n_a": n_a, "n_b": n_b, "p_fwe": contrast.p_fwe.min()}
        for direction, sign in (("lower", -1), ("higher", 1)):
            significant_scores = np.maximum(sign * contrast.tfce_scores, 0) * (contrast.p_fwe < ALPHA)
            table = finder.build_table(significant_scores)
            table.insert(4, "p_fwe", contrast.p_fwe[table.index])
            table["volume"] = table["size"] * finder.voxels.mask.grid.voxel_volume
            cluster_tables.append(table.assign(**keys, direction=direction)[[*keys, "direction", *table.columns]])
            row[f"voxels_{direction}"] = np.count_nonzero(significant_scores)
        rows.append(row)
    summary = pd.DataFrame(rows)
    is_bound = is_at_permutation_floor(summary["p_fwe"], permutation_count)
    p_holm, is_holm_bound = apply_holm_correction_to_bounds(summary["p_fwe"].to_numpy(float), is_bound)
    summary.insert(6, "p_holm", p_holm)
    summary = summary.assign(
        permutations=permutation_count, p_fwe_is_bound=is_bound.astype(int), p_holm_is_bound=is_holm_bound.astype(int)
    )
    clusters = pd.concat(cluster_tables, ignore_index=True)
    clusters["p_fwe_is_bound"] = is_at_permutation_floor(clusters["p_fwe"], permutation_count).astype(int)
    return summary, clusters
