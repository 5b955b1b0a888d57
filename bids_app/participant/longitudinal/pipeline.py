"""The measurement of a participant's change between visits: alignment, template, deformation and regional tables."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_app.core.imaging.affine import AFFINE_GENERATORS
from bids_app.core.messages import Message
from bids_app.participant.longitudinal.alignment import (
    MIN_IDENTITY_CORRELATION,
    AlignmentFeatures,
    compute_template_poses,
    register_brains,
)
from bids_app.participant.longitudinal.inputs import VisitImages
from bids_app.participant.longitudinal.regional_change import COMPOSITE_REGION_PARTS, measure_visit_volumes
from bids_app.participant.longitudinal.scale import ScannerScale, estimate_skull_scales
from bids_app.participant.longitudinal.template import ParticipantTemplate

CHANGE_COLUMNS = ["session_id", "reference_session", "atlas", "region", "measure", "value", "se", "reason"]
# The SCP is thinner than a cell of the lattice. The T1w stage's model of it measures its change more accurately.
_SINGLE_SCAN_REGIONS = [("parkscan", region) for region in ("scp", "scp_left", "scp_right")]


@dataclass(frozen=True, eq=False)
class SessionChange:
    """The change from the reference session to one other."""

    divergence: np.ndarray  # in each cell of the template, with the scanner's change of scale removed
    surface_change: np.ndarray  # the change in each voxel's tissue fraction that the shift of the surface adds
    scale: ScannerScale | None  # None if the scale was not corrected
    table: pd.DataFrame  # with `CHANGE_COLUMNS`


@dataclass(frozen=True, eq=False)
class ParticipantChange:
    """A participant's template, and the change to each session other than the reference."""

    template: ParticipantTemplate
    session_ids: list[str]  # in the order of the template's visits
    reference_session: str
    session_changes: dict[str, SessionChange]


def group_sessions_by_identity(features: Mapping[str, AlignmentFeatures]) -> tuple[list[str], dict[str, float]]:
    """Cluster the sessions by whether their gyral patterns show the same head.

    Returns
    -------
    matching_sessions : list of str
        The largest cluster, or the earliest of several, in the order of `features`.
    mismatch_correlations : dict of str to float
        The correlation of each other session with the first of `matching_sessions`.
    """
    clusters: dict[str, list[str]] = {}
    correlations: dict[frozenset[str], float] = {}

    def compute_correlation(first: str, second: str) -> float:
        if (pair := frozenset((first, second))) not in correlations:
            correlations[pair] = register_brains(features[first], features[second])[1]
        return correlations[pair]

    for session_id in features:
        cluster_key = next(
            (first for first in clusters if compute_correlation(first, session_id) >= MIN_IDENTITY_CORRELATION),
            session_id,
        )
        clusters.setdefault(cluster_key, []).append(session_id)
    matching_sessions = max(clusters.values(), key=len)
    return matching_sessions, {
        session_id: compute_correlation(matching_sessions[0], session_id)
        for session_id in features
        if session_id not in matching_sessions
    }


def _get_missing_reason(atlas: str, region: str, visits: Mapping[str, VisitImages]) -> Message | None:
    """Return the first reason for which any of `visits` has no volume for `region`, or for a part of it."""
    for session_id, visit in visits.items():
        for part in COMPOSITE_REGION_PARTS.get(region, (region,)):
            if (reason := visit.missing_reasons.get((atlas, part))) is not None:
                return Message("change_volume_missing", t"in {session_id}, {reason}")
    return None


def _build_change_table(
    session_id: str, reference_session: str, changes: pd.DataFrame, visits: Mapping[str, VisitImages]
) -> pd.DataFrame:
    """Tabulate `changes`, which has `value` and `se` by atlas and region, without the regions that have no volume."""
    compared_visits = {name: visits[name] for name in (reference_session, session_id)}
    rows = []
    for (atlas, region), *values in changes.itertuples():
        reason = _get_missing_reason(atlas, region, compared_visits)
        cells = (np.nan, np.nan, str(reason)) if reason else (*values, None)
        rows.append((session_id, reference_session, atlas, region, "volume", *cells))
    return pd.DataFrame(rows, columns=CHANGE_COLUMNS)


def _compute_visit_sort_key(visit: VisitImages) -> tuple[bool, int]:
    """Order visits with a skull first, since the first is the target of registration, and then by a checksum."""
    return visit.skull is None, zlib.crc32(visit.brain.data.tobytes())


def measure_change(features: Mapping[str, AlignmentFeatures], reference_session: str) -> ParticipantChange:
    """Measure the change from `reference_session` to each other session of one participant.

    The change between two sessions depends neither on the order of `features` nor on the choice of reference.
    """
    features = dict(sorted(features.items(), key=lambda entry: _compute_visit_sort_key(entry[1].visit)))
    session_ids = list(features)
    visits = {session_id: features[session_id].visit for session_id in session_ids}
    fixed, *others = features.values()
    matrices = [np.eye(4), *(register_brains(fixed, moving, AFFINE_GENERATORS)[0] for moving in others)]
    skull_scales = estimate_skull_scales(list(features.values()), matrices)
    poses = compute_template_poses(list(visits.values()), matrices)
    template = ParticipantTemplate.from_visits(list(visits.values()), poses)
    volumes = measure_visit_volumes(template)
    pose_log_volumes = np.linalg.slogdet(matrices)[1]

    reference = session_ids.index(reference_session)
    session_changes = {}
    for index, session_id in enumerate(session_ids):
        if index == reference:
            continue
        scale = skull_scales.compute_scale(index, reference)
        applied_scale, scale_se = (scale.applied, scale.applied_se) if scale else (0, 0)
        global_change = pose_log_volumes[index] - pose_log_volumes[reference] - applied_scale
        changes = volumes.compare_regions(index, reference)
        changes["value"] += global_change
        for key in changes.index.intersection(_SINGLE_SCAN_REGIONS):
            ratio = visits[session_id].volumes[key] / visits[reference_session].volumes[key]
            changes.loc[key, "value"] = np.log(ratio) - applied_scale
        changes["se"] = np.hypot(changes["se"], scale_se)
        session_changes[session_id] = SessionChange(
            divergence=volumes.divergences[index] - volumes.divergences[reference] + np.float32(global_change),
            surface_change=volumes.compute_surface_change(index, reference),
            scale=scale,
            table=_build_change_table(session_id, reference_session, changes, visits),
        )
    return ParticipantChange(template, session_ids, reference_session, session_changes)
