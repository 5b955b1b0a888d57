"""Yearly rates and trial sizes from the group level, on tables and on the participant level's outputs."""

from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest

import parkscan
from bids_app.core.errors import DataError, UsageError
from bids_app.core.measures import get_method_versions
from bids_app.dataset import files
from bids_app.dataset.status import ProcessingStatus, write_status
from bids_app.group.analyses.change import run as change_run
from bids_app.participant.longitudinal.outputs import (
    build_expected_change_status,
    find_processed_t1w_sessions,
    get_change_status_path,
)
from simulators.follow_up import FollowUpSimulator
from tests.support.shortcuts import patch_figure_rendering


def simulate_visits(group, simulator, rng):
    data = simulator.draw_dataset(rng)
    participant_ids = [f"sub-{group}{index}" for index in data.participant_indices]
    visits = pd.DataFrame({"participant_id": participant_ids, "group": group})
    visits["session_id"] = "ses-" + (visits.groupby("participant_id").cumcount() + 1).astype(str)
    return visits.assign(days_from_baseline=data.years * 365.25, value=data.values[:, 0])


@contextmanager
def record_notes():
    """Collect the notes of the change analysis as Messages, by code. The public API returns only their text."""
    notes_by_code = {}

    def wrap_entry_point(function):
        def call_and_record(*args):
            outcome = function(*args)
            notes_by_code.update({note.code: note for note in outcome.notes})
            return outcome

        return call_and_record

    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in ("plan_change_analysis", "run_change_analysis"):
            monkeypatch.setattr(change_run, name, wrap_entry_point(getattr(change_run, name)))
        yield notes_by_code


def run_change_analysis(directory, visits, measures=(), **options):
    """Write `visits` as a dataset, with any `measures` columns as a features table, and run the group level."""
    files.write_table(directory / "bids/participants.tsv", visits[["participant_id", "group"]].drop_duplicates())
    metadata = visits.filter(["participant_id", "session_id", "days_from_baseline", "site", "age"])
    files.write_table(directory / "bids/phenotype/visits.tsv", metadata)
    if measures:
        files.write_table(directory / "table.tsv", visits[["participant_id", "session_id", *measures]])
        options["features_table"] = [directory / "table.tsv"]
    return parkscan.group(directory / "bids", directory / "out", analyses=["change"], nprocs=1, **options)


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    """The result and notes for three groups (PD has no follow-up) and three measures (height is constant)."""
    rng = np.random.default_rng(0)
    simulators = {
        "HC": FollowUpSimulator(rates=(-0.01,)),
        "PSP": FollowUpSimulator(rates=(-0.03,)),
        "PD": FollowUpSimulator(participant_count=6, visit_count=1),
    }
    visits = pd.concat([simulate_visits(*entry, rng) for entry in simulators.items()], ignore_index=True)
    visits["volume"] = 6000 * np.exp(visits["value"])
    visits["score"] = 100 * visits["value"]
    visits["height"] = visits.groupby("participant_id")["volume"].transform("first") / 35
    directory = tmp_path_factory.mktemp("rates")
    with record_notes() as notes:
        result = run_change_analysis(
            directory, visits, ["volume", "score", "height"], trial_years=[1], trial_slowing=[0.3]
        )
    return result, notes


@pytest.fixture(scope="module")
def table_result(table_run):
    return table_run[0]


def test_rates_recover_simulated_decline_in_each_unit(table_result):
    rates = table_result.tables["change/rates"].set_index(["group", "feature"])
    assert set(rates.index) == {(group, name) for group in ("HC", "PSP") for name in ("volume", "score")}
    assert rates.loc["PSP", "rate"].tolist() == pytest.approx([-0.03, -3], rel=0.15)
    assert rates.loc["PSP", "unit"].tolist() == ["fraction", "own units"]


def test_rate_difference_interval_covers_simulated_difference(table_result):
    difference = table_result.tables["change/differences"].set_index("feature").loc["volume"]
    assert difference["ci_low"] < -0.02 < difference["ci_high"] < 0


def test_sample_sizes_match_formula_for_total_and_excess_decline(table_result):
    rates = table_result.tables["change/rates"].set_index(["group", "feature"])
    sizes = table_result.tables["change/sample_sizes"].set_index(["group", "feature"]).loc["PSP", "score"]
    patients = rates.loc["PSP", "score"]
    controls = rates.loc["HC", "score"]
    rate_by_column = {"n_per_arm": patients["rate"], "n_beyond_controls": patients["rate"] - controls["rate"]}
    for column, rate in rate_by_column.items():
        assert sizes[column] == pytest.approx(2 * (2.8016 * patients["sd"] / (0.3 * rate)) ** 2 + 1.46, abs=0.51)
    assert sizes["ci_low"] < sizes["n_per_arm"] < sizes["ci_high"]


@pytest.mark.parametrize(
    ("code", "parameter", "expected"),
    [("change_group_without_follow_up", "group", "PD"), ("change_measure_constant", "measures", ["height"])],
)
def test_notes_name_excluded_group_and_measure(table_run, code, parameter, expected):
    result, notes = table_run
    assert notes[code].parameters[parameter] == expected
    assert str(notes[code]) in result.notes


def test_report_describes_trial(table_result):
    assert "A trial in PSP" in table_result.report.read_text()


@pytest.mark.parametrize(("baseline_age", "expects_note"), [(60, True), (60.5, False)])
def test_visit_times_from_integer_ages_add_note(tmp_path, rng, baseline_age, expects_note):
    simulator = FollowUpSimulator(participant_count=8, interval_range_years=(1, 1), dropout_probability=0)
    visits = simulate_visits("PSP", simulator, rng)
    visits["age"] = baseline_age + visits.pop("days_from_baseline") / 365.25
    with record_notes() as notes:
        run_change_analysis(tmp_path, visits, ["value"], dry_run=True)
    assert ("change_times_from_integer_ages" in notes) == expects_note


def test_missing_visit_times_raise_data_error(tmp_path, rng):
    visits = simulate_visits("PSP", FollowUpSimulator(participant_count=8), rng)
    with pytest.raises(DataError, match="times between visits are unknown"):
        run_change_analysis(tmp_path, visits.drop(columns="days_from_baseline"), ["value"])


def test_slowing_above_one_raises_usage_error(tmp_path, rng):
    visits = simulate_visits("PSP", FollowUpSimulator(participant_count=8), rng)
    with pytest.raises(UsageError, match="slowing"):
        run_change_analysis(tmp_path, visits, ["value"], trial_slowing=[25])


@pytest.mark.usefixtures("disabled_rendering")
def test_site_change_affects_rate_only_with_keep_scanner_changes(tmp_path, rng):
    visits = simulate_visits("PSP", FollowUpSimulator(participant_count=20, rates=(0,), dropout_probability=0), rng)
    visits["site"] = np.where(visits["session_id"] > "ses-2", "new", "old")
    visits["value"] -= 0.2 * (visits["site"] == "new")
    with record_notes() as notes:
        segmented = run_change_analysis(tmp_path, visits, ["value"], keep_scanner_changes=False)
        unsegmented = run_change_analysis(tmp_path, visits, ["value"], keep_scanner_changes=True)
    assert abs(segmented.tables["change/rates"]["rate"].item()) < 0.01
    assert unsegmented.tables["change/rates"]["rate"].item() < -0.05
    for code, result in (("change_split_at_scanner_change", segmented), ("change_spans_scanner_change", unsegmented)):
        assert "sub-PSP0 (site)" in notes[code].parameters["changes"]
        assert str(notes[code]) in result.notes


def write_scan_outputs(output_directory, participant_id, session_id, modality, rows, serial_number):
    stem = f"{participant_id}/{session_id}/{modality}/{participant_id}_{session_id}"
    table = pd.DataFrame(rows, columns=["atlas", "region", "measure", "value"])
    files.write_table(output_directory / f"{stem}_stats.tsv", table)
    status = ProcessingStatus(
        outputs={"a_stats.tsv": f"{stem}_stats.tsv"},
        scanner={"DeviceSerialNumber": serial_number},
        methods=get_method_versions(modality),
    )
    write_status(output_directory / f"{stem}_status.json", status)


def write_change_outputs(output_directory, participant_id, change):
    columns = {
        "session_id": "ses-2",
        "reference_session": "ses-1",
        "atlas": "parkscan",
        "measure": "volume",
        "region": ["midbrain", "whole_brain"],
        "value": change,
        "percent": 100 * change,
        "reason": "not the same head" if np.isnan(change) else None,
    }
    relative_path = f"{participant_id}/{participant_id}_desc-change_stats.tsv"
    files.write_table(output_directory / relative_path, pd.DataFrame(columns))
    status = build_expected_change_status(find_processed_t1w_sessions(output_directory, participant_id))
    status = status.model_copy(update={"outputs": {"desc-change_stats.tsv": relative_path}})
    write_status(get_change_status_path(output_directory, participant_id), status)


@pytest.fixture(scope="module")
def scan_results(tmp_path_factory):
    """The results before and after longitudinal outputs are added to cross-sectional ones that decline by 10%.

    The longitudinal change is -2%, but is missing for sub-PSP0, spans a scanner change for sub-PSP1, and was not
    computed for sub-PSP8.
    """
    directory = tmp_path_factory.mktemp("scan_rates")
    rng = np.random.default_rng(0)
    simulator = FollowUpSimulator(
        participant_count=9, visit_count=2, interval_range_years=(1, 1), dropout_probability=0
    )
    visits = simulate_visits("PSP", simulator, rng)
    for participant_id, session_id in visits[["participant_id", "session_id"]].to_numpy():
        serial_number = int((participant_id, session_id) == ("sub-PSP1", "ses-2"))
        factor = 1 - 0.1 * (session_id == "ses-2")
        midbrain_volume, fa = factor * rng.normal(1, 0.005, 2) * [6000, 0.5]
        volumes = {"midbrain": midbrain_volume, "pons_left": 7e3, "pons_right": 7e3}
        volumes |= {"third_ventricle": 900, "fourth_ventricle": 1500, "tiv": 1.5e6}
        rows_by_modality = {
            "anat": [("parkscan", region, "volume", volume) for region, volume in volumes.items()],
            "dwi": [("JHU", "pons", "fa", fa)],
        }
        for modality, rows in rows_by_modality.items():
            write_scan_outputs(directory / "out", participant_id, session_id, modality, rows, serial_number)
    options = {"features": ["volumes-parkscan", "fa-JHU"], "covariates": ["none"]}
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_figure_rendering(monkeypatch)
        with record_notes() as notes:
            result = run_change_analysis(directory, visits, **options)
        # The second run overwrites the tables, so the first run's rates are read now.
        cross_sectional = result.tables["change/rates"], notes
        for index, change in enumerate([np.nan, 0.5, *rng.normal(-0.02, 0.002, 6)]):
            write_change_outputs(directory / "out", f"sub-PSP{index}", change)
        with record_notes() as notes:
            result = run_change_analysis(directory, visits, **options)
    return {"cross_sectional": cross_sectional, "longitudinal": (result.tables["change/rates"], notes)}


def test_rates_use_cross_sectional_measures_without_longitudinal_outputs(scan_results):
    rates, notes = scan_results["cross_sectional"]
    assert rates["rate"].tolist() == pytest.approx([-0.1, -0.1], abs=0.01)
    assert "change_without_registration" in notes


def test_rates_use_valid_longitudinal_outputs_from_one_scanner(scan_results):
    rates, _ = scan_results["longitudinal"]
    assert rates.set_index("feature")["n"].to_dict() == {"whole_brain": 6, "midbrain": 6, "fa_pons": 7}
    assert rates["rate"].tolist() == pytest.approx([-0.02, -0.02, -0.1], abs=0.005)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("change_visit_rejected", {"visit_label": "sub-PSP0 ses-2", "reason": "not the same head"}),
        ("change_split_at_scanner_change", {"changes": ["sub-PSP1 (DeviceSerialNumber)"]}),
        ("change_registration_missing", {"participant_ids": ["sub-PSP8"]}),
    ],
)
def test_notes_name_excluded_participant(scan_results, code, expected):
    _, notes = scan_results["longitudinal"]
    assert {name: notes[code].parameters[name] for name in expected} == expected
