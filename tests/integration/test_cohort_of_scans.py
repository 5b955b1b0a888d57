"""The group and predict levels on noisy copies of one participant's outputs.

The patients have a smaller thalamus, and lower FA in the splenium. Each run of a level is a module-scoped fixture.
"""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bids_app.core.atlases import pack
from bids_app.core.imaging.deformable import RegistrationLevel
from bids_app.core.imaging.morphology import dilate_mask
from bids_app.core.imaging.sampling import sample_volume
from bids_app.dataset import files
from bids_app.dataset.images import read_volume, write_image
from bids_app.group.features import skeleton
from bids_app.group.features.skeleton import build_white_matter_skeleton
from bids_app.group.study import templates
from bids_app.group.study.templates import get_template_support
from bids_app.learn import search, validation
from bids_app.participant.dwi import standard
from bids_app.simulate.raw_dataset import write_raw_dataset_description
from bids_app.stats import folds
from parkscan.tables import read_measures
from simulators.skeleton import crop_skeleton
from tests.conftest import read_tsv
from tests.support.reports import validate_and_read_methods
from tests.support.scans import ANAT_STEM, DWI_STEM, copy_outputs_with_noise, run_parkscan
from tests.support.shortcuts import patch_figure_rendering, reduce_resampling
from tools.browser import find_page_errors

FAST_OPTIONS = ["--permutations", 0, "--nprocs", 1]
NO_CONFOUND_OPTIONS = ["--covariates", "none", "--match-on", "none"]
GREY_MATTER_SETS = ["gm-roi", "gm-pca", "gm-mine"]
FEATURE_SETS = [*GREY_MATTER_SETS, "volumes+planimetry", "dti-roi"]
COARSE_TEMPLATE_LEVELS = {"anat": [RegistrationLevel(4, 3)], "dwi": [RegistrationLevel(3, 3)]}


def make_region_mask(region):
    return pack.load_atlas("HarvardOxford").make_mask(region)


@pytest.fixture(scope="module")
def results_directory(participant_run, tmp_path_factory):
    """A group run on 8 controls and 8 patients, without raw scans, and with a user's atlas and one QC override."""
    directory = tmp_path_factory.mktemp("feature_sets")
    rng = np.random.default_rng(0)
    participant_ids = [f"sub-{prefix}{index}" for prefix in "cp" for index in range(8)]
    participants = pd.DataFrame({"participant_id": participant_ids, "group": np.repeat(["HC", "PSP"], 8)})
    files.write_table(directory / "bids/participants.tsv", participants)
    for participant_id, group in participants.to_numpy():
        copy_outputs_with_noise(participant_run[1], directory / "out", participant_id, rng, group == "PSP")
    overrides_path = directory / "overrides.tsv"
    overrides_path.write_text("participant_id\tmodality\tqc\nsub-c0\tanat\texcluded\n")
    atlas_path = directory / "mine.nii.gz"
    thalamus = make_region_mask("thalamus")
    write_image(atlas_path, thalamus.with_data((thalamus.data + 2 * make_region_mask("putamen").data).astype(np.uint8)))

    options = ["--features", *FEATURE_SETS, "--atlas", atlas_path, "--qc-overrides", overrides_path]
    options += ["--analyses", "classify", "stage", *NO_CONFOUND_OPTIONS, *FAST_OPTIONS]
    with pytest.MonkeyPatch.context() as monkeypatch:
        reduce_resampling(monkeypatch)
        monkeypatch.setattr(folds, "MAX_LEAVE_TWO_OUT_PAIRS", 10)
        assert run_parkscan(directory / "bids", directory / "out", "group", *options) == 0
    return directory / "out/group/main"


@pytest.fixture(scope="module")
def nested_summary(results_directory):
    summary = read_tsv(results_directory / "classification/summary.tsv")
    return summary.query("scheme == 'nested'").set_index("features").loc[FEATURE_SETS]


def test_methods_text_counts_qc_overrides(results_directory):
    assert "overruled by hand for 1 of the scans" in validate_and_read_methods(results_directory)


def test_cohort_table_lists_excluded_scans(results_directory):
    excluded_scans = read_tsv(results_directory / "cohort.tsv").query("qc == 'excluded'")
    actual = excluded_scans[["participant_id", "modality"]].to_numpy().tolist()
    assert actual == [["sub-c0", "anat"], ["sub-p0", "dwi"]]


def test_excluded_scan_is_omitted_only_from_sets_of_its_modality(nested_summary):
    assert nested_summary["n_a"].tolist() == [7, 7, 7, 7, 8]
    assert nested_summary["n_b"].tolist() == [8, 8, 8, 8, 7]


def test_every_feature_set_discriminates_groups(nested_summary):
    assert nested_summary["balanced_accuracy"].min() > 0.9


@pytest.mark.parametrize("set_name", GREY_MATTER_SETS)
def test_weight_map_peaks_in_thalamus(results_directory, set_name):
    weights = read_volume(results_directory / f"classification/weight_maps/{set_name}/HC_vs_PSP_gm.nii.gz")
    assert weights.data.min() == -1
    peak_points = weights.with_data(weights.data == -1).find_nonzero_points()
    assert sample_volume(make_region_mask("thalamus"), peak_points).mean() > 0.7


@pytest.fixture(scope="module")
def split_study(participant_run, tmp_path_factory):
    """The BIDS and output directories of 6 controls and 6 patients. The last of each group is for validation."""
    directory = tmp_path_factory.mktemp("split_study")
    rng = np.random.default_rng(0)
    participants = pd.DataFrame(
        {
            "participant_id": [f"sub-{prefix}{index}" for prefix in "cp" for index in range(1, 7)],
            "group": np.repeat(["HC", "PSP"], 6),
            "age": np.tile([60, 70, 62, 68, 64, 66], 2),
            "set": np.tile(["train"] * 5 + ["validation"], 2),
        }
    )
    files.write_table(directory / "bids/participants.tsv", participants)
    for participant_id, group in participants[["participant_id", "group"]].to_numpy():
        copy_outputs_with_noise(participant_run[1], directory / "out", participant_id, rng, group == "PSP")
    return directory / "bids", directory / "out"


@dataclass(frozen=True)
class PredictionRun:
    """A group run, and the predictions of its saved model for the validation participants."""

    results_directory: Path
    in_memory_predictions: pd.DataFrame  # made by the group level
    batch_predictions: pd.DataFrame
    single_prediction: pd.DataFrame  # of the first participant alone


def reduce_training_cost(monkeypatch):
    monkeypatch.setattr(validation, "OUTER_REPEAT_COUNT", 1)
    monkeypatch.setattr(folds, "MAX_LEAVE_TWO_OUT_PAIRS", 5)
    # About 3,000 voxels separate the groups perfectly, so every count ties, and 100 of them would form no cluster.
    monkeypatch.setattr(search, "VOXEL_FEATURE_COUNTS", (1000, 2000, 3000))
    monkeypatch.setattr(templates, "MAX_TEMPLATE_SCANS", 3)
    monkeypatch.setattr(
        templates,
        "get_template_support",
        lambda modality: replace(get_template_support(modality), levels=COARSE_TEMPLATE_LEVELS[modality]),
    )
    monkeypatch.setattr(standard, "DIFFUSION_ATLASES", ("JHU",))
    monkeypatch.setattr(
        skeleton,
        "build_white_matter_skeleton",
        lambda mean_fa: crop_skeleton(build_white_matter_skeleton(mean_fa), (0, -30, 20), 25_000),
    )


def run_predict_on_copies(study, participant_ids, model_directory, output_directory):
    """Predict in `output_directory`, which holds the outputs of only `participant_ids`, as on another machine."""
    bids_directory, study_output_directory = study
    for participant_id in participant_ids:
        shutil.copytree(study_output_directory / participant_id, output_directory / participant_id)
    assert run_parkscan(bids_directory, output_directory, "predict", "--model", model_directory, "--nprocs", 1) == 0
    return read_tsv(output_directory / "predictions.tsv").set_index("participant_id")


def train_and_predict(study, tmp_path_factory, name, *options, render_figures=False):
    directory = tmp_path_factory.mktemp(name)
    common_options = ["--split-column", "set", "--covariates", "age", "--analyses", "classify", *FAST_OPTIONS]
    with pytest.MonkeyPatch.context() as monkeypatch:
        reduce_training_cost(monkeypatch)
        if not render_figures:
            patch_figure_rendering(monkeypatch)
        assert run_parkscan(*study, "group", "--analysis-name", name, *common_options, *options) == 0
        results_directory = study[1] / "group" / name
        predictions = read_tsv(results_directory / "classification/model_predictions.tsv").set_index("participant_id")
        model_directory = shutil.copytree(results_directory / "model", directory / "model")
        return PredictionRun(
            results_directory,
            predictions,
            run_predict_on_copies(study, predictions.index, model_directory, directory / "batch"),
            run_predict_on_copies(study, predictions.index[:1], model_directory, directory / "single"),
        )


@pytest.fixture(scope="module")
def regional_run(split_study, tmp_path_factory):
    return train_and_predict(split_study, tmp_path_factory, "regional", "--features", "gm-roi")


@pytest.fixture(scope="module")
def joined_run(split_study, tmp_path_factory):
    return train_and_predict(split_study, tmp_path_factory, "joined", "--features", "gm-pca+volumes")


@pytest.fixture(scope="module")
def rbf_run(split_study, tmp_path_factory):
    return train_and_predict(split_study, tmp_path_factory, "rbf", "--features", "gm-pca", "--kernel", "rbf")


@pytest.fixture(scope="module")
def template_run(split_study, tmp_path_factory):
    return train_and_predict(split_study, tmp_path_factory, "template", "--features", "gm-roi", "--template", "study")


@pytest.fixture(scope="module")
def skeleton_run(split_study, tmp_path_factory):
    """The only run that renders its figures, because no other test renders those of the skeleton."""
    options = ["--protocol", "skeleton-svm", "--features", "skeleton-fa", "skeleton-md", "--inner-folds", 2]
    options += ["--permutations", 39, "--analyses", "classify", "tbss"]
    return train_and_predict(split_study, tmp_path_factory, "skeleton", *options, render_figures=True)


@pytest.fixture(params=["regional_run", "joined_run", "rbf_run", "template_run", "skeleton_run"])
def prediction_run(request):
    return request.getfixturevalue(request.param)


def test_saved_model_has_no_participant_ids(prediction_run):
    assert "sub-" not in (prediction_run.results_directory / "model/model.json").read_text()


def test_saved_model_reproduces_in_memory_probabilities(prediction_run):
    actual = prediction_run.batch_predictions["probability_PSP"]
    expected = prediction_run.in_memory_predictions["probability_PSP"]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_prediction_is_independent_of_batch(prediction_run):
    actual = prediction_run.single_prediction.drop(columns="warnings")
    expected = prediction_run.batch_predictions[:1].drop(columns="warnings")
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False)


def test_validation_participants_are_not_marked_as_training(prediction_run):
    assert prediction_run.batch_predictions["in_training"].tolist() == [0, 0]


def test_prediction_with_study_template_detects_thalamic_atrophy(template_run):
    assert template_run.batch_predictions["z_volumes_thalamus_left"].iloc[1] < -2


def test_study_template_excludes_validation_participants(template_run):
    template_ids = read_tsv(template_run.results_directory / "templates/anat_members.tsv")["participant_id"]
    assert set(template_ids).isdisjoint(template_run.batch_predictions.index)


def test_skeleton_model_predicts_validation_groups(skeleton_run):
    assert skeleton_run.batch_predictions["predicted_group"].tolist() == ["HC", "PSP"]


def test_skeleton_features_discriminate_groups(skeleton_run):
    summary = read_tsv(skeleton_run.results_directory / "classification/summary.tsv").set_index(["features", "scheme"])
    assert summary.loc[("skeleton", "nested"), "balanced_accuracy"] > 0.9


@pytest.mark.parametrize("table_name", ["tbss/clusters.tsv", "classification/selected_clusters.tsv"])
def test_first_skeleton_cluster_is_in_splenium(skeleton_run, table_name):
    assert read_tsv(skeleton_run.results_directory / table_name)["region"][0] == "splenium_of_corpus_callosum"


def test_first_tbss_cluster_has_lower_fa(skeleton_run):
    clusters = read_tsv(skeleton_run.results_directory / "tbss/clusters.tsv")
    assert clusters[["metric", "direction"]].iloc[0].tolist() == ["fa", "lower"]


def test_skeleton_report_warns_of_individual_data(skeleton_run):
    assert "holds individuals" in (skeleton_run.results_directory / "report.html").read_text()


def test_skeleton_methods_text_describes_only_steps_used(skeleton_run):
    methods = validate_and_read_methods(skeleton_run.results_directory)
    assert all(phrase in methods for phrase in ("most representative subject", "ReliefF", "an RBF", "Smith 2009"))
    assert not any(phrase in methods for phrase in ("within sites", "T1-weighted", "Fisher", "Free water"))


def test_skeleton_report_has_no_browser_errors(skeleton_run, browser):
    assert find_page_errors(browser, skeleton_run.results_directory / "report.html") == []


@pytest.fixture(scope="module")
def mixed_fit_directory(split_study, tmp_path_factory):
    """The output directory of a group run in which only sub-c1 has a two-shell fit of free water."""
    bids_directory, source_directory = split_study
    directory = tmp_path_factory.mktemp("mixed_fits") / "out"
    shutil.copytree(source_directory, directory, symlinks=True, ignore=shutil.ignore_patterns("group"))
    status_path = directory / f"{DWI_STEM}_status.json".replace("sub-001", "sub-c1")
    status_path.write_text(status_path.read_text().replace('"free_water": "one-shell"', '"free_water": "two-shell"'))
    options = ["--features", "fw-roi", "--analyses", "classify", *NO_CONFOUND_OPTIONS, *FAST_OPTIONS]
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_figure_rendering(monkeypatch)
        assert run_parkscan(bids_directory, directory, "group", *options) == 0
    return directory


@pytest.fixture(scope="module")
def free_water_features(mixed_fit_directory):
    return read_tsv(mixed_fit_directory / "group/main/features/fw-roi.tsv").set_index("participant_id")


def test_free_water_set_excludes_minority_fit(free_water_features):
    assert len(free_water_features) == 11
    assert "sub-c1" not in free_water_features.index


def test_free_water_set_includes_nuclei(free_water_features):
    assert free_water_features[["fw_substantia_nigra_posterior_left", "fa_t_dentate_right"]].notna().all(axis=None)


def test_read_measures_reports_mixed_free_water_fits(mixed_fit_directory):
    assert read_measures(mixed_fit_directory)["free_water_fit"].tolist() == ["two-shell", *["one-shell"] * 11]


@pytest.fixture(scope="module")
def comparison_directory(split_study):
    """The results of the compare and vbm analyses."""
    options = ["--analyses", "compare", "vbm", "--covariates", "none", "--permutations", 39, "--nprocs", 1]
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_figure_rendering(monkeypatch)
        assert run_parkscan(*split_study, "group", *options, "--analysis-name", "comparison") == 0
    return split_study[1] / "group/comparison"


def test_methods_text_omits_site_without_covariates(comparison_directory):
    assert "site" not in validate_and_read_methods(comparison_directory)


def test_vbm_finds_clusters_only_at_thalamus(comparison_directory):
    """The noise is so low that the smoothed loss is significant in grey matter that is not contiguous with it."""
    clusters = read_tsv(comparison_directory / "vbm/clusters.tsv")
    assert set(zip(clusters["metric"], clusters["direction"], strict=True)) == {("gm", "lower")}
    assert clusters.loc[0, "region"].startswith("thalamus")
    assert clusters.loc[0, "size"] > 0.998 * clusters["size"].sum()
    smoothing_support = dilate_mask(make_region_mask("thalamus"), 10)
    assert sample_volume(smoothing_support, clusters[["x", "y", "z"]].to_numpy(float).T).min() > 0.5


def test_vbm_significant_voxels_match_thalamus(comparison_directory):
    t_map = read_volume(comparison_directory / "vbm/HC_vs_PSP_gm_t.nii.gz")
    significance_map = read_volume(comparison_directory / "vbm/HC_vs_PSP_gm_1-pfwe.nii.gz")
    significant_mask = significance_map.with_data(significance_map.data > 0.95)
    thalamus = make_region_mask("thalamus")
    is_tested_thalamus = (sample_volume(thalamus, t_map.grid.compute_points()) > 0.5) & (t_map.data != 0)
    assert np.mean(significant_mask.data[is_tested_thalamus]) > 0.9
    assert np.linalg.norm(significant_mask.compute_centroid() - thalamus.compute_centroid()) < 5


def test_comparison_ranks_thalamus_first(comparison_directory):
    assert read_tsv(comparison_directory / "comparison/effects.tsv")["feature"][:5].str.contains("thalamus").all()


def test_comparison_includes_additional_atlases(comparison_directory):
    actual = set(read_tsv(comparison_directory / "comparison/effects.tsv")["features"])
    assert actual > {"volumes-parkscan", "volumes-Neuromorphometrics", "dti-JHU", "fw-Nuclei"}


@pytest.fixture(scope="module")
def measures_table(comparison_directory):
    return read_tsv(comparison_directory / "measures.tsv")


def test_measures_table_matches_read_measures(measures_table, split_study):
    expected = read_measures(split_study[1])
    pd.testing.assert_frame_equal(measures_table[list(expected)], expected, check_dtype=False)


def test_measures_table_has_qc_status_of_every_scan(measures_table):
    assert measures_table[["qc_anat", "qc_dwi"]].notna().all(axis=None)


def test_measures_sidecar_describes_every_column(measures_table, comparison_directory):
    descriptions = json.loads((comparison_directory / "measures.json").read_text())
    assert list(descriptions) == list(measures_table)[2:]
    assert descriptions["parkscan_pons_volume"]["Units"] == "mm³"


@pytest.mark.usefixtures("disabled_rendering")
def test_predict_does_not_overwrite_training_participant(split_study, participant_run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(folds, "MAX_LEAVE_TWO_OUT_PAIRS", 5)
    options = ["--features", "planimetry", "--analyses", "classify", *NO_CONFOUND_OPTIONS, *FAST_OPTIONS]
    assert run_parkscan(*split_study, "group", *options) == 0
    write_raw_dataset_description(tmp_path, "x")
    t1w_path = f"{ANAT_STEM}_T1w.nii.gz"
    files.write_bytes(tmp_path / t1w_path.replace("sub-001", "sub-c1"), (participant_run[0] / t1w_path).read_bytes())
    output_directory = split_study[1]
    assert run_parkscan(tmp_path, output_directory, "predict", "--model", output_directory / "group/main") == 64
    assert "separate output directory" in capsys.readouterr().err
