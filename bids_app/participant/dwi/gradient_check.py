"""Detection of a flipped, permuted or rotated gradient table, by fibre continuity.

Only with the correct table does each voxel's principal direction point at voxels with the same direction.
"""

from collections.abc import Callable
from itertools import permutations, product

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation

from bids_app.core.errors import DataError
from bids_app.core.imaging.morphology import dilate_mask, erode_mask
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.core.messages import Message
from bids_app.participant.dwi.align import AlignedSeries
from bids_app.participant.dwi.gradients import MIN_TESTABLE_DIRECTIONS, GradientTable, compute_bvec_axes
from bids_app.participant.dwi.tensor import fit_tensors

_STEP_MM = 5.0
_MIN_CONTINUITY_RATIO = 1.02  # of another table over the given one, to report a flip, a permutation or a reordering
_ROTATION_STEP_MM = 8.0  # a longer step resolves a smaller angle
_VOID_MARGIN_MM = 12  # fibres that ended in a void would favour any table that deflects them
_MIN_ROTATION_DEGREES = 7  # valid series measure up to 3
_MIN_ROTATION_CONTINUITY_RATIO = 1.004  # valid series gain up to 0.0015, and a rotation of 10° gains 0.015
_MAX_SEEDS = 12_000
_IDENTITY_ORDER = (0, 1, 2)

# The order of the bvec components, and the component that is then negated, if any.
type _SignedPermutation = tuple[tuple[int, ...], int | None]


def _describe_permutation(order: tuple[int, ...], negated_axis: int | None) -> Message:
    components = ["xyz"[axis] for axis in order]
    permutation = Message("bvec_fix_permute", t"put its components in the order {components:list}")
    if negated_axis is None:
        return permutation
    component = "xyz"[negated_axis]
    negation = Message("bvec_fix_negate", t"negate {component}")
    if order == _IDENTITY_ORDER:
        return negation
    return Message("bvec_fix_permute_and_negate", t"{permutation}, then {negation}")


def _find_rotation_fix(compute_continuity: Callable[[np.ndarray], float]) -> Message | None:
    """Describe the rotation of the whole table that maximises continuity, or return None if it is negligible.

    A table needs one if it was made for slices at another angle.
    """
    baseline = compute_continuity(np.eye(3))

    def compute_loss(degrees: np.ndarray) -> float:
        return -compute_continuity(Rotation.from_rotvec(degrees, degrees=True).as_matrix()) / (baseline + 1e-30)

    simplex = np.vstack([np.zeros(3), _MIN_ROTATION_DEGREES * np.eye(3)])
    optimum = minimize(compute_loss, simplex[0], method="Nelder-Mead", options={"initial_simplex": simplex, "xatol": 1})
    angle = float(np.linalg.norm(optimum.x))
    if angle < _MIN_ROTATION_DEGREES or -optimum.fun < _MIN_ROTATION_CONTINUITY_RATIO:
        return None
    x, y, z = optimum.x / angle
    return Message(
        "bvec_fix_rotate",
        t"turn its vectors by {angle:.0f}° about ({x:z.1f}, {y:z.1f}, {z:z.1f}), or use this scan's own file if it "
        t"shares another's",
    )


def _make_continuity_function(
    mask: Volume, fa: np.ndarray, directions: np.ndarray, bvec_axes: np.ndarray, void_mask: np.ndarray
) -> Callable[..., float]:
    """Return the function from a 3x3 transform of the bvec components to fibre continuity, which is 1 at best."""
    dyads = np.zeros((9, *mask.data.shape), np.float32)
    dyads[:, mask.data] = np.einsum("n,ni,nj->ijn", fa, directions, directions).reshape(9, -1)
    dyad_image = mask.with_data(dyads)
    is_far_from_void = ~dilate_mask(mask.with_data(void_mask & mask.data), _VOID_MARGIN_MM).data[mask.data]
    seeds = np.flatnonzero(is_far_from_void & (fa > np.percentile(fa, 70)))
    seeds = seeds[:: len(seeds) // _MAX_SEEDS + 1]
    points = mask.find_nonzero_points()[:, seeds]
    seed_dyads = dyads[:, mask.data][:, seeds]
    perfect_score = 2 * np.sum(seed_dyads**2, dtype=float) + 1e-30

    def compute_continuity(transform: np.ndarray, step_mm: float = _STEP_MM) -> float:
        # The transform rotates all tensors alike and preserves their similarity, so only the step is transformed.
        step = step_mm * bvec_axes @ transform @ bvec_axes.T @ directions[seeds].T
        neighbour_dyads = sample_volume(dyad_image, points + step) + sample_volume(dyad_image, points - step)
        return float((neighbour_dyads * seed_dyads).sum(dtype=float) / perfect_score)

    return compute_continuity


def _score_signed_permutations(compute_continuity: Callable[..., float]) -> dict[_SignedPermutation, float]:
    scores: dict[_SignedPermutation, float] = {}
    for order, negated_axis in product(permutations(range(3)), (None, 0, 1, 2)):
        transform = np.diag([-1.0 if axis == negated_axis else 1.0 for axis in range(3)]) @ np.eye(3)[list(order)]
        scores[order, negated_axis] = compute_continuity(transform)
    return scores


def find_gradient_fix(
    mask: Volume, fa: np.ndarray, directions: np.ndarray, bvec_axes: np.ndarray, void_mask: np.ndarray
) -> Message | None:
    """Describe the change to the bvec file that maximises fibre continuity, or return None if it needs none.

    Parameters
    ----------
    mask : Volume
        The voxels that `fa` and `directions` belong to.
    fa : ndarray, shape (voxel,)
        Fractional anisotropy.
    directions : ndarray, shape (voxel, 3)
        Principal directions in world coordinates.
    bvec_axes : ndarray, shape (3, 3)
        The result of `compute_bvec_axes` for the file.
    void_mask : ndarray of bool
        The voxels of `mask.grid` that have no signal.
    """
    compute_continuity = _make_continuity_function(mask, fa, directions, bvec_axes, void_mask)
    scores = _score_signed_permutations(compute_continuity)
    best_permutation = max(scores, key=scores.__getitem__)
    if scores[best_permutation] > _MIN_CONTINUITY_RATIO * scores[_IDENTITY_ORDER, None]:
        return _describe_permutation(*best_permutation)
    return _find_rotation_fix(lambda rotation: compute_continuity(rotation, _ROTATION_STEP_MM))


def check_gradient_orientation(aligned: AlignedSeries) -> Message | None:
    """Fit tensors to `aligned`, and return the result of `find_gradient_fix`.

    Raises
    ------
    DataError
        If the directions are in the wrong order. This is tested only with fewer than `MIN_TESTABLE_DIRECTIONS`,
        where a tensor fits any order and `gradient_residuals` cannot detect it.
    """
    mask = erode_mask(aligned.mask, 6)
    bvec_axes = compute_bvec_axes(aligned.series.file_grid.affine)
    signal, gradients = aligned.sample_signal(mask.find_nonzero_points())
    is_fitted = gradients.select_tensor_volumes() & ~aligned.outlier_mask.all(1)
    signal = signal[is_fitted]
    gradients = gradients[is_fitted]
    void_mask = aligned.void_mask.all(0)

    def fit_fibres(table: GradientTable) -> tuple[np.ndarray, np.ndarray]:
        tensors = fit_tensors(signal, table, iterations=0)
        return tensors.get_metric("fa"), tensors.principal_direction

    if gradients.count_distinct_directions() < MIN_TESTABLE_DIRECTIONS:
        compute_continuity = _make_continuity_function(mask, *fit_fibres(gradients), bvec_axes, void_mask)
        baseline = max(_score_signed_permutations(compute_continuity).values())
        scores = {
            description: _make_continuity_function(mask, *fit_fibres(table), bvec_axes, void_mask)(np.eye(3))
            for description, table in gradients.build_reordered_candidates().items()
        }
        best_reordering = max(scores, key=scores.__getitem__)
        if scores[best_reordering] > _MIN_CONTINUITY_RATIO * baseline:
            raise DataError(
                f"the fibres of {aligned.series.name} join up better with {best_reordering}, so its bvec file is out "
                "of step with its volumes; convert it again"
            )
    return find_gradient_fix(mask, *fit_fibres(gradients), bvec_axes, void_mask)
