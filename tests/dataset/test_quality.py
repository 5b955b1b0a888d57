import numpy as np
import pandas as pd
import pytest

from bids_app.dataset.quality import QcThresholds, apply_qc_rules, fit_qc_rules
from tests.support.normal_scores import compute_normal_scores


def evaluate_scans(scans, exclusion_method):
    thresholds = QcThresholds(
        exclusion_method, sd_threshold=2, robust_sd_threshold=3, max_step_mm=3, max_striped_volumes=5
    )
    return apply_qc_rules(scans, fit_qc_rules(scans, thresholds))


def test_qc_excludes_blur_in_all_tissues_but_not_in_csf_or_scalp_alone(rng):
    metrics = ["smoothness_csf", "smoothness_bone", "smoothness_soft_tissue"]
    scans = pd.DataFrame(3 * np.exp(rng.normal(0, 0.03, (40, 3))), columns=metrics).assign(protocol="one", failure=None)
    scans.loc[0, metrics] *= 1.25
    scans.loc[1:4, "smoothness_csf"] *= 1.4
    scans.loc[5, "smoothness_soft_tissue"] = 3 * 1.15

    qc_statuses = evaluate_scans(scans, "robust")["qc"]

    assert qc_statuses.index[qc_statuses == "excluded"].tolist() == [0]
    assert (qc_statuses[1:5] == "ok").all()


@pytest.mark.parametrize(("exclusion_method", "mild_motion_status"), [("robust", "flagged"), ("paper", "excluded")])
def test_qc_limits_are_fitted_within_protocol(exclusion_method, mild_motion_status):
    displacements = np.exp(0.25 * compute_normal_scores(40))
    displacements[:2] = [1.9, 2.4]
    main_scans = pd.DataFrame({"protocol": "one", "failure": None, "relative_displacement": displacements})
    other_scans = pd.DataFrame(
        {
            "protocol": "two",
            "failure": [None, None, None, "no brain"],
            "relative_displacement": 2.5,
            "max_relative_displacement": [2.9, 3.1, 1, np.nan],
            "striped_volumes": [5, 0, 6, np.nan],
        }
    )
    scans = pd.concat([main_scans, other_scans], ignore_index=True).assign(modality="dwi")

    actual = evaluate_scans(scans, exclusion_method)

    assert actual["qc"].tolist() == [mild_motion_status, "excluded", *["ok"] * 39, "excluded", "excluded", "excluded"]
    assert (actual["reason"].notna() == (actual["qc"] != "ok")).all()
