"""Cross-validation folds, as pairs of training and test row indices, and permutations within sites."""

import numpy as np

Fold = tuple[np.ndarray, np.ndarray]

# With more pairs, leave-two-out uses a seeded sample of this size. Groups of 20 + 20 are enumerated completely.
MAX_LEAVE_TWO_OUT_PAIRS = 400


def _split_by_assignment(assignment: np.ndarray) -> list[Fold]:
    return [(np.flatnonzero(assignment != k), np.flatnonzero(assignment == k)) for k in np.unique(assignment)]


def make_stratified_folds(strata: np.ndarray, max_fold_count: int, rng: np.random.Generator) -> list[Fold]:
    """Distribute each stratum evenly over the folds, whose count is limited by the smallest stratum but at least 2."""
    codes, stratum_sizes = np.unique(strata, return_inverse=True, return_counts=True)[1:]
    fold_count = max(min(max_fold_count, int(stratum_sizes.min())), 2)
    assignment = np.empty(len(strata), int)
    assignment[np.lexsort((rng.random(len(strata)), codes))] = np.arange(len(strata)) % fold_count
    return _split_by_assignment(assignment)


def make_leave_two_out_folds(
    is_positive: np.ndarray, rng: np.random.Generator, max_pair_count: int = MAX_LEAVE_TWO_OUT_PAIRS
) -> list[Fold]:
    """Return up to `max_pair_count` folds that each hold out one row of each class."""
    negative_rows = np.flatnonzero(~is_positive)
    positive_rows = np.flatnonzero(is_positive)
    pair_count = len(negative_rows) * len(positive_rows)
    pair_indices = np.sort(rng.choice(pair_count, min(max_pair_count, pair_count), replace=False))
    pairs = np.column_stack(
        [negative_rows[pair_indices // len(positive_rows)], positive_rows[pair_indices % len(positive_rows)]]
    )
    return [(np.delete(np.arange(len(is_positive)), pair), pair) for pair in pairs]


def make_leave_one_site_out_folds(sites: np.ndarray, is_positive: np.ndarray, min_group_size: int) -> list[Fold]:
    """Return a fold for each site whose exclusion leaves at least `min_group_size` training rows in each class."""
    return [
        (train, test)
        for train, test in _split_by_assignment(sites)
        if np.bincount(is_positive[train], minlength=2).min() >= min_group_size
    ]


def permute_within_sites(sites: np.ndarray, permutation_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (permutation_count + 1, row) indices: the identity, and then random permutations within `sites`."""
    permutations = np.tile(np.arange(len(sites)), (permutation_count + 1, 1))
    for site in np.unique(sites):
        permutations[1:, sites == site] = rng.permuted(permutations[1:, sites == site], axis=1)
    return permutations
