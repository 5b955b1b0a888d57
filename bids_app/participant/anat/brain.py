"""The second step of T1w processing: denoising, bias correction, inpainting of lesions and leads, and registration."""

from dataclasses import dataclass

import numpy as np

from bids_app.core.atlases import pack
from bids_app.core.imaging.denoising import denoise_volume, estimate_noise_std
from bids_app.core.imaging.filters import smooth_to_resolution
from bids_app.core.imaging.sampling import sample_on_grid, sample_volume
from bids_app.core.imaging.volume import Volume, apply_affine
from bids_app.core.imaging.warp import Warp
from bids_app.core.runtime.threads import run_concurrently
from bids_app.participant.anat import registration
from bids_app.participant.anat.bias import BiasField, compute_local_variation, estimate_bias_field
from bids_app.participant.anat.cavities import Cavities, find_cavities
from bids_app.participant.anat.cortex_thresholds import estimate_cortex_thresholds
from bids_app.participant.anat.extraction import refine_envelope
from bids_app.participant.anat.head import RegisteredHead, downsample_to_2mm
from bids_app.participant.anat.leads import Lead, find_leads, inpaint_leads
from bids_app.participant.anat.lesions import LesionFilling, estimate_lesion_filling, segment_lesions
from bids_app.participant.anat.skull import estimate_intracranial_fraction
from bids_app.participant.anat.tissues import TissueModel, fit_tissue_model
from bids_app.participant.anat.ventricles import fit_ventricle_enlargement

# Until lesions and cavities are known, the bias field must be too stiff to absorb them.
_INITIAL_BIAS_STIFFNESS = 2e-4
_BIAS_STIFFNESS = 1e-5
_CROP_MARGIN_MM = 8  # around the brain envelope; wide enough for its growth, and for the skull's inner table


@dataclass(frozen=True, eq=False)
class BrainImages:
    """Successive corrections of the denoised and bias-corrected brain, on one grid."""

    lead_inpainted: Volume
    inpainted: Volume  # with lesions filled as well; the input of all morphometry


@dataclass(frozen=True, eq=False)
class PreprocessedBrain:
    """A corrected and registered brain, ready for measurement."""

    head: RegisteredHead
    bias_corrected: Volume  # on the input grid, cropped, and not denoised
    native: BrainImages  # on the same grid
    isotropic: BrainImages  # at 1 mm; the same object as `native` if the input has 1 mm voxels
    tissue_model: TissueModel
    cortex_thresholds: Volume  # see `estimate_cortex_thresholds`
    envelope: Volume  # `head.envelope`, fitted to the edge of the brain
    intracranial_fraction: Volume  # on the grid of `envelope`
    warp: Warp  # from the template to the scan
    template_coordinates: Volume  # the inverse of `warp`, evaluated at 2 mm
    leads: list[Lead]
    cavities: Cavities


def _resample_to_1mm(image: Volume) -> Volume:
    """Return `image` on a 1 mm grid, or the same object if it is already on one."""
    grid = image.grid.with_spacing(1)
    if np.allclose(grid.affine, image.affine, atol=1e-3):
        return image
    return Volume(
        sample_volume(smooth_to_resolution(image, 0.85), grid.compute_points(), "cubic", extend_edges=True), grid.affine
    )


def _inpaint_brain(denoised: Volume, leads: list[Lead], filling: LesionFilling) -> BrainImages:
    lead_inpainted = inpaint_leads(denoised, leads)
    return BrainImages(lead_inpainted, filling.fill_image(lead_inpainted))


def _standardise_and_mask(corrected: Volume, model: TissueModel, envelope: Volume) -> Volume:
    envelope_fraction = sample_on_grid(envelope, corrected.grid, extend_edges=True)
    return corrected.with_data(model.standardise_intensity(corrected.data) * envelope_fraction)


def _fit_lesion_filling(
    corrected: Volume, model: TissueModel, template_points: np.ndarray, cavity_mask: np.ndarray
) -> LesionFilling:
    return estimate_lesion_filling(segment_lesions(corrected, model, template_points, cavity_mask), model)


def _refit_bias_and_lesions(
    image: Volume,
    variation: np.ndarray,
    template_points: np.ndarray,
    cavity_mask: np.ndarray,
    previous_filling: LesionFilling,
    iteration_count: int,
) -> tuple[BiasField, LesionFilling]:
    """Estimate the bias field without the lesions, which it would partly absorb, and then segment them again."""
    valid_mask = ~(previous_filling.filled_mask | cavity_mask)
    priors = sample_volume(pack.load_tissue_priors(), template_points) * valid_mask
    bias = estimate_bias_field(image, variation, priors, _BIAS_STIFFNESS, iteration_count)
    corrected = bias.correct_image(image)
    model = fit_tissue_model(corrected, template_points, valid_mask)
    return bias, _fit_lesion_filling(corrected, model, template_points, cavity_mask)


def preprocess_brain(head: RegisteredHead) -> PreprocessedBrain:
    """Denoise and correct the brain, and register it to the template.

    The two steps alternate, because registration needs a corrected image and the corrections need a registration.
    """
    cropped = head.image.crop(
        head.image.grid.compute_bounding_box(head.envelope.find_nonzero_points(), _CROP_MARGIN_MM)
    )
    image = denoise_volume(cropped, estimate_noise_std(cropped, head.warp.map_forward(pack.load_intracranial_points())))
    image_2mm = downsample_to_2mm(image)
    affine = head.warp.affine
    points_2mm = image_2mm.grid.compute_points()
    variation = compute_local_variation(image, image_2mm.grid)

    # Under the whole-head warp: a first bias field, the outer borders of brain and skull, and any cavities.
    template_points = head.warp.map_backward(points_2mm)
    priors = sample_volume(pack.load_tissue_priors(), template_points)
    bias, image_1mm = run_concurrently(
        lambda: estimate_bias_field(image_2mm, variation, priors, _INITIAL_BIAS_STIFFNESS, iteration_count=6),
        lambda: _resample_to_1mm(image),
    )
    corrected_2mm = bias.correct_image(image_2mm)
    corrected_1mm = bias.correct_image(image_1mm)
    log_gain = image_2mm.with_data(bias.compute_log_gain(image_2mm.grid))
    model = fit_tissue_model(corrected_2mm, template_points)
    void_mask = np.zeros(image_2mm.grid.shape, bool)
    if head.void_mask is not None:
        void_mask = sample_on_grid(head.void_mask, image_2mm.grid) > 0.5
    envelope, cavities = run_concurrently(
        lambda: refine_envelope(head.envelope, corrected_1mm, model, head.warp, head.acquired_voxel_mm),
        lambda: find_cavities(corrected_2mm, model, apply_affine(np.linalg.inv(affine), points_2mm), void_mask),
    )
    missing_mask = image_2mm.with_data(cavities.mask.data | void_mask)
    marrow_free_envelope = envelope.with_data(np.minimum(envelope.data, head.envelope.data))
    intracranial_fraction, coarse_warp = run_concurrently(
        lambda: (
            envelope
            if head.is_skull_stripped
            else estimate_intracranial_fraction(head.image, log_gain, model, marrow_free_envelope, affine)
        ),
        lambda: registration.fit_lesion_robust_warp(
            _standardise_and_mask(corrected_2mm, model, envelope), affine, missing_mask
        ),
    )
    added_brain = envelope.data * (envelope.data > head.envelope.data)
    intracranial_fraction = envelope.with_data(np.maximum(intracranial_fraction.data, added_brain))

    # Under a coarse warp of the brain: leads, lesions and the size of the ventricles.
    template_points = coarse_warp.map_backward(points_2mm)
    leads = find_leads(corrected_2mm, corrected_1mm, model, template_points, affine)
    image_2mm = inpaint_leads(image_2mm, leads)
    filling = _fit_lesion_filling(bias.correct_image(image_2mm), model, template_points, cavities.mask.data)
    bias, filling = _refit_bias_and_lesions(
        image_2mm, variation, template_points, cavities.mask.data, filling, iteration_count=6
    )
    model = filling.tissue_model
    enlargement, standardised = run_concurrently(
        lambda: fit_ventricle_enlargement(filling.fill_image(filling.image), model, template_points, affine),
        lambda: _standardise_and_mask(
            _inpaint_brain(bias.correct_image(image_1mm), leads, filling).inpainted, model, envelope
        ),
    )
    warp = registration.fit_brain_warp(
        standardised,
        affine,
        enlargement,
        float(np.cbrt(image.grid.voxel_volume)),
        missing_mask,
        filling.find_nucleus_contacts(template_points),
    )

    # Under the final warp: the corrections that the measures use.
    template_coordinates = image_2mm.with_data(warp.map_backward(points_2mm))
    bias, filling = _refit_bias_and_lesions(
        image_2mm, variation, template_coordinates.data, cavities.mask.data, filling, iteration_count=10
    )
    model = filling.tissue_model
    native = _inpaint_brain(bias.correct_image(image), leads, filling)
    isotropic = native if image_1mm is image else _inpaint_brain(bias.correct_image(image_1mm), leads, filling)
    return PreprocessedBrain(
        head=head,
        bias_corrected=bias.correct_image(cropped),
        native=native,
        isotropic=isotropic,
        tissue_model=model,
        cortex_thresholds=estimate_cortex_thresholds(isotropic.inpainted, model, envelope, template_coordinates),
        envelope=envelope,
        intracranial_fraction=intracranial_fraction,
        warp=warp,
        template_coordinates=template_coordinates,
        leads=leads,
        cavities=cavities,
    )
