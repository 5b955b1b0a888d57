"""Calibration and generalisation of saved models, the default QC rule, and a whole simulated study."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.common import read_tsv, run_checks, run_parkscan, starmap_parallel, time_command
from benchmarks.datasets import list_ixi_scans
from bids_app.cli.configure import resolve_settings
from bids_app.dataset import files
from bids_app.dataset.images import read_volume
from bids_app.dataset.participant_derivatives import ParticipantDerivatives
from bids_app.dataset.quality import QcThresholds, apply_qc_rules, fit_qc_rules
from bids_app.group.analyses.classify.analysis import ClassificationOptions
from bids_app.group.analyses.classify.training import train_classifiers
from bids_app.group.features.references import SpatialReferences
from bids_app.group.study.loading import load_study
from bids_app.group.study.measurements import StudyFeatures
from bids_app.group.study.options import StudyOptions
from bids_app.learn.ridge_learner import RidgeLearner
from bids_app.participant.anat.pipeline import process_t1w
from bids_app.simulate.cohort import GROUND_TRUTH_DIRECTORY, create_cohort, simulate_participant_scans
from bids_app.simulate.disease import SimulatedParticipant
from bids_app.simulate.scanner import DwiProtocol
from bids_app.stats import metrics
from simulators.artefacts import add_motion_blur

_STUDY_SEED = 7
_SITE_PROTOCOLS = (DwiProtocol(), DwiProtocol(voxel_mm=2.8, direction_count=24, snr=18))
_PSP_BIOMARKERS = ("midbrain", "scp", "pons", "thalamus", "medulla", "pallidum", "striatum", "frontal")


def _predict_validation_set(**options: object) -> tuple[np.ndarray, np.ndarray]:
    """Train the classifier that would be saved, and score the participants whose `set` column is `validation`.

    Return the probabilities, as (class, participant), and the true class indices. The test suite shows that the
    predict level gives the same probabilities.
    """
    settings = resolve_settings(options | {"split_column": "set", "nprocs": 1})
    study = load_study(settings.get_options(StudyOptions))
    specs = study.feature_store.parse_feature_sets(*(study.options.features or study.records.feature_tables))
    features = StudyFeatures(study, [], SpatialReferences(), {}, {}, frozenset())
    feature_sets = [features.get_feature_set(spec) for spec in specs]
    result = train_classifiers(feature_sets, features, RidgeLearner(), settings.get_options(ClassificationOptions))
    table = result.validation_predictions.query("classifier == 'all'")
    groups = result.classifiers[0].groups
    probabilities = table[[f"probability_{group}" for group in groups]].to_numpy().T
    return probabilities, pd.Index(groups).get_indexer(table["group"])


def _measure_calibration(scratch_directory: Path, seed: int) -> dict[str, float]:
    bids_directory = scratch_directory / f"calibration/{seed}"
    rng = np.random.default_rng(seed)
    splits = np.repeat(["train", "validation"], (400, 2000))
    row_count = len(splits)
    group_indices = np.tile([0, 1], row_count // 2)
    age = rng.normal(65, 7, row_count)
    values = rng.standard_normal((row_count, 30)) + 0.5 * rng.standard_normal((row_count, 1))
    values += np.outer(age, rng.normal(0, 0.05, 30))
    values[:, :6] += np.outer(group_indices, rng.uniform(0.2, 0.9, 6))
    ids = pd.DataFrame({"participant_id": [f"sub-{index}" for index in range(row_count)]})
    participants = ids.assign(group=np.take(["control", "PD"], group_indices), age=age, set=splits)
    files.write_table(bids_directory / "participants.tsv", participants)
    files.write_table(bids_directory / "table.tsv", ids.join(pd.DataFrame(values).add_prefix("f")))
    probabilities, classes = _predict_validation_set(
        bids_dir=bids_directory, output_dir=bids_directory, features_table=[bids_directory / "table.tsv"]
    )
    return {
        "error": metrics.compute_calibration_error(probabilities, classes),
        "accuracy": metrics.compute_mean_recall(probabilities.argmax(0), classes),
    }


def check_calibration(_data_directory: Path, scratch_directory: Path) -> None:
    """Report the calibration error of 20 models, each trained on 200 + 200 participants and tested on 2,000."""
    results = starmap_parallel(_measure_calibration, [(scratch_directory, seed) for seed in range(20)])
    print(pd.DataFrame(results).agg(["median", "max"]).round(3))


def _measure_split_half_accuracy(
    data_directory: Path, scratch_directory: Path, features: list[str], seed: int
) -> float:
    bids_directory = scratch_directory / f"halves/{seed}"
    participants = read_tsv(data_directory / "ixi/participants.tsv").dropna(subset="group")
    participants = participants.sample(frac=1, random_state=seed)
    participants["set"] = np.where(participants.groupby("group").cumcount() % 2, "validation", "train")
    files.write_table(bids_directory / "participants.tsv", participants)
    probabilities, classes = _predict_validation_set(
        bids_dir=bids_directory,
        output_dir=scratch_directory / "ixi",
        match_on=["sex"],
        covariates=["sex", "tiv"],
        features=features,
    )
    return metrics.compute_mean_recall(probabilities.argmax(0), classes)


def check_ixi(data_directory: Path, scratch_directory: Path) -> None:
    """Report the accuracy for young against older, adjusted for sex and TIV, over 20 random splits into halves."""
    run_parkscan(data_directory / "ixi", scratch_directory / "ixi", "participant")
    for features in (["volumes", "gm-roi", "thickness-roi"], ["gm-roi"]):
        jobs = [(data_directory, scratch_directory, features, seed) for seed in range(20)]
        accuracies = pd.Series(starmap_parallel(_measure_split_half_accuracy, jobs))
        print(features, accuracies.agg(["mean", "min", "max"]).round(3).to_dict())


def _measure_quality_with_motion(scan_path: Path, motion_mm: int) -> dict[str, float]:
    scan = add_motion_blur(read_volume(scan_path), np.random.default_rng(1), motion_mm)
    return {"mm": motion_mm} | process_t1w(scan).quality_metrics


def check_quality(data_directory: Path, scratch_directory: Path) -> None:
    """Report the exclusion rate of the default QC rule on valid scans, by cohort size, and under simulated motion."""
    run_parkscan(data_directory / "ixi", scratch_directory / "ixi", "participant")
    derivatives = ParticipantDerivatives.from_directory(scratch_directory / "ixi", (), ())
    scans = derivatives.build_scan_table().merge(read_tsv(data_directory / "ixi/participants.tsv"))
    thresholds = QcThresholds("robust", 2, 3, 3, 5)
    rng = np.random.default_rng(0)
    for cohort_size in (12, 30, len(scans)):
        cohorts = [scans.sample(cohort_size, random_state=rng) for _ in range(200)]
        qc_table = pd.concat([apply_qc_rules(cohort, fit_qc_rules(cohort, thresholds)) for cohort in cohorts])
        is_excluded = qc_table["qc"] == "excluded"
        is_older = qc_table["age"] > scans["age"].median()
        print(
            f"{cohort_size} scans: {is_excluded.mean():.1%} excluded; {is_excluded[~is_older].mean():.1%} of the "
            f"younger half, and {is_excluded[is_older].mean():.1%} of the older"
        )
    jobs = [(path, 1 + index % 3) for index, path in enumerate(list_ixi_scans(data_directory, step=6))]
    motion_scans = pd.DataFrame(starmap_parallel(_measure_quality_with_motion, jobs))
    motion_scans = motion_scans.assign(protocol=scans["protocol"][0], failure=None)
    qc_table = apply_qc_rules(motion_scans, fit_qc_rules(scans, thresholds))
    print((qc_table["qc"] == "excluded").groupby(qc_table["mm"]).agg(["sum", "size"]))


def _simulate_site_scans(bids_directory: Path, site_index: int, cohort_item: tuple[str, SimulatedParticipant]) -> None:
    participant_id, _ = cohort_item
    simulate_participant_scans(cohort_item, bids_directory, _STUDY_SEED, _SITE_PROTOCOLS[site_index])
    for suffix in ("T1w", "dwi"):
        sidecar_path = bids_directory / participant_id / f"{participant_id}_{suffix}.json"
        files.write_json(sidecar_path, {"Manufacturer": f"Simulated {'AB'[site_index]}"})


def _simulate_study(study_directory: Path, new_directory: Path) -> None:
    """Write a study with one moving participant, one truncated T1w and one flipped bvec, and new participants."""
    rng = np.random.default_rng(_STUDY_SEED)
    cohort = create_cohort(study_directory, {"control": 17, "PD": 9, "PSP": 15, "CBS": 11}, _STUDY_SEED)
    cohort["sub-005"] = replace(cohort["sub-005"], motion_mm=2.5)
    new_cohort = create_cohort(new_directory, 2, _STUDY_SEED, "new")
    jobs = [(study_directory, rng.integers(2), item) for item in cohort.items()]
    jobs += [(new_directory, rng.integers(2), item) for item in new_cohort.items()]
    starmap_parallel(_simulate_site_scans, jobs)
    t1w_path = study_directory / "sub-009/ses-1/anat/sub-009_ses-1_T1w.nii.gz"
    t1w_path.write_bytes(t1w_path.read_bytes()[:100_000])
    bvec_path = study_directory / "sub-014/ses-1/dwi/sub-014_ses-1_dwi.bvec"
    np.savetxt(bvec_path, np.loadtxt(bvec_path) * [[1], [-1], [1]])


def _read_true_stage(bids_directory: Path, participant_id: str, session_id: str) -> float:
    visits = files.read_json(bids_directory / GROUND_TRUTH_DIRECTORY / f"{participant_id}.json")["visits"]
    return visits[int(session_id.removeprefix("ses-")) - 1]["stage"]


def check_study(_data_directory: Path, scratch_directory: Path) -> None:
    """Run all levels with default options on four unequal groups from two scanners, with three defective scans."""
    bids_directory = scratch_directory / "study/bids"
    new_directory = scratch_directory / "study/new"
    output_directory = scratch_directory / "study/out"
    prediction_directory = scratch_directory / "study/predicted"
    results_directory = output_directory / "group/main"
    if not new_directory.exists():
        _simulate_study(bids_directory, new_directory)
    time_command("participant", bids_directory, output_directory, "participant")
    time_command("group", bids_directory, output_directory, "group")
    time_command("predict", new_directory, prediction_directory, "predict", "--model", results_directory / "model")

    excluded_scans = read_tsv(results_directory / "cohort.tsv").query("qc == 'excluded'")
    print(excluded_scans[["participant_id", "modality", "reason"]].to_string())
    print(files.read_json(output_directory / "sub-014/ses-1/dwi/sub-014_ses-1_status.json")["notes"][0])
    summary = read_tsv(results_directory / "classification/summary.tsv").query("scheme == 'nested'")
    accuracies = summary.pivot(index=["group_a", "group_b"], columns="features", values="balanced_accuracy")
    print(accuracies.round(2).to_string())
    weights = read_tsv(results_directory / "classification/weights.tsv")
    weights = weights.query("group_a == 'control' and features in ('volumes', 'dti-roi')")
    print(weights.groupby(["features", "group_b"])["feature"].first().to_string())

    options = ["--analyses", "stage", "--groups", "control", "PSP", "--biomarkers", *_PSP_BIOMARKERS]
    run_parkscan(bids_directory, output_directory, "group", *options, "--analysis-name", "named")
    for staging_directory in sorted(output_directory.glob("group/*/staging/PSP")):
        stages = read_tsv(staging_directory / "stages.tsv").query("group == 'PSP'").dropna(subset="stage")
        print(read_tsv(staging_directory / "sequence.tsv")["biomarker"].tolist())
        visits = stages[["participant_id", "session_id"]].to_numpy()
        rho = stats.spearmanr(stages["stage"], [_read_true_stage(bids_directory, *visit) for visit in visits])[0]
        print(f"stage against the ground truth: rho {rho:.2f} in {len(stages)} visits")
    predictions = read_tsv(prediction_directory / "predictions.tsv")
    print(predictions.filter(regex="^(?!z_|model|in_|order)").round(2).to_string())


CHECKS = {"calibration": check_calibration, "ixi": check_ixi, "quality": check_quality, "study": check_study}

if __name__ == "__main__":
    run_checks(__doc__)
