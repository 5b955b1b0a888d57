"""The normative analysis: its tables, charts, report text and contribution to the saved model."""

from collections.abc import Collection, Mapping
from functools import partial, reduce
from pathlib import Path

import numpy as np
import pandas as pd

from bids_app.core.measures import BlockSpec
from bids_app.core.messages import Message
from bids_app.group.confounds import format_adjustment_sentence, list_nonconstant_variables
from bids_app.group.contract import AnalysisResult, ModelComponents
from bids_app.group.norms import figures
from bids_app.group.norms.centiles import CENTILES, compute_centile_values, select_key_features
from bids_app.group.norms.fitting import FittedNorms, fit_block_norms, group_comparisons_by_visit, list_normative_blocks
from bids_app.group.norms.outliers import build_outlier_table, describe_failed_values
from bids_app.group.study.longitudinal_features import build_page_records
from bids_app.group.study.measurements import StudyFeatures
from bids_app.group.study.study import Study
from bids_app.report.display_names import format_feature_set_name
from bids_app.report.group_page import Finding, ReportSection
from bids_app.stats.norms.distribution import ABNORMAL_Z_THRESHOLD, EXPECTED_ABNORMAL_FRACTION
from bids_app.stats.norms.fitting import OUTLIER_FDR

_CENTILE_AGE_STEP_YEARS = 5
_COLUMN_DESCRIPTIONS = {
    "group": "Each z_ column after it is a z-score against the norms. Nobody's is from norms that they helped to fit",
    "age": "Each centile_ column is for a control of this age, at the largest site, who is average in all else",
    "z_score": "Of a control's value that the norms were fitted without",
    "failed": "1 if chance would give no such value in the whole set; the regional comparison then omits it too",
}
_REFERENCES = {
    "Crawford 2006": "Crawford and Garthwaite 2006, Neuropsychology 20:259",
    "Hosking 1990": "Hosking 1990, Journal of the Royal Statistical Society B 52:105",
    "Motulsky 2006": "Motulsky and Brown 2006, BMC Bioinformatics 7:123",
    "Johnson 2007": "Johnson et al. 2007, Biostatistics 8:118",
}


def _build_centile_table(spec: BlockSpec, fitted_norms: FittedNorms) -> pd.DataFrame:
    """Tabulate each feature's centiles over the controls' age range, or in one row if the norms have no age term."""
    norms = fitted_norms.norms
    if len(norms.knots):
        age_grid = np.arange(0, norms.knots[-1], _CENTILE_AGE_STEP_YEARS).clip(norms.knots[0])
        ages = np.unique(np.append(age_grid, norms.knots[-1]))
    else:
        ages = np.array([np.nan])
    values = compute_centile_values(norms, {"site": norms.largest_site}, ages)
    index = pd.MultiIndex.from_product(
        [[spec.name], fitted_norms.z_scores.columns, ages], names=["features", "feature", "age"]
    )
    columns = [f"centile_{centile:g}" for centile in CENTILES]
    return pd.DataFrame(values.T.reshape(len(index), -1), index, columns).reset_index()


def _build_centile_panels(study: Study, norms_by_block: Mapping[BlockSpec, FittedNorms]) -> list[figures.CentilePanel]:
    """Build a panel for each key feature. A feature's deviation is the largest absolute mean z-score of any group."""
    baseline_groups = {}
    deviations = {}
    for spec, fitted_norms in norms_by_block.items():
        groups = study.records.get_baseline_groups(fitted_norms.z_scores.index)
        baseline_groups[spec] = groups
        deviations[spec] = fitted_norms.z_scores.loc[groups.index].groupby(groups).mean().abs().max()
    return [
        figures.CentilePanel.from_norms(spec, column, norms_by_block[spec], baseline_groups[spec])
        for spec, column in select_key_features(deviations)
    ]


def _compute_abnormal_fractions(z_scores: pd.DataFrame, groups: pd.Series) -> pd.DataFrame:
    """Return each group's `participant_count`, and its fractions of z-scores `below`, `above` and `beyond` ±2."""
    z_scores = z_scores.loc[groups.index]
    masks = {
        "below": z_scores < -ABNORMAL_Z_THRESHOLD,
        "above": z_scores > ABNORMAL_Z_THRESHOLD,
        "observed": z_scores.notna(),
    }
    counts = pd.DataFrame({name: mask.sum(axis=1) for name, mask in masks.items()}).groupby(groups).sum()
    fractions = counts[["below", "above"]].div(counts["observed"], axis=0)
    return fractions.assign(beyond=fractions["below"] + fractions["above"], participant_count=groups.value_counts())


def _build_finding(study: Study, reference_group: str, reference_row: pd.Series) -> Finding:
    """Report the norms' calibration from `reference_row`, a row from `_compute_abnormal_fractions`."""
    detail = ""
    if pd.notna(abnormal_fraction := reference_row["beyond"]):
        detail = (
            f"When its {reference_row['participant_count']:,.0f} people are held out, {abnormal_fraction:.1%} of their "
            f"values lie beyond {ABNORMAL_Z_THRESHOLD} SD, where {EXPECTED_ABNORMAL_FRACTION:.1%} should."
        )
    summary = f"The norms are those of the group {reference_group}"
    if study.control_group:
        return Finding(f"{summary}.", detail, "neutral", "unusual")
    return Finding(f"{summary}, who are not known to be healthy.", detail, "warn", "unusual", is_featured=True)


def _describe_extrapolated_norms(all_norms: Collection[FittedNorms]) -> list[Message]:
    participant_ids = sorted(
        {
            participant_id
            for fitted_norms in all_norms
            for (participant_id, _), age in fitted_norms.covariates.get("age", pd.Series()).items()
            if fitted_norms.norms.is_age_out_of_range(age)
        }
    )
    if not participant_ids:
        return []
    return [
        Message(
            "norms_extrapolated",
            t"Older or younger than every control, so their norms are extrapolated: {participant_ids:list}.",
        )
    ]


def _list_adjusted_covariates(all_norms: Collection[FittedNorms]) -> list[str]:
    """List the covariates that vary among the controls of any block."""
    names = (
        name
        for fitted_norms in all_norms
        for name in list_nonconstant_variables(fitted_norms.covariates.loc[fitted_norms.control_visits])
    )
    return list(dict.fromkeys(names))


def _describe_methods(norms_by_block: Mapping[BlockSpec, FittedNorms], reference_group: str) -> list[str]:
    all_norms = norms_by_block.values()
    control_covariates = [
        (spec.modalities, fitted_norms.covariates.loc[fitted_norms.control_visits])
        for spec, fitted_norms in norms_by_block.items()
    ]
    control_ids = {participant_id for fitted_norms in all_norms for participant_id, _ in fitted_norms.control_visits}
    sentences = [
        f"Norms were fitted to {len(control_ids):,} people of the group {reference_group}, on the logarithm of any "
        "clearly skewed measure, with any remaining skew estimated by L-moments (Hosking 1990).",
        format_adjustment_sentence("They were linear regressions on", control_covariates),
    ]
    if any(fitted_norms.norms.support.has_point_mass.any() for fitted_norms in all_norms):
        sentences.append("Where controls had zeros, their probability was fitted by logistic regression.")
    if outlier_count := sum(np.count_nonzero(fitted_norms.outlier_z_scores) for fitted_norms in all_norms):
        sentences.append(
            f"Outlying values ({outlier_count:,} in all) were omitted, at a false discovery rate of {OUTLIER_FDR:.0%} "
            "in each measure (Motulsky 2006)."
        )
    if any(len(fitted_norms.norms.knots) > 2 for fitted_norms in all_norms):
        sentences.append("Age entered as a natural cubic spline, and each measure's spread followed age too.")
    if "site" in _list_adjusted_covariates(all_norms):
        sentences.append("Each site had a location and a scale, shrunk across measures (Johnson 2007).")
    return [*sentences, "Each z-score has the tail area of the t for one new case (Crawford 2006)."]


def _describe_skipped_blocks(study: Study, specs: Collection[BlockSpec], reference_group: str) -> list[Message]:
    set_names = [format_feature_set_name(spec.name, study.feature_store.block_specs) for spec in specs]
    if not set_names:
        return []
    return [
        Message(
            "norms_too_few_controls",
            t"There are no norms for {set_names:list}: {reference_group} has too few people for these covariates.",
        )
    ]


def run_normative_analysis(study_features: StudyFeatures, results: list[AnalysisResult]) -> AnalysisResult:
    """Fit norms to the control group, or to the study's only group, and score every visit against them.

    `results` are those of the other analyses; the blocks that their model components require get norms too.
    """
    study = study_features.study
    required_specs = [
        spec for result in results if result.model_components for spec in result.model_components.required_blocks
    ]
    specs = list_normative_blocks(study_features, required_specs)
    if not specs:
        return AnalysisResult()
    if not study.control_group and len(study.groups) > 1:
        note = Message(
            "norms_no_control_group", t"There are no norms: no group is recognised as the controls (--control-label)."
        )
        return AnalysisResult(notes=[note])
    reference_group = study.control_group or study.groups[0]
    page_records = build_page_records(study)
    norms_by_block = {
        spec: fitted_norms
        for spec in specs
        if (fitted_norms := fit_block_norms(study, spec, reference_group, page_records))
    }
    notes = _describe_skipped_blocks(study, [spec for spec in specs if spec not in norms_by_block], reference_group)
    if not norms_by_block:
        return AnalysisResult(notes=notes)

    all_norms = norms_by_block.values()
    notes += [note for spec in norms_by_block for note in study.get_norm_covariates(spec.modalities).notes]
    notes += _describe_extrapolated_norms(all_norms)
    outliers = build_outlier_table(norms_by_block)
    notes += describe_failed_values(outliers, study.feature_store.block_specs)
    z_score_tables = [
        fitted_norms.z_scores.add_prefix(f"z_{spec.name}_") for spec, fitted_norms in norms_by_block.items()
    ]
    z_scores = pd.concat(z_score_tables, axis=1).sort_index()
    centile_tables = [_build_centile_table(spec, fitted_norms) for spec, fitted_norms in norms_by_block.items()]
    fractions = _compute_abnormal_fractions(z_scores, study.records.get_baseline_groups(z_scores.index))
    panels = _build_centile_panels(study, norms_by_block)
    context = {
        "abnormal_fractions": fractions.reindex(study.groups).dropna().astype({"participant_count": int}).reset_index(),
        "reference_group": reference_group,
        "z_threshold": ABNORMAL_Z_THRESHOLD,
        "expected_fraction": EXPECTED_ABNORMAL_FRACTION,
        "adjusted_covariates": [name for name in _list_adjusted_covariates(all_norms) if name != "age"],
    }
    return AnalysisResult(
        tables={
            "norms/z_scores": study.records.visits.loc[z_scores.index, ["group"]].join(z_scores).reset_index(),
            "norms/centiles": pd.concat(centile_tables),
            "norms/outliers": outliers,
        },
        column_descriptions=_COLUMN_DESCRIPTIONS,
        figures={"centiles": partial(figures.plot_centile_charts, panels, study.groups)},
        findings=[_build_finding(study, reference_group, fractions.loc[reference_group])],
        section=ReportSection("norms", "Norms", Path(__file__).with_name("section.html"), context),
        methods=_describe_methods(norms_by_block, reference_group),
        references=_REFERENCES,
        notes=notes,
        normative_comparisons=group_comparisons_by_visit(norms_by_block),
        model_components=ModelComponents(
            training_visits=reduce(pd.Index.union, (fitted_norms.control_visits for fitted_norms in all_norms)),
            required_blocks=(),
            norms={spec: fitted_norms.norms for spec, fitted_norms in norms_by_block.items()},
        ),
    )
