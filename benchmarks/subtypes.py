"""Accuracy and cost of subtype and stage inference."""

from dataclasses import replace
from functools import partial
from itertools import permutations
from pathlib import Path
from statistics import median

import numpy as np
from scipy import stats

from benchmarks.common import measure_cpu_time, print_speedup, read_tsv, run_checks, starmap_parallel
from benchmarks.datasets import read_biomarker_sample
from bids_app.dataset.files import read_json
from bids_app.simulate.tables import Disease
from bids_app.staging.model import BiomarkerScaler
from bids_app.staging.selection import select_staging_biomarkers
from bids_app.staging.uncertainty import ORDER_BOOTSTRAP_COUNT
from bids_app.subtypes import MAX_SUBTYPES
from bids_app.subtypes.events import ZScoreEvents, compute_event_positions
from bids_app.subtypes.inference import bootstrap_subtype_orders, infer_subtypes, select_subtype_count
from bids_app.subtypes.likelihood import SubtypeMixture
from bids_app.subtypes.model import SubtypeModel, fit_biomarker_scaler
from bids_app.subtypes.search import fit_maximum_likelihood_mixture
from bids_app.subtypes.split import evaluate_split

_SEED = 5281
_NOISY_DISEASE = Disease("z-scores", 150, 100, 10, correlation=0.3, skewed=True, ageing=0.3)
_COHORT_COUNT = 40  # for each true number of subtypes


def _compute_mean_tau(orders: np.ndarray, true_orders: np.ndarray) -> float:
    """Return the mean over subtypes of Kendall's tau between the fitted and true positions of the events."""
    taus = [
        stats.kendalltau(compute_event_positions(order), compute_event_positions(true_order)).statistic
        for order, true_order in zip(orders, true_orders, strict=True)
    ]
    return float(np.mean(taus))


def check_speed(data_directory: Path, _scratch_directory: Path) -> None:
    """Time the job on which pySuStaIn was recorded: one and two subtypes, with uncertainty but no cross-validation."""
    sample, _ = read_biomarker_sample(data_directory / "subtypes")
    scores = sample.values[sample.is_patient]
    scaler = fit_biomarker_scaler(sample, keep_scale=True)

    def fit_with_bootstrap() -> None:
        rng = np.random.default_rng(_SEED)
        # The search fits one subtype before it fits two.
        mixture = fit_maximum_likelihood_mixture(scores, None, ZScoreEvents.from_scores(scores), 2, rng)
        bootstrap_subtype_orders(sample, SubtypeModel(scaler, mixture), True, ORDER_BOOTSTRAP_COUNT, rng)

    seconds = median(measure_cpu_time(fit_with_bootstrap)[0] for _ in range(5))
    peer_seconds = read_json(data_directory / "subtypes/pysustain.json")["cpu_seconds"]
    print_speedup("Subtypes", seconds, "pySuStaIn, as recorded", peer_seconds)


def check_reference_cohort(data_directory: Path, _scratch_directory: Path) -> None:
    """Compare with pySuStaIn. Every fit is scored by the published likelihood, on the patients' unscaled values."""
    directory = data_directory / "subtypes"
    sample, biomarker_names = read_biomarker_sample(directory)
    peer_result = read_json(directory / "pysustain.json")
    scores = sample.values[sample.is_patient]
    identity_covariance = np.eye(scores.shape[1])
    ground_truth = read_tsv(directory / "assignments.tsv")
    orders = {
        source: biomarker_names.get_indexer(table["biomarker"]).reshape(2, -1)
        for source, table in read_tsv(directory / "sequences.tsv").groupby("source")
    }

    def print_accuracy(label: str, mixture: SubtypeMixture, seconds: float, fitted_scores: np.ndarray) -> None:
        def compute_matching_tau(subtype_indices: list[int]) -> float:
            return _compute_mean_tau(mixture.orders[subtype_indices], orders["truth"])

        best_matching = max(map(list, permutations(range(2))), key=compute_matching_tau)
        posterior = mixture.compute_posterior(fitted_scores)[:, best_matching]
        subtypes = posterior.sum(2).argmax(1)
        stages = posterior[np.arange(len(scores)), subtypes].argmax(1)
        log_likelihood = replace(mixture, covariance=identity_covariance).compute_log_likelihoods(scores).sum()
        print(
            f"{label}: {len(mixture.orders)} subtypes, log-likelihood {log_likelihood:.3f}, "
            f"tau {compute_matching_tau(best_matching):.3f}, "
            f"subtype accuracy {np.mean(subtypes + 1 == ground_truth['true_subtype']):.1%}, "
            f"stage correlation {np.corrcoef(stages, ground_truth['true_stage'])[0, 1]:.3f}, {seconds:.1f} CPU s"
        )

    events = ZScoreEvents.from_scores(scores)
    peer_mixture = SubtypeMixture(events, orders["pysustain"], np.array(peer_result["shares"]), identity_covariance)
    print_accuracy("pySuStaIn", peer_mixture, peer_result["cpu_seconds"], scores)
    infer_subtypes(sample, np.random.default_rng(0), 1, 1)  # load the kernels before timing
    for seed in range(3):
        rng = np.random.default_rng([_SEED, seed])
        seconds, mixture = measure_cpu_time(partial(fit_maximum_likelihood_mixture, scores, None, events, 2, rng))
        print_accuracy("published noise model", mixture, seconds, scores)
        seconds, result = measure_cpu_time(partial(infer_subtypes, sample, rng))
        scaled_scores = result.model.scaler.transform(sample)[sample.is_patient]
        print_accuracy("defaults", result.model.mixture, seconds, scaled_scores)


def _select_subtype_count(true_count: int, seed: int) -> int:
    """Run the steps of `infer_subtypes` that select the number of subtypes. Return 0 if the cohort is skipped."""
    rng = np.random.default_rng([_SEED, _NOISY_DISEASE.patients, true_count, seed])
    candidates, _ = replace(_NOISY_DISEASE, shares=(1.0,) * true_count).draw(rng)
    selection = select_staging_biomarkers(candidates, "lenient")
    if selection.skip_reason:
        return 0
    sample = candidates.select_columns(selection.column_indices)
    scores = BiomarkerScaler.fit(sample).transform(sample)
    split = evaluate_split(sample, rng)
    return select_subtype_count(scores[sample.is_patient], scores[~sample.is_patient], split, MAX_SUBTYPES, rng)[0]


def check_number_of_subtypes(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report how often the true number of subtypes is selected, among 150 patients and 100 controls."""
    for true_count in (1, 2, 3):
        selected_counts = starmap_parallel(_select_subtype_count, [(true_count, seed) for seed in range(_COHORT_COUNT)])
        histogram = np.bincount(selected_counts, minlength=5)
        print(
            f"{true_count} true subtypes: correct in {histogram[true_count]} of {_COHORT_COUNT}; "
            f"cohorts with 1 to 4 selected: {histogram[1:]}",
            flush=True,
        )


def check_cost(_data_directory: Path, _scratch_directory: Path) -> None:
    """Time the default inference on four subtypes and 19 biomarkers."""
    rng = np.random.default_rng(_SEED)
    infer_subtypes(_NOISY_DISEASE.draw(rng)[0], rng, 1, 1)  # load the kernels before timing
    sample, _ = replace(_NOISY_DISEASE, patients=135, biomarkers=19, shares=(1.0,) * 4, missing=0.03).draw(rng)
    seconds, result = measure_cpu_time(lambda: infer_subtypes(sample, rng))
    print(f"135 patients, 19 biomarkers: {len(result.model.mixture.orders)} of 4 subtypes in {seconds:.1f} CPU s")


CHECKS = {
    "speed": check_speed,
    "reference_cohort": check_reference_cohort,
    "number_of_subtypes": check_number_of_subtypes,
    "cost": check_cost,
}

if __name__ == "__main__":
    run_checks(__doc__)
