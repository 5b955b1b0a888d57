"""Distortion from a B0 field map, which is validated against the diffusion images before it is applied.

As BIDS defines them, a field of f Hz displaces signal by f x TotalReadoutTime voxels along `PhaseEncodingDirection`.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse import csgraph

from bids_app.core.errors import DataError
from bids_app.core.imaging.affine import (
    RIGID_GENERATORS,
    PointSamples,
    fit_affine,
    make_mutual_information_cost,
    sample_mask_points,
)
from bids_app.core.imaging.filters import smooth_to_resolution, smooth_volume
from bids_app.core.imaging.morphology import compute_otsu_threshold, dilate_mask, find_largest_component
from bids_app.core.imaging.sampling import sample_on_grid, sample_volume
from bids_app.core.imaging.volume import Volume, apply_affine
from bids_app.core.messages import Message
from bids_app.participant.dwi.align import AlignedSeries
from bids_app.participant.dwi.distortion import DistortionField, estimate_distortion_from_reverse
from bids_app.participant.dwi.series import PhaseEncoding

_SMOOTHING_SIGMA_MM = 1.5
_RESOLUTION_MM = 4  # at which a series is compared with the magnitude image
_POINT_COUNT = 30_000
_MIN_OVERRIDE_GAIN = 0.01  # relative gain in mutual information that overrides a sidecar or rejects a field map
_DEFAULT_READOUT_TIME = 0.05  # s; it cancels out if neither a reference pair nor the series has a readout time


@dataclass(frozen=True, eq=False)
class FieldMap:
    """An off-resonance field, with the image by which it is registered to a series."""

    name: str
    field_hz: Volume
    magnitude: Volume  # an undistorted image of the head, in its pose when the field was measured
    is_sign_known: bool = True  # false if the true field may be `-field_hz`

    @classmethod
    def from_hertz(cls, name: str, field_hz: Volume, magnitude: Volume) -> FieldMap:
        """Smooth `field_hz`, and extrapolate it outside the head, where the measurement is noise."""
        head_mask = _compute_head_mask(name, field_hz, magnitude)
        nearest_indices = ndimage.distance_transform_edt(
            ~head_mask, field_hz.grid.zooms, return_distances=False, return_indices=True
        )
        extrapolated = field_hz.with_data(field_hz.data[tuple(nearest_indices)].astype(np.float32))
        field = np.where(head_mask, extrapolated.data, smooth_volume(extrapolated, 3 * _SMOOTHING_SIGMA_MM).data)
        return cls(name, smooth_volume(field_hz.with_data(field), _SMOOTHING_SIGMA_MM), magnitude)

    @classmethod
    def from_phase_difference(
        cls, name: str, radians: Volume, echo_time_difference: float, magnitude: Volume
    ) -> FieldMap:
        """Convert the wrapped phase difference between two echoes that are `echo_time_difference` seconds apart."""
        unwrapped = unwrap_phase(radians.data, _compute_head_mask(name, radians, magnitude))
        return cls.from_hertz(name, radians.with_data(unwrapped / (2 * np.pi * echo_time_difference)), magnitude)


def _compute_head_mask(name: str, field: Volume, magnitude: Volume) -> np.ndarray:
    """Return the voxels of `field` where `magnitude` has enough signal for a reliable phase."""
    values = sample_on_grid(magnitude, field.grid)
    if not values.min() < np.percentile(values, 99):
        raise DataError(f"the magnitude image of {name} is blank, or lies elsewhere")
    return find_largest_component(values > 0.4 * compute_otsu_threshold(values))


def _wrap_phase(radians: np.ndarray) -> np.ndarray:
    return (radians + np.pi) % (2 * np.pi) - np.pi


def unwrap_phase(radians: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Unwrap `radians` within a connected `mask`, along the minimum spanning tree of the phase differences.

    Scanners tune to the head's resonance frequency, so the solution whose median is nearest 0 is returned.
    """
    values = radians[mask].astype(float)
    node_index = np.cumsum(mask).reshape(mask.shape) - 1
    axis_edges = []
    for axis in range(3):
        is_inside = np.moveaxis(mask, axis, 0)
        nodes = np.moveaxis(node_index, axis, 0)
        is_edge = is_inside[:-1] & is_inside[1:]
        axis_edges.append([nodes[:-1][is_edge], nodes[1:][is_edge]])
    edges = np.hstack(axis_edges)
    first, second = edges
    differences = np.abs(_wrap_phase(values[first] - values[second]))
    roughness = np.bincount(edges.ravel(), np.tile(differences, 2)) / np.bincount(edges.ravel())
    costs = sparse.coo_array((differences + roughness[edges].sum(0) + 1e-6, (first, second)), (len(values),) * 2)
    _, parents = csgraph.breadth_first_order(csgraph.minimum_spanning_tree(costs), 0, directed=False)
    parents[0] = 0
    path_sums = _wrap_phase(values - values[parents])
    while parents.any():  # pointer jumping: each pass doubles the length of the path that is summed
        path_sums = path_sums + path_sums[parents]
        parents = parents[parents]
    path_sums += values[0]
    unwrapped = np.zeros(mask.shape, np.float32)
    unwrapped[mask] = path_sums - 2 * np.pi * np.rint(np.median(path_sums) / (2 * np.pi))
    return unwrapped


def _compute_mm_per_hertz(aligned: AlignedSeries, phase_encoding: PhaseEncoding, readout_time: float) -> float:
    grid = aligned.mask.grid
    return readout_time * float(grid.zooms[grid.find_closest_axis(phase_encoding.direction)])


def estimate_fieldmap_from_pair(
    first: AlignedSeries, second: AlignedSeries, main: AlignedSeries
) -> tuple[FieldMap, float]:
    """Return the field from the opposite series `first` and `second`, and the readout time to use for `main`."""
    distortion = estimate_distortion_from_reverse(first, second)[0]
    pair_encoding = distortion.phase_encoding
    main_readout_time = main.series.phase_encoding and main.series.phase_encoding.readout_time
    pair_readout_time = pair_encoding.readout_time or main_readout_time or _DEFAULT_READOUT_TIME
    field_hz = distortion.displacement_mm.data / _compute_mm_per_hertz(first, pair_encoding, pair_readout_time)
    name = f"{first.series.name} and {second.series.name}"
    magnitude = distortion.correct_image(first.shell_means.get_channel(0))
    fieldmap = FieldMap(name, magnitude.with_data(field_hz), magnitude, pair_encoding.is_sign_known)
    return fieldmap, main_readout_time or pair_readout_time


class _FieldMapScorer:
    """Scores a candidate correction by the similarity of the corrected series to the field map's magnitude image."""

    def __init__(self, main: AlignedSeries, fieldmap: FieldMap, readout_time: float) -> None:
        self.main = main
        self.field_hz = fieldmap.field_hz
        self.readout_time = readout_time
        self.shell_means = smooth_to_resolution(main.shell_means.with_data(main.shell_means.data[:2]), _RESOLUTION_MM)
        self.points = sample_mask_points(dilate_mask(main.mask, 6), _POINT_COUNT)
        self.magnitude = smooth_to_resolution(fieldmap.magnitude, _RESOLUTION_MM)
        coarse_b0 = smooth_to_resolution(main.shell_means.get_channel(0), 10)
        coarse_magnitude = smooth_to_resolution(fieldmap.magnitude, 10)
        target = PointSamples(self.points, sample_volume(coarse_b0, self.points, extend_edges=True))
        self.initial_pose = fit_affine(
            target, coarse_magnitude, np.eye(4), RIGID_GENERATORS, make_mutual_information_cost
        ).matrix

    def build_distortion(self, phase_encoding: PhaseEncoding, pose: np.ndarray, scale: float = 1) -> DistortionField:
        """Convert the field, times `scale`, to a displacement. `pose` maps the series' points to the field map's."""
        points = apply_affine(pose, self.shell_means.grid.compute_points())
        field_hz = sample_volume(self.field_hz, points, extend_edges=True)
        mm_per_hertz = np.float32(scale * _compute_mm_per_hertz(self.main, phase_encoding, self.readout_time))
        return DistortionField(self.shell_means.with_data(field_hz * mm_per_hertz), phase_encoding)

    def score_encoding(self, phase_encoding: PhaseEncoding, scale: float = 1) -> tuple[float, np.ndarray]:
        """Return the mutual information, summed over the b=0 and the weighted image, and the refined pose."""
        pose = self.initial_pose
        for _ in range(2):  # the pose positions the field, and the corrected image refines the pose
            points, jacobian = self.build_distortion(phase_encoding, pose, scale).displace_points(self.points)
            corrected = sample_volume(self.shell_means, points, extend_edges=True) * jacobian
            target = PointSamples(self.points, corrected[0])
            pose = fit_affine(
                target, self.magnitude, pose, RIGID_GENERATORS, make_mutual_information_cost, tolerance_mm=0.1
            ).matrix
        magnitude = sample_volume(self.magnitude, apply_affine(pose, self.points), extend_edges=True)
        weights = np.full(len(magnitude), 1 / len(magnitude))
        cost = sum(make_mutual_information_cost(channel, weights, magnitude)(magnitude)[0] for channel in corrected)
        return -cost, pose


def estimate_distortion_from_fieldmap(
    main: AlignedSeries, fieldmap: FieldMap, readout_time: float
) -> tuple[DistortionField | None, Message | None]:
    """Convert `fieldmap` to a distortion of `main`, along the direction that the images support.

    Returns
    -------
    distortion : DistortionField or None
        None if the images match better with the field scaled by 0 or by 3.
    note : Message or None
        Set if the images contradict the field map or the sidecar's direction.
    """
    scorer = _FieldMapScorer(main, fieldmap, readout_time)
    sidecar_encoding = main.series.phase_encoding
    axis_encodings = [PhaseEncoding.from_axis(main.mask.grid, axis, sidecar_encoding) for axis in range(3)]
    candidates = [
        replace(encoding, direction=sign * encoding.direction, is_sign_known=True)
        for encoding in axis_encodings
        for sign in (1, -1)
    ]
    scores = {}
    poses = {}
    for encoding in candidates:
        scores[encoding], poses[encoding] = scorer.score_encoding(encoding)
    if sidecar_encoding and not fieldmap.is_sign_known:
        sidecar_encoding = replace(sidecar_encoding, is_sign_known=False)
    compatible = [
        encoding
        for encoding in candidates
        if sidecar_encoding is None or sidecar_encoding.compare_polarity(encoding) > 0
    ]
    best = max(candidates, key=scores.__getitem__)
    best_compatible = max(compatible or candidates, key=scores.__getitem__)
    selected = best if scores[best] > (1 + _MIN_OVERRIDE_GAIN) * scores[best_compatible] else best_compatible

    rescaled_score = max(scorer.score_encoding(selected, scale)[0] for scale in (0, 3))
    if rescaled_score > (1 + _MIN_OVERRIDE_GAIN) * scores[selected]:
        return None, Message(
            "fieldmap_scale_mismatch",
            t"{fieldmap.name} was not used, since the distortion that it gives is not that of {main.series.name}; "
            t"check its units or echo times, and the series' TotalReadoutTime.",
        )
    distortion = scorer.build_distortion(selected, poses[selected])
    if selected in compatible:
        return distortion, None
    return distortion, Message(
        "phase_direction_overridden_by_fieldmap",
        t"The field from {fieldmap.name} corrects {main.series.name} only along another direction than the sidecar's. "
        t"The images were followed.",
    )
