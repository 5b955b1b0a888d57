"""The rule of overlap, in small groups."""

import numpy as np
import pandas as pd
import pytest

from bids_app.group.analyses.classify.analysis import ClassificationOptions
from bids_app.group.analyses.classify.balancing import GroupBalancer, NoOverlapError
from bids_app.group.confounds import get_overlap_skip_reason


def simulate_alike_groups(rng, patient_count, control_count, site_count):
    labels = pd.Series(np.repeat(["PSP", "control"], (patient_count, control_count)))
    variables = pd.DataFrame(
        {
            "age": rng.normal(65, 8, len(labels)),
            "sex": rng.choice(["F", "M"], len(labels)),
            "site": rng.integers(site_count, size=len(labels)).astype(str),
        }
    )
    return variables, labels


def compute_weights(variables, labels):
    return GroupBalancer(ClassificationOptions()).compute_weights(variables, labels)


@pytest.mark.parametrize("patient_count", [5, 6, 8])
@pytest.mark.parametrize(("control_count", "site_count"), [(30, 1), (30, 3), (500, 1), (500, 8)])
def test_small_group_that_resembles_controls_is_balanced(rng, patient_count, control_count, site_count):
    for _ in range(3):
        variables, labels = simulate_alike_groups(rng, patient_count, control_count, site_count)
        assert get_overlap_skip_reason(variables, labels) is None
        np.testing.assert_allclose(compute_weights(variables, labels).groupby(labels).sum(), 1)


@pytest.mark.parametrize("patient_count", [5, 8])
def test_small_group_with_one_overlapping_participant_is_rejected_for_age(rng, patient_count):
    variables, labels = simulate_alike_groups(rng, patient_count, 500, 3)
    variables["age"] = np.concatenate([[55], rng.uniform(80, 90, patient_count - 1), rng.uniform(30, 60, 500)])
    with pytest.raises(NoOverlapError, match=f"{patient_count} people of PSP .* differ most in age"):
        compute_weights(variables, labels)


def test_large_group_with_two_overlapping_participants_is_rejected_for_site(rng):
    variables, labels = simulate_alike_groups(rng, 5, 60, 1)
    variables["site"] = np.repeat(["clinic", "biobank"], (7, 58))
    with pytest.raises(NoOverlapError, match=r"in site\. Only 2 of the 60 people of control"):
        compute_weights(variables, labels)
