"""The output files of the diffusion stage."""

from typing import Any

from bids_app.dataset import files
from bids_app.dataset.saved_scan import get_dwi_metric_role
from bids_app.dataset.scan_outputs import COVERAGE_SIDECAR, ScanOutputWriter
from bids_app.participant.dwi import free_water
from bids_app.participant.dwi.inputs import format_gradient_files
from bids_app.participant.dwi.measures import TensorMaps
from bids_app.participant.dwi.modality import PREPROCESSED_DWI_ROLE
from bids_app.participant.dwi.pipeline import DiffusionResult
from bids_app.participant.dwi.standard import DIFFUSION_METRICS

_MOTION_SIDECAR = {
    "series": {"Description": "The file that the volume is from"},
    "absolute_displacement": {"Description": "RMS over an 80 mm ball, from the series' first b=0", "Units": "mm"},
    "relative_displacement": {"Description": "The same, from the volume before", "Units": "mm"},
    "bval": {"Units": "s/mm^2"},
    "vector_x": {"Description": "With _y and _z: the gradient in RAS+ axes, turned with the head"},
    "trans_x": {"Description": "With _y and _z: the shift of the head's centre", "Units": "mm"},
    "rot_x": {"Description": "With _y and _z: the head's rotation vector", "Units": "rad"},
    "transform_00": {"Description": "To _23, by row and column: maps RAS+ points of the first b=0 to this volume"},
    "stripe_index": {"Description": "Roughness across slices, against the smoothest volume of the shell"},
    "stripe_residual": {"Description": "The stripe index less what the other directions predict"},
    "stripe_depth": {"Description": "The share of signal by which neighbouring slices differ, past the prediction"},
    "striped": {"Description": "1 if the volume counts as striped, from its residual and depth"},
    "outlier_slices": {"Description": "How many slices were left out of the tensor fit"},
}


def _describe_preprocessing(diffusion: DiffusionResult) -> dict[str, Any]:
    return {
        "SeriesFitted": [series.name for series in diffusion.fitted_series],
        "DistortionCorrection": diffusion.correction.method,
        "Denoising": diffusion.denoising_method,
    }


def _build_map_sidecars(diffusion: DiffusionResult) -> dict[str, dict[str, Any]]:
    """Return the sidecar of each scalar map, by its key in `TensorMaps.native_maps`."""
    maps = diffusion.maps
    tensor_sidecar = {
        "Model": {"Description": "Diffusion tensor", "Parameters": {"FitMethod": "nlls"}},
        "BValuesFitted": maps.tensor_bvals,
        **_describe_preprocessing(diffusion),
    }
    parameters = {"FitMethod": maps.free_water_method, "WaterDiffusivity": free_water.FREE_WATER_DIFFUSIVITY}
    if maps.free_water_method == free_water.ONE_SHELL:
        parameters["TissueMeanDiffusivity"] = free_water.compute_tissue_md(maps.free_water_bvals[-1])
    free_water_sidecar = tensor_sidecar | {
        "Model": {"Description": "Free water and a tensor", "Parameters": parameters},
        "BValuesFitted": maps.free_water_bvals,
    }
    return (
        dict.fromkeys(maps.native_maps, tensor_sidecar)
        | dict.fromkeys(("md", "ad", "rd"), tensor_sidecar | {"Units": "mm^2/s"})
        | dict.fromkeys(("fw", "fa_t"), free_water_sidecar)
    )


def _write_orientation_maps(writer: ScanOutputWriter, maps: TensorMaps, tensor_sidecar: dict[str, Any]) -> None:
    """Write the tensor, its principal direction and colour FA, all in RAS+ world axes."""

    def build_sidecar(encoding_type: str, **encoding_fields: Any) -> dict[str, Any]:
        encoding = {"Type": encoding_type, "EncodingAxis": 3, "Reference": "xyz", **encoding_fields}
        return tensor_sidecar | {"Frame": "RAS+ world axes", "OrientationEncoding": encoding}

    element_fields = {"Order": ["xx", "xy", "xz", "yy", "yz", "zz"], "Units": "mm^2/s"}
    writer.write_native_image(
        get_dwi_metric_role("diffusivity"), maps.tensor_elements, build_sidecar("tensor", TensorRank=2) | element_fields
    )
    writer.write_native_image(get_dwi_metric_role("v1"), maps.principal_direction, build_sidecar("unit3vector"))
    writer.write_native_image(get_dwi_metric_role("colorfa"), maps.colour_fa, build_sidecar("dec"))


def write_preprocessed_dwi(writer: ScanOutputWriter, diffusion: DiffusionResult) -> None:
    """Write the corrected series in the main series' storage order, with no bvec file if its gradients are suspect."""
    series = diffusion.build_preprocessed_series()
    sidecar = {
        "Description": "Corrected for motion, eddy currents and outlier slices; zero outside a box round the brain",
        "SkullStripped": False,
        **_describe_preprocessing(diffusion),
    }
    writer.write_native_image(PREPROCESSED_DWI_ROLE, series.image, sidecar)
    for extension, text in format_gradient_files(series).items():
        if extension == "bval" or diffusion.has_valid_directions:
            files.write_text(writer.register_path(f"{PREPROCESSED_DWI_ROLE}.{extension}"), text)


def write_dwi_outputs(writer: ScanOutputWriter, diffusion: DiffusionResult) -> None:
    """Write the maps, transforms, motion table and regional table of `diffusion`."""
    maps = diffusion.maps
    sidecars = _build_map_sidecars(diffusion)
    writer.write_native_image("desc-brain_mask", maps.mask, {"Type": "Brain"})
    for name, volume in maps.native_maps.items():
        writer.write_native_image(get_dwi_metric_role(name), volume, sidecars[name])
    if diffusion.has_valid_directions:
        _write_orientation_maps(writer, maps, sidecars["fa"])
    if (distortion := diffusion.correction.distortion) is not None:
        masked_displacement = distortion.displacement_mm.with_data(distortion.displacement_mm.data * maps.mask.data)
        sidecar = {"Units": "mm", "Direction": distortion.phase_encoding.direction.round(6).tolist()}
        writer.write_native_image("param-distortion_dwimap", masked_displacement, sidecar)
    for name in DIFFUSION_METRICS:
        writer.write_standard_image(get_dwi_metric_role(name), maps.standard_maps[name], sidecars[name])
    writer.write_standard_image("desc-coverage_mask", maps.standard_maps["coverage"], COVERAGE_SIDECAR)
    writer.write_transforms("dwi", maps.warp, spacing_mm=3)
    writer.write_table("desc-motion_timeseries", diffusion.motion_table, _MOTION_SIDECAR)
    writer.write_measures("desc-diffusion_stats", maps.measures)
