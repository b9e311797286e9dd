"""Paths inside a Ray job, which runs in a temporary copy of its working directory on an ephemeral node."""

import os
import posixpath
import re
import socket
from pathlib import Path

import psutil

from covey.core.errors import InputError
from covey.core.storage import Directory

_WORKING_DIR_COPY = re.compile(r".*/runtime_resources/working_dir_files/[^/]+/?")
_NETWORK_FILESYSTEMS = (
    "nfs",
    "cifs",
    "smb",
    "lustre",
    "ceph",
    "gpfs",
    "beegfs",
    "wekafs",
    "fuse.",
    "virtiofs",
)


def is_ray_job() -> bool:
    """Return whether `ray job submit` started this process."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def resolve_output_path(path: str) -> str:
    """Resolve a relative path against COVEY_OUTPUT_ROOT, or inside a Ray job, against the home directory."""
    if "://" in path or Path(path).expanduser().is_absolute():
        return path
    if output_root := os.environ.get("COVEY_OUTPUT_ROOT"):
        if "://" in output_root:
            return posixpath.join(output_root, posixpath.normpath(path)).removesuffix("/.")
        return str(Path.home() / Path(output_root).expanduser() / path)
    if _WORKING_DIR_COPY.match(str(Path.cwd())):
        return str(Path.home() / path)
    return path


def resolve_run_path(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Locate an existing run: where an earlier job wrote it, or else in the working directory."""
    output_path = resolve_output_path(os.fspath(path))
    if output_path == os.fspath(path):
        return path
    # The output directory may hold only an artifact, such as a video, of a run that was uploaded with a job.
    output_directory = Directory(output_path)
    if output_directory.is_file() or output_directory.has_descendant("config.toml"):
        return output_path
    return Path(path).absolute()


def resolve_artifact_path(path: str) -> str:
    """Resolve the output path of a video, dataset or export, whose run may be in the job's upload."""
    return resolve_output_path(strip_working_dir_prefix(path))


def strip_working_dir_prefix(path: str) -> str:
    """Make a path in an earlier job's working directory relative, so that it resolves in the current one."""
    return _WORKING_DIR_COPY.sub("", path, count=1)


def check_durable_path(path: Path) -> None:
    """Raise an `InputError` if files under the absolute `path` would be lost with the job's node or pod."""
    if _WORKING_DIR_COPY.match(str(path)):
        raise _make_ephemeral_path_error(path, "in a Ray job's temporary copy of its working directory")
    if not is_ray_job():
        return
    mount_point, filesystem_type = find_mount(path)
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        if mount_point == "/" or filesystem_type == "tmpfs":
            raise _make_ephemeral_path_error(path, "inside a pod, on no volume")
        return
    if not (_is_head_node() or filesystem_type.startswith(_NETWORK_FILESYSTEMS)):
        raise _make_ephemeral_path_error(path, "on the disk of a worker node")


def find_mount(path: Path) -> tuple[str, str]:
    """Return the mount point and the type of the file system that holds the absolute `path`."""
    mounts = [
        (mount.mountpoint, mount.fstype)
        for mount in psutil.disk_partitions(all=True)
        if path.is_relative_to(mount.mountpoint)
    ]
    return max(reversed(mounts), key=lambda mount: len(mount[0]), default=("/", ""))


def _is_head_node() -> bool:
    head_host = os.environ.get("RAY_ADDRESS", "").rpartition(":")[0].strip("[]") or "localhost"
    local_addresses = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    return any(
        socket_address[0] in local_addresses for *_, socket_address in socket.getaddrinfo(head_host, None)
    )


def _make_ephemeral_path_error(path: Path, location: str) -> InputError:
    return InputError(f"{path} is on ephemeral storage ({location}). Set `out` to a URL or to a shared disk.")
