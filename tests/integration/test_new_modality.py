"""A modality that is added as one directory and one line of the registry works at the participant and group levels."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import bids_app

PACKAGE_DIRECTORY = Path(bids_app.__file__).parent
T2_BY_PARTICIPANT = {"sub-c0": 80, "sub-c1": 82, "sub-c2": 85, "sub-p0": 101, "sub-p1": 104, "sub-p2": 105}

TOY_MODALITY = """
from bids_app.core.measures import (
    MeasureDefinition, ModalityDefinition, MotionCovariate, ProcessingStage, QcMetricDefinition,
)
from bids_app.participant.modality import FeatureSetCatalog, InputCheck, Modality
from bids_app.report.captions import FigureCaption


def check_inputs(job):
    from bids_app.dataset.images import read_image_header, require_single_volume

    header = read_image_header(job.scans[0].path)
    require_single_volume(job.scans[0].path.name, header.volume_count)
    return InputCheck([header])


def run_stage(job, visit_statuses, temporary_directory):
    from io import BytesIO

    from PIL import Image

    from bids_app.core.atlases.regional import RegionalMeasure
    from bids_app.core.messages import Message
    from bids_app.dataset.images import read_volume
    from bids_app.dataset.scan_outputs import ScanOutputWriter

    volume = read_volume(job.scans[0].path)
    writer = ScanOutputWriter(temporary_directory, job.relative_directory, str(job.visit.id), volume.grid)
    writer.write_measures("desc-T2map_stats", [RegionalMeasure("parkscan", "pons", "t2", float(volume.data.mean()))])
    figure = BytesIO()
    Image.fromarray(volume.data[0].astype("uint8")).save(figure, "webp")
    writer.write_figures({"slice_T2map": figure.getvalue()})
    return {
        "qc": {"t2_noise": float(volume.data.std())},
        "notes": [Message("t2_averaged", t"{volume.data.size} voxels were averaged.")],
        "outputs": writer.written_paths,
    }


T2_MAP = Modality(
    definition=ModalityDefinition(
        name="t2map",
        display_name="T2 map",
        abbreviation="T2 map",
        datatype="anat",
        suffix="T2map",
        stages={"relaxometry": ProcessingStage("t2map", "relaxometry", version=1)},
        measures={"t2": MeasureDefinition("relaxometry", "Relaxation time", "ms", "higher")},
        qc_metrics={"t2_noise": QcMetricDefinition("relaxometry", "noise of the T2 map", "ms", ".1f")},
        motion=MotionCovariate("relaxometry", ("t2_noise",), "T2 noise", "ms", "The SD of the T2 map"),
    ),
    check_inputs=check_inputs,
    run=run_stage,
    captions={"slice_T2map": FigureCaption("T2 slice", "The slice should be uniform.")},
    feature_sets=FeatureSetCatalog(measures_by_prefix={"t2": ("t2",)}, atlases=("parkscan",), default_sets=("t2-roi",)),
    methods_subject="T2 maps",
    describe_methods=lambda stages, protocols: [f"T2 was averaged in {len(protocols)} maps."],
)
"""


def install_toy_package(directory):
    """Copy the package into `directory`, and add the toy modality to the copy."""
    package = shutil.copytree(PACKAGE_DIRECTORY, directory / "bids_app", ignore=shutil.ignore_patterns("*.nb[ic]"))
    (package / "participant/t2map").mkdir()
    (package / "participant/t2map/__init__.py").touch()
    (package / "participant/t2map/modality.py").write_text(TOY_MODALITY)
    registry_path = package / "participant/registry.py"
    source = registry_path.read_text().replace("    DIFFUSION,\n", "    DIFFUSION,\n    T2_MAP,\n")
    registry_path.write_text(f"from bids_app.participant.t2map.modality import T2_MAP\n{source}")


def write_t2_map(bids_directory, participant_id, data):
    path = bids_directory / participant_id / "anat" / f"{participant_id}_T2map.nii.gz"
    path.parent.mkdir(parents=True)
    nib.save(nib.Nifti1Image(data.astype(np.float32), np.eye(4)), path)


def write_dataset(bids_directory):
    """Write a T2 map of each of `T2_BY_PARTICIPANT`, with an SD of 2 ms, and a 4D image as that of sub-invalid."""
    for participant_id, t2 in T2_BY_PARTICIPANT.items():
        write_t2_map(bids_directory, participant_id, t2 + np.resize([-2, 2], (8, 8, 8)))
    write_t2_map(bids_directory, "sub-invalid", np.ones((8, 8, 8, 2)))
    # The T1w modality reads the same directory, and fails on this file at once.
    (bids_directory / "sub-c0/anat/sub-c0_T1w.nii.gz").write_text("not an image")
    (bids_directory / "dataset_description.json").write_text('{"Name": "simulated", "BIDSVersion": "1.11.0"}')
    participants = {"participant_id": [*T2_BY_PARTICIPANT, "sub-invalid"], "group": 3 * ["control"] + 4 * ["PSP"]}
    pd.DataFrame(participants).to_csv(bids_directory / "participants.tsv", sep="\t", index=False)


def run_level(directory, *arguments):
    """Run a level of the copy of the package in `directory`."""
    kernel_cache = {"NUMBA_CACHE_DIR": str(PACKAGE_DIRECTORY / "core/runtime/__pycache__")}
    return subprocess.run(
        [sys.executable, "-m", "bids_app", "bids", "out", *arguments, "--nprocs", "1"],
        cwd=directory,
        env=kernel_cache | os.environ | {"PYTHONPATH": str(directory)},
        capture_output=True,
        text=True,
        check=False,
    )


def read_status(output_directory, participant_id, entities="_desc-t2map"):
    return json.loads((output_directory / participant_id / f"anat/{participant_id}{entities}_status.json").read_text())


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("new_modality")
    install_toy_package(directory)
    write_dataset(directory / "bids")
    process = run_level(directory, "participant")
    assert "2 of 8 scans failed" in process.stderr, process.stderr
    return directory / "out"


@pytest.fixture(scope="module")
def group_directory(output_directory):
    process = run_level(output_directory.parent, "group", "--analyses", "compare", "--covariates", "none")
    assert process.returncode == 0, process.stderr
    return output_directory / "group/main"


def test_status_records_method_qc_and_notes(output_directory):
    status = read_status(output_directory, "sub-c1")
    assert status["status"] == "ok"
    assert status["methods"] == {"relaxometry": 1}
    assert status["qc"] == {"t2_noise": 2}
    assert status["notes"] == ["512 voxels were averaged."]


def test_regional_table_holds_measure(output_directory):
    table = pd.read_csv(output_directory / "sub-c1/anat/sub-c1_desc-T2map_stats.tsv", sep="\t")
    assert table[["region", "measure", "value"]].to_numpy().tolist() == [["pons", "t2", 82]]


def test_preflight_rejects_invalid_image(output_directory):
    status = read_status(output_directory, "sub-invalid")
    assert status["status"] == "failed"
    assert "2 volumes" in status["reason"]


def test_modalities_in_one_directory_have_separate_statuses(output_directory):
    assert read_status(output_directory, "sub-c0")["status"] == "ok"
    assert read_status(output_directory, "sub-c0", entities="")["status"] == "failed"


@pytest.mark.parametrize(
    "expected",
    [
        "The T2 map scan</a>: not yet judged",
        "512 voxels were averaged.",
        "T2 slice. The slice should be uniform.",
        '<td>noise of the T2 map</td><td class="n">2.0 ms</td>',
        "Relaxation time (ms)",
        '<td class="n">82.00</td>',
    ],
)
def test_participant_page_shows_scan(output_directory, expected):
    assert expected in (output_directory / "sub-c1.html").read_text(encoding="utf-8")


def test_second_run_reuses_outputs(output_directory):
    paths = [path for participant_id in T2_BY_PARTICIPANT for path in output_directory.glob(f"{participant_id}/anat/*")]
    expected = [path.stat().st_mtime_ns for path in paths]
    selection = ["--modalities", "t2map", "--participant-label", *T2_BY_PARTICIPANT]
    process = run_level(output_directory.parent, "participant", *selection)
    assert process.returncode == 0, process.stderr
    assert "6 of 6 participants are already done" in process.stderr
    assert [path.stat().st_mtime_ns for path in paths] == expected


def test_cohort_table_lists_scans(group_directory):
    scans = pd.read_csv(group_directory / "cohort.tsv", sep="\t", index_col=0).query("modality == 't2map'")
    assert scans["qc"].to_dict() == dict.fromkeys(T2_BY_PARTICIPANT, "ok") | {"sub-invalid": "excluded"}
    assert scans["t2_noise"].dropna().tolist() == 6 * [2]


def test_measures_table_holds_measure_and_motion(group_directory):
    measures = pd.read_csv(group_directory / "measures.tsv", sep="\t", index_col=0).drop("sub-invalid")
    assert measures["parkscan_pons_t2"].to_dict() == T2_BY_PARTICIPANT
    assert measures["motion_t2map"].tolist() == 6 * [2]


def test_default_feature_set_is_analysed(group_directory):
    features = pd.read_csv(group_directory / "features/t2-roi.tsv", sep="\t", index_col=0)
    assert features["t2_pons"].to_dict() == T2_BY_PARTICIPANT


def test_methods_text_describes_modality(group_directory):
    assert "T2 was averaged in 6 maps." in (group_directory / "methods.txt").read_text(encoding="utf-8")
