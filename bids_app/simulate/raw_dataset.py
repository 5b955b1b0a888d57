"""Writers for the files of a raw BIDS dataset."""

from pathlib import Path

import numpy as np

from bids_app.core.imaging.volume import Volume
from bids_app.dataset import files
from bids_app.dataset.images import write_image
from bids_app.participant.dwi.inputs import format_gradient_files
from bids_app.participant.dwi.series import DwiSeries


def write_raw_dataset_description(bids_directory: Path, name: str) -> None:
    files.write_json(
        bids_directory / "dataset_description.json", {"Name": name, "BIDSVersion": "1.10.0", "DatasetType": "raw"}
    )


def write_raw_t1w(path: Path, image: Volume) -> None:
    """Write `image` rounded to int16, as a scanner stores it."""
    write_image(path, image.with_data(np.rint(image.data).astype(np.int16)))


def write_raw_dwi(path: Path, series: DwiSeries) -> None:
    """Write `series` in the axis order of `series.file_grid`, with its bval, bvec and JSON sidecar files."""
    grid = series.file_grid
    stem = path.name.split(".")[0]
    image = series.image.reorient_to(grid.affine)
    fits_int16 = image.data.max() < np.iinfo(np.int16).max
    write_image(path, image.with_data(np.rint(image.data).astype(np.int16)) if fits_int16 else image)
    for extension, text in format_gradient_files(series).items():
        files.write_text(path.with_name(f"{stem}.{extension}"), text)

    sidecar: dict[str, object] = {"SliceEncodingDirection": "ijk"[grid.find_closest_axis(series.slice_normal)]}
    if phase_encoding := series.phase_encoding:
        axis = grid.find_closest_axis(phase_encoding.direction)
        sign = "-" if grid.affine[:3, axis] @ phase_encoding.direction < 0 else ""
        sidecar["PhaseEncodingDirection"] = "ijk"[axis] + sign
        if phase_encoding.readout_time:
            sidecar["TotalReadoutTime"] = phase_encoding.readout_time
    files.write_json(path.with_name(f"{stem}.json"), sidecar)
