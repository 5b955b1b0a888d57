"""Estimation of the displacement along one axis that makes two distorted images agree (after Ruthotto 2012).

Each image is sampled at x + scale * d(x) and multiplied by the Jacobian 1 + scale * d'(x), which conserves its signal.
Opposite phase encodings with equal readout times have scales of 1 and -1; an undistorted image has 0.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import linalg

from bids_app.core.imaging.filters import convolve_separable, make_gaussian_kernel
from bids_app.core.imaging.volume import Volume
from bids_app.core.runtime.kernels import inline_kernel, kernel

MAX_DISPLACEMENT_GRADIENT = 0.9  # the bound on |d'|, so that no image folds
_STEPS_PER_LEVEL = 3


@dataclass(frozen=True)
class DisplacementModel:
    """The relation of two images to one displacement field, and the regularisation of that field."""

    displacement_scale: float  # of the second image; that of the first is 1
    smoothness_penalty: float
    is_jacobian_modulated: bool = True


@inline_kernel
def _interpolate_line(images: np.ndarray, line: tuple[int, int, int, int], position: float) -> tuple[float, float]:
    """Return the linearly interpolated value of `images[line]` at `position`, and its slope."""
    last_index = images.shape[4] - 1
    position = min(max(position, 0.0), last_index)
    index = min(int(position), last_index - 1)
    value = images[(*line, index)]
    slope = images[(*line, index + 1)] - images[(*line, index)]
    return value + (position - index) * slope, slope


@kernel
def _linearise_residuals(
    images: np.ndarray, scale: float, is_modulated: bool, mask: np.ndarray, field: np.ndarray, field_slope: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the sum of the squared residuals r, and the maps aa, ab, bb, ar and br, summed over the channels.

    Here a and b are the derivatives of r with respect to d and to d'. `images` is (2, channel, i, j, k).
    """
    cost = 0.0
    sums = np.zeros((5, *field.shape), np.float32)
    for i, j, c in np.ndindex(*field.shape[:2], images.shape[1]):
        for k in range(field.shape[2]):
            if not mask[c, i, j, k]:
                continue
            first, first_slope = _interpolate_line(images, (0, c, i, j), k + field[i, j, k])
            second, second_slope = _interpolate_line(images, (1, c, i, j), k + scale * field[i, j, k])
            stretch = (
                min(max(field_slope[i, j, k], -MAX_DISPLACEMENT_GRADIENT), MAX_DISPLACEMENT_GRADIENT)
                if is_modulated
                else 0.0
            )
            r = first * (1 + stretch) - second * (1 + scale * stretch)
            a = first_slope * (1 + stretch) - scale * second_slope * (1 + scale * stretch)
            b = first - scale * second if is_modulated else 0.0
            cost += r * r
            for n, product in enumerate((a * a, a * b, b * b, a * r, b * r)):
                sums[n, i, j, k] += product
    return cost, sums


@kernel
def _apply_negative_laplacian(field: np.ndarray, axis_weights: np.ndarray) -> np.ndarray:
    """Return minus the Laplacian of `field`, with one weight per axis and Neumann boundaries."""
    result = np.empty_like(field)
    ni, nj, nk = field.shape
    wi, wj, wk = axis_weights
    for i, j in np.ndindex(ni, nj):
        row = field[i, j]
        left = field[max(i - 1, 0), j]
        right = field[min(i + 1, ni - 1), j]
        back = field[i, max(j - 1, 0)]
        front = field[i, min(j + 1, nj - 1)]
        target = result[i, j]
        for k in range(nk):
            target[k] = wi * (row[k] + row[k] - left[k] - right[k]) + wj * (row[k] + row[k] - back[k] - front[k])
        lower_target = target[:-1]
        upper_target = target[1:]
        shifted_row = row[1:]
        for k in range(nk - 1):
            lower_target[k] += wk * (row[k] - shifted_row[k])
        for k in range(nk - 1):
            upper_target[k] += wk * (shifted_row[k] - row[k])
    return result


@kernel
def _differentiate_last_axis(field: np.ndarray) -> np.ndarray:
    """Return central differences with zero padding, so that the operator's transpose is its negative."""
    result = np.empty_like(field)
    half = np.float32(0.5)
    for i, j in np.ndindex(field.shape[:2]):
        row = field[i, j]
        shifted_row = field[i, j, 2:]
        interior = result[i, j, 1:]
        for k in range(len(shifted_row)):
            interior[k] = half * (shifted_row[k] - row[k])
        result[i, j, 0] = half * row[1]
        result[i, j, -1] = -half * row[-2]
    return result


def _take_gauss_newton_step(
    images: np.ndarray, model: DisplacementModel, mask: np.ndarray, field: np.ndarray, penalties: np.ndarray
) -> np.ndarray:
    """Return `field` after one step with backtracking, or unchanged if no step size lowers the cost."""

    def linearise_cost(field: np.ndarray) -> tuple[float, np.ndarray]:
        field_slope = _differentiate_last_axis(field)
        data_cost, sums = _linearise_residuals(
            images, float(model.displacement_scale), model.is_jacobian_modulated, mask, field, field_slope
        )
        return data_cost + float(np.sum(field * _apply_negative_laplacian(field, penalties), dtype=float)), sums

    cost, (aa, ab, bb, ar, br) = linearise_cost(field)

    def apply_hessian(vector: np.ndarray) -> np.ndarray:
        step = vector.reshape(field.shape)
        product = aa * step
        if model.is_jacobian_modulated:
            slope = _differentiate_last_axis(step)
            product += ab * slope
            product -= _differentiate_last_axis(ab * step + bb * slope)
        product += _apply_negative_laplacian(step, penalties)
        return product.ravel()

    gradient = ar - _differentiate_last_axis(br) + _apply_negative_laplacian(field, penalties)
    diagonal = (aa + bb / 2 + 2 * penalties.sum()).ravel()
    shape = (field.size, field.size)
    hessian = linalg.LinearOperator(shape, apply_hessian, dtype=np.float32)
    preconditioner = linalg.LinearOperator(shape, lambda vector: vector / diagonal, dtype=np.float32)
    step = linalg.cg(hessian, -gradient.ravel(), rtol=0.05, maxiter=25, M=preconditioner)[0].reshape(field.shape)
    for step_size in (1, 0.5, 0.2):
        if linearise_cost(field + step_size * step)[0] < cost:
            return field + step_size * step
    return field


def fit_displacement(
    first: Volume,
    second: np.ndarray,
    model: DisplacementModel,
    axis: int,
    mask: np.ndarray,
    sigmas_mm: tuple,
    initial_field: np.ndarray,
) -> np.ndarray:
    """Return the displacement of `first` along the voxel `axis`, in voxels.

    Parameters
    ----------
    first : Volume
        One or more channels, each scaled to about 1 in the brain.
    second : ndarray, shape (channel, i, j, k)
        The same channels of the other image, on the grid of `first`.
    model : DisplacementModel
        The relation between the two images.
    axis : int
        The phase-encoding axis.
    mask : ndarray of bool
        The voxels to compare, for all channels or for each.
    sigmas_mm : tuple of float
        The Gaussian smoothing of each level. The smoothness penalty increases with it.
    initial_field : ndarray, shape (i, j, k)
        The initial displacement, in voxels.
    """
    images, field = (
        np.ascontiguousarray(np.moveaxis(data, axis - 3, -1), np.float32)
        for data in (np.stack([first.data, second]), initial_field)
    )
    mask = np.moveaxis(np.broadcast_to(mask, first.data.shape), axis - 3, -1).copy()
    mask[..., [0, -1]] = False  # d' is undefined there
    zooms = np.append(np.delete(first.grid.zooms, axis), first.grid.zooms[axis])
    for sigma_mm in sigmas_mm:
        smoothed = convolve_separable(images, [make_gaussian_kernel(sigma_mm / zoom) for zoom in zooms])
        penalties = (model.smoothness_penalty * (1 + sigma_mm / 3) * (zooms[2] / zooms) ** 2).astype(np.float32)
        for _ in range(_STEPS_PER_LEVEL):
            field = _take_gauss_newton_step(smoothed, model, mask, field, penalties)
    return np.moveaxis(field, -1, axis)
