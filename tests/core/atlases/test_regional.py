import numpy as np

from bids_app.core.atlases.regional import RegionalMeasure, build_measure_table, get_low_coverage_reason, sum_by_label


def test_sum_by_label_supports_labels_beyond_eight_bits():
    labels = np.repeat([44, 300, 70_000], 32).reshape(6, 4, 4)
    sums = sum_by_label(labels, np.full(labels.shape, 0.5))
    assert dict(zip(np.flatnonzero(sums), sums[sums > 0], strict=True)) == {44: 16, 300: 16, 70_000: 16}


def test_low_coverage_reason_is_given_only_below_threshold():
    reason = get_low_coverage_reason(0.5)
    assert reason.code == "region_coverage_low"
    assert reason.parameters == {"coverage_percent": 50}
    assert get_low_coverage_reason(0.9) is None


def test_measure_table_formats_reasons_as_text():
    reasons = [get_low_coverage_reason(0.5), "read from a file", None]
    table = build_measure_table(
        RegionalMeasure.from_value_or_reason(reason, "JHU", "fornix", "fa", 0.4) for reason in reasons
    )
    assert table.columns.tolist() == ["atlas", "region", "measure", "value", "reason"]
    assert table["reason"].dropna().tolist() == ["only 50% is in the field of view", "read from a file"]
    assert table["value"].dropna().to_dict() == {2: 0.4}
