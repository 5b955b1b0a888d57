"""The cores and memory available to this process, which a container or a cluster scheduler may limit."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
from joblib import cpu_count

_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
_LIMIT_FILE_BY_CONTROLLER = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # cgroup v2 and v1


def count_available_cores() -> int:
    """Count the cores that the affinity mask and any container's quota allow."""
    return cpu_count()


def _read_cgroup_memory_limits() -> list[int]:
    """Read the memory limits, in bytes, of this process's control group and its ancestors."""
    limits = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text(encoding="utf-8").splitlines():
            _, controllers, cgroup_path = line.split(":", 2)
            if controllers not in _LIMIT_FILE_BY_CONTROLLER:
                continue
            for ancestor in (Path(cgroup_path), *Path(cgroup_path).parents):
                path = (
                    _CGROUP_DIRECTORY / controllers / ancestor.relative_to("/") / _LIMIT_FILE_BY_CONTROLLER[controllers]
                )
                with suppress(OSError, ValueError):  # no such file, or "max"
                    limits.append(int(path.read_bytes()))
    return limits


def get_available_memory() -> int:
    """Return the available memory in bytes, capped by any limit of the container or the Slurm job."""
    limits = [psutil.virtual_memory().available, *_read_cgroup_memory_limits()]
    cpu_allocation_mib = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    if allocation_mib := int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or cpu_allocation_mib:
        limits.append(allocation_mib * 2**20)
    return min(limits)
