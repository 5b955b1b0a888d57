"""Extraction of the features that are expensive to compute: those that need a study's template, and voxelwise blocks.

The voxels of all visits are stacked in memory-mapped arrays: standard-space maps for PCA, and values on the skeleton.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd

from bids_app.core.imaging.template import StudyTemplate
from bids_app.core.imaging.volume import Volume
from bids_app.core.measures import BlockSpec
from bids_app.core.messages import Message
from bids_app.core.runtime.jobs import run_jobs
from bids_app.dataset.layout import VisitId
from bids_app.dataset.saved_scan import ScanDerivatives, get_dwi_metric_role
from bids_app.dataset.scratch import stack_on_disk
from bids_app.group import outputs
from bids_app.group.features import skeleton as tbss
from bids_app.group.features import voxels
from bids_app.group.features.clusters import ClusterFinder
from bids_app.group.features.references import SpatialReferences
from bids_app.group.features.sets import MIN_OBSERVED_FRACTION, BlockExclusion, FeatureBlock, FeatureSet
from bids_app.group.features.skeleton import Skeleton
from bids_app.group.features.specs import SKELETON_SPECS, FeatureSetSpec
from bids_app.group.outputs import AnalysisWorkspace
from bids_app.group.study.study import Study
from bids_app.group.study.templates import build_study_template, measure_with_template
from bids_app.participant.dwi.modality import DIFFUSION
from bids_app.participant.dwi.standard import TENSOR_METRICS

_MAX_UNREPORTED_MISSING_FRACTION = 0.01  # of the skeleton, for a scan without a signal void


@dataclass(frozen=True, eq=False)
class StudyFeatures:
    """The values of all the blocks that the analyses planned to use."""

    study: Study  # with its scans remeasured through any templates
    block_specs: Sequence[BlockSpec]
    references: SpatialReferences
    voxel_blocks: dict[BlockSpec, FeatureBlock]
    embeddings: dict[str, voxels.VoxelEmbedding]  # by the name of a PCA block
    template_participants: frozenset[str]  # the ids of those who contributed to a template
    notes: Sequence[Message] = ()  # on skipped steps and imputed values

    def get_block(self, spec: BlockSpec) -> FeatureBlock:
        return self.voxel_blocks[spec] if spec.is_voxelwise else self.study.feature_store.get_block(spec)

    def get_feature_set(self, spec: FeatureSetSpec) -> FeatureSet:
        return FeatureSet(tuple(map(self.get_block, spec.blocks)))

    @cached_property
    def cluster_finder(self) -> ClusterFinder:
        """The cluster finder of the skeleton, which must have been built."""
        assert self.references.skeleton is not None
        return ClusterFinder(self.references.skeleton, list(self.references.atlases.values()))


def _read_voxel_vector(scan: ScanDerivatives, measures: tuple[str, ...], mask: np.ndarray) -> np.ndarray:
    return voxels.build_voxel_vector({name: scan.read_masked_standard_map(name) for name in measures}, mask)


def stack_standard_maps(
    scans: list[ScanDerivatives], measures: tuple[str, ...], mask: np.ndarray, scratch_directory: Path, nprocs: int
) -> dict[str, np.ndarray]:
    """Return a memory-mapped array of shape (scan, voxel of `mask`) for each of `measures`, scaled for PCA."""
    vectors = run_jobs("Reading maps", partial(_read_voxel_vector, measures=measures, mask=mask), scans, nprocs)
    return dict(zip(measures, stack_on_disk(scratch_directory, vectors), strict=True))


def _read_fa_in_template_space(scan: ScanDerivatives) -> np.ndarray:
    fa, mask = scan.read_native_images(get_dwi_metric_role("fa"))
    return tbss.resample_fa_to_template(fa.get_channel(0), mask, scan.read_warp())


def build_study_skeleton(scans: list[ScanDerivatives], results_directory: Path, nprocs: int) -> Skeleton:
    """Build the skeleton of the mean FA of `scans`, and write both images to `results_directory`."""
    mean_fa = tbss.compute_mean_fa(run_jobs("Mean FA", _read_fa_in_template_space, scans, nprocs))
    skeleton = tbss.build_white_matter_skeleton(mean_fa)
    outputs.write_skeleton(results_directory, mean_fa, skeleton.mask)
    return skeleton


def _project_scan(
    job: tuple[VisitId, ScanDerivatives], skeleton: Skeleton, results_directory: Path | None
) -> np.ndarray:
    visit, scan = job
    metrics, mask = scan.read_native_images(*map(get_dwi_metric_role, TENSOR_METRICS))
    projections = tbss.project_to_skeleton(skeleton, metrics, mask, scan.read_warp())
    if results_directory:
        for metric, values in zip(TENSOR_METRICS, projections, strict=True):
            image = skeleton.to_volume(np.nan_to_num(values))
            outputs.write_skeleton_projection(results_directory, visit, metric, image)
    return projections


def stack_skeleton_projections(
    scans: dict[VisitId, ScanDerivatives],
    skeleton: Skeleton,
    scratch_directory: Path,
    nprocs: int,
    results_directory: Path | None = None,
) -> dict[str, np.ndarray]:
    """Return a memory-mapped array of shape (visit, skeleton voxel) for each tensor metric.

    If `results_directory` is given, each projection is also written there as an image.
    """
    project_scan = partial(_project_scan, skeleton=skeleton, results_directory=results_directory)
    projections = run_jobs("Projecting", project_scan, list(scans.items()), nprocs)
    return dict(zip(TENSOR_METRICS, stack_on_disk(scratch_directory, projections), strict=True))


def _register_to_templates(
    study: Study, specs: Sequence[BlockSpec], held_out_ids: Collection[str], workspace: AnalysisWorkspace
) -> tuple[Study, dict[str, StudyTemplate], frozenset[str]]:
    """Build the templates that `specs` depend on, and remeasure every scan through them.

    Return the remeasured study, the templates by modality, and the ids of the participants who contributed to them.
    """
    options = study.options
    modalities = sorted({str(spec.modality) for spec in specs if spec.is_template_dependent})
    if options.template == "mni" or not modalities:
        return study, {}, frozenset()
    derivatives = study.records.derivatives
    templates = {}
    participant_ids: set[str] = set()
    for modality in modalities:
        all_visits = study.records.get_scans(modality).index
        training_visits = study.get_training_groups(all_visits).index
        training_visits = training_visits[~training_visits.isin(held_out_ids, level=0)]
        template, template_visits = build_study_template(
            options.template, derivatives, modality, training_visits, options.nprocs
        )
        outputs.write_study_template(workspace.results_directory, modality, template, template_visits)
        derivatives = measure_with_template(
            derivatives, modality, all_visits, template, workspace.scratch_directory, options.nprocs
        )
        templates[modality] = template
        participant_ids.update(template_visits.unique(0))
    records = replace(study.records, derivatives=derivatives)
    return replace(study, records=records), templates, frozenset(participant_ids)


def _build_pca_block(
    study: Study, spec: BlockSpec, scratch_directory: Path
) -> tuple[FeatureBlock, voxels.VoxelEmbedding]:
    visits = study.feature_store.get_set_visits(FeatureSetSpec.from_blocks(spec)).visits
    scans = [study.records.derivatives.get_scan(str(spec.modality), visit) for visit in visits]
    measures = voxels.list_required_maps(spec.measures)
    mask = voxels.get_template_brain_mask()
    stacks = stack_standard_maps(scans, measures, mask, scratch_directory, study.options.nprocs)
    table, embedding = voxels.embed_maps(stacks, spec.measures, visits)
    reason = Message("block_visits_coverage_low", t"left out, since their scans cover too little")
    excluded_visits = visits.difference(table.index).tolist()
    exclusions = (BlockExclusion(reason, visits=excluded_visits),) if excluded_visits else ()
    return FeatureBlock.from_table(spec, table, embedding.build_weight_maps, exclusions), embedding


def _describe_incomplete_projections(missing_fractions: pd.Series, scans: Collection[ScanDerivatives]) -> list[Message]:
    """Return a note that lists the visits that lack part of the skeleton, if any. `scans` has one for each visit."""
    has_signal_void = np.array([bool(scan.status.qc.get("void_volume")) for scan in scans])
    is_reported = (missing_fractions > _MAX_UNREPORTED_MISSING_FRACTION) | ((missing_fractions > 0) & has_signal_void)
    participants = [f"{visit[0]} ({fraction:.1%})" for visit, fraction in missing_fractions[is_reported].items()]
    if not participants:
        return []
    return [
        Message(
            "skeleton_projections_incomplete",
            t"Missing part of the skeleton, which is filled in or, past half, leaves them out: {participants:list30}.",
        )
    ]


def _build_skeleton_weight_maps(skeleton: Skeleton, metric: str, weights: pd.Series) -> dict[str, Volume]:
    return {metric: skeleton.to_volume(weights.to_numpy())}


def _build_skeleton_blocks(
    study: Study, workspace: AnalysisWorkspace
) -> tuple[list[FeatureBlock], Skeleton, list[Message]]:
    """Return a block for each tensor metric, the skeleton, and notes on incomplete projections."""
    nprocs = study.options.nprocs
    visits = study.feature_store.get_set_visits(FeatureSetSpec.from_blocks(SKELETON_SPECS[0])).visits
    scans = {visit: study.records.derivatives.get_scan(DIFFUSION.name, visit) for visit in visits}
    skeleton = build_study_skeleton(list(scans.values()), workspace.results_directory, nprocs)
    stacks = stack_skeleton_projections(
        scans, skeleton, workspace.scratch_directory, nprocs, workspace.results_directory
    )
    missing_fractions = pd.Series([np.isnan(row).mean() for row in stacks["fa"]], visits)
    keep_mask = (missing_fractions <= 1 - MIN_OBSERVED_FRACTION).to_numpy()
    blocks = []
    for spec in SKELETON_SPECS:
        (metric,) = spec.measures
        stack = stacks[metric]
        if not keep_mask.all():
            rows = (stacks[metric][[index]] for index in np.flatnonzero(keep_mask))
            (stack,) = stack_on_disk(workspace.scratch_directory, rows)
        weight_mapper = partial(_build_skeleton_weight_maps, skeleton, metric)
        blocks.append(FeatureBlock(spec, stack, visits[keep_mask], pd.RangeIndex(len(skeleton)), weight_mapper))
    return blocks, skeleton, _describe_incomplete_projections(missing_fractions, scans.values())


def extract_study_features(
    study: Study, specs: Sequence[BlockSpec], held_out_ids: Collection[str], workspace: AnalysisWorkspace
) -> StudyFeatures:
    """Compute the blocks `specs`. The participants `held_out_ids` are measured, but contribute to no template."""
    study, templates, template_participants = _register_to_templates(study, specs, held_out_ids, workspace)
    notes = []
    if study.options.template != "mni" and not templates:
        notes.append(
            Message(
                "study_template_not_needed",
                t"No template was built: volumes, planimetry, thickness and tables do not depend on one.",
            )
        )
    blocks = []
    embeddings = {}
    for spec in specs:
        if spec.kind == "pca":
            block, embeddings[spec.name] = _build_pca_block(study, spec, workspace.scratch_directory)
            blocks.append(block)
    skeleton = None
    if any(spec.kind == "skeleton" for spec in specs):
        skeleton_blocks, skeleton, skeleton_notes = _build_skeleton_blocks(study, workspace)
        blocks += skeleton_blocks
        notes += skeleton_notes
    masks = {name: embedding.mask for name, embedding in embeddings.items()}
    return StudyFeatures(
        study=study,
        block_specs=specs,
        references=SpatialReferences(templates, skeleton, study.atlases, masks),
        voxel_blocks={block.spec: block for block in blocks},
        embeddings=embeddings,
        template_participants=template_participants,
        notes=notes,
    )
