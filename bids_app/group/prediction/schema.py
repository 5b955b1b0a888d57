"""The key in `model.json` of every field of a saved model, except those that only one component has.

The keys on the right are the file format. A field can be renamed on the left at no cost, but adding, removing or
changing a key needs a new `storage.MODEL_FORMAT_VERSION` and a migration. An inherited field is listed under the class
that declares it.
"""

from bids_app.core.atlases.pack import Atlas
from bids_app.core.imaging.template import StudyTemplate
from bids_app.core.imaging.volume import Volume
from bids_app.core.imaging.warp import Warp
from bids_app.dataset.model_codec import KeyTable
from bids_app.dataset.quality import QcRule
from bids_app.group.features.references import SpatialReferences
from bids_app.group.features.skeleton import Skeleton
from bids_app.group.features.voxel_set import VoxelSet
from bids_app.group.prediction.model import SavedBlock, SavedModel
from bids_app.group.prediction.out_of_distribution import FeatureDistribution
from bids_app.stats.adjustment import CovariateAdjustment
from bids_app.stats.norms.model import ControlNorms
from bids_app.stats.norms.scale import ResidualScale
from bids_app.stats.norms.support import MeasureSupport
from bids_app.stats.skew import SkewTransform
from bids_app.stats.variables import DummyCoding

STORED_KEYS: KeyTable = {
    SavedModel: {
        "version": "version",
        "is_simulated": "simulated",
        "group_column": "group_column",
        "site_column": "site_column",
        "groups": "groups",
        "control_group": "control",
        "processing_settings": "recipes",
        "method_versions": "methods",
        "qc_rules": "rules",
        "protocols": "protocols",
        "free_water_fit": "water_fit",
        "variable_names": "variables",
        "dataset_variables": "from_columns",
        "variable_ranges": "ranges",
        "variable_levels": "levels",
        "advances_age": "advances_age",
        "training_digests": "digests",
        "references": "references",
        "blocks": "blocks",
        "components": "components",
        "personal_data": "personal_data",
    },
    QcRule: {
        "metric": "metric",
        "threshold": "limit",
        "qc_status": "verdict",
        "description": "why",
        "protocol": "protocol",
    },
    SpatialReferences: {"templates": "templates", "skeleton": "skeleton", "atlases": "atlases", "masks": "masks"},
    StudyTemplate: {"image": "image", "standard_to_template": "from_standard"},
    Volume: {"data": "data", "affine": "affine"},
    Warp: {"field": "field", "affine": "affine"},
    VoxelSet: {"mask": "mask"},
    Skeleton: {"normal_indices": "axes", "search_step_counts": "reach"},
    Atlas: {"name": "name", "labels": "labels", "region_names": "regions"},
    SavedBlock: {"modality": "modality", "columns": "columns", "distribution": "spread", "norms": "norms"},
    FeatureDistribution: {"centre": "centre", "inverse_std": "scale", "distance_threshold": "limit"},
    ControlNorms: {
        "coding": "coding",
        "covariate_means": "covariate_means",
        "coefficients": "coefficients",
        "pattern_indices": "pattern",
        "inverse_gram_matrices": "leverages",
        "degrees_of_freedom": "freedom",
        "sds": "sds",
        "knots": "knots",
        "log_offsets": "log_offsets",
        "residual_scale": "widths",
        "between_site_variance": "between_sites",
        "skew": "skew",
        "support": "support",
        "square_correlation": "square_correlation",
    },
    SkewTransform: {"curvatures": "curvatures", "centres": "centres", "scales": "scales"},
    MeasureSupport: {
        "bounds": "bounds",
        "is_count": "is_count",
        "has_point_mass": "has_point_mass",
        "zero_coefficients": "zero_coefficients",
    },
    DummyCoding: {"levels": "levels"},
    ResidualScale: {"age_coefficients": "by_age", "site_factors": "by_site"},
    CovariateAdjustment: {
        "feature_means": "feature_means",
        "covariate_means": "covariate_means",
        "slopes": "slopes",
        "scale": "scale",
        "site_shifts": "site_shifts",
        "site_factors": "site_factors",
    },
}
