"""Numeric encoding of continuous and categorical variables."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

AGE_SQUARED = "age squared"


def is_numeric_column(column: pd.Series) -> bool:
    return pd.api.types.is_float_dtype(column)


@dataclass(frozen=True)
class DummyCoding:
    """An encoding with a 0/1 column per level, except that the first of two levels has none. NaN stays NaN."""

    levels: dict[str, list[str]]  # by variable name; empty for a numeric variable

    @classmethod
    def from_table(cls, variables: pd.DataFrame) -> DummyCoding:
        levels_by_name = {
            str(name): [] if is_numeric_column(column) else sorted(column.dropna().unique())
            for name, column in variables.items()
        }
        return cls(
            {name: levels for name, levels in levels_by_name.items() if levels or is_numeric_column(variables[name])}
        )

    def _get_coded_levels(self, name: str) -> list[str]:
        return self.levels[name][1:] if len(self.levels[name]) <= 2 else self.levels[name]

    @property
    def column_terms(self) -> list[tuple[str, str | None]]:
        """The variable name and the level of each encoded column. A numeric variable's level is None."""
        terms: list[tuple[str, str | None]] = []
        for name, levels in self.levels.items():
            terms += [(name, level) for level in self._get_coded_levels(name)] if levels else [(name, None)]
        return terms

    @property
    def column_names(self) -> list[str]:
        return [f"{name}: {level}" if level else name for name, level in self.column_terms]

    def get_level_columns(self, name: str) -> dict[str, int]:
        """Return the column index of each level of variable `name` that has a column."""
        return {
            level: index
            for index, (variable, level) in enumerate(self.column_terms)
            if variable == name and level is not None
        }

    def can_encode(self, name: str, value: object) -> bool:
        if not self.levels[name]:
            return isinstance(value, float) and not np.isnan(value)
        return isinstance(value, str) and value.casefold() in map(str.casefold, self.levels[name])

    def encode_row(self, values: Mapping[str, Any]) -> np.ndarray:
        """Encode one participant's `values`, by variable name. An unseen level is encoded as missing."""
        row: list[float] = []
        for name, levels in self.levels.items():
            value = values.get(name)
            is_encodable = self.can_encode(name, values.get(name))
            if levels:
                row += [
                    float(str(value).casefold() == level.casefold()) if is_encodable else np.nan
                    for level in self._get_coded_levels(name)
                ]
            else:
                row.append(values[name] if is_encodable else np.nan)
        return np.array(row, float)


def encode_variables(variables: pd.DataFrame, coding: DummyCoding | None = None) -> pd.DataFrame:
    """Encode each row of `variables` with `coding`, which by default is derived from them."""
    coding = coding or DummyCoding.from_table(variables)
    parts = [np.empty((len(variables), 0))]
    for name, levels in coding.levels.items():
        column = variables.reindex(columns=[name])[name]
        if is_numeric_column(column) and not levels:
            parts.append(column.to_numpy()[:, None])
        else:  # encode each distinct value once
            codes, values = pd.factorize(column, use_na_sentinel=False)
            variable_coding = DummyCoding({name: levels})
            rows = [variable_coding.encode_row({name: value}) for value in values]
            parts.append(np.reshape(rows, (len(values), len(variable_coding.column_names)))[codes])
    return pd.DataFrame(np.hstack(parts), variables.index, coding.column_names)


def add_age_squared(variables: pd.DataFrame) -> pd.DataFrame:
    """Add the square of any `age` column. Otherwise a nonlinear age effect could be mistaken for a disease effect."""
    return variables.assign(**{AGE_SQUARED: variables["age"] ** 2}) if "age" in variables else variables
