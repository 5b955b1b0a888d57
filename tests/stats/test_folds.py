import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bids_app.stats.folds import make_stratified_folds


@given(st.lists(st.integers(3, 30), min_size=2, max_size=4), st.integers(2, 10))
def test_stratified_folds_partition_rows_and_contain_every_class(class_sizes, fold_count):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    splits = make_stratified_folds(labels, fold_count, np.random.default_rng(0))
    assert sorted(np.concatenate([test for _, test in splits])) == list(range(len(labels)))
    for train, test in splits:
        assert set(labels[train]) == set(labels[test]) == set(labels)
        assert set(train).isdisjoint(test)
