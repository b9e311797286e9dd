"""Explicit schemas for stored records, so that renaming a field never changes a file format.

Every NamedTuple or dataclass of Covey's that reaches a file declares its keys with `storage_keys`.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

_ATTRIBUTE = "__storage_keys__"


def storage_keys[T: type](*keys: str, **keys_by_field: str) -> Callable[[T], T]:
    """Declare the key under which each field of a NamedTuple or dataclass is stored.

    To rename a field, move its key from the positional arguments to a keyword:

        @storage_keys("params", epsilon_progress="settled")
        class State(NamedTuple):
            params: PyTree
            epsilon_progress: jax.Array

    Args:
        *keys: Stored keys that equal the names of their fields.
        **keys_by_field: The stored key of each other field.

    Raises:
        TypeError: The declaration does not give each field of the class exactly one distinct key.
    """
    declared = {key: key for key in keys} | keys_by_field

    def declare_keys(cls: T) -> T:
        field_names = _get_field_names(cls)
        has_all_fields = sorted([*keys, *keys_by_field]) == sorted(field_names)
        has_duplicate_keys = len(set(declared.values())) < len(declared)
        if not has_all_fields or has_duplicate_keys:
            raise TypeError(
                f"{cls.__name__} has the fields {field_names}, but declares the storage keys {declared}. "
                "Give each field one distinct key, and keep the key of a renamed field."
            )
        setattr(cls, _ATTRIBUTE, {name: declared[name] for name in field_names})
        return cls

    return declare_keys


def get_storage_keys(cls: type) -> Mapping[str, str] | None:
    """Return the stored key of each field of `cls`, in field order, or None if it declares none."""
    return getattr(cls, _ATTRIBUTE, None)


def to_record(value: Any) -> dict[str, Any]:
    """Return the fields of `value` under their storage keys. Nested values are not converted or copied."""
    return {key: getattr(value, name) for name, key in getattr(value, _ATTRIBUTE).items()}


def from_record[T](cls: type[T], record: Mapping[str, Any]) -> T:
    """Invert `to_record`. A field whose key is absent takes its default, and other keys are ignored."""
    return cls(**{name: record[key] for name, key in getattr(cls, _ATTRIBUTE).items() if key in record})


def _get_field_names(cls: Any) -> list[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._fields)
