"""Recognizing a user's own wrapper as a normalizer, from how copies of it respond to synthetic values."""

import contextlib
import copy
import enum
import re
from types import MethodType
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np
from gymnasium.vector import VectorEnv, VectorObservationWrapper, VectorRewardWrapper

from covey.core.pytree import PyTree
from covey.envs.adapters.function_state import (
    WRITES_STATE,
    copy_with_state,
    is_user_function,
    iterate_state_names,
)
from covey.envs.base.seeding import preserve_global_rng
from covey.envs.base.wrapper_inspection import get_env_layers

_NORMALIZER_CLASS_PATTERN = re.compile(
    r"Normali[sz]|Norm(?![a-z])|Standardi[sz]|Whiten|ZFilter|ZScore|Running"
)
_VARIANCE_NAME_PATTERN = re.compile(
    r"(^|_)(rms|vars?|variances?|stds?|stddev|sigma|m2|sq|sumsq|squares?)(_|$)"
)
_STATISTIC_NAME_PATTERN = re.compile(
    r"(^|_)(means?|mu|avg|average|min|max|lo|hi|low|high|stats|statistics|scaler|running|history)(_|$)"
)
_TRANSFORM_METHOD_NAMES = ("observation", "observations", "reward", "rewards")
_UNRELATED_ATTRIBUTES = ("env", "_saved_kwargs")
_HISTORY_STEP_COUNT = 128
_LAST_EPISODE_STEP_COUNT = 8
_TOLERANCE = 1e-2


class _Units(NamedTuple):
    """The distribution of the synthetic values."""

    scale: float
    offset: float = 0.0


# A normalizer's output is the same for both units of a pair. The scales are large enough that an epsilon and
# the initial statistics have no effect.
_UNIT_PAIRS = (
    (_Units(2.0**10), _Units(2.0**20)),
    (_Units(2.0**10), _Units(2.0**10, offset=2.0**14)),
    (_Units(2.0**40), _Units(2.0**50)),  # for shared statistics, which other copies of the env have filled
)


class Quantity(enum.StrEnum):
    """What a wrapper can normalize."""

    OBSERVATION = "observations"
    REWARD = "rewards"

    @property
    def result_index(self) -> int:
        """The quantity's index in the result of `step`."""
        return 0 if self is Quantity.OBSERVATION else 1


class EnvProxy:
    """Forwards every attribute that a subclass does not define to `inner_env`."""

    def __init__(self, inner_env: Any) -> None:
        self.inner_env = inner_env

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner_env, name)


def detect_normalized_quantities(wrapper: Any) -> set[Quantity]:
    """Return the quantities whose output depends on earlier episodes, but not on the scale or the offset.

    Statistics of the current episode alone are part of the task, and are the same in evaluation. Neither the
    wrapper nor the env inside it is changed.
    """
    if not _may_keep_statistics(wrapper):
        return set()
    quantities = set()
    # It may be impossible to copy, or need a real env's `info`.
    with contextlib.suppress(Exception), preserve_global_rng(), np.errstate(all="ignore"):
        for units, other_units in _UNIT_PAIRS:
            results = [
                _run_copy(wrapper, units, units),
                _run_copy(wrapper, other_units, other_units),
                _run_copy(wrapper, other_units, units),
            ]
            for quantity in Quantity:
                leaves = [jax.tree.leaves(result[quantity.result_index]) for result in results]
                for reference, converted, mixed in zip(*leaves):
                    if _are_close(reference, converted) and not _are_close(reference, mixed):
                        quantities.add(quantity)
    return quantities


class _SyntheticEnv(EnvProxy):
    """Returns Gaussian observations and rewards in `units`, and never ends an episode."""

    units = _Units(1.0)

    def __init__(self, inner_env: Any) -> None:
        super().__init__(inner_env)
        self._rng = np.random.default_rng(0)
        self._example_obs = copy.deepcopy(inner_env.observation_space).sample()
        self._batch_shape = (inner_env.num_envs,) if isinstance(inner_env, VectorEnv) else ()

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        return self._sample_observation(), {}

    def step(self, action: Any) -> Any:
        flags = np.zeros(self._batch_shape, bool)[()]
        return self._sample_observation(), self._sample_values(self._batch_shape), flags, flags, {}

    def _sample_observation(self) -> PyTree:
        return jax.tree.map(lambda leaf: self._sample_values(np.shape(leaf)), self._example_obs)

    def _sample_values(self, shape: tuple[int, ...]) -> Any:
        return self.units.offset + self.units.scale * self._rng.normal(size=shape)


def _run_copy(wrapper: Any, history_units: _Units, last_units: _Units) -> Any:
    """Run a copy of `wrapper` for two episodes of a synthetic env, and return the result of the last step."""
    synthetic_env = _SyntheticEnv(wrapper.env)
    replacements = {id(layer): synthetic_env for layer in get_env_layers(wrapper.env)}
    wrapper_copy = copy.deepcopy(wrapper, replacements)
    for name, value in vars(wrapper).items():
        vars(wrapper_copy)[name] = copy_with_state(value, replacements)
    for name in {"step", "reset", *_TRANSFORM_METHOD_NAMES} - vars(wrapper).keys():
        if is_user_function(method := getattr(type(wrapper), name, None)):
            setattr(wrapper_copy, name, MethodType(copy_with_state(method, replacements), wrapper_copy))
    action_space = copy.deepcopy(wrapper.action_space)
    action_space.seed(0)
    action = action_space.sample()
    for units, step_count in ((history_units, _HISTORY_STEP_COUNT), (last_units, _LAST_EPISODE_STEP_COUNT)):
        synthetic_env.units = units
        wrapper_copy.reset()
        for _ in range(step_count):
            result = wrapper_copy.step(action)
    return result


def _may_keep_statistics(wrapper: Any) -> bool:
    """Judge a wrapper by its names, so that others, which may have side effects, get no synthetic steps."""
    if _NORMALIZER_CLASS_PATTERN.search(type(wrapper).__name__):
        return True
    attributes = {name: value for name, value in vars(wrapper).items() if name not in _UNRELATED_ATTRIBUTES}
    names = [*attributes, *vars(type(wrapper))]
    visited_ids: set[int] = set()
    for value in attributes.values():
        names.extend(iterate_state_names(value, visited_ids))
    for method_name in _TRANSFORM_METHOD_NAMES:  # it may use a global, but any method assigns attributes
        method_names = iterate_state_names(getattr(type(wrapper), method_name, None), visited_ids)
        names.extend(name for name in method_names if name != WRITES_STATE)
    words = "_".join(name.lower() for name in names if isinstance(name, str))
    if _VARIANCE_NAME_PATTERN.search(words):
        return True
    # A wrapper of images often has a `max_pool` or a `history`, and is slow to test.
    is_image = len(wrapper.env.observation_space.shape or ()) > 1 + isinstance(wrapper, VectorEnv)
    is_transform = isinstance(wrapper, gymnasium.RewardWrapper | VectorRewardWrapper) or (
        isinstance(wrapper, gymnasium.ObservationWrapper | VectorObservationWrapper) and not is_image
    )
    return is_transform and bool(_STATISTIC_NAME_PATTERN.search(words))


def _are_close(first: Any, second: Any) -> bool:
    return bool(np.abs(np.subtract(first, second, dtype=float)).max() <= _TOLERANCE * np.abs(first).max())
