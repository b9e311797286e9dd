"""Reading settings from TOML: users' experiment files, a run's `config.toml`, and the built-in presets."""

import importlib.resources
import json
import tomllib
import zlib
from pathlib import Path
from typing import Any

import fsspec

from covey.config.paths import is_file_reference, resolve_input_path, resolve_relative_to
from covey.config.settings import get_tagged_settings
from covey.config.stored_arguments import ARGUMENT_TYPES_KEY, restore_argument_types
from covey.core.errors import InputError
from covey.core.job_paths import strip_working_dir_prefix
from covey.core.setting_types import Tag

_MAX_TOML_BYTES = 2**24
# A run's config.toml is between these lines, since TOML that is cut off at a line end is still valid.
CONFIG_FIRST_LINE = "# The settings of a Covey run"
CONFIG_LAST_LINE = "# End of the settings"


def load_preset(algorithm_name: str, preset_name: str) -> dict[str, Any]:
    """Return an algorithm's tuned settings for an env or a class of envs, or an empty dict if it has none."""
    presets_file = importlib.resources.files("covey.config").joinpath("presets.toml")
    presets = tomllib.loads(presets_file.read_text("utf-8"))
    return presets.get(algorithm_name, {}).get(preset_name, {})


def is_toml_path(value: Any) -> bool:
    """Return whether `value` is the path of a TOML file, which may be gzipped."""
    return str(value).lower().endswith((".toml", ".toml.gz"))


def read_toml(path: Path, run_directory: Path | None = None) -> dict[str, Any]:
    """Read the settings in a local TOML file, as `parse_toml` does.

    Args:
        path: The file.
        run_directory: The resolved path of its directory, if it is the config of a run.

    Raises:
        InputError: The file cannot be read or parsed, or is a run's config that is cut off.
    """
    try:
        with fsspec.filesystem("file").open(path, compression="infer") as file:
            content = file.read(_MAX_TOML_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {reason}") from None
    if run_directory is not None:
        check_config_complete(content, str(path))
    return parse_toml(content, str(path), run_directory or path.parent, is_stored=run_directory is not None)


def check_config_complete(content: bytes, file_name: str) -> None:
    """Raise an `InputError` if a run's config has `CONFIG_FIRST_LINE` but not `CONFIG_LAST_LINE`."""
    if CONFIG_FIRST_LINE.encode() in content and CONFIG_LAST_LINE.encode() not in content:
        raise InputError(
            f"{file_name} is cut off, so settings may be missing: it lacks the last line, "
            f"{CONFIG_LAST_LINE!r}. Restore the file, or complete it and add that line."
        )


def parse_toml(content: bytes, file_name: str, directory: Path, is_stored: bool = False) -> dict[str, Any]:
    """Parse an experiment file.

    Args:
        content: The file's bytes.
        file_name: The file's name, for error messages.
        directory: The directory against which the file's relative paths are resolved.
        is_stored: Whether it is a run's config. Covey never writes `~` there, and someone else could use it
            to name code that was unpacked beside the run, so it is not expanded in a reference to code.

    Returns:
        The values by setting name, not yet validated. Hyphens in names become underscores.

    Raises:
        InputError: The content is too large, too deeply nested, or not valid TOML.
    """
    if len(content) > _MAX_TOML_BYTES:
        raise InputError(f"{file_name} is larger than the limit of {_MAX_TOML_BYTES // 2**20} MiB")
    try:
        document = tomllib.loads(content.decode("utf-8-sig"))
        values = {key.replace("-", "_"): value for key, value in document.items()}
        argument_types = values.pop(ARGUMENT_TYPES_KEY, {})
        for name in get_tagged_settings(Tag.ENV_KWARGS):
            if isinstance(values.get(name), str):  # JSON can express None, and TOML cannot
                values[name] = json.loads(values[name])
            if name in values and isinstance(argument_types, dict):
                values[name] = restore_argument_types(values[name], name, argument_types)
    except UnicodeDecodeError:
        raise InputError(f"{file_name} is not UTF-8 text, which TOML requires. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file_name} is not valid TOML: {error}") from None
    except json.JSONDecodeError:
        raise InputError(f"{name} in {file_name} must be a table or a JSON string") from None
    except RecursionError:
        raise InputError(
            f"{file_name} is nested too deeply: it exceeds Python's limit of a few hundred levels"
        ) from None
    return {name: _resolve_paths(name, value, directory, is_stored) for name, value in values.items()}


def _resolve_paths(setting_name: str, value: Any, directory: Path, is_stored: bool) -> Any:
    if isinstance(value, dict) and setting_name in get_tagged_settings(Tag.TABLE):
        return {path: _resolve_file_reference(entry, directory, is_stored) for path, entry in value.items()}
    if isinstance(value, str) and setting_name in get_tagged_settings(Tag.INPUT_PATH):
        return strip_working_dir_prefix(resolve_input_path(value, directory))
    return _resolve_file_reference(value, directory, is_stored)


def _resolve_file_reference(value: Any, directory: Path, is_stored: bool) -> Any:
    if not is_file_reference(value):
        return value
    if is_stored and value.startswith("~"):
        return f"{directory}/{value}"
    return strip_working_dir_prefix(resolve_relative_to(value, directory))
