"""Longitudinal volumes: their ratios between visits come from registration, and their level from the single scans."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from bids_app.core.atlases import labels, pack
from bids_app.core.atlases.regions import ALL_VENTRICLES, WHOLE_BRAIN
from bids_app.core.messages import Message
from bids_app.dataset.status import ProcessingStatus, read_regional_table
from bids_app.participant.longitudinal.outputs import VOLUME_TABLE_SIDECAR

REGION_COLUMNS = ["atlas", "region"]
_ROW_KEY_COLUMNS = ["session_id", *REGION_COLUMNS]
_PARCEL_ATLAS = "Neuromorphometrics"  # its parcels cover the brain and the ventricles, without overlap
_MISSING_LEVEL_REASON = Message(
    "longitudinal_level_missing", t"no comparable visit has a single-scan volume of the whole region"
)


def estimate_log_levels[T: (pd.Series, pd.DataFrame)](
    log_ratios: T, single_scan_volumes: T, group_levels: list[str]
) -> T:
    """Estimate the log volume at the reference visit, to which `log_ratios` add to give each visit's log volume.

    Parameters
    ----------
    log_ratios : Series or DataFrame
        The registered log(volume / volume at the reference visit), with a row for each visit.
    single_scan_volumes : Series or DataFrame
        With the labels of `log_ratios`. A visit that is NaN in either does not contribute.
    group_levels : list of str
        The index levels that the visits of one participant's region share.

    Returns
    -------
    Series or DataFrame
        With the labels of `log_ratios`; NaN if no visit contributes.
    """
    log_volumes = np.log(single_scan_volumes.where(single_scan_volumes > 0))
    return (log_volumes - log_ratios).groupby(level=group_levels).transform("mean")


def _read_single_scan_volumes(output_directory: Path, status: ProcessingStatus) -> pd.DataFrame:
    """Return one T1w's `value` and `reason` by atlas and region, with the totals that only the change table has."""
    table = read_regional_table(output_directory, status).query("measure == 'volume'")
    parcel_volumes = table[table["atlas"] == _PARCEL_ATLAS].set_index("region")["value"]
    region_names = pack.load_region_names(_PARCEL_ATLAS)
    is_ventricle = parcel_volumes.index.isin([region_names[label_id] for label_id in labels.VENTRICLES])
    totals = [parcel_volumes[mask].sum(skipna=False, min_count=1) for mask in (~is_ventricle, is_ventricle)]
    total_rows = pd.DataFrame({"atlas": "parkscan", "region": [WHOLE_BRAIN, ALL_VENTRICLES], "value": totals})
    return pd.concat([table, total_rows]).set_index(REGION_COLUMNS).reindex(columns=["value", "reason"])


def build_volume_table(
    output_directory: Path, statuses: Mapping[str, ProcessingStatus], change_table: pd.DataFrame
) -> pd.DataFrame:
    """Build a participant's table of longitudinal volumes, in mm³, with the columns of `VOLUME_TABLE_SIDECAR`.

    A visit has a volume wherever it has a change, and keeps the `reason` of that change. Only the visits without a
    reason contribute to the level.

    Parameters
    ----------
    output_directory : Path
        The directory that holds the participants' outputs.
    statuses : mapping
        The status of each visit's T1w, by session id, in the order of the visits.
    change_table : DataFrame
        It has rows for the reference visit only if no visit is usable.
    """
    reference_rows = change_table.assign(session_id=change_table["reference_session"], value=0.0, reason=None)
    rows = pd.concat([change_table, reference_rows]).drop_duplicates(_ROW_KEY_COLUMNS)
    rows = rows.set_index(_ROW_KEY_COLUMNS).loc[list(statuses)]
    scans = {name: _read_single_scan_volumes(output_directory, status) for name, status in statuses.items()}
    single_scans = pd.concat(scans, names=_ROW_KEY_COLUMNS).reindex(rows.index)

    comparable_volumes = single_scans["value"].where(rows["reason"].isna())
    volumes = np.exp(rows["value"] + estimate_log_levels(rows["value"], comparable_volumes, REGION_COLUMNS))
    missing_reasons = single_scans["reason"].astype("str").fillna(str(_MISSING_LEVEL_REASON)).where(volumes.isna())
    table = rows.assign(value=volumes, reason=rows["reason"].astype("str").fillna(missing_reasons))
    return table.reset_index()[list(VOLUME_TABLE_SIDECAR)]
