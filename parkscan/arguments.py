"""Validation and conversion of the images and options that `measure_t1w` and `measure_dwi` take and return."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nibabel as nib

from bids_app.cli.configure import validate_settings
from bids_app.core.errors import DataError
from bids_app.core.imaging.volume import Grid, Volume
from bids_app.core.options import RunOptions
from bids_app.dataset import files, images
from bids_app.participant.options import DiffusionOptions


def validate_image_argument(image: nib.Nifti1Image, default_name: str) -> tuple[str, images.ImageHeader]:
    """Validate `image`, and return its name and header. An image without a file is named `default_name`."""
    if not isinstance(image, nib.Nifti1Image):
        raise DataError(
            f"{default_name} is a {type(image).__name__}, not a NIfTI image; pass the result of nibabel.load"
        )
    name = Path(image.get_filename() or default_name).name
    return name, images.validate_image(name, image)


def validate_option_arguments(**arguments: Any) -> tuple[RunOptions, DiffusionOptions]:
    """Validate `arguments` as the command line validates its flags. A value of None selects the default."""
    values = {name: value for name, value in arguments.items() if value is not None}
    settings = validate_settings([RunOptions, DiffusionOptions], values)
    return settings.get_options(RunOptions), settings.get_options(DiffusionOptions)


def resolve_sidecar(image: nib.Nifti1Image, sidecar: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `sidecar` or, if it is None, the content of the JSON file beside the file of `image`, or else {}."""
    if sidecar is not None:
        return dict(sidecar)
    if (filename := image.get_filename()) is None:
        return {}
    image_path = Path(filename)
    sidecar_path = image_path.with_name(image_path.name.split(".nii")[0] + ".json")
    return files.read_json(sidecar_path) if sidecar_path.exists() else {}


def to_nifti_on_grid(volume: Volume, grid: Grid) -> nib.Nifti1Image:
    """Return `volume`, which may be cropped and reoriented, as an image on the input's `grid`."""
    return images.as_nifti(volume.embed_in_grid(grid))
