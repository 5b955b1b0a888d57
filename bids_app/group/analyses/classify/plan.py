"""Planning of the classify analysis: the selection of feature sets and cohorts."""

from functools import partial

from bids_app.core.errors import DataError
from bids_app.core.messages import Message
from bids_app.group.analyses.classify.analysis import ClassificationOptions
from bids_app.group.analyses.classify.comparisons import ClassificationCohort, build_classification_cohorts
from bids_app.group.analyses.classify.run import run_classification_analysis
from bids_app.group.contract import AnalysisPlan
from bids_app.group.features.sets import FeatureSetVisits
from bids_app.group.permutations import list_permutation_count_notes
from bids_app.group.study.study import Study
from bids_app.report.display_names import format_feature_set_name


def _select_feature_sets(study: Study) -> tuple[list[FeatureSetVisits], list[Message]]:
    """Return the requested or default feature sets that have usable visits, and a note on those that have none."""
    requested_names = study.options.features
    store = study.feature_store
    specs = store.parse_feature_sets(*(requested_names or store.list_default_sets()))
    missing_names = [spec.name for spec in specs if store.get_set_visits(spec).visits.empty]
    if len(missing_names) == len(specs):
        raise DataError(f"there are no usable data for {', '.join(missing_names)}")
    if any(spec.name == "planimetry" and spec.modalities for spec in specs):
        specs += store.parse_feature_sets("mrpi")  # the index in clinical use, for comparison
    set_visits = [candidate for candidate in map(store.get_set_visits, dict.fromkeys(specs)) if len(candidate.visits)]
    # A study without scans is expected to lack the default imaging sets.
    if not missing_names or not (requested_names or study.records.derivatives.statuses):
        return set_visits, []
    missing_sets = "; ".join(format_feature_set_name(name, store.block_specs) for name in missing_names)
    return set_visits, [Message("feature_sets_without_data", t"Skipped for lack of data: {missing_sets}.")]


def _describe_cohort(cohort: ClassificationCohort) -> str:
    cv_counts = cohort.labels[cohort.cv_visits].value_counts()
    eligible_counts = cohort.labels.value_counts()
    counts = ", ".join(f"{group} {cv_counts.get(group, 0)} of {eligible_counts[group]}" for group in cohort.groups)
    return f"{cohort.features.name}: {counts}"


def plan_classification_analysis(study: Study, options: ClassificationOptions) -> AnalysisPlan:
    """Select the feature sets and balance the cohorts. Raise `DataError` if no feature set has usable data."""
    set_visits, feature_set_notes = _select_feature_sets(study)
    cohorts, notes = build_classification_cohorts(study, set_visits, options)
    runnable_cohorts = [cohort for cohort in cohorts if not cohort.skip_reason]
    pairs = {cohort.groups for cohort in runnable_cohorts if len(cohort.groups) == 2}
    notes += list_permutation_count_notes("classification", options.permutations, len(pairs))
    return AnalysisPlan(
        run=partial(run_classification_analysis, set_visits, cohorts, options) if runnable_cohorts else None,
        blocks=[block for feature_set in set_visits for block in feature_set.spec.blocks],
        validation_participants=frozenset(
            participant_id
            for cohort in runnable_cohorts
            if cohort.has_validation_set
            for participant_id, _ in cohort.validation_visits
        ),
        notes=[*feature_set_notes, *notes],
        steps=[_describe_cohort(cohort) for cohort in runnable_cohorts],
    )
