"""The QC figure of a participant's change between two visits."""

import numpy as np

from bids_app.core.imaging.filters import smooth_volume
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume, apply_affine
from bids_app.participant.longitudinal.cells import repeat_over_cells
from bids_app.participant.longitudinal.pipeline import ParticipantChange
from bids_app.report import slices
from bids_app.report.slices import STRIP_HEIGHT_PX, T1W_DISPLAY_MAX, SliceMosaic

_COLOUR_LIMITS_PERCENT = (5, 10, 20, 40)  # the first that exceeds the map's 99th percentile is used
_SMOOTHING_SIGMA_MM = 2.5


def _smooth_percent_change(change: ParticipantChange, session_id: str) -> Volume:
    """Smooth the change in per cent within tissue and CSF separately, since they change in opposite directions."""
    tissue_fraction = change.template.tissue_fraction
    session_change = change.session_changes[session_id]
    divergence = repeat_over_cells(session_change.divergence)

    def smooth_change(fraction: np.ndarray, surface_change: np.ndarray) -> np.ndarray:
        channels = tissue_fraction.with_data(np.stack([fraction * divergence + surface_change, fraction]))
        local_change, local_volume = smooth_volume(channels, _SMOOTHING_SIGMA_MM).data
        return 100 * local_change / np.maximum(local_volume, 1e-3)

    tissue_change = smooth_change(tissue_fraction.data, session_change.surface_change)
    csf_change = smooth_change(1 - tissue_fraction.data, -session_change.surface_change)
    return tissue_fraction.with_data(np.where(tissue_fraction.data > 0.5, tissue_change, csf_change))


def render_change_figures(change: ParticipantChange, session_id: str) -> dict[str, bytes]:
    """Render the reference visit and `session_id` in a common pose and scale, and the map of change.

    Both visits are overlaid with the outline of the reference. The result maps the figure's name to a WebP image.
    """
    mosaic = SliceMosaic(3 * STRIP_HEIGHT_PX)
    template = change.template
    session_ids = (change.reference_session, session_id)
    visit_indices = [change.session_ids.index(name) for name in session_ids]
    reference_visit = template.visits[visit_indices[0]]
    reference_pose = template.poses[visit_indices[0]]
    points = apply_affine(np.linalg.inv(reference_pose) @ reference_visit.warp.affine, slices.get_whole_brain_points())
    images = [
        sample_volume(template.visits[index].brain, apply_affine(template.poses[index], points))
        for index in visit_indices
    ]
    tissue_mask = sample_volume(reference_visit.tissue_fraction, apply_affine(reference_pose, points)) > 0.5
    for row, (image, name) in enumerate(zip(images, session_ids, strict=True)):
        mosaic.draw_outline(mosaic.draw_strip(row, name, image, T1W_DISPLAY_MAX), tissue_mask, slices.OVERLAY_YELLOW)
    mosaic.draw_legend((460, 6), {f"the brain's surface in {change.reference_session}": slices.OVERLAY_YELLOW})

    percent_change = sample_volume(_smooth_percent_change(change, session_id), points)
    overlap_mask = np.minimum(*images) > 0
    change_percentile = np.percentile(np.abs(percent_change[tissue_mask & overlap_mask]), 99)
    limit = next((limit for limit in _COLOUR_LIMITS_PERCENT if change_percentile < limit), _COLOUR_LIMITS_PERCENT[-1])
    corner = mosaic.draw_strip(2, "Change in volume", images[1], T1W_DISPLAY_MAX)
    mosaic.draw_overlay(corner, slices.apply_colourmap(percent_change, "RdBu_r", -limit, limit), overlap_mask, 0.8)
    mosaic.draw_colour_bar((600, 2 * STRIP_HEIGHT_PX + 6), "RdBu_r", (f"shrank by {limit}%", f"grew by {limit}%"))
    return mosaic.encode_webp("change", "T1w")
