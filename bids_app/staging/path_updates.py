"""The coordinate updates of the variational fit in `curves`, which defines paths, shapes and states."""

import numpy as np

from bids_app.core.runtime.kernels import kernel

_STUDENT_T_DF = 5  # heavy tails limit the influence of outliers and skew on a path; an integer, for a fast power
_STATE_PSEUDOCOUNT = 1.0  # participants added to each state, which keeps its weight positive
_FAMILY_PSEUDOCOUNT = 0.1  # biomarkers added to each shape family, which keeps its weight positive
_MIN_AMPLITUDE_VARIANCE = 1e-3  # applies when there is no disease effect
_MIN_AMPLITUDE_CV = 0.2  # lower bound on the amplitudes' SD, as a fraction of their mean
_MIN_LOG_WEIGHT = -25.0  # relative to the likeliest shape; less likely ones are skipped, which saves most exponentials


@kernel
def update_shape_posterior(
    dictionary: np.ndarray,
    family_weights: np.ndarray,
    amplitude_mean: float,
    amplitude_variance: float,
    residual_totals: np.ndarray,
    state_precisions: np.ndarray,
    means: np.ndarray,
    variances: np.ndarray,
    family_counts: np.ndarray,
    amplitude_moments: np.ndarray,
) -> float:
    """Update the posterior of one biomarker's shapes and amplitude, on one path or two.

    The log likelihood of a path is `residual_totals @ path - state_precisions @ path**2 / 2`. It is a sum over the
    paths, so each shape is projected once for each path, and not once for each pair of shapes.

    Parameters
    ----------
    dictionary : ndarray of shape (family, shape, point)
    family_weights : ndarray of shape (family,)
        The prior probabilities of the families.
    amplitude_mean, amplitude_variance : float
        The normal prior of the amplitude.
    residual_totals, state_precisions : ndarray of shape (state,)
    means, variances : ndarray of shape (state,)
        Receive the posterior moments of the path.
    family_counts : ndarray of shape (family,)
        Accumulates the posterior probability of each family.
    amplitude_moments : ndarray of shape (2,)
        Accumulates the posterior mean of the amplitude and of its square.

    Returns
    -------
    float
        Kullback-Leibler divergence of the posterior from the prior.
    """
    family_count, shape_count, point_count = dictionary.shape
    path_count = len(means) // point_count
    second_shape_count = shape_count if path_count == 2 else 1
    # Given the shapes, the amplitude's log posterior is `linear * amplitude - quadratic * amplitude**2 / 2`.
    linear_terms = np.zeros((2, family_count, shape_count))
    quadratic_terms = np.zeros((2, family_count, shape_count))
    for path in range(path_count):
        for f in range(family_count):
            for s in range(shape_count):
                linear = amplitude_mean / amplitude_variance / path_count
                quadratic = 1 / amplitude_variance / path_count
                for t in range(point_count):
                    linear += residual_totals[path * point_count + t] * dictionary[f, s, t]
                    quadratic += state_precisions[path * point_count + t] * dictionary[f, s, t] ** 2
                linear_terms[path, f, s] = linear
                quadratic_terms[path, f, s] = quadratic

    exponents = np.empty((family_count, shape_count, second_shape_count))
    max_exponent = 0.0
    for f in range(family_count):
        for first in range(shape_count):
            for second in range(second_shape_count):
                linear = linear_terms[0, f, first] + linear_terms[1, f, second]
                quadratic = quadratic_terms[0, f, first] + quadratic_terms[1, f, second]
                exponents[f, first, second] = 0.5 * linear**2 / quadratic
                max_exponent = max(max_exponent, exponents[f, first, second])

    # For each path and shape, the weighted sums of 1, of the amplitude and of its square.
    sums = np.zeros((3, 2, family_count, shape_count))
    total_weight = 0.0
    for f in range(family_count):
        for first in range(shape_count):
            for second in range(second_shape_count):
                log_weight = exponents[f, first, second] - max_exponent
                if log_weight < _MIN_LOG_WEIGHT:
                    continue
                variance = 1 / (quadratic_terms[0, f, first] + quadratic_terms[1, f, second])
                mean = (linear_terms[0, f, first] + linear_terms[1, f, second]) * variance
                weight = family_weights[f] * np.exp(log_weight) * np.sqrt(variance)
                total_weight += weight
                sums[0, 0, f, first] += weight
                sums[1, 0, f, first] += weight * mean
                sums[1, 1, f, second] += weight * mean
                sums[2, 0, f, first] += weight * (mean**2 + variance)
                sums[2, 1, f, second] += weight * (mean**2 + variance)

    for f in range(family_count):
        for s in range(shape_count):
            family_counts[f] += sums[0, 0, f, s] / total_weight
            amplitude_moments[0] += sums[1, 0, f, s] / total_weight
            amplitude_moments[1] += sums[2, 0, f, s] / total_weight
    normaliser = shape_count * second_shape_count * np.sqrt(amplitude_variance)
    divergence = 0.5 * amplitude_mean**2 / amplitude_variance - max_exponent - np.log(total_weight / normaliser)
    for path in range(path_count):
        for t in range(point_count):
            mean = 0.0
            second_moment = 0.0
            for f in range(family_count):
                for s in range(shape_count):
                    mean += sums[1, path, f, s] * dictionary[f, s, t]
                    second_moment += sums[2, path, f, s] * dictionary[f, s, t] ** 2
            k = path * point_count + t
            means[k] = mean / total_weight
            variances[k] = second_moment / total_weight - means[k] ** 2
            divergence += residual_totals[k] * means[k] - 0.5 * state_precisions[k] * second_moment / total_weight
    return divergence


@kernel
def update_paths(
    dictionary: np.ndarray,
    family_weights: np.ndarray,
    amplitude_prior: np.ndarray,
    state_totals: np.ndarray,
    state_counts: np.ndarray,
    precision: np.ndarray,
    means: np.ndarray,
    path_norms: np.ndarray,
) -> float:
    """Update each biomarker's path in turn, and then the priors. Return the divergence of the paths from their prior.

    `state_totals` is (biomarker, state): the weighted sums of the scores times `precision`. `state_counts` has the sums
    of the weights. `family_weights`, `amplitude_prior` (mean and variance) and the (biomarker, state) `means` are
    updated in place. `path_norms` receives each state's expected squared Mahalanobis norm.
    """
    biomarker_count, state_count = means.shape
    residual_totals = np.empty(state_count)
    state_precisions = np.empty(state_count)
    variances = np.empty(state_count)
    family_counts = np.zeros(len(dictionary))
    amplitude_moments = np.zeros(2)
    divergence = 0.0
    for k in range(state_count):
        path_norms[k] = 0.0
    for b in range(biomarker_count):
        earlier_terms = np.zeros(state_count)
        later_terms = np.zeros(state_count)
        for other in range(b):
            for k in range(state_count):
                earlier_terms[k] += precision[b, other] * means[other, k]
        for other in range(b + 1, biomarker_count):
            for k in range(state_count):
                later_terms[k] += precision[b, other] * means[other, k]
        for k in range(state_count):
            residual_totals[k] = state_totals[b, k] - state_counts[k] * (earlier_terms[k] + later_terms[k])
            state_precisions[k] = precision[b, b] * state_counts[k]
        divergence += update_shape_posterior(
            dictionary,
            family_weights,
            amplitude_prior[0],
            amplitude_prior[1],
            residual_totals,
            state_precisions,
            means[b],
            variances,
            family_counts,
            amplitude_moments,
        )
        for k in range(state_count):
            path_norms[k] += precision[b, b] * (means[b, k] ** 2 + variances[k]) + 2 * means[b, k] * earlier_terms[k]

    amplitude_mean = amplitude_moments[0] / biomarker_count
    min_variance = max((_MIN_AMPLITUDE_CV * amplitude_mean) ** 2, _MIN_AMPLITUDE_VARIANCE)
    amplitude_prior[0] = amplitude_mean
    amplitude_prior[1] = max(amplitude_moments[1] / biomarker_count - amplitude_mean**2, min_variance)
    total_count = biomarker_count + _FAMILY_PSEUDOCOUNT * len(dictionary)
    for f in range(len(dictionary)):
        family_weights[f] = (family_counts[f] + _FAMILY_PSEUDOCOUNT) / total_count
    return divergence


@kernel
def update_responsibilities(
    score_norms: np.ndarray,
    products: np.ndarray,
    path_norms: np.ndarray,
    biomarker_count: int,
    states_per_weight: int,
    inflation: float,
    responsibilities: np.ndarray,
    weights: np.ndarray,
    state_counts: np.ndarray,
) -> tuple[float, float]:
    """Update `responsibilities`, their Student's t `weights` and the weights' `state_counts` in place.

    The squared distance of a participant from a state is `score_norms - 2 * products + path_norms`. Each run of
    `states_per_weight` states shares one fitted prior probability. Return the log likelihood and the new variance
    `inflation`.
    """
    participant_count, state_count = products.shape
    occupancy = np.zeros(state_count)
    weighted_distance = 0.0
    for n in range(participant_count):
        for k in range(state_count):
            occupancy[k] += responsibilities[n, k]
            weighted_distance += weights[n, k] * (score_norms[n] - 2 * products[n, k] + path_norms[k])
    inflation = max(inflation * weighted_distance / (participant_count * biomarker_count), 1.0)
    for start in range(0, state_count, states_per_weight):
        mean_count = _STATE_PSEUDOCOUNT
        for k in range(start, start + states_per_weight):
            mean_count += occupancy[k] / states_per_weight
        for k in range(start, start + states_per_weight):
            occupancy[k] = mean_count / (participant_count + state_count * _STATE_PSEUDOCOUNT)
            state_counts[k] = 0.0

    total_df = _STUDENT_T_DF + biomarker_count
    log_likelihood = -participant_count * biomarker_count / 2 * np.log(inflation)
    bases = np.empty(state_count)
    for n in range(participant_count):
        # The t density is a power of `bases`. Dividing by their minimum prevents underflow.
        min_base = np.inf
        for k in range(state_count):
            bases[k] = _STUDENT_T_DF - 2 + (score_norms[n] - 2 * products[n, k] + path_norms[k]) / inflation
            min_base = min(min_base, bases[k])
        row_sum = 0.0
        for k in range(state_count):
            responsibilities[n, k] = occupancy[k] * np.sqrt(min_base / bases[k]) ** total_df
            row_sum += responsibilities[n, k]
        for k in range(state_count):
            responsibilities[n, k] /= row_sum
            weights[n, k] = responsibilities[n, k] * total_df / (bases[k] * inflation)
            state_counts[k] += weights[n, k]
        log_likelihood += np.log(row_sum) - total_df / 2 * np.log(min_base)
    return log_likelihood, inflation
