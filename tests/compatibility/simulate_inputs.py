"""Write `inputs.tar.xz`, the simulated scans and tables from which the pinned tables are computed.

`python -m tests.compatibility.simulate_inputs` needs the `bids_app` of cde5498, whose simulators it imports on use.
It documents how the inputs were made. Replacing them invalidates every pinned table and `format_2.tar.xz`.

The archive holds `raw` (a BIDS dataset), `measured` (its outputs, which `cohort` clones) and `tables`.
"""

import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scipy import ndimage

from tests.compatibility.archives import INPUTS_ARCHIVE, truncate_images_and_pages, write_archive
from tests.compatibility.cohort import compute_voxel_coordinates
from tests.compatibility.pins import run_command

CROP_HALF_WIDTH_MM = 27
DIFFUSION_MAPS = ("fa", "md", "ad", "rd", "diffusivity", "fw", "fat")
PROTOCOL = {"Manufacturer": "Simulated", "MagneticFieldStrength": 3, "EchoTime": 0.003, "RepetitionTime": 2.3}


def quantize_image(path, background_fraction):
    """Rewrite the image in 8 bits, with zeros 4 voxels beyond where it exceeds `background_fraction` of its range."""
    image = nib.load(path)
    data = image.get_fdata()
    scaled = np.clip(255 * data / np.percentile(data, 99.99), 0, 255)
    first_volume = scaled.reshape(*scaled.shape[:3], -1)[..., 0]
    foreground = ndimage.binary_fill_holes(ndimage.gaussian_filter(first_volume, 1) > 255 * background_fraction)
    scaled[~ndimage.binary_dilation(foreground, iterations=4)] = 0
    quantized = nib.Nifti1Image(scaled.round().astype(np.uint8), image.affine, image.header)
    quantized.set_data_dtype(np.uint8)
    nib.save(quantized, path)


def simulate_scans(directory):
    """Write one participant with PSP: a T1w and a DWI at baseline, and a T1w one year later."""
    from bids_app.simulate.anatomy import SimulatedHead
    from bids_app.simulate.disease import draw_participant
    from bids_app.simulate.raw_dataset import write_raw_dataset_description, write_raw_dwi, write_raw_t1w
    from bids_app.simulate.scanner import DwiProtocol, draw_random_walk_poses, simulate_dwi, simulate_t1w

    rng = np.random.default_rng(0)
    participant = draw_participant("PSP", 66, "F", rng, (0, 1))
    heads = [SimulatedHead.from_participant(participant, visit_index, [0]) for visit_index in range(2)]
    write_raw_dataset_description(directory, "Simulated scans")
    for number, head in enumerate(heads, 1):
        path = directory / f"sub-001/ses-{number}/anat/sub-001_ses-{number}_T1w.nii.gz"
        write_raw_t1w(path, simulate_t1w(head, rng, voxel_mm=2))
        quantize_image(path, 0.08)
        path.with_name(path.name.replace(".nii.gz", ".json")).write_text(json.dumps(PROTOCOL))
    protocol = DwiProtocol(voxel_mm=3, direction_count=20, snr=30)
    gradients = protocol.draw_gradients(rng)
    poses = draw_random_walk_poses(rng, len(gradients), participant.motion_mm)
    path = directory / "sub-001/ses-1/dwi/sub-001_ses-1_dwi.nii.gz"
    write_raw_dwi(path, simulate_dwi(heads[0], protocol, gradients, poses, rng, 0.01))
    quantize_image(path, 0.08)


def simulate_tables(directory, group_size, prefix):
    """Write `group_size` participants in each of three groups, from two sites, with and without missing values."""
    from bids_app.simulate.table_study import write_table_study

    write_table_study(directory, group_size, seed=0, prefix=prefix, follow_up=not prefix)
    rng = np.random.default_rng(1)
    participants = pd.read_csv(directory / "participants.tsv", sep="\t")
    participants["site"] = rng.choice(["north", "south"], len(participants))
    participants.to_csv(directory / "participants.tsv", sep="\t", index=False)
    volumes = pd.read_csv(directory / "volumes.tsv", sep="\t", index_col=["participant_id", "session_id"])
    sites = participants.set_index("participant_id").loc[volumes.index.get_level_values(0), ["site"]]
    volumes = (volumes * np.where(sites == "south", 1.03, 1)).round(1)
    volumes.to_csv(directory / "volumes.tsv", sep="\t")
    volumes.mask(rng.random(volumes.shape) < 0.05).to_csv(directory / "incomplete.tsv", sep="\t", na_rep="n/a")


def crop_maps(mask_path, map_paths, target_directory):
    """Write the mask and the maps to `target_directory`, with zeros outside a cube at the mask's centroid."""
    mask = nib.load(mask_path)
    coordinates = compute_voxel_coordinates(mask)
    centroid = coordinates[mask.get_fdata() > 0].mean(0)
    is_outside = np.abs(coordinates - centroid).max(-1) > CROP_HALF_WIDTH_MM
    for path in (mask_path, *map_paths):
        image = nib.load(path)
        data = image.get_fdata(dtype=np.float32)
        data[is_outside] = 0
        nib.save(nib.Nifti1Image(data, image.affine), target_directory / path.name)


def reduce_outputs(output_directory, target_directory):
    """Copy the outputs of sub-001. Only the images that the group runs read keep data, and maps are cropped."""
    shutil.copytree(output_directory / "sub-001", target_directory / "sub-001")
    truncate_images_and_pages(target_directory)
    for modality, mask_pattern, map_patterns in (
        ("anat", "*coverage_mask", ["*modulated_probseg", "*space-*_thickness"]),
        ("dwi", "*brain_mask", [f"*ses-1_model-*_param-{name}_*" for name in DIFFUSION_MAPS]),
    ):
        directory = Path("sub-001/ses-1", modality)
        mask_path, *map_paths = (
            next((output_directory / directory).glob(f"{pattern}.nii.gz")) for pattern in (mask_pattern, *map_patterns)
        )
        crop_maps(mask_path, map_paths, target_directory / directory)
    (coverage_path,) = output_directory.glob("sub-001/ses-1/dwi/*coverage_mask.nii.gz")
    shutil.copy(coverage_path, target_directory / coverage_path.relative_to(output_directory))
    (warp_path,) = output_directory.glob("sub-001/ses-1/dwi/*from-dwi*_xfm.nii.gz")
    warp = nib.load(warp_path)
    rounded_warp = nib.Nifti1Image(np.round(16 * warp.get_fdata(dtype=np.float32)) / 16, warp.affine, warp.header)
    nib.save(rounded_warp, target_directory / warp_path.relative_to(output_directory))


def main():
    with tempfile.TemporaryDirectory() as work_directory, chdir(work_directory):
        root = Path("inputs")
        simulate_tables(root / "tables/study", 30, "")
        simulate_tables(root / "tables/new", 3, "new")
        simulate_scans(root / "raw")
        run_command("inputs/raw out participant")
        reduce_outputs(Path("out"), root / "measured")
        write_archive(INPUTS_ARCHIVE, root)


if __name__ == "__main__":
    main()
