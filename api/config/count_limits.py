"""Upper limits of the settings that count things, far above any useful value.

They apply before any work, to every command. Sizes below them are checked against the available memory.
"""

from typing import Any

from covey.core.errors import InputError

_MAX_RANGE_LENGTH = 2**16
_MAX_AXIS_SIZE = 2**31 - 1  # JAX indexes with int32
_LIMITS_BY_SETTING = {
    "batch_size": _MAX_AXIS_SIZE,
    "carry_size": _MAX_AXIS_SIZE,
    "episode_rows": _MAX_AXIS_SIZE,
    "episodes": 10**7,
    "epochs": 10**5,
    "eval_episodes": 10**7,
    "hidden": _MAX_AXIS_SIZE,
    "horizon": 10**6,
    "islands": 10**5,
    "learner_hosts": 10**4,
    "n_step": 10**4,
    "repeat": 10**6,
    "walkers": 10**7,
}


def check_count_limit(name: str, value: Any) -> None:
    """Raise an `InputError` if `value`, or an item of it, exceeds the limit of the setting `name`."""
    limit = _LIMITS_BY_SETTING.get(name)
    if limit is None:
        return
    for count in value if isinstance(value, tuple) else [value]:
        if isinstance(count, int) and count > limit:
            raise InputError(f"{name} cannot be {count:,}: the limit is {limit:,}")


def expand_range(name: str, values: range) -> list[int]:
    """Return the items of a range that was given for the setting `name`, such as `seeds`.

    Raises:
        InputError: It has more than `_MAX_RANGE_LENGTH` items.
    """
    if values[_MAX_RANGE_LENGTH:]:  # len() overflows for a huge range
        raise InputError(
            f"{name} cannot range from {values[0]:,} to {values[-1]:,}: "
            f"the limit is {_MAX_RANGE_LENGTH:,} values"
        )
    return list(values)
