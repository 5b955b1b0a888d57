"""The demo from raw scans. It runs every level on the smallest cohort that shows a group difference and a rate."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd

from bids_app.cli.demo.summary import format_difference_recovery, format_rate_recovery, log_demo_summary
from bids_app.cli.demo.workspace import DemoWorkspace
from bids_app.core.runtime.jobs import run_jobs
from bids_app.dataset.files import read_json
from bids_app.group.prediction.run import run_predict_level
from bids_app.group.run import GroupRunResult, run_group_level
from bids_app.participant.run import run_participant_level
from bids_app.simulate.cohort import GROUND_TRUTH_DIRECTORY, create_cohort, simulate_participant_scans
from bids_app.simulate.disease import DISORDERS, SimulatedParticipant
from bids_app.simulate.scanner import DwiProtocol
from bids_app.staging.split import MIN_PATIENTS_PER_PATH

log = logging.getLogger(__name__)

_DEFAULT_GROUP_SIZE = 8
_DEFAULT_GROUPS = ("control", "PSP")
_DWI_PROTOCOL = DwiProtocol(voxel_mm=3, direction_count=20, snr=30)
# The cohort is too small for hundreds of measures and all covariates, so a few are selected a priori.
_STUDY_FLAGS = {
    "features": ["staging-volumes", "planimetry", "dti-JHU"],
    "biomarkers": ["midbrain", "scp", "pons", "medulla", "thalamus", "pallidum"],
    "covariates": ["age", "tiv"],
    "clinical_scores": ["rating"],
    "distortion": "none",  # the simulated scanner has none
}
_REPORTED_VOLUMES = ["midbrain", "scp", "pons", "thalamus", "parietal"]
_REPORTED_RATES = ["midbrain", "pons", "thalamus"]


def _simulate_scans(bids_directory: Path, cohort: dict[str, SimulatedParticipant], workspace: DemoWorkspace) -> None:
    log.info(
        "Simulating %d people in %s; what was planted goes to %s", len(cohort), bids_directory, GROUND_TRUTH_DIRECTORY
    )
    simulate_participant = partial(
        simulate_participant_scans, bids_directory=bids_directory, seed=workspace.seed, protocol=_DWI_PROTOCOL
    )
    list(run_jobs("Simulating", simulate_participant, list(cohort.items()), workspace.nprocs))


def _read_group_means(
    cohort: dict[str, SimulatedParticipant], ground_truth_directory: Path, suffix: str
) -> pd.DataFrame:
    """Return the mean, by group and region, of the ground-truth files with `suffix`, which some participants lack."""
    paths = {participant_id: ground_truth_directory / f"{participant_id}_{suffix}.json" for participant_id in cohort}
    values = pd.DataFrame({participant_id: read_json(path) for participant_id, path in paths.items() if path.exists()})
    groups = {participant_id: participant.visits[0].group for participant_id, participant in cohort.items()}
    return values.T.groupby(groups).mean()


def _format_summary(
    cohort: dict[str, SimulatedParticipant], ground_truth_directory: Path, group_result: GroupRunResult
) -> Iterator[str]:
    volumes = _read_group_means(cohort, ground_truth_directory, "volumes")
    rates = _read_group_means(cohort, ground_truth_directory, "rates")
    differences = (volumes / volumes.loc["control"] - 1).drop("control")
    yield from format_difference_recovery(differences[_REPORTED_VOLUMES].stack().to_dict(), group_result.tables)
    yield ""
    yield from format_rate_recovery(rates[_REPORTED_RATES].stack().to_dict(), group_result.tables)
    if (group_size := len(cohort) // len(volumes)) < MIN_PATIENTS_PER_PATH:
        yield ""
        yield f"With {group_size} people a group, the intervals are wide and the rates are rough."
        yield "An order of events and subtypes need more people; parkscan-demo --tables shows those."


def run_demo(workspace: DemoWorkspace, group_size: int | None) -> None:
    """Simulate and analyse `group_size` participants of every group, or a small study of two groups if it is None."""
    groups = tuple(DISORDERS) if group_size else _DEFAULT_GROUPS
    group_size = group_size or _DEFAULT_GROUP_SIZE
    cohort = create_cohort(workspace.study_directory, dict.fromkeys(groups, group_size), workspace.seed)
    _simulate_scans(workspace.study_directory, cohort, workspace)
    new_cohort = create_cohort(
        workspace.prediction_input_directory, dict.fromkeys(groups, 1), workspace.seed, "new", follow_up=False
    )
    _simulate_scans(workspace.prediction_input_directory, new_cohort, workspace)

    # Weighting for age would leave a very small group too low an effective size. The groups have similar ages anyway.
    matching_flags = {"match_on": ["sex"]} if group_size < _DEFAULT_GROUP_SIZE else {}
    settings = workspace.build_study_settings(**_STUDY_FLAGS, **matching_flags)
    run_participant_level(settings)
    group_result = run_group_level(settings)
    run_predict_level(workspace.build_predict_settings())

    lines = _format_summary(cohort, workspace.study_directory / GROUND_TRUTH_DIRECTORY, group_result)
    log_demo_summary(lines, group_result, workspace.predictions_directory)
