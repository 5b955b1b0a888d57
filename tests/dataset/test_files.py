"""Reading and writing of small files."""

import numpy as np
import pandas as pd

from bids_app.dataset import files


def test_write_table_escapes_spreadsheet_formulas(tmp_path):
    table = pd.DataFrame({"=a": ["=1+1", "-x", "-1.5", "@y"], "b": [-1.0, 2, 3, np.nan]})
    files.write_table(tmp_path / "table.tsv", table)
    assert (tmp_path / "table.tsv").read_text() == "'=a\tb\n'=1+1\t-1\n'-x\t2\n-1.5\t3\n'@y\tn/a\n"
