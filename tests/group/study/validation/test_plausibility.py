import numpy as np
import pandas as pd

from bids_app.group.study.validation.plausibility import find_shifted_rows
from tests.support.input_tables import build_sessionless_index


def test_find_shifted_rows_distinguishes_shift_from_missing_last_cell(rng):
    values = rng.normal(1, 0.1, (40, 12)) * rng.uniform(500, 5000, 12)
    table = pd.DataFrame(values, build_sessionless_index(range(1, 41)))
    table.iloc[3] = table.iloc[3].shift(-1)
    table.iloc[5, -1] = np.nan
    assert [issue.visit for issue in find_shifted_rows(table, "")] == [("sub-004", "")]
