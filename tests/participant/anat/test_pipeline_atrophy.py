"""Recovery of simulated atrophy by the T1w pipeline."""

from functools import partial

import numpy as np
import pytest

from bids_app.core.atlases import labels, pack
from bids_app.core.atlases.regions import MAIN_LABELS, SIDES, make_template_region_mask
from bids_app.core.imaging.affine import make_rotation
from bids_app.core.imaging.morphology import dilate_mask, erode_mask
from bids_app.core.imaging.poisson import build_volume_change_deformation
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.participant.anat.pipeline import process_t1w
from bids_app.simulate.deform import compute_source_points
from simulators.t1w_damage import simulate_global_atrophy
from simulators.volume_change import simulate_volume_change
from tests.support.morphometry import get_volumes, make_tissue_mask


def test_unilateral_atrophy_is_recovered_in_rotated_and_reoriented_scan(head, t1w, anatomy):
    grid = anatomy.tissue_fractions.grid.with_spacing(1.5)
    csf_fraction = sample_volume(anatomy.tissue_fractions.get_channel(0), grid.compute_points())
    template_points = head.map_to_template(grid.compute_points())
    thalamus = sample_volume(pack.load_t1w_template().with_data(make_template_region_mask("thalamus")), template_points)
    left_thalamus = thalamus * (template_points[0] < 0) * (1 - csf_fraction)
    deform = partial(
        simulate_volume_change, region=Volume(left_thalamus, grid.affine), compensating_fraction=csf_fraction
    )
    atrophied, expected_ratio = deform(t1w, ratio=0.75)
    # The right thalamus grows by about 1% with the CSF in its border. The offset of 1 avoids the clipping at zero.
    right_thalamus = thalamus * (template_points[0] >= 0) * (1 - csf_fraction)
    right_volume = (deform(Volume(right_thalamus + 1, grid.affine), ratio=0.75)[0].data - 1).sum(dtype=float)
    rotated = Volume(atrophied.data, make_rotation((20, 10, -10), np.zeros(3)) @ atrophied.affine)
    reoriented = rotated.reorient_to(np.array([[0, 0, -1, 0], [-1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1.0]]))

    change = get_volumes(process_t1w(reoriented)) / get_volumes(anatomy) - 1

    assert change["thalamus_left"] == pytest.approx(expected_ratio - 1, rel=0.25)
    assert change["thalamus_right"] == pytest.approx(right_volume / right_thalamus.sum() - 1, abs=0.02)
    assert change[["frontal", "occipital", "pons", "tiv"]].abs().max() < 0.02


def test_global_atrophy_reduces_regional_volumes_but_not_tiv(t1w, anatomy):
    brain_mask = erode_mask(dilate_mask(t1w.with_data(make_tissue_mask(anatomy, t1w)), 5), 4).data
    label_image = anatomy.anatomical_labels.embed_in_grid(t1w.grid)
    csf_intensity = np.median(t1w.data[np.isin(label_image.data, labels.LATERAL_VENTRICLES)])
    centre = label_image.with_data(label_image.data == labels.BRAINSTEM).compute_centroid()
    atrophied = simulate_global_atrophy(t1w, brain_mask, csf_intensity, centre, 0.9)

    change = get_volumes(process_t1w(atrophied)) / get_volumes(anatomy) - 1

    assert abs(change["tiv"]) < 0.015
    assert change[["thalamus", "putamen", "pons", "midbrain"]].tolist() == pytest.approx([-0.1] * 4, abs=0.025)


def test_midbrain_and_scp_atrophy_is_recovered_without_affecting_thalamus(t1w, anatomy):
    label_image = anatomy.main_labels
    masks = {
        region: np.isin(label_image.data, [MAIN_LABELS[f"{region}_{side}"] for side in SIDES])
        for region in ("midbrain", "scp")
    }
    box = label_image.grid.compute_bounding_box(label_image.with_data(masks["midbrain"]).find_nonzero_points(), 30)
    target = label_image.with_data((masks["midbrain"] | masks["scp"]).astype(np.float32)).crop(box)
    deformation = build_volume_change_deformation(
        target.with_data(-0.45 * target.data), anatomy.tissue_fractions.data[0][box] * (1 - target.data)
    )
    atrophied = t1w.with_data(
        sample_volume(t1w, compute_source_points(deformation, t1w.grid.compute_points()), "cubic", extend_edges=True)
    )

    actual_loss = 1 - get_volumes(process_t1w(atrophied)) / get_volumes(anatomy)

    source_points = compute_source_points(deformation, target.grid.compute_points())
    for region, mask in masks.items():
        expected_loss = 1 - sample_volume(label_image.with_data(mask), source_points).sum() / mask.sum()
        assert expected_loss > 0.2
        # The template is an average, in which the SCP is far more blurred than in an individual scan.
        assert actual_loss[region] == pytest.approx(expected_loss, rel=0.35 if region == "scp" else 0.15), region
    assert abs(actual_loss["thalamus"]) < 0.015
