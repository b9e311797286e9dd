"""Recovering the experiment of a stored run, for `covey.resume` and for the setting `resume`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.config import user_code
from covey.config.paths import is_file_reference
from covey.config.registry import is_built_in
from covey.config.settings import get_stored_defaults, get_tagged_settings
from covey.config.stored_config import (
    check_input_location,
    check_no_cluster_address,
    has_omitted_env_kwargs,
    resolve_env_kwargs,
)
from covey.config.toml_files import parse_toml
from covey.config.validation import check_known_settings, convert_setting
from covey.core.errors import InputError
from covey.core.job_paths import resolve_output_path, resolve_run_path
from covey.core.setting_types import Tag
from covey.core.storage import Directory
from covey.envs.factory import EnvLike
from covey.experiments.experiment import Experiment
from covey.experiments.resolver import resolve_experiment
from covey.experiments.serialization import to_config
from covey.runs.policy_file import POLICY_FILE
from covey.runs.run_directory import CONFIG_FILE, format_config, holds_search, read_config, redact_config

# What it means when a stored config omits one of these keys. Any other key that it omits has its
# `StoredDefault`, or is not compared.
_IMPLIED_VALUES: dict[str, Any] = {
    "explore": "policy",
    "env": "a Python object",
    "seeds": None,
    "log_info": None,
    "compress": {},
    **dict.fromkeys(get_tagged_settings(Tag.INPUT_PATH)),
}


def load_experiment(
    run_path: str | os.PathLike[str], env: EnvLike | None, overrides: Mapping[str, Any]
) -> Experiment:
    """Resolve the experiment of a stored run from its `config.toml`.

    Args:
        run_path: The run's directory or URL.
        env: The env, or None to use the one that the config names.
        overrides: Settings that may change in mid-run, and the user code that the config cannot name.

    Raises:
        InputError: There is no training run at `run_path`, an override cannot change in mid-run, or the env
            or user code is missing.
    """
    run_path = resolve_run_path(run_path)
    config = _read_training_config(run_path)
    if config is None:
        raise _make_missing_run_error(run_path)
    config = user_code.flatten_code_entries(config)
    overrides = _drop_empty_overrides(user_code.flatten_code_entries(overrides), config)
    if "data" in overrides and "data" not in config:
        raise InputError("`data` cannot be added on resume: the run was started without a dataset")
    quiet = bool(overrides.get("quiet"))

    def pop_code(role: str) -> Any:
        if code := overrides.pop(role, None):
            return code
        return user_code.get_stored_reference(config, role, quiet)

    algorithm = config["algorithm"] if is_built_in(config["algorithm"]) else pop_code("algorithm")
    code_settings = user_code.get_code_settings(user_code.load_algorithm_class(algorithm))
    code_by_role = {
        role: pop_code(role) for role in ["callback", *code_settings, *user_code.get_table_roles(config)]
    }
    has_policy = Directory(run_path).is_file(POLICY_FILE)
    inputs = _resolve_inputs(config, overrides, has_policy)
    overrides.pop("init_from", None)
    _check_changeable(overrides, config)
    has_env = "observation_space" not in config
    if has_env and not env:
        env = get_stored_env(config, quiet, overrides.get("address"))

    values = {name: value for name, value in config.items() if name not in ("algorithm", "env")}
    values |= code_by_role
    values |= overrides | inputs
    values["out"] = run_path
    values["anneal_steps"] = _get_anneal_steps(config)
    return resolve_experiment(
        algorithm,
        env,
        values,
        stored_config=config,
        allow_fewer_devices="devices" not in overrides,
        skip_warm_start=has_policy,
    )


def get_stored_env(config: Mapping[str, Any], quiet: bool, address: str | None = None) -> str:
    """Return the env that a run's config names, and notify the user unless `quiet` is set.

    Raises:
        InputError: The config names no env, or one that is missing or unsafe.
    """
    if "env" not in config:
        raise InputError("no env is stored with this run. Pass the env again.")
    return user_code.get_stored_reference(config, "env", quiet, address)


def read_resumed_config(overrides: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the config of the run in `out`, or None if the setting `resume` is off or there is no run.

    Raises:
        InputError: `resume` is set without `out`.
    """
    if not convert_setting("resume", overrides.get("resume"), bool | None):
        return None
    if not overrides.get("out"):
        raise InputError("resume=True requires `out`, the directory of the run to resume")
    return _read_training_config(resolve_output_path(convert_setting("out", overrides["out"], str)))


def match_stored_experiment(experiment: Experiment, stored_config: Mapping[str, Any]) -> Experiment:
    """Check that `experiment` is the one of `stored_config`, and return it with that annealing horizon.

    Raises:
        InputError: The config is of a different experiment.
    """
    run_settings = experiment.run_settings
    # A round trip through TOML gives the values the types that the stored ones have.
    new_config = parse_toml(format_config(to_config(experiment)).encode(), CONFIG_FILE, Path.cwd())
    implied_values = {name: value for name, value in get_stored_defaults().items() if name in new_config}
    stored_values = _get_identifying_values({**implied_values, **stored_config})
    new_values = _get_identifying_values(new_config)
    if has_omitted_env_kwargs(stored_config):
        del stored_values["env"]
    added_roles = user_code.get_table_roles(new_values.keys() - stored_values.keys())
    differences = [
        f"{name} is {stored_values.get(name)!r}, not {new_values.get(name)!r}"
        for name in [*stored_values, *added_roles]
        if stored_values.get(name) != new_values.get(name)
    ]
    if differences:
        raise InputError(
            f"{run_settings.out} holds another experiment: its {'; '.join(differences)}. "
            "Set `out` to another path."
        )
    return experiment.replace_run_settings(anneal_steps=_get_anneal_steps(stored_config))


def _read_training_config(run_path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Return the config of the training run at `run_path`, or None if Covey has not written one there.

    A user's experiment file may also be called `config.toml`, and must never be overwritten.
    """
    config = read_config(run_path)
    required_keys = {"algorithm", *get_tagged_settings(Tag.ALWAYS_STORED)}
    return config if config and config.keys() >= required_keys else None


def _make_missing_run_error(run_path: str | os.PathLike[str]) -> InputError:
    if holds_search(Directory(run_path)):
        return InputError(f"{run_path} holds a search. Repeat it with: covey plan {run_path}/{CONFIG_FILE}")
    return InputError(f"there is no run at {run_path}: it has no {CONFIG_FILE} that Covey wrote")


def _resolve_inputs(
    config: Mapping[str, Any], overrides: Mapping[str, Any], has_policy: bool
) -> dict[str, Any]:
    """Return the env arguments and any `init_from`, after checking the stored values that stay in use."""
    if "address" not in overrides:
        check_no_cluster_address(config)
    if "data" not in overrides:
        check_input_location(config, "data")
    inputs = {
        name: resolve_env_kwargs(config, overrides.get(name), name)
        for name in get_tagged_settings(Tag.ENV_KWARGS)
    }
    if "init_from" in overrides:
        if has_policy or "init_from" not in config:
            raise InputError("init_from cannot change in mid-run. Start a new run with it.")
        inputs["init_from"] = overrides["init_from"]
    elif not has_policy:
        check_input_location(config, "init_from")
    return inputs


def _drop_empty_overrides(overrides: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the overrides that are None, and the tables that are empty or equal to the stored ones."""
    unchanged_tables = [
        name for name in get_tagged_settings(Tag.TABLE) if overrides.get(name) in ({}, config.get(name))
    ]
    return {
        name: value for name, value in overrides.items() if value is not None and name not in unchanged_tables
    }


def _check_changeable(overrides: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    changeable_names = get_tagged_settings(Tag.CHANGEABLE | Tag.OPERATIONAL)
    fixed_names = {*config, "out"}.difference(changeable_names)
    if rejected_names := overrides.keys() & fixed_names:
        listing = ", ".join(sorted(changeable_names))
        raise InputError(f"{min(rejected_names)} cannot change in mid-run. These can: {listing}.")
    check_known_settings(overrides, changeable_names, "resume", hint_privacy=False)


def _get_identifying_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of a config by which two experiments are compared."""
    ignored_names = get_tagged_settings(Tag.IGNORED_IN_RESUME_MATCH | Tag.OPERATIONAL)
    values = dict(_IMPLIED_VALUES)
    for name, value in user_code.flatten_code_entries(redact_config(config)).items():
        if name not in ignored_names:
            # A retried job finds its files in another temporary directory, so only their names count.
            values[name] = Path(value).name if is_file_reference(value) else value
    return json.loads(json.dumps(values, default=str))  # format 1 stores a tuple as a list


def _get_anneal_steps(config: Mapping[str, Any]) -> int:
    return config.get("anneal_steps", config["steps"])
