"""The QC review page and participants' pages in Chromium, from a keyboard review to the group run that applies it."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from bids_app.cli.configure import resolve_settings
from bids_app.dataset import files
from bids_app.dataset.status import ProcessingStatus, write_status
from bids_app.group import publishing
from bids_app.participant.options import ScanOptions
from bids_app.participant.page import write_participant_report
from tests.conftest import read_tsv
from tests.support.reports import INTERNAL_NAME_PATTERN, download_override_rows, extract_visible_text
from tests.support.scans import ANAT_STEM, DWI_STEM, read_status_json, run_parkscan
from tools.browser import find_open_page_errors, find_page_errors, open_monitored_page

PARTICIPANT_IDS = [f"sub-{number:02}" for number in range(1, 15)]
REVIEW_PAGE = "out/group/main/quality.html"
LONG_ANALYSIS_NAME = "Обзор-" + "щ" * 60
FORMULA_COMMENT = "=1+1"
LONG_COMMENT = '<b>x</b> "blurred", ' + "оченьдлинноеслово" * 12
# sub-14 is never selected, and the row for sub-02 covers both of their scans.
INITIAL_OVERRIDES = [
    ["participant_id", "session_id", "modality", "qc", "reason", "reviewer"],
    ["sub-14", "n/a", "n/a", "exclude", "withdrew", "A"],
    ["sub-02", "n/a", "n/a", "excluded", "stroke", "A"],
    ["sub-07", "ses-1", "T1w", "excluded", "ringing", "B"],
]


def copy_scan_outputs(source_directory, output_directory, participant_id, stem, qc_metrics, rng):
    """Copy the tables and images of the scan `stem` of sub-001 to `participant_id`, with noise and `qc_metrics`.

    The midbrain of sub-13 is reduced by 30%.
    """
    status = json.loads(json.dumps(read_status_json(source_directory / stem)).replace("sub-001", participant_id))
    status["outputs"] = {role: name for role, name in status["outputs"].items() if re.search("webp|stats", role)}
    for name in status["outputs"].values():
        source_path = source_directory / name.replace(participant_id, "sub-001")
        output_path = output_directory / name
        output_path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".tsv"):  # the large atlases are omitted for speed
            table = read_tsv(source_path).query("atlas in ('parkscan', 'planimetry', 'Nuclei')")
            atrophy = 0.3 * (participant_id == "sub-13") * (table["region"] == "midbrain")
            files.write_table(output_path, table.assign(value=table["value"] * rng.normal(1 - atrophy, 0.02)))
        else:
            output_path.symlink_to(source_path)
    status["inputs"] = {name: participant_id + digest for name, digest in status["inputs"].items()}
    status["qc"] |= {name: value for name, value in qc_metrics.items() if name in status["qc"]}
    files.write_json(output_directory / f"{stem}_status.json".replace("sub-001", participant_id), status)


def run_group_level(directory, *options):
    default_options = [
        *("--participant-label", *PARTICIPANT_IDS[:-1]),
        *("--features", "planimetry", "dti-Nuclei"),
        *("--analyses", "compare", "--covariates", "none", "--nprocs", 1),
    ]
    with pytest.MonkeyPatch.context() as patch:  # these tests do not read the group report's figures
        patch.setattr(publishing, "render_figure", lambda create_figure: {})
        assert run_parkscan(directory / "bids", directory / "out", "group", *default_options, *options) == 0


def rewrite_participant_page(directory, participant_id):
    """Write the page of `participant_id` as the participant level does."""
    settings = resolve_settings({"bids_dir": directory / "bids", "output_dir": directory / "out"})
    write_participant_report(participant_id, settings.get_options(ScanOptions))


def copy_study(source_directory, parent_directory):
    return shutil.copytree(source_directory, parent_directory / "copy", symlinks=True)


def read_page_text(path):
    return extract_visible_text(path.read_text())


def read_cohort(directory):
    return read_tsv(directory / "out/group/main/cohort.tsv").set_index(["participant_id", "modality"])


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def enter_decisions(page, url):
    """Open the review page at `url`, and pass, fail, undo and comment on scans by keyboard."""
    page.goto(url)
    press_keys(page, "p", "j", "p")  # the first scan failed processing and cannot be passed; the second is passed
    for anchor, comment, key in (("sub-03_ses-1_anat", FORMULA_COMMENT, "f"), ("sub-06_ses-1_anat", LONG_COMMENT, "j")):
        page.goto(f"{url}#{anchor}")
        page.wait_for_selector(f"#{anchor}[aria-current]")
        press_keys(page, "c")
        page.keyboard.type(comment[:20])  # real key events, which must not trigger shortcuts
        page.keyboard.insert_text(comment[20:])
        press_keys(page, "Enter", key)
    for anchor, key in (("sub-02_ses-1_dwi", "p"), ("sub-07_ses-1_anat", "u")):
        page.click(f"#{anchor} > img")
        press_keys(page, key)


@pytest.fixture(scope="module")
def study_directory(participant_run, tmp_path_factory):
    """A study in which sub-03's T1w is flagged, sub-04's diffusion scan is excluded, and sub-05's T1w failed.

    out/before.html is the page of sub-04 before the group run.
    """
    _, source_directory = participant_run
    directory = tmp_path_factory.mktemp("review")
    output_directory = directory / "out"
    rng = np.random.default_rng(0)
    participants = pd.DataFrame({"participant_id": PARTICIPANT_IDS, "group": ["control"] * 12 + ["<b>x"] * 2})
    files.write_table(directory / "bids/participants.tsv", participants)
    for number, participant_id in enumerate(PARTICIPANT_IDS, 1):
        qc_metrics = {
            "smoothness_bone": 4.4 if number == 3 else 4 + number / 200,
            "smoothness_soft_tissue": 4.5,
            "max_relative_displacement": 3.004 if number == 4 else 1,
        }
        for stem in [ANAT_STEM, DWI_STEM] if number in (2, 4) else [ANAT_STEM]:
            copy_scan_outputs(source_directory, output_directory, participant_id, stem, qc_metrics, rng)
    failure = ProcessingStatus(status="failed", reason="<b>x is truncated")
    write_status(output_directory / f"{ANAT_STEM}_status.json".replace("sub-001", "sub-05"), failure)
    for participant_id in ("sub-03", "sub-04", "sub-05", "sub-13"):
        rewrite_participant_page(directory, participant_id)
    shutil.copy(output_directory / "sub-04.html", output_directory / "before.html")
    (directory / "overrides.tsv").write_text("".join("\t".join(row) + "\n" for row in INITIAL_OVERRIDES))
    run_group_level(directory, "--qc-overrides", directory / "overrides.tsv")
    return directory


@pytest.fixture(scope="module")
def scan_texts(study_directory, browser):
    """The text of each row of the review page, by anchor, in display order."""
    with open_monitored_page(browser) as (page, errors):
        page.goto((study_directory / REVIEW_PAGE).as_uri())
        texts = dict(page.locator("#scans > li").evaluate_all("rows => rows.map(row => [row.id, row.innerText])"))
    assert errors == []
    return texts


@pytest.fixture(scope="module")
def review(study_directory, browser, tmp_path_factory):
    """The observations from one browser session on a copy of the study: review, reload, save, group run, save again."""
    directory = copy_study(study_directory, tmp_path_factory.mktemp("reviewed"))
    url = (directory / REVIEW_PAGE).as_uri()
    result = SimpleNamespace(directory=directory)
    with open_monitored_page(browser) as (page, result.console_errors):
        enter_decisions(page, url)
        page.reload()
        result.reloaded_anchor = page.locator("[aria-current]").get_attribute("id")
        result.reloaded_text = page.inner_text("#sub-06_ses-1_anat")
        result.layout_errors = find_open_page_errors(page)
        result.saved_rows = download_override_rows(page, directory / "saved.tsv")

        page.goto((study_directory / REVIEW_PAGE).as_uri())  # the same labels and scans, in another directory
        result.other_study_pending_count = page.locator(".decision").count()

        run_group_level(directory, "--qc-overrides", directory / "saved.tsv")
        page.goto(url)
        result.rerun_pending_count = page.locator(".decision").count()
        result.rerun_text = page.inner_text("#sub-06_ses-1_anat")
        result.rerun_saved_rows = download_override_rows(page, directory / "saved_again.tsv")
    return result


def test_review_page_lists_scans_worst_first(scan_texts):
    actual = [anchor.removeprefix("sub-").replace("_ses-1_", " ") for anchor in scan_texts]
    assert len(actual) == 15
    assert actual[:2] == ["05 anat", "04 dwi"]
    assert set(actual[2:5]) == {"02 anat", "02 dwi", "07 anat"}
    assert actual[5:11] == [f"{number:02} anat" for number in (3, 13, 12, 11, 10, 9)]  # by decreasing smoothness


@pytest.mark.parametrize(
    ("anchor", "expected"),
    [
        ("sub-05_ses-1_anat", "<b>x is truncated"),
        ("sub-04_ses-1_dwi", "3.004 mm. That is over the limit for exclusion, 3.000 mm."),
        ("sub-02_ses-1_dwi", "A reviewer failed it: “stroke”"),
        ("sub-03_ses-1_anat", "Flagged. It was used."),
    ],
    ids=["failed", "excluded", "overridden", "flagged"],
)
def test_review_page_explains_qc_status(scan_texts, anchor, expected):
    assert expected in scan_texts[anchor]


def test_review_page_states_relative_threshold(study_directory, scan_texts):
    smoothness = read_cohort(study_directory)["smoothness_bone"]
    threshold = smoothness.mean() + 2 * smoothness.std()
    expected = f"Smoothness of bone: 4.40 mm. That is over the limit for a flag, {threshold:.2f} mm"
    assert expected in scan_texts["sub-03_ses-1_anat"]


def test_review_page_omits_diagnoses(study_directory):
    assert "control" not in read_page_text(study_directory / REVIEW_PAGE)


def test_review_causes_no_layout_or_console_errors(review):
    assert review.layout_errors == []
    assert review.console_errors == []


def test_reload_keeps_selection_and_decisions(review):
    assert review.reloaded_anchor == "sub-07_ses-1_anat"
    assert LONG_COMMENT in review.reloaded_text


def test_saved_file_appends_decisions_to_existing_overrides(review):
    assert review.saved_rows[:2] == INITIAL_OVERRIDES[1:3]
    assert sorted(review.saved_rows[2:]) == [
        ["sub-02", "ses-1", "dwi", "ok", "stroke", "n/a"],
        ["sub-03", "ses-1", "anat", "excluded", "'=1+1", "n/a"],
        ["sub-04", "ses-1", "dwi", "ok", "n/a", "n/a"],
        ["sub-06", "ses-1", "anat", "flagged", LONG_COMMENT, "n/a"],
        ["sub-07", "ses-1", "anat", "flagged", "ringing", "n/a"],
    ]


def test_pending_decisions_do_not_appear_in_another_study(review):
    assert review.other_study_pending_count == 0


def test_group_run_applies_saved_file(review):
    cohort = read_cohort(review.directory)
    assert cohort.index[cohort["qc"] != "ok"].tolist() == [(f"sub-0{number}", "anat") for number in (2, 3, 5)]
    assert cohort.loc[("sub-03", "anat"), "reason"] == "set by --qc-overrides: =1+1"
    features = read_tsv(review.directory / "out/group/main/features/planimetry.tsv")
    assert "sub-03" not in set(features["participant_id"])
    assert "excluded in the analysis main. It was not used." in read_page_text(review.directory / "out/sub-03.html")


def test_group_run_clears_pending_decisions_without_losing_them(review):
    assert review.rerun_pending_count == 0
    assert LONG_COMMENT in review.rerun_text
    assert review.rerun_saved_rows == review.saved_rows


def test_undo_withdraws_stored_decision_without_comment(review, browser, tmp_path):
    directory = copy_study(review.directory, tmp_path)
    assert read_cohort(directory).loc[("sub-04", "dwi"), "qc"] == "ok"  # passed by the reviewer, with no comment
    with open_monitored_page(browser) as (page, _):
        page.goto(f"{(directory / REVIEW_PAGE).as_uri()}#sub-04_ses-1_dwi")
        press_keys(page, "u")
        download_override_rows(page, directory / "withdrawn.tsv")

    run_group_level(directory, "--qc-overrides", directory / "withdrawn.tsv")

    assert read_cohort(directory).loc[("sub-04", "dwi"), "qc"] == "excluded"


@pytest.mark.parametrize(
    ("page_name", "expected"),
    [
        ("sub-03", "T1w scan: flagged in the analysis main. It was used. Smoothness of bone: 4.40 mm. That is over"),
        ("sub-04", "diffusion scan: excluded in the analysis main. It was not used."),
        ("sub-05", "so it was not used. The cause: <b>x is truncated."),
        ("before", "will leave it out. Largest displacement between volumes: 3.004 mm"),
    ],
    ids=["flagged", "excluded", "failed", "before group run"],
)
def test_participant_page_explains_qc_status(study_directory, page_name, expected):
    assert expected in read_page_text(study_directory / f"out/{page_name}.html")


def test_participant_page_links_to_adjacent_pages(study_directory):
    actual = re.findall(r'<a rel="(\w+)" href="(.*?)"', (study_directory / "out/sub-05.html").read_text())
    assert actual == [("prev", "sub-04.html"), ("next", "sub-13.html")]


def test_participant_page_shows_no_internal_names(study_directory):
    text = re.sub(r"\S+\.nii\.gz", "", read_page_text(study_directory / "out/sub-04.html"))
    assert INTERNAL_NAME_PATTERN.findall(text) == []


@pytest.mark.parametrize(
    ("participant_id", "is_abnormal"), [("sub-04", False), ("sub-13", True)], ids=["held-out control", "patient"]
)
def test_reference_range_agrees_with_z_score(study_directory, participant_id, is_abnormal):
    z_scores = read_tsv(study_directory / "out/group/main/norms/z_scores.tsv").set_index("participant_id")
    row_pattern = r"midbrain: midsagittal area \(mm²\)</td>" + r"<td.*?>(.*?)</td>" * 3
    page_html = (study_directory / f"out/{participant_id}.html").read_text()
    value, reference_range, z_score = re.search(row_pattern, page_html).groups()
    low, high = map(float, reference_range.split(" to "))
    assert float(z_score) == round(z_scores.loc[participant_id, "z_planimetry_midbrain_area"], 1)
    assert (not low <= float(value) <= high) == (abs(float(z_score)) > 2) == is_abnormal


def test_participant_pages_have_no_errors_before_or_after_group_run(study_directory, browser):
    paths = [study_directory / f"out/{name}.html" for name in ("before", "sub-03", "sub-05")]
    assert find_page_errors(browser, *paths) == []


@pytest.mark.parametrize(
    ("relative_url", "selector"),
    [("out/sub-03.html", ".layers >> nth=1"), (f"{REVIEW_PAGE}#sub-03_ses-1_anat", "#image")],
    ids=["participant page", "review page"],
)
def test_overlays_toggle_in_page_and_in_zoom_dialog(study_directory, browser, relative_url, selector):
    with open_monitored_page(browser) as (page, errors):
        page.goto(f"{study_directory.as_uri()}/{relative_url}")
        image = page.locator(selector).locator("img:visible")
        overlay_url = image.get_attribute("src")
        width_px = image.bounding_box()["width"]
        press_keys(page, "o")
        assert image.get_attribute("src") != overlay_url

        image.click()
        press_keys(page, "o")
        zoomed_image = page.locator("dialog img:visible")
        assert zoomed_image.get_attribute("src") == overlay_url
        assert zoomed_image.bounding_box()["width"] > 1.5 * width_px
        press_keys(page, "Escape")
        page.wait_for_selector("dialog", state="detached")
        assert errors == []


def test_rewritten_page_equals_page_updated_by_group_run(study_directory, tmp_path):
    directory = copy_study(study_directory, tmp_path)
    page_path = directory / "out/sub-03.html"
    expected = page_path.read_text()
    rewrite_participant_page(directory, "sub-03")
    assert page_path.read_text() == expected


def test_page_shows_status_in_each_analysis_until_scan_changes(study_directory, browser, tmp_path):
    directory = copy_study(study_directory, tmp_path)
    page_path = directory / "out/sub-03.html"
    options = ["--analysis-name", LONG_ANALYSIS_NAME, "--exclusion", "paper", "--participant-label"]
    run_group_level(directory, *options, *PARTICIPANT_IDS[2:])
    assert "flagged in the analysis main." in read_page_text(page_path)
    assert f"excluded in the analysis {LONG_ANALYSIS_NAME}." in read_page_text(page_path)

    shutil.rmtree(directory / "out/group/main")
    stem = directory / "out" / ANAT_STEM.replace("sub-001", "sub-03")
    changed_status = read_status_json(stem) | {"inputs": {"T1w.nii": "another"}}
    files.write_json(stem.with_name(f"{stem.name}_status.json"), changed_status)
    rewrite_participant_page(directory, "sub-03")
    assert "have changed since" in read_page_text(page_path)
    assert not re.search("flagged|excluded|Beside the", read_page_text(page_path))
    assert find_page_errors(browser, page_path, directory / "out/group" / LONG_ANALYSIS_NAME / "quality.html") == []
