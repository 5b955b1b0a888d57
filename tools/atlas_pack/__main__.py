"""Write every file of bids_app/core/atlases/data except the credits."""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

from bids_app.core.atlases.pack import ATLAS_DIRECTORY
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume
from tools.atlas_pack import anatomy, atlases
from tools.atlas_pack.anatomy import LabelledImage
from tools.atlas_pack.sources import AtlasSources

_JHU_SCP_LABEL_IDS = (13, 14)  # superior cerebellar peduncles


def _save_image(name: str, volume: Volume, scale_slope: float = 1.0) -> None:
    """Save `volume` in multiples of `scale_slope`, as uint8 or, for label IDs over 255, as int16."""
    dtype = np.int16 if scale_slope == 1 and volume.data.dtype.kind in "iu" and volume.data.max() > 255 else np.uint8
    data = np.clip(np.rint(volume.data / scale_slope), 0, np.iinfo(dtype).max).astype(dtype)
    image = nib.Nifti1Image(np.moveaxis(data, 0, 3) if data.ndim == 4 else data, volume.affine)
    image.header.set_slope_inter(scale_slope, 0)
    image.to_filename(ATLAS_DIRECTORY / f"{name}.nii.gz")


def _save_atlas(name: str, atlas: LabelledImage) -> None:
    _save_image(name, atlas.labels)
    pd.Series(atlas.region_names, name="name").to_csv(ATLAS_DIRECTORY / f"{name}.tsv", sep="\t", index_label="index")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("download_dir", type=Path)
    sources = AtlasSources(parser.parse_args().download_dir)
    sources.download_packages()

    head = sources.read_image("head")
    brain = sources.read_image("brain")
    box = head.grid.compute_bounding_box(brain.find_nonzero_points(), margin_mm=6)
    grid = head.grid.crop(box)
    t1w = head.crop(box).data
    intracranial_mask = anatomy.make_intracranial_mask(brain.with_data(brain.data > 0).crop(box))
    resampled_priors = sample_volume(sources.read_image("priors"), grid.compute_points(), "cubic")
    priors = Volume(np.clip(resampled_priors[:2], 0, 1), grid.affine)  # grey matter, white matter
    white_prior = priors.data[1]
    _save_image("T1w", head, 0.4)
    _save_image("intracranial", intracranial_mask)
    _save_image("priors", priors, 1 / 255)

    neuromorphometrics = atlases.build_neuromorphometrics(sources, grid)
    tissue_labels = anatomy.build_tissue_labels(neuromorphometrics.labels, t1w, intracranial_mask.data)
    tissue_labels = anatomy.adjust_label_borders(tissue_labels, white_prior)
    _save_atlas("Neuromorphometrics", LabelledImage(tissue_labels, neuromorphometrics.region_names))
    _save_image("walls", anatomy.compute_wall_whiteness(tissue_labels), 1 / 50)
    _save_image("territories", anatomy.compute_territory_fractions(tissue_labels, white_prior), 1 / 255)
    _save_atlas("HarvardOxford", atlases.build_harvard_oxford(sources, grid))
    _save_atlas("Talairach", atlases.build_talairach(sources))
    nuclei = atlases.build_nuclei(sources, grid)
    _save_atlas("Nuclei", nuclei)

    jhu = atlases.build_jhu(sources, grid)
    _save_atlas("JHU", jhu)
    fa = atlases.build_fa_template(sources, priors, jhu.labels, intracranial_mask)
    _save_image("FA", fa, 1 / 255)
    _save_atlas("Eve", atlases.build_eve(sources, fa, priors, jhu.labels, neuromorphometrics.labels, nuclei))
    _save_atlas("Parkinsonism", atlases.build_parkinsonism(sources, fa, nuclei, jhu))

    scp_mask = np.isin(jhu.labels.data, _JHU_SCP_LABEL_IDS)
    deep_nuclei_mask = nuclei.make_mask("dentate") | nuclei.make_mask("interposed_and_fastigial")
    _save_atlas("Infratentorial", anatomy.build_infratentorial(tissue_labels, t1w, scp_mask, deep_nuclei_mask))


if __name__ == "__main__":
    main()
