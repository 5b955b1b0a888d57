"""The names of the columns of regional feature blocks.

A name is composed from a region and a measure, and is never parsed. Saved models and output tables store only names,
so the region and measure of a name are looked up in an index that `compose_column_name` builds.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import NamedTuple

from bids_app.core.atlases import pack
from bids_app.core.atlases.regions import (
    ALL_VENTRICLES,
    MAIN_LABELS,
    NESTED_LABELS,
    NEUROMORPHOMETRICS_REGIONS,
    SIDES,
    STAGING_REGIONS,
    WHOLE_BRAIN,
    split_side,
)
from bids_app.core.measures import BlockSpec

ASYMMETRY = "asymmetry"  # a measure that the block of volumes derives from the left and right volumes
# The planimetric ratios and indices, with their measures. Each is listed as a region in the regional tables.
PLANIMETRIC_INDICES = {"midbrain_to_pons": "ratio", "pons_to_midbrain_2": "ratio", "mrpi": "index", "mrpi_2": "index"}
_PLANIMETRY_KINDS = ("planimetry", "mrpi")
_UNLABELLED_REGIONS = ("tiv", "cortex", "frontal_horns", WHOLE_BRAIN, ALL_VENTRICLES)  # measured, but in no atlas


class FeatureColumn(NamedTuple):
    """The content of a column. `measure` is a key of `MEASURE_DEFINITIONS`, or `ASYMMETRY`."""

    region: str
    measure: str


def compose_column_name(spec: BlockSpec, column: FeatureColumn) -> str:
    """Return the name of `column` in the regional block `spec`.

    Examples
    --------
    >>> compose_column_name(BlockSpec("dti-roi", "roi", ("fa", "md"), "Eve"), FeatureColumn("pons_left", "md"))
    'md_pons_left'
    >>> compose_column_name(BlockSpec("volumes", "volumes", ("volume",)), FeatureColumn("pons", ASYMMETRY))
    'pons_asymmetry'
    """
    if column.measure == "volume" or column.region in PLANIMETRIC_INDICES:
        return column.region
    if column.measure == ASYMMETRY or spec.kind in _PLANIMETRY_KINDS:
        return f"{column.region}_{column.measure}"
    return f"{column.measure}_{column.region}"


def qualify_column_name(spec: BlockSpec, column_name: str) -> str:
    """Return the name of a column of `spec` in a joined set where another block also has `column_name`."""
    return f"{spec.name}_{column_name}"


@cache
def load_bundled_regions() -> frozenset[str]:
    """Load the names of the regions of all bundled atlases and regional tables, each with and without its sides."""
    names = [*MAIN_LABELS, *NESTED_LABELS, *NEUROMORPHOMETRICS_REGIONS, *_UNLABELLED_REGIONS]
    for path in pack.ATLAS_DIRECTORY.glob("*.tsv"):
        names += pack.load_region_names(path.stem).values()
    stems = {split_side(name)[0] for name in names}
    return frozenset(stems | {f"{stem}_{side}" for stem in stems for side in SIDES})


def _list_possible_regions(spec: BlockSpec) -> Collection[str]:
    if spec.kind == "atlas":
        return spec.region_names
    if spec.kind == "staging-volumes":
        return (*STAGING_REGIONS, WHOLE_BRAIN, ALL_VENTRICLES)  # The change analysis adds the last two.
    return load_bundled_regions()


def _list_possible_columns(spec: BlockSpec) -> Iterable[FeatureColumn]:
    regional_measures = [measure for measure in spec.measures if measure not in PLANIMETRIC_INDICES.values()]
    if spec.kind == "volumes":
        regional_measures.append(ASYMMETRY)
    columns = [
        FeatureColumn(region, measure) for measure in regional_measures for region in _list_possible_regions(spec)
    ]
    return columns + [
        FeatureColumn(name, measure) for name, measure in PLANIMETRIC_INDICES.items() if measure in spec.measures
    ]


@cache
def index_block_columns(spec: BlockSpec) -> Mapping[str, FeatureColumn]:
    """Map the name of every column that `spec` can have to its content. A user's table has no entries."""
    return {compose_column_name(spec, column): column for column in _list_possible_columns(spec)}


@cache
def index_qualified_columns(spec: BlockSpec) -> Mapping[str, FeatureColumn]:
    """Return `index_block_columns(spec)`, keyed by the names from `qualify_column_name`."""
    return {qualify_column_name(spec, name): column for name, column in index_block_columns(spec).items()}


def get_column_measure(spec: BlockSpec, column_name: str) -> str | None:
    """Return the key in `MEASURE_DEFINITIONS` of a column of `spec`, or None for a user's column or an asymmetry."""
    column = index_block_columns(spec).get(column_name)
    return column.measure if column and column.measure != ASYMMETRY else None


def list_asymmetry_columns(spec: BlockSpec) -> list[str]:
    """Return the names of the columns of `spec` that can hold an asymmetry."""
    return [name for name, column in index_block_columns(spec).items() if column.measure == ASYMMETRY]
