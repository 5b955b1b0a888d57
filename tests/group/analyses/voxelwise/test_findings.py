"""The bounds on p-values in the tables, findings and report section of TBSS and VBM."""

from pathlib import Path

import numpy as np
import pandas as pd

from bids_app.group.analyses.voxelwise import findings
from bids_app.group.analyses.voxelwise.inference import VoxelwiseContrast
from bids_app.group.analyses.voxelwise.tables import VoxelwiseMetric, build_voxelwise_tables
from bids_app.group.analyses.voxelwise.tbss import TBSS_METHOD
from bids_app.group.features.clusters import ClusterFinder
from bids_app.report.rendering import render_template_file
from simulators.skeleton import crop_template_skeleton
from tests.support.reports import parse_report_table


def build_tables(permutation_count, **p_value_by_metric):
    """Return the formatted summary and the clusters of tests in which every voxel has the given p-value."""
    metric = VoxelwiseMetric(None, ClusterFinder(crop_template_skeleton((20, -20, 20), 500)))
    contrasts = {
        ("HC", "PSP", name): VoxelwiseContrast(np.ones(500), np.ones(500), np.full(500, p_value))
        for name, p_value in p_value_by_metric.items()
    }
    group_sizes = dict.fromkeys(contrasts, (9, 9))
    metrics = dict.fromkeys(p_value_by_metric, metric)
    summary, clusters = build_voxelwise_tables(contrasts, group_sizes, metrics, permutation_count)
    return findings.format_voxelwise_summary(TBSS_METHOD, summary), clusters


def test_tables_flag_p_values_at_floor():
    summary, clusters = build_tables(199, fa=1 / 200, md=4 / 200)
    assert summary[["p_fwe_is_bound", "p_holm_is_bound"]].to_numpy().tolist() == [[1, 1], [0, 0]]
    pd.testing.assert_series_equal(clusters["p_fwe_is_bound"] == 1, clusters["metric"] == "fa", check_names=False)


def test_findings_and_section_display_bounds():
    summary, clusters = build_tables(199, fa=1 / 200, md=4 / 200)
    at_floor, above_floor = findings.build_voxelwise_findings(TBSS_METHOD, summary, clusters)
    assert "p ≤ 0.005, and p ≤ 0.010" in at_floor.text
    assert "p = 0.020, and p = 0.020" in above_floor.text
    context = {"method": TBSS_METHOD, "directory": "tbss", "summary": summary, "figures": {}}
    context["clusters"] = findings.format_cluster_table(TBSS_METHOD, clusters)
    section = render_template_file(Path(findings.__file__).with_name("section.html"), **context)
    (_, *rows), _ = parse_report_table(section, "tbss-tests")
    assert [row[-2:] for row in rows] == [["≤0.005", "≤0.010"], ["0.020", "0.020"]]
    assert section.count(">0.005<") == 0


def test_too_few_permutations_are_not_reported_as_no_difference():
    summary, clusters = build_tables(9, fa=1 / 10, md=5 / 10)
    assert summary["verdict"].tolist() == ["Too few permutations", "Not shown"]
    (finding,) = findings.build_voxelwise_findings(TBSS_METHOD, summary, clusters)
    assert finding.style == "warn"
    assert findings.build_voxelwise_pair_results(TBSS_METHOD, summary)["HC", "PSP"].conclusion == "Too few permutations"
