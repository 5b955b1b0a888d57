"""Conversion of a DICOM directory with dcm2niix, and ranking of the series that can be measured.

PatientName and PatientID are read only to detect files of several patients, and to redact both from a series'
description. dcm2niix is given numbered symlinks instead of the file names, and writes anonymised sidecars.
"""

import re
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bids_app.core.errors import DataError, UsageError
from bids_app.core.messages import Message
from bids_app.dataset.files import read_json
from bids_app.dataset.images import ImageHeader, read_image_header
from bids_app.dataset.layout import is_contrast_enhanced

if TYPE_CHECKING:
    from pydicom import Dataset

type _SeriesHeaders = dict[Path, Dataset]  # the header of each file of one series

_IDENTITY_TAGS = ("PatientName", "PatientID")
_SERIES_TAGS = ("SeriesInstanceUID", "SeriesNumber", "SeriesDescription", "Modality", "ContrastBolusAgent")
_T1W_NAME = re.compile(r"t1|mp.?rage|spgr|bravo|tfe|tfl", re.IGNORECASE)
_NON_T1W_NAME = re.compile(r"t2|flair|swi|tof|angio|locali[sz]er|scout|survey", re.IGNORECASE)
_POST_CONTRAST_NAME = re.compile(r"post(?!erior)|gado|(?<![a-z])(gad|gd)(?![a-z])|\+ ?c(?![a-z])", re.IGNORECASE)
_MAX_T1W_ECHO_TIME_SECONDS = 0.03
_MIN_WHOLE_BRAIN_EXTENT_MM = 100  # along every axis
# A shorter name is redacted only as a whole word. Otherwise the name "Ra" would corrupt "MPRAGE".
_MIN_REDACTED_SUBSTRING_LENGTH = 4
_DCM2NIIX_OPTIONS = (
    *("-g", "i"),  # ignore the user's saved defaults
    *("-b", "y", "-ba", "y"),  # write an anonymised BIDS sidecar
    *("-c", ""),  # no comment in the NIfTI header
    *("-z", "n"),  # no compression
    *("-f", "image"),
)


@dataclass(frozen=True, eq=False)
class DicomSeries:
    """One NIfTI image that dcm2niix converted from a DICOM series."""

    number: int | None
    description: str  # free text, so it may be logged but is never written to a file
    path: Path  # of the NIfTI image; its sidecar and any gradient files have the same stem
    header: ImageHeader
    sidecar: dict[str, Any]
    is_contrast_enhanced: bool

    @property
    def display_name(self) -> str:
        voxel_size = " × ".join(f"{size:.2g}" for size in self.header.grid.zooms)
        return f"series {'with no number' if self.number is None else self.number} ({voxel_size} mm)"

    @property
    def is_diffusion(self) -> bool:
        return self.header.volume_count > 1 and self.path.with_suffix(".bval").exists()

    @property
    def _sequence_names(self) -> str:
        return " ".join([self.description, str(self.sidecar.get("SequenceName")), str(self.sidecar.get("BidsGuess"))])

    @property
    def has_t1w_name(self) -> bool:
        return _T1W_NAME.search(self._sequence_names) is not None

    @property
    def is_t1w_candidate(self) -> bool:
        """Whether this is one whole-brain magnitude volume with a short echo, and not named as another contrast."""
        grid = self.header.grid
        if self.header.volume_count > 1 or (grid.zooms * grid.shape).min() < _MIN_WHOLE_BRAIN_EXTENT_MM:
            return False
        if self.sidecar.get("EchoTime", 0) > _MAX_T1W_ECHO_TIME_SECONDS or "PHASE" in self.sidecar.get("ImageType", []):
            return False
        return self.has_t1w_name or not _NON_T1W_NAME.search(self._sequence_names)


def _read_series_headers(source: Path) -> list[_SeriesHeaders]:
    """Read the headers of the MR files at or below `source`, grouped by series. Any other file is skipped."""
    from pydicom import dcmread

    headers_by_uid: dict[str, _SeriesHeaders] = defaultdict(dict)
    for path in filter(Path.is_file, [source, *sorted(source.rglob("*"))]):
        try:
            with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote values, which may identify
                header = dcmread(
                    path, stop_before_pixels=True, specific_tags=[*_IDENTITY_TAGS, *_SERIES_TAGS], force=True
                )
                if "SeriesInstanceUID" in header and header.get("Modality", "MR") == "MR":
                    list(header)  # forces the lazily parsed values to be parsed inside this block
                    headers_by_uid[header["SeriesInstanceUID"].value][path] = header
        except Exception:  # pydicom raises many types of exception for a file that is not DICOM
            continue
    return list(headers_by_uid.values())


def _redact_description(header: Dataset) -> str:
    """Return the printable SeriesDescription of `header`, with `*` for each part of the patient's name and id."""
    identity = " ".join(str(header.get(tag) or "") for tag in _IDENTITY_TAGS)
    description = str(header.get("SeriesDescription") or "")
    for token in sorted(re.findall(r"[^\W_]{2,}", identity), key=len, reverse=True):
        pattern = re.escape(token)
        if len(token) < _MIN_REDACTED_SUBSTRING_LENGTH:
            pattern = rf"(?<![a-z]){pattern}(?![a-z])"
        description = re.sub(pattern, "*", description, flags=re.IGNORECASE)
    return "".join(filter(str.isprintable, description))


def _convert_series(headers: _SeriesHeaders, directory: Path) -> tuple[list[DicomSeries], list[Message]]:
    """Convert the files in `headers` into the new `directory`. Return the images, and a note if conversion failed."""
    import dcm2niix

    header = next(iter(headers.values()))
    series_number = int(header.SeriesNumber) if isinstance(header.get("SeriesNumber"), int) else None
    link_directory = directory / "dicom"
    link_directory.mkdir(parents=True)
    for index, path in enumerate(headers):
        (link_directory / f"{index}.dcm").symlink_to(path.resolve())
    process = dcm2niix.main([*_DCM2NIIX_OPTIONS, "-o", str(directory), str(link_directory)], capture_output=True)
    # dcm2niix adds `_Eq_` to the name of an image that it resampled because the slices are unevenly spaced.
    if process.returncode or any(directory.glob("*_Eq_*")) or b"Missing images" in process.stdout + process.stderr:
        template = t"series {series_number} lacks slices or is damaged, so it was not converted"
        return [], [Message("dicom_series_not_converted", template)]

    description = _redact_description(header)
    has_contrast_agent = is_contrast_enhanced("", {"ContrastBolusAgent": header.get("ContrastBolusAgent")})
    is_enhanced = has_contrast_agent or _POST_CONTRAST_NAME.search(description) is not None
    images = []
    for sidecar_path in sorted(directory.glob("*.json")):
        image_path = sidecar_path.with_suffix(".nii")
        try:
            image_header = read_image_header(image_path)
            sidecar = read_json(sidecar_path)
        except DataError:  # such as a localiser of three slices
            continue
        images.append(DicomSeries(series_number, description, image_path, image_header, sidecar, is_enhanced))
    return images, []


def _rank_series(all_series: list[DicomSeries]) -> list[DicomSeries]:
    """Return the T1w candidates in `all_series`, or if there are none the diffusion series, with the best first."""
    candidates = [series for series in all_series if series.is_t1w_candidate]
    named_candidates = [series for series in candidates if series.has_t1w_name]
    diffusion_series = [series for series in all_series if series.is_diffusion]
    return sorted(
        named_candidates or candidates or diffusion_series,
        key=lambda series: (
            series.is_contrast_enhanced,
            "DERIVED" in series.sidecar.get("ImageType", []),
            -series.header.volume_count,
            round(series.header.grid.zooms.max(), 1),
            -(series.number or 0),  # a later series is usually the repeat of a failed one
        ),
    )


def convert_and_rank_series(source: Path, scratch_directory: Path) -> tuple[list[DicomSeries], int, list[Message]]:
    """Convert the DICOM directory or file `source` to NIfTI images in `scratch_directory`.

    Returns
    -------
    ranked_series : list of DicomSeries
        The images that can be measured, with the best first. There is at least one.
    series_count : int
        The number of MR series in `source`.
    notes : list of Message
        A note for each damaged series.

    Raises
    ------
    UsageError
        If dcm2niix or pydicom is not installed.
    DataError
        If `source` has no whole-brain T1w or diffusion series, or has files of several patients.
    """
    try:
        import dcm2niix  # noqa: F401

        series_headers = _read_series_headers(source)
    except ImportError as error:
        raise UsageError("reading DICOM needs the extra parkscan[dicom]; install it, or give a NIfTI file") from error
    if not series_headers:
        raise DataError(f"{source} holds no MR images in DICOM; expected those, or one .nii or .nii.gz file")
    identities = {
        tuple(str(header.get(tag)) for tag in _IDENTITY_TAGS)
        for headers in series_headers
        for header in headers.values()
    }
    if len(identities) > 1:
        raise DataError(f"{source} holds the scans of {len(identities)} patients; give the directory of one patient")

    all_series = []
    notes = []
    for index, headers in enumerate(series_headers):
        images, series_notes = _convert_series(headers, scratch_directory / str(index))
        all_series += images
        notes += series_notes
    series_count = len(series_headers)
    if not (ranked_series := _rank_series(all_series)):
        cause = f"none of the {series_count} series in {source} is a whole-brain T1w or a diffusion series"
        raise DataError("; ".join([cause, *map(str, notes)]))
    return ranked_series, series_count, notes
