"""Outputs and models of parkscan 0.1.0 (format 1) still open, and give the results that they gave then."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bids_app import __version__
from bids_app.cli.configure import resolve_settings
from bids_app.core import measures
from bids_app.dataset.replacement import list_generated_files
from bids_app.dataset.tables.timeline import SessionTimeline
from bids_app.group.features import regional, specs
from bids_app.group.study import feature_store
from bids_app.participant.anat.modality import T1W
from bids_app.participant.dwi.modality import DIFFUSION
from bids_app.participant.registry import MODALITIES
from parkscan.tables import read_measures
from tests.compatibility.archives import FORMAT_1_ARCHIVE, extract_archive
from tests.compatibility.format_1 import (
    SCAN_RUNS,
    TABLE_RUNS,
    build_group_command,
    build_predict_command,
    get_study_name,
)
from tests.conftest import read_tsv
from tests.support.scans import ANAT_STEM, DWI_STEM, collect_file_mtimes, read_status_json, run_parkscan


@pytest.fixture
def archive_root(tmp_path, monkeypatch):
    extract_archive(FORMAT_1_ARCHIVE, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_tables(directory):
    return {path.relative_to(directory).as_posix(): read_tsv(path) for path in directory.rglob("*.tsv")}


# Intended changes since 0.1.0. The changelog gives the reasons.
CHANGED_TABLES = ("demographics.tsv", "model_predictions.tsv")
CHANGED_COLUMNS = ["p_holm"]


@pytest.mark.parametrize("name", ["split", "matched-svm", "skeleton-svm", "event-staging", "scans"])
@pytest.mark.usefixtures("disabled_rendering")
def test_settings_reproduce_stored_tables(archive_root, name, monkeypatch):
    """None of these runs classifies with age as a covariate, or has missing feature values.

    An SVM can have several optimal solutions, and rounding error selects one. So up to 2% of the classification
    values may differ, but no nested result by more than 0.01.
    """
    # 0.1.0 kept the baseline's age at every visit.
    monkeypatch.setattr(SessionTimeline, "_compute_years_since_baseline", lambda *_: 0.0)
    directory = archive_root / get_study_name(name) / "out/group" / name
    pinned = {path: table for path, table in read_tables(directory).items() if not path.endswith(CHANGED_TABLES)}
    assert run_parkscan(*build_group_command(name)[:3], "--config", directory / "settings.toml", "--nprocs", 1) == 0
    tables = read_tables(directory)
    mismatch_count = 0
    cell_count = 0
    for path, table in pinned.items():
        expected = table.drop(columns=CHANGED_COLUMNS, errors="ignore")
        actual = (tables[path].query("features != 'all sets'") if "features" in table else tables[path])[list(expected)]
        numeric_columns = expected.select_dtypes("number").columns
        if not path.startswith("classification") or numeric_columns.empty:
            pd.testing.assert_frame_equal(actual, expected, rtol=1e-5, atol=1e-6, obj=path)
            continue
        is_close = np.isclose(actual[numeric_columns], expected[numeric_columns], rtol=1e-5, atol=1e-6, equal_nan=True)
        mismatch_count += (~is_close).sum()
        cell_count += is_close.size
        if path.endswith("/summary.tsv"):
            nested = [
                rows.query("scheme == 'nested'").drop(columns="confounds_accuracy") for rows in (actual, expected)
            ]
            pd.testing.assert_frame_equal(*nested, atol=0.01)
    assert mismatch_count <= 0.02 * cell_count
    assert ("T1w scans had been measured with parkscan 0.1.0" in (directory / "methods.txt").read_text()) == (
        name == "scans"
    )


@pytest.mark.parametrize("name", TABLE_RUNS | SCAN_RUNS)
def test_model_gives_stored_predictions(archive_root, name):
    output_directory = archive_root / get_study_name(name) / "scored" / name
    expected = read_tsv(output_directory / "predictions.tsv")
    (output_directory / "predictions.tsv").unlink()
    assert run_parkscan(*build_predict_command(name, output_directory)) == 0
    pd.testing.assert_frame_equal(read_tsv(output_directory / "predictions.tsv"), expected, rtol=1e-5, atol=1e-6)


def test_settings_keep_bonferroni_biomarker_rule(archive_root):
    path = archive_root / "tables/out/group/default/settings.toml"
    path.write_text(path.read_text().replace("# parkscan 0.1.0", "# Our first paper"))
    flags = {"config": path, "bids_dir": archive_root, "output_dir": archive_root}
    assert resolve_settings(flags).values["biomarker_rule"] == "bonferroni"
    assert resolve_settings(flags | {"biomarker_rule": "lenient"}).values["biomarker_rule"] == "lenient"
    path.write_text('# parkscan 0.1.0 used this too.\nmixture = "kde"\n')
    assert resolve_settings(flags).values["biomarker_rule"] == "lenient"


def test_model_reports_event_order_as_untested(archive_root):
    output_directory = archive_root / "tables/scored/event-staging"
    assert run_parkscan(*build_predict_command("event-staging", output_directory)) == 0
    assert "predates the test for an order" in (output_directory / "predictions.html").read_text()
    pages = [page.read_text() for page in output_directory.glob("sub-*.html")]
    assert any("the order was not tested" in page for page in pages)
    assert not any("events so far" in page.casefold() for page in pages)


def test_read_measures_returns_stored_values(archive_root):
    output_directory = archive_root / "scans/out"
    before = collect_file_mtimes(output_directory)
    wide_table = read_measures(output_directory).set_index("participant_id")
    tables = {path: read_tsv(path) for path in output_directory.glob("sub-*/*/*/*_stats.tsv")}
    for path, table in tables.items():
        columns = table["atlas"] + "_" + table["region"] + "_" + table["measure"]
        np.testing.assert_array_equal(wide_table.loc[path.parents[2].name, columns].astype(float), table["value"])
    assert (len(tables), sum(map(len, tables.values()))) == (32, wide_table.drop(columns="session_id").size)
    assert collect_file_mtimes(output_directory) == before


@pytest.mark.usefixtures("disabled_rendering")
def test_group_level_writes_complete_participant_pages(archive_root):
    """The archive's figures are empty files, and must not become broken images."""
    (page := archive_root / "scans/out/sub-001.html").write_text("<p>A page of 0.1.0")
    assert (
        run_parkscan(
            *build_group_command("scans")[:3], "--features", "planimetry", "--analyses", "compare", "--nprocs", 1
        )
        == 0
    )
    expected_texts = (
        "group/main/quality.html#sub-001_ses-1_anat",
        "midbrain: midsagittal area",
        "Regions of the JHU atlas",
    )
    assert [text for text in expected_texts if text not in page.read_text()] == []
    assert "<img" not in page.read_text() + (archive_root / "scans/out/group/main/quality.html").read_text()


def test_inventory_lists_only_parkscan_files(archive_root):
    for directory in archive_root.glob("*/out/group/*"):
        written = {path.relative_to(directory).as_posix() for path in collect_file_mtimes(directory)}
        for name in ("notes.txt", "cohort.xlsx", "figures/accuracy_edited.png", "features/mine.tsv"):
            (directory / name).touch()
        assert list_generated_files(directory) == written


def test_group_level_skips_measures_missing_from_stored_outputs(archive_root, monkeypatch, capsys):
    monkeypatch.setitem(measures.MEASURE_DEFINITIONS, "later", measures.MEASURE_DEFINITIONS["fa"])
    prefixes = {**DIFFUSION.feature_sets.measures_by_prefix, "later": ("later",)}
    catalogs = [
        replace(T1W.feature_sets, atlases=("JHU",)),
        replace(DIFFUSION.feature_sets, measures_by_prefix=prefixes),
    ]
    monkeypatch.setattr(specs, "_CATALOGS", catalogs)
    monkeypatch.setattr(regional, "STAGING_REGIONS", (*regional.STAGING_REGIONS, "later_nucleus"))
    monkeypatch.setattr(feature_store, "DEFAULT_FEATURE_SETS", ("volumes", "gm-roi", "later-roi", "later-pca"))
    assert run_parkscan(*build_group_command("scans")[:3], "--permutations", 0, "--match-on", "none", "--dry-run") == 0
    stderr = capsys.readouterr().err
    skipped_sets = "fractional anisotropy by region; fractional anisotropy by voxel"  # it has the display name of fa
    assert f"Skipped for lack of data: grey matter by region; {skipped_sets}." in stderr
    assert "volumes: control 8 of 8" in stderr
    assert "T1w outputs were made by the methods of parkscan 0.1.0" in stderr


def mark_as_current_version(directory, modality):
    """Mark the `modality` outputs in `directory` as made by the current release."""
    for path in directory.glob(f"sub-*/*/{modality}/*_status.json"):
        current_fields = {
            "format_version": 2,
            "version": __version__,
            "methods": measures.get_method_versions(modality),
        }
        path.write_text(json.dumps(json.loads(path.read_text()) | current_fields))


def test_mixed_method_versions_are_rejected(archive_root, capsys):
    later = shutil.copytree(archive_root / "scans/scored/scans", archive_root / "later")
    mark_as_current_version(later, "anat")
    shutil.copytree(later / "sub-new001", archive_root / "scans/out/sub-new001")
    tables = [read_tsv(archive_root / f"scans/{name}/participants.tsv") for name in ("study", "new")]
    pd.concat(tables).to_csv(archive_root / "scans/study/participants.tsv", sep="\t", index=False, na_rep="n/a")
    assert run_parkscan(*build_group_command("scans")) == 65
    stderr = capsys.readouterr().err
    assert all(text in stderr for text in ("made in different ways", "by parkscan 0.1.0", "run the participant level"))
    assert run_parkscan("scans/study", *build_predict_command("scans", "scans/out")[1:]) == 65
    assert "retrain" in capsys.readouterr().err


def test_model_ignores_measures_with_changed_method(archive_root, capsys):
    output_directory = archive_root / "scans/scored/scans"
    before = read_tsv(output_directory / "predictions.tsv")
    mark_as_current_version(output_directory, "dwi")
    assert run_parkscan(*build_predict_command("scans", output_directory)) == 0
    after = read_tsv(output_directory / "predictions.tsv")
    assert after["warnings"].str.contains("method for diffusion is not .* retrain").all()
    assert after.filter(like="z_dti-roi").isna().all(axis=None)
    assert set(after["classifier"]) == {"anat"}
    pd.testing.assert_frame_equal(after.filter(like="z_volumes"), before.filter(like="z_volumes"))

    mark_as_current_version(output_directory, "anat")
    assert run_parkscan(*build_predict_command("scans", output_directory)) == 65
    assert "retrain" in capsys.readouterr().err


@pytest.mark.usefixtures("disabled_rendering")
def test_table_model_ignores_tiv_with_changed_method(archive_root, rng):
    participants = read_tsv(archive_root / "scans/study/participants.tsv")
    table = pd.DataFrame(rng.normal(size=(len(participants), 3))).add_prefix("region")
    table.assign(participant_id=participants["participant_id"], session_id="ses-1").to_csv(
        "mine.tsv", sep="\t", index=False
    )
    shared = ["--features-table", "mine.tsv", "--nprocs", 1]
    train = ["--features", "mine", "--analyses", "classify", "--permutations", 0, "--match-on", "none"]
    assert run_parkscan("scans/study", "scans/out", "group", *train, "--covariates", "tiv", *shared) == 0
    mark_as_current_version(archive_root / "scans/out", "anat")
    assert run_parkscan("scans/study", "scans/out", "predict", "--model", "scans/out/group/main/model", *shared) == 0
    warnings = read_tsv(archive_root / "scans/out/predictions.tsv")["warnings"]
    assert warnings.str.contains("method for tissue volumes is not .* retrain").all()


def downgrade_to_format_1(output_directory):
    for stem, settings in ((ANAT_STEM, {}), (DWI_STEM, {"b0_threshold": 50, "distortion": "auto"})):
        content = read_status_json(output_directory / stem) | {
            "format_version": 1,
            "version": "0.1.0",
            "settings": settings,
        }
        del content["methods"]
        (output_directory / f"{stem}_status.json").write_text(json.dumps(content))


def get_reprocessed_modalities(bids, output_directory, capsys):
    assert run_parkscan(bids, output_directory, "participant", "--participant-label", "001", "--dry-run") == 0
    stderr = capsys.readouterr().err
    reprocessed = {modality for modality in MODALITIES if f"{modality}: would measure" in stderr}
    assert ("made by an earlier method" in stderr) == bool(reprocessed)
    return reprocessed


def test_participant_level_reprocesses_format_1_outputs(participant_run, tmp_path, capsys):
    downgrade_to_format_1(output_directory := shutil.copytree(participant_run[1], tmp_path / "out"))
    assert get_reprocessed_modalities(participant_run[0], output_directory, capsys) == {"anat", "dwi"}


@pytest.mark.parametrize(
    ("stage", "reprocessed"),
    [(None, set()), ("planimetry", {"anat"}), ("diffusion", {"dwi"}), ("tissues", {"anat", "dwi"})],
)
def test_participant_level_reprocesses_only_changed_stages(participant_run, monkeypatch, capsys, stage, reprocessed):
    """This participant's diffusion series was corrected against the T1w's tissues."""
    if stage:
        monkeypatch.setitem(measures.PROCESSING_STAGES, stage, replace(measures.PROCESSING_STAGES[stage], version=99))
    assert get_reprocessed_modalities(*participant_run, capsys) == reprocessed


def test_predict_does_not_process_scans_incompatible_with_model(participant_run, archive_root, capsys):
    """The run scores sub-001, whose outputs are from 0.1.0, and reports that it cannot score sub-003."""
    bids = shutil.copytree(participant_run[0], archive_root / "bids")
    output_directory = archive_root / "out"
    shutil.rmtree(bids / "sub-002")
    command = [bids, output_directory, "predict", "--model", "scans/out/group/scans/model", "--nprocs", 1]
    assert run_parkscan(*command) == 65
    assert "cannot score sub-001_ses-1 anat, sub-001_ses-1 dwi; retrain" in capsys.readouterr().err
    assert not output_directory.exists()

    shutil.copytree(participant_run[1] / "sub-001", output_directory / "sub-001")
    downgrade_to_format_1(output_directory)
    # The model needs the volumes of the midbrain nuclei, which only a table of an earlier release has.
    (stored_table_path,) = archive_root.glob(f"scans/out/{ANAT_STEM}*_stats.tsv")
    (table_path,) = output_directory.glob(f"{ANAT_STEM}*_stats.tsv")
    shutil.copy(stored_table_path, table_path)
    path = output_directory / f"{DWI_STEM}_status.json"
    path.write_text(path.read_text().replace('"distortion": "auto"', '"distortion": "none"'))  # as in the model's study
    content = read_status_json(output_directory / DWI_STEM)
    content["inputs"] = {name: digest for name, digest in content["inputs"].items() if "_dwi." in name}
    path.write_text(json.dumps(content))
    (new_scan_path := bids / f"{ANAT_STEM}_T1w.nii.gz".replace("001", "003")).parent.mkdir(parents=True)
    shutil.copy(bids / f"{ANAT_STEM}_T1w.nii.gz", new_scan_path)
    assert run_parkscan(*command) == 65
    assert "cannot score sub-003_ses-1 anat; retrain" in capsys.readouterr().err
    assert read_tsv(output_directory / "predictions.tsv")["participant_id"].tolist() == ["sub-001"]
    assert (
        read_status_json(output_directory / ANAT_STEM)["version"]
        == read_status_json(output_directory / DWI_STEM)["version"]
        == "0.1.0"
    )
    assert not (output_directory / "sub-003").exists()
