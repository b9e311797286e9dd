"""The interface of envs written as pure JAX functions, and a batch of them that resets automatically."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium import Space

from covey.core.errors import InputError
from covey.core.pytree import Array, PyTree, describe_first_difference, get_signatures, tree_index, tree_where
from covey.core.schema import storage_keys
from covey.envs.base.byte_overflow import mark_byte_overflow
from covey.envs.base.info_fields import get_info_scalar
from covey.envs.base.spaces import SpaceLayout


class Step(NamedTuple):
    """The result of one step of a `JaxEnv`.

    Attributes:
        state: The next state, with the same structure, shapes and dtypes as the state from `reset`.
        obs: The observation of the next state.
        reward: The reward, as a scalar array or a Python number.
        terminated: A scalar that says whether the episode reached a terminal state.
        truncated: A scalar that says whether the episode was cut short. Covey applies the time limit itself.
        info: A dict of numbers that `log_info` can select for logging.
    """

    state: PyTree
    obs: PyTree
    reward: Any
    terminated: Any = False
    truncated: Any = False
    info: PyTree = None


class JaxEnv(ABC):
    """A single env with explicit state. Covey batches it with `vmap`, resets it and applies the time limit.

    Attributes:
        observation_space: The Gymnasium space of one observation.
        action_space: The Gymnasium space of one action.
        max_episode_steps: The number of steps after which an episode is truncated, or None for no limit.
    """

    observation_space: Space
    action_space: Space
    max_episode_steps: int | None = None

    @abstractmethod
    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """Sample an initial state.

        Args:
            key: A PRNG key.

        Returns:
            The state and its observation.
        """

    @abstractmethod
    def step(self, state: PyTree, action: PyTree, key: jax.Array) -> Step:
        """Compute one step.

        Args:
            state: The current state.
            action: An action in `action_space`.
            key: A PRNG key.

        Returns:
            The next state, its observation, the reward, and whether the episode has ended.
        """

    def render(self, state: PyTree) -> Array | None:
        """Draw a state for a video. This method is not compiled, so it may use any library.

        Args:
            state: The state to draw.

        Returns:
            A [height, width, 3] uint8 image, or None if the env cannot be rendered.
        """
        return None


@storage_keys("state", "obs", step_count="age")
class EpisodeState(NamedTuple):
    """The current state of B episodes, or of one episode if there is no batch axis."""

    state: PyTree  # [B, ...]
    obs: PyTree  # [B, ...]
    step_count: jax.Array  # [B] steps since the reset


class ResetPool(NamedTuple):
    """Initial states that were sampled in advance, and are used in order."""

    initial_states: EpisodeState  # [B, ...]
    used_count: jax.Array  # []


class AutoReset:
    """A batch of a `JaxEnv`, in which a newly sampled episode replaces each episode that ends.

    A reset may cost as much as a step, and is efficient only for a whole batch. So initial states come from
    a `ResetPool`, which is refilled when it has too few left. Each initial state is used at most once.

    Args:
        env: The env to batch.
        size: The batch size, B.
        info_keys: The fields of each step's `info` to keep.
        observation_space: The space that defines how observations are stored. By default it is the env's.
    """

    def __init__(
        self, env: JaxEnv, size: int, info_keys: tuple[str, ...] = (), observation_space: Space | None = None
    ) -> None:
        self.env = env
        self.size = size
        self._info_keys = info_keys
        if observation_space is None:
            observation_space = env.observation_space
        self._observation_layout = SpaceLayout(observation_space, "observation")

    def reset(self, key: jax.Array) -> EpisodeState:
        """Start B episodes."""
        return jax.vmap(self.reset_one)(jax.random.split(key, self.size))

    def split_rollout_keys(self, key: jax.Array, step_count: int) -> tuple[jax.Array, jax.Array]:
        """Return [step_count, B] step keys and [step_count] reset keys, for that many calls of `step`.

        Splitting once is far cheaper than splitting at every step.
        """
        step_key, reset_key = jax.random.split(key)
        return jax.random.split(step_key, (step_count, self.size)), jax.random.split(reset_key, step_count)

    def make_empty_reset_pool(self, episodes: EpisodeState) -> ResetPool:
        """Return an exhausted pool with the shapes of `episodes`."""
        return ResetPool(jax.lax.stop_gradient(episodes), jnp.int32(self.size))

    def step(
        self, episodes: EpisodeState, reset_pool: ResetPool, action: PyTree, keys: tuple[jax.Array, jax.Array]
    ) -> tuple[EpisodeState, ResetPool, Step]:
        """Step all B episodes, and replace those that end.

        Args:
            episodes: The current episodes.
            reset_pool: The pool from the previous call, or from `make_empty_reset_pool`.
            action: [B, ...] Actions in the env's action space.
            keys: One row of each array from `split_rollout_keys`.

        Returns:
            The episodes after any resets, the updated pool, and the step, whose `obs` precedes any reset.
        """
        step_keys, reset_key = keys
        step = jax.vmap(self.step_one)(episodes, action, step_keys)
        done = step.terminated | step.truncated
        stepped_episodes = EpisodeState(step.state, step.obs, episodes.step_count + 1)
        done_count = done.sum(dtype=jnp.int32)
        initial_states, used_count = jax.lax.cond(
            reset_pool.used_count + done_count > self.size,
            lambda: ResetPool(self.reset(reset_key), jnp.int32(0)),
            lambda: reset_pool,
        )

        def replace_done_episodes() -> EpisodeState:
            pool_indices = jnp.maximum(used_count + done.cumsum() - 1, 0)
            return tree_where(done, tree_index(initial_states, pool_indices), stepped_episodes)

        next_episodes = jax.lax.cond(done_count > 0, replace_done_episodes, lambda: stepped_episodes)
        return next_episodes, ResetPool(initial_states, used_count + done_count), step

    def reset_one(self, key: jax.Array) -> EpisodeState:
        """Start one episode, without a batch axis."""
        state, obs = self.env.reset(key)
        return EpisodeState(_to_strongly_typed_arrays(state), self._convert_observation(obs), jnp.int32(0))

    def step_one(self, episode: EpisodeState, action: PyTree, key: jax.Array) -> Step:
        """Step one episode, without a batch axis or a reset. Apply the time limit and the storage dtypes.

        Raises:
            InputError: The env's step has an invalid shape or structure.
        """
        step = Step(*self.env.step(episode.state, action, key))
        scalars = {"reward": step.reward, "terminated": step.terminated, "truncated": step.truncated}
        for name, value in scalars.items():
            if shape := jnp.shape(value):
                raise InputError(f"{name} has shape {shape}, but must be a single value")
        state = _to_strongly_typed_arrays(step.state)
        expected_signatures = get_signatures({"state": episode.state})
        if difference := describe_first_difference(expected_signatures, get_signatures({"state": state})):
            raise InputError(
                "step must return a state with the same structure, shapes and dtypes as reset does, "
                f"but {difference}"
            )
        time_limit = self.env.max_episode_steps
        is_at_time_limit = time_limit is not None and episode.step_count + 1 >= time_limit
        reward = jnp.asarray(step.reward, jnp.float32)
        return Step(
            state=state,
            obs=self._convert_observation(step.obs),
            reward=mark_byte_overflow(reward, self._observation_layout, step.obs),
            terminated=jnp.asarray(step.terminated, bool),
            truncated=jnp.asarray(step.truncated, bool) | is_at_time_limit,
            info=self._select_info(step.info),
        )

    def _convert_observation(self, obs: PyTree) -> PyTree:
        """Check an observation against its space, and cast it to the storage dtypes."""
        layout = self._observation_layout
        leaves = [
            jnp.asarray(leaf.extract_checked(obs), jax.dtypes.canonicalize_dtype(leaf.dtype))
            for leaf in layout.leaves
        ]
        return layout.unflatten(leaves)

    def _select_info(self, info: PyTree) -> PyTree:
        if not self._info_keys:
            return ()
        return {key: jnp.asarray(get_info_scalar(info, key), jnp.float32) for key in self._info_keys}


def _to_strongly_typed_arrays(state: PyTree) -> PyTree:
    """Give each leaf a strong dtype. A Python number's weak dtype could change between steps."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), state)
