"""The participant level's measures as one table."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import pandas as pd

from bids_app.cli.configure import expand_home
from bids_app.core.errors import MissingInputError
from bids_app.dataset.participant_derivatives import ParticipantDerivatives


def read_measures(output_dir: str | PathLike, participant_label: Sequence[str] = ()) -> pd.DataFrame:
    """Read every regional measure that the participant level wrote, with a row for each visit.

    Parameters
    ----------
    output_dir : path-like
        The output directory of the participant level.
    participant_label : str or sequence of str, optional
        The participants to read, with or without the prefix ``sub-``. By default, all are read.

    Returns
    -------
    pandas.DataFrame
        The columns are ``participant_id``, ``session_id`` and then ``<atlas>_<region>_<measure>``, such as
        ``parkscan_midbrain_volume``. A value is NaN where the scan failed or the region could not be measured.
        Quality control is not applied. If some visits' free water is from one shell and others' from two, a
        column ``free_water_fit`` gives the method; values from different methods are not comparable.

    Raises
    ------
    ParkscanError
        If the directory holds no results, or results that were made with different settings or methods.
    """
    labels = [participant_label] if isinstance(participant_label, str) else participant_label
    derivatives = ParticipantDerivatives.from_directory(
        expand_home(Path(output_dir)), tuple(label.removeprefix("sub-") for label in labels), ()
    )
    if not derivatives.statuses:
        raise MissingInputError(f"{output_dir} holds no participant's results; run that level first")
    table, _ = derivatives.build_wide_table()
    return table
