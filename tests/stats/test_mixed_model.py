import numpy as np
import pytest

from bids_app.stats.mixed_model import fit_random_intercept_model


def make_repeated_measures(intercept_sd):
    """Return x, y and participant indices from a deterministic formula, so that R can reproduce them."""
    rows = np.arange(60)
    participant_indices = np.floor(rows**1.3 / 8).astype(int)
    x = (rows * 7 % 11 + participant_indices % 5).astype(float)
    y = 2 + 0.3 * x + intercept_sd * np.sin(participant_indices * 2.1) + np.sin(rows * rows * 0.7)
    return x, y, participant_indices


@pytest.mark.parametrize(
    ("intercept_sd", "expected"),
    [
        (0, [0.270346, 0.0236922, 58.0, 1.86336e-16, 0.688169, 0.688169]),
        (0.6, [0.279702, 0.0267463, 54.97, 1.10369e-14, 0.631986, 0.72258]),
        (3, [0.298364, 0.0316587, 35.9058, 3.03264e-11, 0.20336, 0.923305]),
    ],
)
def test_random_intercept_model_matches_lmertest(intercept_sd, expected):
    """`expected` is the slope, standard error, df and p of R's lmerTest 3.1.3, then R² from its variance components."""
    fit = fit_random_intercept_model(*make_repeated_measures(intercept_sd))
    assert list(vars(fit).values()) == pytest.approx(expected, rel=2e-3)
