"""The settings that must equal a checkpoint's, which an edit of config.toml could change."""

import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any

from covey.config.settings import get_tagged_settings
from covey.config.user_code import flatten_code_entries, get_code_settings
from covey.core.errors import InputError
from covey.core.setting_types import Tag
from covey.experiments.experiment import Experiment
from covey.experiments.serialization import to_config
from covey.runs.policy_file import read_policy_file
from covey.runs.run_directory import CONFIG_FILE, RunDirectory


def get_fixed_settings(experiment: Experiment) -> dict[str, Any]:
    """Return the settings that cannot change in mid-run, as JSON values. Fingerprints cover user code."""
    run_settings = experiment.run_settings
    values = vars(run_settings) | {"explore": "policy"} | flatten_code_entries(to_config(experiment))
    values["anneal_steps"] = run_settings.anneal_steps or run_settings.steps
    ignored_names = {
        "env",
        *get_tagged_settings(Tag.LAUNCH | Tag.OPERATIONAL | Tag.CHANGEABLE | Tag.INPUT_PATH),
        *get_code_settings(type(experiment.algorithm)),
        *experiment.user_code,
    }
    return json.loads(json.dumps({name: values[name] for name in values if name not in ignored_names}))


def check_settings_unchanged(
    stored_settings: Mapping[str, Any], experiment: Experiment, directory: RunDirectory
) -> None:
    """Raise an `InputError` if a fixed setting differs from a checkpoint's. One that it lacks is skipped."""
    differences = [
        f"{name} is {value!r}, but was {stored_settings[name]!r}"
        for name, value in get_fixed_settings(experiment).items()
        if name in stored_settings and _format_value(stored_settings[name]) != _format_value(value)
    ]
    if not differences:
        return
    remedy = f"Restore {CONFIG_FILE}, or start a new run with: covey train {directory}/{CONFIG_FILE}"
    if any(difference.startswith("anneal_steps") for difference in differences):
        remedy += ". To extend a run, pass --steps"
    raise InputError(
        f"{directory}/{CONFIG_FILE} does not match the run's checkpoint: {'; '.join(differences)}. "
        f"These settings cannot change in mid-run. {remedy}"
    )


def infer_format_1_settings(
    loop_record: Mapping[str, Any], experiment: Experiment, directory: RunDirectory
) -> dict[str, Any]:
    """Return the settings that a checkpoint of format 1, which records none, implies with its policy file."""
    settings: dict[str, Any] = {}
    with contextlib.suppress(InputError):  # the run was killed before it wrote one
        policy_file, _ = read_policy_file(directory.location)
        settings = flatten_code_entries(policy_file.settings)
        if "algorithm" not in policy_file.code_fingerprints:
            settings["algorithm"] = policy_file.algorithm
    if "feed" not in loop_record:  # it is an offline run
        return settings

    host_count = 1 + len(loop_record.get("other_hosts", ()))
    pipeline = loop_record["feed"]
    settings["learner_hosts"] = host_count
    settings["num_envs"] = host_count * loop_record["open_episodes"].shape[1]
    settings["lag"] = len(pipeline["priorities"]) + len(pipeline["waiting"]) - 1
    if snapshots := pipeline["history"]["snapshots"]:
        settings["chunks"] = host_count * len(snapshots)
    round_count, env_steps, _ = loop_record["counts"]
    has_invalid_steps = experiment.env_properties.has_invalid_steps or experiment.swarm_settings
    if round_count and not has_invalid_steps:
        settings["rollout_steps"] = env_steps // (round_count * settings["num_envs"])
    return settings


def _format_value(value: Any) -> Any:
    """Return a form of `value` in which equal settings are equal, even if they hold NaN."""
    is_number = isinstance(value, int | float) and not math.isnan(value)
    return value if is_number else json.dumps(value, sort_keys=True)
