"""Speed of the QC review page for a large study. Requires the demo in SCRATCH/demo, and Chromium."""

import time
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from playwright.sync_api import CDPSession

from benchmarks.common import measure_cpu_time, read_tsv, remove_directory, run_checks, run_parkscan
from bids_app.dataset import files
from bids_app.dataset.layout import VisitId
from bids_app.dataset.status import get_status_path, read_status, write_status
from bids_app.group import run as group_run
from tools.browser import launch_chromium, open_monitored_page

_PARTICIPANT_COUNT = 1000
_TABLE_COPY_COUNT = 40  # noisy copies of each regional table, which the participants use cyclically
_DECISION_COUNT = 20
_NEXT_FRAME_SCRIPT = "new Promise(requestAnimationFrame)"
_SOURCE_ID = "sub-001"


def _write_large_study(source_directory: Path, bids_directory: Path, output_directory: Path) -> None:
    """Give each participant the figures and page of one demo participant, and noisy copies of its measures."""
    rng = np.random.default_rng(0)
    participant_ids = [f"sub-{index:04}" for index in range(_PARTICIPANT_COUNT)]
    participants = {
        "participant_id": participant_ids,
        "group": rng.choice(["control", "PSP"], _PARTICIPANT_COUNT),
        "age": rng.integers(55, 80, _PARTICIPANT_COUNT),
    }
    files.write_table(bids_directory / "participants.tsv", pd.DataFrame(participants))
    for modality in ("anat", "dwi"):
        status = read_status(get_status_path(source_directory, VisitId(_SOURCE_ID, "ses-1"), modality))
        table_role = next(role for role in status.outputs if role.endswith("_stats.tsv"))
        table = read_tsv(source_directory / status.outputs[table_role])
        figure_paths = {role: path for role, path in status.outputs.items() if path.endswith(".webp")}
        for index, participant_id in enumerate(participant_ids):
            table_name = f"{index % _TABLE_COPY_COUNT}_{table_role}"
            if index < _TABLE_COPY_COUNT:
                noisy_table = table.assign(value=table["value"] * rng.normal(1, 0.04, len(table)))
                files.write_table(output_directory / table_name, noisy_table)
            figures = {role: path.replace(_SOURCE_ID, participant_id, 1) for role, path in figure_paths.items()}
            update = {
                "outputs": {table_role: table_name} | figures,
                "qc": {name: value and value * rng.lognormal(0, 0.05) for name, value in status.qc.items()},
                "inputs": {name: participant_id + digest for name, digest in status.inputs.items()},
            }
            status_path = get_status_path(output_directory, VisitId(participant_id, "ses-1"), modality)
            write_status(status_path, status.model_copy(update=update))
    for participant_id in participant_ids:
        (output_directory / participant_id / "figures").symlink_to(source_directory / _SOURCE_ID / "figures")
        (output_directory / f"{participant_id}.html").symlink_to(source_directory / f"{_SOURCE_ID}.html")


def _patch_with_timer(function_name: str) -> AbstractContextManager:
    """Make a function that the group level calls print its CPU time."""
    function = getattr(group_run, function_name)

    def call_with_timer(*arguments: object, **keywords: object) -> object:
        seconds, result = measure_cpu_time(lambda: function(*arguments, **keywords))
        print(f"{function_name}: {seconds:.1f} CPU s")
        return result

    return mock.patch.object(group_run, function_name, call_with_timer)


def check_large_study(_data_directory: Path, scratch_directory: Path) -> None:
    """Time the writing of the review page and the update of the participants' pages, for 1,000 participants."""
    study_directory = remove_directory(scratch_directory / "review")
    _write_large_study(scratch_directory / "demo/derivatives", study_directory / "bids", study_directory / "out")
    options = ["--analyses", "compare", "--features", "volumes", "planimetry", "dti-roi", "--covariates", "age"]
    with _patch_with_timer("write_qc_review"), _patch_with_timer("update_group_summaries"):
        run_parkscan(study_directory / "bids", study_directory / "out", "group", *options, "--nprocs", "1")


def _get_main_thread_seconds(session: CDPSession) -> float:
    """Return the cumulative CPU time of the page's main thread."""
    metrics = session.send("Performance.getMetrics")["metrics"]
    return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")


def check_page_load(_data_directory: Path, scratch_directory: Path) -> None:
    """Time the loading of the page that `large_study` wrote, three times in a new tab, and the passing of scans."""
    path = scratch_directory / "review/out/group/main/quality.html"
    print(f"quality.html: {path.stat().st_size / 1e6:.1f} MB")
    with launch_chromium() as browser:
        for _ in range(3):
            with open_monitored_page(browser) as (page, errors):
                session = page.context.new_cdp_session(page)
                session.send("Performance.enable", {"timeDomain": "threadTicks"})
                start_time = time.perf_counter()
                page.goto(path.as_uri())
                page.evaluate(f"document.querySelector('#image img').decode().then(() => {_NEXT_FRAME_SCRIPT})")
                wall_seconds = time.perf_counter() - start_time
                load_seconds = _get_main_thread_seconds(session)
                for _ in range(_DECISION_COUNT):
                    page.keyboard.press("p")
                    page.evaluate(_NEXT_FRAME_SCRIPT)
                decision_seconds = (_get_main_thread_seconds(session) - load_seconds) / _DECISION_COUNT
                print(
                    f"{page.locator('#scans > li').count()} scans load in {wall_seconds:.2f} s "
                    f"({load_seconds:.2f} CPU s); a decision takes {decision_seconds:.2f} CPU s",
                    *errors,
                )


CHECKS = {"large_study": check_large_study, "page_load": check_page_load}

if __name__ == "__main__":
    run_checks(__doc__)
