"""The decision on whether a group has more than one pattern, which staging's verdict and the subtype model share."""

from dataclasses import replace

import numpy as np

from bids_app.staging.model import BiomarkerSample, BiomarkerScaler
from bids_app.staging.split import SplitAssessment, evaluate_path_split, select_split_sample
from bids_app.subtypes.events import ZScoreEvents
from bids_app.subtypes.selection import HeldOutLikelihood, compute_held_out_likelihoods


def evaluate_split(sample: BiomarkerSample, rng: np.random.Generator) -> SplitAssessment:
    """Test two orders against one. A significant split without a strong Bayes factor is also cross-validated."""
    split = evaluate_path_split(sample, rng)
    if not split.is_significant or split.is_split:
        return split
    sample = select_split_sample(sample)
    scores = BiomarkerScaler.fit(sample).transform(sample)
    patient_scores = scores[sample.is_patient]
    events = ZScoreEvents.from_scores(patient_scores)
    held_out = HeldOutLikelihood.from_log_likelihoods(
        compute_held_out_likelihoods(patient_scores, scores[~sample.is_patient], events, 2, rng)
    )
    return replace(split, gain_ratio=float(held_out.gain[1] / held_out.compute_required_gain(scores.shape[1])[1]))
