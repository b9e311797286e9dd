"""Inspecting a Gymnasium env and its wrappers."""

import zlib
from collections import deque
from typing import Any

import numpy as np
from gymnasium import Env, Wrapper
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit

from covey.envs.base.multi_agent import PettingZooAdapter

_CHECKSUM_SAMPLE_SIZE = 4096  # array entries
_LIBRARY_MODULE_PREFIXES = ("gymnasium.", "ale_py.", "pettingzoo.")


def get_inner_env(layer: Any) -> Any:
    """Return the env inside a wrapper, or inside an env that holds exactly one other env. Otherwise None."""
    if isinstance(layer, Wrapper | VectorWrapper):
        return layer.env
    held_envs = [value for value in vars(layer).values() if isinstance(value, Env | VectorEnv)]
    return held_envs[0] if len(held_envs) == 1 else None


def split_wrappers(env: Any) -> tuple[list[Any], Any]:
    """Return the layers that have an inner env, from the innermost to the outermost, and the base env."""
    wrappers: list[Any] = []
    while (inner_env := get_inner_env(env)) is not None and inner_env not in (env, *wrappers):
        wrappers.insert(0, env)
        env = inner_env
    return wrappers, env


def get_time_limit(env: Any) -> int | None:
    """Return the declared limit on the steps of an episode, or None if there is none."""
    base_env = env.unwrapped
    limits = [layer._max_episode_steps for layer in get_env_layers(env) if isinstance(layer, TimeLimit)]
    if limits:
        return min(limits)
    if isinstance(base_env, SyncVectorEnv | AsyncVectorEnv):
        if not all(base_env.call("has_wrapper_attr", "_max_episode_steps")):
            return None
        return max(base_env.call("_max_episode_steps"))
    # A spec is not enough for a single env, which keeps its spec when its `TimeLimit` is removed.
    is_vector_with_spec = isinstance(base_env, VectorEnv) and base_env.spec is not None
    return base_env.spec.max_episode_steps if is_vector_with_spec else None


def get_env_layers(env: Any) -> list[Any]:
    """Return the env's wrappers from the outermost to the innermost, followed by the unwrapped env."""
    if isinstance(env, PettingZooAdapter):
        return [env, env.parallel_env.unwrapped]
    if env is env.unwrapped:
        return [env]
    return [env, *get_env_layers(env.env)]


def fingerprint_attributes(env: Any) -> dict[str, str]:
    """Fingerprint the plain attributes of the env's non-library layers, so that changes can be detected.

    Snapshots store the result under the keys `ClassName.attribute`. A wrapper of Covey's that has mutable
    attributes therefore declares their stored names in the class attribute `_STORED_ATTRIBUTE_NAMES`.
    """
    fingerprints = {}
    for layer in get_env_layers(env):
        cls = type(layer)
        if cls is PettingZooAdapter or cls.__module__.startswith(_LIBRARY_MODULE_PREFIXES):
            continue
        stored_names = getattr(cls, "_STORED_ATTRIBUTE_NAMES", {})
        for name, value in vars(layer).items():
            fingerprint = _fingerprint_value(value)
            if fingerprint is not None:
                fingerprints[f"{cls.__name__}.{stored_names.get(name, name)}"] = fingerprint
    return fingerprints


def _fingerprint_value(value: Any) -> str | None:
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return None
        stride = max(value.size // _CHECKSUM_SAMPLE_SIZE, 1)  # an env may hold a whole dataset
        return str(zlib.crc32(value.flat[::stride].tobytes()))
    if isinstance(value, list | dict | set | deque):
        return str(len(value))
    if isinstance(value, int | float | str | np.generic):
        return str(value)
    return None
