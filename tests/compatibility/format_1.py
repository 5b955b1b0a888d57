"""The runs stored in `format_1.tar.xz`, by analysis name. Paths are relative to the archive's root.

`python -m tests.compatibility.format_1 BIN DEMO` writes the archive. BIN holds the commands of parkscan 0.1.0
(bd3aa3f), and DEMO is the output directory of its parkscan-demo. Images, figures and pages are stored as empty files.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from tests.compatibility.archives import FORMAT_1_ARCHIVE, truncate_images_and_pages, write_archive

_REGION_COUNT = 8
_TABLE = ["--features-table", "tables/study/complete.tsv", "--permutations", "39"]
_WITHOUT_AGE = ["--match-on", "sex", "site", "--covariates", "sex", "site"]
_TWO_GROUPS = ["--groups", "control", "PSP"]

TABLE_RUNS = {
    "default": [*_TABLE, "--clinical-scores", "rating"],
    "gaps": ["--features-table", "tables/study/gaps.tsv", "--permutations", "39", *_TWO_GROUPS],
    "split": [*_TABLE, *_TWO_GROUPS, *_WITHOUT_AGE, "--split-column", "set", "--analyses", "classify"],
    "matched-svm": [*_TABLE, *_WITHOUT_AGE, "--protocol", "matched-svm"],
    "skeleton-svm": [*_TABLE, *_TWO_GROUPS, *_WITHOUT_AGE, "--protocol", "skeleton-svm", "--inner-folds", "3"],
    "event-staging": [*_TABLE, *_TWO_GROUPS, "--protocol", "event-staging", "--clinical-scores", "rating"],
}
SCAN_RUNS = {
    "scans": [
        *["--features", "volumes", "planimetry", "dti-roi", "--permutations", "39", "--match-on", "none"],
        *["--covariates", "sex", "tiv", "--biomarkers", "midbrain", "scp", "pons", "thalamus"],
    ]
}


def get_study_name(name):
    return "tables" if name in TABLE_RUNS else "scans"


def build_group_command(name):
    study = get_study_name(name)
    options = (TABLE_RUNS | SCAN_RUNS)[name]
    return [f"{study}/study", f"{study}/out", "group", "--analysis-name", name, "--nprocs", "1", *options]


def build_predict_command(name, output_directory):
    study = get_study_name(name)
    table = ["--features-table", f"tables/new/{'gaps' if name == 'gaps' else 'complete'}.tsv"]
    model = ["--model", f"{study}/out/group/{name}/model", "--nprocs", "1"]
    return [f"{study}/new", str(output_directory), "predict", *model, *(table if study == "tables" else [])]


def write_tsv(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, sep="\t", index=False, na_rep="n/a", float_format="%.4f")


def write_tables(directory, group_sizes, rng):
    """Simulate ordered atrophy in PSP and atrophy of one region in PD. PSP has a second visit after a year."""
    groups = np.repeat(list(group_sizes), list(group_sizes.values()))
    participant_count = len(groups)
    participants = pd.DataFrame(
        {"participant_id": [f"sub-{directory.name}{n:03}" for n in range(participant_count)], "group": groups}
    )
    participants["age"] = (rng.normal(65, 6, participant_count) + 3 * (groups == "PSP")).round()
    participants["sex"] = rng.choice(["F", "M"], participant_count)
    participants["site"] = rng.choice(["north", "south"], participant_count)
    participants["set"] = np.where(np.arange(participant_count) % 4, "train", "validation")
    write_tsv(directory / "participants.tsv", participants)

    participants["stage"] = rng.integers(2, _REGION_COUNT, participant_count) * (groups == "PSP")
    follow_up = participants[groups == "PSP"].assign(session_id="ses-2", days_from_baseline=365)
    follow_up["stage"] += 1
    visits = pd.concat([participants.assign(session_id="ses-1", days_from_baseline=0), follow_up], ignore_index=True)
    visits["rating"] = 4 * visits["stage"] + rng.normal(10, 3, len(visits))
    write_tsv(
        directory / "phenotype/visits.tsv", visits[["participant_id", "session_id", "days_from_baseline", "rating"]]
    )

    values = rng.normal(20, 1, (len(visits), _REGION_COUNT)) - 0.05 * visits[["age"]].to_numpy()
    values += 0.5 * (visits[["site"]].to_numpy() == "south")
    values -= 2.5 * (np.arange(_REGION_COUNT) < visits[["stage"]].to_numpy())
    values[:, -1] -= 1.2 * (visits["group"] == "PD")
    for name, missing_fraction in (("complete", 0), ("gaps", 0.08)):
        table = pd.DataFrame(values).add_prefix("region").mask(rng.random(values.shape) < missing_fraction)
        write_tsv(directory / f"{name}.tsv", visits[["participant_id", "session_id"]].join(table))


def copy_measures(bids, outputs, target, target_outputs):
    """Copy the first visit's tables and statuses of the controls and of the patients with PSP."""
    participants = pd.read_csv(bids / "participants.tsv", sep="\t").query("group in ('control', 'PSP')")
    write_tsv(target / "participants.tsv", participants)
    shutil.copy(bids / "dataset_description.json", target)
    for participant_id in participants["participant_id"]:
        for path in outputs.glob(f"{participant_id}/**/{participant_id}_ses-1_*"):
            if not path.name.endswith(("_stats.tsv", "_status.json", ".webp")):
                continue
            copy = target_outputs / path.relative_to(outputs)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)


def record_archive(bin_directory, demo_directory, root):
    rng = np.random.default_rng(1)
    write_tables(root / "tables/study", {"control": 28, "PD": 16, "PSP": 22}, rng)
    write_tables(root / "tables/new", {"control": 3, "PD": 3, "PSP": 3}, rng)
    copy_measures(demo_directory / "bids", demo_directory / "derivatives", root / "scans/study", root / "scans/out")
    copy_measures(
        demo_directory / "new", demo_directory / "predictions", root / "scans/new", root / "scans/scored/scans"
    )
    for name in TABLE_RUNS | SCAN_RUNS:
        for arguments in (
            build_group_command(name),
            build_predict_command(name, f"{get_study_name(name)}/scored/{name}"),
        ):
            subprocess.run([bin_directory / "parkscan", *arguments], cwd=root, check=True)
    truncate_images_and_pages(root)
    write_archive(FORMAT_1_ARCHIVE, root)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        record_archive(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), Path(directory))
