"""The weighted average of the T1w runs of one protocol in one visit. A run is identified by its file name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy import linalg

from bids_app.core.atlases import pack
from bids_app.core.atlases.landmarks import is_in_cranial_vault
from bids_app.core.imaging.affine import RIGID_GENERATORS, PointSamples, fit_affine, sample_mask_points
from bids_app.core.imaging.denoising import estimate_noise_std
from bids_app.core.imaging.filters import apply_ramp, compute_masked_local_mean, smooth_volume
from bids_app.core.imaging.morphology import dilate_mask, erode_mask
from bids_app.core.imaging.sampling import resample_volume, sample_on_grid, sample_volume
from bids_app.core.imaging.volume import Grid, Volume, apply_affine, make_translation
from bids_app.core.messages import Message
from bids_app.participant.anat.head import RegisteredHead, ValidatedHead, downsample_to_2mm, find_head_void
from bids_app.participant.anat.quality import measure_smoothness
from bids_app.participant.anat.registration import BRAIN_CENTRE

_MIN_DUPLICATE_CORRELATION = 0.99999  # of the stored voxels; independent noise keeps two acquisitions below it
_MIN_IDENTITY_CORRELATION = 0.55  # two heads reach about 0.4; one head exceeds 0.9, or 0.6 with severe motion
# Relative to the sharpest run: a run has no weight below the first value, and counts as free of blur above the second.
_SHARPNESS_RANGE = (0.8, 0.95)
# Relative to the best run. A run with less weight removes little noise, and its motion biases cortical thickness.
_MIN_RELATIVE_WEIGHT = 0.5
_COVERAGE_TOLERANCE = 0.002  # of the brain and skull cap
_GAIN_SIGMA_MM = 12.0
_SKULL_CAP_THICKNESS_MM = 10
_POINT_COUNT = 40_000
_BAND_NOISE_GAIN = 0.02  # the fraction of the noise variance that passes the filter in `_measure_sharpness`


@dataclass(frozen=True, eq=False)
class RunAverage:
    """The average of a visit's runs, or the one run that remains after the others are excluded."""

    head: ValidatedHead  # on the grid of the reference run
    file_names: list[str]  # of the runs in the average, with the reference run first
    notes: list[Message]


@dataclass(frozen=True, eq=False)
class _Run:
    """One run, and the images by which it is compared with the others."""

    file_name: str
    head: ValidatedHead
    data_mask: Volume  # false where defacing, padding or skull stripping has set the image to zero
    confidence: Volume  # at 2 mm; it decreases from 1 to 0 toward missing data, a void and the edge of the grid
    local_mean: Volume  # at 2 mm; proportional to the gain
    to_run: np.ndarray  # rigid, from the space that the runs share to the world coordinates of this one

    def sample_relative(self, image: Volume, points: np.ndarray) -> np.ndarray:
        """Return `image`, which is in the world coordinates of this run, divided by the gain at the shared `points`."""
        run_points = apply_affine(self.to_run, points)
        cropped = image.crop(image.grid.compute_bounding_box(run_points, 8))
        return sample_volume(cropped, run_points, "cubic") / sample_volume(self.local_mean, run_points)

    def has_data(self, points: np.ndarray) -> np.ndarray:
        """Test which of the shared `points` are unaffected by missing data."""
        return sample_volume(self.confidence, apply_affine(self.to_run, points)) > 0.99


@cache
def _load_registration_points() -> tuple[np.ndarray, np.ndarray]:
    """Return template points in the brain and the skull cap, which move as one body, and which are in the brain."""
    cavity = resample_volume(pack.load_intracranial_mask(), pack.load_head_template().grid.with_spacing(2))
    cavity = cavity.with_data(cavity.data > 0.5)
    cap_mask = dilate_mask(cavity, _SKULL_CAP_THICKNESS_MM).data & is_in_cranial_vault(cavity.grid.compute_points())
    points = sample_mask_points(cavity.with_data(cavity.data | cap_mask), _POINT_COUNT)
    return points, sample_volume(erode_mask(cavity, 6), points) > 0.5


def _prepare_run(file_name: str, head: ValidatedHead) -> _Run:
    image = head.image
    image_2mm = head.image_2mm
    # The morphological opening keeps isolated zeros, which are noise, as data.
    radius_mm = 1.01 * image.grid.zooms.max()
    is_zero = image.data <= 0
    is_missing = is_zero & dilate_mask(erode_mask(image.with_data(is_zero), radius_mm), 2 * radius_mm).data
    is_unreliable = downsample_to_2mm(image.with_data(is_missing)).data > 0.1
    if not head.is_skull_stripped and (void_mask := find_head_void(image_2mm, head.affine)) is not None:
        is_unreliable |= void_mask.data
    local_mean = compute_masked_local_mean(image_2mm, ~is_unreliable, _GAIN_SIGMA_MM)
    for axis in range(3):
        is_unreliable.swapaxes(0, axis)[[0, -1]] = True
    confidence = 1 - apply_ramp(smooth_volume(image_2mm.with_data(is_unreliable), 2.5).data, 0.01, 0.25)
    return _Run(
        file_name,
        head,
        image.with_data(~is_missing),
        image_2mm.with_data(confidence * ~is_unreliable),
        image_2mm.with_data(np.maximum(local_mean, 0.01 * local_mean.max())),
        np.eye(4),
    )


def _is_duplicate(first: Volume, second: Volume) -> bool:
    """Return whether `first` and `second` have the same voxels, up to a scale factor and rounding."""
    return first.data.shape == second.data.shape and bool(
        np.corrcoef(first.data.ravel()[::11], second.data.ravel()[::11])[0, 1] > _MIN_DUPLICATE_CORRELATION
    )


def _register_run(fixed: _Run, moving: _Run) -> tuple[_Run, float]:
    """Return `moving` registered rigidly to `fixed`, and the correlation of their brains' fine structure."""
    template_points, is_in_brain = _load_registration_points()
    points = apply_affine(fixed.head.affine, template_points)
    rotation = np.eye(4)
    rotation[:3, :3] = linalg.polar((moving.head.affine @ np.linalg.inv(fixed.head.affine))[:3, :3])[0]
    fixed_centre, moving_centre = (apply_affine(run.head.affine, BRAIN_CENTRE) for run in (fixed, moving))
    moving = replace(moving, to_run=make_translation(moving_centre) @ rotation @ make_translation(-fixed_centre))

    def filter_run(run: _Run, sigma_mm: float) -> Volume:
        """Band-pass the run, which cancels its bias field. Missing data do not affect the result."""
        image = run.head.image_2mm
        fine, coarse = (compute_masked_local_mean(image, run.confidence.data, scale * sigma_mm) for scale in (1, 4))
        return image.with_data((fine - coarse) / run.local_mean.data)

    for sigma_mm in (3, 1):
        fixed_values = sample_volume(filter_run(fixed, sigma_mm), points)
        moving_image = filter_run(moving, sigma_mm)
        is_shared = fixed.has_data(points) & moving.has_data(points)
        samples = PointSamples(points[:, is_shared], fixed_values[is_shared])
        moving = replace(moving, to_run=fit_affine(samples, moving_image, moving.to_run, RIGID_GENERATORS).matrix)
    moving_values = sample_volume(moving_image, apply_affine(moving.to_run, points))
    is_compared = is_shared & is_in_brain
    return moving, float(np.corrcoef(fixed_values[is_compared], moving_values[is_compared])[0, 1])


def _cluster_by_head(runs: Sequence[_Run]) -> list[list[_Run]]:
    """Group `runs` by the head that they show. The runs of a cluster are registered to its first."""
    clusters: list[list[_Run]] = []
    for run in runs:
        for cluster in clusters:
            registered_run, correlation = _register_run(cluster[0], run)
            if correlation >= _MIN_IDENTITY_CORRELATION:
                cluster.append(registered_run)
                break
        else:
            clusters.append([run])
    return clusters


def _measure_relative_noise(run: _Run, points: np.ndarray) -> float:
    """Return the SD of the noise in the values of `_Run.sample_relative` at the shared `points`.

    Interpolation attenuates noise, on average as much as at an offset of a quarter of a voxel.
    """
    run_points = apply_affine(run.to_run, points)
    image = run.head.image.crop(run.head.image.grid.compute_bounding_box(run_points))
    grid = Grid(image.grid.shape, image.affine @ make_translation(np.full(3, 0.25)))
    interpolated = Volume(sample_volume(image, grid.compute_points(), "cubic"), grid.affine)
    return estimate_noise_std(interpolated, run_points) / float(np.median(sample_volume(run.local_mean, run_points)))


def _measure_sharpness(run: _Run, points: np.ndarray, noise_variance: float) -> float:
    """Return the amplitude of the anatomy at a scale of one or two voxels, which motion blur reduces."""
    image = run.head.image
    sigma_mm = max(np.cbrt(image.grid.voxel_volume), 1)  # finer voxels are often interpolated, with correlated noise
    band = image.with_data(smooth_volume(image, sigma_mm).data - smooth_volume(image, 2 * sigma_mm).data)
    return float(np.sqrt(max(run.sample_relative(band, points).var() - _BAND_NOISE_GAIN * noise_variance, 1e-12)))


def _compute_weights(runs: Sequence[_Run], brain_points: np.ndarray) -> np.ndarray:
    """Return the weight of each of the registered `runs`, relative to that of the best: its inverse error variance.

    The best run is the least noisy of those without blur, and its error is its noise. The error of another run is the
    part of its difference from the best that this noise does not explain, so it includes ghosting. Blur reduces the
    weight further, because it biases the measures even where it is small compared with the noise.
    """
    points = brain_points[:, np.all([run.has_data(brain_points) for run in runs], axis=0)]
    noise_variances = np.array([_measure_relative_noise(run, points) ** 2 + 1e-8 for run in runs])
    sharpness = np.array(
        [_measure_sharpness(run, points, variance) for run, variance in zip(runs, noise_variances, strict=True)]
    )
    blur_factors = apply_ramp(sharpness / sharpness.max(), *_SHARPNESS_RANGE)
    best_index = np.argmin(np.where(blur_factors == 1, noise_variances, np.inf))
    best_variance = noise_variances[best_index]
    values = np.array([run.sample_relative(run.head.image, points) for run in runs])
    difference_variances = (values - values[best_index]).var(axis=1)
    error_variances = np.maximum(np.maximum(noise_variances, best_variance), difference_variances - best_variance)
    return blur_factors * best_variance / error_variances


def _estimate_gain(reference: _Run, run: _Run) -> Volume:
    """Return the smooth field that scales `run` to `reference`, in whose world coordinates it is.

    A constant would leave a seam where one run ends, because the bias field changes when the head moves.
    """
    image = reference.head.image_2mm
    run_grid = Grid(image.grid.shape, run.to_run @ image.affine)
    weights = reference.confidence.data * sample_on_grid(run.confidence, run_grid)
    pair = image.with_data(np.stack([image.data, sample_on_grid(run.head.image_2mm, run_grid)]) * weights)
    pair = resample_volume(pair, image.grid.with_spacing(4))
    # The wider kernel and the global mean extrapolate the field to where the runs do not overlap.
    reference_sum, run_sum = (
        smooth_volume(pair, _GAIN_SIGMA_MM).data
        + 0.02 * smooth_volume(pair, 3 * _GAIN_SIGMA_MM).data
        + 1e-4 * pair.data.mean((1, 2, 3), keepdims=True)
    )
    return pair.with_data(reference_sum / run_sum)


def _blend_runs(runs: Sequence[_Run], weights: Sequence[float]) -> Volume:
    """Return the weighted mean of the `runs` that have data at each voxel of the first, whose space they share."""
    reference = runs[0]
    image = reference.head.image
    grid = image.grid
    weighted_sum, weight_sum = np.zeros((2, *grid.shape), np.float32)
    for run, weight in zip(runs, weights, strict=True):
        run_grid = Grid(grid.shape, run.to_run @ grid.affine)
        if run is reference:
            values = image.data
            data_mask = run.data_mask.data
        else:
            values = np.maximum(sample_volume(run.head.image, run_grid.compute_points(), "cubic"), 0)
            values *= sample_on_grid(_estimate_gain(reference, run), grid, extend_edges=True)
            data_mask = sample_on_grid(run.data_mask, run_grid) > 0.99
        # The offset gives data of no confidence a weight where no run has better.
        voxel_weights = (sample_on_grid(run.confidence, run_grid) + 1e-3) * data_mask * np.float32(weight)
        weighted_sum += voxel_weights * values
        weight_sum += voxel_weights
    return image.with_data(weighted_sum / np.maximum(weight_sum, 1e-12))


def _build_average_head(runs: Sequence[_Run], weights: Sequence[float]) -> ValidatedHead:
    """Average the registered `runs` with `weights`, which sum to 1, on the grid of the first."""
    from_reference = np.linalg.inv(runs[0].to_run)
    runs = [replace(run, to_run=run.to_run @ from_reference) for run in runs]
    image = _blend_runs(runs, weights)
    return replace(
        runs[0].head,
        image=image,
        image_2mm=downsample_to_2mm(image),
        # It cannot be estimated from the average, in which resampling hides an earlier interpolation.
        acquired_voxel_mm=max(run.head.acquired_voxel_mm for run in runs),
        weighted_runs=[
            (run.head.image.apply_inverse_affine(run.to_run), weight) for run, weight in zip(runs, weights, strict=True)
        ],
        notes=list(dict.fromkeys(note for run in runs for note in run.head.notes)),
    )


def _drop_duplicates(heads: Mapping[str, ValidatedHead], notes: list[Message]) -> list[_Run]:
    """Return the distinct runs among `heads`, and append a note on each copy to `notes`."""
    runs: list[_Run] = []
    for file_name, head in sorted(heads.items()):
        if original := next((run.file_name for run in runs if _is_duplicate(run.head.image, head.image)), None):
            notes.append(Message("t1w_run_is_duplicate", t"{file_name} was left out, as a copy of {original}."))
        else:
            runs.append(_prepare_run(file_name, head))
    return runs


def _score_detail(run: _Run) -> float:
    """Return the sharpness of `run` in its own brain. Its noise is subtracted twice, as a penalty."""
    template_points, is_in_brain = _load_registration_points()
    points = apply_affine(np.linalg.inv(run.to_run) @ run.head.affine, template_points[:, is_in_brain])
    points = points[:, run.has_data(points)]
    return _measure_sharpness(run, points, 2 * _measure_relative_noise(run, points) ** 2)


def _select_majority_head(runs: Sequence[_Run], notes: list[Message]) -> list[_Run]:
    """Return the registered `runs` of the most frequent head, and append a note on each other run to `notes`.

    A tie goes to the run with the most detail, because extreme motion or noise also prevents a match.
    """
    clusters = _cluster_by_head(sorted(runs, key=lambda run: -run.head.template_correlation))
    max_size = max(map(len, clusters))
    candidates = [cluster for cluster in clusters if len(cluster) == max_size]
    matching_runs = (
        max(candidates, key=lambda cluster: max(map(_score_detail, cluster))) if len(candidates) > 1 else candidates[0]
    )
    matching_names = sorted(run.file_name for run in matching_runs)
    notes.extend(
        Message(
            "t1w_run_identity_mismatch",
            t"{file_name} was left out, because it does not match {matching_names:and}: it shows another head, or "
            t"extreme motion. Check that the scan that was used is of this participant.",
        )
        for file_name in sorted({run.file_name for run in runs}.difference(matching_names))
    )
    return matching_runs


def average_runs(heads: Mapping[str, ValidatedHead]) -> RunAverage:
    """Register and average the runs in `heads`, which have one protocol and are keyed by file name.

    A copy of another run, a run of another head, and a run with much more noise or motion than the best are left out.
    The reference run is the one with the largest weight among those that cover most of the brain and skull cap.
    """
    notes: list[Message] = []
    runs = _select_majority_head(_drop_duplicates(heads, notes), notes)
    template_points, is_in_brain = _load_registration_points()
    points = apply_affine(runs[0].head.affine, template_points)
    relative_weights = _compute_weights(runs, points[:, is_in_brain]).tolist() if len(runs) > 1 else [1.0]
    weight_by_run = {
        run: weight for run, weight in zip(runs, relative_weights, strict=True) if weight >= _MIN_RELATIVE_WEIGHT
    }
    notes.extend(
        Message(
            "t1w_run_low_quality", t"{file_name} was left out, as it has much more motion or noise than the best run."
        )
        for file_name in sorted(run.file_name for run in runs if run not in weight_by_run)
    )
    coverage = {run: run.head.image.grid.contains(apply_affine(run.to_run, points)).mean() for run in weight_by_run}
    min_coverage = max(coverage.values()) - _COVERAGE_TOLERANCE
    runs = sorted(weight_by_run, key=lambda run: (coverage[run] < min_coverage, -weight_by_run[run]))
    file_names = [run.file_name for run in runs]
    if len(runs) == 1:
        return RunAverage(runs[0].head, file_names, notes)
    weights = [weight_by_run[run] / sum(weight_by_run.values()) for run in runs]
    weighted_names = sorted(f"{name} ({weight:.0%})" for name, weight in zip(file_names, weights, strict=True))
    reference_name = file_names[0]
    note = Message(
        "t1w_runs_averaged",
        t"{weighted_names:and} were registered and averaged with these weights, on the grid of {reference_name}.",
    )
    return RunAverage(_build_average_head(runs, weights), file_names, [note, *notes])


def measure_mean_smoothness(head: RegisteredHead, csf_points: np.ndarray) -> dict[str, float]:
    """Return the weighted mean of `measure_smoothness` over the runs of `head` in which it can be measured.

    The smoothness of the average itself would reflect interpolation and reduced noise, and not motion.
    """
    images, weights = zip(*head.weighted_runs, strict=True)
    run_metrics = [measure_smoothness(image, head.warp, csf_points) for image in images]
    values = np.ma.masked_invalid([list(metrics.values()) for metrics in run_metrics])
    return dict(zip(run_metrics[0], np.ma.filled(np.ma.average(values, 0, weights), np.nan).tolist(), strict=True))
