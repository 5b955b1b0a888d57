"""The naming and writing of one scan's output files."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_app.core.atlases import pack
from bids_app.core.atlases.regional import RegionalMeasure, build_measure_table
from bids_app.core.imaging.volume import Grid, Volume
from bids_app.core.imaging.warp import Warp
from bids_app.core.measures import MEASURE_DEFINITIONS
from bids_app.dataset import files, images

COVERAGE_SIDECAR = {"Type": "ROI", "Description": "The part of the template's brain that this scan covers"}
_STANDARD_MAP_QUANTISATION_LEVELS = 4095  # 12 bits


def _build_stats_sidecar() -> dict[str, Any]:
    return {
        "atlas": {"Description": "The atlas that names the region; parkscan and planimetry are this package's own"},
        "region": {"Description": "Both sides together, unless it ends in _left or _right"},
        "measure": {"Levels": {name: definition.description for name, definition in MEASURE_DEFINITIONS.items()}},
        "value": {"Description": "In the units of its measure"},
        "reason": {"Description": "Why the value is n/a"},
    }


@dataclass
class ScanOutputWriter:
    """Writes the files of one scan, and records their paths for its status file.

    A file is named `<stem>_<role>`. The role, such as `desc-brain_mask`, is the same for every scan. The `write_`
    methods add the extension to it.
    """

    output_directory: Path
    relative_directory: Path  # relative to `root`
    stem: str  # the scan's own entities
    grid: Grid  # of the input image
    written_paths: dict[str, str] = field(default_factory=dict)  # relative to `root`, by role with extension

    def register_path(self, name: str, relative_directory: Path | None = None) -> Path:
        """Record and return the path for `name`, a role with an extension. By default it is in the scan's directory."""
        relative_path = (relative_directory or self.relative_directory) / f"{self.stem}_{name}"
        self.written_paths[name] = relative_path.as_posix()
        return self.output_directory / relative_path

    def write_sidecar(self, role: str, content: dict[str, Any] | None) -> None:
        """Write `content` as the JSON sidecar of `role`, unless it is empty."""
        if content:
            files.write_json(self.register_path(f"{role}.json"), content)

    def write_native_image(
        self, role: str, volume: Volume, sidecar: dict | None = None, quantisation_levels: int | None = None
    ) -> None:
        """Write `volume` on the grid of the input image. `quantisation_levels` is as for `images.write_image`."""
        path = self.register_path(f"{role}.nii.gz")
        images.write_image(path, volume.embed_in_grid(self.grid), quantisation_levels=quantisation_levels)
        self.write_sidecar(role, sidecar)

    def write_standard_image(self, role: str, volume: Volume, sidecar: dict | None = None) -> None:
        """Write `volume` under `role` with the template's `space` entity. Any image but a mask is quantised."""
        role = f"space-{pack.TEMPLATE_SPACE}_{role}"
        path = self.register_path(f"{role}.nii.gz")
        quantisation_levels = None if volume.data.dtype == bool else _STANDARD_MAP_QUANTISATION_LEVELS
        images.write_image(path, volume, is_standard_space=True, quantisation_levels=quantisation_levels)
        self.write_sidecar(role, sidecar)

    def _write_transform(
        self, source_space: str, target_space: str, target_grid: Grid, map_points: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Write the field that resamples an image from `source_space` to `target_space`.

        BIDS names a transform by the direction in which images move. Points move in the opposite direction:
        `map_points` maps those of `target_grid` to `source_space`.
        """
        path = self.register_path(f"from-{source_space}_to-{target_space}_mode-image_xfm.nii.gz")
        images.write_point_map(path, target_grid, map_points(target_grid.compute_points()))

    def write_transform_to_standard(self, native_space: str, warp: Warp, spacing_mm: float) -> None:
        """Write the image transform from `native_space` to the template, sampled every `spacing_mm`.

        `warp` maps points from the template to the scan.
        """
        template_grid = pack.OUTPUT_GRID.with_spacing(spacing_mm)
        self._write_transform(native_space, pack.TEMPLATE_SPACE, template_grid, warp.map_forward)

    def write_transforms(self, native_space: str, warp: Warp, spacing_mm: float) -> None:
        """Write the transform of `write_transform_to_standard`, and its inverse."""
        self.write_transform_to_standard(native_space, warp, spacing_mm)
        self._write_transform(pack.TEMPLATE_SPACE, native_space, self.grid.with_spacing(spacing_mm), warp.map_backward)

    def write_table(self, role: str, table: pd.DataFrame, sidecar: dict[str, Any]) -> None:
        """Write `table` as TSV, and `sidecar` beside it."""
        files.write_table(self.register_path(f"{role}.tsv"), table)
        self.write_sidecar(role, sidecar)

    def write_measures(self, role: str, measures: list[RegionalMeasure]) -> None:
        """Write `measures` as the scan's regional table, with a sidecar that describes its columns."""
        self.write_table(role, build_measure_table(measures), _build_stats_sidecar())

    def write_figures(self, figures: dict[str, bytes]) -> None:
        """Write the WebP images in `figures`, by `desc` label, to the participant's `figures` directory."""
        figure_directory = Path(self.relative_directory.parts[0], "figures")
        for label, content in figures.items():
            files.write_bytes(self.register_path(f"desc-{label}.webp", figure_directory), content)


def find_figure_paths(output_directory: Path, relative_paths: Iterable[str]) -> dict[str, str]:
    """Return the figures among `relative_paths` by `desc` label, omitting missing and empty files."""
    figure_paths = {}
    for relative_path in relative_paths:
        path = output_directory / relative_path
        if path.suffix == ".webp" and path.is_file() and path.stat().st_size:
            figure_paths[path.stem.rpartition("_desc-")[2]] = relative_path
    return figure_paths
