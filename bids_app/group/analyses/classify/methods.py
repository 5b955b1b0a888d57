"""The methods paragraph of classification, generated from the jobs that ran."""

from collections.abc import Collection, Iterator

from bids_app.core.formatting import join_with_and
from bids_app.group.analyses.classify.analysis import ClassificationOptions
from bids_app.group.analyses.classify.designs import ClassificationJob
from bids_app.group.confounds import (
    format_adjustment_sentence,
    format_variable_list,
    list_nonconstant_variables,
)
from bids_app.learn.svm_learner import MAX_VOXEL_PERMUTATIONS, SvmLearner
from bids_app.learn.validation import OUTER_FOLD_COUNT
from bids_app.report.display_names import BlockSpecsByName, format_feature_set_name

CLASSIFICATION_REFERENCES = {
    "Besag 1991": "Besag and Clifford 1991, Biometrika 78:301",
    "Correia 2020": "Correia et al. 2020, Brain Communications 2:fcaa051",
    "Johnson 2007": "Johnson et al. 2007, Biostatistics 8:118",
    "Kononenko 1994": "Kononenko 1994, European Conference on Machine Learning, 171",
    "Li 2019": "Li and Li 2019, Annals of Applied Statistics 13:2389",
}
_ADDITIONAL_SCHEME_PHRASES = {
    "leave-two-out": "by leaving out one person of each group at a time",
    "leave-one-site-out": "by leaving out one site at a time",
    "validation": "in a separate validation set",
}


def _describe_confound_control(
    jobs: list[ClassificationJob], options: ClassificationOptions, has_user_split: bool
) -> Iterator[str]:
    balancing_variables = [
        (job.features.spec.modalities, job.cohort.balancing_variables.loc[job.visits]) for job in jobs
    ]
    job_covariates = [(job.features.spec.modalities, job.cohort.covariates.loc[job.visits]) for job in jobs]
    balanced_names = format_variable_list(balancing_variables, include_age_squared=options.is_weighted)
    if balanced_names and options.is_weighted:
        yield f"Every score was weighted (Li 2019) to balance {balanced_names}."
        if len({tuple(job.cohort.balancing_variables) for job in jobs}) > 1:
            yield "The result of all feature sets together was weighted to balance all of these."
    elif balanced_names and not has_user_split:
        tolerance = options.effective_match_tolerance
        yield f"Groups were matched, to within {tolerance:g} standard deviations, on {balanced_names}."
    yield format_adjustment_sentence(
        "In each training fold, features were adjusted for", job_covariates, include_age_squared=True
    )
    covariate_names = {name for _, variables in job_covariates for name in list_nonconstant_variables(variables)}
    if covariate_names and options.is_weighted:
        yield "That regression had a term for the group, which was not subtracted."
    if "site" in covariate_names and options.is_weighted:
        yield "Each site's location and scale were shrunk across features (Johnson 2007)."


def _describe_learner(
    jobs: list[ClassificationJob], options: ClassificationOptions, blocks: BlockSpecsByName
) -> Iterator[str]:
    learner = jobs[0].learner
    set_names = list(dict.fromkeys(format_feature_set_name(job.features.name, blocks) for job in jobs))
    if isinstance(learner, SvmLearner):
        ranking = "ReliefF (Kononenko 1994)" if options.ranking == "relieff" else "their Fisher ratio"
        kernel = "an RBF" if options.kernel == "rbf" else "a linear"
        classifier = (
            f"{kernel} support vector machine, with features ranked by {ranking}, as in the study of Correia 2020"
        )
        pooling = "the inner folds also chose the feature set"
    else:
        classifier = (
            "a weighted mean of two least-squares support vector machines, one on the features with the highest Fisher "
            "ratio and one on all of them"
        )
        pooling = "the feature sets' decisions were averaged, each weighted by its squared merit in the inner folds"
    yield f"Groups were told apart two at a time, by {classifier}."
    yield f"The feature set{'s were' if len(set_names) > 1 else ' was'} {join_with_and(set_names)}."
    yield f"All fitting was done inside each training fold, and up to {options.inner_folds} inner folds tuned it."
    if len(set_names) > 1:
        yield f"For each pair's headline result, {pooling}."
    repeats = " or ".join(map(str, sorted({job.repeat_count for job in jobs})))
    repeat_noun = "run" if repeats == "1" else "repeats"
    yield (
        f"Balanced accuracy is the mean over {repeats} {repeat_noun} of up to {OUTER_FOLD_COUNT} outer folds, "
        "with a 95% Wilson interval."
    )


def _describe_permutation_test(jobs: list[ClassificationJob], permutation_count: int) -> Iterator[str]:
    strata = " within sites" if any(job.cohort.sites[job.cohort.cv_visits].nunique() > 1 for job in jobs) else ""
    if isinstance(jobs[0].learner, SvmLearner):
        if any(job.features.is_wide for job in jobs):
            permutation_count = min(permutation_count, MAX_VOXEL_PERMUTATIONS)
        yield (
            f"P-values come from {permutation_count:,} permutations of the labels{strata}. Their statistic was the "
            "tested accuracy, which is that of a simpler run of the same classifier, the largest over the feature "
            "sets, and not the reported balanced accuracy."
        )
    else:
        yield (
            f"P-values come from up to {permutation_count:,} Freedman-Lane permutations{strata}, each of which "
            "repeated the whole cross-validation; they were stopped early where p was clearly large (Besag 1991)."
        )
    if len({job.cohort.groups for job in jobs}) > 1:
        yield "They were corrected over the pairs of groups by Holm's method."


def describe_classification_methods(
    jobs: list[ClassificationJob],
    options: ClassificationOptions,
    has_user_split: bool,
    schemes: Collection[str],
    blocks: BlockSpecsByName,
) -> Iterator[str]:
    """Yield the sentences of the methods paragraph. `schemes` names the validation schemes that ran."""
    jobs = [job for job in jobs if len(job.cohort.groups) == 2 and not job.cohort.skip_reason]
    yield from _describe_confound_control(jobs, options, has_user_split)
    yield from _describe_learner(jobs, options, blocks)
    if scheme_phrases := [phrase for scheme, phrase in _ADDITIONAL_SCHEME_PHRASES.items() if scheme in schemes]:
        yield f"Accuracy was also measured {join_with_and(scheme_phrases)}."
    if options.permutations:
        yield from _describe_permutation_test(jobs, options.permutations)
