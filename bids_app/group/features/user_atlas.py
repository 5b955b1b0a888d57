"""Reading of a user's atlas: a label image, and a lookup table of region names in any of several tools' formats."""

import re
from collections.abc import Iterator
from pathlib import Path

import nibabel as nib
import numpy as np

from bids_app.core.atlases import pack
from bids_app.core.errors import DataError
from bids_app.core.imaging.sampling import sample_nearest, sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.core.messages import Message
from bids_app.dataset.images import read_volume
from bids_app.dataset.tables.cells import REPLACEMENT_CHARACTER
from bids_app.dataset.tables.sheets import open_text_table, read_raw_table
from bids_app.group.features.voxels import get_template_brain_mask

# The headings of a lookup table, in order of preference. `label` and `roi` can head either the ids or the names.
_ID_HEADINGS = ("index", "labelid", "roiid", "labelindex", "labelnumber", "id", "value", "number", "roi", "label")
_NAME_HEADINGS = ("name", "labelname", "roiname", "regionname", "region", "structure", "label", "roi", "abbreviation")
_INTEGER_PATTERN = re.compile(r"\d+(\.0*)?")
_NUMBER_OR_COLOUR_PATTERN = re.compile(r"[\d.]*|#[\da-fA-F]{6,8}")
_LABEL_TOLERANCE = 1e-3  # the distance from an integer that is attributed to rounding error
_MIN_INTRACRANIAL_FRACTION = 0.8  # of the labelled voxels


def get_atlas_name(path: Path) -> str:
    return path.name.split(".nii")[0]


def find_atlas_lookup_table(path: Path) -> Path:
    """Return the path of the lookup table of the label image `path`. If none exists, return that of a TSV file."""
    paths = [path.with_name(f"{get_atlas_name(path)}.{extension}") for extension in ("tsv", "csv", "txt", "xlsx")]
    return next(filter(Path.is_file, paths), paths[0])


def _find_column_indices(header: list[str], headings: tuple[str, ...]) -> list[int]:
    normalised_header = [re.sub(r"[\W_]", "", name.casefold()) for name in header]
    return [normalised_header.index(heading) for heading in headings if heading in normalised_header]


def _rank_header(header: list[str]) -> int | None:
    """Return 0 if `header` has distinct columns for ids and names, and is not a comment; otherwise None."""
    id_indices = _find_column_indices(header, _ID_HEADINGS)
    name_indices = _find_column_indices(header, _NAME_HEADINGS)
    has_both_columns = id_indices and name_indices and len({*id_indices, *name_indices}) > 1
    return 0 if has_both_columns and not header[0].startswith("# ") else None


def _read_entries_by_heading(path: Path) -> list[tuple[str, str]]:
    """Read the (id, name) cells of a lookup table that has a header. Return an empty list if it has none."""
    table = read_raw_table(path, _rank_header)
    if table is None:
        return []
    padded_rows = [[*table.get_row(line), *[None] * len(table.header)] for line in table.rows]

    def select_column(headings: tuple[str, ...], is_numeric: bool) -> list[str]:
        columns = ([row[index] or "" for row in padded_rows] for index in _find_column_indices(table.header, headings))
        return next((cells for cells in columns if any(map(_INTEGER_PATTERN.fullmatch, cells)) == is_numeric), [])

    label_ids = select_column(_ID_HEADINGS, is_numeric=True)
    names = select_column(_NAME_HEADINGS, is_numeric=False)
    return list(zip(label_ids, names, strict=False))


def _read_entries_by_position(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the first cell and the first text cell of each line, as in FreeSurfer's, ITK-SNAP's and AAL's tables."""
    with open_text_table(path) as file:
        for line in file:
            delimiter = next((character for character in "\t,;" if character in line.split('"')[0]), " ")
            cells = [cell.strip().strip('"') for cell in re.findall(rf'"[^"]*"|[^{delimiter}]+', line.strip())]
            text_cells = [cell for cell in cells if not _NUMBER_OR_COLOUR_PATTERN.fullmatch(cell)]
            if text_cells:
                yield cells[0], text_cells[0]


def _read_lookup_table(path: Path) -> dict[int, str]:
    names: dict[int, str] = {}
    for id_cell, name in _read_entries_by_heading(path) or list(_read_entries_by_position(path)):
        if _INTEGER_PATTERN.fullmatch(id_cell) and name:
            first_name = names.setdefault(int(float(id_cell)), name)
            if name != first_name:
                raise DataError(f"{path} gives label {id_cell} two names, {first_name} and {name}")
    if any(REPLACEMENT_CHARACTER in name for name in names.values()):
        raise DataError(f"{path} has a name that is not UTF-8 text; save it as UTF-8")
    return names


def _read_label_image(path: Path) -> Volume:
    """Read integer labels in RAS order, so that nearest-neighbour ties do not depend on the file's orientation.

    Scaled integers only approximate their labels. They are rounded if the slope is below 1, which is unambiguous.
    """
    image = read_volume(path, np.float64).as_ras()  # float32 would merge labels above 2**24
    slope = abs(float(nib.load(path).dataobj.slope))  # type: ignore[attr-defined]
    labels = np.rint(image.data)
    tolerance = _LABEL_TOLERANCE + (slope / 2 if slope < 1 else 0)
    if np.abs(image.data - labels).max() > tolerance or labels.min() < 0:
        raise DataError(
            f"{path} must hold whole label numbers, with 0 for background; save it as unscaled integers, and resample "
            "it only by the nearest neighbour"
        )
    return image.with_data(labels)


def _compute_intracranial_fraction(image: Volume) -> float:
    return float((sample_volume(pack.load_intracranial_mask(), image.find_nonzero_points()) > 0).mean())


def read_user_atlas(path: Path) -> tuple[pack.Atlas, list[Message]]:
    """Read the label image `path` and its lookup table, if it has one.

    Returns
    -------
    atlas : Atlas
        On the output grid, with consecutive labels from 1. The name of each region ends with its original label id.
    notes : list of Message
        On the regions that cannot be measured, and on those that the lookup table omits.

    Raises
    ------
    DataError
        If the labels are not non-negative integers or not in template space, or if the lookup table is invalid.
    """
    image = _read_label_image(path)
    grid = pack.OUTPUT_GRID
    resampled_ids = sample_nearest(image, grid.compute_points())
    # The leading 0 makes the background label 0, even if no voxel has it.
    label_ids, consecutive_labels = np.unique(np.append(0, resampled_ids), return_inverse=True)
    if len(label_ids) < 2 or _compute_intracranial_fraction(image) < _MIN_INTRACRANIAL_FRACTION:
        raise DataError(f"{path} does not lie in the template's brain; it must be in {pack.TEMPLATE_SPACE} space")

    table_path = find_atlas_lookup_table(path)
    table_names = _read_lookup_table(table_path) if table_path.is_file() else {}
    original_ids = [int(label_id) for label_id in np.unique(image.data) if label_id]
    names_by_id = {label_id: f"{table_names.get(label_id, 'label')}_{label_id}" for label_id in original_ids}

    notes = []
    measured_ids = set(np.unique(resampled_ids.reshape(grid.shape)[get_template_brain_mask()]))
    if unmeasured_regions := [name for label_id, name in names_by_id.items() if label_id not in measured_ids]:
        notes.append(
            Message(
                "atlas_regions_not_measured",
                t"{path.name}: these regions are not measured, since they are too thin for the 1.5 mm grid or outside "
                t"the brain: {unmeasured_regions:list100}.",
            )
        )
    unnamed_ids = [label_id for label_id in original_ids if label_id not in table_names]
    if table_path.is_file() and unnamed_ids:
        notes.append(
            Message(
                "atlas_labels_unnamed",
                t"{table_path.name} has no name for label {unnamed_ids:list}; it needs the columns index and name.",
            )
        )
    labels = Volume(consecutive_labels[1:].reshape(grid.shape).astype(np.int32), grid.affine)
    region_names = {label: names_by_id[int(label_id)] for label, label_id in enumerate(label_ids) if label_id}
    return pack.Atlas(get_atlas_name(path), labels, region_names), notes
