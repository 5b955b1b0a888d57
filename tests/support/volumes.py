"""Random images for the property tests of `core.imaging`."""

import numpy as np
from hypothesis import strategies as st

from bids_app.core.imaging.affine import make_rotation
from bids_app.core.imaging.volume import Volume, make_translation

SEEDS = st.integers(0, 2**32 - 1)


def draw_random_volume(rng):
    """Draw a small, oblique volume with anisotropic voxels, in a random storage order."""
    axes = np.eye(4)
    axes[:3, :3] = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3) * rng.uniform(0.7, 3, 3)
    affine = make_translation(rng.normal(0, 50, 3)) @ make_rotation(rng.uniform(-15, 15, 3), np.zeros(3)) @ axes
    return Volume(rng.random(rng.integers(5, 12, 3), np.float32), affine)
