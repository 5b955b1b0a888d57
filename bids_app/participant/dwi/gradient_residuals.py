"""Validation of a gradient table by the residual of the tensor model, relative to the series' own noise.

Within a shell, a tensor confines the variation of the log signal between volumes to a five-dimensional subspace, which
the gradient table determines. The subspace that fits the images best is that of their first five principal components,
and its residual is noise. With the correct table the two subspaces coincide, at any b-value or noise level. Any error
in the order of volumes, directions or b-values separates them. A flip or a rotation of the whole table does not;
`gradient_check` detects those.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bids_app.core.errors import DataError
from bids_app.core.imaging.morphology import erode_mask
from bids_app.core.messages import Message
from bids_app.participant.dwi.align import AlignedSeries
from bids_app.participant.dwi.gradients import MIN_TESTABLE_DIRECTIONS, GradientTable
from bids_app.participant.dwi.slices import is_striped

# Of the contrast between directions. Valid series give under 0.01, and tables offset by one volume over 0.3.
# An unexplained fraction s lowers FA by about s / 2.
MAX_UNEXPLAINED_FRACTION = 0.04
_MAX_RESIDUAL_TO_NOISE_RATIO = 1.25  # a lower ratio arises by chance
# An elevated residual does not reject the series, but a volume that causes much of it is excluded, such as a trace
# image among many directions.
_ELEVATED_UNEXPLAINED_FRACTION = 0.008
_ELEVATED_RESIDUAL_TO_NOISE_RATIO = 1.1
_MIN_OUTLIER_CONTRIBUTION = 0.4  # of the unexplained fraction
_MAX_EXCLUDED_FRACTION = 0.1  # of a shell's volumes
_MAX_VOXELS = 40_000
_MIN_COMPARED_B = 300  # under this, perfusion adds much to the apparent diffusivity
_SHELL_TOLERANCE_FACTOR = 1.2
CORE_EROSION_MM = 8  # removes the edge of the brain, where a slight misalignment changes the signal most


@dataclass(frozen=True)
class GradientResidual:
    """The misfit of the tensor model to one shell."""

    unexplained_fraction: float  # of the contrast between directions
    residual_to_noise_ratio: float  # the tensor's squared residual, as a multiple of the noise variance

    @property
    def is_invalid(self) -> bool:
        return (
            self.unexplained_fraction > MAX_UNEXPLAINED_FRACTION
            and self.residual_to_noise_ratio > _MAX_RESIDUAL_TO_NOISE_RATIO
        )

    @property
    def is_elevated(self) -> bool:
        return (
            self.unexplained_fraction > _ELEVATED_UNEXPLAINED_FRACTION
            and self.residual_to_noise_ratio > _ELEVATED_RESIDUAL_TO_NOISE_RATIO
        )


def _subsample_voxels(values: np.ndarray) -> np.ndarray:
    return values[:, :: values.shape[1] // _MAX_VOXELS + 1]


def _compute_scatter_matrix(signal: np.ndarray) -> np.ndarray:
    """Return the covariance between the volumes of one shell's log `signal`, over the most anisotropic tissue."""
    signal = _subsample_voxels(signal[:, np.isfinite(signal).all(0)])
    mean_signal = signal.mean(0)
    if not mean_signal.any():
        return np.eye(len(signal))
    is_tissue = (mean_signal > 0) & (mean_signal >= np.percentile(mean_signal, 30))  # CSF is dark
    # The offset bounds the logarithm of values near zero.
    log_signal = np.log(np.maximum(signal[:, is_tissue] / mean_signal[is_tissue], 0) + 0.1)
    variance = log_signal.var(0)
    log_signal = log_signal[:, variance >= np.percentile(variance, 70)].astype(float)
    return log_signal @ log_signal.T / log_signal.shape[1]


def _compute_residual(scatter: np.ndarray, gradients: GradientTable) -> GradientResidual:
    """Compare the subspace of one shell's `gradients` with the principal subspace of its `scatter` matrix."""
    volume_count = len(gradients)
    centring = np.eye(volume_count) - 1 / volume_count
    scatter = centring @ scatter @ centring
    design = np.column_stack([np.ones(volume_count), gradients.build_design_matrix() / gradients.bvals[:, None]])
    basis, singular_values, _ = np.linalg.svd(design, full_matrices=False)
    basis = basis[:, singular_values > 0.01 * singular_values[0]]
    rank = basis.shape[1] - 1  # without the constant
    residual = np.trace(scatter) - np.trace(basis.T @ scatter @ basis)
    noise = np.linalg.eigvalsh(scatter)[: volume_count - rank].sum() + 1e-12
    contrast = np.trace(scatter) - noise * (volume_count - 1) / (volume_count - 1 - rank)
    return GradientResidual(float((residual - noise) / max(contrast, 1e-12)), float(residual / noise))


def _list_testable_shells(gradients: GradientTable) -> list[np.ndarray]:
    return [
        shell
        for shell in gradients.group_by_shell()
        if gradients.bvals[shell[0]] > 0 and len(shell) >= MIN_TESTABLE_DIRECTIONS
    ]


def is_tensor_consistent(signal: np.ndarray, gradients: GradientTable) -> bool:
    """Return whether a tensor fits every testable shell of the (volume, voxel) `signal`."""
    return not any(
        _compute_residual(_compute_scatter_matrix(signal[shell]), gradients[shell]).is_invalid
        for shell in _list_testable_shells(gradients)
    )


def _format_misfit_error(name: str, residual: GradientResidual, scatter: np.ndarray, gradients: GradientTable) -> str:
    """Describe an invalid shell, and the reordering of its directions that fits, if any does."""
    valid_reorderings = [
        description
        for description, table in gradients.build_reordered_candidates().items()
        if not _compute_residual(scatter, table).is_invalid
    ]
    cause = (
        f"It does fit with {valid_reorderings[0]}, so its bvec file is out of step with its volumes"
        if valid_reorderings
        else "Its bval and bvec files may be out of step with its volumes or belong to another scan, or the head moved "
        "too much"
    )
    return (
        f"a tensor does not fit {name}: at b = {gradients.compute_shell_bvals()[0]} its gradient table misses "
        f"{min(residual.unexplained_fraction, 1):.0%} of the contrast between directions, where "
        f"{MAX_UNEXPLAINED_FRACTION:.0%} is the limit, and leaves {np.sqrt(residual.residual_to_noise_ratio):.1f} "
        f"times the noise. {cause}; convert it again"
    )


def validate_gradient_table(name: str, signal: np.ndarray, gradients: GradientTable) -> tuple[float, np.ndarray]:
    """Test each shell of the (volume, voxel) `signal`, greedily excluding a few volumes if that makes it fit.

    Returns
    -------
    unexplained_fraction : float
        The maximum over the shells, or NaN if none has enough directions to test.
    is_excluded : ndarray of bool, shape (volume,)
        The volumes that were excluded.

    Raises
    ------
    DataError
        If a shell of the series `name` is invalid even then.
    """
    unexplained_fractions = []
    is_excluded = np.zeros(len(gradients), bool)
    for shell in _list_testable_shells(gradients):
        scatter = _compute_scatter_matrix(signal[shell])
        table = gradients[shell]
        included = np.arange(len(shell))
        initial_residual = residual = _compute_residual(scatter, table)
        max_excluded_count = max(1, int(_MAX_EXCLUDED_FRACTION * len(shell)))
        min_volume_count = max(MIN_TESTABLE_DIRECTIONS, len(shell) - max_excluded_count)
        while residual.is_elevated and len(included) > min_volume_count:
            subsets = [np.delete(included, index) for index in range(len(included))]
            residuals = [_compute_residual(scatter[np.ix_(subset, subset)], table[subset]) for subset in subsets]
            best_subset, best_residual = min(
                zip(subsets, residuals, strict=True), key=lambda pair: pair[1].unexplained_fraction
            )
            required_fraction = (1 - _MIN_OUTLIER_CONTRIBUTION) * residual.unexplained_fraction
            if not residual.is_invalid and best_residual.unexplained_fraction > required_fraction:
                break
            included = best_subset
            residual = best_residual
        if residual.is_invalid:
            raise DataError(_format_misfit_error(name, initial_residual, scatter, table))
        is_excluded[np.delete(shell, included)] = True
        unexplained_fractions.append(residual.unexplained_fraction)
    return max(unexplained_fractions, default=np.nan), is_excluded


def require_consistent_shells(signal: np.ndarray, gradients: GradientTable) -> None:
    """Raise `DataError` unless the (volume, voxel) `signal` and its apparent diffusivity both fall as b rises."""
    signal = _subsample_voxels(signal)
    medians = [
        np.median(np.ma.masked_invalid(signal[shell]).mean(0).compressed()) for shell in gradients.group_by_shell()
    ]
    log_decays = np.log(medians[0] / np.maximum(medians, 1e-30))
    shells = [
        (bval, decay)
        for bval, decay in zip(gradients.compute_shell_bvals(), log_decays, strict=True)
        if bval >= _MIN_COMPARED_B
    ]
    for (low_b, low_decay), (high_b, high_decay) in pairwise(shells):
        if not low_decay / _SHELL_TOLERANCE_FACTOR < high_decay < _SHELL_TOLERANCE_FACTOR * low_decay * high_b / low_b:
            raise DataError(
                f"the brain's diffusivity is {low_decay / low_b:.2g} mm²/s at b = {low_b} and "
                f"{high_decay / high_b:.2g} at b = {high_b}, which no tissue gives; check that each b-value belongs to "
                "its volume"
            )


def validate_series_gradients(aligned: AlignedSeries) -> tuple[float, np.ndarray]:
    """Run `validate_gradient_table` on `aligned`, without its striped volumes, which quality control counts."""
    points = erode_mask(aligned.mask, CORE_EROSION_MM).find_nonzero_points()
    signal, gradients = aligned.sample_signal(_subsample_voxels(points))
    is_tested = ~is_striped(aligned.stripe_residual, aligned.stripe_depth)
    if not _list_testable_shells(gradients[is_tested]):
        is_tested[:] = True
    is_excluded = np.zeros(len(gradients), bool)
    unexplained_fraction, is_excluded[is_tested] = validate_gradient_table(
        aligned.series.name, signal[is_tested], gradients[is_tested]
    )
    return unexplained_fraction, is_excluded


def build_excluded_volume_notes(series_name: str, is_excluded: np.ndarray) -> list[Message]:
    return [
        Message(
            "volume_inconsistent_with_gradient",
            t"Volume {volume_number} of {series_name} does not fit its b-value and direction, and was left out.",
        )
        for volume_number in (np.flatnonzero(is_excluded) + 1).tolist()
    ]
