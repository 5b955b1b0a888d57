"""The findings that warn of confounding."""

import pandas as pd

from bids_app.group.analyses.classify.findings import build_classification_findings, summarise_confounding
from bids_app.group.features.specs import build_imaging_block_specs

PAIR = {"group_a": "a", "group_b": "b"}
MODALITIES_BY_SET = {"volumes": ("anat",), "dti-roi": ("dwi",)}


def build_confounding_findings(volume_weight, dti_weight):
    """Return the findings for an ensemble of two feature sets, of which only dti-roi is confounded."""
    set_names = list(MODALITIES_BY_SET)
    nested = pd.DataFrame({"features": set_names, **PAIR, "confounds_accuracy_plain": [0.9, 0.6]})
    balance = pd.DataFrame({"features": set_names, **PAIR, "variable": ["tiv", "motion (dwi)"], "before": [0.1, 0.8]})
    weights = pd.DataFrame({"set": set_names, **PAIR, "scheme": "nested", "share": [volume_weight, dti_weight]})
    confounding = summarise_confounding(nested, {"balance": balance, "shares": weights}, MODALITIES_BY_SET)
    return build_classification_findings(nested[:0], confounding, build_imaging_block_specs({}))


def test_confounding_finding_takes_all_values_from_one_feature_set():
    (finding,) = build_confounding_findings(0.5, 0.5)
    assert "diffusion motion (0.8 SD), and the confounds alone gave an accuracy of 60%" in finding.text


def test_feature_set_with_zero_weight_has_no_confounding_finding():
    assert build_confounding_findings(1, 0) == []
