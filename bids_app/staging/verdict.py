"""The decision on whether a group's fitted order is evidence of a sequence of events."""

from dataclasses import asdict, dataclass
from typing import Literal

import numpy as np

from bids_app.core.messages import Message
from bids_app.staging.evidence import SKIPPED_TEST, STRONG_LOG_BAYES_FACTOR, BayesFactorTest, compute_order_evidence
from bids_app.staging.model import BiomarkerSample
from bids_app.staging.selection import (
    NO_SIGNIFICANT_BIOMARKER_MESSAGE,
    drop_sparse_patients,
    rank_significant_biomarkers,
)
from bids_app.staging.split import MIN_PATIENTS_PER_PATH, SplitAssessment
from bids_app.stats.metrics import ALPHA

SequenceConclusion = Literal["sequence", "uncertain", "no-sequence", "subtypes"]

MAX_POSITION_RANGE_WIDTH = 0.6  # mean interval width as a fraction of the sequence; a random order gives about 0.9


@dataclass(frozen=True)
class SequenceAssessment:
    """A verdict with its evidence. The statistics of a test that was not run are NaN."""

    verdict: SequenceConclusion
    reason: Message
    patients: int  # the number tested, who have at least half of the biomarkers
    order: BayesFactorTest  # one order, against proportional change of all biomarkers
    split: SplitAssessment  # two orders, against one
    range_width: float  # mean width of the bootstrap intervals of position, as a fraction of the sequence

    def to_dict(self) -> dict[str, object]:
        """Return the content of `verdict.json`."""
        return {
            "verdict": self.verdict,
            "reason": str(self.reason),
            "patients": self.patients,
            "order": asdict(self.order),
            "subtypes": asdict(self.split.test),
            "rarer_share": self.split.rarer_share,
            "gain_ratio": self.split.gain_ratio,
            "range_width": self.range_width,
        }


def evaluate_event_sequence(
    candidates: BiomarkerSample,
    column_indices: np.ndarray,
    range_width: float,
    rng: np.random.Generator,
    split: SplitAssessment,
) -> SequenceAssessment:
    """Test whether the `column_indices` of `candidates` change in a sequence, and whether in more than one.

    `range_width` is `OrderBootstrapResult.range_width` for those columns, and `split` is the result of
    `subtypes.split.evaluate_split` for them.
    """
    sample = drop_sparse_patients(candidates.select_columns(column_indices))
    patient_count = int(sample.is_patient.sum())
    if not len(rank_significant_biomarkers(candidates, column_indices)):
        reason = Message(
            "no_biomarker_to_order", t"{NO_SIGNIFICANT_BIOMARKER_MESSAGE} There is therefore nothing to order."
        )
        return SequenceAssessment("no-sequence", reason, patient_count, SKIPPED_TEST, SplitAssessment(), range_width)
    order_test = compute_order_evidence(sample, rng) if patient_count >= MIN_PATIENTS_PER_PATH else SKIPPED_TEST
    conclusion, reason = classify_sequence_evidence(order_test, split, patient_count, range_width)
    return SequenceAssessment(conclusion, reason, patient_count, order_test, split, range_width)


def classify_sequence_evidence(
    order_test: BayesFactorTest, split: SplitAssessment, patient_count: int, range_width: float
) -> tuple[SequenceConclusion, Message]:
    """Return the verdict that the statistics of a `SequenceAssessment` support, and its reason."""
    if split.is_split:
        return "subtypes", split.describe_split()
    if patient_count < MIN_PATIENTS_PER_PATH:
        return "uncertain", Message(
            "too_few_patients_for_order_test",
            t"Testing for an order needs {MIN_PATIENTS_PER_PATH} well-measured patients, "
            t"and there are {patient_count}.",
        )
    p_value_text = order_test.format_p_value()
    if order_test.log_bayes_factor >= STRONG_LOG_BAYES_FACTOR and order_test.p_value <= ALPHA:
        evidence_clause = t"The biomarkers change one after another, rather than in step ({p_value_text})"
        width_clause = t"a biomarker's position ranges over {range_width:.0%} of the sequence on average"
        if range_width < MAX_POSITION_RANGE_WIDTH:
            return "sequence", Message("event_order_supported", evidence_clause + t", and " + width_clause + t".")
        return "uncertain", Message(
            "event_order_imprecise",
            evidence_clause + t", but " + width_clause + t", which is too wide to put them in order.",
        )
    if order_test.log_bayes_factor <= -STRONG_LOG_BAYES_FACTOR:
        return "no-sequence", Message(
            "event_order_rejected",
            t"One pattern of change, more or less severe, explains the patients better than an order of events does. "
            t"The fitted order reflects which biomarkers are most affected, and not when they change.",
        )
    return "uncertain", Message(
        "event_order_inconclusive",
        t"The data cannot tell an order of events from biomarkers that change in step ({p_value_text}). "
        t"The fitted order may only reflect which are most affected.",
    )
