"""Copying an action mask from a method, a property or an attribute of an env into its `info`."""

import functools
import types
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from covey.envs.base.action_mask import AUTO_MASK, MASK_KEY, NO_MASK, get_info_key
from covey.envs.base.constructor_arguments import get_constructor_signature
from covey.envs.base.multi_agent import is_multi_agent
from covey.envs.base.wrapper_inspection import get_env_layers

_SB3_ATTRIBUTE_NAME = "action_masks"  # the convention of Stable-Baselines3


def wrap_action_masks(env: Any, mask_name: str) -> Any:
    """Wrap `env` so that an `info` without the mask `mask_name` gets it from the env's attribute, if any."""
    key = MASK_KEY if mask_name == AUTO_MASK else get_info_key(mask_name)
    if mask_name == NO_MASK or not key.isidentifier() or is_multi_agent(env):
        return env
    if isinstance(env, VectorEnv):
        return _VectorMaskToInfo(env, key)
    return _MaskToInfo(env, key) if isinstance(env, gymnasium.Env) else env


class _MaskToInfo(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, key: str) -> None:
        super().__init__(env)
        self._key = key

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        if not (isinstance(result, tuple) and len(result) == 2):
            return result  # which the caller reports
        return result[0], self._add_mask(result[1])

    def step(self, action: Any) -> Any:
        *results, info = self.env.step(action)
        return *results, self._add_mask(info)

    def _add_mask(self, info: Any) -> Any:
        if isinstance(info, dict) and self._key in info:
            return info
        mask = _read_mask(self.env, self._key)
        return info if mask is None else {self._key: mask, **(info or {})}


class _VectorMaskToInfo(VectorWrapper):
    def __init__(self, env: VectorEnv, key: str) -> None:
        super().__init__(env)
        self._key = key

    def reset(self, **kwargs: Any) -> Any:
        obs, info = self.env.reset(**kwargs)
        return obs, self._add_masks(info)

    def step(self, actions: Any) -> Any:
        *results, info = self.env.step(actions)
        return *results, self._add_masks(info)

    def _add_masks(self, info: Any) -> Any:
        is_list = isinstance(info, list)
        if self._key in (info[0] if is_list else info or {}):
            return info
        masks = _read_mask(self.env, self._key)
        if masks is None:
            masks = _read_sub_env_masks(self.env.unwrapped, self._key)
        if masks is None:
            return info
        if is_list:
            return [{self._key: mask, **env_info} for mask, env_info in zip(masks, info, strict=True)]
        return {self._key: list(masks), **(info or {})}


def _read_mask(env: Any, key: str) -> Any:
    """Return the mask of the outermost layer that has one, or None."""
    for name in _get_attribute_names(key):
        for layer in get_env_layers(env):
            # The class is searched first, so that an AttributeError inside a property is not hidden.
            value = getattr(layer, name) if hasattr(type(layer), name) else getattr(layer, name, None)
            if callable(value):
                value = value() if name == _SB3_ATTRIBUTE_NAME or _takes_no_argument(value) else None
            if value is not None and not np.isscalar(value):  # a scalar is an option of the same name
                return value
    return None


def _read_sub_env_masks(env: VectorEnv, key: str) -> Any:
    masks: Any = [None]
    if isinstance(env, SyncVectorEnv):
        masks = [_read_mask(sub_env, key) for sub_env in env.envs]
    elif isinstance(env, AsyncVectorEnv):
        for name in _get_attribute_names(key):
            if all(env.call("has_wrapper_attr", name)):
                masks = env.call(name)
                break
    return None if masks[0] is None else masks


def _get_attribute_names(key: str) -> tuple[str, ...]:
    return (_SB3_ATTRIBUTE_NAME, MASK_KEY) if key == MASK_KEY else (key,)


def _takes_no_argument(function: Callable[..., Any]) -> bool:
    if isinstance(function, types.MethodType):
        return _accepts_argument_count(function.__func__, 1)
    return _accepts_argument_count(function, 0)


@functools.lru_cache(maxsize=64)  # it runs at each step, and reading a signature takes about 80 µs
def _accepts_argument_count(function: Callable[..., Any], argument_count: int) -> bool:
    try:
        get_constructor_signature(function).bind(*[None] * argument_count)
    except TypeError:
        return False
    return True
