"""How config.toml holds env arguments, which may be any Python objects.

An argument that neither TOML nor JSON can hold is stored as a placeholder, so that it is requested again.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tomli_w

from covey.core.credentials import find_redacted_paths, redact_value

# The key of a table in config.toml that names the type of each value which TOML reads as a similar type.
# The difference matters to an env: `(3, 3) != [3, 3]`, and a NumPy float64 promotes a float32 array.
ARGUMENT_TYPES_KEY = "argument_types"

_PLACEHOLDER_PREFIX = "<Python object of type "


def encode_arguments(arguments: Mapping[str, Any]) -> dict[str, Any] | str:
    """Return `arguments` as a TOML table, or as a JSON string if they hold None, which TOML cannot."""
    if _is_toml_representable(arguments):
        return dict(arguments)
    table = {
        name: value if _is_json_representable(value) else f"{_PLACEHOLDER_PREFIX}{type(value).__name__}>"
        for name, value in arguments.items()
    }
    return table if _is_toml_representable(table) else json.dumps(table)


def iterate_argument_types(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Yield the entries of `ARGUMENT_TYPES_KEY` for `value`, which is at the dotted `path`."""
    if isinstance(value, tuple):
        yield path, "tuple"
    elif isinstance(value, np.float64):
        yield path, "float64"
    if isinstance(value, dict | list | tuple):
        for key, entry in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iterate_argument_types(entry, f"{path}.{key}")


def restore_argument_types(value: Any, path: str, types_by_path: Mapping[str, Any]) -> Any:
    """Return a parsed `value` with the types that `iterate_argument_types` recorded."""
    if isinstance(value, dict):
        return {key: restore_argument_types(value[key], f"{path}.{key}", types_by_path) for key in value}
    if isinstance(value, list):
        items = [
            restore_argument_types(item, f"{path}.{index}", types_by_path) for index, item in enumerate(value)
        ]
        return tuple(items) if types_by_path.get(path) == "tuple" else items
    return np.float64(value) if isinstance(value, float) and types_by_path.get(path) == "float64" else value


def find_placeholder_names(arguments: Mapping[str, Any]) -> list[str]:
    """Return the names of the stored arguments that were Python objects."""
    return [
        name
        for name, value in arguments.items()
        if isinstance(value, str) and value.startswith(_PLACEHOLDER_PREFIX)
    ]


def are_arguments_storable(arguments: Mapping[str, Any]) -> bool:
    """Return whether config.toml can hold all of `arguments`: none is a Python object or has a credential."""
    has_credentials = bool(find_redacted_paths(redact_value(arguments), ""))
    return not has_credentials and (_is_toml_representable(arguments) or _is_json_representable(arguments))


def _is_toml_representable(table: Mapping[str, Any]) -> bool:
    try:
        tomli_w.dumps(table)
    except TypeError:
        return False
    return True


def _is_json_representable(value: Any) -> bool:
    """Return whether JSON preserves `value`. It would convert keys of other types to strings."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json_representable(entry) for key, entry in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json_representable, value))
    return value is None or isinstance(value, str | int | float)
