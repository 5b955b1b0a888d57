"""Accessors for the `AnatomyResult` of a T1w."""

from tests.conftest import get_region_values


def get_volumes(anatomy):
    return get_region_values(anatomy.measures, "parkscan", "volume")


def get_missing_reasons(anatomy):
    """Return the reason of each missing measure of the "parkscan" atlas, keyed by (region, measure)."""
    return {(row.region, row.measure): row.reason for row in anatomy.measures if row.atlas == "parkscan" and row.reason}


def make_tissue_mask(anatomy, scan):
    """Return the mask of grey and white matter on the grid of `scan`."""
    return anatomy.tissue_fractions.embed_in_grid(scan.grid).data[1:].sum(0) > 0.5
