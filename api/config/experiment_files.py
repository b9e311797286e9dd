"""The TOML file that `train` or `plan` is given: a user's experiment file, or a run's config.toml."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.config import stored_config, user_code
from covey.config.settings import get_tagged_settings
from covey.config.stored_config import StoredConfig
from covey.config.toml_files import read_toml
from covey.core.errors import InputError
from covey.core.import_guard import exclude_from_imports, holds_run_outputs
from covey.core.setting_types import Tag


def read_experiment_file(path: Path) -> dict[str, Any]:
    """Read the settings in a TOML file. One in a run directory gives a `StoredConfig`.

    Raises:
        InputError: The file cannot be read, or is a run's config that is cut off or has an unsafe algorithm.
    """
    directories = (path.parent.resolve(), path.resolve().parent)
    directory = next(filter(holds_run_outputs, directories), None)
    if directory is None:
        return read_toml(path)
    exclude_from_imports(directory)
    config = StoredConfig(read_toml(path, directory), directory, str(directory))
    try:
        stored_config.check_reference(config, "algorithm")
    except InputError as error:
        raise InputError(f"{error} (with covey resume, or copy the file out of its directory)") from None
    return config


def merge_experiment_file(path: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in a TOML file, with the user's `overrides` applied. Tables merge by key.

    Raises:
        InputError: The file cannot be read, or a value that is not overridden lacks its credential or, in a
            run's config, is unsafe.
    """
    file_settings = read_experiment_file(path)
    settings = {**file_settings, **overrides}
    for name, value in overrides.items():
        if isinstance(value, dict) and isinstance(file_settings.get(name), dict):
            settings[name] = file_settings[name] | value
    if isinstance(file_settings, StoredConfig):
        _check_stored_settings(file_settings, overrides)
    for name in get_tagged_settings(Tag.ENV_KWARGS):
        override = overrides.get(name, {})
        if isinstance(file_settings.get(name), dict) and isinstance(override, dict):
            settings[name] = stored_config.merge_env_kwargs(file_settings, override, name)
    for name in get_tagged_settings(Tag.INPUT_PATH):
        if name not in overrides:
            stored_config.check_input_location(file_settings, name)
    return settings


def _check_stored_settings(config: StoredConfig, overrides: Mapping[str, Any]) -> None:
    if "address" not in overrides:
        stored_config.check_no_cluster_address(config)
    if "out" in config and "out" not in overrides:
        raise InputError(f"{config.location}/config.toml sets out, which a run never stores. Pass --out.")
    flat_config = user_code.flatten_code_entries(config)
    roles = ["env", "callback", *user_code.get_table_roles(flat_config)]
    if "algorithm" in config:
        roles += user_code.get_code_settings(user_code.load_algorithm_class(config["algorithm"]))
    flat_overrides = user_code.flatten_code_entries(overrides)
    for role in roles:
        if role not in flat_overrides:
            stored_config.check_reference(flat_config, role, overrides.get("address"))
