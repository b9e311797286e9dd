"""Policy inference for Python envs, separate from the loop that steps them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.compilation import jit
from covey.core.pytree import PyTree, to_host, tree_index
from covey.distributed.rollout.env_runner import EnvRunner
from covey.envs.base.seeding import wrap_key_data


class ActionSelector[State](Protocol):
    """The source of the actions in a rollout of K chunks of B envs.

    A chunk's actions must not depend on which other chunks are in the call. The caller treats `State`, the
    selector's state within one rollout, as opaque.
    """

    def begin_rollout(
        self, weights: PyTree, key_data: np.ndarray, env_indices: np.ndarray, carry: PyTree
    ) -> State:
        """Return the state before a rollout's first step.

        Args:
            weights: The weights with which the whole rollout acts.
            key_data: [K, 2] the data of each chunk's PRNG key for this rollout.
            env_indices: [K, B] the global index of each env.
            carry: [K, B, ...] the policy's carry after the previous rollout.
        """

    def select_actions(
        self, state: State, obs: PyTree, episode_starts: np.ndarray
    ) -> tuple[tuple[PyTree, PyTree], State]:
        """Select the actions of one step.

        Args:
            state: The state after the previous step.
            obs: [K, B, ...] the observations.
            episode_starts: [K, B] where the carry must be reset. Not updated for a policy without a carry.

        Returns:
            The [K, B, ...] pair `(action, extras)`, and the next state.
        """

    def get_carry(self, state: State) -> PyTree:
        """Return the policy's [K, B, ...] carry in `state`, on the host."""


class _RolloutConstants(NamedTuple):
    weights: PyTree
    chunk_count: jax.Array  # K, as a run-time value
    env_indices: jax.Array  # [K, B]
    noise: PyTree  # [K, T, B, ...]


type _LoopState = tuple[jax.Array, PyTree]  # the step's index, and the [K, B, ...] carry
type _CpuState = tuple[_RolloutConstants, _LoopState]


class CpuActionSelector:
    """The `ActionSelector` that runs the policy on this process's CPU, in one compiled call for each step."""

    def __init__(self, runner: EnvRunner) -> None:
        def begin_rollout(
            weights: PyTree,
            chunk_count: jax.Array,
            key_data: jax.Array,
            env_indices: jax.Array,
            carry: PyTree,
        ) -> _CpuState:
            noise = _map_chunks(lambda data: runner.sample_noise(wrap_key_data(data)), chunk_count, key_data)
            return _RolloutConstants(weights, chunk_count, env_indices, noise), (jnp.uint32(0), carry)

        def select_actions(
            constants: _RolloutConstants, loop_state: _LoopState, obs: PyTree, episode_starts: jax.Array
        ) -> tuple[tuple[PyTree, PyTree], _LoopState]:
            t, carry = loop_state
            noise = tree_index(constants.noise, np.s_[:, t])
            select = functools.partial(runner.select_actions, constants.weights)
            action, extras, carry = _map_chunks(
                select, constants.chunk_count, obs, noise, carry, episode_starts, constants.env_indices
            )
            return (action, extras), (t + 1, carry)

        self._begin_rollout = jit(begin_rollout, on_cpu=True)
        self._select_actions = jit(select_actions, on_cpu=True)

    def begin_rollout(
        self, weights: PyTree, key_data: np.ndarray, env_indices: np.ndarray, carry: PyTree
    ) -> _CpuState:
        return self._begin_rollout(to_host(weights), np.uint32(len(key_data)), key_data, env_indices, carry)

    def select_actions(
        self, state: _CpuState, obs: PyTree, episode_starts: np.ndarray
    ) -> tuple[tuple[PyTree, PyTree], _CpuState]:
        constants, loop_state = state
        outputs, loop_state = self._select_actions(constants, loop_state, obs, episode_starts)
        return outputs, (constants, loop_state)

    def get_carry(self, state: _CpuState) -> PyTree:
        _, (_, carry) = state
        return to_host(carry)


def _map_chunks(function: Callable[..., PyTree], chunk_count: jax.Array, *inputs: PyTree) -> PyTree:
    """Map `function` over axis 0 of `inputs`, whose length is `chunk_count`.

    One large batch would round differently for each number of chunks. So would a loop of static length, which
    XLA may unroll and fuse. With `chunk_count` known only at run time, the body always compiles the same.
    """

    def apply_to_chunk(index: jax.Array) -> PyTree:
        return function(*tree_index(inputs, index))

    def write_chunk_output(index: jax.Array, outputs: PyTree) -> PyTree:
        def write_row(rows: jax.Array, row: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_index_in_dim(rows, row, index, 0)

        return jax.tree.map(write_row, outputs, apply_to_chunk(index))

    def allocate_rows(row: Any) -> jax.Array:
        return jnp.zeros((static_length, *row.shape), row.dtype)

    static_length = len(jax.tree.leaves(inputs)[0])
    outputs = jax.tree.map(allocate_rows, jax.eval_shape(apply_to_chunk, chunk_count))
    return jax.lax.fori_loop(np.uint32(0), chunk_count, write_chunk_output, outputs)
