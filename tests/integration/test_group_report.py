"""The group report of a study of tables: its findings, methods text, layout and downloads."""

import csv
import re
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from bids_app.dataset import files
from bids_app.stats import folds
from tests.conftest import read_tsv
from tests.support.reports import (
    find_unsupported_findings,
    parse_findings,
    parse_report_table,
    validate_and_read_methods,
)
from tests.support.scans import run_parkscan
from tools.browser import find_open_page_errors, open_monitored_page

# These names exercise wrapping, and the escaping of formulas and HTML.
PATIENT_GROUP = "Прогрессирующий_надъядерный_паралич_с_преобладанием_паркинсонизма"  # noqa: RUF001
GROUPS = ["=1+1", "<b>x", PATIENT_GROUP]
AFFECTED_COLUMN = "<i>my_Column"
GROUP_SIZE = 16


def run_simulated_study(directory, groups, sites, *options):
    """Analyse a study whose last group is older and lower in `AFFECTED_COLUMN`, and return the analysis directory."""
    rng = np.random.default_rng(0)
    labels = np.repeat(groups, GROUP_SIZE)
    participant_count = len(labels)
    is_patient = labels == groups[-1]
    ids = pd.DataFrame({"participant_id": [f"sub-{index:03}" for index in range(participant_count)]})
    participants = ids.assign(
        group=labels,
        age=(rng.normal(65, 6, participant_count) + 5 * is_patient).round(1),
        sex=np.resize(list("FFM"), participant_count),
        site=np.resize(sites, participant_count),
    )
    features = pd.DataFrame(rng.normal(20, 1, (participant_count, 3)), columns=[AFFECTED_COLUMN, "f1", "f2"])
    features[AFFECTED_COLUMN] -= 4 * is_patient
    (directory / "bids").mkdir()
    participants.to_csv(directory / "bids/participants.tsv", sep="\t", index=False)
    files.write_table(directory / "table.tsv", ids.join(features))
    default_options = ["--features-table", directory / "table.tsv", "--nprocs", 1, "--analyses", "compare", "classify"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folds, "MAX_LEAVE_TWO_OUT_PAIRS", 5)
        assert run_parkscan(directory / "bids", directory / "out", "group", *default_options, *options) == 0
    return directory / "out/group/main"


def parse_body_rows(report_html, anchor):
    (_, *rows), _ = parse_report_table(report_html, anchor)
    return rows


def download_figure(page, figure, directory):
    """Click the save button of the locator `figure`, and return the path of the download in `directory`."""
    with page.expect_download() as download:
        figure.get_by_role("button").click()
    path = directory / download.value.suggested_filename
    download.value.save_as(path)
    return path


@pytest.fixture(scope="module")
def analysis_directory(tmp_path_factory):
    """The outputs of a study of three groups at two sites."""
    return run_simulated_study(tmp_path_factory.mktemp("two_sites"), GROUPS, ["north", "south"], "--permutations", 99)


@pytest.fixture(scope="module")
def report_html(analysis_directory):
    return (analysis_directory / "report.html").read_text()


@pytest.fixture(scope="module")
def browser_session(analysis_directory, browser, tmp_path_factory):
    """The layout of the report in a browser, Table 1 as copied and as downloaded, and one downloaded figure."""
    directory = tmp_path_factory.mktemp("downloads")
    with open_monitored_page(browser) as (page, console_errors):
        page.goto((analysis_directory / "report.html").as_uri())
        layout_errors = find_open_page_errors(page)
        summary_top_px = page.locator("#pairs").bounding_box()["y"]
        table_one = page.locator("figure.table", has_text="Table 1.")
        copied_text = table_one.locator("table").evaluate(
            "table => { getSelection().selectAllChildren(table); return getSelection().toString(); }"
        )
        accuracy_figure = page.locator("figure.image", has_text="Balanced accuracy with")
        return SimpleNamespace(
            layout_errors=layout_errors,
            summary_top_px=summary_top_px,
            copied_rows=[line.split("\t") for line in copied_text.strip("\n").splitlines()],
            table_path=download_figure(page, table_one, directory),
            figure_path=download_figure(page, accuracy_figure, directory),
            console_errors=console_errors,
        )


def test_methods_describe_sites_and_no_imaging(analysis_directory):
    methods = validate_and_read_methods(analysis_directory)
    assert all(phrase in methods for phrase in ("within sites", "Johnson 2007", "one site at a time"))
    assert not re.search("scan|T1w|motion|intracranial|template", methods.replace("parkscan", ""))


def test_classification_table_matches_summary_file(analysis_directory, report_html):
    summary = read_tsv(analysis_directory / "classification/summary.tsv").query("headline == 1")
    for cells, row in zip(parse_body_rows(report_html, "classified"), summary.itertuples(), strict=True):
        assert cells[0] == ("Told apart" if row.group_b == PATIENT_GROUP else "Not told apart")
        assert cells[3] == f"{row.balanced_accuracy:.0%} ({row.ci_low:.0%} to {row.ci_high:.0%})"
        assert float(cells[-1].lstrip("<>≤")) == pytest.approx(row.p_holm, abs=0.011)


def test_difference_table_matches_effects_file(analysis_directory, report_html):
    top_effects = read_tsv(analysis_directory / "comparison/effects.tsv").drop_duplicates(["group_a", "group_b"])
    for cells, row in zip(parse_body_rows(report_html, "differences"), top_effects.itertuples(), strict=True):
        expected = [row.feature, f"{row.percent:+.1f}%", f"{row.d:.2f} ({row.ci_low:.2f} to {row.ci_high:.2f})"]
        assert cells[2:5] == expected


def test_summary_table_matches_classification_table(report_html):
    actual = [[row[1], row[2], row[4]] for row in parse_body_rows(report_html, "pairs")]
    expected = [[row[1], row[3], row[-1]] for row in parse_body_rows(report_html, "classified")]
    assert actual == expected


def test_find_unsupported_findings_detects_number_from_another_row(report_html):
    first_auc, second_auc, *_ = (
        re.search(r"AUC \S+", text)[0] for text, anchor in parse_findings(report_html) if anchor == "classified"
    )
    assert len(find_unsupported_findings(report_html.replace(first_auc, second_auc, 1))) == 1


@pytest.mark.usefixtures("disabled_rendering")
@pytest.mark.parametrize(
    ("options", "expected_phrase", "forbidden_pattern"),
    [
        ([], "age, age squared and sex", "site|Johnson"),
        (["--covariates", "none", "--match-on", "none"], "No covariate was adjusted for", "site|age|sex|Li 2019|match"),
    ],
    ids=["one site", "no covariate"],
)
def test_methods_omit_steps_that_did_not_run(tmp_path, options, expected_phrase, forbidden_pattern):
    directory = run_simulated_study(tmp_path, ["control", "PSP"], ["north"], "--permutations", 19, *options)
    methods = validate_and_read_methods(directory)
    (row,) = parse_body_rows((directory / "report.html").read_text(), "classified")
    assert (row[0], row[-1]) == ("Too few permutations", "≤0.050")
    assert expected_phrase in methods
    assert not re.search(rf"\b({forbidden_pattern}|Holm|scans?|validation set)", methods)


def test_report_has_no_layout_or_console_errors(browser_session):
    assert browser_session.layout_errors == []
    assert browser_session.console_errors == []


def test_summary_table_is_at_top_of_report(browser_session):
    assert browser_session.summary_top_px < 200


def test_copied_table_one_keeps_its_columns(browser_session):
    rows = browser_session.copied_rows
    assert sorted(rows[0][1:-1]) == [f"{name} (n = {GROUP_SIZE})" for name in sorted(GROUPS)]
    assert {len(row) for row in rows} == {5}


def test_table_one_ages_match_participants_file(analysis_directory, browser_session):
    headings, age_row, *_ = browser_session.copied_rows
    ages_by_group = read_tsv(analysis_directory.parents[2] / "bids/participants.tsv").groupby("group")["age"]
    for heading, cell in zip(headings[1:-1], age_row[1:-1], strict=True):
        ages = ages_by_group.get_group(heading.removesuffix(f" (n = {GROUP_SIZE})"))
        assert cell == f"{ages.mean():.1f} ({ages.std():.1f})"


def test_downloaded_table_is_copied_text_with_formulas_escaped(browser_session):
    actual = list(csv.reader(browser_session.table_path.read_text(encoding="utf-8-sig").splitlines()))
    assert browser_session.table_path.name == "Table-1.csv"
    assert actual == [list(map(files.escape_formula, row)) for row in browser_session.copied_rows]
    assert "'=1+1 (n = 16)" in actual[0]


def test_downloaded_figure_is_output_svg_with_editable_text(analysis_directory, browser_session):
    assert browser_session.figure_path.read_bytes() == (analysis_directory / "figures/accuracy.svg").read_bytes()
    assert "=1+1 against <b>x" in ElementTree.parse(browser_session.figure_path).getroot().itertext()
