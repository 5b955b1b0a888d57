"""Scoring one visit with a saved model. No other visit is read, so a result does not depend on its batch."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special

from bids_app.core.measures import BlockSpec
from bids_app.core.messages import Message
from bids_app.group.component import ComponentScore, PredictionInput, VisitDiagnosis
from bids_app.group.features.sets import MIN_OBSERVED_FRACTION
from bids_app.group.norms.centiles import CentileChart, CentileChartPoint, NormativeComparison, select_key_features
from bids_app.group.prediction.model import SavedModel
from bids_app.group.prediction.out_of_distribution import list_out_of_range_warnings
from bids_app.stats.norms.model import ControlNorms
from bids_app.stats.terms import AdjustmentTerms

_MISSING_FRACTION_WARNING_THRESHOLD = 0.05
_AGE_EXTRAPOLATION_WARNING = Message(
    "age_outside_control_range", t"the age is beyond those of the study's controls, so the z-scores are extrapolated"
)


@dataclass(frozen=True, eq=False)
class PredictionResult:
    """One visit's result under every component and every normative model of a saved model."""

    component_scores: list[ComponentScore]
    comparisons: list[NormativeComparison]  # with the controls, for each block that has norms
    chart_points: list[CentileChartPoint]  # on the centile charts of the headline measures
    warnings: list[Message]
    local_control_count: int  # 0 unless the values were corrected for their site

    @property
    def z_scores(self) -> dict[str, dict[str, float]]:
        """The z-scores, by block and feature."""
        return {
            comparison.spec.name: dict(zip(comparison.columns, comparison.z_scores.tolist(), strict=True))
            for comparison in self.comparisons
        }

    @property
    def diagnosis(self) -> VisitDiagnosis | None:
        return next((score.diagnosis for score in self.component_scores if score.diagnosis), None)


def _select_usable_blocks(model: SavedModel, visit: PredictionInput) -> tuple[dict[str, np.ndarray], list[Message]]:
    """Return the blocks of `visit` that have enough observed features, and warnings about its inputs."""
    usable_values = {}
    warnings = []
    for name, values in visit.values.items():
        missing_fraction = np.isnan(values).mean()
        if missing_fraction > _MISSING_FRACTION_WARNING_THRESHOLD:
            warnings.append(
                Message("feature_set_incomplete", t"{missing_fraction:.0%} of {name:feature_set} is missing")
            )
        if missing_fraction <= 1 - MIN_OBSERVED_FRACTION:
            usable_values[name] = values
            if (distance_ratio := model.blocks[name].distribution.compute_distance_ratio(values)) > 1:
                warnings.append(
                    Message(
                        "feature_set_out_of_distribution",
                        t"{name:feature_set} is unlike the training data ({distance_ratio:.1f} times the limit)",
                    )
                )
    for variables in visit.variables.values():
        warnings += list_out_of_range_warnings(model.variable_ranges, variables)
    return usable_values, warnings


def _build_chart_points(
    visit: PredictionInput, z_scores: dict[BlockSpec, pd.Series], norms: dict[BlockSpec, ControlNorms]
) -> list[CentileChartPoint]:
    """Return the position of `visit` on the centile chart of each key feature."""
    points = []
    for spec, feature in select_key_features(z_scores):
        index = z_scores[spec].index.get_loc(feature)
        variables = visit.variables[spec.modalities]
        ages = np.array([variables.get("age")], float)
        feature_norms = norms[spec].select_feature(index)
        chart = CentileChart.from_norms(feature, feature_norms, variables, ages)
        value = visit.values[spec.name][index]
        centile = 100 * special.ndtr(
            feature_norms.predict_distribution([variables]).compute_normal_scores(value).item()
        )
        points.append(CentileChartPoint(spec, chart, ages[0], value, z_scores[spec][feature], centile))
    return points


def _compare_with_norms(
    model: SavedModel, visit: PredictionInput
) -> tuple[list[NormativeComparison], list[CentileChartPoint], list[Message]]:
    """Return the comparison of each block of `visit` that has norms, its chart points, and warnings about them."""
    z_scores = {}
    norms_by_spec = {}
    comparisons = []
    warnings = []
    for name, values in visit.values.items():
        norms = visit.local_norms.get(name, model.blocks[name].norms)
        columns = model.blocks[name].columns
        if not (norms and columns):
            continue
        spec = model.context.block_specs[name]
        variables = visit.variables[spec.modalities]
        distribution = norms.predict_distribution([variables])
        z_scores[spec] = pd.Series(distribution.compute_z_scores(values)[0], columns)
        norms_by_spec[spec] = norms
        low, high = distribution.compute_reference_range()[:, 0]
        comparisons.append(NormativeComparison(spec, columns, values, low, high, z_scores[spec].to_numpy()))

        if model.is_norms_only:  # Otherwise the components warn about unknown covariates.
            warnings += AdjustmentTerms(norms.coding, []).describe_unknown_variables(variables)
        age = variables.get("age")
        # An age outside the range of the whole training study has a warning already.
        if norms.is_age_out_of_range(age) and not list_out_of_range_warnings(model.variable_ranges, {"age": age}):
            warnings.append(_AGE_EXTRAPOLATION_WARNING)
    return comparisons, _build_chart_points(visit, z_scores, norms_by_spec), warnings


def predict_visit(model: SavedModel, visit: PredictionInput) -> PredictionResult:
    """Score `visit` with each component of `model`, and compare it with the norms."""
    usable_values, input_warnings = _select_usable_blocks(model, visit)
    usable_visit = replace(visit, values=usable_values)
    scores = [component.score_visit(usable_visit, model.context) for component in model.components.values()]
    comparisons, chart_points, norm_warnings = _compare_with_norms(model, usable_visit)
    score_warnings = [warning for score in scores for warning in score.warnings]
    warnings = [*visit.warnings, *input_warnings, *score_warnings, *norm_warnings]
    return PredictionResult(scores, comparisons, chart_points, list(dict.fromkeys(warnings)), visit.local_control_count)
