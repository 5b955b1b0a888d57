import numpy as np

from bids_app.simulate.tables import Disease
from bids_app.staging.model import compute_group_differences
from bids_app.staging.selection import select_staging_biomarkers


def test_lenient_rule_adds_weaker_biomarkers_only_after_a_bonferroni_result(rng):
    sample, _ = Disease(patients=30, controls=30).draw(rng)
    lenient_columns = select_staging_biomarkers(sample, "lenient").column_indices
    np.testing.assert_array_equal(lenient_columns, np.flatnonzero(compute_group_differences(sample)[1] < 0.2))
    assert set(select_staging_biomarkers(sample, "bonferroni").column_indices) < set(lenient_columns)

    null_reasons = [
        select_staging_biomarkers(Disease(shifts=(0, 0)).draw(rng)[0], "lenient").skip_reason for _ in range(100)
    ]
    assert sum(reason.code == "no_significant_biomarker" for reason in null_reasons if reason) >= 90


def test_small_group_is_skipped(rng):
    reason = select_staging_biomarkers(Disease(patients=4).draw(rng)[0], "lenient").skip_reason
    assert reason.code == "staging_group_too_small"
    assert reason.parameters["patient_count"] == 4


def test_constant_and_missing_columns_are_excluded(rng):
    sample, _ = Disease(biomarkers=4).draw(rng)
    sample.values[:, 0] = 7
    sample.values[sample.is_patient, 1] = np.nan
    selection = select_staging_biomarkers(sample, "lenient", requested_columns=np.arange(4))
    assert selection.column_indices.tolist() == [2, 3]
    assert selection.skip_reason.code == "too_few_usable_biomarkers"
