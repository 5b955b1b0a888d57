"""The manual's links resolve, and its commands parse."""

import re
import shlex
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

from bids_app.cli.configure import resolve_settings
from bids_app.cli.parser import ANALYSIS_LEVELS, CommandParser

REPOSITORY = Path(__file__).parents[2]
README_PATH = REPOSITORY / "README.md"
PAGE_PATHS = [README_PATH, REPOSITORY / "CHANGELOG.md", *sorted(REPOSITORY.glob("docs/*.md"))]
ENTRY_POINTS = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["scripts"]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


class ParsingComplete(Exception):
    """Stops a program once it has parsed its arguments, which it carries."""


def read_prose(page_path):
    return CODE_BLOCK_PATTERN.sub("", page_path.read_text(encoding="utf-8"))


def read_anchors(page_path):
    """Return the anchors that GitHub generates for the headings of a page."""
    headings = re.findall(r"^#+ (.*)", read_prose(page_path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def iter_links(page_path):
    """Yield the target path and the anchor of each relative link of a page."""
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page_path)):
        yield (page_path.parent / target).resolve() if target else page_path, anchor


def iter_commands(page_path):
    """Yield the program and the arguments of each parkscan command in the bash blocks of a page."""
    for language, block in CODE_BLOCK_PATTERN.findall(page_path.read_text(encoding="utf-8")):
        if language != "bash":
            continue
        for line in block.replace("\\\n", " ").splitlines():
            tokens = shlex.split(line.removeprefix("./run "), comments=True)
            if tokens and tokens[0] in ENTRY_POINTS:
                yield pytest.param(tokens[0], tokens[1:], id=f"{page_path.stem}-{tokens[0]}")


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda page_path: page_path.stem)
def test_every_link_resolves(page_path):
    broken_links = [
        (path, anchor)
        for path, anchor in iter_links(page_path)
        if not path.exists() or (anchor and anchor not in read_anchors(path))
    ]
    assert broken_links == []


def test_readme_links_to_every_page():
    assert set(PAGE_PATHS) - {README_PATH} <= {path for path, _ in iter_links(README_PATH)}


@pytest.mark.parametrize(("program", "arguments"), [command for path in PAGE_PATHS for command in iter_commands(path)])
def test_every_command_parses(program, arguments, monkeypatch):
    parse_args = CommandParser.parse_args

    def parse_and_stop(parser, argv):
        raise ParsingComplete(vars(parse_args(parser, argv)))

    monkeypatch.setattr(CommandParser, "parse_args", parse_and_stop)
    module_name, _, _ = ENTRY_POINTS[program].partition(":")
    with pytest.raises(ParsingComplete) as exception_info:
        import_module(module_name).run_command(arguments)
    if program == "parkscan":
        (flags,) = exception_info.value.args
        assert flags.pop("analysis_level") in ANALYSIS_LEVELS
        resolve_settings(flags)
