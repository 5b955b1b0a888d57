"""Detection of the skull's inner table in intensity profiles along outward rays.

A profile holds the intensities at `DEPTHS_MM`, relative to white matter. It crosses cortex, CSF, dura, the inner
table, marrow, the outer table and scalp. If bone is darker than CSF, a threshold locates the table on each ray. If it
is not, as in a noisy scan with strong T1 weighting, the table is only a shallow minimum between dura and marrow. That
is ambiguous on a single ray, so it is located as a smooth surface through all rays.
"""

import numpy as np

from bids_app.core.imaging.filters import apply_ramp
from bids_app.participant.anat.tissues import TissueModel

STEP_MM = 0.5
DEPTHS_MM = np.arange(-7, 22, STEP_MM, dtype=np.float32)  # outward from a reference surface

_MAX_CUMULATIVE_RISE = 0.35  # mm times white-matter intensity; dura stays below it, and marrow or scalp exceeds it
_MIN_BONE_CONTRAST = 0.12  # between CSF and bone, relative to white matter; a smaller difference is noise
_MAX_TABLE_THICKNESS_MM = 5.5
_SLOPE_COST_PER_MM = 0.4  # of a difference in depth between adjacent rays; a distinct edge of the dura scores 1


def locate_dark_bone(profiles: np.ndarray, model: TissueModel, voxel_mm: float) -> tuple[np.ndarray, np.ndarray, float]:
    """Locate the inner table on each ray as the transition from CSF to darker bone.

    `profiles` has shape (ray, depth). Return the depths in mm, the confidence in [0, 1] that each ray reached bone, and
    the intensity of bone relative to white matter.
    """
    csf = model.csf / model.white
    grey = model.grey / model.white
    running_min = np.minimum.accumulate(profiles, axis=-1)
    is_past_brain = (running_min < csf + 0.4 * (grey - csf)) | (DEPTHS_MM > 1)
    rise = np.maximum(profiles - np.maximum(running_min, csf + 0.3 * (grey - csf)), 0) * is_past_brain
    # Where the scalp is as dark as dura, a ray would continue into air and mistake it for bone, so any rise counts.
    is_unterminated = rise.sum(-1, keepdims=True) * STEP_MM < _MAX_CUMULATIVE_RISE
    rise = np.where(is_unterminated, (profiles - running_min) * is_past_brain, rise)
    search_mask = np.cumsum(rise, axis=-1) * STEP_MM < _MAX_CUMULATIVE_RISE
    min_intensity = np.where(search_mask, running_min, np.inf).min(-1)

    def find_last_depth(condition: np.ndarray) -> np.ndarray:
        return np.where(search_mask & condition, DEPTHS_MM, DEPTHS_MM[0]).max(-1)

    bone = float(np.percentile(min_intensity, 25))
    contrast = max(csf - bone, _MIN_BONE_CONTRAST)
    cavity_fraction = apply_ramp((running_min - bone) / contrast, 0.2, 0.65) * (
        find_last_depth(rise == 0)[:, None] - 0.5 > DEPTHS_MM
    )
    depths = DEPTHS_MM[0] + STEP_MM * (cavity_fraction.sum(-1) - 0.5)

    # Where CSF is as dark as bone they have no edge, but the outer surface of the table is still detectable.
    is_past_table = (depths[:, None] + 0.5 < DEPTHS_MM) & (profiles > running_min + _MIN_BONE_CONTRAST)
    outer_depths = np.minimum(
        DEPTHS_MM[is_past_table.argmax(-1)],
        find_last_depth(profiles < np.maximum(min_intensity, csf)[:, None] + _MIN_BONE_CONTRAST),
    )
    depths = np.maximum(depths, outer_depths - _MAX_TABLE_THICKNESS_MM)

    # The threshold is near the dark end of the edge. Blur shifts it outward, twice as far where cortex touches bone.
    inner_intensity = np.take_along_axis(profiles, np.searchsorted(DEPTHS_MM[:-1], depths - 2)[:, None], -1)[:, 0]
    blur_shift = 0.5 * voxel_mm * (1 + apply_ramp(inner_intensity, csf, grey))
    confidence = 1 - apply_ramp((min_intensity - bone) / contrast, 0.3, 0.9)
    return depths - blur_shift, confidence, bone


def _shift_profiles(profiles: np.ndarray, offset_mm: float) -> np.ndarray:
    """Return the values that lie `offset_mm` further out on each ray."""
    return profiles.take(np.arange(len(DEPTHS_MM)) + round(offset_mm / STEP_MM), axis=-1, mode="clip")


def _integrate_outward(values: np.ndarray) -> np.ndarray:
    return np.cumsum(values, axis=-1) * STEP_MM


def score_dura_edge(profiles: np.ndarray, model: TissueModel, reference_depths: np.ndarray) -> np.ndarray:
    """Score each sample of `profiles`, of shape (ray, depth), as the boundary between the dura and the inner table.

    `reference_depths` is the distance in mm of each ray's reference surface outside the brain envelope.
    """
    envelope_distances = DEPTHS_MM + reference_depths[:, None]
    # Noise and motion raise the darkest intensity under the skull above that of the ventricles.
    dark_level = np.percentile(profiles[:, DEPTHS_MM < 8].min(-1), 25)
    intensities = (profiles - dark_level) / max(model.grey / model.white - dark_level, 0.1)  # 1 in grey matter
    running_min = np.minimum.accumulate(intensities, axis=-1)
    is_past_brain = (running_min < 0.6) | (envelope_distances > -1)
    rise = (intensities - running_min) * is_past_brain
    # The dura is the first distinct rise after the brain.
    past_dura_weight = np.maximum.accumulate(apply_ramp(rise, 0.04, 0.2) * apply_ramp(intensities, 0.15, 0.35), axis=-1)
    skin_distances = np.where(intensities > 0.6, DEPTHS_MM, DEPTHS_MM[0]).max(-1, keepdims=True) - DEPTHS_MM

    # Three layers contradict a candidate, by their extent in mm: CSF outside it, and bone or marrow inside it.
    csf_mm = _integrate_outward(
        ((1 - apply_ramp(intensities, 0.1, 0.35)) * (1 - past_dura_weight) * apply_ramp(skin_distances, 9, 12))[:, ::-1]
    )[:, ::-1]
    wide_csf_weight = apply_ramp(csf_mm[:, :1], 1.5, 4.5)  # a thin dark layer may be the table itself
    csf_mm = wide_csf_weight * np.minimum(_shift_profiles(csf_mm, -2), 5)  # up to 2 mm of dura lie beyond the CSF
    dura_intensity = np.maximum.accumulate(intensities * (rise > 0.04), axis=-1)
    bone_mm = _integrate_outward(past_dura_weight * apply_ramp(dura_intensity - intensities, 0.05, 0.2))
    marrow_mm = _integrate_outward(np.maximum(intensities - np.maximum(running_min, 0.4), 0) * is_past_brain)
    penalty = (
        0.3 * csf_mm
        + 0.5 * np.clip(bone_mm - 0.5, 0, 2)
        + 0.3 * np.minimum(marrow_mm, 2)
        + 0.1 * np.maximum(-1 - envelope_distances, 0)
    )

    # Subtract any further decrease, so that where cortex touches the dura the edge is the end of their common slope.
    inner, outer = _shift_profiles(profiles, -0.5), _shift_profiles(profiles, 1)
    decrease = inner - outer - 2 * np.maximum(outer - _shift_profiles(profiles, 2), 0)
    edge_strength = np.tanh(np.maximum(decrease, 0) / (0.12 * (np.abs(inner + outer) + 0.1)))
    edge_weight = (
        (1 - apply_ramp(_shift_profiles(intensities, 1), 0.6, 1))  # not the edge of white matter
        * (1 - (1 - past_dura_weight) * (1 + wide_csf_weight) / 2)  # the cortex's edge, only if it touches the dura
        * (1 - apply_ramp(marrow_mm, 0.5, 1.5))  # not the outer table, which lies beyond marrow
        * apply_ramp(skin_distances, 5, 10)  # and close to the skin
    )
    return edge_strength * edge_weight - penalty


def _accumulate_path_scores(scores: np.ndarray) -> np.ndarray:
    """Return the best total score of the preceding rays along axis 0, for a path that arrives at each depth."""
    costs = _SLOPE_COST_PER_MM * DEPTHS_MM
    path_scores = np.zeros_like(scores)
    for index in range(1, len(scores)):
        previous = path_scores[index - 1] + scores[index - 1]
        from_inside = np.maximum.accumulate(previous + costs, axis=-1) - costs
        from_outside = np.maximum.accumulate((previous - costs)[:, ::-1], axis=-1)[:, ::-1] + costs
        path_scores[index] = np.maximum(from_inside, from_outside) - previous.max(-1, keepdims=True)
    return path_scores


def find_optimal_surface(scores: np.ndarray) -> np.ndarray:
    """Return the depths in mm of a smooth surface with high `scores`, which has shape (u, v, depth).

    The method is semi-global matching (Hirschmüller 2008), along one axis of the rays and then along the other.
    """
    for weight in (0.5, 1):
        totals = scores + _accumulate_path_scores(scores) + _accumulate_path_scores(scores[::-1])[::-1]
        scores = weight * totals.swapaxes(0, 1)
    return DEPTHS_MM[scores.argmax(-1)] + STEP_MM / 2  # the centre of the edge filter in `score_dura_edge`
