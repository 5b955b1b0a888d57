"""The evidence that a group has more than one pattern. `subtypes.split` completes it by cross-validation."""

from dataclasses import dataclass

import numpy as np

from bids_app.core.messages import Message
from bids_app.staging.evidence import SKIPPED_TEST, STRONG_LOG_BAYES_FACTOR, BayesFactorTest, compute_subtype_evidence
from bids_app.staging.model import BiomarkerSample
from bids_app.staging.selection import drop_sparse_patients, select_strongest_biomarkers
from bids_app.stats.metrics import ALPHA

MAX_SUBTYPE_BIOMARKERS = 40  # the run time of the subtype model is cubic in the number of biomarkers
MIN_PATIENTS_PER_PATH = 10  # a path cannot be estimated from fewer


@dataclass(frozen=True)
class SplitAssessment:
    """The test of two orders against one. Its statistics are NaN if it was not run."""

    test: BayesFactorTest = SKIPPED_TEST
    rarer_share: float = np.nan  # fraction of the patients who follow the rarer of the two orders
    gain_ratio: float = np.nan  # the held-out gain of a second subtype over the gain required; NaN if not computed

    @property
    def is_tested(self) -> bool:
        return not np.isnan(self.test.log_bayes_factor)

    @property
    def is_significant(self) -> bool:
        return self.test.p_value <= ALPHA

    @property
    def is_split(self) -> bool:
        """Whether the group has more than one pattern. The p-value alone is too liberal where one path fits poorly."""
        return self.is_significant and (self.test.log_bayes_factor >= STRONG_LOG_BAYES_FACTOR or self.gain_ratio >= 1)

    def describe_split(self) -> Message:
        """Return the evidence for a split, which applies if `is_split`."""
        p_value_text = self.test.format_p_value()
        return Message(
            "multiple_event_orders",
            t"Two orders of events fit the patients better than they would if there were only one ({p_value_text}).",
        )


def select_split_sample(sample: BiomarkerSample) -> BiomarkerSample:
    """Return the biomarkers and the participants of `sample` that a subtype model would use."""
    return drop_sparse_patients(sample.select_columns(select_strongest_biomarkers(sample, MAX_SUBTYPE_BIOMARKERS)))


def evaluate_path_split(sample: BiomarkerSample, rng: np.random.Generator) -> SplitAssessment:
    """Test two ordered paths against one."""
    sample = select_split_sample(sample)
    if sample.is_patient.sum() < 2 * MIN_PATIENTS_PER_PATH:
        return SplitAssessment()
    return SplitAssessment(*compute_subtype_evidence(sample, rng))
