"""The prediction sheet, a printable one-page summary of one visit on the participant's page."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from markupsafe import Markup

from bids_app import __version__
from bids_app.dataset.quality import QcRule, add_outer_smoothness
from bids_app.group.component import ComponentScore, SheetContext, SheetPart, VisitDiagnosis
from bids_app.group.norms.centile_chart import CentileChartGeometry
from bids_app.group.norms.reference_ranges import rank_reference_rows
from bids_app.group.prediction.model import SavedModel
from bids_app.group.prediction.scoring import PredictionResult
from bids_app.group.prediction.visit_warnings import format_visit_warning
from bids_app.report import display_names
from bids_app.report.group_summary import ReferenceRangeRow
from bids_app.report.participant_page import PredictionFragments
from bids_app.report.qc_status import ScanQcSummary, describe_study_qc
from bids_app.report.rendering import render_template_file
from bids_app.stats.norms.distribution import ABNORMAL_Z_THRESHOLD, EXPECTED_ABNORMAL_FRACTION

_MAX_ABNORMAL_ROWS = 6
_UNSCORED_TEXT = "not scored"
_TEMPLATE_DIRECTORY = Path(__file__).parent


def summarise_model_qc(
    scans: pd.DataFrame, rules: list[QcRule], diagnosis: VisitDiagnosis | None
) -> list[ScanQcSummary]:
    """Summarise the QC status under the model's `rules` of each successfully measured row of one visit's `scans`."""
    summaries = []
    for scan in add_outer_smoothness(scans[scans["failure"].isna()]).to_dict("records"):
        usage = "It was judged by the limits of the model's study"
        if diagnosis:
            usage += ", and was used" if scan["modality"] in diagnosis.modalities else ", and was not used"
            usage += " for the probabilities"
        reasons = describe_study_qc(scan, rules)
        if scan["is_overridden"]:
            reasons.append(f"The verdict was {scan['reason']}.")
        if scan["qc"] == "excluded":
            reasons.append("Any stage or z-score that rests on it is given all the same.")
        summaries.append(ScanQcSummary(scan["session_id"], scan["modality"], scan["qc"], f"{usage}.", reasons))
    return summaries


@dataclass(frozen=True)
class PredictionHeader:
    """The formatted fields at the top of a sheet."""

    session: str
    age: str
    sex: str
    scan_date: str | None
    prediction_date: str
    model_name: str  # with its fingerprint


@dataclass(frozen=True, eq=False)
class VisitPredictionView:
    """The content of one visit's sheet and detail section, for the templates."""

    header: PredictionHeader
    prediction: PredictionResult
    model: SavedModel
    qc_summaries: Sequence[ScanQcSummary]  # of the visit's scans, under the model's QC rules

    @cached_property
    def _parts(self) -> list[tuple[ComponentScore, SheetPart]]:
        context = SheetContext(model=self.model.context, diagnosis=self.prediction.diagnosis)
        scores = self.prediction.component_scores
        return [(score, score.build_sheet_part(context)) for score in scores if score.build_sheet_part]

    @property
    def component_summaries(self) -> dict[str, Markup]:
        """The components' content on the printed page, by heading."""
        summaries: dict[str, Markup] = {}
        for heading in dict.fromkeys(part.heading for _, part in self._parts):
            parts = [part for _, part in self._parts if part.heading == heading]
            if summary := Markup().join(part.summary for part in parts).strip():
                summaries[heading] = summary
            elif parts[0].placeholder:
                summaries[heading] = Markup("<p>{}</p>").format(parts[0].placeholder)
        return summaries

    @property
    def component_details(self) -> list[Markup]:
        return [part.details for _, part in self._parts if part.details.strip()]

    @cached_property
    def abnormal_counts(self) -> tuple[int, int, str]:
        """The numbers of abnormal z-scores and of all z-scores, and a clause on the count that controls have."""
        z_scores = {comparison.spec.name: comparison.z_scores for comparison in self.prediction.comparisons}
        abnormal_count = sum(int((np.abs(scores) > ABNORMAL_Z_THRESHOLD).sum()) for scores in z_scores.values())
        value_counts = {name: int(np.isfinite(scores).sum()) for name, scores in z_scores.items()}
        value_count = sum(value_counts.values())
        expected_text = f"chance gives about {round(EXPECTED_ABNORMAL_FRACTION * value_count)} on average"
        if (max_count := self.model.compute_max_healthy_count(value_counts)) is not None:
            reference_group = "controls" if self.model.control_group else "the study's participants"
            expected_text = f"95% of {reference_group} have 0 to {max_count}"
        return abnormal_count, value_count, expected_text

    @property
    def result_text(self) -> str:
        """The result in one line: the diagnosis if there is one, and otherwise the phrases of all components."""
        leading_parts = [part for score, part in self._parts if score.diagnosis or not self.prediction.diagnosis]
        phrases = [phrase for part in leading_parts for phrase in part.headline_phrases]
        abnormal_count, value_count, expected_text = self.abnormal_counts
        if not phrases and self.model.is_norms_only and value_count:
            return (
                f"{abnormal_count} of {value_count} values lie beyond {ABNORMAL_Z_THRESHOLD} SD of the norms, "
                f"where {expected_text}"
            )
        return "; ".join(phrases) or _UNSCORED_TEXT

    @property
    def headline(self) -> str:
        return f"{self.header.session} {self.result_text}".strip()

    @cached_property
    def caveats(self) -> list[str]:
        """The caveats about the result, the visit's data, the components in use and the training study, in order."""
        warnings = (
            format_visit_warning(warning, self.model.context.block_specs) for warning in self.prediction.warnings
        )
        return [
            *(str(caveat) for _, part in self._parts for caveat in part.result_caveats),
            *(f"{display_names.to_upper_first(warning)}." for warning in warnings),
            *(str(caveat) for _, part in self._parts for caveat in part.model_caveats),
            *map(str, self.model.list_study_caveats()),
        ]

    @property
    def is_uncertain(self) -> bool:
        if self.prediction.warnings or self.result_text == _UNSCORED_TEXT:
            return True
        return any(part.is_uncertain for _, part in self._parts)

    def list_abnormal_rows(self) -> list[ReferenceRangeRow]:
        """Return the most extreme of the values that lie outside their reference range."""
        return rank_reference_rows(self.prediction.comparisons, _MAX_ABNORMAL_ROWS, ABNORMAL_Z_THRESHOLD)

    def list_reference_rows(self) -> list[ReferenceRangeRow]:
        """Return every value with its reference range, the most extreme first."""
        return rank_reference_rows(self.prediction.comparisons)


def _render_details(view: VisitPredictionView) -> Markup:
    charts = [
        render_template_file(_TEMPLATE_DIRECTORY / "centile_chart.html", chart=CentileChartGeometry.from_point(point))
        for point in view.prediction.chart_points
    ]
    return render_template_file(_TEMPLATE_DIRECTORY / "details.html", view=view, charts=charts)


def render_prediction_fragments(
    participant_id: str, views: Sequence[VisitPredictionView], is_simulated: bool
) -> PredictionFragments:
    """Render the parts of the page of `participant_id` that show `views`, one for each visit."""
    content = {"participant_id": participant_id, "version": __version__, "is_simulated": is_simulated}
    sheets = [render_template_file(_TEMPLATE_DIRECTORY / "sheet.html", view=view, **content) for view in views]
    return PredictionFragments(
        sheets=Markup("\n").join(sheets),
        details=Markup("\n").join(map(_render_details, views)),
        script=render_template_file(_TEMPLATE_DIRECTORY / "sheet.js"),
        qc_summaries=[summary for view in views for summary in view.qc_summaries],
    )


def render_prediction_links(previous_id: str | None, next_id: str | None) -> Markup:
    """Render the links from a participant's page to predictions.html and to the adjacent participants' pages."""
    return render_template_file(_TEMPLATE_DIRECTORY / "links.html", previous_id=previous_id, next_id=next_id)
