"""The results directory of a group analysis, and the writers of its files."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
import tomli_w
from pydantic_core import to_jsonable_python

from bids_app import __version__
from bids_app.core.atlases import pack
from bids_app.core.imaging.template import StudyTemplate
from bids_app.core.imaging.volume import Volume
from bids_app.core.measures import MEASURE_DEFINITIONS
from bids_app.dataset import files
from bids_app.dataset.images import write_image, write_point_map
from bids_app.dataset.layout import VisitId
from bids_app.dataset.locks import lock_path
from bids_app.dataset.replacement import ANALYSIS_FORMAT_VERSION, replace_directory_atomically
from bids_app.dataset.scratch import open_scratch_directory
from bids_app.group.features.sets import FeatureBlock

# The first three change no result. The output directory keeps the rows of qc_overrides, and applying an old file again
# would undo later decisions.
_UNSAVED_SETTINGS = ("nprocs", "verbose", "dry_run", "qc_overrides")
_MAX_NAME_BYTES = 100  # a file name is limited to 255 bytes, and may contain two group names


@dataclass(frozen=True)
class AnalysisWorkspace:
    """The temporary directories of a run. `results_directory` replaces the previous results on success."""

    results_directory: Path
    scratch_directory: Path


def escape_file_name(text: str) -> str:
    """Encode `text` as one safe path component of bounded length. Distinct texts give distinct names."""
    name = quote(text, safe="+").replace(".", "%2E")
    if len(name) <= _MAX_NAME_BYTES:
        return name
    prefix = re.sub(r"\W+", "-", text).encode()[: _MAX_NAME_BYTES // 2].decode(errors="ignore")
    return f"{prefix}-{files.compute_short_digest(text.encode())}"


def get_analysis_directory(output_directory: Path, name: str) -> Path:
    return output_directory / "group" / name


def _make_paths_absolute(value: Any) -> Any:
    """Return the setting `value` with absolute paths. Links are not resolved, since a table is named by its link."""
    if isinstance(value, tuple):
        return tuple(map(_make_paths_absolute, value))
    return value.absolute() if isinstance(value, Path) else value


@contextmanager
def open_analysis_workspace(
    analysis_directory: Path, settings: Mapping[str, Any], work_directory: Path | None
) -> Iterator[AnalysisWorkspace]:
    """Lock `analysis_directory`, and yield a workspace whose results replace it atomically on success.

    `settings` are saved in the results as settings.toml. `work_directory` is the value of `--work-dir`.
    """
    with (
        lock_path(analysis_directory),
        replace_directory_atomically(analysis_directory) as results_directory,
        open_scratch_directory(analysis_directory, work_directory) as scratch_directory,
    ):
        header = (
            f"# parkscan {__version__}, format {ANALYSIS_FORMAT_VERSION}. "
            "Pass this file to --config to repeat the run.\n"
        )
        saved_settings = {
            name: _make_paths_absolute(value)
            for name, value in settings.items()
            if value is not None and name not in _UNSAVED_SETTINGS
        }
        files.write_text(
            results_directory / "settings.toml", header + tomli_w.dumps(to_jsonable_python(saved_settings))
        )
        yield AnalysisWorkspace(results_directory, scratch_directory)


def write_described_table(path: Path, table: pd.DataFrame, descriptions: Mapping[str, str], **sidecar: str) -> None:
    """Write `table` as TSV, with a JSON sidecar of its columns' `descriptions` and the fields `sidecar`."""
    column_entries = {name: {"Description": descriptions[name]} for name in table.columns if name in descriptions}
    if "session_id" in table:
        table = table.assign(session_id=table["session_id"].replace("", None))
    files.write_table(path, table, column_entries | sidecar)


def write_feature_tables(results_directory: Path, blocks: Iterable[FeatureBlock]) -> None:
    """Write each regional block of `blocks` to features/NAME.tsv."""
    for block in blocks:
        if block.is_regional:
            description = ". ".join(MEASURE_DEFINITIONS[measure].description for measure in block.spec.measures)
            path = results_directory / "features" / f"{escape_file_name(block.name)}.tsv"
            write_described_table(
                path, block.table.reset_index(), {}, **({"Description": description} if description else {})
            )


def write_skeleton(results_directory: Path, mean_fa: Volume, mask: Volume) -> None:
    write_image(
        results_directory / "skeleton/mean_fa.nii.gz", mean_fa, is_standard_space=True, quantisation_levels=4095
    )
    write_image(results_directory / "skeleton/skeleton_mask.nii.gz", mask, is_standard_space=True)


def write_skeleton_projection(results_directory: Path, visit: tuple[str, str], metric: str, image: Volume) -> None:
    """Write one visit's `metric`, projected onto the skeleton. `visit` is (participant_id, session_id)."""
    path = results_directory / "skeleton" / visit[0] / f"{VisitId(*visit)}_{metric}.nii.gz"
    write_image(path, image, is_standard_space=True, quantisation_levels=32767)


def write_study_template(results_directory: Path, modality: str, template: StudyTemplate, visits: pd.Index) -> None:
    """Write `template`, its transform to standard space, and the list of visits that it was built from."""
    write_image(results_directory / f"templates/{modality}_template.nii.gz", template.image, is_standard_space=True)
    template_points = template.standard_to_template.map_forward(pack.OUTPUT_GRID.compute_points())
    transform_path = results_directory / f"templates/{modality}_from-template_to-{pack.TEMPLATE_SPACE}_xfm.nii.gz"
    write_point_map(transform_path, pack.OUTPUT_GRID, template_points)
    write_described_table(results_directory / f"templates/{modality}_members.tsv", visits.to_frame(index=False), {})
