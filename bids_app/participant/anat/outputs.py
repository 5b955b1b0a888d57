"""The output files of the T1w stage."""

from collections.abc import Mapping
from functools import reduce
from pathlib import Path

import numpy as np

from bids_app.core.imaging.volume import Volume
from bids_app.core.runtime.threads import map_in_threads
from bids_app.dataset.images import read_volume
from bids_app.dataset.scan_outputs import COVERAGE_SIDECAR, ScanOutputWriter
from bids_app.dataset.status import ProcessingStatus
from bids_app.participant.anat.pipeline import AnatomyResult
from bids_app.participant.anat.tissues import TISSUE_NAMES

# Quantisation levels of the stored images.
_FRACTION_LEVELS = 255
_INTENSITY_LEVELS = 1023

_MASK_SIDECAR = {"Type": "Brain", "Description": "The intracranial cavity"}
_SKULL_SIDECAR = {"SkullStripped": False, "Description": "The skull's cap, by which visits are brought to one scale"}
_LESION_SIDECAR = {"Description": "White-matter lesions, which the map of white matter includes"}
_THICKNESS_SIDECAR = {"Units": "mm"}
_MODULATED_SIDECAR = {"Description": "The subject's grey matter per unit of template volume; it can exceed 1"}


def _write_native_images(writer: ScanOutputWriter, anatomy: AnatomyResult) -> None:
    writer.write_native_image("desc-brain_mask", anatomy.intracranial_mask, _MASK_SIDECAR)
    writer.write_native_image("desc-preproc_T1w", anatomy.brain, {"SkullStripped": True}, _INTENSITY_LEVELS)
    if anatomy.skull:
        writer.write_native_image("desc-skull_T1w", anatomy.skull, _SKULL_SIDECAR, _INTENSITY_LEVELS)
    tissue_fractions = round_and_crop_tissues(anatomy.tissue_fractions)
    for index, tissue in enumerate(TISSUE_NAMES):
        writer.write_native_image(
            f"label-{tissue}_probseg", tissue_fractions.get_channel(index), quantisation_levels=_FRACTION_LEVELS
        )
    writer.write_native_image("label-L_probseg", anatomy.lesion_fraction, _LESION_SIDECAR, _FRACTION_LEVELS)
    writer.write_native_image("atlas-Neuromorphometrics_dseg", anatomy.anatomical_labels)
    writer.write_native_image("atlas-parkscan_dseg", anatomy.main_labels)
    writer.write_native_image("atlas-parkscan_desc-nested_dseg", anatomy.nested_labels)
    writer.write_native_image("thickness", anatomy.thickness, _THICKNESS_SIDECAR, _INTENSITY_LEVELS)


def _write_standard_images(writer: ScanOutputWriter, maps: Mapping[str, Volume]) -> None:
    for tissue in ("GM", "WM"):
        writer.write_standard_image(f"label-{tissue}_probseg", maps[tissue])
    writer.write_standard_image("label-GM_desc-modulated_probseg", maps["modulated_GM"], _MODULATED_SIDECAR)
    writer.write_standard_image("thickness", maps["thickness"], _THICKNESS_SIDECAR)
    writer.write_standard_image("desc-coverage_mask", maps["coverage"], COVERAGE_SIDECAR)


def write_t1w_outputs(writer: ScanOutputWriter, anatomy: AnatomyResult) -> None:
    """Write the images, transforms and regional table of `anatomy`."""
    _write_native_images(writer, anatomy)
    _write_standard_images(writer, anatomy.standard_maps)
    writer.write_transforms("T1w", anatomy.warp, spacing_mm=2)
    writer.write_measures("desc-morphometry_stats", anatomy.measures)


def read_tissue_fractions(output_directory: Path, status: ProcessingStatus) -> Volume:
    """Read the tissue fractions of the T1w that `status` describes, with one channel for each of `TISSUE_NAMES`."""
    paths = [output_directory / status.outputs[f"label-{tissue}_probseg.nii.gz"] for tissue in TISSUE_NAMES]
    tissue_maps = map_in_threads(read_volume, paths)
    total_fraction = tissue_maps[0].with_data(reduce(np.add, (tissue_map.data for tissue_map in tissue_maps)))
    bounding_box = total_fraction.grid.compute_bounding_box(total_fraction.find_nonzero_bounds())
    channels = np.stack([tissue_map.data[bounding_box] for tissue_map in tissue_maps])
    return round_and_crop_tissues(Volume(channels, total_fraction.grid.crop(bounding_box).affine).as_ras())


def round_and_crop_tissues(tissue_fractions: Volume) -> Volume:
    """Quantise `tissue_fractions` as they are stored, and crop them to their nonzero voxels.

    Later stages then give the same numbers from fractions in memory as from fractions on disk.
    """
    rounded = tissue_fractions.with_data(np.rint(tissue_fractions.data * _FRACTION_LEVELS) / _FRACTION_LEVELS)
    total_fraction = rounded.with_data(rounded.data.sum(0))
    return rounded.crop(rounded.grid.compute_bounding_box(total_fraction.find_nonzero_bounds()))
