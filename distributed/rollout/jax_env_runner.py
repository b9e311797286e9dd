"""The env runner for JAX envs. A chunk's rollout is one compiled scan, and its result stays on the device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jax.lax import optimization_barrier

from covey.core.compilation import jit
from covey.core.concurrency import run_concurrently
from covey.core.devices import get_local_devices
from covey.core.pytree import (
    Array,
    PyTree,
    flatten_with_paths,
    to_host,
    unflatten_from_paths,
    unwrap_prng_keys,
    wrap_prng_keys,
)
from covey.core.schema import storage_keys
from covey.distributed.rollout.env_runner import EnvRunner, shared_cached_property
from covey.envs.base.seeding import Stream, derive_key_data, wrap_key_data
from covey.envs.base.spaces import get_discrete_range
from covey.envs.base.transition import Transition
from covey.envs.instantiation import make_standalone_env
from covey.envs.jax_envs.base import AutoReset, EpisodeState, ResetPool
from covey.envs.vector.chunk_spec import ChunkSpec


@storage_keys("carry", key_data="words", env_indices="envs", episodes="running")
class JaxChunkState(NamedTuple):
    """Everything that a chunk of JAX envs carries from one rollout to the next."""

    key_data: jax.Array  # [2] of the chunk's PRNG key
    env_indices: jax.Array  # [B]
    episodes: EpisodeState  # [B, ...]
    carry: PyTree  # [B, ...] of the policy


# Maps the weights and a chunk's state to its next state and the rollout's output.
type RolloutFunction = Callable[[PyTree, JaxChunkState], tuple[JaxChunkState, Any]]


class JaxChunk:
    """A `Chunk` of JAX envs."""

    state: JaxChunkState

    def __init__(self, runner: JaxEnvRunner, spec: ChunkSpec) -> None:
        self.runner = runner
        self.spec = spec
        devices = get_local_devices()[: runner.device_count]
        self.device = devices[spec.chunk_index % len(devices)]
        self._first_device = devices[0]  # holds the weights, and receives the rollouts
        self.reset_episodes()

    def collect_rollout(self, rollout_function: RolloutFunction, weights: PyTree) -> Transition:
        """Advance the envs by one rollout, and return it on the first device."""
        rollout = self._advance_state(rollout_function, weights)
        if self.device is not self._first_device:
            rollout = jax.device_put(rollout, self._first_device)
        return rollout

    def snapshot(self) -> dict[str, Any]:
        return flatten_with_paths(to_host(unwrap_prng_keys(self.state)))

    def restore(self, snapshot: dict[str, Any] | None) -> None:
        if snapshot is not None:
            state = unflatten_from_paths(unwrap_prng_keys(self.state), snapshot)
            self._set_state(wrap_prng_keys(self.state, state))

    def load_state(self, state: JaxChunkState, rollout_count: int) -> None:
        """Continue from `state`, which holds PRNG keys as key data, after `rollout_count` rollouts."""
        self._set_state(wrap_prng_keys(self.state, state))

    def reset_episodes(self, step_count: int | None = None) -> None:
        """Begin new episodes. Without `step_count`, they are the first episodes of the run."""
        indices = [self.spec.chunk_index] if step_count is None else [self.spec.chunk_index, step_count]
        key_data = derive_key_data(self.spec.seed, Stream.ACTING, *indices)
        self._set_state(self.runner.init_chunk_state(key_data, self.spec.env_indices))

    def _advance_state(self, rollout_function: RolloutFunction, weights: PyTree) -> Any:
        if self.device is not self._first_device:
            weights = jax.device_put(weights, self.device)
        self.state, output = rollout_function(weights, self.state)
        return jax.block_until_ready(output)  # otherwise the time would be counted as learning

    def _set_state(self, state: JaxChunkState) -> None:
        """Commit `state` to the device, like a rollout's output, or the second rollout would recompile."""
        self.state = jax.device_put(state, self.device)


class JaxEnvRunner(EnvRunner):
    """The `EnvRunner` that compiles the policy and the envs into one program."""

    def open_chunk(self, index: int, restoring: bool = False) -> JaxChunk:
        return JaxChunk(self, self.get_chunk_spec(index))

    def collect_rollouts(self, chunks: list[JaxChunk], weights: PyTree) -> list[Transition]:
        # Every chunk runs the same executable, so its result cannot depend on which worker holds it.
        return run_concurrently(
            [functools.partial(chunk.collect_rollout, self._rollout_function, weights) for chunk in chunks]
        )

    @shared_cached_property
    def init_chunk_state(self) -> Callable[[jax.Array, jax.Array], JaxChunkState]:
        """The compiled function from a chunk's key data and env indices to its initial state."""
        # Create the env before tracing, since arrays that its constructor creates would otherwise be tracers.
        auto_reset = self._auto_reset

        def init_chunk_state(key_data: jax.Array, env_indices: jax.Array) -> JaxChunkState:
            key, reset_key = jax.random.split(wrap_key_data(key_data))
            carry = self.policy.initial_carry(env_indices)
            return JaxChunkState(jax.random.key_data(key), env_indices, auto_reset.reset(reset_key), carry)

        return jit(init_chunk_state, optimize=False)

    def scan_rollout(self, weights: PyTree, state: JaxChunkState) -> tuple[JaxChunkState, Transition]:
        """Compute one chunk's next state and its [T, B, ...] rollout, as a pure function."""
        auto_reset = self._auto_reset
        key, noise_key, env_key = jax.random.split(wrap_key_data(state.key_data), 3)

        def step(
            loop_state: tuple[EpisodeState, ResetPool, PyTree], step_inputs: PyTree
        ) -> tuple[tuple[EpisodeState, ResetPool, PyTree], Transition]:
            episodes, reset_pool, carry = loop_state
            noise, env_keys = step_inputs
            action, extras, carry = self.select_actions(
                weights, episodes.obs, noise, carry, episodes.step_count == 0, state.env_indices
            )
            next_episodes, reset_pool, outcome = auto_reset.step(
                episodes, reset_pool, self.action_transform(action), env_keys
            )
            transition = Transition(
                obs=episodes.obs,
                action=action,
                reward=outcome.reward,
                terminated=outcome.terminated,
                truncated=outcome.truncated,
                next_obs=outcome.obs,
                extras=extras,
                info=outcome.info,
            )
            return (next_episodes, reset_pool, carry), transition

        loop_state = (state.episodes, auto_reset.make_empty_reset_pool(state.episodes), state.carry)
        inputs = (self.sample_noise(noise_key), auto_reset.split_rollout_keys(env_key, self.rollout_steps))
        (episodes, _, carry), rollout = jax.lax.scan(step, loop_state, inputs)
        return JaxChunkState(jax.random.key_data(key), state.env_indices, episodes, carry), rollout

    # The parts of a program that runs whole rounds

    def advance_chunk(
        self, weights: PyTree, state: JaxChunkState, rollout_phase: Array
    ) -> tuple[JaxChunkState, Transition, jax.Array]:
        """Compute what `collect_rollouts` does for one chunk, as a pure function with the same rounding.

        Args:
            weights: The policy's weights.
            state: The chunk's state, with PRNG keys as key data.
            rollout_phase: The rollout's index modulo `rollout_steps`.

        Returns:
            The next state in the same form, the rollout, and whether it would pass `validate_rollout`.
        """
        state, rollout = self._advance_in_isolation(weights, state)
        return state, rollout, self._is_rollout_valid(rollout)

    def get_stacked_state_shapes(self, chunk_count: int) -> JaxChunkState:
        """Return the [chunk_count, ...] shapes of the states that `advance_chunk` takes."""
        shapes = jax.eval_shape(unwrap_prng_keys, self._chunk_state_shapes)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((chunk_count, *leaf.shape), leaf.dtype), shapes)

    def merge_rollouts(self, rollouts: Transition) -> Transition:
        """Concatenate the [chunks, T, B, ...] results of `advance_chunk` to [T, chunks × B, ...]."""
        return jax.tree.map(lambda leaf: jax.lax.collapse(leaf.swapaxes(0, 1), 1, 3), rollouts)

    def _advance_in_isolation(self, weights: PyTree, state: JaxChunkState) -> tuple[JaxChunkState, Any]:
        """Trace `_compute_output` between barriers, so that no other operation is fused with it."""
        weights, state = optimization_barrier((weights, state))
        state, output = self._compute_output(weights, wrap_prng_keys(self._chunk_state_shapes, state))
        return optimization_barrier((unwrap_prng_keys(state), output))

    def _is_rollout_valid(self, rollout: Transition) -> jax.Array:
        layout = self.observation_layout
        is_valid = jnp.isfinite(rollout.reward)
        for obs in (rollout.obs, rollout.next_obs):
            for leaf, values in zip(layout.leaves, layout.flatten(obs)):
                if isinstance(leaf.space, spaces.Box):
                    is_in_space = jnp.isfinite(values)
                else:
                    cardinality, start = get_discrete_range(leaf.space)
                    is_in_space = (values >= start) & (values < start + cardinality)
                is_valid &= is_in_space.reshape(*is_valid.shape, -1).all(-1)
        if self.action_mask is not None:
            is_valid &= ~self.action_mask.has_no_legal_action(rollout.obs)
        return is_valid.all()

    def _compute_output(self, weights: PyTree, state: JaxChunkState) -> tuple[JaxChunkState, Any]:
        """The `RolloutFunction` of this runner's chunks."""
        return self.scan_rollout(weights, state)

    @shared_cached_property
    def _rollout_function(self) -> RolloutFunction:
        return jit(self._compute_output)

    @shared_cached_property
    def _chunk_state_shapes(self) -> JaxChunkState:
        key_data = derive_key_data(0, Stream.ACTING)
        return jax.eval_shape(self.init_chunk_state, key_data, self.get_chunk_spec(0).env_indices)

    @shared_cached_property
    def _auto_reset(self) -> AutoReset:
        return AutoReset(
            make_standalone_env(self.env_factory),
            self.chunk_size,
            self.info_keys,
            self.env_properties.observation_space,
        )
