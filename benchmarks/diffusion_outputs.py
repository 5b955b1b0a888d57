"""Whether MRtrix reads the diffusion stage's output files with the orientation that parkscan intends."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.orientations import axcodes2ornt, inv_ornt_aff

from benchmarks.common import read_tsv, run_checks, run_mrtrix, run_parkscan
from benchmarks.datasets import read_scanner_series
from benchmarks.diffusion import compute_axis_angles
from bids_app.core.imaging.affine import make_rotation
from bids_app.core.imaging.volume import Volume
from bids_app.dataset.files import read_json
from bids_app.dataset.images import read_volume, read_volumes
from bids_app.participant.dwi.gradients import GradientTable
from bids_app.simulate.raw_dataset import write_raw_dataset_description, write_raw_dwi

_PREPROCESSED_SUFFIX = "_desc-preproc_dwi.nii.gz"


def _compare_with_mrtrix(bids_directory: Path, output_directory: Path, scratch_directory: Path) -> None:
    """Process a dataset, refit each saved series with MRtrix, and compare principal directions where FA exceeds 0.4."""
    options = ["--modalities", "dwi", "--save-preprocessed", "--nprocs", "1"]
    run_parkscan(bids_directory, output_directory, "participant", *options)
    for path in sorted(output_directory.rglob(f"*{_PREPROCESSED_SUFFIX}")):
        stem = str(path).removesuffix(_PREPROCESSED_SUFFIX)
        gradient_option = f"-fslgrad {stem}_desc-preproc_dwi.bvec {stem}_desc-preproc_dwi.bval"
        run_mrtrix(f"dwi2tensor {gradient_option} -mask {stem}_desc-brain_mask.nii.gz {path} dt.nii", scratch_directory)
        run_mrtrix("tensor2metric dt.nii -vector v1.nii -modulate none", scratch_directory)
        white_matter_mask = read_volume(Path(f"{stem}_model-tensor_param-fa_dwimap.nii.gz")).as_ras().data > 0.4
        actual = read_volumes(Path(f"{stem}_model-tensor_param-v1_dwimap.nii.gz")).as_ras()
        expected = read_volumes(scratch_directory / "v1.nii").as_ras()
        angles = compute_axis_angles(actual.data[:, white_matter_mask], expected.data[:, white_matter_mask])
        fa = read_tsv(Path(f"{stem}_desc-diffusion_stats.tsv")).query("measure == 'fa' and atlas == 'JHU'")["value"]
        callosal_fa = fa[2:5].mean()  # JHU labels 3 to 5: genu, body and splenium
        qc_metrics = read_json(next(path.parent.glob("*_status.json")))["qc"]
        print(
            f"{Path(stem).name}: median {np.median(angles):.2f}°, 90th centile {np.percentile(angles, 90):.2f}°; "
            f"callosal FA {callosal_fa:.4f}; misfit {qc_metrics['tensor_misfit']:.3f}; "
            f"{qc_metrics['void_volume']:.1f} mL void"
        )


def check_scanners(data_directory: Path, scratch_directory: Path) -> None:
    """Compare every real series. All valid series must be processed."""
    _compare_with_mrtrix(data_directory / "scanners", scratch_directory / "scanners-out", scratch_directory)


def check_storage(data_directory: Path, scratch_directory: Path) -> None:
    """Compare one series that is stored as RAS, as LAS and as oblique PSL."""
    series = read_scanner_series(data_directory, "angles_ses-ortho")
    bids_directory = scratch_directory / "storage"
    write_raw_dataset_description(bids_directory, "One scan in three storage orders")
    variants = (("ras", "RAS", (0, 0, 0)), ("las", "LAS", (0, 0, 0)), ("oblique", "PSL", (20, -15, 10)))
    for label, axis_codes, angles in variants:
        rotation = make_rotation(angles, np.zeros(3))
        image = Volume(series.image.data, rotation @ series.image.affine)
        stored_image = image.reorient_to(inv_ornt_aff(axcodes2ornt(axis_codes), (1, 1, 1)).T)
        gradients = GradientTable(series.gradients.bvals, series.gradients.vectors @ rotation[:3, :3].T)
        variant = replace(series, image=image, gradients=gradients, file_grid=stored_image.grid)
        write_raw_dwi(bids_directory / f"sub-{label}/dwi/sub-{label}_dwi.nii.gz", variant)
    _compare_with_mrtrix(bids_directory, scratch_directory / "storage-out", scratch_directory)


CHECKS = {"scanners": check_scanners, "storage": check_storage}

if __name__ == "__main__":
    run_checks(__doc__)
