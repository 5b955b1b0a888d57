"""Cell-by-cell comparison of TSV files."""

import numpy as np
import pandas as pd

RELATIVE_TOLERANCE = 1e-5
# Only for values that are zero up to double-precision rounding. Diffusivities are as small as 1e-4 mm²/s.
ABSOLUTE_TOLERANCE = 1e-12


def read_cells(path):
    """Read a TSV file, which may be compressed, with every cell as text."""
    return pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False)


def list_tables(directory, pattern="**/*.tsv"):
    """Return the sorted paths, relative to `directory`, that match `pattern`."""
    return sorted(path.relative_to(directory).as_posix() for path in directory.glob(pattern))


def _parse_numbers(cells):
    return pd.to_numeric(cells.ravel(), errors="coerce").astype(float).reshape(cells.shape)


def describe_difference(actual, expected):
    """Describe how two tables from `read_cells` differ, or return None if they match.

    Columns and rows must be in the same order. Numbers must agree to `RELATIVE_TOLERANCE`, and text must be equal.
    """
    if list(actual) != list(expected):
        return f"columns are {list(actual)}, expected {list(expected)}"
    if len(actual) != len(expected):
        return f"row count is {len(actual)}, expected {len(expected)}"
    actual_cells = actual.to_numpy(object)
    expected_cells = expected.to_numpy(object)
    is_close = np.isclose(
        _parse_numbers(actual_cells), _parse_numbers(expected_cells), rtol=RELATIVE_TOLERANCE, atol=ABSOLUTE_TOLERANCE
    )
    mismatches = np.argwhere(~is_close & (actual_cells != expected_cells))
    if not len(mismatches):
        return None
    examples = "; ".join(
        f"row {row}, {expected.columns[column]}: {actual_cells[row, column]!r}, "
        f"expected {expected_cells[row, column]!r}"
        for row, column in mismatches[:3]
    )
    return f"{len(mismatches)} of {expected.size} cells differ ({examples})"


def list_differences(actual, expected):
    """Describe each difference between two mappings from file name to table."""
    assert expected, "there are no expected tables"
    differences = [f"{name}: not written" for name in expected if name not in actual]
    differences += [f"{name}: not expected" for name in actual if name not in expected]
    differences += [
        f"{name}: {difference}"
        for name in expected
        if name in actual and (difference := describe_difference(actual[name], expected[name]))
    ]
    return differences


def assert_tables_match(actual, expected):
    differences = list_differences(actual, expected)
    assert not differences, "\n".join(differences)
