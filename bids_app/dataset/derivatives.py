"""The files that make the output directory a BIDS derivative dataset."""

import copy
import errno
from pathlib import Path

import pandas as pd

from bids_app import __version__
from bids_app.core.atlases import pack
from bids_app.core.atlases.labels import assign_label_colours
from bids_app.core.atlases.regions import MAIN_LABELS, NESTED_LABELS
from bids_app.core.errors import CannotCreateError, UsageError
from bids_app.dataset import files
from bids_app.dataset.manifest import BACKUP_PREFIX, OutputManifest, has_checksum, lock_dataset_manifest
from bids_app.dataset.migrations.outputs import LEGACY_ATLAS_CHECKSUMS, LEGACY_BIDS_VERSIONS

PYBIDS_CONFIG = Path(__file__).with_name("pybids.json")  # a pybids configuration that adds the `param` entity
_BIDS_VERSION = "1.11.0"  # the first with the `atlas` entity
# The outputs that the BIDS schema has no rule for.
_BIDSIGNORE_PATTERNS = (
    "/group",
    "/logs",
    "/sub-*.html",
    "/predictions*",
    "*_predictions.tsv",
    "figures",
    "*_dwimap.*",
    "*_desc-preproc_dwi.bval",
    "*_desc-preproc_dwi.bvec",
    "*_xfm.*",
    "*_stats.*",
    "*_status.json",
    "*_desc-motion_timeseries.*",
    "*_thickness.*",
    "*_desc-modulated_*",
    f"{BACKUP_PREFIX}*",
)
_PARKSCAN_ATLAS_DESCRIPTION = (
    "The regions whose volumes parkscan reports. They derive from the Neuromorphometrics, CIT168 and SUIT atlases."
)


def validate_output_directories(bids_dir: Path, output_dir: Path, work_dir: Path | None) -> None:
    """Check that a run would write neither into its input nor over another dataset.

    Raises
    ------
    UsageError
        If `output_dir` or `work_dir` is in `bids_dir` but outside its `derivatives`, or if `output_dir` contains a
        dataset that parkscan did not generate.
    """
    bids_dir = bids_dir.resolve()
    output_dir = output_dir.resolve()
    for purpose, directory in (("output", output_dir), ("work", (work_dir or output_dir).resolve())):
        if directory.is_relative_to(bids_dir) and not directory.is_relative_to(bids_dir / "derivatives"):
            raise UsageError(
                f"the {purpose} directory is in the input dataset; use another, such as {bids_dir}/derivatives/parkscan"
            )
    description_path = output_dir / "dataset_description.json"
    if description_path.is_file() and "parkscan" not in str(files.read_json(description_path).get("GeneratedBy")):
        raise UsageError(f"{output_dir} already holds another dataset; give parkscan a separate output directory")


def _format_atlas_files(output_directory: Path) -> dict[Path, str]:
    """Return the text of each atlas description and label table, by its path in `output_directory`."""
    contents = {}
    source = pack.load_atlas_sources()["Neuromorphometrics"]
    for atlas, name, text in (
        ("Neuromorphometrics", source["name"], source["citation"]),
        ("parkscan", "parkscan", _PARKSCAN_ATLAS_DESCRIPTION),
    ):
        description = {"Name": name, "License": source["licence"], "Description": text}
        contents[output_directory / f"atlas-{atlas}_description.json"] = files.format_json(description)

    label_ids_by_atlas = {
        "Neuromorphometrics": {name: index for index, name in pack.load_region_names("Neuromorphometrics").items()},
        "parkscan": MAIN_LABELS,
        "parkscan_desc-nested": NESTED_LABELS,
    }
    for atlas, label_ids in label_ids_by_atlas.items():
        table = pd.DataFrame(
            {"index": label_ids.values(), "name": label_ids.keys(), "color": assign_label_colours(label_ids)}
        )
        contents[output_directory / f"atlas-{atlas}_dseg.tsv"] = files.format_table(table)
    return contents


def _merge_description(path: Path) -> dict[Path, bytes]:
    """Return the new content of the description at `path`, if it needs any. Only parkscan's versions are updated."""
    previous = files.read_json(path) if path.is_file() else {}
    defaults = {"Name": "parkscan outputs", "BIDSVersion": _BIDS_VERSION, "DatasetType": "derivative"}
    description = defaults | {"GeneratedBy": [{"Name": "parkscan"}]} | copy.deepcopy(previous)
    if description["BIDSVersion"] in LEGACY_BIDS_VERSIONS:
        description["BIDSVersion"] = _BIDS_VERSION
    for pipeline in description["GeneratedBy"]:
        if isinstance(pipeline, dict) and pipeline.get("Name") == "parkscan":
            pipeline["Version"] = __version__
    return {} if description == previous else {path: files.format_json(description).encode()}


def _merge_bidsignore(path: Path) -> dict[Path, bytes]:
    """Return the new content of `path`, if it lacks a pattern. A user's lines go last, where they take precedence."""
    previous = path.read_bytes() if path.is_file() else b""
    missing_lines = [
        f"{pattern}\n" for pattern in _BIDSIGNORE_PATTERNS if pattern.encode() not in previous.splitlines()
    ]
    return {path: "".join(missing_lines).encode() + previous} if missing_lines else {}


def _merge_metadata(output_directory: Path) -> dict[Path, bytes]:
    """Return the new content of `dataset_description.json` and of `.bidsignore`, each only if it is outdated."""
    description = _merge_description(output_directory / "dataset_description.json")
    return description | _merge_bidsignore(output_directory / ".bidsignore")


def create_derivative_dataset(output_directory: Path) -> None:
    """Create or update the files that describe `output_directory`, preserving what a user has added to them.

    Raises
    ------
    CannotCreateError
        If `output_directory` is not writable. The `OSError` of a full disk or an exceeded quota propagates unchanged.
    """
    atlas_files = _format_atlas_files(output_directory)
    try:
        outdated_files = OutputManifest(output_directory).select_outdated_files(atlas_files, LEGACY_ATLAS_CHECKSUMS)
        if not outdated_files and not _merge_metadata(output_directory):
            return  # so that most jobs take no lock outside their participant's directory
        with lock_dataset_manifest(output_directory) as manifest:
            for path, content in _merge_metadata(output_directory).items():
                files.write_bytes(path, content)
            legacy_paths = [path for path in outdated_files if has_checksum(path, LEGACY_ATLAS_CHECKSUMS)]
            manifest.register_legacy_files(legacy_paths)
            manifest.write_files(outdated_files)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise CannotCreateError(f"cannot write to {output_directory}: {error.strerror}") from error
