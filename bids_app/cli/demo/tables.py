"""The demo from tables of volumes. It has enough participants for every analysis of regional measures."""

import logging
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from bids_app.cli.demo.summary import format_difference_recovery, format_rate_recovery, log_demo_summary
from bids_app.cli.demo.workspace import DemoWorkspace
from bids_app.dataset.tables.rows import VISIT_COLUMNS
from bids_app.group.prediction.outputs import read_merged_predictions
from bids_app.group.prediction.run import run_predict_level
from bids_app.group.run import GroupRunResult, run_group_level
from bids_app.simulate.cohort import GROUND_TRUTH_DIRECTORY
from bids_app.simulate.table_study import SUBTYPE_ORDERS, VOLUMES_FILENAME, TableStudyGroundTruth, write_table_study

log = logging.getLogger(__name__)

_DEFAULT_GROUP_SIZE = 80
_PREDICTION_GROUP_SIZE = 5
_STUDY_FLAGS = {
    "analyses": ["compare", "classify", "stage", "subtype", "change"],
    "covariates": ["age", "sex"],
    "match_on": ["age", "sex"],
    "clinical_scores": ["rating"],
    "biomarkers": ["all"],
    "max_subtypes": 3,
    "permutations": 199,
}
_REPORTED_DIFFERENCES = [("PSP", "midbrain"), ("PSP", "thalamus"), ("CBS", "midbrain"), ("CBS", "parietal")]
_REPORTED_RATES = [("control", "midbrain"), *_REPORTED_DIFFERENCES]


def _format_event_orders(true_order: list[str], estimated_order: list[str]) -> Iterator[str]:
    yield f"  planted    {', '.join(true_order)}"
    yield f"  recovered  {', '.join(estimated_order)}"


def _match_subtypes(true_subtypes: pd.Series, estimated_subtypes: pd.Series) -> dict[int, int]:
    """Map each estimated subtype to a true one, so that the most patients are assigned correctly."""
    counts = pd.crosstab(estimated_subtypes, true_subtypes.reindex(estimated_subtypes.index))
    rows, columns = linear_sum_assignment(counts, maximize=True)
    return dict(zip(counts.index[rows].astype(int), counts.columns[columns].astype(int), strict=True))


def _format_progression_recovery(
    disorder: str, ground_truth: TableStudyGroundTruth, tables: Mapping[str, pd.DataFrame], verdict: str
) -> Iterator[str]:
    """Yield lines that compare the simulated subtypes and event orders of `disorder` with their estimates."""
    true_orders = SUBTYPE_ORDERS[disorder]
    events = tables[f"subtypes/{disorder}/sequences"]
    subtype_counts = f"{len(true_orders)} planted, {events['subtype'].nunique()} recovered"
    yield f"Subtypes of {disorder}: {subtype_counts}. The verdict of staging is '{verdict}'."
    if len(true_orders) == 1:
        yield "The order in which its regions shrink:"
        yield from _format_event_orders(true_orders[0], tables[f"staging/{disorder}/sequence"]["biomarker"].tolist())
        return

    true_subtypes = ground_truth.visits.query("years == 0 and group == @disorder")["subtype"]
    assignments = tables[f"subtypes/{disorder}/assignments"].set_index(VISIT_COLUMNS)
    estimated_subtypes = assignments["subtype"].reindex(true_subtypes.index).dropna()
    subtype_mapping = _match_subtypes(true_subtypes, estimated_subtypes)
    for estimated_subtype, true_subtype in subtype_mapping.items():
        yield f"The order in its subtype {estimated_subtype}:"
        onsets = events[(events["subtype"] == estimated_subtype) & (events["z"] == 1)]
        yield from _format_event_orders(true_orders[true_subtype - 1], onsets["biomarker"].tolist())
    correct_count = (estimated_subtypes.map(subtype_mapping) == true_subtypes[estimated_subtypes.index]).sum()
    yield f"{correct_count} of its {len(true_subtypes)} patients were given their planted subtype."


def _format_prediction_accuracy(ground_truth: TableStudyGroundTruth, predictions: pd.DataFrame) -> str:
    true_groups = ground_truth.visits["group"]
    predicted_groups = predictions.set_index(VISIT_COLUMNS)["predicted_group"].reindex(true_groups.index)
    correct_count = (predicted_groups == true_groups).sum()
    return (
        f"{correct_count} of {len(true_groups)} new people were given their planted diagnosis, where chance would "
        "give a third."
    )


def _format_study_summary(ground_truth: TableStudyGroundTruth, group_result: GroupRunResult) -> Iterator[str]:
    tables = group_result.tables
    documents = {name: document for result in group_result.results for name, document in result.documents.items()}
    groups = ground_truth.visits["group"]
    is_baseline = ground_truth.visits["years"] == 0
    differences = np.expm1(ground_truth.log_volume_changes[is_baseline]).groupby(groups).mean()
    # Consecutive visits are one year apart.
    rates = np.expm1(ground_truth.expected_log_volumes.groupby("participant_id").diff().groupby(groups).mean())
    yield from format_difference_recovery({key: differences.loc[key] for key in _REPORTED_DIFFERENCES}, tables)
    yield ""
    yield from format_rate_recovery({key: rates.loc[key] for key in _REPORTED_RATES}, tables)
    for disorder in SUBTYPE_ORDERS:
        verdict = documents[f"staging/{disorder}/verdict"]["verdict"]
        yield ""
        yield from _format_progression_recovery(disorder, ground_truth, tables, verdict)


def run_demo(workspace: DemoWorkspace, group_size: int | None) -> None:
    """Simulate and analyse `group_size` participants of each group, and then score a few new ones."""
    study_directory = workspace.study_directory
    input_directory = workspace.prediction_input_directory
    log.info("Simulating a study in %s; what was planted goes to %s", study_directory, GROUND_TRUTH_DIRECTORY)
    study_truth = write_table_study(study_directory, group_size or _DEFAULT_GROUP_SIZE, workspace.seed)
    prediction_truth = write_table_study(
        input_directory, _PREDICTION_GROUP_SIZE, workspace.seed, "new", follow_up=False
    )

    settings = workspace.build_study_settings(**_STUDY_FLAGS, features_table=[study_directory / VOLUMES_FILENAME])
    group_result = run_group_level(settings)
    run_predict_level(workspace.build_predict_settings(features_table=[input_directory / VOLUMES_FILENAME]))

    predictions = read_merged_predictions(workspace.predictions_directory)
    lines = [
        *_format_study_summary(study_truth, group_result),
        "",
        _format_prediction_accuracy(prediction_truth, predictions),
    ]
    log_demo_summary(lines, group_result, workspace.predictions_directory)
