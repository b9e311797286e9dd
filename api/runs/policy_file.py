"""The policy file format: safetensors weights, with JSON metadata that describes them and holds no code."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import safetensors
from gymnasium import Space

from covey.config.registry import find_algorithm
from covey.config.settings import get_stored_defaults
from covey.core.errors import InputError
from covey.core.pytree import PyTree, flatten_with_paths
from covey.core.schema import from_record, storage_keys, to_record
from covey.core.serialization import decode_safetensors, encode_safetensors
from covey.core.storage import Directory
from covey.envs.base.space_io import space_from_json, space_to_json
from covey.runs.run_directory import SEED_DIRECTORY_PREFIX

FORMAT_VERSION = 2
POLICY_FILE = "checkpoints/policy.safetensors"


@storage_keys(
    "format_version", "algorithm", "settings", "code", "observation_space", "action_space", "weights_sha256"
)
@dataclass(frozen=True, kw_only=True)
class _Metadata:
    """The JSON object under the metadata key `covey`."""

    format_version: int
    algorithm: str
    settings: dict[str, Any]
    code: dict[str, str] = field(default_factory=dict)
    observation_space: Any  # as from `space_to_json`
    action_space: Any
    weights_sha256: str


class PolicyFile(NamedTuple):
    """The decoded content of a policy file."""

    algorithm: str
    settings: dict[str, Any]
    code_fingerprints: dict[str, str]  # of each piece of user code, by role
    spaces: tuple[Space, Space]  # of observations and of actions
    weights_by_path: dict[str, np.ndarray]

    def to_bytes(self) -> bytes:
        observation_space, action_space = self.spaces
        metadata = _Metadata(
            format_version=FORMAT_VERSION,
            algorithm=self.algorithm,
            settings=self.settings,
            code=self.code_fingerprints,
            observation_space=space_to_json(observation_space),
            action_space=space_to_json(action_space),
            weights_sha256=compute_sha256(self.weights_by_path),
        )
        return encode_safetensors(to_record(metadata), self.weights_by_path)


def read_policy_file(path: str | os.PathLike[str]) -> tuple[PolicyFile, str]:
    """Read and verify a policy file.

    Args:
        path: The path or URL of the file, or of a run directory, which stands for its latest policy.

    Returns:
        The content, and the file's path for use in messages.

    Raises:
        InputError: The file is missing, corrupt, or in a newer format.
    """
    directory = Directory(path)
    name = "" if directory.is_file() else POLICY_FILE
    file_path = f"{directory}/{name}".rstrip("/")
    content = directory.read(name)
    if content is None:
        message = f"there is no policy at {file_path}"
        seed_directories = [
            entry for entry in directory.list_names() if entry.startswith(SEED_DIRECTORY_PREFIX)
        ]
        if seed_directories:
            message += f". The directory holds several runs, such as {directory}/{seed_directories[0]}"
        raise InputError(message)
    with wrap_load_errors(file_path):
        return _decode_policy_file(content), file_path


@contextlib.contextmanager
def wrap_load_errors(file_path: str) -> Iterator[None]:
    """Convert the errors that a malformed policy file causes into an `InputError` that names the file."""
    try:
        yield
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"cannot load {file_path} as a Covey policy: {error}") from None


def compute_sha256(tree: PyTree) -> str:
    """Hash the paths and bytes of a pytree's leaves, in order of path."""
    digest = hashlib.sha256()
    for path, leaf in sorted(flatten_with_paths(tree).items()):
        digest.update(path.encode() + b"\0" + np.asarray(leaf).tobytes())
    return digest.hexdigest()


def _decode_policy_file(content: bytes) -> PolicyFile:
    record, arrays = decode_safetensors(content)
    format_version = record["format_version"]  # checked first, since a newer format may have other keys
    if format_version > FORMAT_VERSION:
        raise ValueError(f"it has format {format_version}, so it needs a newer Covey")
    metadata = from_record(_Metadata, record)
    if compute_sha256(arrays) != metadata.weights_sha256:
        raise ValueError("its weights do not match their checksum")
    spaces = space_from_json(metadata.observation_space), space_from_json(metadata.action_space)
    fingerprints = dict(metadata.code)
    if "algorithm" not in fingerprints:
        find_algorithm(str(metadata.algorithm))  # rejects a name that loading would import as user code
    settings = get_stored_defaults() | dict(metadata.settings)
    return PolicyFile(metadata.algorithm, settings, fingerprints, spaces, arrays)
