"""Selecting and merging the presets that apply to an experiment."""

from collections.abc import Mapping
from typing import Any

from covey.config.registry import (
    get_base_algorithm_name,
    get_declared_settings,
)
from covey.config.toml_files import load_preset
from covey.envs.properties import EnvProperties
from covey.experiments.observation_settings import has_image
from covey.learners import Algorithm

_ACCELERATOR_PRESET = "accelerated Atari"


def merge_presets(
    algorithm_class: type[Algorithm],
    task_id: str,
    env_properties: EnvProperties,
    given_values: Mapping[str, Any],
    is_private_run: bool,
    has_accelerator: bool,
    stored_config: Mapping[str, Any] | None,
) -> tuple[dict[str, Any], str | None]:
    """Return the merged settings of all presets that apply, and the name of the most specific one."""
    preset_names = []
    if has_image(env_properties, given_values):
        preset_names.append("images")
    if env_properties.is_atari:
        preset_names.append("Atari")
        if has_accelerator:
            preset_names.append(_ACCELERATOR_PRESET)
    preset_names.append(task_id)
    if is_private_run:
        preset_names.append("private")

    base_algorithm_name = get_base_algorithm_name(algorithm_class)
    values = load_preset(base_algorithm_name, "default")
    most_specific_name = None
    for preset_name in preset_names:
        if preset := load_preset(base_algorithm_name, preset_name):
            values |= preset
            most_specific_name = preset_name
    if env_properties.is_atari and stored_config is not None:  # the run may have started on other hardware
        for name in load_preset(base_algorithm_name, _ACCELERATOR_PRESET).keys() & stored_config.keys():
            values[name] = stored_config[name]

    # A default that the user's settings class declares takes precedence over every preset.
    for settings_class in algorithm_class.Settings.__mro__:
        if not settings_class.__module__.startswith("covey."):
            for name in get_declared_settings(settings_class):
                values.pop(name, None)
    return values, most_specific_name
