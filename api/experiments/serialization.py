"""Converting an experiment to the content of its `config.toml`."""

from pathlib import Path
from typing import Any

from covey.config.paths import resolve_relative_to
from covey.config.settings import get_tagged_settings
from covey.config.stored_arguments import are_arguments_storable
from covey.config.user_code import format_reference, merge_code_entries
from covey.core.setting_types import Tag
from covey.experiments.experiment import Experiment
from covey.runs.run_directory import redact_config


def to_config(experiment: Experiment) -> dict[str, Any]:
    """Return the settings that reproduce the experiment's result, without those that say where it runs.

    The keys are "algorithm", "env" and the public names of the settings. Credentials are redacted.
    """
    config: dict[str, Any] = {"algorithm": experiment.algorithm_name}
    if experiment.has_env:
        config["env"] = resolve_relative_to(experiment.env_factory.env, Path.cwd())
    config |= redact_config(_get_run_values(experiment))
    if experiment.swarm_settings:
        config |= vars(experiment.swarm_settings)
    # For a user's algorithm, this also replaces the class name under "algorithm" by a reference.
    names_by_role = {role: reference.name for role, reference in experiment.user_code.items()}
    return config | merge_code_entries(vars(experiment.algorithm.settings), names_by_role)


def get_unstored_arguments(experiment: Experiment) -> dict[str, dict[str, Any]]:
    """Return each table of env arguments that config.toml cannot hold completely, by its setting."""
    tables = {name: getattr(experiment.run_settings, name) for name in get_tagged_settings(Tag.ENV_KWARGS)}
    return {name: table for name, table in tables.items() if not are_arguments_storable(table)}


def _get_run_values(experiment: Experiment) -> dict[str, Any]:
    run_settings = experiment.run_settings
    values = vars(run_settings) | {"chunks": experiment.chunk_count, "devices": experiment.device_count}
    if run_settings.callback is not None:
        values["callback"] = format_reference(run_settings.callback)
    if run_settings.anneal_steps == run_settings.steps:
        del values["anneal_steps"]  # so that a new run of this config with other steps anneals over those
    launch_settings = get_tagged_settings(Tag.LAUNCH)
    return {
        name: value
        for name, value in values.items()
        if name not in launch_settings and value not in (None, ())
    }
