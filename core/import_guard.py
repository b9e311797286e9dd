"""Keeping run directories off the import path, since one from someone else may hold Python modules.

The command line imports this module before anything else, so it imports only a few standard modules.
"""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

_OUTPUT_PATTERNS = (
    "metrics.jsonl",
    "summary.json",
    "trajectory.json",
    "crash.safetensors",
    "checkpoints/policy.safetensors",
    "checkpoints/best.safetensors",
    "checkpoints/checkpoint-*.json",
    "seed-*/config.toml",
)
_COMMANDS_THAT_READ_RUNS = ("resume", "eval", "export", "record", "debug")

_excluded_directories: set[Path] = set()


def holds_run_outputs(directory: Path) -> bool:
    """Return whether the `config.toml` in `directory` is a run's, and not a user's experiment file."""
    has_config = any(directory.glob("config.toml"))
    return has_config and any(any(directory.glob(pattern)) for pattern in _OUTPUT_PATTERNS)


def find_enclosing_run_directory(path: Path) -> Path | None:
    """Return the outermost run directory that is or contains `path`, after resolving symlinks."""
    path = path.resolve()
    for directory in reversed([path, *path.parents]):
        if holds_run_outputs(directory):
            return directory
    return None


def exclude_from_imports(directory: Path) -> None:
    """Remove `directory` and its subdirectories from the import path of this process and of its workers."""
    directory = directory.resolve()
    _excluded_directories.add(directory)
    environment_directory = Path(sys.prefix).resolve()
    for entry in list(sys.path):
        path = Path(entry).resolve()
        if path.is_relative_to(directory) and not path.is_relative_to(environment_directory / "lib"):
            sys.path.remove(entry)


def configure_import_path(argv: list[str]) -> None:
    """Let a command import from the working directory as `python -m` does, unless that belongs to a run."""
    working_directory = Path.cwd()
    sys.path.append(str(working_directory))
    if run_directory := find_enclosing_run_directory(working_directory):
        exclude_from_imports(run_directory)
    if argv and argv[0] in _COMMANDS_THAT_READ_RUNS:
        for argument in argv[1:]:
            path = Path(argument.removeprefix("file://"))
            directory = path.parent.parent if path.parent.name == "checkpoints" else path
            if any(directory.glob("config.toml")):
                exclude_from_imports(directory)


def is_excluded(path: Path) -> bool:
    """Return whether `path` is in a directory that was excluded from imports."""
    return any(path.resolve().is_relative_to(directory) for directory in _excluded_directories)


@contextlib.contextmanager
def leave_excluded_directory() -> Iterator[None]:
    """Change to the root directory during the block, if the working directory is excluded from imports."""
    with contextlib.chdir("/") if is_excluded(Path.cwd()) else contextlib.nullcontext():
        yield
