"""The midsagittal plane of one scan, and the landmarks in it that define Oba's lines."""

from dataclasses import dataclass

import numpy as np

from bids_app.core.atlases import pack
from bids_app.core.atlases.landmarks import BRAINSTEM_LANDMARKS, compute_height_above_notch, compute_height_above_plane
from bids_app.core.imaging.filters import apply_ramp
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Grid, Volume, apply_affine, make_translation
from bids_app.core.imaging.warp import Warp
from bids_app.core.messages import Message
from bids_app.participant.anat.tissues import TissueModel

# Template points: the midline of the brainstem and third ventricle.
_MIDLINE_POINTS = Grid.from_bounds((0, -44, -56), (0, 4, 4), 2).compute_points().reshape(3, -1)
_LANDMARK_NAMES = ("upper_notch", "tectum_lower_edge", "lower_notch")
_PATCH_OFFSETS_MM = 3 * np.random.default_rng(0).standard_normal((3, 2000), np.float32)
_MIN_PATCH_CORRELATION = 0.5


@dataclass(frozen=True, eq=False)
class BrainstemLandmarks:
    """Landmark coordinates as (y, z) in mm. At those of `missing_names`, the scan does not resemble the template."""

    frame_to_scan: np.ndarray  # rigid; x = 0 in the frame is the midsagittal plane
    coordinates: dict[str, np.ndarray]  # in the frame
    missing_names: tuple[str, ...] = ()

    def to_frame(self, points: np.ndarray) -> np.ndarray:
        """Map `points` from the scan's world coordinates to the frame."""
        return apply_affine(np.linalg.inv(self.frame_to_scan), points)

    def get_missing_reason(self, *required_names: str) -> Message | None:
        """Return a reason that names the first of `required_names` that was not detected, or None if all were."""
        for name in required_names:
            if name in self.missing_names:
                landmark = name.replace("_", " ")
                return Message("brainstem_landmark_not_found", t"a landmark of the brainstem was not found: {landmark}")
        return None

    @property
    def oba_line_direction(self) -> np.ndarray:
        """The unit vector along Oba's lines, from posterior to anterior."""
        offset = self.coordinates["upper_notch"] - self.coordinates["tectum_lower_edge"]
        return offset / np.linalg.norm(offset)

    def compute_height_above_medulla(self, frame_points: np.ndarray) -> np.ndarray:
        """Return the signed distance in mm from Oba's second line, the lower boundary of the pons."""
        return compute_height_above_plane(frame_points, self.coordinates["lower_notch"], self.oba_line_direction)

    def compute_height_above_pons(self, frame_points: np.ndarray) -> np.ndarray:
        """Return the signed distance in mm from Oba's first line, the upper boundary of the pons."""
        return compute_height_above_notch(
            frame_points, self.coordinates["upper_notch"], self.coordinates["tectum_lower_edge"]
        )


def _fit_midsagittal_frame(warp: Warp) -> np.ndarray:
    """Return the rigid transform to the scan from RAS axes whose plane x = 0 best fits the warped midline."""
    points = warp.map_forward(_MIDLINE_POINTS).astype(float)
    centre = points.mean(1)
    right = np.linalg.svd(points - centre[:, None], full_matrices=False)[0][:, 2]
    right *= np.sign(right @ warp.affine[:3, 0])
    superior = np.cross(right, warp.affine[:3, 1])
    superior /= np.linalg.norm(superior)
    frame_to_scan = make_translation(centre)
    frame_to_scan[:3, :3] = np.column_stack([right, np.cross(superior, right), superior])
    return frame_to_scan


def find_landmarks(image: Volume, model: TissueModel, warp: Warp) -> BrainstemLandmarks:
    """Map each landmark of the template through `warp`, and test whether `image` shows it there."""
    frame_to_scan = _fit_midsagittal_frame(warp)
    coordinates = {}
    missing_names = []
    for name in _LANDMARK_NAMES:
        template_point = np.array([0, *BRAINSTEM_LANDMARKS[name]], np.float32)[:, None]
        frame_point = apply_affine(np.linalg.inv(frame_to_scan), warp.map_forward(template_point))
        coordinates[name] = frame_point[1:, 0].astype(float)
        patch_points = template_point + _PATCH_OFFSETS_MM
        # Clipping at white matter suppresses bright arteries.
        patch = apply_ramp(sample_volume(image, warp.map_forward(patch_points)), model.csf, model.white)
        expected = sample_volume(pack.load_t1w_template(), patch_points)
        if not (np.ptp(patch) > 0 and np.corrcoef(patch, expected)[0, 1] > _MIN_PATCH_CORRELATION):
            missing_names.append(name)
    return BrainstemLandmarks(frame_to_scan, coordinates, tuple(missing_names))
