"""The adapter for Gymnasium `FuncEnv`s that are written in JAX."""

from typing import Any

import jax
import jax.numpy as jnp

from covey.core.pytree import Array, PyTree
from covey.envs.adapters.base import JaxEnvAdapter
from covey.envs.jax_envs.base import Step


class Functional(JaxEnvAdapter):
    """A Gymnasium `FuncEnv` as a `JaxEnv`.

    Args:
        env: A `FuncEnv` that is written in JAX.
        max_episode_steps: The time limit, which a `FuncEnv` does not define. None means no limit.
        params: The parameters to pass to each method of `env`. With None, each method uses its default.
    """

    def __init__(self, env: Any, max_episode_steps: int | None = None, params: Any = None) -> None:
        self._env = env
        self._params_args = () if params is None else (params,)
        self.max_episode_steps = max_episode_steps
        self.observation_space = env.observation_space
        self.action_space = env.action_space

    def reset_wrapped_env(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        state = self._env.initial(key, *self._params_args)
        return state, self._env.observation(state, key, *self._params_args)

    def step(self, state: PyTree, action: PyTree, key: jax.Array) -> Step:
        """Compute one step, passing the same `key` to all of the env's functions, as Gymnasium does."""
        env = self._env
        next_state = env.transition(state, action, key, *self._params_args)
        return Step(
            next_state,
            obs=env.observation(next_state, key, *self._params_args),
            reward=jnp.squeeze(env.reward(state, action, next_state, key, *self._params_args)),
            terminated=jnp.squeeze(env.terminal(next_state, key, *self._params_args)),
            info=env.transition_info(state, action, next_state, *self._params_args),
        )

    def render(self, state: PyTree) -> Array:
        render_state, image = self._env.render_image(state, self._env.render_init(), *self._params_args)
        self._env.render_close(render_state)
        return image
