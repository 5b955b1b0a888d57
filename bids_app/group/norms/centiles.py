"""Centile curves and reference ranges from fitted norms, and the choice of features to chart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from bids_app.core.measures import BlockSpec
from bids_app.stats.norms.design import ParticipantVariables
from bids_app.stats.norms.model import ControlNorms

CENTILES = (2.5, 25, 50, 75, 97.5)
KEY_FEATURES = {
    "staging-volumes": ("midbrain", "pons", "scp", "cerebellar_cortex", "striatum", "thalamus", "frontal"),
    "volumes": ("third_ventricle",),
    "planimetry": ("midbrain_area", "midbrain_to_pons", "mrpi", "mrpi_2"),
    "fw-roi": ("fw_substantia_nigra_posterior_left", "fw_substantia_nigra_posterior_right"),
    "dti-roi": ("fa_superior_cerebellar_peduncle_left", "fa_superior_cerebellar_peduncle_right"),
}
_BRAINSTEM_COLUMN_PATTERN = r"(?i)midbrain|(?:^|[^a-z])pons|mrpi|brain.?stem"
_MAX_CHARTS_PER_TABLE = 4
_CURVE_POINT_COUNT = 30

type FeatureKey = tuple[BlockSpec, str]  # a block and one of its columns


def select_key_features(deviations: Mapping[BlockSpec, pd.Series]) -> list[FeatureKey]:
    """Select the features that get a centile chart.

    `deviations` holds each block's z-scores by column, for the participants of interest; NaN excludes a column.
    Imaging blocks contribute their `KEY_FEATURES`. A features table contributes columns named after the brainstem
    first, and then those with the largest absolute deviation.
    """
    observed_deviations = {spec: z_scores.dropna() for spec, z_scores in deviations.items()}
    imaging_specs = {spec.name: spec for spec in observed_deviations if spec.modality}
    features = [
        (imaging_specs[name], column)
        for name, columns in KEY_FEATURES.items()
        for column in columns
        if name in imaging_specs and column in observed_deviations[imaging_specs[name]]
    ]
    for spec, z_scores in observed_deviations.items():
        if not spec.modality:
            ranked_columns = z_scores.abs().sort_values(ascending=False, kind="stable").index
            brainstem_columns = ranked_columns[ranked_columns.str.contains(_BRAINSTEM_COLUMN_PATTERN)]
            selected_columns = brainstem_columns.append(ranked_columns).unique()[:_MAX_CHARTS_PER_TABLE]
            features += [(spec, column) for column in selected_columns]
    return features


def compute_centile_values(norms: ControlNorms, variables: ParticipantVariables, ages: np.ndarray) -> np.ndarray:
    """Return the values at `CENTILES` for the covariates `variables` at each of `ages`, as (centile, age, feature)."""
    variables_by_age = [{**variables, "age": age} for age in ages.tolist()]
    scores = special.ndtri(np.divide(CENTILES, 100))[:, None, None]
    return norms.predict_distribution(variables_by_age).invert_normal_scores(scores)


@dataclass(frozen=True, eq=False)
class NormativeComparison:
    """One visit's values in a block, with their reference ranges and z-scores. Arrays have shape (column,)."""

    spec: BlockSpec
    columns: Sequence[str]
    values: np.ndarray
    reference_low: np.ndarray
    reference_high: np.ndarray
    z_scores: np.ndarray


@dataclass(frozen=True, eq=False)
class CentileChart:
    """The centile curves of one feature."""

    label: str
    ages: np.ndarray | None  # None if the norms have no age term, or no plotted participant has an age
    curves: np.ndarray  # (centile, age); constant along the second axis if `ages` is None

    @classmethod
    def from_norms(
        cls, label: str, norms: ControlNorms, variables: ParticipantVariables, plotted_ages: np.ndarray
    ) -> CentileChart:
        """Compute the curves of single-feature `norms` for `variables`, over the controls' ages and `plotted_ages`."""
        if not (len(norms.knots) and np.isfinite(plotted_ages).any()):
            constant_ages = np.full(2, variables.get("age"), float)
            return cls(label, None, compute_centile_values(norms, variables, constant_ages)[..., 0])
        covered_ages = np.append(norms.knots, plotted_ages)
        ages = np.linspace(np.nanmin(covered_ages) - 1, np.nanmax(covered_ages) + 1, _CURVE_POINT_COUNT)
        return cls(label, ages, compute_centile_values(norms, variables, ages)[..., 0])


@dataclass(frozen=True, eq=False)
class CentileChartPoint:
    """A participant's value on a chart that is computed for their sex, site and head size."""

    spec: BlockSpec
    chart: CentileChart  # its label is the name of a column of `spec`
    age: float
    value: float
    z_score: float
    centile: float
