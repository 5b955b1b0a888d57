"""Run a small job of every kind, so that numba caches every kernel beside the installed package.

The Dockerfile runs this script beside a copy of `simulators`, in the build stage only.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from bids_app.cli.main import main as parkscan_main
from bids_app.core.imaging.sampling import sample_labels
from bids_app.core.imaging.template import StudyTemplate
from bids_app.dataset.files import write_table
from bids_app.dataset.layout import VisitId
from bids_app.dataset.participant_derivatives import ParticipantDerivatives
from bids_app.dataset.saved_scan import get_dwi_metric_role
from bids_app.group.features.skeleton import (
    build_white_matter_skeleton,
    compute_mean_fa,
    project_to_skeleton,
    resample_fa_to_template,
)
from bids_app.group.study.templates import measure_with_template, read_template_subject
from bids_app.learn.ridge_learner import RidgeLearner
from bids_app.learn.search import HyperparameterGrid
from bids_app.learn.svm_learner import SvmLearner, compute_svm_null_distribution
from bids_app.learn.validation import cross_validate_svm
from bids_app.participant.dwi.gradients import GradientTable
from bids_app.simulate.anatomy import SimulatedHead
from bids_app.simulate.cohort import create_cohort, simulate_participant_scans
from bids_app.simulate.raw_dataset import write_raw_dataset_description
from bids_app.simulate.scanner import DwiProtocol, draw_random_walk_poses, simulate_dwi
from bids_app.simulate.table_study import VOLUMES_FILENAME, write_table_study
from bids_app.simulate.tables import Disease, EventProgressionSimulator
from bids_app.staging.estimator import EventBasedModel
from bids_app.staging.verdict import evaluate_event_sequence
from bids_app.stats.adjustment import MIN_VOXELWISE_FEATURES, DesignMatrix
from bids_app.stats.folds import make_stratified_folds
from bids_app.stats.shrinkage import shrink_uniformly
from bids_app.subtypes.inference import infer_subtypes
from bids_app.subtypes.split import evaluate_split
from simulators.field_maps import write_distorted_visit


def _run_parkscan(*arguments: object) -> None:
    if exit_code := parkscan_main([*map(str, arguments), "--nprocs", "1"]):
        raise SystemExit(exit_code)


def compile_imaging_kernels(work_directory: Path) -> None:
    """Process two visits of one participant, and register the first to study templates and to a skeleton."""
    bids_directory = work_directory / "bids"
    output_directory = work_directory / "out"
    visit_id = VisitId("sub-001", "ses-1")
    participant = create_cohort(bids_directory, 1, seed=0)[visit_id.participant]
    baseline = participant.visits[0]
    participant = replace(participant, visits=(baseline, replace(baseline, age=baseline.age + 1)))
    simulate_participant_scans((visit_id.participant, participant), bids_directory, seed=0)
    _run_parkscan(bids_directory, output_directory, "participant")

    derivatives = ParticipantDerivatives.from_directory(output_directory, (), ())
    visits = pd.MultiIndex.from_tuples([visit_id])
    for modality in ("anat", "dwi"):
        subject = read_template_subject(derivatives.get_scan(modality, visit_id))
        template = StudyTemplate.create_empty(subject.warp.field.grid)
        template = template.average_subjects([template.resample_subject(subject, [])])
        measure_with_template(derivatives, modality, visits, template, work_directory / "scratch", nprocs=1)

    dwi_scan = derivatives.get_scan("dwi", visit_id)
    fa, mask = dwi_scan.read_native_images(get_dwi_metric_role("fa"))
    warp = dwi_scan.read_warp()
    skeleton = build_white_matter_skeleton(compute_mean_fa([resample_fa_to_template(fa.get_channel(0), mask, warp)]))
    project_to_skeleton(skeleton, fa, mask, warp)
    sample_labels(mask.with_data(mask.data.astype(np.int32)), np.zeros((3, 1)))  # as for an atlas of over 255 labels


def compile_field_map_kernels(work_directory: Path) -> None:
    """Process a two-shell series, with distortion from a reverse-encoded image and from a phase difference."""
    rng = np.random.default_rng(0)
    protocol = DwiProtocol(voxel_mm=4, direction_count=12, snr=40)
    gradients = GradientTable.concatenate([replace(protocol, bval=bval).draw_gradients(rng) for bval in (1000, 2000)])
    poses = draw_random_walk_poses(rng, len(gradients), 0.2)
    series = simulate_dwi(SimulatedHead.from_template(), protocol, gradients, poses, rng)
    bids_directory = work_directory / "distorted"
    write_raw_dataset_description(bids_directory, "Simulated field maps")
    for kind in ("epi", "phasediff"):
        write_distorted_visit(bids_directory / f"sub-{kind}", kind, series, np.zeros(3), "j")
    _run_parkscan(bids_directory, work_directory / "corrected", "participant", "--save-preprocessed")


def compile_table_kernels(work_directory: Path) -> None:
    """Run the group and predict levels on a table from two sites. Staging and subtypes compile faster separately."""
    bids_directory = work_directory / "tables"
    output_directory = work_directory / "analysed"
    write_table_study(bids_directory, 12, seed=0)
    participants = pd.read_csv(bids_directory / "participants.tsv", sep="\t")
    write_table(bids_directory / "participants.tsv", participants.assign(site=np.resize(["a", "b"], len(participants))))
    table_options = ["--features-table", bids_directory / VOLUMES_FILENAME]
    group_options = ["--analyses", "compare", "classify", "change", "--permutations", 9]
    _run_parkscan(bids_directory, output_directory, "group", *table_options, *group_options)
    predict_options = ["--model", output_directory / "group/main/model", "--local-controls", "control"]
    _run_parkscan(bids_directory, work_directory / "scored", "predict", *table_options, *predict_options)


def compile_model_kernels() -> None:
    """Call the classifiers, staging and subtyping with each array type and size that selects another kernel."""
    rng = np.random.default_rng(0)
    is_positive = np.repeat([False, True], 6)
    for values in (rng.random((12, 9)), rng.random((12, MIN_VOXELWISE_FEATURES), np.float32)):
        design = DesignMatrix(values, rng.random((12, 2)))
        for grid in (HyperparameterGrid(), HyperparameterGrid.from_names("relieff", "rbf")):
            cross_validate_svm(design, is_positive, make_stratified_folds(is_positive, 2, rng), 0, grid)
            compute_svm_null_distribution(design, is_positive, np.zeros(12), 2, rng, grid)

    is_positive = np.tile(is_positive, 20)
    design = DesignMatrix(rng.random((240, 9)), rng.random((240, 2)))
    feature_counts = np.arange(1, 3)
    for learner in (RidgeLearner(), SvmLearner(HyperparameterGrid())):
        learner.cross_validate(design, is_positive, make_stratified_folds(is_positive, 2, rng), 0)
        learner.predict_by_feature_count(
            design, is_positive, make_stratified_folds(is_positive, 2, rng), feature_counts
        )
        learner.fit_model(design, is_positive, rng)
    shrink_uniformly(np.zeros(5), np.ones(5))

    sample, _, _ = EventProgressionSimulator(20, 20, 4).draw(rng)
    EventBasedModel(n_samples=2).fit(sample.values, sample.is_patient.astype(int))
    for missing_fraction in (0, 0.1):
        sample, _ = Disease("z-scores", 24, 20, 4, missing=missing_fraction, ageing=0.3).draw(rng)
        evaluate_event_sequence(sample, np.arange(4), 0.5, rng, evaluate_split(sample, rng))
        infer_subtypes(sample, rng, max_subtypes=2, bootstrap_count=1)


def main() -> None:
    with tempfile.TemporaryDirectory() as work_directory:
        compile_imaging_kernels(Path(work_directory))
        compile_field_map_kernels(Path(work_directory))
        compile_table_kernels(Path(work_directory))
    compile_model_kernels()


if __name__ == "__main__":
    main()
