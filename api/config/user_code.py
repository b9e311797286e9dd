"""User code: algorithms, networks and table entries, given as objects, `file.py:name` or `module:name`.

Each object has a role, which is the key under which its name and fingerprint are stored: "algorithm", the
name of a `Code` setting such as "network", or a table setting and a path, as in "preprocess/image".
"""

import copyreg
import functools
import json
import logging
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import cloudpickle
from msgspec import Meta

from covey.config.fingerprint import are_fingerprints_comparable, compute_fingerprint
from covey.config.paths import resolve_relative_to
from covey.config.registry import find_algorithm, is_built_in
from covey.config.settings import get_tagged_settings
from covey.config.stored_config import StoredConfig, check_reference
from covey.core.errors import InputError, format_suggestion
from covey.core.imports import FILE_MODULE_PREFIX, import_user_module
from covey.core.setting_types import Code, Tag
from covey.learners import Algorithm
from covey.learners.learner import get_state_shapes
from covey.learners.networks import preprocessors

logger = logging.getLogger("covey")


class CodeReference(NamedTuple):
    """A user's object, with what a run stores about it."""

    value: Any
    name: str  # the reference that imports it, or a placeholder such as "<MyNetwork>" if there is none
    fingerprint: str


UserCode = dict[str, CodeReference]  # by role


def _reduce_meta(meta: Meta) -> tuple[Any, ...]:
    return functools.partial(Meta, **dict(meta.__rich_repr__())), ()


# A user's settings class is pickled by value for the workers, including the bounds in its annotations.
copyreg.pickle(Meta, _reduce_meta)


# Loading


def load_algorithm_class(algorithm: Any) -> type[Algorithm]:
    """Return the validated class for a built-in name, a reference to user code, or a class."""
    if not is_built_in(algorithm):
        algorithm = load_object("algorithm", algorithm)
    return find_algorithm(algorithm)


def collect_user_code(algorithm: Any, values: Mapping[str, Any]) -> tuple[type[Algorithm], UserCode]:
    """Load and fingerprint the user code of an experiment.

    Args:
        algorithm: A built-in name, a reference to user code, or a class.
        values: Settings by name. Those that hold no code are ignored.

    Returns:
        The algorithm's class, and the user code among the algorithm and its settings.

    Raises:
        InputError: A reference cannot be imported, or is only the placeholder of an object.
    """
    algorithm_class = load_algorithm_class(algorithm)
    user_code: UserCode = {}
    if not is_built_in(algorithm):
        user_code["algorithm"] = _make_code_reference("algorithm", algorithm)

    flat_values = flatten_code_entries(values)
    roles = [*get_code_settings(algorithm_class), *get_table_roles(flat_values)]
    references = {role: flat_values[role] for role in roles if flat_values.get(role) is not None}
    _check_no_placeholders(references)
    for role, reference in references.items():
        user_code[role] = _make_code_reference(role, reference)
    return algorithm_class, user_code


def load_object(role: str, reference: Any) -> Any:
    """Import the object that a `file.py:name` or `module:name` string names. Return other values unchanged.

    Raises:
        InputError: The string is malformed or a placeholder, or the object does not exist.
    """
    if not isinstance(reference, str):
        return reference
    _check_no_placeholders({role: reference})
    module_name, _, object_name = reference.rpartition(":")
    if not module_name or object_name.endswith(".py"):
        raise InputError(f"{role} must be an object, file.py:name or module:name, not {reference!r}")
    module = import_user_module(module_name)
    if not hasattr(module, object_name):
        raise InputError(
            f"{module_name} has no {object_name!r}.{format_suggestion(object_name, dir(module))}"
        )
    if module.__name__.startswith(FILE_MODULE_PREFIX):
        cloudpickle.register_pickle_by_value(module)  # a worker cannot import it by its generated name
    return getattr(module, object_name)


def get_stored_reference(
    config: Mapping[str, Any], role: str, quiet: bool, address: str | None = None
) -> Any:
    """Return the reference that a run's config holds for `role`, or None. Unless `quiet`, log its import.

    Raises:
        InputError: The code is missing, or is not safe to import, as for `check_reference`.
    """
    check_reference(config, role, address)
    reference = config.get(role)
    if not quiet and isinstance(reference, str) and (role == "env" or ":" in reference):
        print(f"Importing the {role} {reference}, which the run's config.toml names", file=sys.stderr)
    return reference


def check_storable(algorithm: Algorithm) -> None:
    """Check that a user's algorithm can be saved, so that it fails now and not at its first checkpoint.

    Raises:
        InputError: A setting is not JSON-serializable, or the state has no field `params`.
    """
    code_settings = {*get_code_settings(type(algorithm)), *get_tagged_settings(Tag.TABLE)}
    for name, value in vars(algorithm.settings).items():
        if name in code_settings:
            continue
        try:
            json.dumps(value)
        except TypeError:
            raise InputError(
                f"the setting {name} is a {type(value).__name__}, which a config cannot store. Use a "
                "JSON-serializable value, or annotate the setting as covey.learners.Code."
            ) from None
    if not hasattr(get_state_shapes(algorithm), "params"):
        raise InputError(f"{type(algorithm).__name__}.init must return a NamedTuple with the field params")


def _make_code_reference(role: str, reference: Any) -> CodeReference:
    value = load_object(role, reference)
    return CodeReference(value, format_reference(reference), compute_fingerprint(value))


# Roles


def get_code_settings(algorithm_class: type[Algorithm]) -> list[str]:
    """Return the names of the algorithm's settings that are annotated as `Code`."""
    annotations = get_type_hints(algorithm_class.Settings, include_extras=True)
    return [name for name, annotation in annotations.items() if annotation == Code]


def is_code_entry(entry: Any) -> bool:
    """Return whether an entry of a table setting is user code, as opposed to a built-in option."""
    if isinstance(entry, str):
        # A built-in preprocessor may have an argument, as in "embed:8".
        is_reference = ":" in entry and entry.partition(":")[0] not in preprocessors.PREPROCESSOR_NAMES
        return is_reference or is_object_placeholder(entry)
    is_function_pair = isinstance(entry, tuple) and all(map(callable, entry))
    return is_function_pair or callable(entry) or hasattr(entry, "init")


def flatten_code_entries(values: Mapping[str, Any]) -> dict[str, Any]:
    """Move the user code in table settings to the top level, under roles such as "preprocess/image"."""
    flat_values = dict(values)
    for table_name in get_tagged_settings(Tag.TABLE):
        table = values.get(table_name)
        if not isinstance(table, Mapping):
            continue
        flat_values[table_name] = {}
        for path, entry in table.items():
            if is_code_entry(entry):
                flat_values[f"{table_name}/{path}"] = entry
            else:
                flat_values[table_name][path] = entry
    return values.with_values(flat_values) if isinstance(values, StoredConfig) else flat_values


def merge_code_entries(values: Mapping[str, Any], values_by_role: Mapping[str, Any]) -> dict[str, Any]:
    """Write `values_by_role` into a copy of the settings `values`. This inverts `flatten_code_entries`."""
    merged_values = {name: value for name, value in values.items() if "/" not in name}
    for role, value in values_by_role.items():
        if "/" in role:
            table_name, _, path = role.partition("/")
            merged_values[table_name] = {**merged_values.get(table_name, {}), path: value}
        else:
            merged_values[role] = value
    return merged_values


def get_table_roles(names: Iterable[str]) -> list[str]:
    """Return those of `names` that are the roles of table entries."""
    return [name for name in names if "/" in name]


def get_code_objects(user_code: UserCode) -> dict[str, Any]:
    """Return the objects that belong in the algorithm's settings, by role."""
    return {role: reference.value for role, reference in user_code.items() if role != "algorithm"}


# Stored names and fingerprints


def get_fingerprints(user_code: UserCode) -> dict[str, str]:
    """Return the fingerprint of each object, by role."""
    return {role: reference.fingerprint for role, reference in user_code.items()}


def warn_if_code_changed(user_code: UserCode, stored_fingerprints: Mapping[str, Any], file_path: str) -> None:
    """Log a warning for each object whose fingerprint differs from that in the policy file `file_path`."""
    for role, fingerprint in get_fingerprints(user_code).items():
        stored_fingerprint = str(stored_fingerprints[role])
        if are_fingerprints_comparable(fingerprint, stored_fingerprint) and fingerprint != stored_fingerprint:
            logger.warning("The code of the %s has changed since %s was trained.", role, file_path)


def format_reference(reference: Any) -> str:
    """Return how a config stores user code: as a reference with an absolute path, or as a placeholder."""
    if isinstance(reference, str):
        return resolve_relative_to(reference, Path.cwd())
    return f"<{getattr(reference, '__name__', type(reference).__name__)}>"


def is_object_placeholder(reference: Any) -> bool:
    """Return whether `reference` is the placeholder of a Python object, which cannot be imported."""
    return isinstance(reference, str) and reference.startswith("<")


def format_missing_code_hint(roles: list[str]) -> str:
    """Return a sentence that tells the user how to pass the objects for these roles."""
    arguments = []
    for role in roles:
        setting_name, separator, path = role.partition("/")
        arguments.append(f"{setting_name}={{{path!r}: ...}}" if separator else f"{setting_name}=...")
    hint = f"Pass {', '.join(arguments)} again"
    if "/" in roles[0]:
        return f"{hint}."
    return f"{hint}, or --{roles[0]} FILE:NAME."


def _check_no_placeholders(references: Mapping[str, Any]) -> None:
    missing_roles = [role for role, reference in references.items() if is_object_placeholder(reference)]
    if missing_roles:
        details = " and ".join(
            f"{role} was passed as the Python object {references[role]}" for role in missing_roles
        )
        raise InputError(
            f"{details}, which config.toml cannot store. {format_missing_code_hint(missing_roles)}"
        )
