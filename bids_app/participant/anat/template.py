"""The registration of a T1w's tissue maps to a study template, and grey-matter measures through that template."""

import numpy as np

from bids_app.core.atlases import pack
from bids_app.core.atlases.regional import RegionalMeasure
from bids_app.core.imaging.deformable import RegistrationLevel
from bids_app.core.imaging.sampling import resample_volume, sample_on_grid, sample_volume
from bids_app.core.imaging.template import TemplateSubject
from bids_app.core.imaging.volume import Volume
from bids_app.core.imaging.warp import Warp
from bids_app.dataset.saved_scan import ScanDerivatives
from bids_app.participant.anat.coverage import ScanCoverage
from bids_app.participant.anat.volumes import compute_grey_matter_means
from bids_app.participant.modality import TemplateSupport

T1W_TEMPLATE_LEVELS = [RegistrationLevel(2.5, 15, 2.3, 0.5, 1), RegistrationLevel(1.5, 20, 2.5, 0.4, 1)]
_GREY_MATTER_BRIGHTNESS = 0.55  # relative to white matter, as in a T1w


def make_tissue_subject(tissue_fractions: Volume, warp: Warp) -> TemplateSubject:
    """Return the template subject for the grey and white `tissue_fractions`, downsampled to 1 mm if they are finer."""
    if tissue_fractions.grid.zooms.min() < 0.95:
        tissue_fractions = resample_volume(tissue_fractions, tissue_fractions.grid.with_spacing(1))
    return TemplateSubject(tissue_fractions, np.ones(2, np.float32), warp)


def compute_modulated_grey_matter(
    subject: TemplateSubject, warp: Warp, coverage: Volume
) -> tuple[Volume, list[RegionalMeasure]]:
    """Return the Jacobian-modulated grey matter of `subject` on `pack.OUTPUT_GRID`, and its regional means.

    `warp` maps standard space to the scan. `coverage`, in standard space, is positive where the scan is valid.
    """
    grid = pack.load_t1w_template().grid
    modulated = (
        sample_volume(subject.image.get_channel(0), warp.map_forward(grid.compute_points()))
        * warp.resample_field(grid).compute_jacobian().data
    )
    measures = compute_grey_matter_means(modulated, ScanCoverage(sample_on_grid(coverage, grid) > 0))
    return resample_volume(Volume(modulated, grid.affine), pack.OUTPUT_GRID), measures


def _compute_brightness(channels: np.ndarray) -> np.ndarray:
    grey_matter, white_matter = channels
    return _GREY_MATTER_BRIGHTNESS * grey_matter + white_matter


def _read_subject(scan: ScanDerivatives) -> TemplateSubject:
    tissue_fractions, _ = scan.read_native_images("label-GM_probseg", "label-WM_probseg")
    return make_tissue_subject(tissue_fractions, scan.read_warp())


def _remeasure_scan(
    scan: ScanDerivatives, subject: TemplateSubject, warp: Warp
) -> tuple[dict[str, Volume], list[RegionalMeasure]]:
    modulated_map, rows = compute_modulated_grey_matter(subject, warp, scan.read_standard_map("coverage"))
    return {"gm": modulated_map}, rows


T1W_TEMPLATE_SUPPORT = TemplateSupport(
    levels=T1W_TEMPLATE_LEVELS,
    registration_features="grey and white matter",
    caption="The template of grey and white matter to which the T1w scans were registered.",
    compute_brightness=_compute_brightness,
    read_subject=_read_subject,
    remeasure=_remeasure_scan,
)
