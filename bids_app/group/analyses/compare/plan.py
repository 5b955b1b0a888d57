"""Planning of the compare analysis: the blocks in which each pair of groups can be compared."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations

from bids_app.core.formatting import format_truncated_list
from bids_app.core.messages import Message
from bids_app.core.options import RunOptions
from bids_app.group.analyses.compare.run import run_comparison_analysis
from bids_app.group.confounds import (
    SkippedComparison,
    describe_modalities,
    get_overlap_skip_reason,
    get_regression_skip_reason,
    merge_skip_notes,
)
from bids_app.group.contract import AnalysisPlan
from bids_app.group.regional_samples import (
    RegionalSample,
    build_regional_samples,
    describe_duplicate_columns,
    list_comparison_blocks,
)
from bids_app.group.study.study import Study
from bids_app.report.display_names import format_variable_name


def _get_skip_reason(study: Study, pair: tuple[str, str], sample: RegionalSample) -> Message | None:
    """Return why `pair` cannot be compared in `sample`. The variables of `--match-on` count as confounds too."""
    match_variables = study.resolve_variables(study.options.match_on, (), sample.spec.modalities).table
    if reason := get_regression_skip_reason(pair, sample.groups, sample.covariates):
        return reason
    return get_overlap_skip_reason(match_variables.loc[sample.groups.index], sample.groups)


def _iter_covariate_notes(study: Study, sample: RegionalSample) -> Iterator[Message]:
    """Yield the notes on the covariates of `sample`, and one for each covariate with imputed values."""
    yield from study.get_covariates(sample.spec.modalities).notes
    for name, column in sample.covariates.items():
        if participant_ids := list(column.index[column.isna()].unique(0)):
            variable_name = format_variable_name(str(name))
            yield Message(
                "comparison_covariate_imputed",
                t"In the regional comparison, their group's mean stands in for the {variable_name} of "
                t"{participant_ids:list}.",
            )


def plan_comparison_analysis(study: Study, _options: RunOptions) -> AnalysisPlan:
    """Select the regional blocks for each pair of groups, and the clinical scores to correlate."""
    specs = list_comparison_blocks(study)
    if not specs:
        note = Message(
            "comparison_without_features", t"The regional comparison was skipped: there are no regional features."
        )
        return AnalysisPlan(notes=[note])
    samples = build_regional_samples(study, specs)
    specs_by_pair = {}
    skipped: list[SkippedComparison] = []
    steps = []
    for pair in combinations(study.groups, 2):
        testable_samples = []
        for sample in samples:
            if reason := _get_skip_reason(study, pair, sample.select_groups(*pair)):
                source = describe_modalities(sample.spec.modalities) if sample.spec.modality else sample.spec.name
                skipped.append((pair, source, reason))
            else:
                testable_samples.append(sample)
        if testable_samples:
            specs_by_pair[pair] = {sample.spec for sample in testable_samples}
            measure_count = sum(sample.values.shape[1] for sample in testable_samples)
            steps.append(f"{' and '.join(pair)} are compared in {measure_count} regional measures.")
    notes = merge_skip_notes(skipped, "compared")
    if score_names := format_truncated_list(samples[0].clinical_scores):
        steps.append(f"The regional measures are correlated with {score_names} within each group.")
    if len(study.groups) < 2:
        notes.append(Message("comparison_with_one_group", t"No groups were compared, since the study has only one."))
    if not steps:
        return AnalysisPlan(blocks=specs, notes=notes)
    notes += describe_duplicate_columns(study, specs, samples)
    notes += [note for sample in samples for note in _iter_covariate_notes(study, sample)]
    run = partial(run_comparison_analysis, specs, specs_by_pair)
    return AnalysisPlan(run=run, blocks=specs, notes=notes, steps=steps)
