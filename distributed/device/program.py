"""The program that runs many rounds in one dispatch (Anakin, Hessel et al. 2021).

A round calls the functions that the host loop compiles separately. Optimization barriers keep XLA from fusing
across them, so on a CPU they round as they do there. A round computes all its results and then selects those
to keep, which costs a GPU no synchronization, and lets `vmap` add an axis of seeds.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from covey.core.pytree import Array, PyTree, is_tree_finite, tree_index
from covey.distributed.device import episode_window
from covey.distributed.device.episode_window import EpisodeWindow, PackedFloat64
from covey.distributed.device.replay_ring import NewPriorities, ReplayRing, RingState
from covey.distributed.device.round_inputs import MAX_ROUNDS_PER_DISPATCH, RoundInputs
from covey.distributed.interfaces import TrainingSchedule
from covey.distributed.online_source import preprocess_rewards
from covey.distributed.rollout.jax_env_runner import JaxChunkState, JaxEnvRunner
from covey.envs.base.transition import Transition
from covey.learners.batch_specs import PRIORITIES_KEY
from covey.learners.learner import Learner
from covey.learners.parallel import DEVICE_AXIS


class Buffers(NamedTuple):
    """The state that a dispatch updates in place. The learner state is apart, since callers may keep it."""

    chunks: JaxChunkState  # [chunks, ...]
    lagged_weights: tuple[PyTree, ...]  # of the next `lag` rollouts
    ring: RingState | None
    lagged_priorities: tuple[NewPriorities | None, ...]  # to set before each of the next `lag` + 1 appends


class DispatchInputs(NamedTuple):
    """What the host sends for one dispatch."""

    round_limit: Array  # []
    rounds: RoundInputs  # [MAX_ROUNDS_PER_DISPATCH, ...]
    window: EpisodeWindow
    target_return: PackedFloat64  # [] the mean return that ends the dispatch, or NaN


class DispatchReport(NamedTuple):
    """What the host reads after one dispatch."""

    round_count: Array  # [] committed rounds
    is_rejected: Array  # [] whether the next round had an invalid rollout or a non-finite update
    holds_rejected_rollout: Array  # [] whether that round's rollout is in the replay buffer
    window: EpisodeWindow
    metrics: Mapping[str, Array]  # [MAX_ROUNDS_PER_DISPATCH]
    ring_position: tuple[Array, ...]  # the lap and the head, if there is a ring


class DispatchOutputs(NamedTuple):
    """The results of one dispatch."""

    state: PyTree
    buffers: Buffers
    best_weights: PyTree  # after the round that produced `window.best_returns`
    report: DispatchReport


class _Carry(NamedTuple):
    """The loop state of one seed."""

    state: PyTree
    buffers: Buffers
    best_weights: PyTree
    window: EpisodeWindow
    round_count: jax.Array  # []
    is_running: jax.Array  # []
    is_rejected: jax.Array  # []
    holds_rejected_rollout: jax.Array  # []


@dataclass(frozen=True)
class DeviceProgram:
    """The pure function `run_dispatch`. Nothing in it depends on the seed.

    Every device holds the whole state and replay buffer. It steps its share of the chunks, and updates on its
    shard of the batch.

    Attributes:
        ring: The replay buffer's functions, if the algorithm reads from one.
        batch_shapes: The shapes and dtypes of the algorithm's batch.
        is_vectorized: Whether to compile for an accelerator or a batch of seeds, with the chunks as one batch
            and without branches. Otherwise each chunk rounds as it does on a CPU worker.
        has_seed_axis: Whether every argument and result has a leading axis of seeds.
    """

    runner: JaxEnvRunner
    learner: Learner
    schedule: TrainingSchedule
    ring: ReplayRing | None
    batch_shapes: Transition
    is_vectorized: bool
    has_seed_axis: bool

    def run_dispatch(self, state: PyTree, buffers: Buffers, inputs: DispatchInputs) -> DispatchOutputs:
        """Run rounds until `round_limit`, the target return, or a round that must be rejected."""
        run_on_devices = self.learner.mesh.shard_step(lambda arguments, _: self._run_rounds(*arguments))
        return run_on_devices((state, buffers, inputs), None)

    def _run_rounds(self, state: PyTree, buffers: Buffers, inputs: DispatchInputs) -> DispatchOutputs:
        run_round = jax.vmap(self._run_round, (0, 0, None)) if self.has_seed_axis else self._run_round
        is_running = jnp.greater(inputs.round_limit, 0)
        carry = _Carry(
            state=state,
            buffers=buffers,
            best_weights=self.learner.algorithm.weights(state),
            window=inputs.window,
            round_count=jnp.zeros_like(inputs.round_limit),
            is_running=is_running,
            is_rejected=jnp.zeros_like(is_running),
            holds_rejected_rollout=jnp.zeros_like(is_running),
        )
        metric_tables = {
            name: jnp.zeros((*is_running.shape, MAX_ROUNDS_PER_DISPATCH), shape.dtype)
            for name, shape in self._get_metric_shapes(state).items()
        }

        def run_iteration(loop_state: tuple[Any, ...]) -> tuple[Any, ...]:
            index, carry, tables = loop_state
            carry, metrics = run_round(carry, inputs, index)
            tables = {
                name: jax.lax.dynamic_update_index_in_dim(
                    table, metrics[name].reshape(*is_running.shape, 1), index, -1
                )
                for name, table in tables.items()
            }
            return index + 1, carry, tables

        _, carry, metric_tables = jax.lax.while_loop(
            lambda loop_state: loop_state[1].is_running.any(), run_iteration, (0, carry, metric_tables)
        )
        ring = carry.buffers.ring
        report = DispatchReport(
            round_count=carry.round_count,
            is_rejected=carry.is_rejected,
            holds_rejected_rollout=carry.holds_rejected_rollout,
            window=carry.window,
            metrics=metric_tables,
            ring_position=() if ring is None else (ring.lap, ring.head),
        )
        return DispatchOutputs(carry.state, carry.buffers, carry.best_weights, report)

    def _run_round(
        self, carry: _Carry, dispatch_inputs: DispatchInputs, index: jax.Array
    ) -> tuple[_Carry, dict[str, jax.Array]]:
        """Run one round of one seed. Unless it is committed, only the replay buffer may change."""
        inputs: RoundInputs = tree_index(dispatch_inputs.rounds, index)
        buffers = carry.buffers
        get_weights = self.learner.algorithm.weights
        acting_weights, *lagged_weights = (*buffers.lagged_weights, get_weights(carry.state))
        chunks, rollout, is_valid = self._collect_rollout(acting_weights, buffers.chunks, inputs)
        is_received = carry.is_running & is_valid

        batch = preprocess_rewards(rollout, self.schedule)
        ring = buffers.ring
        due_priorities, *lagged_priorities = buffers.lagged_priorities
        if self.ring is not None and ring is not None:
            ring = self.ring.add_rollout(ring, batch, due_priorities, is_received)
            batch, row_ids = self.ring.sample_batch(
                ring, inputs.replay_key_data, inputs.update_count * is_received
            )

        state, metrics, is_finite = self._update_learner(carry.state, batch, inputs)
        has_update = (self.ring is None) | (inputs.update_count > 0)
        is_committed = is_received & (is_finite | ~has_update)
        state = self._select(is_committed & has_update, state, carry.state)
        priorities = metrics.pop(PRIORITIES_KEY, None)
        new_priorities = due_priorities  # which then never holds a row
        if due_priorities is not None and priorities is not None:
            new_priorities = NewPriorities(row_ids, priorities.astype(jnp.float32))

        window, is_best, is_at_target = episode_window.add_rollout(
            carry.window, rollout, dispatch_inputs.target_return
        )
        next_buffers = Buffers(chunks, tuple(lagged_weights), None, (*lagged_priorities, new_priorities))
        buffers, window = self._select(
            is_committed, (next_buffers, window), (buffers._replace(ring=None), carry.window)
        )
        is_rejected = carry.is_running & ~is_committed
        next_carry = _Carry(
            state=state,
            buffers=buffers._replace(ring=ring),
            best_weights=self._select(is_committed & is_best, get_weights(state), carry.best_weights),
            window=window,
            round_count=carry.round_count + is_committed,
            is_running=is_committed & ~is_at_target & (index + 1 < dispatch_inputs.round_limit),
            is_rejected=carry.is_rejected | is_rejected,
            holds_rejected_rollout=carry.holds_rejected_rollout | (is_rejected & is_received),
        )
        return next_carry, metrics

    def _collect_rollout(
        self, weights: PyTree, chunks: JaxChunkState, inputs: RoundInputs
    ) -> tuple[JaxChunkState, Transition, jax.Array]:
        """Return all chunks' next states, their [T, B, ...] rollout, and whether it is valid."""
        chunk_count = self.schedule.chunk_count
        device_count = self.learner.mesh.device_count

        def advance_chunk(chunk: JaxChunkState) -> tuple[JaxChunkState, Transition, jax.Array]:
            return self.runner.advance_chunk(weights, chunk, inputs.rollout_phase)

        if device_count > 1:
            # If the devices do not divide the chunks, some repeat the last chunk.
            chunks_per_device = -(-chunk_count // device_count)
            indices = jax.lax.axis_index(DEVICE_AXIS) * chunks_per_device + jnp.arange(chunks_per_device)
            chunks = tree_index(chunks, jnp.minimum(indices, chunk_count - 1))
        outputs = (
            jax.vmap(advance_chunk)(chunks) if self.is_vectorized else jax.lax.map(advance_chunk, chunks)
        )
        if device_count > 1:
            outputs = tree_index(jax.lax.all_gather(outputs, DEVICE_AXIS, tiled=True), np.s_[:chunk_count])
        chunks, chunk_rollouts, validity = outputs
        return chunks, self.runner.merge_rollouts(chunk_rollouts), validity.all()

    def _update_learner(
        self, state: PyTree, batch: Transition, inputs: RoundInputs
    ) -> tuple[PyTree, dict[str, jax.Array], jax.Array]:
        """Return the next state, the metrics, and whether both are finite."""
        device_count = self.learner.mesh.device_count

        def get_shard(leaf: jax.Array) -> jax.Array:
            size = leaf.shape[1] // device_count
            return jax.lax.dynamic_slice_in_dim(leaf, jax.lax.axis_index(DEVICE_AXIS) * size, size, axis=1)

        if device_count > 1:
            batch = jax.tree.map(get_shard, batch)
        arguments = optimization_barrier((state, batch, inputs.learning_key_data, inputs.progress))
        state, metrics = optimization_barrier(self._update(*arguments))
        return state, metrics, is_tree_finite((state, metrics))

    def _select(self, condition: jax.Array, on_true: PyTree, on_false: PyTree) -> PyTree:
        if self.is_vectorized:
            return jax.tree.map(functools.partial(jnp.where, condition), on_true, on_false)
        # On a CPU a branch copies memory, whereas `where` would compile and schedule a kernel for each leaf.
        return jax.lax.cond(condition, lambda: on_true, lambda: on_false)

    @functools.cached_property
    def _update(self) -> Any:
        """The algorithm's update. It is jitted so that `_get_metric_shapes` and the loop share one trace."""
        return jax.jit(self.learner.update_shard, inline=True)

    def _get_metric_shapes(self, state: PyTree) -> dict[str, jax.ShapeDtypeStruct]:
        device_count = self.learner.mesh.device_count
        if self.has_seed_axis:
            state = tree_index(state, 0)
        batch = jax.tree.map(
            lambda leaf: jnp.zeros((len(leaf), leaf.shape[1] // device_count, *leaf.shape[2:]), leaf.dtype),
            self.batch_shapes,
        )
        key_data = jnp.zeros((device_count, 2), jnp.uint32)
        _, metrics = jax.eval_shape(self._update, state, batch, key_data, jnp.float32(0))
        return {name: shape for name, shape in metrics.items() if name != PRIORITIES_KEY}
