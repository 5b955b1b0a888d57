"""Follow-up visits change neither the scans, the columns nor the values that a baseline analysis uses."""

import numpy as np
import pandas as pd
import pytest

import parkscan
from bids_app.cli.configure import resolve_settings
from bids_app.core.measures import get_method_versions
from bids_app.dataset import files
from bids_app.dataset.status import ProcessingStatus, write_status
from bids_app.group.study.loading import load_study
from bids_app.group.study.options import StudyOptions
from tests.support.input_tables import load_table_study, simulate_input_tables
from tests.support.table_study import simulate_table_study


def write_scans(directory, session_id, displacements, first_index=0, **protocol):
    """Write the status of a diffusion scan for each of `displacements`, from the participant `first_index` on."""
    for index, displacement in enumerate(displacements, first_index):
        status = ProcessingStatus(
            qc={"relative_displacement": displacement}, protocol=protocol, methods=get_method_versions("dwi")
        )
        write_status(directory / f"out/sub-{index}/{session_id}/dwi/sub-{index}_{session_id}_status.json", status)


def load_scan_study(directory):
    participants = pd.DataFrame({"participant_id": [f"sub-{index}" for index in range(12)], "group": "control"})
    files.write_table(directory / "bids/participants.tsv", participants)
    settings = resolve_settings({"bids_dir": directory / "bids", "output_dir": directory / "out"})
    return load_study(settings.get_options(StudyOptions))


def list_excluded_scans(study):
    return study.cohort.query("qc == 'excluded'")[["participant_id", "session_id"]].to_numpy().tolist()


def test_follow_up_scans_are_judged_by_baseline_limits(tmp_path):
    write_scans(tmp_path, "ses-1", [0.6, *np.linspace(0.18, 0.22, 11)])
    expected = load_scan_study(tmp_path)
    write_scans(tmp_path, "ses-2", np.linspace(0.25, 0.5, 12)[::-1])
    actual = load_scan_study(tmp_path)
    assert actual.qc_rules.baseline == expected.qc_rules.baseline
    assert list_excluded_scans(expected) == [["sub-0", "ses-1"]]
    assert list_excluded_scans(actual)[:2] == [["sub-0", "ses-1"], ["sub-0", "ses-2"]]


def test_limits_of_follow_up_protocol_spare_baseline_scans(tmp_path):
    write_scans(tmp_path, "ses-1", [0.9], EchoTime=0.06)
    write_scans(tmp_path, "ses-1", np.linspace(0.18, 0.22, 11), first_index=1, EchoTime=0.09)
    write_scans(tmp_path, "ses-2", [*np.linspace(0.18, 0.22, 11), 0.9], EchoTime=0.06)
    assert list_excluded_scans(load_scan_study(tmp_path)) == [["sub-11", "ses-2"]]


def test_baseline_scans_select_free_water_fit(tmp_path):
    for session_id, fit in (("ses-1", "one-shell"), ("ses-2", "two-shell"), ("ses-3", "two-shell")):
        write_scans(tmp_path, session_id, [0.2] * 3, free_water=fit)
    assert load_scan_study(tmp_path).records.resolve_free_water_fit() == "one-shell"


def test_baseline_rows_decide_whether_zero_is_failed_measurement(tmp_path, rng):
    """The follow-up values come near 0, so that a range of all visits would include it."""
    participants, features = simulate_table_study(rng, {"control": 110, "PD": 110})
    baseline = features.assign(session_id="ses-1", f0=features["f0"] + 20)
    baseline.loc["sub-000", "f0"] = 0
    follow_up = features.assign(session_id="ses-2", f0=np.linspace(5.5, 20, len(features)))
    study = load_table_study(tmp_path, participants, pd.concat([baseline, follow_up]).reset_index())
    assert np.isnan(study.records.feature_tables["features"].loc[("sub-000", "ses-1"), "f0"])


def run_baseline_analyses(directory, visits):
    """Return the tables of a group run on `visits`, without the rows of later visits, and the saved model's arrays."""
    files.write_table(directory / "bids/participants.tsv", visits[["participant_id", "group"]].drop_duplicates())
    metadata_columns = ["age", "sex", "site", "coil"]
    files.write_table(
        directory / "bids/phenotype/visits.tsv", visits[["participant_id", "session_id", *metadata_columns]]
    )
    result = parkscan.group(
        directory / "bids",
        directory / "out",
        features_table=visits.drop(columns=["group", *metadata_columns]),
        analyses=["compare", "classify"],
        covariates=["age", "site", "coil"],
        match_on=["none"],
        permutations=0,
        nprocs=1,
    )
    tables = {
        name: table[table["session_id"] == "ses-1"].reset_index(drop=True) if "session_id" in table else table
        for name, table in result.tables.items()
        if "/" in name
    }
    with np.load(result.model / "arrays.npz") as arrays:
        return tables, dict(arrays)


@pytest.mark.usefixtures("disabled_rendering")
def test_follow_up_rows_change_no_baseline_result(tmp_path, rng):
    participants, features = simulate_input_tables()
    visits = participants.merge(features).assign(site="north", coil=np.tile([1, 2, 3], 8))
    baseline = visits.assign(session_id="ses-1", roi1=visits["roi1"].where(visits.index % 3 == 0), roi2=2000.0)
    follow_ups = [
        visits.assign(
            session_id=f"ses-{1 + years}",
            age=visits["age"] + years,
            site="east",
            coil=rng.integers(1, 9, len(visits)),
            roi0=np.nan,
            roi3=visits["roi3"] * rng.normal(0.9, 0.05, len(visits)),
        )
        for years in (1, 2)
    ]
    expected_tables, expected_arrays = run_baseline_analyses(tmp_path / "baseline", baseline)
    actual_tables, actual_arrays = run_baseline_analyses(tmp_path / "all", pd.concat([baseline, *follow_ups]))
    assert {"classification/predictions", "norms/z_scores"} <= expected_tables.keys()
    for name, expected in expected_tables.items():
        pd.testing.assert_frame_equal(actual_tables[name], expected, check_exact=True, obj=name)
    np.testing.assert_equal(actual_arrays, expected_arrays)
