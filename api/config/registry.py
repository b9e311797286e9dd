"""The registry of built-in algorithms, and validation of users' algorithm classes."""

import inspect
from typing import Any

from gymnasium import Space

from covey.core.errors import InputError, format_suggestion
from covey.learners import APG, BC, DQN, IMPALA, IQL, PPO, SAC, Algorithm

# The names are stored in config.toml and in policy files.
ALGORITHMS: dict[str, type[Algorithm]] = {
    "ppo": PPO,
    "impala": IMPALA,
    "dqn": DQN,
    "sac": SAC,
    "apg": APG,
    "bc": BC,
    "iql": IQL,
}
_NAMES_BY_CLASS = {algorithm_class: name for name, algorithm_class in ALGORITHMS.items()}


def is_built_in(algorithm: Any) -> bool:
    """Return whether `algorithm` is a built-in class, or a plain name, which may be misspelled.

    References to user code (`file.py:name`, `module:name`) and placeholders (`<Name>`) are not plain names.
    """
    if isinstance(algorithm, str):
        return ":" not in algorithm and not algorithm.startswith("<")
    return algorithm in ALGORITHMS.values()


def find_algorithm(algorithm: Any) -> type[Algorithm]:
    """Look up a built-in algorithm by name, or validate an algorithm class and return it.

    Raises:
        InputError: The name is unknown, or the class or its `Settings` are not well formed.
    """
    if isinstance(algorithm, str):
        if algorithm.lower() not in ALGORITHMS:
            hint = format_suggestion(algorithm, ALGORITHMS)
            if not hint:
                hint = f" The algorithms are: {', '.join(ALGORITHMS)}."
            raise InputError(f"unknown algorithm {algorithm!r}.{hint}")
        return ALGORITHMS[algorithm.lower()]

    if not (isinstance(algorithm, type) and issubclass(algorithm, Algorithm)):
        raise InputError(
            f"an algorithm must be a name or a subclass of covey.learners.Algorithm, not {algorithm!r}"
        )
    if inspect.isabstract(algorithm):
        missing_methods = ", ".join(sorted(algorithm.__abstractmethods__))
        raise InputError(f"{algorithm.__name__} must define {missing_methods}")
    _check_settings_class(algorithm)
    return algorithm


def get_declared_settings(settings_class: type[Any]) -> set[str]:
    """Return the fields that the class itself annotates, without those that it only inherits."""
    return set(inspect.get_annotations(settings_class))


def get_algorithm_name(algorithm_class: type[Algorithm]) -> str:
    """Return the registered name of a built-in algorithm, or the class name of a user's."""
    return _NAMES_BY_CLASS.get(algorithm_class, algorithm_class.__name__)


def get_base_algorithm_name(algorithm_class: type[Algorithm]) -> str:
    """Return the name of the nearest built-in base class, whose presets apply, or "" if there is none."""
    for base in algorithm_class.__mro__:
        if base in _NAMES_BY_CLASS:
            return _NAMES_BY_CLASS[base]
    return ""


def check_action_space(algorithm_class: type[Algorithm], action_space: Space) -> None:
    """Raise an `InputError` that lists the alternatives, unless the algorithm supports `action_space`."""
    if algorithm_class.fits(action_space):
        return
    alternatives = [
        name
        for name, candidate in ALGORITHMS.items()
        if candidate.fits(action_space) and candidate.is_offline == algorithm_class.is_offline
    ]
    raise InputError(
        f"{get_algorithm_name(algorithm_class)} needs {algorithm_class.action_space_requirement}, but the "
        f"action space is {action_space}. These algorithms support it: {', '.join(alternatives)}."
    )


def _check_settings_class(algorithm_class: type[Algorithm]) -> None:
    settings_class = algorithm_class.Settings
    if "__dataclass_fields__" not in vars(settings_class):
        raise InputError(
            f"the Settings of {algorithm_class.__name__} need the decorator @dataclass(frozen=True)"
        )
    # A dataclass ignores a new default for an inherited field unless the field is annotated again.
    assigned_fields = vars(settings_class).keys() & settings_class.__dataclass_fields__
    if unannotated_fields := assigned_fields - get_declared_settings(settings_class):
        raise InputError(
            f"{min(unannotated_fields)} in the Settings of {algorithm_class.__name__} needs a type "
            "annotation, or its value is ignored"
        )
