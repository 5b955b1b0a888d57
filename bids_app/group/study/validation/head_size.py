"""Detection of an intracranial volume (TIV) that is smaller than a part of the same brain."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from bids_app.core.messages import Message
from bids_app.dataset.layout import VisitId
from bids_app.dataset.tables.issues import LOCATIONS, ValidationIssue
from bids_app.group.study.validation.feature_columns import to_alphanumeric

# Matches the result of `to_alphanumeric`, for the volume of a whole tissue or of the brain.
_TISSUE_VOLUME_NAME = re.compile(
    r"(total|whole|abs|vol|volume)*(cerebral|cortical)?"
    r"(gr[ae]y(matter)?|gmv?|white(matter)?|wmv?|cortex|brain(seg)?|tbv|supratentorial)"
    r"(total|abs|vol|volume|notvent|mm3|ml|cm3)*"
)
_MIN_TYPICAL_FRACTION = 0.1  # of the TIV, for a column to be a large part of the brain
_MAX_TYPICAL_FRACTION = 0.95
_UNIT_FACTOR = 1000  # between mm³, mL and L
_MIN_ROWS_FOR_UNITS = 5  # with fewer, the typical fraction is unknown, so the units must be equal
_MIN_TIV_MM3 = 1e5  # few measures other than volumes are as large as a tenth of a TIV in mm³
_MIN_ROWS_FOR_CORRELATION = 20
_MIN_CORRELATION = 0.3  # by rank with the TIV, for a column of another name to count as a volume
_MAX_RELATIVE_IQR = 0.3  # of its fraction of the TIV


def is_tissue_volume_name(name: str) -> bool:
    return bool(_TISSUE_VOLUME_NAME.fullmatch(to_alphanumeric(name)))


def _compute_tiv_fractions(volumes: pd.Series, tivs: pd.Series) -> pd.Series | None:
    """Return `volumes` as fractions of `tivs`, or None unless the column is recognisably a large part of the brain."""
    fractions = (volumes / tivs).dropna()
    if fractions.empty or (fractions < 0).any() or not (typical_fraction := fractions.median()):
        return None
    if not is_tissue_volume_name(str(volumes.name)):
        relative_iqr = np.ptp(fractions.quantile([0.25, 0.75])) / typical_fraction
        if not 0 < relative_iqr < _MAX_RELATIVE_IQR or not volumes.rank().corr(tivs.rank()) > _MIN_CORRELATION:
            return None
    elif len(fractions) < _MIN_ROWS_FOR_UNITS:
        return fractions if typical_fraction < _MIN_TYPICAL_FRACTION * _UNIT_FACTOR else None
    else:
        fractions /= _UNIT_FACTOR ** np.ceil(np.emath.logn(_UNIT_FACTOR, typical_fraction))
    return fractions if _MIN_TYPICAL_FRACTION < fractions.median() < _MAX_TYPICAL_FRACTION else None


def find_undersized_tivs(tivs: pd.Series, table: pd.DataFrame) -> Iterator[ValidationIssue]:
    """Yield an issue for each of `tivs` that is less than a tissue's volume in `table`. Both are indexed by visit.

    A column is such a volume by its name, in any unit, or if it is in mm³ and grows with the TIV.
    """
    tivs = tivs.where(tivs > 0).reindex(table.index)
    is_candidate = np.array([is_tissue_volume_name(str(name)) for name in table.columns], bool)
    if tivs.count() >= _MIN_ROWS_FOR_CORRELATION and tivs.median() > _MIN_TIV_MM3:
        is_candidate |= (table.max() > tivs.min()).to_numpy()
    message = Message(
        "tiv_less_than_tissue",
        t"column tiv is less than the volume of a part of the brain for {LOCATIONS}, so one of the two is wrong; "
        t"correct it, or write n/a",
    )
    issues: dict[VisitId, ValidationIssue] = {}
    for name, volumes in table.loc[:, is_candidate].items():
        if (fractions := _compute_tiv_fractions(volumes, tivs)) is not None:
            for visit in fractions.index[fractions > 1]:
                value = f"{tivs[visit]:.7g}, with {name} {volumes[visit]:.7g}"
                issues.setdefault(visit, ValidationIssue(message, visit, "tiv", value))
    yield from issues.values()
