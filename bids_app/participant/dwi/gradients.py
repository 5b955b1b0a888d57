"""Gradient tables in world coordinates, and the selection of the shells that each model uses."""

from dataclasses import dataclass

import numpy as np

from bids_app.core.errors import DataError

TENSOR_MAX_B = 1500  # above this, diffusion is no longer approximately Gaussian
MIN_TESTABLE_DIRECTIONS = 8  # in a shell, to leave residual degrees of freedom beyond a tensor's six
_MIN_SHELL_GAP = 100  # s/mm²
_SAME_DIRECTION_COSINE = np.cos(np.radians(10))
_MAX_CONDITION_NUMBER = 50
# The plausible range of the brain's median diffusivity at any b-value, in mm²/s.
_MIN_PLAUSIBLE_MD = 0.25e-3
_MAX_PLAUSIBLE_MD = 1.6e-3
_FREE_WATER_MAX_B = 2000  # above this, the tissue's non-Gaussian diffusion is increasingly fitted as free water
# Requirements for two shells to determine free water.
_MIN_SHELL_B = 200  # under this, perfusion is fitted as free water
_MIN_VOLUMES_PER_SHELL = 6
_MIN_SHELL_B_RATIO = 1.4


def compute_bvec_axes(affine: np.ndarray) -> np.ndarray:
    """Return the world directions, as columns, of the three components of a bvec file for an image with `affine`.

    They follow the voxel axes, except that the first is reversed when the determinant of `affine` is positive.
    """
    u, _, vt = np.linalg.svd(affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0))
    axes = u @ vt
    return axes * ([-1, 1, 1] if np.linalg.det(axes) > 0 else 1)


@dataclass(frozen=True, eq=False)
class GradientTable:
    """The b-value and the gradient direction of each volume. A boolean mask or an index array selects volumes."""

    bvals: np.ndarray  # s/mm², and exactly 0 for an unweighted volume
    vectors: np.ndarray  # (volume, 3): unit length, or zero for an unweighted volume

    def __len__(self) -> int:
        return len(self.bvals)

    def __getitem__(self, selection: np.ndarray) -> GradientTable:
        return GradientTable(self.bvals[selection], self.vectors[selection])

    @classmethod
    def concatenate(cls, tables: list[GradientTable]) -> GradientTable:
        bvals = np.concatenate([table.bvals for table in tables])
        return cls(bvals, np.concatenate([table.vectors for table in tables]))

    def group_by_shell(self) -> list[np.ndarray]:
        """Return the ascending volume indices of each shell, by increasing b-value. Jittered values share a shell."""
        bvals = np.unique(self.bvals)
        lower_bounds = bvals[np.append(True, (np.diff(bvals) > _MIN_SHELL_GAP) | (bvals[:-1] == 0))]
        shell_indices = np.searchsorted(lower_bounds, self.bvals, side="right") - 1
        return [np.flatnonzero(shell_indices == index) for index in range(len(lower_bounds))]

    def compute_shell_bvals(self) -> list[int]:
        """Return the mean b-value of each shell, rounded to a multiple of 100."""
        return [int(np.round(self.bvals[shell].mean(), -2)) for shell in self.group_by_shell()]

    def build_design_matrix(self) -> np.ndarray:
        """Return the (volume, 6) matrix that maps a tensor's xx, xy, yy, xz, yz and zz to -log(S / S0)."""
        x, y, z = self.vectors.T
        return self.bvals[:, None] * np.column_stack([x * x, 2 * x * y, y * y, 2 * x * z, 2 * y * z, z * z])

    def count_distinct_directions(self) -> int:
        """Count the directions that are over 10° from the axis of every earlier one."""
        vectors = self.vectors[self.bvals > 0]
        is_repeat = np.tril(np.abs(vectors @ vectors.T) > _SAME_DIRECTION_COSINE, -1).any(1)
        return int(np.sum(~is_repeat))

    def build_reordered_candidates(self) -> dict[str, GradientTable]:
        """Return this table with its directions reversed or shifted, by a description for error messages."""
        weighted_indices = np.flatnonzero(self.bvals)
        orders = {"the directions in reverse order": weighted_indices[::-1]}
        for shift in (1, 2):
            orders[f"each direction moved {shift} earlier"] = np.roll(weighted_indices, -shift)
            orders[f"each direction moved {shift} later"] = np.roll(weighted_indices, shift)
        tables = {description: GradientTable(self.bvals, self.vectors.copy()) for description in orders}
        for description, order in orders.items():
            tables[description].vectors[weighted_indices] = self.vectors[order]
        return tables

    def can_fit_tensor(self) -> bool:
        """Return whether there is a b=0 volume, and six or more directions with a well-conditioned design."""
        x, y, z = self.vectors[self.bvals > 0].T
        if len(x) < 6 or not (self.bvals == 0).any():
            return False
        return bool(np.linalg.cond(np.column_stack([x * x, y * y, z * z, x * y, x * z, y * z])) < _MAX_CONDITION_NUMBER)

    def select_tensor_volumes(self) -> np.ndarray:
        """Return a mask of the shells up to `TENSOR_MAX_B`, extended by higher ones until a tensor can be fitted."""
        is_selected = np.zeros(len(self), bool)
        for shell, bval in zip(self.group_by_shell(), self.compute_shell_bvals(), strict=True):
            if bval > TENSOR_MAX_B and self[is_selected].can_fit_tensor():
                break
            is_selected[shell] = True
        return is_selected

    def select_two_compartment_volumes(self) -> np.ndarray | None:
        """Return a mask of the volumes for the two-shell free-water fit, or None if the shells are too few or close.

        It has the tensor's volumes and all shells up to `_FREE_WATER_MAX_B`, extended until it spans two shells.
        """
        is_selected = self.select_tensor_volumes()
        for shell, bval in zip(self.group_by_shell(), self.compute_shell_bvals(), strict=True):
            if bval > _FREE_WATER_MAX_B and self[is_selected]._has_two_shells():
                break
            is_selected[shell] = True
        return is_selected if self[is_selected]._has_two_shells() else None

    def select_model_volumes(self) -> np.ndarray:
        """Return a mask of the volumes that either the tensor or the free-water model uses."""
        two_compartment_mask = self.select_two_compartment_volumes()
        return self.select_tensor_volumes() if two_compartment_mask is None else two_compartment_mask

    def _has_two_shells(self) -> bool:
        bvals = np.sort(self.bvals[self.bvals >= _MIN_SHELL_B])
        if len(bvals) < 2 * _MIN_VOLUMES_PER_SHELL:
            return False
        return bool(bvals[-_MIN_VOLUMES_PER_SHELL] >= _MIN_SHELL_B_RATIO * bvals[_MIN_VOLUMES_PER_SHELL - 1])

    def rotate_to_head_frame(self, rotations: np.ndarray) -> GradientTable:
        """Return the table in the reference pose, given the head's (volume, 3, 3) `rotations` from that pose."""
        return GradientTable(self.bvals, np.einsum("vji,vj->vi", rotations, self.vectors))


def require_tensor_directions(tables: dict[str, GradientTable]) -> None:
    """Raise `DataError` unless a tensor can be fitted with at least one of `tables`, which are keyed by series name."""
    if not any(table.can_fit_tensor() for table in tables.values()):
        volume_counts = "; ".join(
            f"{name} has {np.count_nonzero(table.bvals)} of {len(table)} weighted" for name, table in tables.items()
        )
        raise DataError(f"a tensor needs a b=0 volume and six well-spread directions, but {volume_counts}")


def require_plausible_diffusivity(medians: np.ndarray, name: str) -> np.ndarray:
    """Return which of `medians`, in mm²/s, are plausible for a brain. Raise `DataError` about `name` if none is."""
    is_plausible = (medians > _MIN_PLAUSIBLE_MD) & (medians < _MAX_PLAUSIBLE_MD)
    if not is_plausible.any():
        raise DataError(
            f"the median diffusivity of {name} is {medians[0]:.2g} mm²/s, where about 0.0008 is expected; check "
            "that the b-values are in s/mm² and in the order of the volumes"
        )
    return is_plausible
