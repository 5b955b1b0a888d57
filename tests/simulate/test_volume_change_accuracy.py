"""Agreement of simulated deformations with the volume changes that they specify."""

import numpy as np
import pytest

from bids_app.core.imaging.poisson import build_volume_change_deformation
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Grid, Volume
from bids_app.simulate.anatomy import SimulatedHead, load_region_fraction, load_template_tissue_fractions
from bids_app.simulate.deform import compute_source_points
from bids_app.simulate.disease import draw_participant


def test_opposite_volume_changes_each_reach_requested_ratio():
    grid = Grid.from_bounds((-40, -24, -24), (40, 24, 24), 2)
    points = grid.compute_points()
    x, y, z = points
    spheres = [(np.sqrt((x - centre) ** 2 + y**2 + z**2) < 9).astype(np.float32) for centre in (-20, 20)]
    csf_fraction = (1 - spheres[0] - spheres[1]) * np.where(x < 0, 1, np.float32(0.3))

    deformation = build_volume_change_deformation(Volume(0.2 * (spheres[0] - spheres[1]), grid.affine), csf_fraction)

    source_points = compute_source_points(deformation, points)
    actual_ratios = [
        sample_volume(Volume(sphere, grid.affine), source_points).sum() / sphere.sum() for sphere in spheres
    ]
    np.testing.assert_allclose(np.log(actual_ratios), [0.2, -0.2], atol=0.05)
    assert np.abs(deformation.data).max() < 1.5


def test_simulated_head_has_ground_truth_volumes(rng):
    participant = draw_participant("PSP", 70, "F", rng)
    tissue_fractions = load_template_tissue_fractions()
    deformation = SimulatedHead.from_participant(participant, 0, [0]).deformations[-1]
    source_points = compute_source_points(deformation, tissue_fractions.grid.compute_points())
    for region, ratios in participant.visits[0].volume_ratios.items():
        region_fraction = tissue_fractions.with_data(load_region_fraction(region).data * (1 - tissue_fractions.data[0]))
        actual_loss = 1 - sample_volume(region_fraction, source_points).sum() / region_fraction.data.sum()
        expected_loss = 1 - np.mean(ratios)
        if region == "scp":  # two voxels thick, so the deformation cannot produce the full loss
            assert 0.7 * expected_loss < actual_loss <= expected_loss
        else:
            assert actual_loss == pytest.approx(expected_loss, abs=0.05), region


def test_follow_up_has_requested_loss_and_no_growth_beside_fissures(rng):
    participant = draw_participant("PSP", 70, "F", rng, (0, 1))
    regions = ["frontal", "insula", "cingulate", "hippocampus"]
    baseline, follow_up = (
        SimulatedHead.from_participant(participant, index, [0]).compute_region_volumes(regions) for index in (0, 1)
    )
    frontal_change, *other_changes = (follow_up[region] / baseline[region] - 1 for region in regions)
    assert frontal_change == pytest.approx(participant.yearly_change["frontal"], rel=0.25)
    assert max(other_changes) < 0.0005
