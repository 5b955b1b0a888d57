"""Recognition of the unedited outputs of 0.1.0 and 0.2.0, which recorded no checksums.

Such a file is identified by its name or its first bytes, and counts as edited if it is newer than the rest of its run.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from bids_app.dataset import files

# The values of `BIDSVersion` that these releases wrote to `dataset_description.json`.
LEGACY_BIDS_VERSIONS = ("1.10.0",)
# SHA-256 of their atlas descriptions and label tables.
LEGACY_ATLAS_CHECKSUMS = (
    "b29dabdefdb98f3715e179b8008953779878f060a3cc543124bee1e7be9fc0e7",
    "27219c9d8cc4920fe26a51a904276cf8897555234001431a2f82df495ddc4d8c",
    "46c643b84fa5df8d873f56189b10e084d7bf8cb2400d09e17163f93026f89329",
    "2747819e2e3651f19ecab260250e3637aa82ffd76cd420e2551446f1874a367e",
    "2bb31aaecf87437c47c3f209bed7413ccc8a3001a794688dd97b142cf631d4fe",
    "3e5dcc4d6350c469b1a7d2efb96125a1ab7085ca4f713b9e707ce57dc46b0a42",
)

# A run, or a copy that resets modification times, writes files in quick succession; an edit follows a longer interval.
_MAX_WRITE_INTERVAL_SECONDS = 1.0
_PAGE_PATTERN = re.compile(r"(<!doctype html>\n.* · parkscan</title>.*</html>\n?)?".encode(), re.DOTALL)

# The first bytes of the predict level's files.
_PREDICTION_TABLE_PREFIX = "participant_id\tsession_id\tpredicted_group\t"
_PREDICTION_SIDECAR_PREFIXES = ('{\n  "InputsHash": ', '{\n  "format_version": 1,\n  "Cautions": ')
_PREDICTION_SUMMARY_PREFIXES = {
    "predictions_validation.tsv": "measure\tgroup\tvalue\t",
    "predictions_confusion.tsv": "group\tpredicted_group\tpeople\n",
}

# Format 1 did not list the files of a group analysis, so they are matched by name.
_LABEL = r"[\w%+~-]+"  # a user's text, percent-encoded
_METRIC = "(fa|md|ad|rd)"
_FORMAT_1_FILE_PATTERN = re.compile(
    r"analysis\.json|settings\.toml|report\.html|methods\.txt|model/(model\.json|arrays\.npz)"
    rf"|classification/weight_maps/{_LABEL}/{_LABEL}_vs_{_LABEL}_({_LABEL}-)?(gm|thickness|{_METRIC})\.nii\.gz"
    rf"|tbss/{_LABEL}_vs_{_LABEL}_{_METRIC}_(t|tfce|1-pfwe)\.nii\.gz"
    rf"|skeleton/(mean_fa|skeleton_mask|(?P<id>sub-[^/_]+)/(?P=id)(_ses-[^/_]+)?_{_METRIC})\.nii\.gz"
    r"|templates/(anat|dwi)_(template|from-template_to-MNI152NLin2009cAsym_xfm)\.nii\.gz"
)
# It wrote each table with a sidecar and each figure in two formats, so a stem must have both extensions to match.
_FORMAT_1_STEM_PATTERNS = {
    (".tsv", ".json"): re.compile(
        rf"cohort|exclusions|demographics|features/{_LABEL}|templates/(anat|dwi)_members|tbss/(summary|clusters)"
        r"|classification/(summary|samples|balance|predictions|choices|selected_clusters|model_predictions|curves"
        r"|accuracy_over_features|weights|multiclass_(summary|confusion|predictions))"
        rf"|staging/{_LABEL}/(sequence|stages|biomarkers|positional_variance|accuracy|demographics|associations"
        r"|follow_up|yearly_change)"
    ),
    (".png", ".svg"): re.compile(
        r"figures/(accuracy|roc|accuracy_over_features|confusion|skeleton|quality|template_(anat|dwi)"
        rf"|qq_(everyone|cross-validation|validation)|(curves|weights|variance|sequence|stages|mixtures|tbss)_{_LABEL})"
    ),
}


def select_unmodified_files(paths: Iterable[Path], reference_path: Path) -> list[Path]:
    """Return those of `paths` that have not been modified since the run that wrote them.

    Parameters
    ----------
    paths : iterable of Path
        Files that one run wrote. Those that do not exist are omitted.
    reference_path : Path
        A file that the run wrote at its end. If it does not exist, the result is empty.
    """
    if not reference_path.exists():
        return []
    mtimes = {path: path.lstat().st_mtime for path in paths if path.exists(follow_symlinks=False)}
    end_time = reference_path.lstat().st_mtime
    for mtime in sorted(mtimes.values()):
        if end_time < mtime <= end_time + _MAX_WRITE_INTERVAL_SECONDS:
            end_time = mtime
    return [path for path, mtime in mtimes.items() if mtime <= end_time]


def select_unmodified_pair(table_path: Path, sidecar_path: Path) -> list[Path]:
    """Return each of `table_path` and `sidecar_path`, which were written together, unless it was modified later."""
    return select_unmodified_files([table_path], sidecar_path) + select_unmodified_files([sidecar_path], table_path)


def is_generated_page(path: Path) -> bool:
    """Return whether the file at `path` is empty, or begins and ends as a page from parkscan's base template does."""
    return path.is_file() and _PAGE_PATTERN.fullmatch(path.read_bytes()) is not None


def find_legacy_prediction_files(output_directory: Path, table_path: Path) -> list[Path]:
    """Return the predictions at `table_path` in `output_directory` and their sidecar, each only if it is unedited."""
    sidecar_path = table_path.with_suffix(".json")
    has_sidecar = any(files.has_prefix(sidecar_path, prefix) for prefix in _PREDICTION_SIDECAR_PREFIXES)
    if not files.has_prefix(table_path, _PREDICTION_TABLE_PREFIX):
        return [sidecar_path] if has_sidecar else []
    if has_sidecar:
        return select_unmodified_pair(table_path, sidecar_path)
    # 0.1.0 wrote no sidecar for a participant's table, and wrote predictions.json after all such tables.
    return select_unmodified_files([table_path], output_directory / "predictions.json")


def find_legacy_prediction_summaries(page_path: Path) -> list[Path]:
    """Return `page_path`, the predict level's page, and the unedited tables beside it; nothing for a user's page."""
    if not is_generated_page(page_path):
        return []
    table_paths = [
        page_path.with_name(name)
        for name, prefix in _PREDICTION_SUMMARY_PREFIXES.items()
        if files.has_prefix(page_path.with_name(name), prefix)
    ]
    return [page_path, *select_unmodified_files(table_paths, page_path)]


def _match_format_1_names(relative_paths: set[str]) -> set[str]:
    """Return those of `relative_paths`, the contents of an analysis directory, that format 1 can have written."""
    matches = set(filter(_FORMAT_1_FILE_PATTERN.fullmatch, relative_paths))
    stems = {path.rpartition(".")[0] for path in relative_paths}
    for extensions, pattern in _FORMAT_1_STEM_PATTERNS.items():
        for stem in filter(pattern.fullmatch, stems):
            pair = {stem + extension for extension in extensions}
            if pair <= relative_paths:
                matches |= pair
    return matches


def find_legacy_analysis_files(manifest_path: Path, manifest: Mapping[str, Any]) -> list[Path]:
    """Return the unedited outputs of a group analysis.

    Parameters
    ----------
    manifest_path : Path
        The analysis's `analysis.json`.
    manifest : mapping
        Its parsed content, which has no checksums.
    """
    directory = manifest_path.parent
    if manifest.get("format_version") != 1:
        return select_unmodified_files((directory / name for name in manifest.get("files", ())), manifest_path)
    paths = [directory / name for name in _match_format_1_names(files.list_relative_paths(directory))]
    # Format 1 wrote its manifest first, and its report and methods last.
    final_paths = [path for path in paths if path in (directory / "methods.txt", directory / "report.html")]
    if not final_paths:
        return paths
    return select_unmodified_files(paths, min(final_paths, key=lambda path: path.lstat().st_mtime))
