"""Clusters of connected voxels, with their peak coordinates and anatomical names."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse import csgraph

from bids_app.core.atlases import pack
from bids_app.core.imaging.sampling import sample_nearest
from bids_app.group.features.voxel_set import VoxelSet

# A voxel is named by the first of these atlases that labels it.
WHITE_MATTER_ATLASES = ("JHU", "Eve", "Talairach")
GREY_MATTER_ATLASES = ("Infratentorial", "Neuromorphometrics", "HarvardOxford")
CLUSTER_COLUMNS = {
    "size": "In voxels",
    "volume": "In mm^3",
    "x": f"With y and z, the peak in {pack.TEMPLATE_SPACE}, in mm",
    "region": "The name that holds most of the cluster; each atlas_ column names its peak",
}


def _sample_region_names(atlas: pack.Atlas, points: np.ndarray) -> pd.Series:
    """Return the region at each of `points`. If `atlas` has a channel for each tissue, that of grey matter is used."""
    labels = atlas.labels.get_channel(1) if atlas.labels.data.ndim == 4 else atlas.labels
    return pd.Series(sample_nearest(labels, points)).map(atlas.region_names)


class ClusterFinder:
    """Finds the clusters of statistical maps on `voxels`, and names them by the bundled and the user's atlases.

    Each of `legacy_atlases` replaces the bundled atlas of the same name.
    """

    def __init__(
        self,
        voxels: VoxelSet,
        user_atlases: Sequence[pack.Atlas] = (),
        bundled_atlas_names: Sequence[str] = WHITE_MATTER_ATLASES,
        legacy_atlases: Sequence[pack.Atlas] = (),
    ) -> None:
        self.voxels = voxels
        self.adjacency = voxels.build_adjacency()
        self.points = voxels.mask.find_nonzero_points()
        legacy_by_name = {atlas.name: atlas for atlas in legacy_atlases}
        atlases = (*(legacy_by_name.get(name) or pack.load_atlas(name) for name in bundled_atlas_names), *user_atlases)
        self.names_by_atlas = pd.DataFrame({atlas.name: _sample_region_names(atlas, self.points) for atlas in atlases})
        self.region_names = self.names_by_atlas[list(bundled_atlas_names)].astype(object).bfill(axis=1).iloc[:, 0]

    def build_table(self, scores: np.ndarray, min_voxel_count: int = 1) -> pd.DataFrame:
        """Build a table of the clusters of positive `scores`, which has one value for each voxel.

        The rows are in descending order of size, and are indexed by the peak voxel. The column `region` has the region
        with the largest sum of scores, and each `atlas_` column has the region of the peak.
        """
        indices = np.flatnonzero(scores > 0)
        _, cluster_ids = csgraph.connected_components(self.adjacency[indices][:, indices], directed=False)
        voxels = pd.DataFrame({"cluster": cluster_ids, "score": scores[indices], "region": self.region_names[indices]})
        voxels = voxels[np.bincount(cluster_ids)[cluster_ids] >= min_voxel_count]
        scores_by_cluster = voxels.groupby("cluster")["score"]
        peaks = scores_by_cluster.idxmax()
        peak_indices = peaks.to_numpy(int)
        region_sums = voxels.groupby(["cluster", "region"])["score"].sum().sort_values(kind="stable").reset_index()
        table = pd.DataFrame(self.points[:, peak_indices].T.round(1), peak_indices, list("xyz"))
        table.insert(0, "size", scores_by_cluster.size().to_numpy())
        table["region"] = region_sums.groupby("cluster")["region"].last().reindex(peaks.index).to_numpy()
        return table.join(self.names_by_atlas.add_prefix("atlas_")).sort_values("size", ascending=False, kind="stable")
