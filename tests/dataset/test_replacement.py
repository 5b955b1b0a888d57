"""Atomic replacement of an analysis directory, under concurrency, errors and interruptions."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

from bids_app.dataset import files
from bids_app.dataset.locks import lock_path
from bids_app.dataset.replacement import repair_interrupted_replacement, replace_directory_atomically
from tests.support.user_files import remove_checksums


def write_files(directory, texts_by_name):
    for name, text in texts_by_name.items():
        files.write_text(directory / name, text)


def replace_directory(directory, texts_by_name):
    with replace_directory_atomically(directory) as temporary_directory:
        write_files(temporary_directory, texts_by_name)


def read_files(directory):
    """Return the text of each file under `directory` but the inventory, by relative path."""
    paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in paths.items() if name != "analysis.json"}


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "main"


def test_concurrent_replacements_do_not_mix_files(directory):
    def replace_under_lock(text):
        with lock_path(directory):
            replace_directory(directory, {"a": text, "b": text})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(replace_under_lock, "12345678"))
    assert (directory / "a").read_text() == (directory / "b").read_text()


def test_error_while_writing_keeps_old_files(directory):
    replace_directory(directory, {"a": "old"})
    with pytest.raises(ValueError, match="simulated"), replace_directory_atomically(directory) as temporary_directory:
        write_files(temporary_directory, {"a": "new"})
        raise ValueError("simulated error")
    assert read_files(directory) == {"a": "old"}


def test_repair_restores_directory_after_interruption_between_renames(directory):
    replace_directory(directory, {"a": "old"})
    directory.rename(directory.with_name(".main.old"))
    repair_interrupted_replacement(directory)
    assert read_files(directory) == {"a": "old"}


def test_replacement_removes_only_generated_files(tmp_path, directory):
    replace_directory(directory, {"a.tsv": "old", "obsolete/b.tsv": "old", "figures/c.png": "old"})
    user_files = {"notes.txt": "1", "figures/user.png": "2", "obsolete/user/d.R": "3", ".hidden": "4"}
    conflicting_user_files = {"later.tsv": "5", "tbss": "6"}
    write_files(directory, user_files | conflicting_user_files)
    (directory / "empty").mkdir()
    (directory / "link").symlink_to(tmp_path / "missing")
    new_files = {"a.tsv": "new", "later.tsv": "new", "tbss/t.tsv": "new"}

    for _ in range(2):
        replace_directory(directory, new_files)
        assert read_files(directory) == user_files | new_files | {"kept-1_later.tsv": "5", "kept-1_tbss": "6"}

    assert (directory / "empty").is_dir()
    assert (directory / "link").is_symlink()
    assert [path.name for path in tmp_path.iterdir()] == ["main"]


@pytest.mark.parametrize("completed_rename_count", range(5))
def test_user_files_survive_interruption_at_any_step(directory, monkeypatch, completed_rename_count):
    replace_directory(directory, {"a": "old"})
    user_files = {"notes.txt": "1", "more.txt": "2"}
    write_files(directory, user_files)
    rename_counter = count()
    original_rename = Path.rename

    def rename_until_interrupted(path, target):
        if next(rename_counter) >= completed_rename_count:
            raise KeyboardInterrupt
        return original_rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename_until_interrupted)
        replace_directory(directory, {"a": "new"})
    replace_directory(directory, {"a": "newer"})

    assert read_files(directory) == user_files | {"a": "newer"}


def test_replacement_recognises_copied_outputs_of_0_2_0(tmp_path):
    with replace_directory_atomically(tmp_path / "main") as directory:
        for name in "abcdef":
            files.write_text(directory / name, "old")
    remove_checksums(tmp_path)
    shutil.copytree(tmp_path / "main", tmp_path / "copy", copy_function=shutil.copyfile)
    with replace_directory_atomically(tmp_path / "copy"):
        pass
    assert [path.name for path in (tmp_path / "copy").iterdir()] == ["analysis.json"]
