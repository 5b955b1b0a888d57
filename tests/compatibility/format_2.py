"""The runs stored in `format_2.tar.xz`, which is extracted over `inputs.tar.xz`.

`python -m tests.compatibility.format_2` writes the archive, and needs the `bids_app` of cde5498. Images, figures and
pages are stored as empty files.
"""

import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import pandas as pd

from bids_app.cli.main import main
from tests.compatibility.archives import (
    FORMAT_2_ARCHIVE,
    INPUTS_ARCHIVE,
    extract_archive,
    truncate_images_and_pages,
    write_archive,
)
from tests.compatibility.cohort import write_cohort, write_tsv
from tests.compatibility.pins import run_command

PARTICIPANT_COMMAND = "raw scans/out participant"
_VOLUMES = "--features-table tables/study/volumes.tsv"
_CLASSIFY = "--analyses classify --permutations 0"
_AGE_ONLY = "--covariates age --match-on none"

# The options of each group run, by "<study>/<analysis name>".
MODEL_RUNS = {
    "tables/main": f"{_VOLUMES} --clinical-scores rating",  # multiclass ridge, site covariate, norms and staging
    "tables/incomplete": f"--features-table tables/study/incomplete.tsv --groups control PSP {_CLASSIFY}",
    "tables/rbf": f"{_VOLUMES} --groups control PSP --kernel rbf {_CLASSIFY}",
    "tables/subtypes": f"{_VOLUMES} --groups control CBS --analyses subtype",
    "scans/main": "--features volumes planimetry dti-roi --permutations 39 --biomarkers midbrain scp pons thalamus",
    "maps/voxels": f"--features gm-pca {_AGE_ONLY} {_CLASSIFY}",
    "maps/skeleton": f"--features skeleton-fa {_AGE_ONLY} {_CLASSIFY}",
}
REVIEW_RUN = {"scans/reviewed": "--analyses compare change --features volumes --qc-overrides scans/review.tsv"}


def add_faulty_scans(raw_directory):
    """Change the protocol of sub-001's ses-2, add a ses-3 that is a copy of ses-1, and add a truncated sub-002."""
    sidecar_path = raw_directory / "sub-001/ses-2/anat/sub-001_ses-2_T1w.json"
    sidecar_path.write_text(json.dumps(json.loads(sidecar_path.read_text()) | {"EchoTime": 0.004}))
    content = (raw_directory / "sub-001/ses-1/anat/sub-001_ses-1_T1w.nii.gz").read_bytes()
    for name, size in (("sub-001/ses-3/anat/sub-001_ses-3", None), ("sub-002/ses-1/anat/sub-002_ses-1", 9999)):
        path = raw_directory / f"{name}_T1w.nii.gz"
        path.parent.mkdir(parents=True)
        path.write_bytes(content[:size])


def predict_new_participants(run_name, output_directory):
    """Score new participants with the model of `run_name`. The working directory must hold the extracted archives."""
    study, analysis_name = run_name.split("/")
    command = f"{study}/new {output_directory} predict --model {study}/out/group/{analysis_name}/model"
    if study == "tables":
        command += f" --features-table tables/new/{'incomplete' if analysis_name == 'incomplete' else 'volumes'}.tsv"
    else:
        directories = (Path("measured"), Path(study, "new"), Path(output_directory))
        write_cohort(*directories, with_maps=study == "maps", group_size=1, prefix="new")
    run_command(command)


def _append_rows(path, rows):
    table = pd.read_csv(path, sep="\t")
    write_tsv(path, pd.concat([table, pd.DataFrame(rows, columns=table.columns)]))


def _write_studies():
    add_faulty_scans(Path("raw"))
    assert main([*PARTICIPANT_COMMAND.split(), "--nprocs", "1"]) == 65
    write_cohort(Path("measured"), Path("scans/study"), Path("scans/out"), with_maps=False)
    _append_rows(Path("scans/study/participants.tsv"), [("sub-001", "PSP", 66, "F"), ("sub-002", "PSP", 70, "M")])
    visits = [("sub-001", f"ses-{year + 1}", 365 * year, 30 + 5 * year) for year in range(3)]
    _append_rows(Path("scans/study/phenotype/visits.tsv"), [*visits, ("sub-002", "ses-1", 0, 35)])
    review = {
        "participant_id": ["sub-control8", "sub-psp7"],
        "modality": ["anat", "dwi"],
        "qc": ["excluded", "flagged"],
        "reason": ["An old stroke", "Ask a colleague"],
    }
    write_tsv(Path("scans/review.tsv"), pd.DataFrame(review))
    write_cohort(Path("measured"), Path("maps/study"), Path("maps/out"), with_maps=True, group_size=6)


def _record_run(run_name, options):
    study, analysis_name = run_name.split("/")
    run_command(f"{study}/study {study}/out group --analysis-name {analysis_name} {options}")
    if run_name in MODEL_RUNS:
        predict_new_participants(run_name, f"{study}/scored/{analysis_name}")


def _archive_outputs():
    """Archive the working directory, without the inputs and the cloned maps, which the tests can derive again."""
    root = Path()
    for pattern in ("raw", "measured", "maps/out/sub-*/", "maps/scored/*/sub-*/ses-*", "scans/scored/*/sub-*/ses-*"):
        for directory in list(root.glob(pattern)):
            shutil.rmtree(directory)
    truncate_images_and_pages(root)
    write_archive(FORMAT_2_ARCHIVE, root)


def record_archive():
    with tempfile.TemporaryDirectory() as work_directory, chdir(work_directory):
        extract_archive(INPUTS_ARCHIVE, work_directory)
        _write_studies()
        for run_name, options in (MODEL_RUNS | REVIEW_RUN).items():
            _record_run(run_name, options)
        _archive_outputs()


if __name__ == "__main__":
    record_archive()
