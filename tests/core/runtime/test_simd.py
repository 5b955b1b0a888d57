import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bids_app.core.runtime.kernels import kernel
from bids_app.core.runtime.simd import (
    LANE_COUNT,
    gather_pair,
    get_lane_indices,
    is_any_lane_set,
    load_lanes,
    sqrt,
    store_lanes,
    to_float,
    to_int,
    where,
)

SEEDS = st.integers(0, 2**32 - 1)
ROW_LENGTHS = st.integers(1, 3 * LANE_COUNT + 1)


@kernel
def evaluate_expression(values, out):
    for k in range(0, values.shape[1], LANE_COUNT):
        x = load_lanes(values, (0, k))
        y = load_lanes(values, (1, k))
        float_term = where((x > 0.25) & (y <= x), sqrt(x * x + y) / (2 - y), 0.1)
        store_lanes(out, (1, k), float_term + to_float(to_int(10 * x) * 3 + get_lane_indices()))


@given(SEEDS, ROW_LENGTHS)
def test_vector_arithmetic_rounds_as_numpy_does(seed, length):
    values = np.random.default_rng(seed).random((2, length), np.float32)
    out = np.full((3, length), -1, np.float32)
    evaluate_expression(values, out)
    x, y = values
    integer_term = (10 * x).astype(int) * 3 + np.arange(length) % LANE_COUNT
    expected = np.where((x > 0.25) & (y <= x), np.sqrt(x * x + y) / (2 - y), 0.1) + integer_term.astype(np.float32)
    np.testing.assert_array_equal(out[1], expected)


@given(SEEDS, ROW_LENGTHS)
def test_store_lanes_writes_nothing_outside_its_row(seed, length):
    out = np.full((3, length), -1, np.float32)
    evaluate_expression(np.random.default_rng(seed).random((2, length), np.float32), out)
    assert (out[[0, 2]] == -1).all()


@kernel
def has_positive_in_first_row(values):
    has_positive = False
    for k in range(0, values.shape[1], LANE_COUNT):
        has_positive |= is_any_lane_set(load_lanes(values, (0, k)) > 0)
    return has_positive


@given(ROW_LENGTHS, st.integers(0, 3 * LANE_COUNT))
def test_load_lanes_reads_nothing_past_its_row(length, positive_index):
    values = np.ones((2, length), np.float32)
    values[0] = np.arange(length) == positive_index
    assert has_positive_in_first_row(values) == (positive_index < length)


@kernel
def gather_pairs(values, indices, out):
    for k in range(0, len(indices), LANE_COUNT):
        first, second = gather_pair(values, to_int(load_lanes(indices, (k,))), 3)
        store_lanes(out, (0, k), first)
        store_lanes(out, (1, k), second)


@given(SEEDS, ROW_LENGTHS)
def test_gather_pair_reads_each_lanes_own_pair(seed, length):
    rng = np.random.default_rng(seed)
    values = rng.random((5, 10), np.float32)
    indices = rng.integers(0, 46, length)
    out = np.empty((2, length), np.float32)
    gather_pairs(values, indices.astype(np.float32), out)
    np.testing.assert_array_equal(out, values.ravel()[[indices + 3, indices + 4]])
