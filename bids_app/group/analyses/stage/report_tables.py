"""The tables and captions of the report's staging section."""

from dataclasses import dataclass

import pandas as pd

from bids_app.group.analyses.stage.findings import CONCLUSION_TEXTS, ConclusionText
from bids_app.group.analyses.stage.locations import locate_biomarker
from bids_app.group.analyses.stage.results import GroupStagingResult
from bids_app.group.study.study import Study
from bids_app.group.summary.table_one import TableOne, build_table_one
from bids_app.report import display_names

_MAX_EVENTS_PER_FIGURE = 25  # more would not fit a printed page
_REGRESSION_DISPLAY_NAMES = {"baseline": "baseline visits", "mixed": "all visits, mixed model"}


def build_staging_summary(stagings: list[GroupStagingResult]) -> pd.DataFrame:
    """Return one row per group, with its verdict and every statistic that the verdict's reason can cite."""
    rows = []
    for staging in stagings:
        assessment = staging.assessment
        conclusion_text = CONCLUSION_TEXTS[staging.assessment.verdict]
        row = {
            "verdict": conclusion_text.badge,
            "tone": conclusion_text.style,
            "group": staging.group,
            "patients": assessment.patients,
        }
        row |= {"events": len(staging.model.order), "range_width": assessment.range_width}
        for name, test in (("p_order", assessment.order), ("p_subtypes", assessment.split.test)):
            row |= {name: test.p_value, f"{name}_is_bound": test.is_bound}
        for table_name in ("accuracy", "sign_test"):
            row |= next(iter(staging.tables[table_name].to_dict("records")), {})
        rows.append(row)
    return pd.DataFrame(rows)


@dataclass(frozen=True, eq=False)
class StagingReportView:
    """One group's staging, as section.html displays it."""

    staging: GroupStagingResult
    group_number: int  # from 1, among the staged groups
    study: Study

    @property
    def anchor(self) -> str:
        """The HTML id of the group's table of events."""
        return f"events-{self.group_number}"

    @property
    def report_text(self) -> ConclusionText:
        return CONCLUSION_TEXTS[self.staging.assessment.verdict]

    def split_events_by_figure(self) -> dict[str, pd.DataFrame]:
        """Split the events among brain figures, keyed by figure name. The result is empty if no event has a region."""
        events = self.staging.events
        if not any(locate_biomarker(biomarker, self.staging.features) for biomarker in events["biomarker"]):
            return {}
        events_by_figure = events.groupby((events["position"] - 1) // _MAX_EVENTS_PER_FIGURE + 1)
        return {
            f"sequence{number if number > 1 else ''}_{self.staging.group}": rows for number, rows in events_by_figure
        }

    def build_patient_table(self) -> pd.DataFrame:
        """Return the group's visits, sorted by participant and time. An unstaged visit has a missing `stage`."""
        rows = self.staging.tables["stages"]
        rows = rows[rows["group"] == self.staging.group]
        return rows.sort_values(["participant_id", "order"]).assign(events=len(self.staging.model.order))

    def format_stages_caption(self) -> str:
        """Format the caption of `plot_stage_distribution`, for the panels that it draws."""
        follow_up = self.staging.tables["follow_up"]
        sentences = [self.report_text.stage_caption]
        sentences.append("The model was fitted to these people, so they lie further apart than new ones would.")
        if len(follow_up):
            sentences.append("A later visit above the diagonal has a higher stage than at baseline.")
            if follow_up["scanner_switched"].any():
                sentences.append("The visits marked by triangles had another scanner, protocol or site.")
        if self.staging.score_columns:
            sentences.append("Scores are from all visits, and any line is fitted to the baseline ones.")
        if len(follow_up) or self.staging.score_columns:
            sentences.append("Dots are shifted a little, so that they do not hide each other.")
        return " ".join(sentences)

    def build_annual_change_table(self) -> pd.DataFrame:
        rows = self.staging.tables["yearly_change"]
        labels = self.staging.events.set_index("biomarker")["label"]
        return rows.assign(label=rows["measure"].map(labels).fillna("stage"))

    def build_associations_table(self) -> pd.DataFrame:
        rows = self.staging.tables["associations"]
        return rows.assign(
            variable=rows["variable"].map(display_names.format_variable_name),
            model=rows["model"].map(_REGRESSION_DISPLAY_NAMES),
        )

    def build_demographics_table(self) -> TableOne:
        variables = self.staging.baseline_variables
        study = self.study
        groups = study.records.visits.loc[variables.index, "group"]
        return build_table_one(
            variables, groups, self.staging.tables["demographics"], study.groups, study.records.metadata_table.columns
        )
