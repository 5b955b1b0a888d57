import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_app.core.atlases import pack
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.warp import Warp
from bids_app.participant.anat.brainstem import compute_plane_fractions, segment_brainstem
from bids_app.participant.anat.contours import compute_normals, interpolate_curve
from bids_app.participant.anat.scp import measure_scp
from bids_app.participant.anat.tissues import TEMPLATE_TISSUE_MODEL
from simulators.vessels import add_artery

MIDBRAIN_CHANNELS = slice(0, 2)
PONS_CHANNELS = slice(2, 4)


def segment_aligned_image(image):
    inputs = (image, TEMPLATE_TISSUE_MODEL, Warp.from_affine(np.eye(4)))
    return segment_brainstem(*inputs, measure_scp(*inputs, 1.0))


@pytest.fixture(scope="module")
def baseline():
    return segment_aligned_image(pack.load_t1w_template())


@given(st.lists(st.tuples(st.floats(-20, 20), st.floats(-34, -10), st.floats(-58, -16)), min_size=1))
def test_plane_fractions_sum_to_one_between_thalamus_and_cord(coordinates):
    fractions = compute_plane_fractions(np.array(coordinates).T)
    assert fractions.min() >= 0
    np.testing.assert_allclose(fractions.sum(0), 1, atol=1e-6)


def test_superior_and_inferior_colliculi_are_midbrain(baseline):
    points = np.array([(x, y, z) for x in (-4.5, 4.5) for y, z in ((-32, -4), (-37, -10), (-36, -13))]).T
    assert sample_volume(baseline.fractions, points)[MIDBRAIN_CHANNELS].sum(0).min() > 0.9


@pytest.mark.parametrize("relative_intensity", [1.0, 1.8])
def test_pons_volume_excludes_artery_with_no_csf_between(baseline, relative_intensity):
    border = interpolate_curve(np.array([[-13.4, -14.0, -16.3, -19.5, -23.5], [-27.5, -33.0, -39.5, -44.5, -48.4]]))
    centreline = np.insert(border + 2 * compute_normals(border), 0, 0, axis=0)
    image = add_artery(pack.load_t1w_template(), centreline, 2.0, relative_intensity * TEMPLATE_TISSUE_MODEL.white)

    actual = segment_aligned_image(image).volumes_mm3[PONS_CHANNELS].sum()

    assert actual == pytest.approx(baseline.volumes_mm3[PONS_CHANNELS].sum(), rel=0.01)  # the artery would add 2%


def test_volumes_are_independent_of_local_gain(baseline):
    template = pack.load_t1w_template()
    csf = TEMPLATE_TISSUE_MODEL.csf
    actual = segment_aligned_image(template.with_data(csf + 0.9 * (template.data - csf)))
    assert actual.volumes_mm3[:6] == pytest.approx(baseline.volumes_mm3[:6], rel=0.003)
