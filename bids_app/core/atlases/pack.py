"""Cached loaders of the bundled templates and atlases. Callers must not modify the arrays.

All images lie on one 1 mm grid around the brain, except the head template and the territory fractions.
"""

import csv
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import nibabel as nib
import numpy as np

from bids_app.core.imaging.volume import Grid, Volume

ATLAS_DIRECTORY = Path(__file__).with_name("data")
TEMPLATE_SPACE = "MNI152NLin2009cAsym"
TYPICAL_HEAD_SCALE = 0.92  # linear size relative to the template, which is larger than most heads
# The grid of standard-space outputs: the template's own field of view, at 1.5 mm.
OUTPUT_GRID = Grid.from_bounds((-96, -132, -78), (96, 96, 114), 1.5)


@dataclass(frozen=True, eq=False)
class Atlas:
    """A label image in template space, with the region name of each label id."""

    name: str
    labels: Volume
    region_names: dict[int, str]

    @property
    def max_label(self) -> int:
        return max(self.region_names)

    def find_label_ids(self, *prefixes: str) -> list[int]:
        """Find the ids of the regions whose names start with any of `prefixes`."""
        return [label_id for label_id, region in self.region_names.items() if region.startswith(prefixes)]

    def make_mask(self, *prefixes: str) -> Volume:
        """Make a mask of the regions whose names start with any of `prefixes`."""
        return self.labels.with_data(np.isin(self.labels.data, self.find_label_ids(*prefixes)))


def _read_bundled_image(name: str, dtype: type | None = None) -> Volume:
    image = nib.Nifti1Image.from_filename(ATLAS_DIRECTORY / f"{name}.nii.gz")
    data: np.ndarray = np.asarray(image.dataobj, dtype)
    data = np.moveaxis(data, 3, 0) if data.ndim == 4 else data
    return Volume(np.ascontiguousarray(data), np.asarray(image.affine))


@cache
def load_head_template() -> Volume:
    """Load the T1w template of the whole head, with the skull."""
    return _read_bundled_image("T1w", np.float32)


@cache
def load_t1w_template() -> Volume:
    """Load the T1w template, cropped to the grid of the atlases."""
    head = load_head_template()
    return head.crop(head.grid.compute_bounding_box(load_intracranial_mask().grid.compute_corners()))


@cache
def load_intracranial_mask() -> Volume:
    return _read_bundled_image("intracranial", bool)


@cache
def load_intracranial_points() -> np.ndarray:
    """Load a regular sample of about 50,000 intracranial world points, of shape (3, point)."""
    return load_intracranial_mask().find_nonzero_points()[:, ::37].copy()


@cache
def load_tissue_priors() -> Volume:
    """Load the prior probabilities of grey matter and white matter, as two channels."""
    return _read_bundled_image("priors", np.float32)


@cache
def load_csf_border_map() -> Volume:
    """Load the type of tissue that borders CSF: 0 for grey matter, 1 for white matter, and between for a mixture."""
    return _read_bundled_image("walls", np.float32)


@cache
def load_territory_fractions() -> Volume:
    """Load the fractions of cerebral white matter, deep nuclei and ventricle, as three channels at 2 mm."""
    return _read_bundled_image("territories", np.float32)


@cache
def load_fa_template() -> Volume:
    return _read_bundled_image("FA", np.float32)


def load_region_names(name: str) -> dict[int, str]:
    """Load the region names of the atlas `name`, by label id."""
    with (ATLAS_DIRECTORY / f"{name}.tsv").open(encoding="utf-8") as file:
        return {int(row["index"]): row["name"] for row in csv.DictReader(file, delimiter="\t")}


@cache
def load_atlas(name: str) -> Atlas:
    """Load an atlas. Neuromorphometrics has three channels: a voxel's label if it is CSF, grey or white matter."""
    return Atlas(name, _read_bundled_image(name), load_region_names(name))


@cache
def load_legacy_eve_atlas() -> Atlas:
    """Load the Eve atlas of output format 1, with its misplaced substantia nigra, to remeasure such outputs."""
    return Atlas("Eve", _read_bundled_image("first/Eve"), load_region_names("first/Eve"))


@cache
def load_legacy_infratentorial_atlas() -> Atlas:
    """Load the Infratentorial atlas of 0.2.0, without deep nuclei, to name the clusters of that release's outputs."""
    name = "second/Infratentorial"
    return Atlas("Infratentorial", _read_bundled_image(name), load_region_names(name))


@cache
def load_atlas_sources() -> dict[str, dict[str, str]]:
    """Load the source, citation and licence of each bundled image."""
    return tomllib.loads((ATLAS_DIRECTORY / "sources.toml").read_text(encoding="utf-8"))
