"""Attaching missing b=0 volumes, and dropping mislabelled ones."""

from dataclasses import replace

import numpy as np
import pytest

from bids_app.participant.dwi.b0 import attach_missing_b0, drop_mislabelled_b0
from bids_app.participant.dwi.mask import compute_brain_mask
from bids_app.simulate.artefacts import add_rician_noise


@pytest.fixture
def split_series(coarse_series):
    """The b=0 volume and the weighted volumes, as two series."""
    b0_series = replace(coarse_series.select_volumes(np.arange(1)), name="b0")
    return b0_series, coarse_series.select_volumes(np.arange(1, 21))


def test_b0_from_separate_file_is_attached(coarse_series, split_series):
    (actual,), _ = attach_missing_b0(list(split_series))
    np.testing.assert_array_equal(actual.image.data, coarse_series.image.data)


def test_b0_with_opposite_encoding_is_not_attached(split_series):
    b0_series, weighted_series = split_series
    opposite_encoding = replace(b0_series.phase_encoding, direction=-b0_series.phase_encoding.direction)
    candidates = [replace(b0_series, phase_encoding=opposite_encoding), weighted_series]
    assert attach_missing_b0(candidates) == (candidates, [])


@pytest.mark.parametrize("kind", ["trace", "ADC"])
@pytest.mark.parametrize("volume_index", [0, 21])
def test_derived_volume_labelled_b0_is_dropped(coarse_series, volume_index, kind):
    data = coarse_series.image.data
    trace = np.exp(np.log(data[1:]).mean(0))
    adc_map = 600 * np.log(np.maximum(data[0] / trace, 1))  # about as bright as the b=0 volume
    series = coarse_series.select_volumes(np.insert(np.arange(21), volume_index, 0))
    series.image.data[volume_index] = trace if kind == "trace" else adc_map

    actual, (note,) = drop_mislabelled_b0(series, compute_brain_mask(coarse_series))

    np.testing.assert_array_equal(actual.image.data, data)
    assert note.code == "b0_mislabelled"
    assert note.parameters["volume_number"] == volume_index + 1


def test_two_true_b0_volumes_are_retained(coarse_series, rng):
    series = coarse_series.select_volumes(np.r_[0, :21])
    series.image.data[0] = add_rician_noise(0.95 * series.image.data[0], 10, rng)
    assert drop_mislabelled_b0(series, compute_brain_mask(coarse_series)) == (series, [])
