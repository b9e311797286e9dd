"""Validating the names and values of settings, whether they come from Python, TOML or the command line."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAliasType, get_args, get_origin, get_type_hints

import msgspec
import numpy as np

from covey.config.count_limits import check_count_limit, expand_range
from covey.config.paths import resolve_input_path
from covey.config.settings import get_tagged_settings
from covey.core import job_paths
from covey.core.errors import InputError, format_suggestion, format_validation_error
from covey.core.setting_types import Tag

# Other libraries' names for Covey's settings. They are suggested in error messages, and never accepted.
_SYNONYMS = {
    "lr": "learning_rate",
    "gamma": "discount",
    "n_steps": "rollout_steps",
    "batch_size": "minibatches",
    "ent_coef": "entropy_weight",
    "total_timesteps": "steps",
}


def build_settings[T](settings_class: type[T], values: Mapping[str, Any]) -> T:
    """Instantiate a settings dataclass from the `values` that name its fields, and ignore the others.

    Raises:
        InputError: A value does not have its field's type, or is out of bounds.
    """
    annotations = get_type_hints(settings_class, include_extras=True)
    converted_values = {
        name: convert_setting(name, values[name], annotation)
        for name, annotation in annotations.items()
        if name in values
    }
    return settings_class(**converted_values)


def convert_setting(name: str, value: Any, annotation: Any) -> Any:
    """Convert a value to the type of a setting.

    Args:
        name: The setting's name, for the error message.
        value: The value. Strings are parsed, NumPy values and paths are converted, and a single item is
            accepted for a tuple.
        annotation: The setting's type, with any bounds.

    Raises:
        InputError: The value cannot be converted, or is out of bounds.
    """
    base_type = _get_base_type(annotation)
    builtin_value = value
    if isinstance(builtin_value, np.ndarray | np.generic):
        builtin_value = builtin_value.tolist()
    if isinstance(builtin_value, os.PathLike):
        builtin_value = os.fspath(builtin_value)
    if get_origin(base_type) is tuple and not isinstance(builtin_value, list | tuple):
        builtin_value = (
            expand_range(name, builtin_value) if isinstance(builtin_value, range) else [builtin_value]
        )

    try:
        converted_value = msgspec.convert(builtin_value, annotation, strict=False)
    except msgspec.ValidationError as error:
        reason = format_validation_error(error).split(" - at ")[0]
        message = f"{name} cannot be {value!r}: {reason[0].lower()}{reason[1:]}"
        if get_origin(base_type) is Literal:
            message += f" (one of: {', '.join(map(str, get_args(base_type)))})"
        raise InputError(message) from None
    check_count_limit(name, converted_value)
    return converted_value


def check_known_settings(
    names: Iterable[str], known_names: Sequence[str], owner: str, *, hint_privacy: bool = True
) -> None:
    """Check that each name is a known setting, or an entry of a known table as in `preprocess/image`.

    Args:
        names: The names that the user gave.
        known_names: The valid settings.
        owner: The algorithm or command that has these settings.
        hint_privacy: Whether to explain an unknown privacy setting by saying that only bc has them.

    Raises:
        InputError: A name is unknown. The message suggests the closest known one.
    """
    known_tables = set(known_names) & set(get_tagged_settings(Tag.TABLE))
    for name in names:
        if name in known_names or name.partition("/")[0] in known_tables:
            continue
        if hint_privacy and name.startswith("privacy") and "privacy" not in known_names:
            raise InputError(f"{owner} has no setting {name!r}. Only bc supports differential privacy.")
        singular = name.removesuffix("s")
        intended_name = singular if singular in known_names else _SYNONYMS.get(name, name)
        hint = format_suggestion(intended_name, known_names)
        if not hint:
            hint = f" Its settings are: {', '.join(known_names)}."
        raise InputError(f"{owner} has no setting {name!r}.{hint}")


def normalize_overrides(
    overrides: Mapping[str, Any], known_names: Sequence[str], owner: str
) -> dict[str, Any]:
    """Check the names of the settings that a user gave, drop those that are None, and resolve the paths.

    Input paths become absolute, and `out` is moved out of a Ray job's temporary working directory.

    Raises:
        InputError: A name is not among the `known_names` of `owner`, or a path is not a string.
    """
    check_known_settings(overrides, known_names, owner)
    values = {name: value for name, value in overrides.items() if value is not None}
    for name in values.keys() & get_tagged_settings(Tag.INPUT_PATH):
        path = convert_setting(name, values[name], str)
        if name == "init_from" and path:
            path = os.fspath(job_paths.resolve_run_path(path))
        values[name] = resolve_input_path(path, Path.cwd())
    if "out" in values:
        values["out"] = job_paths.resolve_output_path(convert_setting("out", values["out"], str))
    return values


def _get_base_type(annotation: Any) -> Any:
    """Strip the bounds, tags and aliases from an annotation."""
    if isinstance(annotation, TypeAliasType):
        return _get_base_type(annotation.__value__)
    if get_origin(annotation) is Annotated:
        return _get_base_type(get_args(annotation)[0])
    return annotation
