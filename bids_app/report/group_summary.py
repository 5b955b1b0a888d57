"""A group analysis's results for one participant's page, which are stored in `group/<name>/people`."""

from dataclasses import dataclass

from bids_app.report.display_names import to_upper_first
from bids_app.report.qc_status import ScanQcSummary

_MAX_BAR_Z = 6  # the absolute z-score at either end of the range bar


@dataclass(frozen=True)
class ReferenceRangeRow:
    """One formatted value with the reference range of controls who have the participant's covariates."""

    name: str  # with its unit
    phrase: str  # the name for use in a sentence
    unit: str
    value: str
    reference_range: str
    z_score: float
    deviation_text: str  # such as "much smaller"; empty within the reference range

    @property
    def sentence_subject(self) -> str:
        """`phrase` at the start of a sentence. A user's column, whose phrase is its name, keeps its case."""
        return self.phrase if self.phrase == self.name else to_upper_first(self.phrase)

    @property
    def bar_position_percent(self) -> float:
        """The value's position along the range bar, whose middle third is the reference range."""
        return round(50 + 50 * min(max(self.z_score / _MAX_BAR_Z, -1), 1), 1)


@dataclass(frozen=True)
class ParticipantGroupSummary:
    """The QC results, reference ranges and navigation links that one analysis adds to a participant's page."""

    input_digest: str  # of the participant's scans when the analysis ran
    qc_summaries: list[ScanQcSummary]
    reference_rows: dict[str, list[ReferenceRangeRow]]  # by session
    has_controls: bool  # if False, the reference ranges come from the study's only group
    previous_participant: str | None  # in label order, among participants who have a page
    next_participant: str | None
    change_digest: str | None = None  # of the longitudinal volumes in `reference_rows`, if the participant had any
