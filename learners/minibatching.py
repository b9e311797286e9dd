"""Compiled loops that take many gradient steps on the minibatches of one batch."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from covey.core.pytree import PyTree, tree_index
from covey.envs.base.transition import Transition
from covey.learners.algorithm import Metrics
from covey.learners.batch_specs import PRIORITIES_KEY
from covey.learners.parallel import all_gather

_ROTATION_PASSES = 3


def scan_epochs[State](
    step: Callable[[State, PyTree], tuple[State, Metrics]],
    state: State,
    batch: PyTree,
    key: jax.Array,
    epochs: int,
    minibatches: int,
) -> tuple[State, Metrics]:
    """Take a gradient step on each shuffled minibatch of a rollout, for several epochs.

    Args:
        step: Maps a state and a minibatch of N rows, [N, ...], to the next state and metrics.
        state: The initial state.
        batch: The rollout, [T, B, ...].
        key: The PRNG key for shuffling.
        epochs: Passes over the rollout.
        minibatches: Minibatches in each pass. It must divide T × B.

    Returns:
        The final state, and the mean of each metric over all steps.
    """
    rows = jax.tree.map(lambda leaf: leaf.reshape(math.prod(leaf.shape[:2]), *leaf.shape[2:]), batch)
    if minibatches == 1:
        state, metrics = jax.lax.scan(lambda state, _: step(state, rows), state, length=epochs)
    else:
        row_count = len(jax.tree.leaves(rows)[0])
        minibatch_indices = sample_permutations(key, epochs, row_count).reshape(epochs * minibatches, -1)
        state, metrics = jax.lax.scan(
            lambda state, indices: step(state, _gather_rows(rows, indices)), state, minibatch_indices
        )
    return state, jax.tree.map(jnp.mean, metrics)


def scan_trajectories[State](
    step: Callable[[State, PyTree], tuple[State, Metrics]],
    state: State,
    batch: PyTree,
    key: jax.Array,
    epochs: int,
    minibatches: int,
) -> tuple[State, Metrics]:
    """Apply `scan_epochs` with minibatches of whole trajectories, [T, B / minibatches, ...]."""

    def swap_batch_axes(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), tree)

    def step_on_trajectories(state: State, trajectories: PyTree) -> tuple[State, Metrics]:
        return step(state, swap_batch_axes(trajectories))

    trajectories = tree_index(swap_batch_axes(batch), None)  # [1, B, T, ...], so each row is a trajectory
    return scan_epochs(step_on_trajectories, state, trajectories, key, epochs, minibatches)


def scan_replay_batches[State](
    step: Callable[[State, Transition], tuple[State, Metrics, jax.Array | float]],
    state: State,
    batch: Transition,
) -> tuple[State, Metrics]:
    """Take a gradient step for each update in a `Replay` or `Logged` batch that is due.

    Args:
        step: Maps a state and one update's transitions, [batch_size, ...], to the next state, metrics, and
            the absolute TD error of each transition. Without prioritized replay, the errors are unused.
        state: The initial state.
        batch: The transitions, [updates, batch_size, ...]. `batch.valid` marks the updates that are due.

    Returns:
        The final state, and the mean of each metric. With prioritized replay, the metrics also hold the TD
        errors of all devices as `priorities`.
    """
    update_count = len(batch.reward) if batch.valid is None else batch.valid[:, 0].sum()
    jitted_step = jax.jit(step, inline=True)  # so that `eval_shape` and the loop share one trace

    def run_update(
        index: jax.Array, carry: tuple[State, Metrics, jax.Array]
    ) -> tuple[State, Metrics, jax.Array]:
        state, metric_sums, td_errors = carry
        state, metrics, update_td_errors = jitted_step(state, tree_index(batch, index))
        metric_sums = jax.tree.map(jnp.add, metric_sums, metrics)
        return state, metric_sums, td_errors.at[index].set(update_td_errors)

    _, metric_shapes, _ = jax.eval_shape(jitted_step, state, tree_index(batch, 0))
    initial_carry = (state, jax.tree.map(jnp.zeros_like, metric_shapes), jnp.zeros_like(batch.reward))
    state, metric_sums, td_errors = jax.lax.fori_loop(0, update_count, run_update, initial_carry)
    priorities = {} if batch.weight is None else {PRIORITIES_KEY: all_gather(td_errors)}
    return state, jax.tree.map(lambda total: total / update_count, metric_sums) | priorities


def sample_permutations(key: jax.Array, count: int, size: int) -> jax.Array:
    """Sample `count` permutations of `range(size)`, as a [count, size] array.

    `jax.random.permutation` sorts, which on a CPU costs as much as the gradient steps. This function arranges
    the indices in a grid, and alternately rotates each row and each column by its own random offset.
    """
    height = next(divisor for divisor in range(math.isqrt(size), 0, -1) if size % divisor == 0)
    width = size // height

    def permute(offsets_by_pass: jax.Array) -> jax.Array:
        row, column = jnp.divmod(jnp.arange(size, dtype=jnp.uint32), width)
        for offsets in offsets_by_pass:
            column = (column + _gather_rows(offsets[:height] % width, row)) % width
            row = (row + _gather_rows(offsets[height:] % height, column)) % height
        return row * width + column

    return jax.vmap(permute)(jax.random.bits(key, (count, _ROTATION_PASSES, height + width), jnp.uint32))


def _gather_rows(tree: PyTree, indices: jax.Array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.at[indices].get(mode="promise_in_bounds"), tree)
