"""A run's config.toml, and access to the values in it that can run code or that lack a credential."""

import contextlib
import filecmp
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import platformdirs

from covey.config import safety_rules
from covey.config.paths import resolve_relative_to
from covey.config.settings import get_tagged_settings
from covey.config.stored_arguments import find_placeholder_names
from covey.core.code_locations import find_module_file, is_library_module
from covey.core.credentials import REDACTED, find_redacted_paths, redact_value
from covey.core.errors import InputError
from covey.core.setting_types import Tag
from covey.distributed.cluster.connection import is_external_cluster
from covey.envs.base.constructor_arguments import get_constructor_signature


class StoredConfig(dict[str, Any]):
    """The settings in a run's config.toml, which someone else may have written.

    The functions of this module check the values of a `StoredConfig`, and trust those of any other mapping.

    Attributes:
        directory: The run directory's path within its file system.
        location: The run directory's absolute path or URL.
    """

    def __init__(self, values: Mapping[str, Any], directory: Path, location: str) -> None:
        super().__init__(values)
        self.directory = directory
        self.location = location

    def with_values(self, values: Mapping[str, Any]) -> StoredConfig:
        """Return a config of the same run that holds `values`."""
        return StoredConfig(values, self.directory, self.location)


def check_reference(config: Mapping[str, Any], role: str, address: str | None = None) -> None:
    """Check that the code that `config` names for `role` is safe to import.

    Args:
        config: A run's config.
        role: "env", "callback", or the role of user code.
        address: The cluster of the workers, on which an env may exist without existing here.

    Raises:
        InputError: The code is not safe, or is missing.
    """
    reference = config.get(role)
    if not isinstance(config, StoredConfig) or not isinstance(reference, str) or ":" not in reference:
        return
    module_name = reference.rpartition(":")[0]
    path = safety_rules.locate_reference(reference)
    if path is not None and safety_rules.is_in_run_directory(path, config.directory):
        raise _make_unsafe_error(config, role, reference, "which is in a run directory")
    if module_name == "__main__" and path is None:  # an interactive session defines it
        return
    is_own_setting = _is_own_setting(config, role)
    if path is None and (module_name.endswith(".py") or not is_library_module(module_name)):
        if role == "env" and is_own_setting and is_external_cluster(address):
            return
        noun = "file" if module_name.endswith(".py") else "module"
        raise InputError(
            f"{config.location}/config.toml names the {role} {reference}, but there is no {noun} "
            f"{module_name}. If it has moved, pass {_format_argument(role, 'FILE:NAME')}."
        )
    if is_own_setting:
        return
    if problem := safety_rules.find_reference_problem(role, reference, path, config.directory):
        raise _make_unsafe_error(config, role, reference, problem)


def is_stored_env(config: Mapping[str, Any], env: Any) -> bool:
    """Return whether `env` may be the env of a run's `config`, even under another name or path."""
    stored_env = resolve_relative_to(config.get("env"), Path.cwd())
    if stored_env is None:  # it was a Python object, which accepted the stored arguments
        has_arguments = bool(config.get("env_kwargs", True))
        return not (has_arguments and callable(env) and not get_constructor_signature(env).parameters)
    if stored_env == env:
        return True
    stored_name, stored_path = _locate_env(stored_env)
    name, path = _locate_env(env)
    if name != stored_name or name in ("", "<lambda>"):
        return False
    if stored_path is None or path is None or stored_path.samefile(path):
        return True
    if stored_path.name == "__init__.py":  # a package exports what its modules define
        return path.is_relative_to(stored_path.parent)
    return stored_path.name == path.name and filecmp.cmp(stored_path, path, shallow=False)


def has_omitted_env_kwargs(config: Mapping[str, Any]) -> bool:
    """Return whether format 1 omitted the env and all its arguments, because one was a Python object."""
    return isinstance(config, StoredConfig) and "env" not in config and "env_kwargs" not in config


def merge_env_kwargs(
    config: Mapping[str, Any], overrides: Mapping[str, Any] | None, setting_name: str = "env_kwargs"
) -> dict[str, Any]:
    """Return the env arguments in `config`, with the user's `overrides` in place of the stored ones.

    A nested table that lacks a credential is merged by key, so that only the credential must be passed again.

    Raises:
        InputError: A stored argument that is not overridden is a credential, was a Python object, or
            may be code.
    """
    stored_kwargs = config.get(setting_name, {})
    if not isinstance(stored_kwargs, Mapping):
        raise InputError(f"{setting_name} in config.toml must be a table, not {stored_kwargs!r}")
    if not isinstance(overrides, Mapping | None):
        raise InputError(f"{setting_name} must be a dict, not a {type(overrides).__name__}")
    if overrides is None and setting_name == "env_kwargs" and has_omitted_env_kwargs(config):
        raise InputError(
            "the run's env_kwargs held a Python object, so its config.toml has none of them. Pass env_kwargs "
            "again, or env_kwargs={} for the env's defaults."
        )
    overrides = overrides or {}
    if missing_names := [name for name in find_placeholder_names(stored_kwargs) if name not in overrides]:
        paths = ", ".join(f"{setting_name}.{name}" for name in missing_names)
        example = ", ".join(f"{name!r}: ..." for name in missing_names)
        raise InputError(
            f"config.toml cannot store Python objects, so it lacks {paths}. Pass each again, as in "
            f"{setting_name}={{{example}}}. The other arguments keep their stored values."
        )
    _check_arguments(config, setting_name, stored_kwargs, overrides)
    kwargs = _merge_redacted_tables(stored_kwargs, overrides)
    check_no_redactions({setting_name: kwargs})
    return kwargs


def resolve_env_kwargs(
    config: Mapping[str, Any], overrides: Mapping[str, Any] | None, setting_name: str
) -> Any:
    """Return a resumed run's env arguments: `overrides` replace them, or complete them if they need it."""
    if overrides is not None:
        with contextlib.suppress(InputError):
            if merge_env_kwargs(config, None, setting_name) == redact_value(config.get(setting_name, {})):
                return overrides
    return merge_env_kwargs(config, overrides, setting_name)


def check_input_location(config: Mapping[str, Any], setting_name: str) -> None:
    """Raise an `InputError` if the path or URL of an input in `config` is unsafe or lacks its credential."""
    location = config.get(setting_name)
    check_no_redactions({setting_name: location})
    if not isinstance(config, StoredConfig) or not isinstance(location, str):
        return
    problem = safety_rules.find_location_problem(location)
    if problem and not _is_own_setting(config, setting_name):
        raise _make_unsafe_error(config, setting_name, location, problem)


def check_no_cluster_address(config: Mapping[str, Any]) -> None:
    """Raise an `InputError` if `config` names a cluster, whose replies would be unpickled."""
    if isinstance(config, StoredConfig) and "address" in config:
        raise _make_unsafe_error(config, "address", config["address"], "which a run never stores")


def check_no_redactions(values: Mapping[str, Any]) -> None:
    """Raise an `InputError` if a setting has `REDACTED` in place of a credential."""
    for name, value in values.items():
        paths = find_redacted_paths(value, name)
        if not paths:
            continue
        example = "URL"
        if isinstance(value, Mapping):
            key, *nested_keys = paths[0].split(".")[1:]
            nested_value = "..."
            for nested_key in reversed(nested_keys):
                nested_value = f'{{"{nested_key}": {nested_value}}}'
            example = f"{key}='{nested_value}'" if nested_keys else f"{key}=..."
        raise InputError(
            f"a run does not store credentials, so its config has {REDACTED} in {', '.join(paths)}. "
            f"Pass each again, as in {_format_argument(name, example)}"
        )


def record_own_settings(config: StoredConfig, roles: Iterable[str]) -> None:
    """Note that this user chose the values of `roles` in a new run's `config`, which are then not checked.

    The note is in the user's cache directory, which the author of another run directory cannot write to.
    """
    digests = [_compute_digest(config, role) for role in roles]
    if not digests:
        return
    path = _get_record_path(config)
    with contextlib.suppress(OSError):  # with a read-only home directory, the safety rules apply
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text("\n".join(digests))


def _locate_env(env: Any) -> tuple[str, Path | None]:
    """Return the name of an env's constructor or its id, and the file that defines it if that is known."""
    if isinstance(env, str):
        return env.rpartition(":")[2], safety_rules.locate_reference(env) if ":" in env else None
    path = find_module_file(str(getattr(env, "__module__", "")))
    return getattr(env, "__name__", ""), path if path and path.is_file() else None


def _is_own_setting(config: StoredConfig, role: str) -> bool:
    try:
        return _compute_digest(config, role) in _get_record_path(config).read_text().split()
    except OSError:
        return False


def _get_record_path(config: StoredConfig) -> Path:
    name = hashlib.sha256(config.location.encode(errors="replace")).hexdigest()
    return Path(platformdirs.user_cache_dir("covey"), "own-runs", name)


def _compute_digest(config: StoredConfig, role: str) -> str:
    """Hash the value of `role`. An env and its arguments are hashed together, since both select the code."""
    env_names = ("env", *get_tagged_settings(Tag.ENV_KWARGS))
    values = {name: config.get(name) or None for name in (env_names if role in env_names else (role,))}
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def _check_arguments(
    config: Mapping[str, Any], path: str, stored_kwargs: Mapping[str, Any], overrides: Mapping[str, Any]
) -> None:
    if not isinstance(config, StoredConfig):
        return
    setting_name = path.partition(".")[0]
    for name, value in stored_kwargs.items():
        if name in overrides:
            if _is_merged_by_key(value, overrides[name]):
                _check_arguments(config, f"{path}.{name}", value, overrides[name])
            continue
        problem = safety_rules.find_argument_problem(name, value, config.directory)
        if problem and not _is_own_setting(config, setting_name):
            raise _make_unsafe_error(config, f"{path}.{name}", value, problem)


def _is_merged_by_key(stored_value: Any, override: Any) -> bool:
    are_tables = isinstance(stored_value, Mapping) and isinstance(override, Mapping)
    return are_tables and bool(find_redacted_paths(redact_value(stored_value), ""))


def _merge_redacted_tables(stored_table: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged_table = {**stored_table, **overrides}
    for name, override in overrides.items():
        if _is_merged_by_key(stored_table.get(name), override):
            merged_table[name] = _merge_redacted_tables(stored_table[name], override)
    return merged_table


def _format_argument(role: str, value: str) -> str:
    """Format the flag that sets `role`, or for an entry of a table of code, the keyword argument."""
    setting_name, separator, path = role.partition("/")
    if separator:
        return f'{setting_name}={{"{path}": "{value}"}}'
    return f"--{role.replace('_', '-')} {value}"


def _make_unsafe_error(config: StoredConfig, name: str, value: Any, problem: str) -> InputError:
    setting_name, _, key_path = name.partition(".")
    if setting_name in get_tagged_settings(Tag.ENV_KWARGS):
        argument = _format_argument(setting_name, f"{key_path.partition('.')[0]}=...")
    else:
        argument = _format_argument(name, str(value))
    return InputError(
        f"{config.location}/config.toml sets {name} to {redact_value(value)!r}, {problem}. A stored run may "
        f"not choose what code runs. If you trust this value, pass it again: {argument}"
    )
