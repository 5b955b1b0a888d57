"""The T1w outputs of one visit that the measurement of change reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bids_app.core.imaging.volume import Volume
from bids_app.core.imaging.warp import Warp
from bids_app.dataset.saved_scan import ScanDerivatives
from bids_app.dataset.status import ProcessingStatus, read_regional_table
from bids_app.participant.anat.modality import T1W


@dataclass(frozen=True, eq=False)
class VisitImages:
    """The results of the T1w stage for one visit. All images except `skull` share a grid."""

    brain: Volume  # bias-corrected, with white matter near 1, and zero outside the skull
    tissue_fraction: Volume  # 1 minus the CSF fraction
    main_labels: Volume  # `MAIN_LABELS`
    anatomical_labels: Volume  # Neuromorphometrics
    skull: Volume | None
    warp: Warp  # from template points to the scan's
    volumes: Mapping[tuple[str, str], float]  # by (atlas, region)
    missing_reasons: Mapping[tuple[str, str], str]  # likewise, for the volumes that are n/a

    @property
    def voxel_mm(self) -> float:
        """The side of a cube with the volume of a voxel."""
        return float(np.cbrt(self.brain.grid.voxel_volume))


_LABEL_IMAGE_ROLES = ("atlas-parkscan_dseg", "atlas-Neuromorphometrics_dseg")
_SKULL_IMAGE_ROLE = "desc-skull_T1w"


def read_visit_anatomy(output_directory: Path, status: ProcessingStatus) -> VisitImages:
    """Read the outputs of the T1w scan that `status` describes."""
    scan = ScanDerivatives(output_directory, T1W.name, status)
    images, mask = scan.read_native_images("desc-preproc_T1w", "label-CSF_probseg", *_LABEL_IMAGE_ROLES)
    brain, csf_fraction, *label_channels = images.data
    main_labels, anatomical_labels = (mask.with_data(image.astype(np.uint8)) for image in label_channels)
    volumes = read_regional_table(output_directory, status).query("measure == 'volume'").set_index(["atlas", "region"])
    return VisitImages(
        brain=mask.with_data(brain.copy()),
        tissue_fraction=mask.with_data((1 - csf_fraction) * (mask.data > 0)),
        main_labels=main_labels,
        anatomical_labels=anatomical_labels,
        skull=scan.read_cropped_image(_SKULL_IMAGE_ROLE) if scan.has_image(_SKULL_IMAGE_ROLE) else None,
        warp=scan.read_warp(),
        volumes=volumes["value"].to_dict(),
        missing_reasons=volumes["reason"].dropna().to_dict(),
    )
