"""Annotations for the fields of settings dataclasses: bounded types, and tags that classify a setting.

Bounds are validated before a run starts. A tag is attached with `Annotated`, as in
`hidden: Annotated[tuple[PositiveInt, ...], Tag.ARCHITECTURE] = (64, 64)`.
"""

import enum
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

from msgspec import Meta

PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
UnitInterval = Annotated[float, Meta(ge=0, le=1)]
OpenUnitInterval = Annotated[float, Meta(gt=0, lt=1)]

# The upper bound rejects infinity, and values that would overflow float32.
PositiveFloat = Annotated[float, Meta(gt=0, le=1e30)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e30)]

Code = Annotated[Any, "code"]
"""The type of a setting that holds a Python object, which users may also name as `file.py:name`."""


@dataclass(frozen=True)
class StoredDefault:
    """Marks a setting that format 1 lacks, as in `Annotated[bool, StoredDefault(False)] = True`.

    A stored config or policy without the setting gets `value`, which must reproduce how it was trained. Like
    a tag, it applies by name. The setting must not resolve to None, which `config.toml` would omit.
    """

    value: Any


def collect_stored_defaults(*settings_classes: type[Any]) -> dict[str, Any]:
    """Return the `StoredDefault` of each setting for which one of these classes, or a base, declares one."""
    defaults = {}
    for settings_class in settings_classes:
        for base in settings_class.__mro__:
            if not base.__module__.startswith("covey."):
                continue
            for name, annotation in get_type_hints(base, include_extras=True).items():
                for metadata in getattr(annotation, "__metadata__", ()):
                    if isinstance(metadata, StoredDefault):
                        defaults[name] = metadata.value
    return defaults


class Tag(enum.Flag):
    """The classes of settings. Combine several with `|`.

    Settings share one flat namespace, so a tag applies to the setting's name. It is declared once, on the
    field that introduces the setting, and holds for every settings class with a field of that name, including
    a user's. `covey.config.settings.get_tagged_settings` looks tags up.
    """

    LAUNCH = enum.auto()
    """Applies to one invocation. It does not affect learning, and `config.toml` omits it."""
    OPERATIONAL = enum.auto()
    """Does not affect learning, but `config.toml` records it."""
    CHANGEABLE = enum.auto()
    """May be overridden when a run is resumed. `OPERATIONAL` settings may be too, without this tag."""
    IGNORED_IN_RESUME_MATCH = enum.auto()
    """Is ignored when `resume=True` compares two experiments, as are the `OPERATIONAL` settings."""
    ALWAYS_STORED = enum.auto()
    """Appears in every `config.toml` that Covey writes for a training run."""
    ENV_KWARGS = enum.auto()
    """Holds keyword arguments for an env, which TOML may encode as a JSON string."""
    TABLE = enum.auto()
    """Maps pytree paths to entries, which may be user code."""
    INPUT_PATH = enum.auto()
    """Holds the path or URL of an input."""
    SPACE = enum.auto()
    """Describes a space, for a dataset without an env."""
    ONLINE_ONLY = enum.auto()
    """Applies only to algorithms that step envs."""
    ARCHITECTURE = enum.auto()
    """Determines what a policy's weights mean. `init_from` inherits it, and rejects another value."""
    POLICY_INPUT = enum.auto()
    """Selects or preprocesses observation leaves. `init_from` inherits it."""
