"""Two-group voxelwise inference: TFCE (Smith 2009) of t statistics, corrected by its bootstrapped maximum."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from tfce import tfce

from bids_app.core.runtime.threads import thread_limit
from bids_app.group.analyses.voxelwise.bootstrap import VoxelwiseModel
from bids_app.stats.adjustment import DesignMatrix

TFCE_HEIGHT_EXPONENT = 2
# TFCE's exponents of a cluster's size, as Smith and Nichols give them.
SKELETON_EXTENT_EXPONENT = 1
VOLUME_EXTENT_EXPONENT = 0.5
_TIE_TOLERANCE = 1e-4  # relative


@dataclass(frozen=True, eq=False)
class VoxelwiseContrast:
    """The result of one test. Arrays have shape (voxel,), and statistics are positive where group B is higher."""

    t_values: np.ndarray
    tfce_scores: np.ndarray
    p_fwe: np.ndarray  # over all voxels and both directions


def run_tfce_test(
    design: DesignMatrix,
    is_group_b: np.ndarray,
    resamples: np.ndarray,
    adjacency: sparse.csr_array,
    extent_exponent: float = SKELETON_EXTENT_EXPONENT,
) -> VoxelwiseContrast:
    """Test the difference between two groups at every voxel, with family-wise error correction.

    Parameters
    ----------
    design : DesignMatrix
        The voxel values and the covariates of each participant.
    is_group_b : ndarray of bool, shape (participant,)
    resamples : ndarray of int, shape (resample, participant)
        Row indices from `resample_within_sites`.
    adjacency : csr_array, shape (voxel, voxel)
        The neighbourhood graph on which TFCE forms clusters, and the variance ratio is smoothed.
    extent_exponent : float
        TFCE's E.

    Raises
    ------
    DataError
        If the covariates determine the group, or leave too few degrees of freedom.
    """
    observed: list[np.ndarray] = []  # the t values and TFCE scores of the first batch
    max_scores = []
    for t_values in VoxelwiseModel.from_design(design, is_group_b, adjacency).iter_t_values(resamples):
        scores = tfce(
            t_values.T, adjacency=adjacency, E=extent_exponent, H=TFCE_HEIGHT_EXPONENT, n_jobs=thread_limit.get()
        )
        observed = observed or [t_values[0], scores[:, 0]]
        max_scores += np.abs(scores).max(0).tolist()
    observed_t, observed_scores = observed
    # The tolerance lets a resample that reproduces the observed data tie with them despite rounding.
    smaller_counts = np.searchsorted(np.sort(max_scores), np.abs(observed_scores) * (1 - _TIE_TOLERANCE))
    return VoxelwiseContrast(observed_t, observed_scores, (len(max_scores) - smaller_counts) / len(max_scores))
