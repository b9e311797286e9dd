import os
from pathlib import Path

import psutil
import pytest

from covey.core import cgroups, concurrency
from covey.core.memory import get_available_memory
from processes import PythonProcess

# In each case 1 MB of the 3 MB in use is file cache, and the tightest limits are 10 MB and half a core.
V2_FILES = {
    "memory.max": "10000000",
    "memory.current": "3000000",
    "memory.stat": "anon 2000000\nactive_file 400000\ninactive_file 600000",
    "cpu.max": "50000 100000",
}
V1_FILES = {
    "memory.limit_in_bytes": "10000000",
    "memory.usage_in_bytes": "3000000",
    "memory.stat": "active_file 7\ntotal_active_file 400000\ntotal_inactive_file 600000",
    "cpu.cfs_quota_us": "50000",
    "cpu.cfs_period_us": "100000",
}
UNLIMITED_FILES = {
    "memory.max": "max",
    "cpu.max": "max 100000",
    "memory.limit_in_bytes": "9223372036854771712",
    "cpu.cfs_quota_us": "-1",
    "cpu.cfs_period_us": "100000",
}
V2_MOUNT = "cgroup2 cgroup2 rw"
V1_MOUNT = "cgroup cgroup rw,cpu,cpuacct,memory"

XLA_THREADS_SCRIPT = """
from pathlib import Path

from covey.core import cgroups

cgroups.get_cpu_quota = lambda: 1.0

import jax

from covey.core.concurrency import limit_xla_threads

limit_xla_threads()
jax.numpy.zeros(1).block_until_ready()
thread_names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
print(sum("XLAEigen" in name for name in thread_names))
"""


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    def write_files(membership, mount_root, mount_description, files_by_directory):
        Path("cgroup").write_text(f"{membership}\n")
        Path("mountinfo").write_text(f"30 20 0:26 {mount_root} {tmp_path}/mount rw - {mount_description}\n")
        for directory, files in files_by_directory.items():
            Path("mount", directory).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                Path("mount", directory, name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "_PROCESS_DIRECTORY", tmp_path)
    cgroups.get_cpu_quota.cache_clear()
    yield write_files
    cgroups.get_cpu_quota.cache_clear()


@pytest.mark.parametrize(
    "layout",
    [
        ("0::/", "/", V2_MOUNT, {".": V2_FILES}),
        ("0::/job/step", "/", V2_MOUNT, {"job": V2_FILES, "job/step": UNLIMITED_FILES}),
        ("4:cpu,cpuacct,memory:/docker/a", "/docker/a", V1_MOUNT, {".": V1_FILES}),
        ("4:cpu,cpuacct,memory:/job", "/", V1_MOUNT, {".": UNLIMITED_FILES, "job": V1_FILES}),
    ],
    ids=["v2_container", "v2_parent", "v1_container", "v1_nested"],
)
def test_cgroup_limits_bound_cores_and_memory(write_cgroups, layout):
    write_cgroups(*layout)
    assert cgroups.get_cpu_quota() == 0.5
    assert concurrency.count_usable_cores() == 1
    assert get_available_memory() == 8_000_000


def test_cgroup_without_limits_leaves_all_cores_and_memory(write_cgroups):
    write_cgroups("0::/job", "/", V2_MOUNT, {"job": UNLIMITED_FILES, "other": V2_FILES})
    assert concurrency.count_usable_cores() == os.process_cpu_count()
    assert get_available_memory() == pytest.approx(psutil.virtual_memory().available, rel=0.5)


@pytest.mark.slow
def test_xla_thread_pool_is_no_larger_than_cpu_quota():
    script = PythonProcess("-c", XLA_THREADS_SCRIPT).wait()
    assert script.stdout == "1\n", script.stderr
