"""Feature blocks of regional values, from the participants' regional tables or from a user's atlas."""

from collections.abc import Iterable, Mapping
from functools import cache, partial

import numpy as np
import pandas as pd

from bids_app.core.atlases import pack
from bids_app.core.atlases.regional import MIN_COVERAGE
from bids_app.core.atlases.regions import MIDLINE_REGIONS, SIDES, STAGING_REGIONS, split_side
from bids_app.core.feature_columns import ASYMMETRY, FeatureColumn, compose_column_name
from bids_app.core.imaging.sampling import sample_labels
from bids_app.core.imaging.volume import Volume
from bids_app.core.measures import FREE_WATER_MEASURES, MEASURE_DEFINITIONS, BlockSpec
from bids_app.group.features.sets import WeightMapper
from bids_app.group.features.voxels import get_template_brain_mask

_NUCLEI_ATLAS = "Parkinsonism"


def _rename_columns(spec: BlockSpec, table: pd.DataFrame) -> pd.DataFrame:
    """Replace the (measure, region) columns of `table` with their names in the block `spec`."""
    names = [compose_column_name(spec, FeatureColumn(region, measure)) for measure, region in table.columns]
    return table.set_axis(names, axis=1)


def _select_lateral_volumes(measure_table: pd.DataFrame) -> pd.DataFrame:
    """Select each side's volume, and add their asymmetry. It is absolute, since either side can be worse in CBS."""
    volumes = measure_table["parkscan"]["volume"]
    columns = {}
    for stem in (stem for stem, side in map(split_side, volumes) if side == "left"):
        left, right = (volumes[f"{stem}_{side}"] for side in SIDES)
        columns["volume", left.name] = left
        columns["volume", right.name] = right
        columns[ASYMMETRY, stem] = 2 * (left - right).abs() / (left + right)
    return pd.DataFrame(columns | {("volume", region): volumes[region] for region in MIDLINE_REGIONS})


def _select_staging_volumes(measure_table: pd.DataFrame) -> pd.DataFrame:
    return pd.concat({"volume": measure_table["parkscan"]["volume"].filter(items=STAGING_REGIONS)}, axis=1)


def _select_planimetry(measure_table: pd.DataFrame) -> pd.DataFrame:
    """Select the planimetric measures, except those of a single side."""
    planimetry = measure_table["planimetry"]
    return planimetry.loc[:, [not split_side(region)[1] for _, region in planimetry.columns]]


def _select_mrpi(measure_table: pd.DataFrame) -> pd.DataFrame:
    return measure_table["planimetry"][[("index", "mrpi")]]


# For the blocks that have no atlas. Each function returns (measure, region) columns.
_SELECTORS_BY_KIND = {
    "volumes": _select_lateral_volumes,
    "staging-volumes": _select_staging_volumes,
    "planimetry": _select_planimetry,
    "mrpi": _select_mrpi,
}


def _build_weight_maps(
    spec: BlockSpec, labels: np.ndarray, region_names: dict[int, str], weights: pd.Series
) -> dict[str, Volume]:
    """Build a map for each measure, in which every region of `labels` has the weight of its column, or 0."""
    maps = {}
    for measure in spec.measures:
        column_names = [compose_column_name(spec, FeatureColumn(region, measure)) for region in region_names.values()]
        weight_by_label = np.zeros(max(region_names) + 1, np.float32)
        weight_by_label[list(region_names)] = weights.reindex(column_names, fill_value=0)
        maps[measure] = Volume(weight_by_label[labels], pack.OUTPUT_GRID.affine)
    return maps


@cache
def _resample_to_output_grid(atlas: pack.Atlas) -> np.ndarray:
    return sample_labels(atlas.labels, pack.OUTPUT_GRID.compute_points())


@cache
def _add_nuclei(atlas: pack.Atlas) -> pack.Atlas:
    """Return `atlas` overlaid with those regions of `_NUCLEI_ATLAS` whose names it lacks."""
    nuclei = pack.load_atlas(_NUCLEI_ATLAS)
    label_offset = atlas.max_label
    added_names = {
        label_offset + label: name
        for label, name in nuclei.region_names.items()
        if name not in atlas.region_names.values()
    }
    nuclei_labels = label_offset + nuclei.labels.data.astype(np.int32)
    labels = np.where(np.isin(nuclei_labels, list(added_names)), nuclei_labels, atlas.labels.data)
    return pack.Atlas(atlas.name, atlas.labels.with_data(labels), atlas.region_names | added_names)


def _select_measures(spec: BlockSpec, atlas_table: pd.DataFrame) -> pd.DataFrame:
    return pd.concat({measure: atlas_table[measure] for measure in spec.measures}, axis=1)


def extract_regional_block(spec: BlockSpec, measure_table: pd.DataFrame) -> tuple[pd.DataFrame, WeightMapper | None]:
    """Extract the block `spec` from `measure_table`, which has a row per visit and (atlas, measure, region) columns.

    Returns
    -------
    table : DataFrame
        Empty if `measure_table` lacks the block's atlas or one of its measures, as an earlier release's outputs may.
    weight_mapper : WeightMapper or None
        None for volumes, and for regions that no single atlas defines.
    """
    available_measures = {measure for atlas, measure, _ in measure_table.columns if spec.atlas in (None, atlas)}
    if not available_measures >= set(spec.measures):
        return pd.DataFrame(index=measure_table.index[:0]), None
    if spec.atlas is None:
        return _rename_columns(spec, _SELECTORS_BY_KIND[spec.kind](measure_table)), None
    atlas_table = measure_table[spec.atlas]
    if spec.measures == ("volume",) or spec.atlas == "parkscan":
        table = _select_measures(spec, atlas_table).drop(columns=[("volume", "tiv")], errors="ignore")
        return _rename_columns(spec, table), None
    atlas = pack.load_atlas(spec.atlas)
    if spec.kind == "roi" and spec.measures == FREE_WATER_MEASURES:
        atlas_table = atlas_table.join(measure_table[_NUCLEI_ATLAS].drop(columns=atlas_table.columns, errors="ignore"))
        atlas = _add_nuclei(atlas)
    weight_mapper = partial(_build_weight_maps, spec, _resample_to_output_grid(atlas), atlas.region_names)
    return _rename_columns(spec, _select_measures(spec, atlas_table)), weight_mapper


def compute_user_atlas_means(
    spec: BlockSpec, maps: Mapping[str, Iterable[np.ndarray]], visits: pd.Index, atlas: pack.Atlas
) -> tuple[pd.DataFrame, WeightMapper]:
    """Average standard-space maps over the part of each region of `atlas` that lies in the template's brain.

    `maps` has, for each measure of `spec`, an image for each of `visits`. A region whose coverage is below
    `MIN_COVERAGE` gives NaN.
    """
    mask = (atlas.labels.data > 0) & get_template_brain_mask()
    voxel_labels = atlas.labels.data[mask]

    def average_by_region(image: np.ndarray, measure: str) -> pd.Series:
        values = pd.Series(image[mask])
        is_covered = values.notna().groupby(voxel_labels).mean() >= MIN_COVERAGE
        is_outside_cortex = (values == 0) & MEASURE_DEFINITIONS[measure].is_cortical
        return values.mask(is_outside_cortex).groupby(voxel_labels).mean().where(is_covered)

    tables = {}
    for measure, images in maps.items():
        table = pd.DataFrame([average_by_region(image, measure) for image in images], visits, dtype=float)
        tables[measure] = table.rename(columns=atlas.region_names)
    weight_mapper = partial(_build_weight_maps, spec, atlas.labels.data, atlas.region_names)
    return _rename_columns(spec, pd.concat(tables, axis=1)), weight_mapper
