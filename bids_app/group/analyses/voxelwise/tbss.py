"""Entry points of TBSS, which compares each pair of groups in each metric on the white matter skeleton."""

from functools import partial

from bids_app.group.analyses.voxelwise.comparison import GroupPairs, plan_voxelwise_analysis, run_voxelwise_comparisons
from bids_app.group.analyses.voxelwise.inference import SKELETON_EXTENT_EXPONENT
from bids_app.group.analyses.voxelwise.tables import VoxelwiseMethod, VoxelwiseMetric
from bids_app.group.analysis import PermutationOptions
from bids_app.group.contract import AnalysisPlan, AnalysisResult
from bids_app.group.features.clusters import WHITE_MATTER_ATLASES
from bids_app.group.features.specs import SKELETON_SPECS, FeatureSetSpec
from bids_app.group.study.measurements import StudyFeatures
from bids_app.group.study.study import Study
from bids_app.participant.dwi.modality import DIFFUSION
from bids_app.report.display_names import format_measure_name

TBSS_METHOD = VoxelwiseMethod(
    name="TBSS",
    modality=DIFFUSION.name,
    scan_description="diffusion scans",
    domain_description="on the skeleton",
    extent_exponent=SKELETON_EXTENT_EXPONENT,
    metric_display_names={spec.measures[0]: format_measure_name(spec.measures[0]) for spec in SKELETON_SPECS},
    title="Where white matter differs",
    introduction=(
        "Tract-based spatial statistics (TBSS) compare the groups at each voxel along the centres of the tracts."
    ),
    atlases=WHITE_MATTER_ATLASES,
)


def run_tbss_analysis(pairs: GroupPairs, measurements: StudyFeatures, options: PermutationOptions) -> AnalysisResult:
    cluster_finder = measurements.cluster_finder
    metrics = {
        spec.measures[0]: VoxelwiseMetric(measurements.get_block(spec), cluster_finder) for spec in SKELETON_SPECS
    }
    return run_voxelwise_comparisons(TBSS_METHOD, measurements.study, pairs, metrics, options)[0]


def plan_tbss_analysis(study: Study, options: PermutationOptions) -> AnalysisPlan:
    """Plan TBSS on each participant's first diffusion scan that passed quality control."""
    baseline_groups = study.records.get_baseline_groups(
        study.feature_store.get_set_visits(FeatureSetSpec.from_blocks(*SKELETON_SPECS)).visits
    )
    return plan_voxelwise_analysis(
        TBSS_METHOD,
        study,
        baseline_groups,
        SKELETON_SPECS,
        options.permutations,
        partial(run_tbss_analysis, options=options),
    )
