"""Staging and subtypes give one verdict, whether they run together or apart."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.conftest import read_tsv
from tests.support.progression import SEQUENTIAL_DISEASE, read_page_text, run_on_table, write_biomarker_study
from tests.support.reports import validate_and_read_methods

pytestmark = pytest.mark.usefixtures("disabled_rendering", "reduced_resampling")


def run_analysis(study_directory, name, *options):
    output_directory = study_directory / name
    assert run_on_table(study_directory / "bids", output_directory, "group", "--analyses", name, *options) == 0
    return output_directory / "group/main"


@pytest.mark.parametrize(("shares", "max_subtypes", "expected_count"), [((1,), 4, 1), ((1, 1), 2, 2), ((1, 1), 1, 1)])
def test_separate_runs_report_the_same_test(tmp_path, rng, shares, max_subtypes, expected_count):
    is_split = len(shares) > 1
    disease = replace(SEQUENTIAL_DISEASE, patients=50, controls=30, shares=shares, opposed=is_split)
    write_biomarker_study(tmp_path / "bids", disease.draw(rng)[0])
    verdict = json.loads((run_analysis(tmp_path, "stage") / "staging/PSP/verdict.json").read_text())
    group_directory = run_analysis(tmp_path, "subtype", "--max-subtypes", max_subtypes)

    selection = read_tsv(group_directory / "subtypes/PSP/selection.tsv").set_index("subtypes")
    expected = np.array([verdict["subtypes"]["log_bayes_factor"], verdict["subtypes"]["p_value"]], float)
    np.testing.assert_allclose(selection.loc[2, ["split_log_bayes_factor", "split_p_value"]], expected, rtol=1e-5)
    assert selection["chosen"].idxmax() == expected_count
    assert (verdict["verdict"] == "subtypes") == is_split
    assert ("no split into subtypes was shown" in read_page_text(group_directory / "report.html")) != is_split
    assert "two orders were compared with one" in validate_and_read_methods(group_directory)
