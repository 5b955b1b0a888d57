"""The checksums that distinguish parkscan's files from a user's."""

import hashlib
import os
from itertools import count
from pathlib import Path

import pytest

from bids_app.dataset import files
from bids_app.dataset.manifest import OutputManifest
from tests.support.user_files import read_backups


def test_manifest_is_stored_under_explicit_keys(tmp_path):
    OutputManifest(tmp_path, "sub-01").write_files({tmp_path / "sub-01.html": b"page"})
    expected = {"format_version": 1, "sha256": {"sub-01.html": [hashlib.sha256(b"page").hexdigest()]}}
    assert files.read_json(tmp_path / "sub-01/.checksums.json") == expected


@pytest.mark.parametrize("completed_step_count", range(4))
def test_interrupted_write_causes_no_backup(tmp_path, monkeypatch, completed_step_count):
    def write_outputs(text):
        OutputManifest(tmp_path).write_files({tmp_path / name: text for name in "ab"})

    def replace_until_interrupted(source, target):
        if next(steps) >= completed_step_count:
            raise KeyboardInterrupt
        os.replace(source, target)  # noqa: PTH105

    steps = count()
    write_outputs("first")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_until_interrupted)
        write_outputs("second")
    write_outputs("third")
    assert read_backups(tmp_path) == {}
