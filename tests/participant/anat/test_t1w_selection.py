"""Grouping by protocol of the T1w scans of one visit, and selection among them."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from bids_app.core.errors import DataError
from bids_app.core.imaging.volume import Volume
from bids_app.dataset.images import write_image
from bids_app.dataset.layout import BidsScan
from bids_app.participant.anat import stage
from bids_app.participant.anat.averaging import RunAverage
from bids_app.participant.anat.preflight import check_t1w_inputs, group_by_protocol

ANATOMY = SimpleNamespace(measures=[], quality_metrics={"cnr": 5.0}, notes=[])
STRIPPED_INTENSITY = 2


def validate_mock_head(image):
    if not image.data.any():
        raise DataError("the image is blank")
    return SimpleNamespace(is_skull_stripped=image.data.max() == STRIPPED_INTENSITY)


@pytest.fixture(autouse=True)
def mocked_pipeline(monkeypatch):
    """A pipeline that accepts any image but a blank one. The last run of an average is its reference."""
    monkeypatch.setattr(stage, "process_t1w", lambda image, is_contrast_enhanced: ANATOMY)
    monkeypatch.setattr(stage, "validate_head", validate_mock_head)
    monkeypatch.setattr(stage, "average_runs", lambda heads: RunAverage(None, sorted(heads, reverse=True), []))
    monkeypatch.setattr(stage, "register_validated_head", lambda head: head)
    monkeypatch.setattr(stage, "preprocess_brain", lambda head: head)
    monkeypatch.setattr(stage, "measure_brain", lambda brain, is_contrast_enhanced: ANATOMY)


@pytest.fixture
def write_scan(tmp_path):
    def write(entities="", voxel_mm=1.0, intensity=1, size=16, **sidecar):
        path = tmp_path / f"sub-1_{entities}_T1w.nii".replace("__", "_")
        write_image(path, Volume(np.full((size,) * 3, intensity, np.float32), np.diag([voxel_mm] * 3 + [1])))
        path.with_suffix(".json").write_text(json.dumps(sidecar))
        return BidsScan(path, (path.with_suffix(".json"),))

    return write


@pytest.fixture
def enhanced_scan(write_scan):
    return write_scan("ce-gad")


def test_select_best_t1w_prefers_unenhanced_scan(write_scan, enhanced_scan):
    unenhanced_scan = write_scan()
    selected, _ = stage.select_best_t1w((enhanced_scan, unenhanced_scan))
    assert selected.scan == unenhanced_scan


def test_select_best_t1w_uses_enhanced_scan_if_unenhanced_scan_is_rejected(tmp_path, enhanced_scan):
    sidecar_path = tmp_path / "thick.json"
    sidecar_path.write_text(json.dumps({"MRAcquisitionType": "2D", "SliceThickness": 5}))

    selected, notes = stage.select_best_t1w((enhanced_scan, BidsScan(tmp_path / "sub-1_T1w.nii", (sidecar_path,))))

    assert selected.scan == enhanced_scan
    assert selected.is_contrast_enhanced
    assert "slices of 5 mm" in str(notes[0])


@pytest.mark.parametrize(
    ("entities", "parameters", "is_same_protocol"),
    [
        ("run-2", {"EchoTime": 0.00301, "AcquisitionTime": "10:07:00", "size": 18}, True),
        ("run-2", {}, True),
        ("run-2", {"EchoTime": 0.004}, False),
        ("run-2", {"ImageType": ["ORIGINAL", "NORM"]}, False),
        ("run-2", {"ContrastBolusIngredient": "gadolinium"}, False),
        ("run-2", {"voxel_mm": 1.2}, False),
        ("acq-fast_run-2", {}, False),
        ("run-2_echo-2", {}, False),
    ],
)
def test_group_by_protocol(write_scan, entities, parameters, is_same_protocol):
    first = write_scan("run-1", EchoTime=0.003, AcquisitionTime="10:00:00", ImageType=["ORIGINAL", "ND"])
    groups = group_by_protocol([write_scan(entities, **parameters), first])
    assert len(groups) == (1 if is_same_protocol else 2)


def test_run_without_parameters_does_not_join_two_protocols(write_scan):
    scans = [write_scan("run-1"), write_scan("run-2", FlipAngle=8), write_scan("run-3", FlipAngle=12)]
    assert group_by_protocol(scans) == group_by_protocol(scans[::-1]) == [scans[:2], scans[2:]]


def test_memory_estimate_includes_only_runs_that_are_averaged(write_scan):
    first = write_scan("run-1")
    single_bytes = check_t1w_inputs([first]).peak_bytes
    assert check_t1w_inputs([first, write_scan("acq-fast")]).peak_bytes == single_bytes
    assert check_t1w_inputs([first, write_scan("run-2")]).peak_bytes > single_bytes


def test_invalid_unreadable_and_stripped_runs_are_not_averaged(write_scan):
    intensities = (1, 1, 0, 1, STRIPPED_INTENSITY)
    scans = [write_scan(f"run-{index}", intensity=value) for index, value in enumerate(intensities, 1)]
    scans[3].path.write_bytes(scans[3].path.read_bytes()[:999])

    selected, notes = stage.select_best_t1w(scans)

    assert sorted(selected.file_names) == [scan.path.name for scan in scans[:2]]
    texts = {note.code: str(note) for note in notes}
    assert "run-3" in texts["t1w_scan_rejected"]
    assert "run-4" in texts["t1w_scan_unreadable"]
    assert "the average of sub-1_run-1_T1w.nii and sub-1_run-2_T1w.nii" in texts["t1w_selected_among_several"]


def test_runs_are_processed_separately_if_their_average_fails(monkeypatch, write_scan):
    def reject_brain(brain, is_contrast_enhanced):
        raise DataError("the registered brain does not match the template")

    monkeypatch.setattr(stage, "measure_brain", reject_brain)
    selected, notes = stage.select_best_t1w([write_scan("run-1"), write_scan("run-2")])
    assert selected.file_names == ["sub-1_run-1_T1w.nii"]
    assert [note.code for note in notes] == ["t1w_runs_rejected", "t1w_selected_among_several"]


def test_outputs_of_average_have_no_run_entity_and_grid_of_reference_run(monkeypatch, tmp_path, write_scan):
    writers = []
    monkeypatch.setattr(stage, "render_t1w_figures", lambda anatomy: {})
    monkeypatch.setattr(stage, "write_t1w_outputs", lambda writer, anatomy: writers.append(writer))
    scans = [write_scan("acq-mprage_run-1"), write_scan("acq-mprage_run-2", size=18)]

    stage.run_t1w_stage(SimpleNamespace(scans=scans, relative_directory=Path("sub-1/anat")), tmp_path)

    assert [(writer.stem, writer.grid.shape) for writer in writers] == [("sub-1_acq-mprage", (18, 18, 18))]
