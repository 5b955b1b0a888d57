"""Indexing of a BIDS dataset."""

from dataclasses import replace

import pytest

from bids_app.dataset import files
from bids_app.dataset.layout import find_visits, is_contrast_enhanced, is_simulated_dataset
from bids_app.dataset.options import SelectionOptions
from bids_app.participant.anat.modality import T1W
from bids_app.participant.dwi.fieldmap_inputs import select_fieldmaps
from bids_app.participant.dwi.modality import DIFFUSION, FIELDMAP_QUERY
from bids_app.simulate.raw_dataset import write_raw_dataset_description


@pytest.mark.parametrize(
    ("file_name", "sidecar", "expected"),
    [
        ("sub-1_ce-gad_T1w.nii", {}, True),
        ("sub-1_T1w.nii", {"ContrastBolusIngredient": "GADOLINIUM"}, True),
        ("sub-1_T1w.nii", {"ContrastBolusAgent": "Dotarem"}, True),
        ("sub-1_T1w.nii", {"ContrastBolusIngredient": "NONE", "ContrastBolusAgent": None}, False),
        ("sub-1_ce-pre_T1w.nii", {"ContrastBolusIngredient": "GADOLINIUM"}, False),
    ],
)
def test_contrast_agent_is_detected_from_file_name_or_sidecar(file_name, sidecar, expected):
    assert is_contrast_enhanced(file_name, sidecar) == expected


@pytest.fixture(scope="module")
def selection(tmp_path_factory):
    """A dataset of empty files below a directory named `dwi`, with a filter that rejects T1ws that have `acq`."""
    directory = tmp_path_factory.mktemp("layout")
    bids_dir = directory / "dwi" / "my stüdy"
    write_raw_dataset_description(bids_dir, "test")
    for relative_path in (
        "dwi.bval",
        "dwi.bvec",
        "sub-01/anat/sub-01_T1w.nii",
        "sub-1/anat/._sub-1_T1w.nii",
        "sub-1/anat/sub-1_T1w.nii.gz",
        "sub-1/anat/sub-1_acq-fast_T1w.nii.gz",
        "sub-1/dwi/sub-1_dwi.bvec",
        "sub-1/dwi/sub-1_part-mag_dwi.nii",
        "sub-1/dwi/sub-1_part-phase_dwi.nii",
        "sub-1/fmap/sub-1_dir-AP_epi.nii",
        "sub-1/fmap/sub-1_dir-PA_epi.nii",
    ):
        files.write_text(bids_dir / relative_path, "")
    files.write_json(bids_dir / "sub-1/fmap/sub-1_dir-AP_epi.json", {"IntendedFor": "func/sub-1_task-x_bold.nii"})
    (bids_dir / "sub-01/dwi").mkdir()
    (bids_dir / "sub-01/dwi/sub-01_dwi.nii").symlink_to("annex")
    files.write_json(directory / "filter.json", {"t1w": {"acquisition": None}, "bold": {"task": "*"}})
    return SelectionOptions(bids_dir=bids_dir, output_dir=directory, bids_filter_file=directory / "filter.json")


@pytest.fixture(scope="module")
def visit(selection):
    """The only visit of sub-1, whose label must not also select sub-01."""
    (visit,) = find_visits(replace(selection, participant_label=("1",)), [T1W.query, DIFFUSION.query], [FIELDMAP_QUERY])
    return visit


def list_file_names(scans):
    return [scan.path.name for scan in scans]


def test_find_visits_skips_hidden_and_filtered_images(visit):
    assert list_file_names(visit.get_scans(T1W.query)) == ["sub-1_T1w.nii.gz"]


def test_find_visits_skips_phase_images(visit):
    assert list_file_names(visit.get_scans(DIFFUSION.query)) == ["sub-1_part-mag_dwi.nii"]


def test_scan_inherits_nearest_gradient_files(visit):
    (scan,) = visit.get_scans(DIFFUSION.query)
    assert scan.find_companion(".bval").name == "dwi.bval"
    assert scan.find_companion(".bvec").name == "sub-1_dwi.bvec"


def test_auxiliary_scans_have_their_sidecars(visit):
    fieldmaps = select_fieldmaps(visit.get_scans(DIFFUSION.query), visit.get_scans(FIELDMAP_QUERY))
    assert list_file_names(fieldmaps) == ["sub-1_dir-PA_epi.nii"]


def test_find_visits_includes_dangling_symlinks(selection):
    visits = find_visits(selection, [T1W.query, DIFFUSION.query])
    actual = [(str(visit.id), len(visit.get_scans(DIFFUSION.query))) for visit in visits]
    assert actual == [("sub-01", 1), ("sub-1", 1)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("Simulated parkscan cohort", True), ("Simulated driving in PD", False), ("Unsimulated", False)],
)
def test_only_name_that_demos_write_marks_simulation(tmp_path, name, expected):
    write_raw_dataset_description(tmp_path, name)
    assert is_simulated_dataset(tmp_path) == expected
