"""Generate the Boutiques descriptor from the argument parser: `./run python -m tools.descriptor`."""

import argparse
import json
from pathlib import Path
from typing import Any

from bids_app import __version__
from bids_app.cli.parser import ANALYSIS_LEVELS, build_parser

DESCRIPTOR_PATH = Path(__file__).parents[1] / "boutiques/parkscan.json"

_INPUT_PATH_OPTIONS = {
    "bids_dir",
    "bids_filter_file",
    "config",
    "derivatives",
    "features_table",
    "atlas",
    "qc_overrides",
    "model",
}
# Output ID: (display name, path template, whether it is optional)
_OUTPUT_FILES = {
    "output_folder": ("All results", "[OUTPUT_DIR]", False),
    "participant_reports": ("Each participant's report", "[OUTPUT_DIR]/sub-*.html", True),
    "group_reports": ("Each group analysis's report", "[OUTPUT_DIR]/group/*/report.html", True),
    "predictions": ("The predictions", "[OUTPUT_DIR]/predictions.tsv", True),
}


def _get_input_type(action: argparse.Action) -> str:
    if action.nargs == 0:
        return "Flag"
    if action.type:
        return "Number"
    return "File" if action.dest in _INPUT_PATH_OPTIONS else "String"


def _build_input_entry(action: argparse.Action) -> dict[str, Any]:
    choices = ANALYSIS_LEVELS if action.dest == "analysis_level" else action.choices
    entry = {
        "id": action.dest,
        "name": action.dest.replace("_", " "),
        "description": action.help.replace("%%", "%"),
        "type": _get_input_type(action),
        "value-key": f"[{action.dest.upper()}]",
        "optional": bool(action.option_strings),
        "command-line-flag": next((flag for flag in action.option_strings if flag.startswith("--")), None),
        "list": action.nargs == "+" or None,
        "integer": action.type is int or None,
        "value-choices": choices and list(choices),
    }
    return {key: value for key, value in entry.items() if value is not None}


def _build_output_entry(output_id: str, name: str, path_template: str, is_optional: bool) -> dict[str, Any]:
    entry = {"id": output_id, "name": name, "path-template": path_template, "optional": is_optional}
    if "*" in path_template:
        entry["list"] = True
    return entry


def build_descriptor() -> dict[str, Any]:
    """Return the expected content of `DESCRIPTOR_PATH`."""
    parser = build_parser()
    inputs = [_build_input_entry(action) for action in parser._actions if action.dest not in ("help", "version")]
    return {
        "name": "parkscan",
        "tool-version": __version__,
        "schema-version": "0.5",
        "description": parser.description,
        "command-line": " ".join(["parkscan", *(entry["value-key"] for entry in inputs)]),
        "container-image": {"type": "docker", "image": f"parkscan:{__version__}"},
        "inputs": inputs,
        "output-files": [_build_output_entry(output_id, *fields) for output_id, fields in _OUTPUT_FILES.items()],
        "suggested-resources": {"cpu-cores": 2, "ram": 4, "walltime-estimate": 1200},
        "tags": {"application-type": "bids-app", "domain": ["neuroimaging", "mri", "diffusion"]},
    }


if __name__ == "__main__":
    DESCRIPTOR_PATH.write_text(json.dumps(build_descriptor(), indent=2) + "\n", encoding="utf-8")
