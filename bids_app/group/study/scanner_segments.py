"""Grouping of each participant's visits into scanner segments, within which measures are comparable."""

from collections.abc import Mapping, Sequence
from itertools import count

import pandas as pd

from bids_app.dataset.layout import VisitId
from bids_app.dataset.status import ProcessingStatus
from bids_app.group.study.records import VisitRecords
from bids_app.participant.anat.modality import T1W
from bids_app.participant.longitudinal.exclusions import list_t1w_differences


def _list_acquisition_differences(
    records: VisitRecords, modalities: Sequence[str], sites: Mapping[VisitId, str], first: VisitId, second: VisitId
) -> list[str]:
    """List the acquisition properties that differ between two visits. A table (no `modalities`) has only a site."""
    differences = ["site"] if first in sites and second in sites and sites[first] != sites[second] else []
    for modality in modalities:
        first_status = records.derivatives.statuses[*first, modality]
        second_status = records.derivatives.statuses[*second, modality]
        list_differences = (
            list_t1w_differences if modality == T1W.name else ProcessingStatus.list_acquisition_differences
        )
        differences += list_differences(second_status, first_status)
    return differences


def assign_scanner_segments(
    records: VisitRecords, modalities: Sequence[str], visits: pd.Index
) -> tuple[list[int], dict[str, list[str]]]:
    """Assign each of `visits` to its participant's first segment in which no visit was acquired differently.

    `visits` must be in chronological order. Return each visit's segment index, from 0, and the acquisition
    properties that changed, by participant.
    """
    sites = records.get_sites(()).dropna().to_dict()
    segment_indices = []
    visits_by_segment: dict[tuple[str, int], list[VisitId]] = {}
    changes_by_participant: dict[str, list[str]] = {}
    for visit in visits:
        participant_id = visit[0]
        for segment_index in count():
            segment_visits = visits_by_segment.setdefault((participant_id, segment_index), [])
            differences = [
                name
                for earlier_visit in segment_visits
                for name in _list_acquisition_differences(records, modalities, sites, earlier_visit, visit)
            ]
            if not differences:
                break
            changes_by_participant.setdefault(participant_id, []).extend(differences)
        segment_visits.append(visit)
        segment_indices.append(segment_index)
    return segment_indices, changes_by_participant
