"""Type inference for metadata columns, and their parsing as numeric or categorical variables."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from bids_app.core.messages import Message
from bids_app.dataset.tables.cells import REPLACEMENT_CHARACTER, is_numeric_text, parse_numbers
from bids_app.dataset.tables.issues import LOCATIONS, ValidationIssue

type ColumnType = Literal["number", "levels"]

NUMERIC_COLUMNS = ("age", "tiv")
SITE_COLUMNS = ("site", "scanner")
SEX_COLUMNS = ("sex", "gender")
OTHER_SEX_LEVELS = ("o", "other", "x", "d", "diverse", "intersex", "nonbinary", "non-binary", "u", "unknown")
_CANONICAL_SEX_LEVELS = {"m": "M", "male": "M", "man": "M", "f": "F", "female": "F", "woman": "F"}

# The reasons for a column's type.
INTEGER_CODES_REASON = Message("type_from_integer_codes", t"since it has few distinct integers")
_NAME_REASON = Message("type_from_name", t"by its name")
_SIDECAR_REASON = Message("type_from_sidecar", t"by its sidecar")
_TEXT_VALUES_REASON = Message("type_from_text_values", t"since its values are text")
_NUMERIC_VALUES_REASON = Message("type_from_numeric_values", t"since its values are numeric")

_MAX_AGE_YEARS = 120
_SMALL_CODE_COUNT = 4  # up to this many distinct integers are codes, whatever the sample size
_MAX_CODE_COUNT = 12
_MIN_PARTICIPANTS_PER_CODE = 4  # on average, above _SMALL_CODE_COUNT
_MISSING_VALUE_CODE = r"-(9{2,}|8{2,}|7{2,})"
_DITTO_MARKS = ['"', "''", "”", "〃"]


@dataclass(frozen=True)
class ColumnDescription:
    """A column's entry in a JSON sidecar."""

    levels: Mapping[str, str]  # the description of each code
    units: str | None
    is_numeric: bool

    @classmethod
    def from_sidecar_entry(cls, entry: Any) -> ColumnDescription:
        """Parse the JSON value `entry`. Parts of an unexpected type are ignored."""
        entry = entry if isinstance(entry, dict) else {}
        levels = entry.get("Levels") or {}
        if not isinstance(levels, dict):
            levels = dict.fromkeys(map(str, levels if isinstance(levels, list) else ()), "")
        level_descriptions = {
            code.strip(): str(level.get("Description", "") if isinstance(level, dict) else level)
            for code, level in levels.items()
        }
        units = entry.get("Units")
        units = None if units in (None, "", "n/a") else str(units)
        return cls(level_descriptions, units, bool(units) or entry.get("Format") in ("number", "integer"))


EMPTY_COLUMN_DESCRIPTION = ColumnDescription.from_sidecar_entry(None)


def normalise_levels(cells: pd.Series) -> pd.Series:
    """Replace each of `cells` by the most frequent spelling of its level.

    Spellings may differ in case, white space, a final full stop, or zero decimals (``1`` and ``1.0``). In the
    `SEX_COLUMNS`, the words for male and female become M and F.
    """
    cells = cells.str.normalize("NFKC")
    cells = cells.str.replace(r"^(\d+)\.0+$", r"\1", regex=True).str.replace(r"\s+", " ", regex=True)
    keys = cells.str.casefold().str.rstrip(".")
    spellings = cells.groupby(keys).agg(lambda variants: variants.mode().iloc[0]).to_dict()
    return keys.map(spellings | (_CANONICAL_SEX_LEVELS if cells.name in SEX_COLUMNS else {})).astype("str")


def has_few_integer_codes(cells: pd.Series) -> bool:
    """Return whether `cells` are integers with so few distinct values that they may be category codes."""
    numbers = parse_numbers(cells)[0].dropna()
    if numbers.empty or len(numbers) != cells.count():
        return False
    participant_count = numbers.index.get_level_values(0).nunique()
    max_code_count = min(max(participant_count // _MIN_PARTICIPANTS_PER_CODE, _SMALL_CODE_COUNT), _MAX_CODE_COUNT)
    return (numbers % 1 == 0).all() and numbers.nunique() <= max_code_count


def infer_column_type(
    cells: pd.Series, description: ColumnDescription, is_confound: bool
) -> tuple[ColumnType, Message]:
    """Return the type of the text column `cells`, and the reason for it.

    The majority of the cells decides, so that a stray word does not make a numeric column categorical. A few distinct
    integers are category codes only if `is_confound`, and if `description` does not declare the column numeric.
    """
    observed_cells = cells.dropna()
    if cells.name in NUMERIC_COLUMNS:
        return "number", _NAME_REASON
    if cells.name in (*SEX_COLUMNS, *SITE_COLUMNS):
        return "levels", _NAME_REASON
    if description.levels and normalise_levels(observed_cells).isin(description.levels.keys()).mean() > 0.5:
        return "levels", _SIDECAR_REASON
    if observed_cells.empty or observed_cells.map(is_numeric_text).mean() <= 0.5:
        return "levels", _TEXT_VALUES_REASON
    if description.is_numeric:
        return "number", _SIDECAR_REASON
    if is_confound and has_few_integer_codes(cells):
        return "levels", INTEGER_CODES_REASON
    return "number", _NUMERIC_VALUES_REASON


def mask_invalid_ages(ages: pd.Series, source_name: str) -> tuple[pd.Series, list[ValidationIssue]]:
    """Return `ages`, in years, with NaN for each impossible value, and an issue for each that names `source_name`."""
    is_invalid = (ages <= 0) | (ages > _MAX_AGE_YEARS)
    message = Message(
        "invalid_age",
        t"{source_name}: column age cannot be an age in years for {LOCATIONS}; write n/a where it is unknown, or give "
        t"its Units in the dataset's sidecar",
    )
    issues = [ValidationIssue(message, visit, "age", f"{age:g}") for visit, age in ages[is_invalid].items()]
    return ages.mask(is_invalid), issues


def find_unreadable_values(cells: pd.Series) -> Iterator[ValidationIssue]:
    """Yield an issue for each of `cells` that could not be decoded, or that is a ditto mark."""
    column_name = str(cells.name)
    message = Message(
        "cell_not_utf8", t"column {column_name} is not UTF-8 text for {LOCATIONS}; save its file as UTF-8"
    )
    for visit, cell in cells[cells.str.contains(REPLACEMENT_CHARACTER, na=False)].items():
        yield ValidationIssue(message, visit, column_name, repr(cell))
    message = Message("ditto_mark", t"column {column_name} has a ditto mark for {LOCATIONS}; write the value in full")
    for visit in cells.index[cells.isin(_DITTO_MARKS)]:
        yield ValidationIssue(message, visit, column_name)


def _find_mixed_sex_codings(levels: pd.Series) -> Iterator[ValidationIssue]:
    """Yield an issue if `levels` has more than two codes for male and female, or both numbers and words."""
    column_name = str(levels.name)
    codes = sorted(level for level in levels.dropna().unique() if level.casefold() not in OTHER_SEX_LEVELS)
    if len(codes) > 2 or len(set(map(is_numeric_text, codes))) > 1:
        examples = [f"{code} (as for {levels.index[levels == code][0][0]})" for code in codes]
        message = Message("mixed_sex_codings", t"column {column_name} mixes codings: {examples:list}; write M or F")
        yield ValidationIssue(message, column=column_name)


def _find_invalid_codes(levels: pd.Series, declared_codes: list[str]) -> Iterator[ValidationIssue]:
    """Yield the numeric `levels` that are not `declared_codes` or, if none is declared, the missing-value codes."""
    column_name = str(levels.name)
    is_invalid = levels.str.fullmatch(_MISSING_VALUE_CODE)
    if declared_codes:
        is_numeric = levels.map(is_numeric_text, na_action="ignore").eq(True)
        is_invalid = (is_numeric | is_invalid) & ~levels.isin(declared_codes)
        message = Message(
            "undeclared_level_code",
            t"column {column_name} has a code that is not among its sidecar's Levels, for {LOCATIONS}; write n/a if "
            t"it is unknown",
        )
    else:
        message = Message(
            "missing_value_code_as_level",
            t"column {column_name} has a code for a missing value, for {LOCATIONS}; write n/a if it is unknown",
        )
    for visit, level in levels[is_invalid].items():
        yield ValidationIssue(message, visit, column_name, level)


def parse_categorical_column(
    cells: pd.Series, description: ColumnDescription = EMPTY_COLUMN_DESCRIPTION
) -> tuple[pd.Series, list[ValidationIssue]]:
    """Parse `cells` as levels. Numeric sex codes become M and F if `description` defines both."""
    levels = normalise_levels(cells)
    declared_codes = [code for code in description.levels if is_numeric_text(code)]
    issues = [*find_unreadable_values(cells), *_find_invalid_codes(levels, declared_codes)]
    if cells.name in SEX_COLUMNS:
        sex_by_code = normalise_levels(pd.Series(description.levels, dtype="str", name=cells.name))
        if {"M", "F"} <= set(sex_by_code):
            levels = levels.replace(sex_by_code[declared_codes].to_dict())
        issues += _find_mixed_sex_codings(levels)
    return levels, issues


def parse_column(
    cells: pd.Series, column_type: ColumnType, description: ColumnDescription = EMPTY_COLUMN_DESCRIPTION
) -> tuple[pd.Series, list[ValidationIssue]]:
    return parse_numbers(cells) if column_type == "number" else parse_categorical_column(cells, description)
