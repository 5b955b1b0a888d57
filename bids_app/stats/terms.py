"""Encoding of participants' variables as the covariates and sites of an adjustment."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bids_app.core.messages import Message
from bids_app.stats.adjustment import DesignMatrix
from bids_app.stats.variables import AGE_SQUARED, DummyCoding, add_age_squared, encode_variables


@dataclass(frozen=True)
class AdjustmentTerms:
    coding: DummyCoding
    sites: list[str]  # each gets a shrunk location and scale; empty if site is an ordinary covariate or absent

    @classmethod
    def from_variables(cls, variables: pd.DataFrame, shrink_sites: bool) -> AdjustmentTerms:
        variables = add_age_squared(variables)
        if shrink_sites and "site" in variables:
            coding = DummyCoding.from_table(variables.drop(columns="site"))
            return cls(coding, sorted(variables["site"].dropna().unique()))
        return cls(DummyCoding.from_table(variables), [])

    def encode_covariates(self, variables: pd.DataFrame) -> pd.DataFrame:
        return encode_variables(add_age_squared(variables), self.coding)

    def _get_site_code(self, site: object) -> int:
        """Return the case-insensitive index of `site` in `sites`, or -1 if it is unknown."""
        folded_names = [name.casefold() for name in self.sites]
        return folded_names.index(site.casefold()) if isinstance(site, str) and site.casefold() in folded_names else -1

    def with_sites(self, design: DesignMatrix, variables: pd.DataFrame) -> DesignMatrix:
        """Return `design` with the site codes of `variables`, whose rows it shares."""
        if not self.sites:
            return design
        codes = {site: self._get_site_code(site) for site in variables["site"].dropna().unique()}
        return replace(design, sites=variables["site"].map(codes).fillna(-1).to_numpy(int), site_count=len(self.sites))

    def build_participant_design(self, values: np.ndarray, variables: Mapping[str, Any]) -> DesignMatrix:
        """Return a one-row design from a participant's feature `values` and `variables`."""
        age = variables.get("age")
        covariates = self.coding.encode_row({**variables, AGE_SQUARED: age**2 if isinstance(age, float) else None})
        site = np.array([self._get_site_code(variables.get("site"))])
        return DesignMatrix(values[None], covariates[None], sites=site, site_count=len(self.sites))

    def describe_unknown_variables(self, variables: Mapping[str, Any]) -> list[Message]:
        """Return a warning for each of a participant's `variables` that is missing or has an unseen level."""
        names = [name for name in self.coding.levels if name != AGE_SQUARED]
        names = [name for name in names if not self.coding.can_encode(name, variables.get(name))]
        if self.sites and self._get_site_code(variables.get("site")) < 0:
            names.append("site")
        return [
            Message("variable_level_not_in_training", t"{name:variable} {level} was not in the training data")
            if isinstance(level := variables.get(name), str)
            else Message("variable_imputed_with_mean", t"{name:variable} is unknown, and was taken as average")
            for name in names
        ]
