"""Subtype inference for one patient group: scaling, model selection, the final fit and its bootstrap."""

from dataclasses import dataclass

import numpy as np

from bids_app.core.messages import Message
from bids_app.staging.model import BiomarkerSample
from bids_app.staging.selection import compute_usable_biomarker_mask, drop_sparse_patients
from bids_app.staging.split import MAX_SUBTYPE_BIOMARKERS, MIN_PATIENTS_PER_PATH, SplitAssessment
from bids_app.staging.uncertainty import ORDER_BOOTSTRAP_COUNT, draw_bootstrap_sample
from bids_app.stats.matching import MIN_GROUP_SIZE
from bids_app.subtypes import MAX_SUBTYPES
from bids_app.subtypes.events import ZScoreEvents
from bids_app.subtypes.model import SubtypeModel, fit_biomarker_scaler, is_standardised
from bids_app.subtypes.sampler import run_mcmc_chain
from bids_app.subtypes.search import fit_maximum_likelihood_mixture
from bids_app.subtypes.selection import HeldOutLikelihood, compute_held_out_likelihoods
from bids_app.subtypes.split import evaluate_split

_BOOTSTRAP_ITERATION_COUNT = 30  # each chain starts from the fitted orders, which prevents label switching


@dataclass(frozen=True, eq=False)
class SubtypeInferenceResult:
    """A fitted model, with the evidence for its number of subtypes and the uncertainty of its orders."""

    model: SubtypeModel
    split: SplitAssessment  # decides between one subtype and several
    held_out_likelihood: HeldOutLikelihood  # decides among two subtypes or more
    bootstrap_orders: np.ndarray  # (bootstrap, subtype, position)
    patient_count: int  # the number fitted, who have at least half of the biomarkers
    is_prestandardised: bool  # whether the values were already z-scores, and so were not rescaled
    note: Message | None  # what limited the number of subtypes, if anything did


def get_subtyping_skip_reason(sample: BiomarkerSample) -> Message | None:
    """Return the reason that no subtype model can be fitted to `sample`, or None if one can."""
    sample = drop_sparse_patients(sample)
    patient_count = int(sample.is_patient.sum())
    biomarker_count = sample.values.shape[1]
    if not 2 <= biomarker_count <= MAX_SUBTYPE_BIOMARKERS:
        return Message(
            "subtype_biomarker_count_out_of_range",
            t"Subtypes need 2 to {MAX_SUBTYPE_BIOMARKERS} biomarkers, and there are {biomarker_count}.",
        )
    if patient_count < MIN_PATIENTS_PER_PATH:
        return Message(
            "too_few_patients_for_subtyping",
            t"One order needs {MIN_PATIENTS_PER_PATH} patients with half of their biomarkers, "
            t"and there are {patient_count}.",
        )
    if (~sample.is_patient).sum() < MIN_GROUP_SIZE or not compute_usable_biomarker_mask(sample).all():
        return Message(
            "unusable_subtype_biomarker",
            t"Every biomarker needs {MIN_GROUP_SIZE} values in each group, and must vary among the controls.",
        )
    return None


def select_subtype_count(
    scores: np.ndarray, control_scores: np.ndarray, split: SplitAssessment, max_subtypes: int, rng: np.random.Generator
) -> tuple[int, HeldOutLikelihood, Message | None]:
    """Select the number of subtypes for the patients' z-scores: one, unless `split` shows that there are more.

    The last value returned is a note if the sample size or `max_subtypes` limited the number, and otherwise None.
    """
    patient_count = len(scores)
    max_count = max(min(max_subtypes, patient_count // MIN_PATIENTS_PER_PATH), 1)
    evaluated_count = max_count if split.is_split else 1
    log_likelihoods = np.full((patient_count, evaluated_count), np.nan)
    if evaluated_count > 2:  # `split` has decided on the second subtype
        events = ZScoreEvents.from_scores(scores)
        log_likelihoods = compute_held_out_likelihoods(scores, control_scores, events, evaluated_count, rng)
        log_likelihoods[:, 0] = np.nan
    held_out_likelihood = HeldOutLikelihood.from_log_likelihoods(log_likelihoods)
    subtype_count = min(held_out_likelihood.select_subtype_count(scores.shape[1]), evaluated_count)
    note = None
    if subtype_count == max_count < max_subtypes:
        next_subtype_count = max_count + 1
        required_patient_count = next_subtype_count * MIN_PATIENTS_PER_PATH
        note = Message(
            "subtype_count_limited_by_sample_size",
            t"The group is too small to split into {next_subtype_count} subtypes: that needs "
            t"{required_patient_count} patients, and there are {patient_count}.",
        )
    elif subtype_count == max_subtypes > 1:
        note = Message(
            "subtype_count_limited_by_maximum",
            t"No more than {max_subtypes} subtypes were tried, so there may be more.",
        )
    return subtype_count, held_out_likelihood, note


def bootstrap_subtype_orders(
    sample: BiomarkerSample, model: SubtypeModel, keep_scale: bool, bootstrap_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (bootstrap, subtype, position): one posterior draw of the orders for each resample.

    The scaler is refitted to each resample, by `fit_biomarker_scaler` with `keep_scale`.
    """
    orders = []
    for _ in range(bootstrap_count):
        resample = draw_bootstrap_sample(sample, rng)
        scaler = fit_biomarker_scaler(resample, keep_scale)
        # Each biomarker retains the sign that it has in `model`, because its events are defined in that direction.
        scores = scaler.transform(resample)[resample.is_patient] * np.sign(scaler.scale * model.scaler.scale)
        orders.append(run_mcmc_chain(scores, model.mixture, _BOOTSTRAP_ITERATION_COUNT, rng).orders[-1])
    return np.array(orders)


def infer_subtypes(
    sample: BiomarkerSample,
    rng: np.random.Generator,
    max_subtypes: int = MAX_SUBTYPES,
    bootstrap_count: int = ORDER_BOOTSTRAP_COUNT,
    split: SplitAssessment | None = None,
) -> SubtypeInferenceResult:
    """Fit up to `max_subtypes` subtypes to `sample`, which has one visit per participant and the selected biomarkers.

    `split` is the result of `evaluate_split` for `sample`. If it is None and `max_subtypes` > 1, it is computed.

    Raises
    ------
    ValueError
        If `get_subtyping_skip_reason` returns a reason for `sample`.
    """
    if reason := get_subtyping_skip_reason(sample):
        raise ValueError(str(reason))
    sample = drop_sparse_patients(sample)
    keep_scale = is_standardised(sample)
    scaler = fit_biomarker_scaler(sample, keep_scale)
    scores = scaler.transform(sample)
    patient_scores = scores[sample.is_patient]
    control_scores = scores[~sample.is_patient]
    split = split or (evaluate_split(sample, rng) if max_subtypes > 1 else SplitAssessment())
    subtype_count, held_out_likelihood, note = select_subtype_count(
        patient_scores, control_scores, split, max_subtypes, rng
    )
    events = ZScoreEvents.from_scores(patient_scores)
    mixture = fit_maximum_likelihood_mixture(patient_scores, control_scores, events, subtype_count, rng)
    model = SubtypeModel(scaler, mixture)
    bootstrap_orders = bootstrap_subtype_orders(sample, model, keep_scale, bootstrap_count, rng)
    return SubtypeInferenceResult(
        model, split, held_out_likelihood, bootstrap_orders, len(patient_scores), keep_scale, note
    )
