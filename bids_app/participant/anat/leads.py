"""Detection and inpainting of deep brain stimulation leads: thin, straight signal voids in brain tissue."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from bids_app.core.atlases import pack
from bids_app.core.imaging.filters import inpaint_holes, smooth_volume
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.participant.anat.tissues import TissueModel

LEAD_ARTEFACT_RADIUS_MM = 4.0
# Lacunes and perivascular spaces are shorter than these two limits.
_MIN_DETECTED_LENGTH_MM = 25  # without the gaps
_MIN_TOTAL_LENGTH_MM = 35
_MAX_GAP_MM = 25  # where a lead crosses a ventricle or a sulcus
_MAX_INTENSITY_RATIO = 0.72  # of a lead to the darkest side of its surroundings
_AXIS_OFFSETS_MM = np.arange(-110.0, 111.0)  # 1 mm apart, so that a sample count is a length


@dataclass(frozen=True, eq=False)
class Lead:
    """A line segment in the scan's world coordinates."""

    start: np.ndarray
    end: np.ndarray

    def compute_distance(self, points: np.ndarray) -> np.ndarray:
        """Return the distance in mm from each of `points`, of shape (3, n), to the segment."""
        offsets = points - self.start[:, None]
        axis = self.end - self.start
        axis_fraction = np.clip(axis @ offsets / (axis @ axis), 0, 1)
        return np.linalg.norm(offsets - np.outer(axis, axis_fraction), axis=0)


def _trace_lead(image: Volume, model: TissueModel, seed_points: np.ndarray, superior: np.ndarray) -> Lead | None:
    """Extend the line through `seed_points` in both directions while it has a dark core inside a bright ring.

    Return None if the result is too short, or over 60 degrees from the unit vector `superior`: leads enter from the
    top of the head, whereas ventricular horns, which can also be thin tubes, are almost horizontal.
    """
    for _ in range(3):
        centre = seed_points.mean(1)
        direction, *normals = np.linalg.svd(seed_points - centre[:, None], full_matrices=False)[0].T
        angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
        circle = np.outer(normals[0], np.cos(angles)) + np.outer(normals[1], np.sin(angles))
        axis_points = centre[:, None] + np.outer(direction, _AXIS_OFFSETS_MM)
        core_points = axis_points[:, :, None] + np.hstack([0 * circle[:, :1], 0.8 * circle, 1.6 * circle])[:, None]
        core_values = sample_volume(image, core_points)
        ring_min = sample_volume(
            image, axis_points[:, :, None] + (LEAD_ARTEFACT_RADIUS_MM + 0.5) * circle[:, None]
        ).min(-1)
        indices = np.flatnonzero(
            (core_values.min(-1) < _MAX_INTENSITY_RATIO * ring_min) & (ring_min > (model.csf + 3 * model.grey) / 4)
        )
        indices = max(np.split(indices, np.flatnonzero(np.diff(indices) > _MAX_GAP_MM) + 1), key=len)
        if len(indices) < 8:
            return None
        seed_points = core_points[:, indices, core_values[indices].argmin(-1)]
    if (
        len(indices) < _MIN_DETECTED_LENGTH_MM
        or np.ptp(indices) < _MIN_TOTAL_LENGTH_MM
        or abs(direction @ superior) < 0.5
    ):
        return None
    return Lead(axis_points[:, indices[0]] - 2 * direction, axis_points[:, indices[-1]] + 2 * direction)


def find_leads(
    image_2mm: Volume, image_1mm: Volume, model: TissueModel, template_points: np.ndarray, affine: np.ndarray
) -> list[Lead]:
    """Detect candidate leads in `image_2mm`, and trace them in `image_1mm`.

    `template_points` holds the template coordinates of the voxels of `image_2mm`. `affine` maps template to scan.
    """
    subcortical_mask = sample_volume(pack.load_territory_fractions(), template_points)[:2].sum(0) > 0.5
    local_mean = smooth_volume(image_2mm, 3).data
    components, _ = ndimage.label(
        subcortical_mask & (image_2mm.data < _MAX_INTENSITY_RATIO * local_mean) & (local_mean > model.grey),
        np.ones((3, 3, 3)),
    )
    leads: list[Lead] = []
    superior = affine[:3, 2] / np.linalg.norm(affine[:3, 2])
    for component_id, box in enumerate(ndimage.find_objects(components), 1):
        if np.linalg.norm([axis.stop - axis.start for axis in box] * image_2mm.grid.zooms) < 12:
            continue
        seed_points = Volume(components[box] == component_id, image_2mm.grid.crop(box).affine).find_nonzero_points()
        is_duplicate = any(np.median(lead.compute_distance(seed_points)) < LEAD_ARTEFACT_RADIUS_MM for lead in leads)
        if (
            not is_duplicate
            and seed_points.shape[1] > 3
            and (lead := _trace_lead(image_1mm, model, seed_points, superior))
        ):
            leads.append(lead)
    return leads


def make_lead_mask(image: Volume, leads: list[Lead], radius_mm: float = LEAD_ARTEFACT_RADIUS_MM) -> Volume:
    """Return the mask of the voxels of `image` within `radius_mm` of any of `leads`."""
    mask = np.zeros(image.grid.shape, bool)
    for lead in leads:
        box = image.grid.compute_bounding_box(np.column_stack([lead.start, lead.end]), radius_mm)
        points = image.grid.crop(box).compute_points()
        mask[box] |= lead.compute_distance(points.reshape(3, -1)).reshape(points.shape[1:]) < radius_mm
    return image.with_data(mask)


def inpaint_leads(image: Volume, leads: list[Lead]) -> Volume:
    """Return `image` with the artefact of each lead inpainted from the surrounding tissue."""
    return inpaint_holes(image, make_lead_mask(image, leads).data, 2) if leads else image
