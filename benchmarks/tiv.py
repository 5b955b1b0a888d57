"""Total intracranial volume (TIV) on OASIS: its repeatability, and its relation to eTIV and to the size of the head."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.anatomy import measure_regions
from benchmarks.common import map_parallel, read_tsv, run_checks
from bids_app.core.atlases import pack
from bids_app.core.atlases.landmarks import is_in_cranial_vault
from bids_app.core.imaging.affine import PointSamples, fit_affine, sample_mask_points
from bids_app.core.imaging.filters import normalise_by_local_mean, smooth_to_resolution
from bids_app.core.imaging.morphology import dilate_mask, erode_mask
from bids_app.core.imaging.sampling import resample_volume, sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.dataset.images import read_volume
from bids_app.participant.anat.head import RegisteredHead, downsample_to_2mm, register_head


def _measure_affine_volumes(head: RegisteredHead) -> dict[str, float]:
    """Scale the template's cavity, in mL, by an affine fitted to the brain only, and by one to skull and scalp only."""
    template = downsample_to_2mm(pack.load_head_template())
    cavity = template.with_data(resample_volume(pack.load_intracranial_mask(), template.grid).data > 0.5)
    shell_mask = dilate_mask(cavity, 22).data & ~dilate_mask(cavity, 4).data
    masks = {
        "brain_affine": erode_mask(cavity, 2),
        "scalp_affine": template.with_data(shell_mask & is_in_cranial_vault(template.grid.compute_points())),
    }
    fixed, moving = (
        smooth_to_resolution(normalise_by_local_mean(image, 20), 4)
        for image in (template, downsample_to_2mm(head.image))
    )

    def measure_volume(mask: Volume) -> float:
        points = sample_mask_points(mask, 30_000)
        matrix = fit_affine(PointSamples(points, sample_volume(fixed, points)), moving, head.warp.affine).matrix
        return np.linalg.det(matrix) * cavity.data.sum() * cavity.grid.voxel_volume / 1e3

    return {name: measure_volume(mask) for name, mask in masks.items()}


def _measure_scan(scan_path: Path) -> dict[str, object]:
    scan = read_volume(scan_path)
    return {
        "participant_id": scan_path.name.split("_")[0],
        "tiv": measure_regions(scan)["tiv"] / 1e3,
        **_measure_affine_volumes(register_head(scan)),
    }


def check_oasis(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the scan-rescan difference of TIV, and compare TIV and eTIV with affines of the brain and of the scalp."""
    scans = pd.DataFrame(map_parallel(_measure_scan, sorted((data_directory / "oasis").rglob("*_T1w.nii.gz"))))
    differences = 100 * np.log(scans["tiv"]).groupby(scans["participant_id"]).diff().dropna()
    print(f"scan-rescan difference in %: {differences.round(2).tolist()}, RMS {np.sqrt((differences**2).mean()):.2f}")
    participants = read_tsv(data_directory / "oasis/participants.tsv").set_index("participant_id")
    volumes = scans.groupby("participant_id").mean().assign(etiv=participants["oasis_etiv_ml"])
    print(volumes.round().to_string())
    pairs = [("tiv", "etiv")] + [(name, f"{part}_affine") for name in ("tiv", "etiv") for part in ("brain", "scalp")]
    ratios = pd.DataFrame({f"{first} / {second}": volumes[first] / volumes[second] for first, second in pairs})
    summary = ratios.groupby(np.where(participants.loc[ratios.index, "age"] < 60, "young", "elderly")).mean()
    summary.loc["coefficient of variation"] = ratios.std() / ratios.mean()
    print(summary.T.round(3).to_string())


CHECKS = {"oasis": check_oasis}

if __name__ == "__main__":
    run_checks(__doc__)
