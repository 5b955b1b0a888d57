"""Readers for the benchmarks' data directory, whose contents docs/validation.md lists."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import read_tsv
from bids_app.dataset.images import read_volume
from bids_app.dataset.layout import BidsScan
from bids_app.participant.dwi.inputs import read_dwi_series
from bids_app.participant.dwi.series import DwiSeries
from bids_app.staging.model import BiomarkerSample

FORREST_T1W = "scanners/sub-forrest/anat/sub-forrest_T1w.nii.gz"
SIEMENS_T1W = "scanners/sub-siemens/anat/sub-siemens_T1w.nii.gz"

# One head at three slice angles.
ANGLE_SERIES_NAMES = ("angles_ses-ortho", "angles_ses-pitch", "angles_ses-roll")
# The series of `scanners` that have no known defect.
VALID_SERIES_NAMES = (
    "philips",
    "sagittal",
    "siemens_dir-AP",
    "siemens_dir-PA",
    "slab",
    "canon_dir-PA",
    *ANGLE_SERIES_NAMES,
)


def find_series_path(data_directory: Path, name: str) -> Path:
    """Return the image of a diffusion series of `scanners`, by a `name` such as `philips` or `siemens_dir-AP`."""
    return next((data_directory / "scanners").rglob(f"sub-{name}_dwi.nii.gz"))


def read_scanner_series(data_directory: Path, name: str) -> DwiSeries:
    """Read the series that `find_series_path` finds, with its sidecar and gradients."""
    path = find_series_path(data_directory, name)
    companion_paths = tuple(path.with_name(f"sub-{name}_dwi.{extension}") for extension in ("json", "bval", "bvec"))
    return read_dwi_series(BidsScan(path, companion_paths), b0_threshold=50)[0]


def list_ixi_scans(data_directory: Path, start: int = 3, step: int = 9) -> list[Path]:
    """List every `step`-th T1w of IXI from index `start`. The default `step` gives ten scans."""
    return sorted(data_directory.glob("ixi/sub-*/anat/*_T1w.nii.gz"))[start::step]


def find_t1w_paths(data_directory: Path, *participant_labels: str) -> list[Path]:
    """Return the first T1w for each of `participant_labels`, from whichever dataset has that participant."""
    return [min(data_directory.glob(f"*/sub-{label}/**/*_T1w.nii.gz")) for label in participant_labels]


def read_reference_labels(data_directory: Path, scan_path: Path) -> np.ndarray:
    """Read the reference segmentation of a T1w of `ixi` or `manual`."""
    dataset_name = scan_path.relative_to(data_directory).parts[0]
    return read_volume(data_directory / f"{dataset_name}-labels" / scan_path.name.replace("T1w", "dseg")).data


@cache
def load_fcon1000(data_directory: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the participants of `fcon1000` and their FreeSurfer measures, with the same index of participant IDs."""
    participants = read_tsv(data_directory / "tables/fcon1000/participants.tsv").set_index("participant_id")
    features = read_tsv(data_directory / "tables/fcon1000/features.tsv").set_index("participant_id")
    return participants, features.loc[participants.index]


def read_session_tables(bids_directory: Path) -> pd.DataFrame:
    """Concatenate all sessions files of a dataset, with a `participant_id` column."""
    tables = {path.parent.name: read_tsv(path) for path in bids_directory.glob("sub-*/*_sessions.tsv")}
    return pd.concat(tables, names=["participant_id"]).reset_index(level=0)


def read_biomarker_sample(directory: Path) -> tuple[BiomarkerSample, pd.Index]:
    """Read a simulated cohort of `staging` or `subtypes`, without covariates. Also return the biomarkers' names."""
    features = read_tsv(directory / "features.tsv").iloc[:, 1:]
    is_patient = (read_tsv(directory / "participants.tsv")["group"] != "control").to_numpy()
    return BiomarkerSample(features.to_numpy(), np.empty((len(features), 0)), is_patient), features.columns
