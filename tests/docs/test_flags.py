"""The manual documents the command line."""

from pathlib import Path

from bids_app.cli.parser import build_parser

USAGE_PAGE = Path(__file__).parents[2] / "docs/usage.md"


def test_usage_page_documents_every_flag():
    flags = [action.option_strings[0] for action in build_parser()._actions if action.option_strings]
    manual = USAGE_PAGE.read_text(encoding="utf-8")
    assert [flag for flag in flags if f"`{flag}" not in manual] == ["-h", "--version"]
