import pytest

from bids_app.simulate.disease import draw_participant


def test_volume_ratios_follow_yearly_change(rng):
    participant = draw_participant("PSP", 70, "F", rng, years=(0, 2))
    for region, rate in participant.yearly_change.items():
        baseline, follow_up = (visit.volume_ratios[region][0] for visit in participant.visits)
        assert follow_up / baseline == pytest.approx((1 + rate) ** 2, abs=2e-4)
