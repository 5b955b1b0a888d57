"""The methods paragraph of staging."""

import math
from collections.abc import Iterator

from bids_app.core.formatting import join_with_and
from bids_app.group.analyses.stage.analysis import StagingOptions
from bids_app.group.analyses.stage.results import GroupStagingResult
from bids_app.group.progression.planning import ProgressionJob
from bids_app.group.progression.reporting import describe_biomarker_selection, describe_split_test
from bids_app.staging import sequence, uncertainty, verdict
from bids_app.staging.evidence import MAX_NULL_SIMULATIONS, STRONG_LOG_BAYES_FACTOR
from bids_app.staging.split import MIN_PATIENTS_PER_PATH
from bids_app.stats.metrics import ALPHA

STAGING_REFERENCES = {"Scotton 2022": "Scotton et al. 2022, Brain Communications 4:fcac098"}


def _describe_verdict_tests(assessments: list[verdict.SequenceAssessment]) -> Iterator[str]:
    """Yield the methods sentences of the tests that were run in at least one group."""
    bayes_factor = f"{math.exp(STRONG_LOG_BAYES_FACTOR):.0f}"
    if all(math.isnan(assessment.order.p_value) for assessment in assessments):
        yield (
            f"No order was tested, since that needs {MIN_PATIENTS_PER_PATH} patients and a biomarker that "
            "clearly differs from the controls."
        )
        return
    yield (
        f"In groups of at least {MIN_PATIENTS_PER_PATH} patients, an order was compared with biomarkers that "
        f"all change in step, by an approximate Bayes factor whose p-value came from up to {MAX_NULL_SIMULATIONS} "
        "permutations of the residuals of that null model."
    )
    yield (
        f"The rule for reporting a sequence was p ≤ {ALPHA}, a Bayes factor of at least {bayes_factor}, and "
        f"{uncertainty.INTERVAL_PERCENT}% bootstrap ranges that spanned under {verdict.MAX_POSITION_RANGE_WIDTH:.0%} "
        f"of the positions on average; that for reporting no sequence was a Bayes factor of at most 1/{bayes_factor}."
    )
    if any(assessment.split.is_tested for assessment in assessments):
        yield describe_split_test()


def describe_staging_methods(
    jobs: list[ProgressionJob], stagings: list[GroupStagingResult], options: StagingOptions
) -> list[str]:
    density_type = "kernel" if options.mixture == "kde" else "Gaussian"
    bootstrap_selection = (
        "chose the biomarkers again" if options.has_bootstrap_selection else "kept the same biomarkers"
    )
    sentences = [
        "An event-based model (Scotton 2022) was fitted to the baseline visits of "
        f"{join_with_and(staging.group for staging in stagings)}, with {density_type} densities refitted in turn with "
        "the order of events.",
        *describe_biomarker_selection(jobs, options, sequence.MAX_STAGING_BIOMARKERS),
        f"Uncertainty came from {uncertainty.ORDER_BOOTSTRAP_COUNT} bootstraps, which {bootstrap_selection}, and "
        f"{uncertainty.STAGING_REPEAT_COUNT} repeats of {uncertainty.STAGING_FOLD_COUNT}-fold cross-validation.",
        *_describe_verdict_tests([staging.assessment for staging in stagings]),
    ]
    if any(not staging.tables["sign_test"].empty for staging in stagings):
        sentences.append(
            "A one-sided sign test compared the patients whose stage rose between baseline and their last visit "
            "with those whose stage fell."
        )
    return sentences
