"""QSIPrep's preprocessed series, mask and motion parameters, which replace parkscan's own preprocessing."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.transform import Rotation

from bids_app.core.errors import DataError
from bids_app.core.imaging.volume import Volume
from bids_app.dataset.files import read_text
from bids_app.dataset.images import read_volume
from bids_app.dataset.layout import BidsScan, VisitId, parse_entities
from bids_app.participant.dwi.gradients import GradientTable
from bids_app.participant.dwi.inputs import read_dwi_series
from bids_app.participant.dwi.series import DwiSeries
from bids_app.participant.dwi.timeseries import build_motion_table

_MOTION_COLUMNS = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]  # mm and radians
_SUPPORTED_SPACES = (None, "ACPC", "T1w")


@dataclass(frozen=True)
class QsiprepOutputs:
    """The files of one preprocessed series. The mask and confounds may be missing, which the preflight reports."""

    scan: BidsScan
    mask_path: Path
    confounds_paths: tuple[Path, ...]  # the series' own or, if it was merged, one for each distortion group

    @property
    def file_paths(self) -> tuple[Path, ...]:
        return (*self.scan.file_paths, self.mask_path, *self.confounds_paths)


def _find_distortion_group_confounds(merged_path: Path) -> tuple[Path, ...]:
    """Find the confounds of the series that were merged into `merged_path`. Their entities include all of its own."""
    entities = {key: value for key, value in parse_entities(merged_path).items() if key not in ("space", "desc")}
    paths = sorted(merged_path.parent.glob("sub-*confounds*.tsv"))
    return tuple(path for path in paths if entities.items() <= parse_entities(path).items())


def _find_existing_path(paths: list[Path]) -> Path:
    """Return the first of `paths` that exists, or else the first of all, for an error message to name."""
    return next(filter(Path.exists, paths), paths[0])


def _find_series_files(image_path: Path) -> QsiprepOutputs:
    directory = image_path.parent
    stem = image_path.name.split("_desc-preproc")[0]
    source_stem = stem.split("_space-")[0]
    # QSIPrep's bvec follows the voxel axes even where BIDS would reverse the first, so its .b is preferred.
    gradient_paths = [directory / f"{stem}_desc-preproc_dwi{extension}" for extension in (".bval", ".bvec", ".b")]
    mask_path = _find_existing_path(
        [directory / f"{stem}_desc-brain_mask{extension}" for extension in (".nii.gz", ".nii")]
    )
    confounds_path = _find_existing_path(
        [
            directory / f"{prefix}_{suffix}.tsv"
            for prefix in (source_stem, stem)
            for suffix in ("desc-confounds_timeseries", "confounds")
        ]
    )
    group_confounds_paths = () if confounds_path.exists() else _find_distortion_group_confounds(image_path)
    scan = BidsScan(image_path, tuple(filter(Path.exists, gradient_paths)))
    return QsiprepOutputs(scan, mask_path, group_confounds_paths or (confounds_path,))


def find_qsiprep_outputs(qsiprep_directory: Path, visit_id: VisitId) -> list[QsiprepOutputs]:
    """Return the files of each preprocessed series of `visit_id`, and raise `DataError` if there is none."""
    directory = qsiprep_directory / visit_id.relative_directory / "dwi"
    outputs = [
        _find_series_files(path)
        for path in sorted(directory.glob(f"{visit_id}_*desc-preproc_dwi.nii*"))
        if parse_entities(path).get("space") in _SUPPORTED_SPACES
    ]
    if not outputs:
        raise DataError(f"{directory} holds no *_desc-preproc_dwi.nii.gz; run QSIPrep on this visit first")
    return outputs


def _read_head_poses(confounds_path: Path) -> np.ndarray:
    """Return the rigid transform of the head about its centre, with shape (volume, 4, 4)."""
    try:
        motion = pd.read_csv(io.StringIO(read_text(confounds_path)), sep="\t")[_MOTION_COLUMNS].to_numpy(float)
    except (KeyError, ValueError) as error:
        raise DataError(f"{confounds_path.name} needs the number columns {', '.join(_MOTION_COLUMNS)}") from error
    if not (len(motion) and np.isfinite(motion).all()):
        complete_count = np.isfinite(motion).all(1).sum()
        raise DataError(f"{confounds_path.name} has {complete_count} complete rows of {len(motion)}")
    poses = np.tile(np.eye(4), (len(motion), 1, 1))
    poses[:, :3, :3] = Rotation.from_euler("xyz", motion[:, 3:]).as_matrix()
    poses[:, :3, 3] = motion[:, :3]
    return poses


def _tabulate_poses(name: str, gradients: GradientTable, poses: np.ndarray, reference_index: int) -> pd.DataFrame:
    relative_poses = poses @ np.linalg.inv(poses[reference_index])
    return build_motion_table(name, gradients, relative_poses, relative_poses[:, :3, :3], np.zeros(3))


def _read_motion_table(series: DwiSeries, confounds_paths: tuple[Path, ...]) -> pd.DataFrame:
    """Build the motion table of `series`, with displacements from its first b=0 volume.

    Distortion groups may have been concatenated or averaged, in an order that QSIPrep does not record. So each group
    of a merged series gets its own rows, without gradients, and with displacements from its first volume.
    """
    poses_by_file = {path.name: _read_head_poses(path) for path in confounds_paths}
    volume_count = len(series.gradients)
    row_counts = [len(poses) for poses in poses_by_file.values()]
    if volume_count not in (sum(row_counts), *row_counts):
        row_count_text = " and ".join(f"{name} has {len(poses)} rows" for name, poses in poses_by_file.items())
        raise DataError(f"{row_count_text}, but {series.name} has {volume_count} volumes")
    is_merged = len(poses_by_file) > 1
    tables = []
    for name, poses in poses_by_file.items():
        if is_merged:
            unknown_gradients = GradientTable(np.full(len(poses), np.nan), np.full((len(poses), 3), np.nan))
            tables.append(_tabulate_poses(name, unknown_gradients, poses, reference_index=0))
        else:
            first_b0_index = series.gradients.group_by_shell()[0][0]
            tables.append(_tabulate_poses(series.name, series.gradients, poses, first_b0_index))
    table = pd.concat(tables, ignore_index=True)
    return table.loc[:, ~table.columns.str.startswith("transform_")]


def read_qsiprep_outputs(outputs: QsiprepOutputs, b0_threshold: float) -> tuple[DwiSeries, Volume, pd.DataFrame]:
    """Return the series of `outputs`, its boolean brain mask on the same grid, and its motion table."""
    series, _ = read_dwi_series(outputs.scan, b0_threshold)
    mask = read_volume(outputs.mask_path).as_ras()
    if mask.grid.shape != series.image.grid.shape or not np.allclose(mask.affine, series.image.affine, atol=0.01):
        raise DataError(f"{outputs.mask_path.name} is not on the grid of {series.name}")
    return series, mask.with_data(mask.data > 0.5), _read_motion_table(series, outputs.confounds_paths)
