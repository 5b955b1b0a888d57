"""Running the command line, and reading or copying the outputs of the simulated participant sub-001."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from bids_app.cli.main import main
from bids_app.core.atlases import pack
from bids_app.core.imaging.sampling import sample_labels, sample_volume
from bids_app.dataset import files
from bids_app.dataset.images import read_volume, write_image
from bids_app.dataset.participant_derivatives import ParticipantDerivatives

ANAT_STEM = "sub-001/ses-1/anat/sub-001_ses-1"
DWI_STEM = "sub-001/ses-1/dwi/sub-001_ses-1"

_FA_ROLE = "model-tensor_param-fa_dwimap.nii.gz"
_DISEASE_REDUCTION = 0.3  # of a patient's thalamic measures and splenial FA
_HIGH_MOTION_SCAN = ("sub-p0", DWI_STEM)


def run_parkscan(*arguments):
    """Run the command line in this process, and return its exit code."""
    return main([str(argument) for argument in arguments])


def read_status_json(stem):
    return json.loads(Path(f"{stem}_status.json").read_text())


def collect_file_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def copy_first_participant(directory, destination):
    """Copy a directory of the `participant_run` fixture to `destination`, with only the files of sub-001."""
    return shutil.copytree(directory, destination, ignore=shutil.ignore_patterns("sub-00[234]*"))


@cache
def _compute_disease_masks(source_directory):
    """Return the mask of the thalamus in standard space, and that of the splenium on the grid of sub-001's FA."""
    derivatives = ParticipantDerivatives.from_directory(source_directory, ("001",), ())
    warp = derivatives.get_scan("dwi", ("sub-001", "ses-1")).read_warp()
    fa_points = read_volume(source_directory / f"{DWI_STEM}_{_FA_ROLE}").grid.compute_points()
    thalamus = sample_labels(pack.load_atlas("HarvardOxford").make_mask("thalamus"), pack.OUTPUT_GRID.compute_points())
    splenium = sample_volume(pack.load_atlas("JHU").make_mask("splenium"), warp.map_backward(fa_points))
    return thalamus > 0, splenium


def copy_outputs_with_noise(source_directory, output_directory, participant_id, rng, is_patient):
    """Copy the outputs of sub-001 in `source_directory` to `participant_id`, with multiplicative noise.

    If `is_patient`, the thalamic measures and the splenial FA are reduced. Files without noise become symbolic links.
    The diffusion series of sub-p0 gets a displacement of 9 mm, so that quality control excludes it.
    """
    thalamus_mask, splenium_mask = _compute_disease_masks(source_directory)
    reduction = _DISEASE_REDUCTION * is_patient
    for stem in (ANAT_STEM, DWI_STEM):
        status = read_status_json(source_directory / stem)
        for role, relative_path in status["outputs"].items():
            source_path = source_directory / relative_path
            target_path = output_directory / relative_path.replace("sub-001", participant_id)
            if role.endswith("_stats.tsv"):
                table = pd.read_csv(source_path, sep="\t")
                is_thalamus = table["region"].str.startswith("thalamus")
                table["value"] *= rng.normal(1, 0.02, len(table)) * (1 - reduction * is_thalamus)
                files.write_table(target_path, table)
            elif role.endswith("modulated_probseg.nii.gz"):
                image = read_volume(source_path)
                data = image.data * rng.normal(1, 0.02, image.data.shape) * (1 - reduction * thalamus_mask)
                write_image(target_path, image.with_data(data), quantisation_levels=4095)
            elif role == "label-GM_probseg.nii.gz":
                image = read_volume(source_path)
                data = image.data * np.float32(rng.uniform(0.9, 1))
                write_image(target_path, image.with_data(data), quantisation_levels=255)
            elif role == _FA_ROLE:
                image = read_volume(source_path)
                data = image.data * rng.normal(1, 0.03, splenium_mask.shape) * (1 - reduction * splenium_mask)
                write_image(target_path, image.with_data(data))
            else:
                target_path.parent.mkdir(parents=True, exist_ok=True)
                target_path.symlink_to(source_path)
        # Distinct checksums keep the copies from being detected as duplicate scans.
        status["inputs"] = {name: f"{participant_id}{digest}" for name, digest in status["inputs"].items()}
        status["qc"]["max_relative_displacement"] = 9 if (participant_id, stem) == _HIGH_MOTION_SCAN else None
        status_path = output_directory / f"{stem}_status.json".replace("sub-001", participant_id)
        files.write_text(status_path, json.dumps(status).replace("sub-001", participant_id))
