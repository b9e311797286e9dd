"""Adapters for the envs of Brax and MuJoCo Playground, whose states have the same fields."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces

from covey.core.errors import InputError
from covey.core.pytree import PyTree
from covey.envs.adapters.base import JaxEnvAdapter
from covey.envs.jax_envs.base import JaxEnv, Step

# These reuse one initial state for every episode, or do not distinguish termination from truncation.
_TRAINING_WRAPPER_NAMES = ("AutoResetWrapper", "BraxAutoResetWrapper", "EpisodeWrapper", "VmapWrapper")


class Brax(JaxEnvAdapter):
    """A Brax env as a `JaxEnv`.

    Args:
        env: A Brax env without training wrappers.
        max_episode_steps: The time limit, in steps of the adapter.
        action_repeat: The number of steps of `env` in one step of the adapter.

    Raises:
        InputError: `env` has a training wrapper.
    """

    def __init__(self, env: Any, max_episode_steps: int | None = 1000, action_repeat: int = 1) -> None:
        _check_no_training_wrappers(env)
        self.max_episode_steps = max_episode_steps
        self._env = env
        self._action_repeat = action_repeat
        self._jit_env_methods()
        self.action_space = spaces.Box(-1, 1, (env.action_size,))
        _, obs_shapes = jax.eval_shape(self.reset_wrapped_env, jax.random.key(0))
        self.observation_space = _infer_space(obs_shapes)

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes to pickle. `__setstate__` recreates the jitted functions."""
        state = dict(vars(self))
        del state["_jitted_reset"], state["_jitted_step"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._jit_env_methods()

    def reset_wrapped_env(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        state = self._jitted_reset(jax.random.key_data(key))
        return state, state.obs

    def step(self, state: PyTree, action: jax.Array, key: jax.Array) -> Step:
        """Apply `action` up to `action_repeat` times. A stochastic env has a key in its state, not `key`."""

        def repeat_action(_: jax.Array, state: PyTree) -> PyTree:
            next_state = self._jitted_step(state, action)
            next_state = next_state.replace(reward=state.reward + next_state.reward)
            return jax.tree.map(functools.partial(jnp.where, state.done > 0), state, next_state)

        state = self._jitted_step(state, action)
        if self._action_repeat > 1:
            state = jax.lax.fori_loop(1, self._action_repeat, repeat_action, state)
        return Step(state, obs=state.obs, reward=state.reward, terminated=state.done > 0, info=state.metrics)

    def _jit_env_methods(self) -> None:
        # Tracing the physics takes seconds, and `jit` caches the trace.
        self._jitted_reset = jax.jit(self._env.reset)
        self._jitted_step = jax.jit(self._env.step)


class Playground(Brax):
    """A MuJoCo Playground env as a `JaxEnv`, with the episode length and action repeat from its config."""

    def __init__(self, env: Any) -> None:
        implementation = env.mjx_model.impl.value
        if implementation != "jax":
            raise InputError(f'the env has impl="{implementation}", but Covey needs impl="jax"')
        config = env.unwrapped._config
        action_repeat = config.get("action_repeat", 1)
        super().__init__(env, config.get("episode_length", 1000) // action_repeat, action_repeat)


def list_brax_constructors() -> dict[str, Callable[..., JaxEnv]]:
    """Return a constructor for each registered Brax env, by name."""
    from brax import envs

    def make_env(name: str, /, max_episode_steps: int = 1000, action_repeat: int = 1, **kwargs: Any) -> Brax:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Brax System, piplines and environments are not actively")
            return Brax(envs.get_environment(name, **kwargs), max_episode_steps, action_repeat)

    return {name: functools.partial(make_env, name) for name in envs._envs}


def list_playground_constructors() -> dict[str, Callable[..., JaxEnv]]:
    """Return a constructor for each registered MuJoCo Playground env, by name."""
    from mujoco_playground import dm_control_suite, registry
    from mujoco_playground._src.mjx_env import MENAGERIE_PATH

    def make_env(name: str, /, **overrides: Any) -> Playground:
        if name not in dm_control_suite.ALL_ENVS and not MENAGERIE_PATH.exists():
            raise InputError(
                f"playground/{name} needs the MuJoCo Menagerie, which Covey does not download. Run: "
                f"python -c \"from mujoco_playground import registry; registry.load('{name}')\""
            )
        return Playground(registry.load(name, config_overrides={"impl": "jax"} | overrides))

    return {name: functools.partial(make_env, name) for name in registry.ALL_ENVS}


def _check_no_training_wrappers(env: Any) -> None:
    if type(env).__name__ in _TRAINING_WRAPPER_NAMES:
        raise InputError(
            f"the env is wrapped in {type(env).__name__}, but Covey applies batching, auto-reset and the "
            "time limit itself. Pass the unwrapped env, as returned by brax.envs.get_environment."
        )
    if "env" in vars(env):
        _check_no_training_wrappers(env.env)


def _infer_space(obs_shapes: PyTree) -> Space:
    if isinstance(obs_shapes, dict):
        return spaces.Dict({key: _infer_space(value) for key, value in obs_shapes.items()})
    return spaces.Box(-np.inf, np.inf, obs_shapes.shape)
