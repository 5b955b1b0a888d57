"""The wheel, the container image and the citation file agree on the version and the licence."""

import tomllib
from pathlib import Path

import pytest

from bids_app import __version__

REPOSITORY = Path(__file__).parents[2]
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("file_name", ["pyproject.toml", "Dockerfile", "CITATION.cff"])
def test_file_has_package_version(file_name):
    assert f'"{__version__}"' in (REPOSITORY / file_name).read_text()


def test_wheel_declares_atlas_licences():
    assert "non-commercial" in PROJECT["license"]
    assert "sources.toml" in {(REPOSITORY / path).resolve(strict=True).name for path in PROJECT["license-files"]}


def test_image_has_licence_of_wheel():
    assert f'licenses="{PROJECT["license"]}"' in (REPOSITORY / "Dockerfile").read_text()
