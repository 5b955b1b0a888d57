"""The images and the transform of one processed scan, read from the participant level's outputs."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bids_app.core.atlases import pack
from bids_app.core.errors import DataError
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.core.imaging.warp import Warp
from bids_app.core.measures import MEASURE_DEFINITIONS, MODALITY_DEFINITIONS
from bids_app.dataset.images import read_point_map, read_volume, read_volumes
from bids_app.dataset.status import ProcessingStatus

_FREE_WATER_PARAM_LABELS = {"fw": "fw", "fa_t": "fat"}  # a BIDS label has no underscore
_CROP_MARGIN_MM = 10
_AFFINE_FIT_STRIDE = 5  # the affine of a warp is fitted to every fifth intracranial point


def get_dwi_metric_role(metric: str) -> str:
    """Return the role (see `ScanOutputWriter`) of the map of the tensor or free-water `metric`."""
    if metric in _FREE_WATER_PARAM_LABELS:
        return f"model-fwdti_param-{_FREE_WATER_PARAM_LABELS[metric]}_dwimap"
    return f"model-tensor_param-{metric}_dwimap"


def get_standard_map_role(measure: str) -> str:
    """Return the role of the standard-space map of `measure`, without its `space` entity."""
    return MEASURE_DEFINITIONS[measure].map_role or get_dwi_metric_role(measure)


def _get_role_with_space(measure: str) -> str:
    return f"space-{pack.TEMPLATE_SPACE}_{get_standard_map_role(measure)}"


@dataclass(frozen=True, eq=False)
class ScanDerivatives:
    """Reads the outputs that `status` lists. Each `read_` method raises `DataError` if its image is not listed."""

    output_directory: Path  # the directory that the paths in `status` are relative to
    modality: str
    status: ProcessingStatus

    @property
    def native_space(self) -> str:
        """The label of the scan's own space in the file names of its transforms."""
        return MODALITY_DEFINITIONS[self.modality].suffix

    def has_image(self, role: str) -> bool:
        """Return whether the status lists a NIfTI image for `role`."""
        return f"{role}.nii.gz" in self.status.outputs

    def has_standard_map(self, measure: str) -> bool:
        """Return whether the status lists a standard-space map of `measure`."""
        return self.has_image(_get_role_with_space(measure))

    def _get_image_path(self, role: str) -> Path:
        if not self.has_image(role):
            scan_name = next(iter(self.status.inputs), "a scan")
            raise DataError(f"the outputs of {scan_name} lack {role}; delete them, and run the participant level again")
        return self.output_directory / self.status.outputs[f"{role}.nii.gz"]

    def read_standard_map(self, measure: str) -> Volume:
        """Read the standard-space map of `measure`."""
        return read_volume(self._get_image_path(_get_role_with_space(measure)))

    def read_masked_standard_map(self, measure: str) -> np.ndarray:
        """Read the voxels of the standard-space map of `measure`, with NaN outside the scan's coverage."""
        is_covered = self.read_standard_map("coverage").data > 0
        return np.where(is_covered, self.read_standard_map(measure).data, np.nan)

    def read_native_images(self, *roles: str) -> tuple[Volume, Volume]:
        """Return the concatenated channels of `roles`, and the brain mask; both cropped to the brain, in RAS order."""
        mask = read_volume(self._get_image_path("desc-brain_mask"))
        bounding_box = mask.grid.compute_bounding_box(mask.find_nonzero_bounds(), _CROP_MARGIN_MM)
        channels = np.concatenate([read_volumes(self._get_image_path(role)).crop(bounding_box).data for role in roles])
        mask = mask.crop(bounding_box)
        return mask.with_data(channels).as_ras(), mask.as_ras()

    def read_cropped_image(self, role: str) -> Volume:
        """Read the image of `role`, cropped to its non-zero voxels plus a margin, in RAS order."""
        image = read_volume(self._get_image_path(role))
        return image.crop(image.grid.compute_bounding_box(image.find_nonzero_bounds(), _CROP_MARGIN_MM)).as_ras()

    def read_warp(self) -> Warp:
        """Read the warp that maps points from standard space to the scan.

        The file stores no affine, so the warp's is the least-squares fit over the intracranial cavity.
        """
        role = f"from-{self.native_space}_to-{pack.TEMPLATE_SPACE}_mode-image_xfm"
        point_map = read_point_map(self._get_image_path(role))
        points = pack.load_intracranial_points()[:, ::_AFFINE_FIT_STRIDE].astype(float)
        homogeneous_points = np.vstack([points, np.ones(points.shape[1])])
        coefficients, *_ = np.linalg.lstsq(homogeneous_points.T, sample_volume(point_map, points).T)
        affine = np.eye(4)
        affine[:3] = coefficients.T
        return Warp.from_mapped_points(point_map.grid, point_map.data, affine)
