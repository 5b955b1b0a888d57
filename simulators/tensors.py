"""A synthetic diffusion tensor field in template space."""

import numpy as np

from bids_app.core.atlases import pack
from bids_app.core.imaging.sampling import resample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.simulate.scanner import compute_fibre_dyads


def simulate_template_tensors() -> Volume:
    """Return tensors (xx, xy, xz, yy, yz, zz) at 2 mm, with the template's FA and an MD of 0.0008 mm²/s."""
    dyads = compute_fibre_dyads()
    fa = np.minimum(resample_volume(pack.load_fa_template(), dyads.grid).data, 0.9)
    anisotropy = fa / np.sqrt(3 - 2 * fa**2)
    identity = np.array([1, 0, 0, 1, 0, 1], np.float32)[:, None, None, None]
    return dyads.with_data(
        8e-4 * (fa > 0) * ((1 - anisotropy) * identity + 3 * anisotropy * dyads.data[[0, 1, 2, 4, 5, 8]])
    )
