"""Display names of regions, measures, feature sets and variables.

Output files keep the short names, and any name that a user supplied is displayed unchanged.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import pandas as pd

from bids_app.core.atlases import pack
from bids_app.core.atlases.regions import split_side
from bids_app.core.feature_columns import (
    ASYMMETRY,
    PLANIMETRIC_INDICES,
    index_block_columns,
    index_qualified_columns,
    load_bundled_regions,
)
from bids_app.core.measures import (
    FREE_WATER_MEASURES,
    MEASURE_DEFINITIONS,
    MODALITY_DEFINITIONS,
    QC_METRIC_DEFINITIONS,
    BlockSpec,
)
from bids_app.report import glossary

# The blocks of a study or a saved model. They distinguish a user's table from a measured set of the same name.
type BlockSpecsByName = Mapping[str, BlockSpec]


def _append_unit(display_name: str, unit: str | None) -> str:
    return f"{display_name} ({unit})" if unit else display_name


def to_upper_first(text: str) -> str:
    """Capitalise the first letter of `text`, and leave the others unchanged."""
    return text[:1].upper() + text[1:]


def _format_region(name: str, is_side_first: bool) -> str:
    if name not in load_bundled_regions():
        return glossary.INDEX_DISPLAY_NAMES.get(name, name)
    stem, side = split_side(name)
    display_name = glossary.REGION_DISPLAY_NAMES.get(stem, stem.replace("_", " "))
    for pattern, replacement in glossary.REGION_NAME_SUBSTITUTIONS.items():
        display_name = re.sub(pattern, replacement, display_name)
    if not side:
        return display_name
    return f"{side} {display_name}" if is_side_first else f"{display_name}, {side}"


def format_region_name(name: str) -> str:
    """Format a region of any bundled atlas as a label: `scp_left` gives `superior cerebellar peduncle, left`."""
    return _format_region(name, is_side_first=False)


def format_region_phrase(name: str) -> str:
    """Format a region for a sentence: `scp_left` gives `the left superior cerebellar peduncle`."""
    return f"the {_format_region(name, is_side_first=True)}"


def format_measure_name(name: str, include_unit: bool = False) -> str:
    """Format a measure: `md` gives `mean diffusivity`, or `mean diffusivity (mm²/s)` with `include_unit`."""
    definition = MEASURE_DEFINITIONS[name]
    display_name = glossary.SHORT_MEASURE_NAMES.get(name, definition.display_name.lower())
    return _append_unit(display_name, definition.unit if include_unit else None)


def _format_block_name(spec: BlockSpec) -> str:
    if spec.kind == "table":
        return spec.name
    if spec.kind in glossary.SET_NAMES_BY_KIND:
        return glossary.SET_NAMES_BY_KIND[spec.kind]
    measures = glossary.SET_NAMES_BY_MEASURES.get(spec.measures) or format_measure_name(spec.measures[0])
    atlas = glossary.ATLAS_DISPLAY_NAMES.get(str(spec.atlas), spec.atlas)
    sampling = glossary.SAMPLING_PHRASES_BY_KIND.get(spec.kind, f"in {atlas} regions")
    return f"{measures} {sampling}"


def _split_set_name(name: str, blocks: BlockSpecsByName) -> list[str]:
    """Return the names of the blocks of a set, in the syntax of --features. A table's own name may contain a +."""
    return [name] if name in blocks else name.split("+")


def format_feature_set_name(name: str, blocks: BlockSpecsByName) -> str:
    """Format a feature set: `fw-roi` gives `free water by region`."""
    block_names = _split_set_name(name, blocks)
    if all(block_name in blocks for block_name in block_names):
        return " + ".join(_format_block_name(blocks[block_name]) for block_name in block_names)
    return glossary.POOLED_SET_NAMES.get(name, name)


def find_feature_column(column: str, set_name: str, blocks: BlockSpecsByName) -> tuple[BlockSpec, str, str] | None:
    """Look up the block, region and measure of `column` in the set `set_name`. Return None for a user's column."""
    specs = [blocks[name] for name in _split_set_name(set_name, blocks) if name in blocks]
    index_builders = [index_qualified_columns, index_block_columns] if len(specs) > 1 else [index_block_columns]
    matches = [
        (spec, content.region, content.measure)
        for build_index in index_builders
        for spec in specs
        if (content := build_index(spec).get(column))
    ]
    # A block's index lists the regions of every bundled atlas, so in a joined set the atlas decides.
    return min(matches, key=lambda match: _is_outside_atlas(match[0], match[1]), default=None)


def _is_outside_atlas(spec: BlockSpec, region: str) -> bool:
    atlas = get_source_atlas(spec, region)
    return spec.kind in ("roi", "bundled") and atlas is not None and region not in _load_atlas_regions(atlas)


@cache
def _load_atlas_regions(atlas: str) -> frozenset[str]:
    return frozenset(pack.load_region_names(atlas).values())


def get_source_atlas(spec: BlockSpec, region: str) -> str | None:
    """Return the atlas that defines `region` in the block `spec`, or None for one of parkscan's own regions."""
    is_default_free_water = spec.kind == "roi" and spec.measures == FREE_WATER_MEASURES
    if is_default_free_water and region not in _load_atlas_regions(str(spec.atlas)):
        return "Parkinsonism"  # whose nuclei that block adds to its default atlas
    return None if spec.atlas == "parkscan" else spec.atlas


@dataclass(frozen=True)
class _FeatureDisplayParts:
    """The parts of the display name of a column."""

    subject: str  # the region, the planimetric index, or a user's column name
    measure: str = ""  # empty unless `subject` is a region
    source: str = ""  # the atlas, or the user's table if there are several
    is_user_column: bool = False

    @property
    def source_suffix(self) -> str:
        return f" [{self.source}]" if self.source else ""


def _build_display_parts(
    column: str, set_name: str, blocks: BlockSpecsByName, *, include_unit: bool = False, is_side_first: bool = False
) -> _FeatureDisplayParts:
    content = find_feature_column(column, set_name, blocks)
    if content is None:
        has_several_tables = sum(spec.kind == "table" for spec in blocks.values()) > 1
        source = set_name if has_several_tables and set_name in blocks else ""
        return _FeatureDisplayParts(column, source=source, is_user_column=True)
    spec, region, measure = content
    if region in PLANIMETRIC_INDICES:
        return _FeatureDisplayParts(glossary.INDEX_DISPLAY_NAMES[region])
    atlas = get_source_atlas(spec, region) or ""
    return _FeatureDisplayParts(
        subject=region if spec.kind == "atlas" else _format_region(region, is_side_first),
        measure="volume asymmetry" if measure == ASYMMETRY else format_measure_name(measure, include_unit),
        source=glossary.ATLAS_DISPLAY_NAMES.get(atlas, atlas),
    )


def format_feature_name(
    column: str, set_name: str, blocks: BlockSpecsByName, include_unit: bool = False, include_source: bool = False
) -> str:
    """Format a column of a feature set as a label: `fa_pons_left` gives `pons, left: fractional anisotropy`.

    `include_source` appends the column's atlas, or its table if `blocks` has several.
    """
    parts = _build_display_parts(column, set_name, blocks, include_unit=include_unit)
    label = f"{parts.subject}: {parts.measure}" if parts.measure else parts.subject
    return label + (parts.source_suffix if include_source else "")


def format_feature_phrase(
    column: str, set_name: str, blocks: BlockSpecsByName, include_source: bool = False, include_article: bool = True
) -> str:
    """Format a column for a sentence: `fa_pons_left` gives `the fractional anisotropy of the left pons`."""
    parts = _build_display_parts(column, set_name, blocks, is_side_first=True)
    article = "the " if include_article and not parts.is_user_column else ""
    phrase = f"{parts.measure} of the {parts.subject}" if parts.measure else parts.subject
    return article + phrase + (parts.source_suffix if include_source else "")


def add_feature_labels(rows: pd.DataFrame, blocks: BlockSpecsByName) -> pd.DataFrame:
    """Add the display columns `label` and `phrase` to `rows`, which has the columns `features` and `feature`."""
    keys = list(zip(rows["feature"].fillna(""), rows["features"].fillna(""), strict=True))
    return rows.assign(
        label=[format_feature_name(column, set_name, blocks, include_source=True) for column, set_name in keys],
        phrase=[format_feature_phrase(column, set_name, blocks, include_source=True) for column, set_name in keys],
    )


def index_specs_by_name(specs: Iterable[BlockSpec]) -> BlockSpecsByName:
    return {spec.name: spec for spec in specs}


def format_comparison(reference_group: str, group: str) -> str:
    return f"{group} against {reference_group}"


def format_modality(name: str) -> str:
    """Format a modality: `anat` gives `T1w`. The name of a features table is returned unchanged."""
    return MODALITY_DEFINITIONS[name].display_name if name in MODALITY_DEFINITIONS else name


def format_variable_name(name: str, include_unit: bool = False) -> str:
    """Format a covariate: `tiv` gives `intracranial volume`."""
    for definition in MODALITY_DEFINITIONS.values():
        if definition.motion and name == definition.motion_variable:
            return _append_unit(definition.motion.display_name, definition.motion.unit if include_unit else None)
    display_name, unit = glossary.VARIABLE_LABELS.get(name, (name, None))
    return _append_unit(display_name, unit if include_unit else None)


def format_qc_metric_name(name: str, include_unit: bool = False) -> str:
    """Format a QC metric: `snr` gives `signal to noise`."""
    definition = QC_METRIC_DEFINITIONS[name]
    return _append_unit(definition.display_name, definition.unit if include_unit else None)


# Each is registered as a Jinja filter under its own name.
JINJA_FILTERS = (
    to_upper_first,
    format_region_name,
    format_measure_name,
    format_feature_set_name,
    index_specs_by_name,
    format_comparison,
    format_modality,
    format_variable_name,
)
