"""The midbrain-to-pons ratio and the MR parkinsonism indices, MRPI and MRPI 2.0 (Quattrone 2008 and 2018)."""

from dataclasses import dataclass

import numpy as np

from bids_app.core.atlases import labels, pack
from bids_app.core.atlases.regional import RegionalMeasure
from bids_app.core.imaging.volume import Volume
from bids_app.core.imaging.warp import Warp
from bids_app.core.messages import Message
from bids_app.participant.anat.landmarks import BrainstemLandmarks
from bids_app.participant.anat.mcp import measure_mcp_width
from bids_app.participant.anat.midsagittal import SECTION_PIXEL_MM, MidsagittalSection, segment_midsagittal_section
from bids_app.participant.anat.scp import ScpMeasurement
from bids_app.participant.anat.tissues import TissueModel
from bids_app.participant.anat.widths import (
    WidthMeasurement,
    measure_frontal_horn_width,
    measure_third_ventricle_width,
)

# The largest voxel size that gives about three voxels across the structure.
MAX_VOXEL_MM_BY_STRUCTURE = {"scp": 1.3, "third_ventricle": 1.3, "mcp": 1.5, "frontal_horns": 2.0, "area": 2.0}


@dataclass(frozen=True, eq=False)
class PlanimetryResult:
    """The planimetric measures, with the geometry that the figures draw."""

    measures: list[RegionalMeasure]
    landmarks: BrainstemLandmarks
    section: MidsagittalSection
    widths: dict[str, WidthMeasurement]  # by region; only the valid ones


def _build_measure(region: str, measure: str, value: float, reason: Message | None) -> RegionalMeasure:
    if reason is None and not value > 0:
        reason = Message("planimetry_borders_not_found", t"its borders could not be found")
    return RegionalMeasure("planimetry", region, measure, np.nan if reason else float(value), reason)


def _make_missing_operand_reason(region: str, measure: str) -> Message:
    return Message("planimetry_operand_missing", t"needs the {region} {measure}")


def _build_derived_measure(region: str, measure: str, value: float, *operands: RegionalMeasure) -> RegionalMeasure:
    """Return a measure that is missing if any of the `operands` from which `value` was computed is missing."""
    reasons = (_make_missing_operand_reason(operand.region, operand.measure) for operand in operands if operand.reason)
    return _build_measure(region, measure, value, next(reasons, None))


def measure_planimetry(
    image: Volume,
    model: TissueModel,
    warp: Warp,
    landmarks: BrainstemLandmarks,
    voxel_mm: float,
    coverage_reason: Message | None,
    scp_by_side: dict[str, ScpMeasurement],
) -> PlanimetryResult:
    """Measure the midsagittal areas and the widths in a bias-corrected `image`, and derive the indices.

    `voxel_mm` is the longest side of the acquired voxel. `coverage_reason` is the reason why the brainstem cannot be
    measured, or None if it can. `scp_by_side` is the result of `measure_scp`.
    """

    def get_missing_reason(structure: str) -> Message | None:
        max_voxel_mm = MAX_VOXEL_MM_BY_STRUCTURE[structure]
        if voxel_mm > max_voxel_mm + 0.01:
            return Message(
                "planimetry_voxels_too_large",
                t"needs voxels of {max_voxel_mm} mm or less; this scan's are {voxel_mm:.2g} mm",
            )
        return coverage_reason

    atlas_labels = pack.load_atlas("Neuromorphometrics").labels
    ventricle_mask = atlas_labels.with_data(np.isin(atlas_labels.data[0], labels.LATERAL_VENTRICLES))
    widths = {
        "scp_left": scp_by_side["left"].width,
        "scp_right": scp_by_side["right"].width,
        "mcp_left": measure_mcp_width(image, warp, model, -1),
        "mcp_right": measure_mcp_width(image, warp, model, 1),
        "third_ventricle": measure_third_ventricle_width(image, warp, model),
        "frontal_horns": measure_frontal_horn_width(image, warp, (model.csf + model.white) / 2, ventricle_mask),
    }
    width_measures = {
        name: _build_measure(
            name, "width", width.width_mm, get_missing_reason(name.removesuffix("_left").removesuffix("_right"))
        )
        for name, width in widths.items()
    }
    for name in ("scp", "mcp"):
        left = width_measures[f"{name}_left"]
        right = width_measures[f"{name}_right"]
        width_measures[name] = _build_measure(
            name, "width", (left.value + right.value) / 2, left.reason or right.reason
        )

    section = segment_midsagittal_section(image, model, warp, landmarks)
    area_reason = get_missing_reason("area") or landmarks.get_missing_reason(
        "upper_notch", "tectum_lower_edge", "lower_notch"
    )
    midbrain = _build_measure("midbrain", "area", section.midbrain_mask.sum() * SECTION_PIXEL_MM**2, area_reason)
    pons = _build_measure("pons", "area", section.pons_mask.sum() * SECTION_PIXEL_MM**2, area_reason)
    scp, mcp, third_ventricle, horns = (
        width_measures[name] for name in ("scp", "mcp", "third_ventricle", "frontal_horns")
    )
    pons_to_midbrain = pons.value / midbrain.value
    ventricle_ratio = third_ventricle.value / horns.value
    mrpi = pons_to_midbrain * mcp.value / scp.value
    derived_measures = [
        _build_derived_measure("midbrain_to_pons", "ratio", 1 / pons_to_midbrain, midbrain, pons),
        _build_derived_measure(
            "pons_to_midbrain_2", "ratio", pons_to_midbrain * ventricle_ratio, midbrain, pons, third_ventricle, horns
        ),
        _build_derived_measure("mrpi", "index", mrpi, midbrain, pons, mcp, scp),
        _build_derived_measure(
            "mrpi_2", "index", mrpi * ventricle_ratio, midbrain, pons, mcp, scp, third_ventricle, horns
        ),
    ]
    valid_widths = {name: width for name, width in widths.items() if not width_measures[name].reason}
    return PlanimetryResult(
        [midbrain, pons, *width_measures.values(), *derived_measures], landmarks, section, valid_widths
    )
