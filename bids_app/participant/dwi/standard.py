"""Diffusion metrics in standard space, and their regional means."""

from dataclasses import replace

import numpy as np

from bids_app.core.atlases import pack
from bids_app.core.atlases.regional import RegionalMeasure, average_by_label, build_regional_measures
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.core.imaging.warp import Warp
from bids_app.core.measures import FREE_WATER_MEASURES
from bids_app.core.messages import Message
from bids_app.participant.dwi.modality import DIFFUSION_ATLASES

TENSOR_METRICS = ("fa", "md", "ad", "rd")
DIFFUSION_METRICS = (*TENSOR_METRICS, *FREE_WATER_MEASURES)


def sample_within_mask(maps: Volume, mask: Volume, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `maps` at (3, ...) world `points`, and whether each point is in `mask`.

    The maps are zero outside `mask`, so the values are divided by the interpolated mask to remove that dilution.
    """
    mask_weight = sample_volume(mask, points)
    is_covered = mask_weight > 0.5
    return sample_volume(maps, points) * is_covered / np.maximum(mask_weight, 0.5), is_covered


def _replace_coverage_reason(row: RegionalMeasure) -> RegionalMeasure:
    """Replace a low-coverage reason by one that mentions signal, since diffusion coverage also excludes voids."""
    if not (isinstance(row.reason, Message) and row.reason.code == "region_coverage_low"):
        return row
    coverage_percent = row.reason.parameters["coverage_percent"]
    reason = Message("region_signal_coverage_low", t"only {coverage_percent}% is in the field of view and has signal")
    return replace(row, reason=reason)


def _compute_regional_means(atlas: pack.Atlas, metrics: Volume, mask: Volume, warp: Warp) -> list[RegionalMeasure]:
    labels = atlas.labels.data[atlas.labels.data > 0]
    channels, is_covered = sample_within_mask(metrics, mask, warp.map_forward(atlas.labels.find_nonzero_points()))
    coverage = average_by_label(labels, is_covered)
    rows = [
        RegionalMeasure(atlas.name, region, "coverage", float(coverage[label]))
        for label, region in atlas.region_names.items()
    ]
    maps = dict(zip(DIFFUSION_METRICS, channels, strict=False))
    for metric, values in maps.items():
        # Tissue FA is weighted by each voxel's tissue fraction.
        weights = is_covered * (1 - maps["fw"]) if metric == "fa_t" else is_covered
        rows += build_regional_measures(atlas, metric, average_by_label(labels, values, weights), coverage)
    return [_replace_coverage_reason(row) for row in rows]


def measure_in_standard_space(
    metrics: Volume, mask: Volume, warp: Warp
) -> tuple[dict[str, Volume], list[RegionalMeasure]]:
    """Resample native maps to standard space, and average them within the regions of each atlas.

    Parameters
    ----------
    metrics : Volume
        One channel for each of `DIFFUSION_METRICS`. Outputs that predate free water have only `TENSOR_METRICS`, and
        are measured with the atlases of their own method version.
    mask : Volume
        The fitted voxels, on the grid of `metrics`.
    warp : Warp
        Maps template points to the scan's.

    Returns
    -------
    maps : dict of str to Volume
        Each metric, and "coverage", on `pack.OUTPUT_GRID`.
    measures : list of RegionalMeasure
        The coverage and the mean of each metric, for every region.
    """
    channels, is_covered = sample_within_mask(metrics, mask, warp.map_forward(pack.OUTPUT_GRID.compute_points()))
    maps = [*zip(DIFFUSION_METRICS, channels, strict=False), ("coverage", is_covered)]
    atlases = [pack.load_atlas(name) for name in DIFFUSION_ATLASES]
    if len(metrics.data) == len(TENSOR_METRICS):
        atlases = [pack.load_legacy_eve_atlas(), pack.load_atlas("JHU"), pack.load_atlas("Nuclei")]
    measures = [row for atlas in atlases for row in _compute_regional_means(atlas, metrics, mask, warp)]
    return {name: Volume(data, pack.OUTPUT_GRID.affine) for name, data in maps}, measures
