"""The CPU and memory limits that a container, a job scheduler or systemd imposes through cgroup v1 or v2."""

import contextlib
import functools
import math
from pathlib import Path

_PROCESS_DIRECTORY = Path("/proc/self")
# The files with the limit and the usage, and the prefix of the totals in memory.stat, for v2 and v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))  # the quota, then the period


@functools.cache
def get_cpu_quota() -> float:
    """Return the cores' worth of CPU time that this process may use, or infinity if there is no limit."""
    quotas = [math.inf]
    for directory in _list_cgroup_directories("cpu"):
        for file_names in _CPU_FILES:
            with contextlib.suppress(OSError):
                quota, period = " ".join((directory / name).read_text() for name in file_names).split()
                if quota not in ("max", "-1"):
                    quotas.append(int(quota) / int(period))
    return min(quotas)


def get_memory_headroom() -> float:
    """Return the bytes that remain below the tightest memory limit, or infinity if there is no limit.

    A cgroup's usage includes its other processes, and file caches, which the kernel can reclaim.
    """
    headrooms = [math.inf]
    for directory in _list_cgroup_directories("memory"):
        for limit_name, usage_name, prefix in _MEMORY_FILES:
            limit = _read_text(directory / limit_name)
            if limit.isdigit():
                statistics = dict(line.split() for line in _read_text(directory / "memory.stat").splitlines())
                cached_bytes = sum(
                    int(statistics.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive")
                )
                headrooms.append(int(limit) - int(_read_text(directory / usage_name) or 0) + cached_bytes)
    return min(headrooms)


def _list_cgroup_directories(controller: str) -> list[Path]:
    """Return this process's cgroups that may have `controller`, and their ancestors."""
    cgroup_paths = {}  # by file system type
    for line in _read_text(_PROCESS_DIRECTORY / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = Path(path)

    directories = []
    for line in _read_text(_PROCESS_DIRECTORY / "mountinfo").splitlines():
        mount_fields, _, file_system_fields = line.partition(" - ")
        file_system_type, *_, options = file_system_fields.split()
        cgroup_path = cgroup_paths.get(file_system_type)
        if cgroup_path is None or (file_system_type == "cgroup" and controller not in options.split(",")):
            continue
        root, mount_point = mount_fields.split()[3:5]  # a container may mount only its own subtree
        relative_path = cgroup_path.relative_to(root) if cgroup_path.is_relative_to(root) else Path()
        directories += [mount_point / path for path in (relative_path, *relative_path.parents)]
    return directories


def _read_text(path: Path) -> str:
    """Return a file's content, or "" if this system does not provide it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
