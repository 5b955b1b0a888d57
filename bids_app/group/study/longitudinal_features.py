"""Regional features whose volumes follow the registered change between visits.

They serve only to compare a participant's visits. Whatever is fitted to baseline visits uses `FeatureStore`.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from bids_app.core.formatting import MAX_LISTED_PARTICIPANTS
from bids_app.core.messages import Message
from bids_app.dataset.tables.rows import VISIT_COLUMNS
from bids_app.group.features.sets import FeatureBlock
from bids_app.group.study.feature_store import compute_regional_values
from bids_app.group.study.records import VisitRecords
from bids_app.group.study.registered_changes import select_longitudinal_visits
from bids_app.group.study.study import Study
from bids_app.participant.anat.modality import T1W
from bids_app.participant.longitudinal.exclusions import describe_failed_qc
from bids_app.participant.longitudinal.volumes import REGION_COLUMNS, estimate_log_levels


def _replace_volumes(records: VisitRecords, volumes: pd.DataFrame) -> VisitRecords:
    """Return `records` with `volumes`, (visit, (atlas, region)), in place of the single-scan volumes that it has."""
    measure_table = records.get_measure_table(T1W.name).copy()
    volumes = volumes.set_axis(pd.Index([(atlas, "volume", region) for atlas, region in volumes.columns]), axis=1)
    visits = measure_table.index.intersection(volumes.index)
    columns = measure_table.columns.intersection(volumes.columns)
    measure_table.loc[visits, columns] = volumes.loc[visits, columns]
    return records.with_measure_table(T1W.name, measure_table)


def has_volumes(block: FeatureBlock) -> bool:
    """Return whether `block` holds regional volumes of the T1w."""
    return block.spec.modality == T1W.name and "volume" in block.spec.measures and block.values.size > 0


def recompute_block(records: VisitRecords, block: FeatureBlock) -> FeatureBlock:
    """Return `block` with the volumes of `records`, for the same visits and columns. Any other block is unchanged."""
    if not has_volumes(block):
        return block
    table, _ = compute_regional_values(records, {}, block.spec)
    return replace(block, values=np.array(table.loc[block.visits, block.columns], block.values.dtype, order="C"))


def build_page_records(study: Study) -> VisitRecords:
    """Return the records of `study` with the longitudinal volumes that the participants' pages show."""
    cohort = study.cohort
    excluded_scans = cohort[(cohort["modality"] == T1W.name) & (cohort["qc"] == "excluded")]
    excluded_sessions = excluded_scans.groupby("participant_id")["session_id"].agg(list)
    tables = []
    for participant_id, record in study.registered_changes.change_records.items():
        reasons = {name: describe_failed_qc(name) for name in excluded_sessions.get(participant_id, [])}
        tables.append(record.exclude_sessions(reasons).build_volume_table().assign(participant_id=participant_id))
    if not tables:
        return study.records
    volumes = pd.concat(tables).pivot(index=VISIT_COLUMNS, columns=REGION_COLUMNS, values="value")
    return _replace_volumes(study.records, volumes)


def build_follow_up_records(study: Study, baseline_visits: pd.Index) -> tuple[VisitRecords, list[Message]]:
    """Return the records of `study` with volumes that can be compared with those of `baseline_visits`, and notes.

    Each of `baseline_visits`, one for each participant, keeps its single-scan volumes, so that no other visit affects
    it. The participant's other visits get those volumes times the registered change, or NaN if there is none, and the
    baseline's TIV. If no participant has longitudinal volumes, every visit keeps its own.
    """
    records = study.records
    registered = study.registered_changes
    visits = select_longitudinal_visits(records.get_scans(T1W.name).index)
    if visits.empty:
        return records, []
    if not registered.has_longitudinal_volumes:
        note = Message(
            "follow_up_without_registration",
            t"No participant has longitudinal volumes, so stages at follow-up use each visit's single-scan volumes, "
            t"which are noisier. Run the participant level again on all participants.",
        )
        return records, [note]

    is_baseline = visits.isin(baseline_visits)
    log_ratios = registered.log_volume_ratios.reindex(visits)
    log_ratios["parkscan", "tiv"] = 0.0
    single_scan_volumes = records.get_measure_table(T1W.name).xs("volume", axis=1, level=1)
    baseline_volumes = single_scan_volumes.loc[visits[is_baseline]].reindex(visits, columns=log_ratios.columns)
    log_levels = estimate_log_levels(log_ratios, baseline_volumes, ["participant_id"])
    volumes = np.exp(log_ratios + log_levels)[~is_baseline]
    notes = []
    if missing_visits := volumes.index[volumes.drop(columns=("parkscan", "tiv")).isna().all(axis=1)].tolist():
        notes.append(
            Message(
                "follow_up_without_change",
                t"These visits have no volumes for staging, since their change from the baseline is missing, stale "
                t"or refused: {missing_visits:list{MAX_LISTED_PARTICIPANTS}}.",
            )
        )
    return _replace_volumes(records, volumes), notes
