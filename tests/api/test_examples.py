"""The examples of docs/python.md run, and their results equal those of the commands."""

import re
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import parkscan
from tests.conftest import read_tsv
from tests.support.feature_study import write_feature_study
from tests.support.reports import extract_visible_text
from tests.support.scans import ANAT_STEM, DWI_STEM, copy_first_participant
from tests.support.shortcuts import patch_figure_rendering, reduce_resampling

MANUAL_PATH = Path(__file__).parents[2] / "docs/python.md"


@pytest.fixture(scope="module")
def output_directory(participant_run):
    """The outputs of the command line."""
    return participant_run[1]


@pytest.fixture(scope="module")
def working_directory(participant_run, tmp_path_factory):
    """A directory with the files that the examples read."""
    directory = tmp_path_factory.mktemp("examples")
    for source_directory, name in zip(participant_run, ("study", "out"), strict=True):
        copy_first_participant(source_directory, directory / name)
    for name, seed, prefix in (("cohort", 0, "old"), ("clinic", 1, "new")):
        write_feature_study(directory / name, seed, 20, prefix)
        (directory / name / f"{prefix}.tsv").rename(directory / name / "regions.tsv")
    return directory


@pytest.fixture(scope="module")
def namespace(working_directory, process_t1w_once):
    """The global variables after all examples have run in order."""
    variables = {}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(working_directory)
        monkeypatch.setattr("parkscan.t1w.process_t1w", process_t1w_once)  # the examples measure one T1w twice
        patch_figure_rendering(monkeypatch)
        reduce_resampling(monkeypatch)
        for source in re.findall(r"```python\n(.*?)```", MANUAL_PATH.read_text(encoding="utf-8"), re.DOTALL):
            exec(source, variables)
    return variables


@pytest.mark.parametrize("name", parkscan.__all__)
def test_public_name_is_documented(name):
    assert name in MANUAL_PATH.read_text(encoding="utf-8")
    assert getattr(parkscan, name).__doc__


@pytest.mark.parametrize(
    ("variable", "stem"),
    [("anatomy", f"{ANAT_STEM}_desc-morphometry_stats"), ("diffusion", f"{DWI_STEM}_desc-diffusion_stats")],
    ids=["anat", "dwi"],
)
def test_measures_equal_command_output(namespace, output_directory, variable, stem):
    expected = read_tsv(output_directory / f"{stem}.tsv").astype({"reason": "str"})
    pd.testing.assert_frame_equal(namespace[variable].measures, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("variable", "attribute", "stem"),
    [
        ("anatomy", "regions", f"{ANAT_STEM}_atlas-Neuromorphometrics_dseg"),
        ("diffusion", "fa", f"{DWI_STEM}_model-tensor_param-fa_dwimap"),
    ],
    ids=["anat", "dwi"],
)
def test_image_equals_command_output(namespace, output_directory, variable, attribute, stem):
    actual = getattr(namespace[variable], attribute)
    expected = nib.load(output_directory / f"{stem}.nii.gz")
    np.testing.assert_array_equal(actual.get_fdata(), expected.get_fdata())
    np.testing.assert_allclose(actual.affine, expected.affine)


def test_read_measures_holds_regional_values(namespace, output_directory):
    table = parkscan.read_measures(output_directory).set_index("participant_id")
    values = namespace["anatomy"].measures.set_index(["atlas", "region", "measure"])["value"]
    assert table.loc["sub-001", "parkscan_midbrain_volume"] == pytest.approx(values["parkscan", "midbrain", "volume"])


def test_read_measures_gives_nan_for_failed_scan(output_directory):
    table = parkscan.read_measures(output_directory).set_index("participant_id")
    assert table.loc["sub-002"].drop("session_id").isna().all()


def test_participant_returns_selected_rows_of_read_measures(namespace, output_directory):
    pd.testing.assert_frame_equal(namespace["measured"].measures, parkscan.read_measures(output_directory)[:1])


def test_group_returns_written_tables(namespace, working_directory):
    result = namespace["study"]
    expected = read_tsv(working_directory / result.folder / "classification/summary.tsv")
    np.testing.assert_allclose(result.tables["classification/summary"]["auc"], expected["auc"], rtol=1e-6)


def test_group_returns_findings_of_report(namespace, working_directory):
    result = namespace["study"]
    assert result.findings[0] in extract_visible_text((working_directory / result.report).read_text())


def test_predict_classifies_new_participants(namespace):
    predictions = namespace["scored"].predictions
    assert np.mean(predictions["predicted_group"] == predictions["group"]) > 0.75


def test_predict_returns_validation_table(namespace):
    assert namespace["scored"].validation["n"][0] == 60


def test_estimator_works_in_scikit_learn_cross_validation(namespace):
    assert namespace["accuracy"] > 0.75
