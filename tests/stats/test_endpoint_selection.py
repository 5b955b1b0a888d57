import numpy as np

from bids_app.stats.endpoint_selection import cross_validate_endpoints
from simulators.follow_up import FollowUpSimulator


def test_best_of_many_null_measures_has_no_held_out_effect(rng):
    data = FollowUpSimulator(participant_count=30, rates=(0,) * 300).draw_dataset(rng)
    single, composite = cross_validate_endpoints([data], 1, rng)
    assert single.endpoint.training_effect_size > 0.4
    assert single.effect_size[1] < 0
    assert composite.effect_size[1] < 0


def test_composite_of_declining_measures_exceeds_best_single_measure(rng):
    stable, declining = (
        FollowUpSimulator(rates=(rate,) * 9, dropout_probability=0).draw_dataset(rng) for rate in (0, -0.01)
    )
    single, _, composite = cross_validate_endpoints([stable, declining], 1, rng)
    true_effect_size = 0.01 / np.hypot(0.012, 0.007 * np.sqrt(2))
    assert single.endpoint.table_index == 1
    assert single.effect_size[1] < true_effect_size < single.effect_size[2] < composite.effect_size[1]
