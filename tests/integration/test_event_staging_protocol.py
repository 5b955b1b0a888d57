"""The event-staging protocol on a simulated longitudinal table, through the command line."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bids_app.simulate.tables import EventProgressionSimulator
from tests.support.reports import validate_and_read_methods
from tests.support.shortcuts import reduce_resampling
from tests.support.table_study import read_group_table, run_group_on_table, simulate_table_study

CONTROL_COUNT = 40
PATIENT_COUNT = 50
EVENT_COUNT = 6
SCORE_PER_STAGE = 5


@dataclass(frozen=True)
class StagingRun:
    directory: Path
    true_order: np.ndarray
    true_stages: np.ndarray  # at baseline, with the controls first

    def read_table(self, name):
        return read_group_table(self.directory, f"staging/PSP/{name}.tsv")


def write_sessions_table(bids_directory, participant_id, baseline_stage, rng):
    """Write two visits a year apart, whose labels sort in reverse order of time, with a score that follows stage."""
    stages = np.array([min(baseline_stage + 1, EVENT_COUNT), baseline_stage])
    sessions = pd.DataFrame(
        {
            "session_id": ["ses-m18", "ses-m6"],
            "acq_time": ["2021-01-01", "2020-01-01"],
            "score": SCORE_PER_STAGE * stages + rng.normal(0, 2, 2) + rng.normal(0, 3),
        }
    )
    (bids_directory / participant_id).mkdir(parents=True)
    sessions.to_csv(bids_directory / participant_id / f"{participant_id}_sessions.tsv", sep="\t", index=False)


@pytest.fixture(scope="module")
def staging_run(tmp_path_factory):
    """A run in which each patient below the last stage advances by one stage between the visits."""
    directory = tmp_path_factory.mktemp("staging")
    rng = np.random.default_rng(0)
    sample, order, stages = EventProgressionSimulator(PATIENT_COUNT, CONTROL_COUNT, EVENT_COUNT, (3, 4)).draw(rng)
    participants, baseline = simulate_table_study(rng, {"control": CONTROL_COUNT, "PSP": PATIENT_COUNT})
    baseline[:] = sample.values
    patient_stages = stages[CONTROL_COUNT:]
    event_shifts = np.sign(sample.values[sample.is_patient].mean(0)) * 3.5
    follow_up = baseline[CONTROL_COUNT:] + event_shifts * (np.argsort(order) == patient_stages[:, None])
    features = pd.concat({"ses-m6": baseline, "ses-m18": follow_up}, names=["session_id"])
    for participant_id, stage in zip(follow_up.index, patient_stages, strict=True):
        write_sessions_table(directory / "bids", participant_id, stage, rng)
    options = ["--protocol", "event-staging", "--biomarkers", "all", "--clinical-scores", "score"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        reduce_resampling(monkeypatch)
        assert run_group_on_table(directory, participants, features, *options) == 0
    return StagingRun(directory, order, stages)


def test_methods_describe_only_what_ran(staging_run):
    methods = validate_and_read_methods(staging_run.directory / "out/group/main")
    for phrase in ("Scotton 2022", "kernel densities", "named in advance", "sign test"):
        assert phrase in methods
    for phrase in ("site", "intracranial", "machine", "t-test", "scans"):
        assert phrase not in methods


def test_sequence_recovers_event_order(staging_run):
    expected = [f"f{index}" for index in staging_run.true_order]
    assert staging_run.read_table("sequence")["biomarker"].tolist() == expected


def test_every_visit_is_staged(staging_run):
    assert len(staging_run.read_table("stages")) == CONTROL_COUNT + 2 * PATIENT_COUNT


def test_baseline_stages_are_recovered(staging_run):
    actual = staging_run.read_table("stages").query("order == 0")["stage"]
    assert np.mean(actual == staging_run.true_stages) > 0.85


def test_yearly_change_is_recovered(staging_run):
    expected = np.mean(staging_run.true_stages[CONTROL_COUNT:] < EVENT_COUNT)
    assert staging_run.read_table("yearly_change")["per_year"][0] == pytest.approx(expected, abs=0.15)


def test_mixed_model_recovers_score_slope(staging_run):
    association = staging_run.read_table("associations").query("model == 'mixed'").iloc[0]
    assert association["slope"] == pytest.approx(SCORE_PER_STAGE, abs=0.8)
