"""The per-volume table of motion and artefacts, and the QC metrics that summarise it."""

import numpy as np
import pandas as pd
from scipy.spatial.transform import Rotation

from bids_app.participant.dwi.align import AlignedSeries
from bids_app.participant.dwi.gradients import GradientTable
from bids_app.participant.dwi.motion import extract_head_rotations
from bids_app.participant.dwi.slices import is_striped

HEAD_RADIUS_MM = 80.0
TRANSFORM_COLUMNS = [f"transform_{row}{column}" for row in range(3) for column in range(4)]


def compute_rms_displacement(first: np.ndarray, second: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return the RMS displacement in mm between (..., 4, 4) transforms, over a ball at `centre` (Jenkinson 1999).

    The ball's radius is `HEAD_RADIUS_MM`. A translation of 1 mm gives 1, and a rotation of 1° about `centre` 0.883.
    """
    difference = first @ np.linalg.inv(second) - np.eye(4)
    linear = difference[..., :3, :3]
    translation = difference[..., :3, 3]
    return np.sqrt(((translation + linear @ centre) ** 2).sum(-1) + HEAD_RADIUS_MM**2 / 5 * (linear**2).sum((-2, -1)))


def compute_absolute_displacement(transforms: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return the RMS displacement of each volume from the reference pose."""
    return compute_rms_displacement(transforms, np.eye(4), centre)


def compute_relative_displacement(transforms: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return the RMS displacement of each volume from the previous one, with NaN for the first."""
    return np.append(np.nan, compute_rms_displacement(transforms[1:], transforms[:-1], centre))


def build_motion_table(
    name: str, gradients: GradientTable, transforms: np.ndarray, rotations: np.ndarray, centre: np.ndarray
) -> pd.DataFrame:
    """Tabulate the motion of the series `name`, with one row per volume.

    `gradients` are in the frame of the head. `transforms` is (volume, 4, 4), `rotations` is (volume, 3, 3), and
    `centre` is the centre of the head in world mm.
    """
    table = pd.DataFrame(
        {
            "series": name,
            "absolute_displacement": compute_absolute_displacement(transforms, centre),
            "relative_displacement": compute_relative_displacement(transforms, centre),
            "bval": gradients.bvals,
        }
    )
    table[["vector_x", "vector_y", "vector_z"]] = gradients.vectors
    table[["trans_x", "trans_y", "trans_z"]] = transforms[:, :3] @ np.append(centre, 1) - centre
    table[["rot_x", "rot_y", "rot_z"]] = Rotation.from_matrix(rotations).as_rotvec()
    table[TRANSFORM_COLUMNS] = transforms[:, :3].reshape(-1, 12)
    return table


def build_series_qc_table(aligned: AlignedSeries) -> pd.DataFrame:
    """Return the motion table of `aligned`, with its stripe measures and outlier counts."""
    series = aligned.series
    rotations = extract_head_rotations(aligned.transforms, series.phase_encoding)
    centre = series.image.get_channel(series.gradients.group_by_shell()[0][0]).compute_centroid()
    gradients = series.gradients.rotate_to_head_frame(rotations)
    table = build_motion_table(series.name, gradients, aligned.transforms, rotations, centre)
    return table.assign(
        stripe_index=aligned.stripe_index,
        stripe_residual=aligned.stripe_residual,
        stripe_depth=aligned.stripe_depth,
        striped=is_striped(aligned.stripe_residual, aligned.stripe_depth).astype(int),
        outlier_slices=aligned.outlier_mask.sum(1),
    )


def summarise_motion(table: pd.DataFrame) -> dict[str, float]:
    """Return the QC metrics of a motion `table`. A count is NaN if its column is absent, as for QSIPrep's outputs."""
    counts = table.reindex(columns=["striped", "outlier_slices"]).sum(min_count=1)
    return {
        "absolute_displacement": float(table["absolute_displacement"].mean()),
        "relative_displacement": float(table["relative_displacement"].mean()),
        "max_relative_displacement": float(table["relative_displacement"].max()),
        "striped_volumes": float(counts["striped"]),
        "outlier_slices": float(counts["outlier_slices"]),
    }
