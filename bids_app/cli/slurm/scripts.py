"""Slurm scripts for a run, and their submission. The default resources derive from docs/performance.md."""

import logging
import math
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from bids_app.cli.slurm import sbatch
from bids_app.cli.slurm.command import format_level_command, make_absolute_path
from bids_app.cli.slurm.options import SlurmOptions
from bids_app.core.errors import MissingInputError, ParkscanError, UsageError
from bids_app.core.options import Settings
from bids_app.core.runtime.jobs import WORKER_BASE_BYTES
from bids_app.dataset import derivatives
from bids_app.dataset.manifest import lock_dataset_manifest
from bids_app.dataset.tables.sources import find_visit_directories
from bids_app.group.features.specs import FeatureSetParser
from bids_app.group.features.user_atlas import get_atlas_name
from bids_app.group.prediction import outputs
from bids_app.group.prediction.preparation import PredictionSetup, plan_prediction
from bids_app.group.registry import GroupOptions
from bids_app.group.study.options import PredictOptions, StudyOptions
from bids_app.participant.options import ScanOptions
from bids_app.participant.preflight import ParticipantJobs, estimate_peak_bytes, find_pending_jobs, select_visits

log = logging.getLogger(__name__)

_DEFAULT_ARRAY_LIMIT = 1000
_STARTUP_MINUTES = 10  # The first job compiles the kernels.
_MINUTES_PER_SCAN = 4
_MEMORY_SAFETY_FACTOR = 1.5
_SCORING_SCAN_COUNT = 2  # A participant who only needs scoring gets the time of this many scans.


@dataclass(frozen=True)
class _JobResources:
    cpu_count: int
    memory_gb: int
    minutes: int
    task_count: int = 0  # 0 unless the job is an array


def _query_array_limit() -> int:
    """Return the largest number of tasks that this cluster allows in an array."""
    if not shutil.which("scontrol"):
        return _DEFAULT_ARRAY_LIMIT
    config = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True, check=False).stdout
    limits = [int(limit) for limit in re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)]
    return max(min(limits, default=_DEFAULT_ARRAY_LIMIT), 1)


def _format_script(
    level: str, resources: _JobResources, body: str, settings: Settings, slurm_options: SlurmOptions
) -> str:
    """Return the batch script that requests `resources` and runs the shell code `body`."""
    log_directory = str(make_absolute_path(settings.values["output_dir"]) / "logs").replace("%", "%%")
    job_id_pattern = "%A_%a" if resources.task_count else "%j"
    requests = {
        "job-name": f"parkscan-{level}",
        "output": f"{log_directory}/{level}-{job_id_pattern}.log",
        "cpus-per-task": resources.cpu_count,
        "mem": f"{resources.memory_gb}G",
        "time": resources.minutes,
    }
    if resources.task_count:
        requests["array"] = f"0-{resources.task_count - 1}"
    sbatch.warn_if_insufficient_memory(level, resources.memory_gb, resources.cpu_count, slurm_options.sbatch)
    return f"#!/bin/bash\n{sbatch.format_sbatch_directives(requests, slurm_options.sbatch)}{body}\n"


def _build_array_script(
    level: str, scan_counts: dict[str, int], peak_bytes: float, settings: Settings, slurm_options: SlurmOptions
) -> str:
    """Return the script of an array over the participants in `scan_counts`, whose largest scan needs `peak_bytes`."""
    batch_size = math.ceil(len(scan_counts) / (slurm_options.max_array or _query_array_limit()))  # participants a task
    if slurm_options.minutes:
        minutes = slurm_options.minutes * batch_size
    else:
        minutes = _STARTUP_MINUTES + _MINUTES_PER_SCAN * max(scan_counts.values()) * batch_size
    estimated_gb = _MEMORY_SAFETY_FACTOR * (WORKER_BASE_BYTES + peak_bytes) / 2**30
    resources = _JobResources(
        cpu_count=sbatch.resolve_cpu_count(settings.values["nprocs"], slurm_options.sbatch),
        memory_gb=slurm_options.memory_gb or math.ceil(estimated_gb),
        minutes=minutes,
        task_count=math.ceil(len(scan_counts) / batch_size),
    )
    command = format_level_command(
        level, settings, slurm_options.container, participant_label=(), nprocs=resources.cpu_count
    )
    batch_slice = f'"${{participants[@]:SLURM_ARRAY_TASK_ID*{batch_size}:{batch_size}}}"'
    body = f"participants=({shlex.join(sorted(scan_counts))})\nexec {command} --participant-label {batch_slice}"
    return _format_script(level, resources, body, settings, slurm_options)


def _has_voxelwise_features(options: StudyOptions) -> bool:
    table_names = [path.stem for path in options.features_table]
    atlas_names = [get_atlas_name(path) for path in options.atlas]
    feature_sets = FeatureSetParser(table_names, atlas_names).parse_feature_sets(*options.features)
    return any(block.is_voxelwise for feature_set in feature_sets for block in feature_set.blocks)


def _build_group_script(participant_count: int, settings: Settings, slurm_options: SlurmOptions) -> str:
    options = settings.get_options(StudyOptions)
    analyses = settings.get_options(GroupOptions).selected_analyses
    voxelwise_analysis_count = sum(analysis.is_voxelwise for analysis in analyses)
    uses_voxels = voxelwise_analysis_count > 0 or _has_voxelwise_features(options)
    reads_images = uses_voxels or options.template != "mni"

    cpu_count = sbatch.resolve_cpu_count(slurm_options.group_cpus, slurm_options.sbatch)
    gb_per_cpu = 2 if reads_images else 1
    gb_per_participant = 0.006 if uses_voxels else 0.001
    estimated_gb = 2 + cpu_count * gb_per_cpu + participant_count * gb_per_participant
    minutes_per_participant = 3 if reads_images else 0.3
    permutation_minutes = settings.values["permutations"] * voxelwise_analysis_count / 20
    estimated_minutes = 60 + participant_count * minutes_per_participant + permutation_minutes
    resources = _JobResources(
        cpu_count=cpu_count,
        memory_gb=slurm_options.group_memory_gb or math.ceil(estimated_gb),
        minutes=slurm_options.group_minutes or math.ceil(estimated_minutes),
    )
    command = format_level_command("group", settings, slurm_options.container, nprocs=cpu_count)
    return _format_script("group", resources, f"exec {command}", settings, slurm_options)


def _find_pending_predictions(settings: Settings) -> tuple[list[ParticipantJobs], list[str]]:
    """Validate the tables, and return the scans to measure and the participants without up-to-date predictions."""
    setup = PredictionSetup.from_settings(settings)
    plan = plan_prediction(setup)
    output_directory = settings.get_options(PredictOptions).output_dir
    digests = plan.tables.input_digests
    ids_with_outputs = {participant_id for participant_id, _ in find_visit_directories(output_directory)}
    participant_ids = {visit.id.participant for visit in plan.visits}
    participant_ids |= {visit[0] for table in plan.tables.feature_tables.values() for visit in table.index}
    participant_ids |= ids_with_outputs & digests.keys()
    unscored_ids = [
        participant_id
        for participant_id in participant_ids
        if not outputs.has_up_to_date_predictions(
            output_directory, participant_id, setup.fingerprint, digests.get(participant_id, "")
        )
    ]
    if not unscored_ids and outputs.has_removed_participants(output_directory, plan.tables.participant_ids):
        unscored_ids = sorted(participant_ids)[:1]  # Any task rewrites predictions.tsv.
    return plan.pending_jobs, unscored_ids


def build_slurm_scripts(level: str, settings: Settings, slurm_options: SlurmOptions) -> dict[str, str]:
    """Return the batch scripts that complete `level`, by level and in the order in which they must run.

    The group level includes the participant level. An array with no pending participant is omitted.
    """
    if settings.values["local_controls"]:
        raise UsageError(
            "--local-controls needs every control to be measured first; submit the participant level, and then run "
            "parkscan's predict level once"
        )
    if level == "predict":
        array_level = "predict"
        pending, unscored_ids = _find_pending_predictions(settings)
    else:
        array_level = "participant"
        scan_options = settings.get_options(ScanOptions)
        visits = select_visits(scan_options)
        pending = find_pending_jobs(visits, scan_options)
        unscored_ids = []
    scan_counts = dict.fromkeys(unscored_ids, _SCORING_SCAN_COUNT)
    scan_counts |= {jobs[0].job.visit.id.participant: len(jobs) for jobs in pending}

    scripts = {}
    if scan_counts:
        peak_bytes = max(estimate_peak_bytes(pending), WORKER_BASE_BYTES)
        scripts[array_level] = _build_array_script(array_level, scan_counts, peak_bytes, settings, slurm_options)
    if level == "group":
        participant_count = len({visit.id.participant for visit in visits})
        scripts["group"] = _build_group_script(participant_count, settings, slurm_options)
    return scripts


def submit_slurm_scripts(scripts: dict[str, str], output_directory: Path, work_directory: Path | None) -> None:
    """Save `scripts` in the `logs` subdirectory of `output_directory`, and submit each to run after the previous."""
    if not shutil.which("sbatch"):
        raise MissingInputError("sbatch was not found; run this on the cluster's login node, or give --dry-run")
    derivatives.create_derivative_dataset(output_directory)
    if work_directory:
        work_directory.mkdir(parents=True, exist_ok=True)
    dependency_options: list[str] = []
    for level, script in scripts.items():
        script_path = output_directory / "logs" / f"{level}.sbatch"
        with lock_dataset_manifest(output_directory) as manifest:
            manifest.write_files({script_path: script})
        process = subprocess.run(
            ["sbatch", "--parsable", *dependency_options, script_path], capture_output=True, text=True, check=False
        )
        if process.returncode:
            raise ParkscanError(f"sbatch rejected {script_path}: {process.stderr.strip()}")
        job_id = process.stdout.strip().split(";")[0]  # The output is JOB_ID or JOB_ID;CLUSTER.
        log.info("Submitted the %s level as job %s; its logs go to %s", level, job_id, script_path.parent)
        # With afterok, one failed participant would keep the group job from ever starting.
        dependency_options = [f"--dependency=afterany:{job_id}"]
