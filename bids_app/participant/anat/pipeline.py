"""The T1w pipeline, from one image to its segmentation, standard-space maps and regional measures."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bids_app.core.atlases import labels, pack
from bids_app.core.atlases.regional import RegionalMeasure, get_low_coverage_reason
from bids_app.core.imaging.sampling import resample_volume, sample_labels, sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.core.imaging.warp import Warp
from bids_app.core.messages import Message
from bids_app.core.runtime.threads import run_concurrently
from bids_app.participant.anat import checks, quality, volumes
from bids_app.participant.anat.averaging import measure_mean_smoothness
from bids_app.participant.anat.brain import PreprocessedBrain, preprocess_brain
from bids_app.participant.anat.brainstem import BrainstemSegmentation, segment_brainstem
from bids_app.participant.anat.coverage import FULL_COVERAGE, RegionCoverage, ScanCoverage, compute_coverage
from bids_app.participant.anat.head import register_head
from bids_app.participant.anat.label_images import build_label_images
from bids_app.participant.anat.landmarks import find_landmarks
from bids_app.participant.anat.planimetry import PlanimetryResult, measure_planimetry
from bids_app.participant.anat.scp import measure_scp
from bids_app.participant.anat.segmentation import Segmentation, segment_tissues
from bids_app.participant.anat.skull import extract_calvaria
from bids_app.participant.anat.thickness import compute_regional_thickness, mask_thickness_to_cortex, measure_thickness
from bids_app.participant.anat.tissues import CSF, GREY, WHITE, load_standardised_template


@dataclass(frozen=True, eq=False)
class AnatomyResult:
    """The results of one T1w. Native images are on the input grid, cropped to the brain; see `Volume.embed_in_grid`."""

    bias_corrected: Volume
    intracranial_mask: Volume
    skull: Volume | None  # the uncorrected calvaria; None for a skull-stripped scan
    tissue_fractions: Volume  # in the order of `TISSUE_NAMES`
    lesion_fraction: Volume  # included in the white matter of `tissue_fractions`
    anatomical_labels: Volume  # Neuromorphometrics
    main_labels: Volume  # `MAIN_LABELS`
    nested_labels: Volume  # `NESTED_LABELS`
    thickness: Volume  # in mm
    standard_maps: dict[str, Volume]  # on `pack.OUTPUT_GRID`
    warp: Warp  # from the template to the scan
    measures: list[RegionalMeasure]
    planimetry: PlanimetryResult
    quality_metrics: dict[str, float]
    notes: list[Message]

    @property
    def brain(self) -> Volume:
        """The bias-corrected image, with zero outside the intracranial mask."""
        return self.bias_corrected.with_data(self.bias_corrected.data * self.intracranial_mask.data)


@dataclass(frozen=True, eq=False)
class _TemplateSpaceAnatomy:
    coverage: ScanCoverage
    template_correlation: float
    modulated: np.ndarray  # (tissue, *template_shape): the native volume that maps to each template voxel
    modulated_grey: np.ndarray  # likewise, but with the partial volumes of the cortex
    standard_maps: dict[str, Volume]  # on `pack.OUTPUT_GRID`


def _measure_tiv(brain: PreprocessedBrain, coverage: ScanCoverage) -> RegionalMeasure:
    """Return the total intracranial volume, extrapolated to the fraction outside the field of view."""
    head = brain.head
    cavity = brain.intracranial_fraction
    covered_fraction = head.image.grid.contains(head.warp.map_forward(pack.load_intracranial_points())).mean()
    volume = cavity.data.sum(dtype=float) * cavity.grid.voxel_volume / covered_fraction
    reason = (
        Message("tiv_skull_stripped", t"the scan has no skull")
        if head.is_skull_stripped
        else get_low_coverage_reason(covered_fraction, FULL_COVERAGE) or coverage.void_reason
    )
    return RegionalMeasure.from_value_or_reason(reason, "parkscan", "tiv", "volume", volume)


def _get_brainstem_coverage_reason(coverage: ScanCoverage) -> Message | None:
    atlas = pack.load_atlas("Infratentorial")
    region_coverage = RegionCoverage(coverage, atlas.labels.data, atlas.max_label)
    return region_coverage.get_missing_reason([atlas.find_label_ids("midbrain", "pons")], FULL_COVERAGE)


def _resample_to_template(
    brain: PreprocessedBrain, segmentation: Segmentation, is_contrast_enhanced: bool
) -> _TemplateSpaceAnatomy:
    """Resample the tissue fractions to the template, and modulate them by the Jacobian determinant to give volumes."""
    template = pack.load_t1w_template()
    scan_points = brain.warp.map_forward(template.grid.compute_points())
    coverage = compute_coverage(brain, scan_points, is_contrast_enhanced)
    model = brain.tissue_model
    envelope_fraction = sample_volume(brain.envelope, scan_points, extend_edges=True) * coverage.field_of_view_mask
    intensity = sample_volume(brain.isotropic.inpainted, scan_points, extend_edges=True)
    correlation = checks.check_brain_registration(
        model.standardise_intensity(intensity) * envelope_fraction,
        load_standardised_template().data,
        coverage.comparable_mask,
    )
    grey_and_white = segmentation.mask.with_data(segmentation.tissue_fractions.data[[GREY, WHITE]])
    grey_fraction, white_fraction = sample_volume(grey_and_white, scan_points) * coverage.field_of_view_mask
    jacobian = brain.warp.resample_field(template.grid).compute_jacobian().data * coverage.field_of_view_mask
    modulated = sample_volume(segmentation.sharpen_cortex(), scan_points) * jacobian
    if coverage.cavity_mask is not None:
        modulated[CSF][coverage.cavity_mask] = 0  # so that a cavity is not part of the ventricle beside it
    maps = {
        "GM": grey_fraction,
        "WM": white_fraction,
        "modulated_GM": grey_fraction * jacobian,
        "T1w": intensity * envelope_fraction,
        "coverage": coverage.valid_mask & pack.load_intracranial_mask().data,
    }
    standard_maps = {name: resample_volume(template.with_data(data), pack.OUTPUT_GRID) for name, data in maps.items()}
    return _TemplateSpaceAnatomy(coverage, correlation, modulated, maps["modulated_GM"], standard_maps)


def _add_thickness_map(standard_maps: dict[str, Volume], thickness: Volume, warp: Warp) -> dict[str, Volume]:
    """Return `standard_maps` with `thickness` resampled to standard space, and with a binary coverage map."""
    points = pack.OUTPUT_GRID.compute_points()
    coverage_mask = standard_maps["coverage"].data > 0.5
    grey_labels = sample_labels(pack.load_atlas("Neuromorphometrics").labels.get_channel(GREY), points)
    cortex_mask = grey_labels >= labels.FIRST_CORTICAL_LABEL
    maps = {
        "coverage": coverage_mask,
        "thickness": sample_volume(thickness, warp.map_forward(points)) * (cortex_mask & coverage_mask),
    }
    return standard_maps | {name: Volume(data, pack.OUTPUT_GRID.affine) for name, data in maps.items()}


def _measure_brainstem(
    brain: PreprocessedBrain, coverage: ScanCoverage
) -> tuple[BrainstemSegmentation, PlanimetryResult]:
    inputs = (brain.isotropic.inpainted, brain.tissue_model, brain.warp)
    voxel_mm = brain.head.acquired_voxel_mm
    scp_by_side = measure_scp(*inputs, voxel_mm)
    landmarks = find_landmarks(*inputs)
    planimetry = measure_planimetry(*inputs, landmarks, voxel_mm, _get_brainstem_coverage_reason(coverage), scp_by_side)
    return segment_brainstem(*inputs, scp_by_side), planimetry


def _measure_image_quality(brain: PreprocessedBrain, segmentation: Segmentation) -> dict[str, float]:
    head = brain.head
    csf_mask = segmentation.mask.with_data(segmentation.tissue_fractions.data[CSF] > 0.9)
    smoothness = measure_mean_smoothness(head, csf_mask.find_nonzero_points())
    noise_metrics = quality.measure_snr_and_cnr(brain.bias_corrected, brain.tissue_model, brain.warp)
    return noise_metrics | {name: np.nan if head.is_skull_stripped else value for name, value in smoothness.items()}


def process_t1w(scan: Volume, is_contrast_enhanced: bool = False) -> AnatomyResult:
    """Register, segment and measure one T1w.

    Parameters
    ----------
    scan : Volume
        A whole head or a skull-stripped brain, in any voxel order.
    is_contrast_enhanced : bool
        Whether a contrast agent was given, in which case cortical regions are not measured.

    Raises
    ------
    DataError
        If `scan` is unsuitable for morphometry, or its registration fails.
    """
    return measure_brain(preprocess_brain(register_head(scan)), is_contrast_enhanced)


def measure_brain(brain: PreprocessedBrain, is_contrast_enhanced: bool = False) -> AnatomyResult:
    """Segment and measure a preprocessed brain; the last step of `process_t1w`."""
    head = brain.head
    image_1mm = brain.isotropic.inpainted
    warp = brain.warp
    segmentation = segment_tissues(brain, brain.isotropic)
    template_space, thickness_samples = run_concurrently(
        partial(_resample_to_template, brain, segmentation, is_contrast_enhanced),
        partial(measure_thickness, segmentation.tissue_fractions, segmentation.grey_labels),
    )
    coverage = template_space.coverage
    thickness = thickness_samples.to_volume(image_1mm)
    brainstem_results, native_segmentation = run_concurrently(
        partial(_measure_brainstem, brain, coverage),
        lambda: segmentation if brain.native is brain.isotropic else segment_tissues(brain, brain.native),
    )
    brainstem, planimetry = brainstem_results
    anatomical_labels = native_segmentation.compute_anatomical_labels()
    label_images, image_quality = run_concurrently(
        partial(build_label_images, native_segmentation, brainstem, anatomical_labels),
        partial(_measure_image_quality, brain, segmentation),
    )
    main_labels, nested_labels = label_images
    skull = None if head.is_skull_stripped else extract_calvaria(head.image, brain.intracranial_fraction, warp.affine)
    return AnatomyResult(
        bias_corrected=brain.bias_corrected,
        intracranial_mask=native_segmentation.mask,
        skull=skull,
        tissue_fractions=native_segmentation.tissue_fractions,
        lesion_fraction=native_segmentation.lesion_fraction,
        anatomical_labels=anatomical_labels,
        main_labels=main_labels,
        nested_labels=nested_labels,
        thickness=mask_thickness_to_cortex(thickness, anatomical_labels),
        standard_maps=_add_thickness_map(template_space.standard_maps, thickness, warp),
        warp=warp,
        measures=[
            _measure_tiv(brain, coverage),
            *volumes.compute_regional_volumes(
                template_space.modulated, brainstem, segmentation.lesion_fraction, coverage
            ),
            *volumes.compute_grey_matter_means(template_space.modulated_grey, coverage),
            *compute_regional_thickness(thickness_samples, warp, coverage),
            *planimetry.measures,
        ],
        planimetry=planimetry,
        quality_metrics={
            "head_fit": head.template_correlation,
            "template_fit": template_space.template_correlation,
            **image_quality,
        },
        notes=head.notes + coverage.notes,
    )
