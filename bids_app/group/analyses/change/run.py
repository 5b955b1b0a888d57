"""Entry points of the change analysis: rates, their differences between groups, and trial sample sizes."""

from collections.abc import Iterable
from functools import partial
from itertools import combinations
from pathlib import Path
from string.templatelib import Template

import pandas as pd

from bids_app.core.measures import BlockSpec
from bids_app.core.messages import Message
from bids_app.group.analyses.change import figures, findings, report_tables
from bids_app.group.analyses.change.analysis import ChangeOptions
from bids_app.group.analyses.change.fitting import GroupRateFit, build_rate_differences_table, build_rates_table
from bids_app.group.analyses.change.sample_size import build_endpoint_tables, build_sample_size_table
from bids_app.group.analyses.change.sources import collect_longitudinal_sources
from bids_app.group.analyses.change.visits import check_time_resolution
from bids_app.group.contract import AnalysisPlan, AnalysisResult
from bids_app.group.regional_samples import list_comparison_blocks
from bids_app.group.study.measurements import StudyFeatures
from bids_app.group.study.registered_changes import select_longitudinal_visits
from bids_app.group.study.study import Study
from bids_app.report.canvas import assign_group_colours
from bids_app.report.display_names import BlockSpecsByName, add_feature_labels
from bids_app.report.group_page import FigureFactory, Finding, ReportSection
from bids_app.stats.rates import MIN_FOLLOW_UP_PARTICIPANTS

_SECTION_TEMPLATE = Path(__file__).with_name("section.html")


def _drop_empty_tables(tables: Iterable[pd.DataFrame]) -> list[pd.DataFrame]:
    return [table for table in tables if len(table)]


def _build_trial_outputs(
    fits: dict[str, GroupRateFit], control_group: str | None, options: ChangeOptions, blocks: BlockSpecsByName
) -> tuple[dict[str, list[pd.DataFrame]], list[report_tables.TrialReportView]]:
    """Return the parts of each output table by its name, and a view of each patient group that has sample sizes."""
    tables: dict[str, list[pd.DataFrame]] = {"sample_sizes": [], "outcomes": [], "outcome_weights": []}
    trials: list[report_tables.TrialReportView] = []
    control_fit = fits.get(control_group or "")
    for group, fit in fits.items():
        is_control = group == control_group
        sample_sizes = build_sample_size_table(fit, None if is_control else control_fit, options)
        tables["sample_sizes"].append(sample_sizes)
        if is_control or sample_sizes.empty:
            continue
        endpoints, weights = build_endpoint_tables(fit, options)
        tables["outcomes"].append(endpoints)
        tables["outcome_weights"].append(weights)
        trials.append(
            report_tables.TrialReportView(
                group=group,
                anchor=f"trial-{len(trials) + 1}",
                ranking=report_tables.format_sample_size_ranking(add_feature_labels(sample_sizes, blocks)),
                endpoints=report_tables.format_endpoint_table(add_feature_labels(endpoints, blocks)),
            )
        )
    return tables, trials


def _build_rate_findings(
    top_rates: pd.DataFrame, top_differences: pd.DataFrame, control_group: str | None
) -> list[Finding]:
    # Feature the most significant change in any patient group, or that of the controls if there is no such group.
    ranking = top_rates.assign(is_control=top_rates["group"] == control_group).sort_values(["is_control", "q_value"])
    return [
        *(findings.build_rate_finding(row, index == ranking.index[0]) for index, row in top_rates.iterrows()),
        *(findings.build_rate_difference_finding(row) for _, row in top_differences.iterrows()),
    ]


def run_change_analysis(
    specs: list[BlockSpec], groups: list[str], options: ChangeOptions, measurements: StudyFeatures
) -> AnalysisResult:
    """Estimate the rates of `groups` in the blocks `specs`, compare them, and size trials."""
    study = measurements.study
    blocks = study.feature_store.block_specs
    sources, _ = collect_longitudinal_sources(study, specs, options.keep_scanner_changes)
    baseline_groups = study.records.get_baseline_groups(study.records.visits.index).droplevel(1)
    fits = {
        group: GroupRateFit.from_sources(group, baseline_groups.index[baseline_groups == group], sources)
        for group in groups
    }
    notes = [note for fit in fits.values() for note in findings.describe_unfitted_measures(fit, blocks)]
    fits = {group: fit for group, fit in fits.items() if fit.rates["rate"].notna().any()}
    if not fits:
        return AnalysisResult(notes=notes)

    rates = [build_rates_table(fit) for fit in fits.values()]
    differences = _drop_empty_tables(build_rate_differences_table(*pair) for pair in combinations(rates, 2))
    trial_tables, trials = _build_trial_outputs(fits, study.control_group, options, blocks)
    tables = {
        name: pd.concat(non_empty_tables, ignore_index=True)
        for name, group_tables in {"rates": rates, "differences": differences, **trial_tables}.items()
        if (non_empty_tables := _drop_empty_tables(group_tables))
    }

    measure_indices = report_tables.select_report_measures(rates)
    labelled_rates = [add_feature_labels(table, blocks) for table in rates]
    labelled_differences = [add_feature_labels(table, blocks) for table in differences]
    top_rates = report_tables.summarise_rate_tests(labelled_rates, "rate")
    top_differences = report_tables.summarise_rate_tests(labelled_differences, "difference")
    panels = report_tables.build_trajectory_panels(list(fits.values()), measure_indices, blocks)
    figure_factories: dict[str, FigureFactory] = {
        "change_courses": partial(figures.plot_trajectories, panels, assign_group_colours(study.groups))
    }
    all_findings = _build_rate_findings(top_rates, top_differences, study.control_group)
    for trial in trials:
        group = trial.group
        figure_factories[f"change_trial_{group}"] = partial(
            figures.plot_sample_sizes, trial.ranking, trial.design_endpoints
        )
        if trial.endpoints.empty:
            notes.append(
                Message(
                    "change_without_endpoint",
                    t"No outcome was chosen for {group}, since too few participants have the same measures to "
                    t"cross-validate.",
                )
            )
        else:
            all_findings.append(
                findings.build_trial_finding(trial.endpoints, study.control_group in fits, trial.anchor)
            )

    context = {
        "top_rates": top_rates,
        "top_differences": top_differences,
        "rates": report_tables.build_rates_by_group_table(labelled_rates, measure_indices),
        "differences": [report_tables.format_rate_differences_table(table) for table in labelled_differences],
        "trials": trials,
    }
    has_scanner_changes = any(source.visits["scanner_segment"].any() for source in sources)
    return AnalysisResult(
        tables={f"change/{name}": table for name, table in tables.items()},
        column_descriptions=findings.CHANGE_COLUMN_DESCRIPTIONS,
        figures=figure_factories,
        findings=all_findings,
        section=ReportSection("change", "Change over time", _SECTION_TEMPLATE, context),
        methods=list(findings.describe_change_methods(tables, options, has_scanner_changes)),
        references=findings.CHANGE_REFERENCES,
        notes=notes,
    )


def _build_skipped_plan(code: str, reason: Template) -> AnalysisPlan:
    return AnalysisPlan(notes=[Message(code, t"Change over time was not analysed: " + reason)])


def plan_change_analysis(study: Study, options: ChangeOptions) -> AnalysisPlan:
    """Plan the rates of each group that has `MIN_FOLLOW_UP_PARTICIPANTS` with follow-up in some source."""
    longitudinal_visits = select_longitudinal_visits(study.records.visits.index)
    if longitudinal_visits.empty:
        return _build_skipped_plan("change_without_follow_up", t"no participant has more than one visit.")
    if not study.records.visits.loc[longitudinal_visits, "years"].any():
        if rejections := study.visit_times.describe_rejections(longitudinal_visits):
            plan = _build_skipped_plan("change_without_plausible_times", t"no follow-up has usable times.")
            return AnalysisPlan(notes=[*rejections, *plan.notes])
        return _build_skipped_plan(
            "change_without_visit_times",
            t"the times between visits are unknown. Give each visit its acq_time or days_from_baseline.",
        )
    specs = list_comparison_blocks(study)
    if not specs:
        return _build_skipped_plan("change_without_features", t"there are no regional features.")

    sources, notes = collect_longitudinal_sources(study, specs, options.keep_scanner_changes)
    groups = []
    steps = []
    for group in study.groups:
        follow_up_counts = {source: source.count_participants_with_follow_up(group) for source in sources}
        if not any(follow_up_counts.values()):
            notes.append(
                Message(
                    "change_group_without_follow_up",
                    t"{group} has no follow-up that can be used, so it has no rates of change.",
                )
            )
            continue
        for source, participant_count in follow_up_counts.items():
            if participant_count >= MIN_FOLLOW_UP_PARTICIPANTS:
                groups.append(group)
                steps.append(f"Yearly rates in {source.title} are fitted to {participant_count} people of {group}.")
            else:
                notes.append(
                    Message(
                        "change_group_too_small",
                        t"{group} has no rates of change in {source.title}: they need {MIN_FOLLOW_UP_PARTICIPANTS} "
                        t"participants with follow-up, and it has {participant_count}.",
                    )
                )
    if not steps:
        return AnalysisPlan(notes=notes)
    notes += check_time_resolution(study)
    run = partial(run_change_analysis, specs, list(dict.fromkeys(groups)), options)
    return AnalysisPlan(run=run, blocks=specs, notes=notes, steps=steps)
