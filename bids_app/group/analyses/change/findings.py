"""The column descriptions, findings, notes and methods paragraph of the change analysis."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from bids_app.core.formatting import format_p_expression
from bids_app.core.messages import Message
from bids_app.group.analyses.change.analysis import ChangeOptions
from bids_app.group.analyses.change.fitting import GroupRateFit
from bids_app.group.analyses.change.sample_size import BEST_MEASURE_ENDPOINT
from bids_app.group.analyses.change.sources import FRACTION_UNIT, REGISTERED_SOURCE
from bids_app.report import display_names
from bids_app.report.group_page import Finding, build_count_finding
from bids_app.stats.endpoint_selection import ENDPOINT_FOLD_COUNT, ENDPOINT_REPEAT_COUNT, MAX_COMPOSITE_MEASURES
from bids_app.stats.matching import MIN_GROUP_SIZE
from bids_app.stats.metrics import ALPHA
from bids_app.stats.rates import MIN_FOLLOW_UP_PARTICIPANTS, MIN_RANDOM_INTERCEPT_PARTICIPANTS
from bids_app.stats.trials import TRIAL_BOOTSTRAP_COUNT

CHANGE_COLUMN_DESCRIPTIONS = {
    "n": "The number of participants who have two or more comparable visits",
    "rate": "The mean change in a year. Where the unit is fraction, -0.02 is a loss of 2%",
    "ci_low": "With ci_high, the 95% interval of the column before it; inf where no trial is sure to be large enough",
    "sd": "The between-participant SD of the change that is measured over one year, with the noise of both visits. "
    "Where sd_of_rates is n/a and visits were not a year apart, it is an upper bound",
    "se": "The standard error of the rate",
    "p_value": "Two-sided, and not corrected",
    "q_value": "The false discovery rate over all measures of this group, or of this pair",
    "sd_of_rates": "The SD of participants' true rates; n/a where the visits cannot tell it from noise",
    "sd_of_noise": "The SD of one visit's noise; n/a likewise",
    "unit": "fraction, or own units for a measure that can be zero or negative",
    "source": "Whether change is from longitudinal registration, or from each visit's cross-sectional measure",
    "difference": "The rate of group_b minus that of group_a",
    "years": "The trial's length, with a visit at its start and one at its end",
    "slowing": "The fraction of the change that the treatment prevents",
    "n_per_arm": "The number of participants who must complete each arm, for a two-sided t-test at 5%",
    "n_beyond_controls": "The same, if only the change beyond the controls' can be slowed; inf if there is none",
    "beyond_ci_low": "With beyond_ci_high, its 95% interval",
    "rank": "1 is the measure that needs the smallest sample. The top ranks are optimistic; see outcomes.tsv",
    "note": "A size is an upper bound where the visits cannot tell noise from real differences in rate",
    "outcome": "A way to choose the outcome. Its size is estimated in held-out participants",
    "agreement": "The fraction of the outcome's measures that a training fold chose too, on average",
    "weight": "Multiplies the change in the measure, or in its logarithm where the unit is fraction",
}
CHANGE_REFERENCES = {
    "Laird 1982": "Laird and Ware 1982, Biometrics 38:963",
    "Guenther 1981": "Guenther 1981, The American Statistician 35:243",
    "Benjamini 1995": "Benjamini and Hochberg 1995, Journal of the Royal Statistical Society B 57:289",
}


def _format_change(value: float, unit: str) -> str:
    return f"{value:+.2%}" if unit == FRACTION_UNIT else f"{value:+.3g}"


def format_rate_with_interval(row: pd.Series, column: str, in_sentence: bool = False) -> str:
    """Format `row[column]` as in `-2.20% (-2.90% to -1.50%)`, or with its labels if `in_sentence`."""
    estimate, low, high = (_format_change(row[name], row["unit"]) for name in (column, "ci_low", "ci_high"))
    return f"{estimate} a year (95% CI {low} to {high})" if in_sentence else f"{estimate} ({low} to {high})"


def format_sample_size(size: float, low: float, high: float) -> str:
    """Format a sample size per arm with its confidence interval."""
    if not np.isfinite(size):
        return "n/a" if np.isnan(size) else "no number is enough"
    return f"{size:,.0f} ({low:,.0f} " + (f"to {high:,.0f})" if np.isfinite(high) else "or more)")


def format_trial_design(row: pd.Series) -> str:
    """Format `row` as in `25% slowing over 2 years with 80% power`."""
    return (
        f"{row['slowing']:.0%} slowing over {row['years']:g} year{'s' * int(row['years'] != 1)} "
        f"with {row['power']:.0%} power"
    )


def describe_unfitted_measures(fit: GroupRateFit, blocks: display_names.BlockSpecsByName) -> Iterator[Message]:
    """Yield notes on the measures of `fit` that have no rate or no sample size.

    Sources with too little follow-up are omitted, because the plan's notes already report them.
    """
    group = fit.group
    rates = fit.rates
    is_planned = np.repeat(
        [source.count_participants_with_follow_up(group) >= MIN_FOLLOW_UP_PARTICIPANTS for source in fit.sources],
        [len(source.measures) for source in fit.sources],
    )
    lacks_follow_up = rates["n"] < MIN_FOLLOW_UP_PARTICIPANTS
    has_rate = rates["rate"].notna()
    cases = [
        (
            "change_measure_lacks_follow_up",
            t"rate of change where fewer than {MIN_FOLLOW_UP_PARTICIPANTS} participants have two values",
            lacks_follow_up & is_planned,
        ),
        (
            "change_measure_constant",
            t"rate of change where each participant's value is the same at every visit",
            ~lacks_follow_up & ~has_rate,
        ),
        (
            "change_measure_without_sample_size",
            t"sample size for a trial where fewer than {MIN_GROUP_SIZE} participants have follow-up",
            has_rate & (rates["n"] < MIN_GROUP_SIZE),
        ),
    ]
    for code, condition, is_affected in cases:
        if not is_affected.any():
            continue
        measures = display_names.add_feature_labels(rates[is_affected], blocks)["phrase"].tolist()
        ending = t"." if is_affected.all() else t": {measures:list3}."
        yield Message(code, t"The group {group} has no " + condition + ending)


def _build_test_finding(subject: str, row: pd.Series, verb: str, table_anchor: str, is_featured: bool) -> Finding:
    """Build the finding of one `row` of `report_tables.summarise_rate_tests`."""
    effect_size = f"by {row['size_phrase']}"
    return build_count_finding(
        subject, row, verb, effect_size, format_p_expression(row["q_value"], "q"), table_anchor, is_featured
    )


def build_rate_finding(row: pd.Series, is_featured: bool) -> Finding:
    return _build_test_finding(
        f"Follow-up of {row['participant_count']:,} people in {row['group']}", row, "change", "rates", is_featured
    )


def build_rate_difference_finding(row: pd.Series) -> Finding:
    subject = f"Rates in {display_names.format_comparison(row['group_a'], row['group_b'])}"
    return _build_test_finding(subject, row, "differ", "rate-differences", is_featured=False)


def build_trial_finding(outcomes: pd.DataFrame, has_controls: bool, table_anchor: str) -> Finding:
    """Report the first row of one group's `outcomes`: the first trial design, and the best single measure if any."""
    endpoint = outcomes.iloc[0]
    endpoint_phrase = f"the {endpoint['outcome']}" + (
        f", which here is {endpoint['phrase']}" if endpoint["outcome"] == BEST_MEASURE_ENDPOINT else ""
    )
    if not np.isfinite(endpoint["ci_high"]):
        return Finding(
            f"No trial in {endpoint['group']} can be sized from {endpoint_phrase}.",
            f"With {endpoint['n']:,} people, the interval of its size has no upper end.",
            table_anchor=table_anchor,
        )
    bound_prefix = "at most " if pd.notna(endpoint["note"]) else ""
    drift_caveat = (
        "" if has_controls else " No controls were followed, so ageing or a scanner's drift may be what changes."
    )
    return Finding(
        f"To show {format_trial_design(endpoint)}, a trial in {endpoint['group']} needs {bound_prefix}"
        f"{endpoint['size']} people per arm with {endpoint_phrase}.",
        f"That is from people who had no part in choosing it.{drift_caveat}",
        "good" if has_controls else "warn",
        table_anchor,
    )


def describe_change_methods(
    tables: Mapping[str, pd.DataFrame], options: ChangeOptions, has_scanner_changes: bool
) -> Iterator[str]:
    """Yield the methods sentences. `has_scanner_changes` is whether any participant has several scanner segments."""
    rates = tables["rates"]
    if (rates["source"] == REGISTERED_SOURCE).any():
        yield "Change in volume was measured by registering each person's T1w scans to each other."
    has_fixed_intercept = rates["n"] < MIN_RANDOM_INTERCEPT_PARTICIPANTS
    terms = (
        "a fixed intercept and a random slope"
        if has_fixed_intercept.all()
        else "a correlated random intercept and slope"
    )
    yield (
        f"Each group's yearly rate in each measure was the slope of a linear mixed model (Laird 1982) with {terms} "
        "for each person, fitted by restricted maximum likelihood without covariates, with one degree of freedom fewer "
        "than the people followed."
    )
    if has_fixed_intercept.any() and not has_fixed_intercept.all():
        yield f"Where fewer than {MIN_RANDOM_INTERCEPT_PARTICIPANTS} people were followed, each had a fixed intercept."
    if (rates["unit"] == FRACTION_UNIT).any():
        yield "Measures that were always positive entered as logarithms."
    if has_scanner_changes:
        yield "A change of scanner, protocol or site within a person was given its own fixed offset."
    if "differences" in tables:
        yield "Rates were compared between groups by Welch's test."
    yield "The false discovery rate was controlled over all measures of each group or pair (Benjamini 1995)."
    if "sample_sizes" in tables:
        yield (
            f"Trials were sized for a two-sided t-test of change at {ALPHA:.0%} with {options.trial_power:.0%} power "
            f"(Guenther 1981), with intervals from {TRIAL_BOOTSTRAP_COUNT:,} bootstrap samples of people."
        )
    if "outcomes" in tables:
        yield (
            f"The choice of the best measure, and of a composite of up to {MAX_COMPOSITE_MEASURES}, was judged by "
            f"{ENDPOINT_REPEAT_COUNT} repeats of cross-validation in up to {ENDPOINT_FOLD_COUNT} folds."
        )
