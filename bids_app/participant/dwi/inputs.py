"""Reading and validation of diffusion series. Gradients and encoding directions become world vectors here."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_app.core.errors import DataError
from bids_app.core.imaging.volume import Grid, Volume
from bids_app.core.messages import Message
from bids_app.dataset.files import read_text
from bids_app.dataset.images import ImageHeader, read_image_header, read_volumes
from bids_app.dataset.layout import BidsScan, parse_entities
from bids_app.participant.dwi.gradients import GradientTable, compute_bvec_axes
from bids_app.participant.dwi.series import DwiSeries, PhaseEncoding

_UNIT_LENGTH_TOLERANCE = 0.1
_MIN_VECTOR_LENGTH = 1e-3  # a diffusion-weighted volume with a shorter gradient vector is a trace image
# A readout time outside this range, in seconds, was given in other units.
_MIN_READOUT_TIME = 0.002
_MAX_READOUT_TIME = 0.3
# Of an invalid file's volume count to that of the longest valid series. It exceeds 1 because converters also write
# a copy of a series with the scanner's trace image appended.
_MAX_SKIPPED_LENGTH_RATIO = 1.25
# The RAS+ direction that each value of the `dir` entity denotes.
_DIRECTIONS_BY_LABEL = {
    "LR": (1, 0, 0),
    "RL": (-1, 0, 0),
    "PA": (0, 1, 0),
    "AP": (0, -1, 0),
    "IS": (0, 0, 1),
    "SI": (0, 0, -1),
}
_MIN_LABEL_COSINE = 0.7  # between that direction and the phase-encoding axis, for the entity to give the sign


@dataclass(frozen=True, eq=False)
class DwiAcquisition:
    """The validated header, gradient table and sidecar of a diffusion series, without its voxels."""

    name: str
    header: ImageHeader
    gradients: GradientTable  # of the volumes in `keep_mask`
    keep_mask: np.ndarray  # by volume of the file; False for a trace image
    slice_normal: np.ndarray  # unit vector in RAS+ world axes
    phase_encoding: PhaseEncoding | None
    echo_time: float | None  # s


def read_numeric_matrix(path: Path) -> np.ndarray:
    """Read a 2D array from a text file. Whitespace, commas or semicolons separate values, and `#` starts a comment."""
    rows = [re.findall(r"[^\s,;]+", line.split("#")[0]) for line in read_text(path).splitlines()]
    try:
        return np.array([row for row in rows if row], float, ndmin=2)
    except ValueError as error:
        raise DataError(f"{path.name} must hold rows of numbers, equally many in each: {error}") from error


def build_gradient_table(
    name: str,
    header: ImageHeader,
    bvals: np.ndarray,
    bvecs: np.ndarray,
    source_names: tuple[str, str] = ("bvals", "bvecs"),
) -> GradientTable:
    """Convert the contents of an image's bval and bvec files to b-values and vectors in RAS+ world axes.

    Parameters
    ----------
    name : str
        The image's name, for error messages.
    header : ImageHeader
    bvals : ndarray, size n
        The b-values in s/mm², as a row or a column.
    bvecs : ndarray, shape (3, n) or (n, 3)
        The vectors in the convention of BIDS. NaN counts as 0.
    source_names : tuple of str
        The names of `bvals` and `bvecs`, for error messages.

    Raises
    ------
    DataError
        If n is not the image's volume count.
    """
    bvals = bvals.ravel()
    vectors = bvecs.T if len(bvecs) == 3 else bvecs
    if vectors.shape != (header.volume_count, 3) or len(bvals) != header.volume_count:
        bval_name, bvec_name = source_names
        raise DataError(
            f"{name} has {header.volume_count} volumes, but {bval_name} has {len(bvals)} b-values and {bvec_name} "
            f"has {len(vectors)} vectors of {vectors.shape[-1]} numbers"
        )
    return GradientTable(bvals, np.nan_to_num(vectors) @ compute_bvec_axes(header.grid.affine).T)


def _read_gradient_table(scan: BidsScan, header: ImageHeader) -> GradientTable:
    """Read an MRtrix `.b` file, which is in world axes, or else the bval and bvec files of `scan`."""
    if mrtrix_path := scan.find_companion(".b"):
        table = read_numeric_matrix(mrtrix_path)
        if table.shape != (header.volume_count, 4):
            raise DataError(
                f"{mrtrix_path.name} has shape {table.shape}; expected {header.volume_count} rows of x y z b"
            )
        return GradientTable(table[:, 3], table[:, :3])
    bval_path = scan.find_companion(".bval")
    bvec_path = scan.find_companion(".bvec")
    if bval_path is None and scan.suffix in ("epi", "sbref"):
        return GradientTable(np.zeros(header.volume_count), np.zeros((header.volume_count, 3)))
    if bval_path is None or bvec_path is None:
        raise DataError(f"{scan.path.name} has no {'.bval' if bval_path is None else '.bvec'} file")
    bvals = read_numeric_matrix(bval_path)
    bvecs = read_numeric_matrix(bvec_path)
    return build_gradient_table(scan.path.name, header, bvals, bvecs, (bval_path.name, bvec_path.name))


def _parse_axis_code(name: str, key: str, code: Any, grid: Grid) -> np.ndarray:
    """Convert `code`, such as "j-", to a unit vector in world axes. It is the value of `key` in a sidecar."""
    if not re.fullmatch(r"[ijk]-?", str(code)):
        raise DataError(f"{key} for {name} is {code!r}; expected i, j or k, with or without a minus")
    axis = "ijk".index(code[0])
    return grid.affine[:3, axis] / grid.zooms[axis] * (-1 if code.endswith("-") else 1)


def parse_positive_number(value: Any) -> float | None:
    """Convert a sidecar's `value`, which may be text, to a float. Return None unless it is positive and finite."""
    number = pd.to_numeric(str(value), "coerce")
    return float(number) if 0 < number < np.inf else None


def _parse_readout_time(metadata: dict[str, Any], line_count: int) -> float | None:
    """Return the first plausible total readout time in `metadata`, in seconds.

    BIDS defines it as the effective echo spacing times (`line_count` - 1).
    """
    for prefix in ("", "Estimated"):
        for key, factor in (("TotalReadoutTime", 1), ("EffectiveEchoSpacing", line_count - 1)):
            readout_time = (parse_positive_number(metadata.get(prefix + key)) or 0) * factor
            if _MIN_READOUT_TIME < readout_time < _MAX_READOUT_TIME:
                return readout_time
    return None


def _parse_phase_encoding(name: str, metadata: dict[str, Any], grid: Grid) -> PhaseEncoding | None:
    key = next((key for key in ("PhaseEncodingDirection", "PhaseEncodingAxis") if metadata.get(key)), None)
    if key is None:
        return None
    direction = _parse_axis_code(name, key, metadata[key], grid)
    readout_time = _parse_readout_time(metadata, grid.shape[grid.find_closest_axis(direction)])
    if key == "PhaseEncodingDirection":
        return PhaseEncoding(direction, True, readout_time)
    # Some scanners record the axis but not its sign, which an entity such as dir-AP may then supply.
    direction_label = parse_entities(Path(name)).get("dir", "").upper()
    cosine = direction @ _DIRECTIONS_BY_LABEL.get(direction_label, (0, 0, 0))
    return PhaseEncoding(direction * (np.sign(cosine) or 1), bool(abs(cosine) > _MIN_LABEL_COSINE), readout_time)


def validate_acquisition(
    name: str, header: ImageHeader, table: GradientTable, metadata: dict[str, Any], b0_threshold: float
) -> DwiAcquisition:
    """Validate the gradient `table` and sidecar `metadata` of the series `name`, and normalise the table.

    B-values up to `b0_threshold` become 0, the other volumes' vectors get unit length, and trace images are omitted.

    Raises
    ------
    DataError
        If a b-value is negative or not finite, a vector is far from unit length, every volume is a trace image,
        or an encoding direction is malformed.
    """
    if not (np.isfinite(table.bvals) & (table.bvals >= 0)).all():
        raise DataError(f"the b-values of {name} must be numbers of 0 or more")
    is_weighted = table.bvals > b0_threshold
    lengths = np.linalg.norm(table.vectors, axis=1)
    keep_mask = ~(is_weighted & (lengths < _MIN_VECTOR_LENGTH))
    if not keep_mask.any():
        raise DataError(f"{name} has no b=0 volume and no gradient directions; it may be a derived trace image")
    invalid_indices = np.flatnonzero(is_weighted & keep_mask & (np.abs(lengths - 1) > _UNIT_LENGTH_TOLERANCE))
    if invalid_indices.size:
        index = invalid_indices[0]
        raise DataError(
            f"the gradient of volume {index + 1} of {name} has length {lengths[index]:.2f}, not 1; if the "
            "lengths stand for lower b-values, write those in the bval file and make the vectors unit length"
        )
    unit_vectors = table.vectors * (is_weighted / np.maximum(lengths, _MIN_VECTOR_LENGTH))[:, None]
    slice_code = metadata.get("SliceEncodingDirection") or "k"
    return DwiAcquisition(
        name=name,
        header=header,
        gradients=GradientTable(table.bvals * is_weighted, unit_vectors)[keep_mask],
        keep_mask=keep_mask,
        slice_normal=_parse_axis_code(name, "SliceEncodingDirection", slice_code, header.grid),
        phase_encoding=_parse_phase_encoding(name, metadata, header.grid),
        echo_time=parse_positive_number(metadata.get("EchoTime")),
    )


def read_acquisition(scan: BidsScan, b0_threshold: float) -> DwiAcquisition:
    """Read and validate the header, sidecar and gradient files of `scan`, but not its voxels."""
    header = read_image_header(scan.path)
    metadata = scan.read_metadata()
    return validate_acquisition(scan.path.name, header, _read_gradient_table(scan, header), metadata, b0_threshold)


def _describe_dropped_volume(file_name: str, volume_number: int) -> Message:
    return Message(
        "dwi_trace_volume_dropped",
        t"Volume {volume_number} of {file_name} has no direction (a trace image) and was dropped.",
    )


def build_dwi_series(acquisition: DwiAcquisition, image: Volume) -> tuple[DwiSeries, list[Message]]:
    """Combine `acquisition` with its voxels, and return the series in RAS+ order with a note on each dropped volume.

    Negative intensities are set to 0, in place unless a volume is dropped.
    """
    dropped_indices = np.flatnonzero(~acquisition.keep_mask).tolist()
    if dropped_indices:
        image = image.with_data(image.data[acquisition.keep_mask])
    np.maximum(image.data, 0, out=image.data)
    series = DwiSeries(
        acquisition.name,
        image.as_ras(),
        acquisition.gradients,
        image.grid,
        acquisition.slice_normal,
        acquisition.phase_encoding,
        acquisition.echo_time,
    )
    return series, [_describe_dropped_volume(acquisition.name, index + 1) for index in dropped_indices]


def read_dwi_series(scan: BidsScan, b0_threshold: float) -> tuple[DwiSeries, list[Message]]:
    """Read and validate `scan`, and return the series with a note on each dropped volume."""
    return build_dwi_series(read_acquisition(scan, b0_threshold), read_volumes(scan.path))


def describe_skipped_file(file_name: str, cause: str) -> Message:
    """Return the note on an input file that is not used. `cause` is the text of its `DataError`."""
    return Message("dwi_input_file_skipped", t"{file_name} was left out: {cause}.")


def _count_declared_volumes(scan: BidsScan) -> int:
    """Return the volume count of an invalid `scan` from its header, or else from its bval file, or else 0."""
    with suppress(DataError):
        return read_image_header(scan.path).volume_count
    with suppress(DataError):
        return read_numeric_matrix(bval_path).size if (bval_path := scan.find_companion(".bval")) else 0
    return 0


def select_valid_series(
    scans: Sequence[BidsScan], b0_threshold: float
) -> tuple[dict[BidsScan, DwiAcquisition], list[Message]]:
    """Return the valid series among a visit's `scans`, and a note on each other file, such as an ADC map.

    Raises
    ------
    DataError
        If no series is valid, or an invalid one is much longer than every valid one and so is the main series.
    """
    acquisitions = {}
    errors = {}
    for scan in scans:
        try:
            acquisitions[scan] = read_acquisition(scan, b0_threshold)
        except DataError as error:
            errors[scan] = str(error)
    max_volume_count = max((acquisition.header.volume_count for acquisition in acquisitions.values()), default=-1)
    if any(_count_declared_volumes(scan) > _MAX_SKIPPED_LENGTH_RATIO * max_volume_count for scan in errors):
        raise DataError("; ".join(errors.values()))
    return acquisitions, [describe_skipped_file(scan.path.name, cause) for scan, cause in errors.items()]


def format_gradient_files(series: DwiSeries) -> dict[str, str]:
    """Return the text of the bval and bvec files by extension, for an image stored on `series.file_grid`."""
    vectors = series.gradients.vectors @ compute_bvec_axes(series.file_grid.affine)
    tables = {"bval": series.gradients.bvals[None], "bvec": vectors.T}
    return {
        extension: "".join(" ".join(f"{value:z.6g}" for value in row) + "\n" for row in rows)
        for extension, rows in tables.items()
    }
