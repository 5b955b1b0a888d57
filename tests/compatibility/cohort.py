"""A cohort's participant-level outputs in format 2, derived from the one participant in `inputs.tar.xz`.

Nothing here calls parkscan, and `RandomState` streams are frozen, so the cohort is the same in every release.
"""

import hashlib
import json

import nibabel as nib
import numpy as np
import pandas as pd

SOURCE_ID = "sub-001"
GROUP_SIZE = 8
_AFFECTED_REGIONS = "midbrain|scp|pons|thalamus|superior_cerebellar_peduncle"
_PERTURBED_MAPS = (
    "modulated_probseg.nii.gz",
    "thickness.nii.gz",
    *(f"param-{name}_dwimap.nii.gz" for name in ("fa", "md", "ad", "rd")),
)
_LESION_RADIUS_MM = 16
_FOLLOW_UP_COUNT = 6  # per group


def write_tsv(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, sep="\t", index=False, na_rep="n/a", float_format="%.5g")


def compute_voxel_coordinates(image):
    """Return the world coordinates of each voxel of `image`, in mm, with shape (x, y, z, 3)."""
    return nib.affines.apply_affine(image.affine, np.moveaxis(np.indices(image.shape[:3]), 0, -1))


def _perturb_table(source_path, target_path, severity, rng):
    """Add noise to every value, and a loss in proportion to `severity` in `_AFFECTED_REGIONS`."""
    table = pd.read_csv(source_path, sep="\t")
    loss = severity * table["region"].str.match(_AFFECTED_REGIONS)
    noise = rng.standard_normal(len(table))
    if "percent" in table:
        table["value"] = 0.004 * noise - 0.02 * loss - 0.002
        table["value"] = table["value"].where(table["reason"].isna())
        table["percent"] = 100 * np.expm1(table["value"])
    else:
        table["value"] *= np.where(table["measure"] == "coverage", 1, (1 + 0.04 * noise) * (1 - 0.12 * loss))
    write_tsv(target_path, table)


def _perturb_map(source_path, target_path, severity, rng):
    """Add noise to each nonzero voxel, and a loss in proportion to `severity` in a sphere at their centroid."""
    image = nib.load(source_path)
    data = image.get_fdata()
    indices = np.nonzero(data)
    coordinates = nib.affines.apply_affine(image.affine, np.transpose(indices))
    in_lesion = np.linalg.norm(coordinates - coordinates.mean(0), axis=1) < _LESION_RADIUS_MM
    gain = 1 + 0.02 * rng.standard_normal() + 0.08 * rng.standard_normal(len(coordinates))
    data[indices] *= gain * (1 - 0.2 * severity * in_lesion)
    nib.save(nib.Nifti1Image(data.astype(np.float32), image.affine), target_path)


def _clone_outputs(source_directory, output_directory, participant_id, status_path, severity, rng, with_maps):
    """Clone the files that the status at `status_path` lists, and return the clone's status, which is not written."""
    status = json.loads(status_path.read_text())
    for name in status["outputs"].values():
        source_path = source_directory / name
        target_path = output_directory / name.replace(SOURCE_ID, participant_id)
        target_path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("_stats.tsv"):
            _perturb_table(source_path, target_path, severity, rng)
        elif name.endswith(".nii.gz") and not with_maps:
            target_path.touch()
        elif name.endswith(_PERTURBED_MAPS) and source_path.stat().st_size:
            _perturb_map(source_path, target_path, severity, rng)
        else:
            target_path.write_bytes(source_path.read_bytes())
    status = json.loads(json.dumps(status).replace(SOURCE_ID, participant_id))
    for name, digest in status["inputs"].items():
        status["inputs"][name] = hashlib.sha256(f"{participant_id}{digest}".encode()).hexdigest()
    for name, value in status["qc"].items():
        status["qc"][name] = value and round(value * rng.uniform(0.98, 1.02), 6)
    return status


def _clone_participant(source_directory, output_directory, participant_id, severity, rng, with_maps, has_follow_up):
    stems = ["ses-1/anat/sub-001_ses-1", "ses-1/dwi/sub-001_ses-1"]
    if has_follow_up:
        stems += ["ses-2/anat/sub-001_ses-2", "sub-001_desc-change"]
    visit_digests = {}
    for stem in stems:
        name = f"{SOURCE_ID}/{stem}_status.json"
        status = _clone_outputs(
            source_directory, output_directory, participant_id, source_directory / name, severity, rng, with_maps
        )
        if "/anat/" in stem:
            # In format 2, a change status identifies each visit by this digest of its T1w status.
            provenance = json.dumps([status["inputs"], status["methods"]], sort_keys=True)
            visit_digests[stem.split("/")[0]] = hashlib.sha256(provenance.encode()).hexdigest()[:16]
        elif stem.endswith("change"):
            status["inputs"] = visit_digests
        (output_directory / name.replace(SOURCE_ID, participant_id)).write_text(json.dumps(status, indent=2))


def write_cohort(source_directory, bids_directory, output_directory, *, with_maps, group_size=GROUP_SIZE, prefix=""):
    """Write the tables and the participant-level outputs of `group_size` controls and as many patients.

    With `with_maps`, each has one visit and the maps that TBSS and VBM read. Otherwise the images are empty files, and
    most participants have a second visit. `prefix` starts every label, and seeds the noise.
    """
    rng = np.random.RandomState([0, *prefix.encode()])
    participants = []
    visits = []
    for group in ("control", "PSP"):
        for index in range(group_size):
            participant_id = f"sub-{prefix}{group.lower()}{index + 1}"
            severity = rng.uniform(0.4, 1.6) * (group == "PSP")
            has_follow_up = not with_maps and not prefix and index < _FOLLOW_UP_COUNT
            participants.append((participant_id, group, 58 + 2 * index + rng.randint(4), "FMMF"[index % 4]))
            for year in range(1 + has_follow_up):
                rating = round(10 + (20 + 5 * year) * severity + rng.normal(0, 2))
                visits.append((participant_id, f"ses-{year + 1}", 365 * year, rating))
            _clone_participant(
                source_directory, output_directory, participant_id, severity, rng, with_maps, has_follow_up
            )
    write_tsv(
        bids_directory / "participants.tsv",
        pd.DataFrame(participants, columns=["participant_id", "group", "age", "sex"]),
    )
    write_tsv(
        bids_directory / "phenotype/visits.tsv",
        pd.DataFrame(visits, columns=["participant_id", "session_id", "days_from_baseline", "rating"]),
    )
    description = {"Name": "Simulated cohort", "BIDSVersion": "1.11.0"}
    (bids_directory / "dataset_description.json").write_text(json.dumps(description))
