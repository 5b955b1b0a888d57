"""Wall time and peak memory of whole commands. `cold_cache` needs `participant`, and most others need `demo`."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import read_tsv, remove_directory, run_checks, starmap_parallel, time_command
from benchmarks.datasets import FORREST_T1W
from benchmarks.skeleton import PAPER_GROUP_SIZES, PAPER_PARTICIPANT_COUNT, PAPER_VOXEL_COUNT
from bids_app.core.imaging.sampling import resample_volume
from bids_app.dataset import files
from bids_app.dataset.images import read_volume, write_image
from bids_app.dataset.layout import VisitId
from bids_app.dataset.status import get_status_path, read_status, write_status
from bids_app.simulate.cohort import create_cohort, simulate_participant_scans
from bids_app.simulate.raw_dataset import write_raw_dataset_description
from bids_app.simulate.scanner import DwiProtocol

_MATCHED_SVM_GROUP_SIZES = {"control": 43, "PD": 32, "PSP": 33, "CBS": 26}  # of that protocol's paper
_MATCHED_SVM_PARTICIPANT_COUNT = sum(_MATCHED_SVM_GROUP_SIZES.values())


def check_demo(_data_directory: Path, scratch_directory: Path) -> None:
    """Time the demos. The last one has all four groups, and stays in SCRATCH/demo as the input of other checks."""
    time_demo = partial(time_command, program="parkscan-demo")
    time_command("--help", "--help")
    time_demo("the demo", remove_directory(scratch_directory / "timed"))
    time_demo("the demo from tables", remove_directory(scratch_directory / "timed"), "--tables")
    time_demo("the demo of four groups", remove_directory(scratch_directory / "demo"), "--subjects-per-group", 8)


def check_participant(data_directory: Path, scratch_directory: Path) -> None:
    """Time a real T1w at 1 mm with a simulated 64-volume series at 2 mm, and then three real participants."""
    bids_directory = scratch_directory / "one"
    if not bids_directory.exists():
        participant = create_cohort(bids_directory, {"control": 1}, 5)["sub-001"]
        simulate_participant_scans(("sub-001", participant), bids_directory, 5, DwiProtocol(2, (224, 224, 150), 63))
        t1w = read_volume(data_directory / FORREST_T1W)
        write_image(
            bids_directory / "sub-001/ses-1/anat/sub-001_ses-1_T1w.nii.gz",
            resample_volume(t1w, t1w.grid.with_spacing(1)),
            quantisation_levels=4095,
        )
    output_directory = remove_directory(scratch_directory / "timed")
    time_command("1 mm T1w and 64 volumes", bids_directory, output_directory, "participant")
    time_command("again, with nothing to do", bids_directory, output_directory, "participant")
    for label in ("forrest", "philips", "siemens"):
        time_command(label, data_directory / "scanners", output_directory, "participant", "--participant-label", label)


def check_cold_cache(_data_directory: Path, scratch_directory: Path) -> None:
    """Time the participant level under a CPU name that has no cached kernels, so that all are compiled."""
    arguments = [scratch_directory / "one", remove_directory(scratch_directory / "timed"), "participant"]
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {"NUMBA_CACHE_DIR": cache_directory, "NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}
        time_command("1 mm T1w and 64 volumes, compiling", *arguments, environment=environment)


def check_cores(_data_directory: Path, scratch_directory: Path) -> None:
    """Report the speedup of six participants on two cores."""
    options = ["--participant-label", *(f"{number:03}" for number in range(5, 11)), "--session-label", "1"]
    seconds = {}
    for nprocs in (1, 2):
        arguments = [scratch_directory / "demo/bids", remove_directory(scratch_directory / "timed"), "participant"]
        seconds[nprocs] = time_command(f"six participants, --nprocs {nprocs}", *arguments, *options, "--nprocs", nprocs)
    print(f"two cores give {seconds[1] / seconds[2]:.2f}x")


def _link_raw_files(source_directory: Path, target_directory: Path, participant_id: str) -> None:
    """Create symbolic links to the first session of sub-001, named for `participant_id`."""
    for path in source_directory.glob("sub-001/ses-1/*/*.*"):
        link_path = target_directory / str(path.relative_to(source_directory)).replace("sub-001", participant_id)
        link_path.parent.mkdir(parents=True, exist_ok=True)
        link_path.symlink_to(path)


def _copy_status_files(source_directory: Path, target_directory: Path, participant_id: str) -> None:
    """Mark `participant_id` as processed, with status files that refer to the outputs of sub-001."""
    for path in source_directory.glob("sub-001/ses-1/*/*_status.json"):
        content = path.read_text().replace('"sub-001/', f'"{source_directory}/sub-001/')
        content = content.replace('"sub-001_', f'"{participant_id}_')
        relative_path = str(path.relative_to(source_directory)).replace("sub-001", participant_id)
        files.write_text(target_directory / relative_path, content)
    files.write_text(target_directory / f"{participant_id}.html", "")


def check_large_dataset(_data_directory: Path, scratch_directory: Path) -> None:
    """Time runs with nothing to do among up to 5,000 links to one participant, the first 100 of them processed."""
    processed_count = 100
    bids_directory = remove_directory(scratch_directory / "many")
    output_directory = remove_directory(scratch_directory / "many-out")
    write_raw_dataset_description(bids_directory, "Simulated copies")
    arguments = [bids_directory, output_directory, "participant", "--distortion", "none"]
    for first_index, participant_count in ((0, 1), (1, processed_count), (processed_count, 5000)):
        for index in range(first_index, participant_count):
            _link_raw_files(scratch_directory / "demo/bids", bids_directory, f"sub-{index}")
            if index < processed_count:
                _copy_status_files(scratch_directory / "demo/derivatives", output_directory, f"sub-{index}")
        time_command(f"one processed participant of {participant_count}", *arguments, "--participant-label", 0)
        if participant_count == processed_count:
            time_command(f"{processed_count} processed participants", *arguments)


def _write_noisy_copy(
    index: int, source_id: str, source_directory: Path, output_directory: Path, include_all_maps: bool
) -> None:
    """Copy the derivatives of `source_id` to sub-`index`, with noise in the tables, QC metrics and maps.

    Grey-matter maps always get noise, and thickness and FA maps if `include_all_maps`. Other outputs are not copied.
    """
    rng = np.random.default_rng(index)
    map_suffixes = ("modulated_probseg.nii.gz",)
    if include_all_maps:
        map_suffixes += ("_thickness.nii.gz", "_model-tensor_param-fa_dwimap.nii.gz")
    for modality in ("anat", "dwi"):
        status_path = get_status_path(output_directory, VisitId(f"sub-{index}", "ses-1"), modality)
        if status_path.exists():
            continue
        status = read_status(get_status_path(source_directory, VisitId(source_id, "ses-1"), modality))
        outputs = {}
        for role, relative_path in status.outputs.items():
            source_path = source_directory / relative_path
            output_path = status_path.with_name(role)
            if role.endswith("_stats.tsv"):
                table = read_tsv(source_path)
                files.write_table(output_path, table.assign(value=table["value"] * rng.normal(1, 0.04, len(table))))
            elif role.endswith(map_suffixes):
                image = read_volume(source_path)
                mask = image.data > 0
                image.data[mask] *= 1 + 0.2 * rng.standard_normal(np.count_nonzero(mask), np.float32)
                write_image(output_path, image, quantisation_levels=255)
            else:
                output_path = source_path
            outputs[role] = str(output_path)
        qc_metrics = {name: value and value * rng.uniform(0.98, 1.02) for name, value in status.qc.items()}
        # Equal digests would mark the copies as duplicates of one participant.
        digests = {name: f"{index}-{digest}" for name, digest in status.inputs.items()}
        write_status(status_path, status.model_copy(update={"inputs": digests, "outputs": outputs, "qc": qc_metrics}))


def _prepare_copied_cohort(scratch_directory: Path, scale_factor: int) -> list[object]:
    """Write `scale_factor` times the matched-svm cohort as noisy copies of the demo, and return its group command."""
    rng = np.random.default_rng(0)
    bids_directory = scratch_directory / f"paper{scale_factor}-bids"
    output_directory = scratch_directory / f"paper{scale_factor}"
    demo_groups = read_tsv(scratch_directory / "demo/bids/participants.tsv").groupby("group")
    samples = [
        demo_groups.get_group(group).sample(group_size * scale_factor, replace=True, random_state=rng)
        for group, group_size in _MATCHED_SVM_GROUP_SIZES.items()
    ]
    table = pd.concat(samples, ignore_index=True)
    write_copy = partial(
        _write_noisy_copy,
        source_directory=scratch_directory / "demo/derivatives",
        output_directory=output_directory,
        include_all_maps=scale_factor == 1,
    )
    starmap_parallel(write_copy, table["participant_id"].items())
    table["participant_id"] = [f"sub-{index}" for index in table.index]
    table["age"] = rng.normal(67, 7, len(table)).round()
    files.write_table(bids_directory / "participants.tsv", table)
    return [bids_directory, output_directory, "group", "--qc-sds", 9, "--qc-robust-sds", 9]


def check_protocols(_data_directory: Path, scratch_directory: Path) -> None:
    """Time each of the three published protocols."""
    arguments = _prepare_copied_cohort(scratch_directory, 1)
    size = f"{_MATCHED_SVM_PARTICIPANT_COUNT} participants"
    time_command(f"matched-svm, {size}", *arguments, "--protocol", "matched-svm", "--matched-per-group", 19)
    time_command(f"event-staging, {size}", *arguments, "--protocol", "event-staging", "--analysis-name", "staging")
    arguments = [scratch_directory / "demo/bids", scratch_directory / "demo/derivatives", "group"]
    options = ["--groups", "control", "PSP", "--protocol", "skeleton-svm", "--analysis-name", "skeleton"]
    time_command("skeleton-svm, controls against PSP, 199 permutations", *arguments, *options, "--permutations", 199)


def check_skeleton_paper(_data_directory: Path, scratch_directory: Path) -> None:
    """Time nested classification on four tables of the skeleton-svm paper's size. AD has an effect in 300 voxels."""
    rng = np.random.default_rng(0)
    bids_directory = scratch_directory / "skeleton-paper"
    output_directory = scratch_directory / "skeleton-out"
    participant_ids = [f"sub-{index}" for index in range(PAPER_PARTICIPANT_COUNT)]
    participants = {
        "participant_id": participant_ids,
        "group": np.repeat(["control", "TS"], PAPER_GROUP_SIZES),
        "age": rng.uniform(3, 17, PAPER_PARTICIPANT_COUNT),
        "sex": rng.choice(["F", "M"], PAPER_PARTICIPANT_COUNT),
    }
    files.write_table(bids_directory / "participants.tsv", pd.DataFrame(participants))
    header = "\t".join(["participant_id", *(f"v{index}" for index in range(PAPER_VOXEL_COUNT))])
    table_paths = [bids_directory / f"{metric}.tsv" for metric in ("ad", "fa", "md", "rd")]
    for path in table_paths:
        values = rng.normal(500, 50, (PAPER_PARTICIPANT_COUNT, PAPER_VOXEL_COUNT))
        if path.stem == "ad":
            values[PAPER_GROUP_SIZES[0] :, :300] += 50
        rows = zip(participant_ids, values.astype(int).tolist(), strict=True)
        lines = ("\t".join([participant_id, *map(str, row)]) for participant_id, row in rows)
        files.write_text(path, "\n".join([header, *lines]))
    options = ["--analyses", "classify", "--features-table", *table_paths, "--permutations", 0, "--match-on", "none"]
    options += ["--ranking", "relieff", "--kernel", "rbf", "--inner-folds", 10]
    label = f"{PAPER_PARTICIPANT_COUNT} x {PAPER_VOXEL_COUNT:,}, four metrics"
    time_command(label, bids_directory, output_directory, "group", *options)
    print(read_tsv(output_directory / "group/main/classification/summary.tsv").iloc[:, :7].round(2))


def check_scaling(_data_directory: Path, scratch_directory: Path) -> None:
    """Time each analysis on the matched-svm cohort, and on ten times as many participants."""
    pair_options = ["--analyses", "classify", "--groups", "PSP", "CBS", "--permutations", 19]
    options_by_name = {
        "staging": ["--analyses", "stage"],
        "volumes": ["--analyses", "classify", "--features", "volumes", "--permutations", 19],
        "gm-pca, one pair": [*pair_options, "--features", "gm-pca"],
        "skeleton, one pair": [*pair_options, "--features", "skeleton-fa"],
        "TBSS": ["--analyses", "tbss", "--permutations", 19],
        "VBM": ["--analyses", "vbm", "--permutations", 19],
        "comparison": ["--analyses", "compare"],
    }
    for name, options in options_by_name.items():
        for scale_factor in (1, 10):
            label = f"{name}, {_MATCHED_SVM_PARTICIPANT_COUNT * scale_factor} participants"
            arguments = _prepare_copied_cohort(scratch_directory, scale_factor)
            time_command(label, *arguments, *options, "--analysis-name", name.split(",")[0])


CHECKS = {
    "demo": check_demo,
    "participant": check_participant,
    "cold_cache": check_cold_cache,
    "cores": check_cores,
    "large_dataset": check_large_dataset,
    "protocols": check_protocols,
    "skeleton_paper": check_skeleton_paper,
    "scaling": check_scaling,
}

if __name__ == "__main__":
    run_checks(__doc__)
