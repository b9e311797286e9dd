"""Finding and bypassing the wrappers that normalize observations or rewards by running statistics.

Such statistics belong to one copy of the env, and would be missing from a saved policy and from evaluation.
"""

import copy
import functools
import inspect
import re
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from covey.envs.adapters.custom_normalizers import EnvProxy, Quantity, detect_normalized_quantities
from covey.envs.base.wrapper_inspection import get_inner_env, split_wrappers

_QUANTITIES_BY_CLASS = {
    wrappers.NormalizeObservation: Quantity.OBSERVATION,
    wrappers.NormalizeReward: Quantity.REWARD,
    wrappers.vector.NormalizeObservation: Quantity.OBSERVATION,
    wrappers.vector.NormalizeReward: Quantity.REWARD,
}
# These only apply the user's function `func`, which may keep statistics.
FUNCTION_WRAPPER_CLASSES = (
    wrappers.TransformObservation,
    wrappers.TransformReward,
    wrappers.vector.TransformObservation,
    wrappers.vector.TransformReward,
)
_WRAPPER_NAME = re.compile(r"<(\w+)(?=<\w+[< ])")  # in `str(env)`
_STATISTICS_ATTRIBUTES = ("obs_rms", "return_rms")
_BYPASSED_ATTRIBUTE = "_covey_bypassed_quantities"
# These derive their space or their buffers from the inner env's space, and record their arguments.
_RECONSTRUCTIBLE_CLASSES = (
    wrappers.DelayObservation,
    wrappers.FlattenObservation,
    wrappers.FrameStackObservation,
    wrappers.MaxAndSkipObservation,
    wrappers.ReshapeObservation,
    wrappers.TimeAwareObservation,
)


class Normalizer(NamedTuple):
    """A wrapper's class name, and what it normalizes."""

    name: str
    quantity: Quantity


def get_normalized_quantities(wrapper: Any) -> set[Quantity]:
    """Return what one wrapper normalizes by running statistics, or did before it was bypassed."""
    if _BYPASSED_ATTRIBUTE in vars(wrapper):
        return set(map(Quantity, vars(wrapper)[_BYPASSED_ATTRIBUTE]))
    quantities = {quantity for cls, quantity in _QUANTITIES_BY_CLASS.items() if isinstance(wrapper, cls)}
    if not _may_run_user_code(type(wrapper)) or not isinstance(
        wrapper, gymnasium.Wrapper | gymnasium.vector.VectorWrapper
    ):
        return quantities
    return quantities | detect_normalized_quantities(wrapper)


def find_normalizers(env: Any) -> tuple[Normalizer, ...]:
    """Return the distinct normalizers among the wrappers of `env` and of its sub-envs."""
    layers, base_env = split_wrappers(env)
    normalizers = [
        Normalizer(type(wrapper).__name__, quantity)
        for wrapper in layers
        for quantity in sorted(get_normalized_quantities(wrapper))
    ]
    return tuple(dict.fromkeys([*find_sub_env_normalizers(base_env), *normalizers]))


def find_sub_env_normalizers(base_env: Any) -> list[Normalizer]:
    """Return the normalizers inside an unwrapped vector env."""
    if isinstance(base_env, SyncVectorEnv):
        return [normalizer for sub_env in base_env.envs for normalizer in find_normalizers(sub_env)]
    if _may_have_normalizers_in_subprocesses(base_env):
        # A further copy of the env may fail to get a port or a device.
        with suppress(OSError), closing(base_env.env_fns[0]()) as sub_env:
            return list(find_normalizers(sub_env))
    return []


def bypass_normalizers(env: Any) -> bool:
    """Make every normalizer in `env` return the raw values of the env inside it.

    The wrappers stay in the stack, so that other code still finds their attributes.

    Returns:
        Whether observations were normalized, in which case the observation space may have changed.
    """
    layers, base_env = split_wrappers(env)
    has_new_space = _bypass_in_sub_envs(base_env)
    for wrapper in layers:
        if _BYPASSED_ATTRIBUTE in vars(wrapper):
            continue
        quantities = get_normalized_quantities(wrapper)
        if quantities:
            _bypass_wrapper(wrapper, quantities)
        if Quantity.OBSERVATION in quantities:
            has_new_space = True
        elif has_new_space:
            _update_observation_space(wrapper)
    return has_new_space


def _bypass_wrapper(wrapper: Any, quantities: set[Quantity]) -> None:
    setattr(wrapper, _BYPASSED_ATTRIBUTE, tuple(sorted(map(str, quantities))))
    if Quantity.OBSERVATION in quantities:
        wrapper.observation_space = wrapper.env.observation_space
        if isinstance(wrapper, gymnasium.vector.VectorWrapper):
            wrapper.single_observation_space = wrapper.env.single_observation_space
    for name in ("step", "reset"):
        if type(wrapper) in (*_QUANTITIES_BY_CLASS, *FUNCTION_WRAPPER_CLASSES):
            setattr(wrapper, name, functools.partial(_call_inner_env, wrapper, name))
        else:  # a user's class may do more than normalize, so it still runs
            setattr(wrapper, name, functools.partial(_call_with_raw_values, wrapper, name))


def _call_inner_env(wrapper: Any, method_name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(wrapper.env, method_name)(*args, **kwargs)


def _call_with_raw_values(wrapper: Any, method_name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the wrapper's own method, and replace the normalized values in its result by the inner env's."""
    recorder = wrapper.env = _RawValueRecorder(wrapper.env)
    try:
        result = list(getattr(type(wrapper), method_name)(wrapper, *args, **kwargs))
    finally:
        wrapper.env = recorder.inner_env
    quantities = vars(wrapper)[_BYPASSED_ATTRIBUTE]
    if Quantity.OBSERVATION in quantities:
        result[0] = recorder.raw_obs
    if Quantity.REWARD in quantities and method_name == "step":
        result[1] = recorder.raw_reward
    return tuple(result)


class _RawValueRecorder(EnvProxy):
    """Copies the last observation and sums the rewards, before a wrapper can change them in place."""

    raw_obs: Any = None
    raw_reward: Any = 0.0

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        result = self.inner_env.reset(*args, **kwargs)
        self.raw_obs = copy.deepcopy(result[0])
        return result

    def step(self, action: Any) -> Any:
        result = self.inner_env.step(action)
        self.raw_obs = copy.deepcopy(result[0])
        self.raw_reward = self.raw_reward + np.asarray(result[1], float)
        return result


def _update_observation_space(wrapper: Any) -> None:
    """Adapt a wrapper that was constructed around float32 observations to the raw ones."""
    if type(wrapper) in _RECONSTRUCTIBLE_CLASSES:
        type(wrapper).__init__(wrapper, wrapper.env, **wrapper._saved_kwargs)
        return
    space = wrapper.observation_space
    declares_float32 = (
        isinstance(wrapper, gymnasium.Env) and isinstance(space, Box) and space.dtype == np.float32
    )
    if declares_float32 and get_inner_env(wrapper).observation_space.dtype == np.float64:
        wrapper.observation_space = Box(-np.inf, np.inf, space.shape, np.float64)


def _bypass_in_sub_envs(base_env: Any) -> bool:
    """Apply `bypass_normalizers` to each sub-env, and initialize the vector env again for the new spaces."""
    if isinstance(base_env, SyncVectorEnv):
        has_new_space = any(list(map(bypass_normalizers, base_env.envs)))
        if has_new_space:
            env_getters = [lambda sub_env=sub_env: sub_env for sub_env in base_env.envs]
            _reinitialize(base_env, SyncVectorEnv, env_getters)
        return has_new_space
    if not find_sub_env_normalizers(base_env):
        return False
    base_env.close()
    base_env.closed = False
    constructors = [functools.partial(_make_bypassed_env, make_env) for make_env in base_env.env_fns]
    _reinitialize(base_env, AsyncVectorEnv, constructors)
    return True


def _reinitialize(base_env: Any, vector_class: Any, env_constructors: list[Any]) -> None:
    original_constructors = base_env.env_fns
    # Both classes store each argument under its own name.
    _, *option_names = inspect.signature(vector_class).parameters
    vector_class.__init__(
        base_env, env_constructors, **{name: getattr(base_env, name) for name in option_names}
    )
    base_env.env_fns = original_constructors


def _make_bypassed_env(make_env: Callable[[], gymnasium.Env]) -> gymnasium.Env:
    env = make_env()
    bypass_normalizers(env)
    return env


def _may_run_user_code(wrapper_class: type) -> bool:
    is_library_class = wrapper_class.__module__.startswith(("gymnasium.", "covey."))
    return wrapper_class in FUNCTION_WRAPPER_CLASSES or not is_library_class


def _may_have_normalizers_in_subprocesses(base_env: Any) -> bool:
    if not isinstance(base_env, AsyncVectorEnv):
        return False
    names = _WRAPPER_NAME.findall(base_env.call("__str__")[0])
    if any(not hasattr(wrappers, name) or _may_run_user_code(getattr(wrappers, name)) for name in names):
        return True
    return any(any(base_env.call("has_wrapper_attr", name)) for name in _STATISTICS_ATTRIBUTES)
