"""Tables of trial sample sizes per arm, for each measure and for cross-validated endpoints."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bids_app.group.analyses.change.analysis import ChangeOptions
from bids_app.group.analyses.change.fitting import GroupRateFit
from bids_app.group.analyses.change.sources import FEATURE_KEY_COLUMNS
from bids_app.stats.endpoint_selection import cross_validate_endpoints
from bids_app.stats.matching import MIN_GROUP_SIZE
from bids_app.stats.trials import compute_effect_interval, compute_sample_size_per_arm, draw_bootstrap_counts

BEST_MEASURE_ENDPOINT = "best single measure"
_DESIGN_COLUMNS = ["group", "years", "slowing", "power"]
_SIZE_COLUMNS = ["n_per_arm", "ci_low", "ci_high"]
_BEYOND_CONTROLS_COLUMNS = ["n_beyond_controls", "beyond_ci_low", "beyond_ci_high"]
_MEASURE_BATCH_SIZE = 200  # bounds the memory of the bootstrap samples
_UPPER_BOUND_NOTE = "upper bound"


def _compute_size_interval(effects: np.ndarray, slowing: float, power: float) -> np.ndarray:
    """Convert (estimate, low, high) effect sizes to sample sizes per arm. The larger effect gives the lower bound."""
    return compute_sample_size_per_arm(effects[[0, 2, 1]], slowing, power)


def _draw_control_rates(controls: pd.DataFrame, sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the controls' rates in row 0, and draws from their t distributions in the other rows.

    The draws are parametric because there are often too few controls to resample.
    """
    errors = rng.standard_t(np.maximum(controls["n"] - 1, 1), (sample_count, len(controls)))
    errors[0] = 0
    return controls["rate"].to_numpy() + controls["se"].to_numpy() * errors


def _iter_sample_size_tables(
    fit: GroupRateFit,
    counts: np.ndarray,
    measure_indices: np.ndarray,
    controls: GroupRateFit | None,
    options: ChangeOptions,
) -> Iterator[pd.DataFrame]:
    """Yield a table of the measures `measure_indices` for each trial duration and slowing in `options`."""
    rates, variance_components = fit.bootstrap_rates(counts, measure_indices)
    participant_counts = fit.rates["n"].to_numpy()[measure_indices]
    direction = np.where(rates[0] < 0, -1, 1)
    changes = [(_SIZE_COLUMNS, rates)]
    if controls:
        rng = np.random.default_rng(options.derive_seed(controls.group))
        changes.append(
            (
                _BEYOND_CONTROLS_COLUMNS,
                rates - _draw_control_rates(controls.rates.loc[measure_indices], len(counts), rng),
            )
        )
    for years in dict.fromkeys(options.trial_years):
        effects = [
            compute_effect_interval(
                variance_components.compute_effect_size(years, direction * rate), participant_counts
            )
            for _, rate in changes
        ]
        for slowing in dict.fromkeys(options.trial_slowing):
            table = fit.rates.loc[measure_indices, FEATURE_KEY_COLUMNS].assign(
                years=years, slowing=slowing, effect=effects[0][0]
            )
            for (column_names, _), effect in zip(changes, effects, strict=True):
                table[column_names] = _compute_size_interval(effect, slowing, options.trial_power).T
            yield table.assign(
                note=pd.Series(_UPPER_BOUND_NOTE, table.index).where(variance_components.is_upper_bound(years))
            )


def build_sample_size_table(fit: GroupRateFit, controls: GroupRateFit | None, options: ChangeOptions) -> pd.DataFrame:
    """Size each trial for each measure that has `MIN_GROUP_SIZE` participants, ranked by descending effect size."""
    columns = np.flatnonzero(fit.rates["rate"].notna() & (fit.rates["n"] >= MIN_GROUP_SIZE))
    if not columns.size:
        return pd.DataFrame()
    counts = draw_bootstrap_counts(fit.has_follow_up, np.random.default_rng(options.derive_seed(fit.group)))
    batches = np.split(columns, range(_MEASURE_BATCH_SIZE, len(columns), _MEASURE_BATCH_SIZE))
    table = pd.concat(
        batch_table
        for batch in batches
        for batch_table in _iter_sample_size_tables(fit, counts, batch, controls, options)
    )
    table = table.sort_values(["years", "slowing", "effect"], ascending=[True, True, False], kind="stable")
    table = table.assign(group=fit.group, power=options.trial_power)
    table["rank"] = table.groupby(["years", "slowing"]).cumcount().to_numpy() + 1
    return table.reindex(
        columns=[*FEATURE_KEY_COLUMNS, *_DESIGN_COLUMNS, *_SIZE_COLUMNS, *_BEYOND_CONTROLS_COLUMNS, "rank", "note"]
    )


def build_endpoint_tables(fit: GroupRateFit, options: ChangeOptions) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the sample sizes of the best single measure and of each source's composite, and their weights."""
    size_rows = []
    weight_tables = []
    outcomes = [BEST_MEASURE_ENDPOINT, *(f"composite of {source.title}" for source in fit.sources)]
    for years in sorted(set(options.trial_years)):
        evaluations = cross_validate_endpoints(
            fit.longitudinal_data, years, np.random.default_rng(options.derive_seed(fit.group))
        )
        for outcome, evaluation in zip(outcomes, evaluations, strict=True):
            weights = evaluation.endpoint.weights
            components = fit.sources[evaluation.endpoint.table_index].measures.assign(weight=weights).loc[weights != 0]
            is_single_measure = outcome == BEST_MEASURE_ENDPOINT
            min_component_count = 1 if is_single_measure else 2
            if (
                np.isnan(evaluation.effect_size[0])
                or evaluation.participant_count < MIN_GROUP_SIZE
                or len(components) < min_component_count
            ):
                continue
            weight_tables.append(
                components[[*FEATURE_KEY_COLUMNS, "weight", "unit"]].assign(
                    outcome=outcome, group=fit.group, years=years
                )
            )
            feature_key = components[FEATURE_KEY_COLUMNS].iloc[0].tolist() if is_single_measure else [None, None]
            note = _UPPER_BOUND_NOTE if evaluation.is_upper_bound else None
            for slowing in sorted(set(options.trial_slowing)):
                design = fit.group, years, slowing, options.trial_power
                size = _compute_size_interval(evaluation.effect_size, slowing, options.trial_power)
                size_rows.append(
                    [
                        outcome,
                        *feature_key,
                        *design,
                        *size,
                        evaluation.participant_count,
                        evaluation.fold_agreement,
                        note,
                    ]
                )
    columns = ["outcome", "group", "years", *FEATURE_KEY_COLUMNS, "weight", "unit"]
    return (
        pd.DataFrame(
            size_rows,
            columns=["outcome", *FEATURE_KEY_COLUMNS, *_DESIGN_COLUMNS, *_SIZE_COLUMNS, "n", "agreement", "note"],
        ),
        pd.concat(weight_tables)[columns] if weight_tables else pd.DataFrame(),
    )
