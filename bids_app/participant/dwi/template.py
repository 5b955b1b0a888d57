"""The registration of a diffusion scan to a study template, and its measures through that template."""

import numpy as np

from bids_app.core.atlases.regional import RegionalMeasure
from bids_app.core.imaging.deformable import RegistrationLevel
from bids_app.core.imaging.template import TemplateSubject
from bids_app.core.imaging.volume import Volume
from bids_app.core.imaging.warp import Warp, compute_deviatoric_tensors
from bids_app.dataset.saved_scan import ScanDerivatives, get_dwi_metric_role
from bids_app.participant.dwi.registration import build_registration_channels
from bids_app.participant.dwi.standard import DIFFUSION_METRICS, measure_in_standard_space
from bids_app.participant.modality import TemplateSupport

DWI_TEMPLATE_LEVELS = [RegistrationLevel(3, 12, 2, 0.6), RegistrationLevel(2, 15, 2, 0.6)]
# FA, tissue fraction, and the six tensor elements. Off-diagonal elements count twice, as in the Frobenius norm.
_CHANNEL_WEIGHTS = np.array([1, 0.5, 0.25, 0.5, 0.5, 0.25, 0.5, 0.25], np.float32)
_TENSOR_ROLE = get_dwi_metric_role("diffusivity")
_MAX_DISPLAY_FA = 0.8


def make_tensor_subject(
    fa: Volume, md: np.ndarray, mask: np.ndarray, elements: np.ndarray | None, warp: Warp
) -> TemplateSubject:
    """Stack the scalar registration channels and the deviatoric tensor of one scan.

    Parameters
    ----------
    fa : Volume
        Native FA, on whose grid `md`, `mask` and `elements` lie.
    md, mask : ndarray, shape (i, j, k)
        Mean diffusivity, and the brain mask.
    elements : ndarray, shape (6, i, j, k), or None
        The tensor as xx, xy, xz, yy, yz and zz. If None, as for a suspect gradient table, only FA and MD are used.
    warp : Warp
        The initial map from template points to the scan's.
    """
    scalar_channels = build_registration_channels(fa, md, mask).data
    tensor_channels = np.zeros((6, *mask.shape), np.float32)
    if elements is not None:
        tensor_channels = compute_deviatoric_tensors(elements) * scalar_channels[0] / np.maximum(fa.data, 1e-6)
    weights = _CHANNEL_WEIGHTS * (np.arange(8) < (2 if elements is None else 8))
    return TemplateSubject(fa.with_data(np.concatenate([scalar_channels, tensor_channels])), weights, warp)


def _compute_brightness(channels: np.ndarray) -> np.ndarray:
    """Scale the first of `channels`, which is FA, for display."""
    return channels[0] / _MAX_DISPLAY_FA


def _has_tensor(scan: ScanDerivatives) -> bool:
    """Return whether the tensor of `scan` was saved, which it is not if the gradient table is suspect."""
    return scan.has_image(_TENSOR_ROLE)


def _read_subject(scan: ScanDerivatives) -> TemplateSubject:
    tensor_roles = [_TENSOR_ROLE] if _has_tensor(scan) else []
    maps, mask = scan.read_native_images(get_dwi_metric_role("fa"), get_dwi_metric_role("md"), *tensor_roles)
    tensor_elements = maps.data[2:] if tensor_roles else None
    return make_tensor_subject(maps.get_channel(0), maps.data[1], mask.data > 0, tensor_elements, scan.read_warp())


def _remeasure_scan(
    scan: ScanDerivatives, subject: TemplateSubject, warp: Warp
) -> tuple[dict[str, Volume], list[RegionalMeasure]]:
    roles = filter(scan.has_image, map(get_dwi_metric_role, DIFFUSION_METRICS))
    return measure_in_standard_space(*scan.read_native_images(*roles), warp)


DWI_TEMPLATE_SUPPORT = TemplateSupport(
    levels=DWI_TEMPLATE_LEVELS,
    registration_features="the whole tensor with reorientation",
    caption="The fractional anisotropy of the template to which the diffusion scans were registered.",
    compute_brightness=_compute_brightness,
    read_subject=_read_subject,
    remeasure=_remeasure_scan,
    can_represent_study=_has_tensor,
)
