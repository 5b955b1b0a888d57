"""The compare analysis: regional differences between groups, and correlations with clinical scores in each."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from bids_app.core.measures import BlockSpec
from bids_app.core.messages import Message
from bids_app.group.analyses.compare import figures, findings
from bids_app.group.contract import PAIR_COLUMNS, AnalysisResult
from bids_app.group.norms.fitting import mask_failed_control_values
from bids_app.group.regional_samples import RegionalSample, build_regional_samples
from bids_app.group.study.measurements import StudyFeatures
from bids_app.report import display_names
from bids_app.report.canvas import assign_group_colours
from bids_app.report.group_page import FigureFactory, ReportSection
from bids_app.stats.effects import compute_partial_correlations, compute_q_values, estimate_group_effects

_STRIP_PLOT_COUNT = 6  # measures per pair
_FEATURE_COLUMNS = ["features", "feature"]
_EFFECT_SIZE_COLUMNS = ["difference", "percent", "d", "ci_low", "ci_high", "auc"]
_EFFECT_COLUMNS = [*_FEATURE_COLUMNS, *PAIR_COLUMNS, "n_a", "n_b", *_EFFECT_SIZE_COLUMNS, "p_value", "q_value"]
_ASSOCIATION_COLUMNS = [*_FEATURE_COLUMNS, "group", "score", "n", "r", "ci_low", "ci_high", "p_value", "q_value"]


def _build_test_family(
    tables: Mapping[RegionalSample, pd.DataFrame], leading_columns: list[str], **key_cells: str
) -> pd.DataFrame:
    """Concatenate `tables` into one family of tests, add its q-values, and sort it by p-value."""
    labelled_tables = [
        table.assign(features=sample.spec.name, feature=sample.values.columns) for sample, table in tables.items()
    ]
    table = pd.concat(labelled_tables, ignore_index=True).assign(**key_cells)
    table["q_value"] = compute_q_values(table["p_value"].to_numpy(float))
    columns = [*leading_columns, *table.columns.drop(leading_columns)]
    return table[columns].sort_values("p_value", kind="stable", ignore_index=True)


def _compare_pair(
    pair: tuple[str, str], samples: list[RegionalSample], blocks: display_names.BlockSpecsByName
) -> tuple[pd.DataFrame, list[figures.StripPlotData]]:
    """Return the effects of `pair`, and the adjusted values of its most significant measures."""
    tables = {}
    adjusted_values = {}
    for sample in samples:
        is_group_b = (sample.groups == pair[1]).to_numpy()
        tables[sample], adjusted_values[sample] = estimate_group_effects(
            sample.values.to_numpy(), is_group_b, sample.encode_covariates()
        )
    effects = _build_test_family(tables, _EFFECT_COLUMNS, group_a=pair[0], group_b=pair[1])
    samples_by_name = {sample.spec.name: sample for sample in samples}
    strip_plots = []
    for name, feature in effects.dropna(subset="p_value").head(_STRIP_PLOT_COUNT)[_FEATURE_COLUMNS].to_numpy():
        sample = samples_by_name[name]
        values = adjusted_values[sample][:, sample.values.columns.get_loc(feature)]
        values_by_group = {group: values[(sample.groups == group).to_numpy()] for group in pair}
        label = display_names.format_feature_name(feature, name, blocks, include_unit=True, include_source=True)
        strip_plots.append(figures.StripPlotData(label, values_by_group))
    return effects, strip_plots


def _correlate_score(group: str, score: str, samples: list[RegionalSample]) -> pd.DataFrame:
    """Return the partial correlations of `score` with the measures of `samples`, which hold only `group`."""
    tables = {
        sample: compute_partial_correlations(
            sample.values.to_numpy(), sample.clinical_scores[score].to_numpy(), sample.encode_covariates(score)
        )
        for sample in samples
        if score in sample.clinical_scores and len(sample.groups)
    }
    if not tables:
        return pd.DataFrame(columns=_ASSOCIATION_COLUMNS)
    return _build_test_family(tables, _ASSOCIATION_COLUMNS, group=group, score=score)


def run_comparison_analysis(
    specs: list[BlockSpec], specs_by_pair: Mapping[tuple[str, str], Collection[BlockSpec]], measurements: StudyFeatures
) -> AnalysisResult:
    """Compare each pair in its blocks of `specs_by_pair`, and correlate all `specs` with the clinical scores."""
    study = measurements.study
    samples = [
        replace(sample, values=mask_failed_control_values(study, sample.spec, sample.values))
        for sample in build_regional_samples(study, specs)
    ]
    blocks = study.feature_store.block_specs
    notes = []
    effects = []
    figure_factories = dict[str, FigureFactory]()
    for pair, pair_specs in specs_by_pair.items():
        pair_samples = [sample.select_groups(*pair) for sample in samples if sample.spec in pair_specs]
        table, strip_plots = _compare_pair(pair, pair_samples, blocks)
        notes += findings.describe_untested_measures(table, blocks)
        if strip_plots:
            effects.append(table)
            figure_factories["effects_{}_{}".format(*pair)] = partial(
                figures.plot_effect_sizes, findings.select_top_rows(table, blocks)
            )
            figure_factories["dots_{}_{}".format(*pair)] = partial(
                figures.plot_participant_values, strip_plots, assign_group_colours(study.groups)
            )

    associations = []
    for score in dict.fromkeys(name for sample in samples for name in sample.clinical_scores):
        for group in study.groups:
            table = _correlate_score(group, score, [sample.select_groups(group) for sample in samples])
            if table["p_value"].notna().any():
                associations.append(table)
            elif table["n"].any():
                notes.append(
                    Message(
                        "correlations_not_tested",
                        t"Correlations with {score} were not tested in {group}: too few have it for these covariates, "
                        t"or it does not vary.",
                    )
                )

    families = {"effects": effects, "associations": associations}
    tables = {name: pd.concat(parts, ignore_index=True) for name, parts in families.items() if parts}
    if not tables:
        return AnalysisResult(notes=notes)
    covariates = [(sample.spec.modalities, sample.covariates) for sample in samples]
    summaries = {name: findings.summarise_test_families(parts, blocks) for name, parts in families.items()}
    return AnalysisResult(
        tables={f"comparison/{name}": table for name, table in tables.items()},
        column_descriptions=findings.COMPARISON_COLUMN_DESCRIPTIONS,
        figures=figure_factories,
        findings=findings.build_comparison_findings(summaries["effects"], summaries["associations"]),
        pair_results=findings.build_comparison_pair_results(summaries["effects"]),
        section=ReportSection(
            "comparison",
            "What differs",
            Path(__file__).with_name("section.html"),
            {**families, "summaries": summaries, "select_top_rows": findings.select_top_rows},
        ),
        methods=list(findings.describe_comparison_methods(tables, covariates)),
        references=findings.COMPARISON_REFERENCES,
        notes=notes,
    )
