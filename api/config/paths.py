"""Resolving the relative paths that settings hold."""

from pathlib import Path
from typing import Any


def is_file_reference(value: Any) -> bool:
    """Return whether `value` names an object in a file, as in `file.py:name`."""
    return isinstance(value, str) and value.rpartition(":")[0].endswith(".py")


def resolve_relative_to(value: Any, directory: Path) -> Any:
    """Resolve the path of a `file.py:name` reference against `directory`. Other values are unchanged."""
    if not is_file_reference(value):
        return value
    file_path, _, object_name = value.rpartition(":")
    return f"{directory / Path(file_path).expanduser()}:{object_name}"


def resolve_input_path(path: str, directory: Path) -> str:
    """Make a local path absolute, relative to `directory`. A URL or an empty path is unchanged."""
    if "://" in path or not path:
        return path
    return str((directory / Path(path).expanduser()).absolute())
