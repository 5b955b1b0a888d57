"""The options that `parkscan-slurm` has beyond those of `parkscan`."""

from dataclasses import dataclass
from pathlib import Path

from bids_app.core.options import Options, declare_option


@dataclass(frozen=True, kw_only=True)
class SlurmOptions(Options):
    title = "Slurm; --nprocs is each task's cores (default: 1), --dry-run prints the scripts"

    container: Path | None = declare_option(None, "run each job in this Apptainer or Singularity image", "SIF")
    minutes: int | None = declare_option(None, "for each participant (default: from their number of scans)", "N", gt=0)
    memory_gb: int | None = declare_option(None, "for each task (default: from the largest scan)", "N", gt=0)
    group_cpus: int = declare_option(2, "for the group job", "N", gt=0)
    group_minutes: int | None = declare_option(
        None, "default: from the analyses and the number of participants", "N", gt=0
    )
    group_memory_gb: int | None = declare_option(None, "default: from the same", "N", gt=0)
    max_array: int | None = declare_option(
        None, "past this many tasks, each takes several participants (default: Slurm's limit)", "N", gt=0
    )
    sbatch: tuple[str, ...] = declare_option(
        (), "for every job, as in --sbatch=--mem-per-cpu=4G; it replaces any request that it clashes with", "OPTION"
    )
