"""The files that describe the output directory, and a user's edits to them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from bids_app import __version__
from bids_app.dataset import files
from bids_app.dataset.derivatives import create_derivative_dataset
from bids_app.dataset.manifest import OutputManifest
from tests.compatibility.archives import FORMAT_1_ARCHIVE, extract_archive
from tests.conftest import read_tsv
from tests.support.scans import collect_file_mtimes
from tests.support.user_files import USER_TEXT, append_user_text, read_backups, remove_checksums


@pytest.fixture
def legacy_directory(tmp_path):
    """An output directory that 0.1.0 wrote."""
    extract_archive(FORMAT_1_ARCHIVE, tmp_path)
    return tmp_path / "tables/out"


def test_create_dataset_keeps_added_description_fields(legacy_directory):
    path = legacy_directory / "dataset_description.json"
    edited = files.read_json(path) | {"Name": "My study", "Authors": ["A. Müller"]}
    edited["GeneratedBy"].append({"Name": "Manual"})
    files.write_json(path, edited)
    create_derivative_dataset(legacy_directory)
    pipelines = [{"Name": "parkscan", "Version": __version__}, {"Name": "Manual"}]
    assert files.read_json(path) == edited | {"BIDSVersion": "1.11.0", "GeneratedBy": pipelines}


def test_create_dataset_merges_bidsignore(legacy_directory, tmp_path):
    append_user_text(legacy_directory / ".bidsignore")
    create_derivative_dataset(legacy_directory)
    create_derivative_dataset(tmp_path / "empty")
    expected = (tmp_path / "empty/.bidsignore").read_text() + USER_TEXT
    assert sorted((legacy_directory / ".bidsignore").read_text().splitlines()) == sorted(expected.splitlines())


@pytest.mark.parametrize("has_checksums", [True, False])
def test_create_dataset_preserves_edited_atlas_files(tmp_path, has_checksums):
    create_derivative_dataset(tmp_path)
    if not has_checksums:
        remove_checksums(tmp_path)
    expected = {path: append_user_text(path) for path in tmp_path.glob("atlas-*")}
    create_derivative_dataset(tmp_path)
    assert {path: path.read_text() for path in tmp_path.glob("*atlas-*")} == expected


def test_create_dataset_upgrades_label_table_of_0_1_0(legacy_directory):
    create_derivative_dataset(legacy_directory)
    assert "color" in read_tsv(legacy_directory / "atlas-Neuromorphometrics_dseg.tsv")
    assert read_backups(legacy_directory) == {}


def test_create_dataset_writes_nothing_when_up_to_date(tmp_path):
    create_derivative_dataset(tmp_path)
    for path in tmp_path.glob(".*.lock"):
        path.unlink()
    expected = collect_file_mtimes(tmp_path)
    create_derivative_dataset(tmp_path)
    assert collect_file_mtimes(tmp_path) == expected


def test_concurrent_jobs_make_one_backup(legacy_directory):
    name = "atlas-Neuromorphometrics_dseg.tsv"
    create_derivative_dataset(legacy_directory)
    manifest = OutputManifest(legacy_directory)
    manifest.write_files({legacy_directory / name: "an earlier release's table\n"})
    expected = {f"kept-1_{name}": append_user_text(legacy_directory / name)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(create_derivative_dataset, [legacy_directory] * 8))
    assert read_backups(legacy_directory) == expected
