"""The adapter for gymnax's envs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from covey.core.errors import InputError, format_suggestion
from covey.core.pytree import PyTree
from covey.envs.adapters.base import JaxEnvAdapter
from covey.envs.jax_envs.base import JaxEnv, Step


class Gymnax(JaxEnvAdapter):
    """A gymnax env as a `JaxEnv`, with `params` or else the env's default parameters."""

    def __init__(self, env: Any, params: Any = None) -> None:
        from gymnax.environments.spaces import gymnax_space_to_gym_space

        self._env = env.with_transition_gradients() if env.supports_transition_gradients else env
        self._params = env.default_params if params is None else params
        self.observation_space = gymnax_space_to_gym_space(env.observation_space(self._params))
        self.action_space = gymnax_space_to_gym_space(env.action_space(self._params))

    def reset_wrapped_env(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        obs, state = self._env.reset_env(key, self._params)
        return state, obs

    def step(self, state: PyTree, action: PyTree, key: jax.Array) -> Step:
        obs, next_state, reward, terminated, info = self._env.step_env(key, state, action, self._params)
        truncated = self._env.is_truncated(next_state, self._params)
        return Step(next_state, obs, jnp.squeeze(reward), jnp.squeeze(terminated), truncated, info)


def list_gymnax_constructors() -> dict[str, Callable[..., JaxEnv]]:
    """Return a constructor for each registered gymnax env, by name."""
    import gymnax

    return {name: functools.partial(_make_env, name) for name in gymnax.registered_envs}


def _make_env(name: str, /, **kwargs: Any) -> Gymnax:
    """Make an env. Each keyword overrides one of its parameters, or else goes to its constructor."""
    import gymnax

    _, default_params = gymnax.make(name)
    param_names = [field.name for field in dataclasses.fields(default_params)]
    param_overrides = {key: value for key, value in kwargs.items() if key in param_names}
    constructor_kwargs = {key: value for key, value in kwargs.items() if key not in param_names}
    try:
        env, params = gymnax.make(name, **constructor_kwargs)
    except TypeError as error:
        suggestion = format_suggestion(min(constructor_kwargs), param_names)
        hint = suggestion or f" Its parameters are: {', '.join(param_names)}."
        raise InputError(f"env_kwargs are invalid for gymnax/{name}: {error}.{hint}") from None
    return Gymnax(env, params.replace(**param_overrides))
