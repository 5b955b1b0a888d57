"""Conversion of a participant's table of change from format 2. Format 1 had no such table."""

import numpy as np
import pandas as pd


def migrate_change_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with the column `se`, which is NaN if the table is of 0.2.0."""
    return table if "se" in table else table.assign(se=np.nan)
