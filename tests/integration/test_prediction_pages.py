"""The content and the print layout of prediction sheets and of predictions.html."""

import re
from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_app.dataset import files
from bids_app.group import publishing
from bids_app.group.analyses.classify.classifier import ClassDecision
from bids_app.group.prediction.storage import read_model
from bids_app.learn import validation
from bids_app.stats import folds
from tests.support.reports import extract_visible_text
from tests.support.scans import run_parkscan
from tests.support.shortcuts import reduce_resampling
from tools.browser import count_printed_pages, find_open_page_errors, open_monitored_page

# The names test the escaping of formulas and HTML, and the wrapping of long non-ASCII words.
NULL_GROUP = "=1+1"  # has the distribution of the controls
PATIENT_GROUP = "<b>x " + "Прогрессирующийнадъядерныйпаралич" * 2
GROUPS = ["control", NULL_GROUP, PATIENT_GROUP]
DECREASED_FEATURE = "мозг<b>x"
INCREASED_FEATURE = "желудочек"
FEATURES = [DECREASED_FEATURE, INCREASED_FEATURE, "f2", "f3"]
DISEASE_EFFECT = np.array([-4, 4, -4, 0])

group_weights = st.lists(st.floats(0.01, 1), min_size=3, max_size=3)


@dataclass(frozen=True)
class RenderedSheet:
    text: str
    has_warning_style: bool
    printed_page_count: int
    adjacent_link_count: int


def write_dataset(bids_directory, values, **metadata):
    """Write participants.tsv with the columns `metadata`, and a table of `values`. Return the options to read it."""
    ids = pd.DataFrame({"participant_id": [f"sub-{index:02}" for index in range(len(values))]})
    bids_directory.mkdir()
    ids.assign(**metadata).to_csv(bids_directory / "participants.tsv", sep="\t", index=False)
    files.write_table(bids_directory / "table.tsv", ids.join(pd.DataFrame(values + 20, columns=FEATURES)))
    return ["--features-table", bids_directory / "table.tsv", "--nprocs", 1]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    rng = np.random.default_rng(0)
    values = rng.standard_normal((45, 4)) + np.outer(np.arange(45) >= 30, DISEASE_EFFECT)
    ages = rng.uniform(55, 75, 45).round()
    options = write_dataset(directory / "bids", values, group=np.repeat(GROUPS, 15), age=ages)
    options += ["--analyses", "classify", "stage", "--permutations", 0, "--match-on", "none"]
    with pytest.MonkeyPatch.context() as patch:  # These tests need neither the study's figures nor its intervals.
        patch.setattr(validation, "OUTER_REPEAT_COUNT", 1)
        patch.setattr(folds, "MAX_LEAVE_TWO_OUT_PAIRS", 2)
        reduce_resampling(patch)
        patch.setattr(publishing, "render_figure", lambda _: {})
        assert run_parkscan(directory / "bids", directory / "out", "group", *options) == 0
    return directory / "out/group/main/model"


@pytest.fixture(scope="module")
def output_directory(model_directory, tmp_path_factory):
    """The outputs of three jobs, which score a control (sub-00), a patient (sub-01) and an outlier (sub-02)."""
    directory = tmp_path_factory.mktemp("scored")
    values = np.outer([0, 1, 2], DISEASE_EFFECT) + np.array([0.11, 0.12, 0.13, 0.14])
    options = write_dataset(directory / "bids", values, age=[64, 66, 30], group=GROUPS, scan_date="2026-03-14")
    options += ["--model", model_directory]
    for label in ("00", "02", "01"):
        assert (
            run_parkscan(directory / "bids", directory / "out", "predict", *options, "--participant-label", label) == 0
        )
    return directory / "out"


@pytest.fixture(scope="module")
def classifier(model_directory):
    return read_model(model_directory.parent)[0].components["classify"].classifiers[0]


@pytest.fixture(scope="module")
def sheets(output_directory, browser):
    """The sheets of the control, the patient and the outlier."""
    rendered_sheets = []
    with open_monitored_page(browser) as (page, errors):
        for index in range(3):
            page.goto((output_directory / f"sub-0{index}.html").as_uri())
            rendered_sheets.append(
                RenderedSheet(
                    text=page.inner_text(".sheet"),
                    has_warning_style="warn" in page.get_attribute(".result", "class"),
                    printed_page_count=count_printed_pages(page),
                    adjacent_link_count=page.locator("nav [rel]").count(),
                )
            )
        assert errors == []
    return rendered_sheets


def to_probabilities(weights):
    return dict(zip(GROUPS, np.divide(weights, sum(weights)), strict=True))


def test_classifier_records_discriminable_pairs(classifier):
    assert not classifier.can_discriminate(NULL_GROUP, "control")
    assert classifier.can_discriminate("control", PATIENT_GROUP)
    assert classifier.can_discriminate(PATIENT_GROUP, NULL_GROUP)


@given(group_weights)
def test_decision_needs_wide_margin_over_discriminable_group(classifier, weights):
    probabilities = to_probabilities(weights)
    first, second, _ = sorted(GROUPS, key=lambda group: -probabilities[group])
    has_wide_margin = probabilities[first] >= 2 * probabilities[second]
    decision = ClassDecision.from_probabilities(probabilities, classifier)
    assert decision.is_decisive == (has_wide_margin and PATIENT_GROUP in (first, second))
    assert decision.candidate_groups[:2] == ([first] if decision.is_decisive else [first, second])
    assert decision.is_uncertain == (not has_wide_margin or first != PATIENT_GROUP)


@given(group_weights)
def test_chance_level_classifier_without_pairwise_metrics_is_never_decisive(classifier, weights):
    """A model of format 1 has no pairwise metrics."""
    chance_level_classifier = replace(classifier, metrics=replace(classifier.metrics, pairwise_metrics=[], ci_low=0.3))
    assert not ClassDecision.from_probabilities(to_probabilities(weights), chance_level_classifier).is_decisive


def test_sheet_prints_on_one_page(sheets):
    assert [sheet.printed_page_count for sheet in sheets] == [1, 1, 1]


def test_pages_of_separate_jobs_link_to_adjacent_participants(sheets):
    assert [sheet.adjacent_link_count for sheet in sheets] == [1, 2, 1]


def test_only_uncertain_results_have_warning_style(sheets):
    assert [sheet.has_warning_style for sheet in sheets] == [True, False, True]


def test_control_sheet_reports_indiscriminable_groups(sheets):
    text = sheets[0].text
    assert re.search(r"Too close to call between (control|=1\+1) \(\d+%\) and (control|=1\+1) ", text)
    assert "was not shown to tell" in text
    assert "If the person has" not in text


@pytest.mark.parametrize(
    "expected",
    [
        pytest.param(["sub-01", "66 years", "2026-03-14", str(date.today().year), "main ("], id="header"),
        pytest.param([f"Most like {PATIENT_GROUP} ("], id="diagnosis"),
        pytest.param([f"If the person has {PATIENT_GROUP}: stage 3 of "], id="stage"),
        pytest.param([f"lower {DECREASED_FEATURE}", f"higher {INCREASED_FEATURE}", "lower f2"], id="events"),
    ],
)
def test_patient_sheet_has_text(sheets, expected):
    assert [phrase for phrase in expected if phrase not in sheets[1].text] == []


def test_patient_sheet_reports_abnormal_value_with_reference_range(sheets):
    assert re.search(rf"{INCREASED_FEATURE} is (much )?higher than expected: 24\.1\d*, against \d", sheets[1].text)


def test_outlier_sheet_warns_about_age(sheets):
    assert "Age 30 is outside the training range" in sheets[2].text


def test_print_all_checkbox_prints_full_report(output_directory, browser):
    with open_monitored_page(browser) as (page, errors):
        page.goto((output_directory / "sub-02.html").as_uri())
        assert find_open_page_errors(page) == []
        page.check("#print-all")
        assert find_open_page_errors(page) == errors == []
        assert count_printed_pages(page) > 1


def test_sheet_with_many_caveats_prints_on_one_page(output_directory, browser, tmp_path):
    list_tag = '<ul class="caveats">'
    caveat = "<li>" + "The scan is unlike the study's. " * 6
    html = (output_directory / "sub-02.html").read_text()
    assert list_tag in html
    (tmp_path / "long.html").write_text(html.replace(list_tag, list_tag + caveat * 25))
    with open_monitored_page(browser) as (page, _):
        page.goto((tmp_path / "long.html").as_uri())
        assert count_printed_pages(page) == 1


def test_overview_download_has_every_column_as_text(output_directory, browser):
    with open_monitored_page(browser) as (page, errors):
        page.goto((output_directory / "predictions.html").as_uri())
        assert find_open_page_errors(page) == errors == []
        with page.expect_download() as download:
            page.click("button.save")
        table = pd.read_csv(download.value.path(), encoding="utf-8-sig")
    assert set(table) == {"Person", "Answer", "control", f"'{NULL_GROUP}", PATIENT_GROUP, "Known diagnosis", "Warnings"}
    assert table["Answer"][0].startswith("too close to call")
    assert table["Answer"][1] == PATIENT_GROUP


def test_overview_finding_matches_validation_table(output_directory):
    text = extract_visible_text((output_directory / "predictions.html").read_text())
    accuracy, low, high = re.search(r"balanced accuracy (\d+%) \(95% interval (\d+%) to (\d+%)\)", text).groups()
    assert f"Balanced accuracy {accuracy} {low} to {high} 3" in text
