"""The replay buffer of a JAX env as pure functions, with the rows and the rules of `TransitionMemory`.

A device has no 64-bit integers by default. So a row id is a lap and a slot, and the rows of a write are
counted from the ring's head. `transition_layout` describes the rows.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.pytree import Array, PyTree, map_with_paths, tree_index
from covey.distributed.device import priority_tree
from covey.distributed.device.priority_tree import PriorityTree
from covey.distributed.replay.replay_buffer import MIN_PRIORITY
from covey.distributed.replay.transition_layout import StepRecord
from covey.envs.base.frame_stack import FrameStack
from covey.envs.base.transition import Transition
from covey.learners.batch_specs import Replay

NO_LAP = -2  # marks a row id that is never in the buffer

# Rejection sampling tries this many slots at once, since each iteration of a loop synchronizes a GPU.
_CANDIDATE_COUNT = 2


class RingState(NamedTuple):
    """The contents of a `ReplayRing`."""

    observations: PyTree  # [capacity, ...] one frame in each row
    steps: StepRecord  # [capacity, ...]
    lap: Array  # [] times that the head has wrapped around
    head: Array  # [] slot of the next row
    last_obs_offsets: Array  # [frames, B] from the head to each env's last observation; 0 if it has none
    priorities: PriorityTree | None
    max_sampling_weight: Array  # [] the initial weight of a new step


class RowIds(NamedTuple):
    """The ids `laps * capacity + slots`."""

    laps: Array  # [...]
    slots: Array  # [...]


class NewPriorities(NamedTuple):
    """The priorities that one round's updates produced."""

    row_ids: RowIds  # [updates, batch_size], with `NO_LAP` for the updates that were not due
    priorities: Array  # [updates, batch_size]


@dataclass(frozen=True)
class ReplayRing:
    """Appends to and samples from a `RingState`.

    Each function takes a flag `is_enabled`, without which it changes nothing. Under `vmap`, a `cond` around
    the call would copy the whole buffer.
    """

    spec: Replay
    capacity: int
    stack: FrameStack
    batch_shape: tuple[int, ...]  # [updates, batch_size]

    def add_rollout(
        self, ring: RingState, rollout: Transition, new_priorities: NewPriorities | None, is_enabled: Array
    ) -> RingState:
        """Set the priorities, and then append the [T, B, ...] rollout, which continues the previous one."""
        if new_priorities is not None:
            ring = self._set_priorities(ring, new_priorities, is_enabled)
        rollout = rollout._replace(extras=(), info=())
        step_count, env_count = rollout.reward.shape
        # A longer write could wrap around and overwrite its own observations.
        steps_per_write = self.capacity // (2 * self.stack.frames * env_count)
        if step_count <= steps_per_write:
            return self._write_rollout(ring, rollout, is_enabled)
        write_count, remainder = divmod(step_count, steps_per_write)
        parts = jax.tree.map(
            lambda leaf: leaf[: step_count - remainder].reshape(write_count, -1, *leaf.shape[1:]), rollout
        )
        ring, _ = jax.lax.scan(
            lambda ring, part: (self._write_rollout(ring, part, is_enabled), None), ring, parts
        )
        if remainder:
            ring = self._write_rollout(ring, tree_index(rollout, np.s_[-remainder:]), is_enabled)
        return ring

    def sample_batch(
        self, ring: RingState, key_data: Array, update_count: Array
    ) -> tuple[Transition, RowIds]:
        """Sample a round's n-step transitions, of which the first `update_count` rows are `valid`."""
        weight = None
        if ring.priorities is None:
            slots = self._sample_uniform_slots(ring, key_data, is_enabled=update_count > 0)
        else:
            bits = _generate_bits(key_data, (len(ring.priorities), *self.batch_shape))
            slots = priority_tree.sample_slots(ring.priorities, (bits >> 8).astype(jnp.float32) * 2.0**-24)
            sampling_weights = priority_tree.get_weights(ring.priorities, slots)
            ratios = sampling_weights.min(-1, keepdims=True) / sampling_weights
            weight = ratios ** np.float32(self.spec.importance_exponent)
        is_due = jnp.broadcast_to(jnp.arange(len(slots))[:, None] < update_count, slots.shape)
        batch = self.gather_transitions(ring, slots)._replace(valid=is_due, weight=weight)
        laps = jnp.where(is_due, ring.lap - (slots >= ring.head), NO_LAP)
        # The barrier keeps the batch's rounding the same in any program that contains this function.
        return jax.lax.optimization_barrier((batch, RowIds(laps, slots)))

    def gather_transitions(self, ring: RingState, slots: jax.Array) -> Transition:
        """Return the n-step transitions that start at `slots`. A sum ends with its episode."""
        first_step: StepRecord = _gather_rows(ring.steps, slots)
        reward = first_step.reward
        terminated = first_step.terminated
        truncated = first_step.truncated
        duration = jnp.ones(slots.shape, jnp.float32)
        next_obs_slots = self._wrap(slots + first_step.next_obs_offset)
        for step_index in range(1, self.spec.n_step):
            step = _gather_rows(ring.steps, next_obs_slots)
            has_step = step.next_obs_offset > 0
            discounted_reward = np.float32(self.spec.discount**step_index) * step.reward
            reward = reward + jnp.where(has_step, discounted_reward, 0)
            terminated = terminated | (has_step & step.terminated)
            truncated = truncated | (has_step & step.truncated)
            duration = duration + has_step
            next_obs_slots = self._wrap(next_obs_slots + step.next_obs_offset)
        return Transition(
            obs=self._gather_observations(ring, slots),
            action=first_step.action,
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            next_obs=self._gather_observations(ring, next_obs_slots),
            duration=duration if self.spec.n_step > 1 else None,
        )

    # Writing

    def _set_priorities(self, ring: RingState, new_priorities: NewPriorities, is_enabled: Array) -> RingState:
        """Set the priorities of the steps that have not been overwritten since they were sampled."""
        assert ring.priorities is not None
        (laps, slots), priorities = jax.tree.map(jnp.ravel, new_priorities)
        is_present = is_enabled & (laps == ring.lap - (slots >= ring.head))
        weights = jnp.maximum(priorities, MIN_PRIORITY) ** np.float32(self.spec.priority_exponent)
        max_weight = jnp.where(is_present, weights, 0).max()  # an update that was not due may yield NaN
        return ring._replace(
            priorities=priority_tree.set_weights(ring.priorities, slots, weights, is_present),
            max_sampling_weight=jnp.maximum(ring.max_sampling_weight, max_weight),
        )

    def _write_rollout(self, ring: RingState, rollout: Transition, is_enabled: Array) -> RingState:
        """Write each step's `next_obs`, and also its `obs` unless the previous step has stored it."""
        max_row_count = 2 * self.stack.frames * rollout.reward.size
        # The first step can reuse a stored observation only if this write cannot overwrite it.
        oldest_offsets = ring.last_obs_offsets[0]
        first_continues = (oldest_offsets < 0) & (oldest_offsets >= max_row_count - self.capacity)
        is_obs_new = jnp.concatenate([~first_continues[None], rollout.done[:-1]])
        is_stack_new = self._find_new_stacks(rollout)
        obs_offsets, next_obs_offsets, row_count = _assign_rows(ring, is_obs_new, is_stack_new)
        row_count = jnp.where(is_enabled, row_count, 0)

        is_written = jnp.broadcast_to(is_enabled, is_obs_new.shape)
        is_obs_new = is_obs_new & is_enabled
        is_stack_new = is_stack_new & is_enabled
        ring = self._write_observations(ring, rollout.obs, obs_offsets, is_obs_new, is_obs_new)
        ring = self._write_observations(ring, rollout.next_obs, next_obs_offsets, is_written, is_stack_new)

        new_slots = self._wrap(ring.head + jnp.arange(max_row_count))
        is_new = jnp.arange(max_row_count) < row_count
        step_slots = self._wrap(ring.head + obs_offsets[0])
        steps = ring.steps._replace(
            next_obs_offset=_scatter_rows(
                ring.steps.next_obs_offset, jnp.zeros_like(new_slots), new_slots, is_new
            )
        )
        step_values = (
            rollout.action,
            rollout.reward,
            rollout.terminated,
            rollout.truncated,
            next_obs_offsets[0] - obs_offsets[0],
        )
        # The last field, next_frame_offset, was written with the observations.
        steps = StepRecord._make([*_scatter_rows(steps[:-1], step_values, step_slots, is_written), steps[-1]])

        priorities = ring.priorities
        if priorities is not None:
            is_step = jnp.arange(max_row_count + step_slots.size) >= max_row_count
            priorities = priority_tree.set_weights(
                priorities,
                slots=jnp.append(new_slots, step_slots),
                weights=is_step * ring.max_sampling_weight,
                mask=jnp.append(is_new, is_written),
            )
        last_obs_offsets = jnp.where(rollout.done[-1], 0, next_obs_offsets[:, -1] - row_count)
        return ring._replace(
            steps=steps,
            lap=ring.lap + (ring.head + row_count >= self.capacity),
            head=self._wrap(ring.head + row_count),
            last_obs_offsets=jnp.where(is_enabled, last_obs_offsets, ring.last_obs_offsets),
            priorities=priorities,
        )

    def _find_new_stacks(self, rollout: Transition) -> jax.Array:
        """Return a [T, B] mask of the steps whose `next_obs` is not their `obs` shifted by one frame."""
        is_new = jnp.zeros(rollout.reward.shape, bool)
        kept_frames = jax.tree.leaves(self.stack.split_frames(rollout.obs)[1:])
        older_frames = jax.tree.leaves(self.stack.split_frames(rollout.next_obs)[:-1])
        for kept_frame, older_frame in zip(kept_frames, older_frames):
            is_new |= (kept_frame != older_frame).reshape(*is_new.shape, -1).any(-1)
        return is_new

    def _write_observations(
        self, ring: RingState, obs: PyTree, offsets: jax.Array, mask: jax.Array, all_frames_mask: jax.Array
    ) -> RingState:
        """Write the [T, B, ...] observations that `mask` selects at the [frames, T, B] `offsets`.

        Outside `all_frames_mask`, only the newest frame is written, because the others are already stored.
        """
        stack = self.stack
        slots = self._wrap(ring.head + offsets)
        frame_masks = jnp.stack([*[all_frames_mask] * (stack.frames - 1), mask])
        stacked_paths = stack.get_stacked_paths(obs)
        leaves = iter(jax.tree.leaves(obs))

        def write_leaf(path: str, column: jax.Array) -> jax.Array:
            leaf = next(leaves)
            if path not in stacked_paths:
                return _scatter_rows(column, leaf, slots[0], mask)
            frames = jnp.stack(jnp.split(leaf, stack.frames, stack.axis))
            return _scatter_rows(column, frames, slots, frame_masks)

        frame_offsets = ring.steps.next_frame_offset
        for index in range(stack.frames - 1):
            frame_offsets = _scatter_rows(
                frame_offsets, offsets[index + 1] - offsets[index], slots[index], mask
            )
        return ring._replace(
            observations=map_with_paths(write_leaf, ring.observations),
            steps=ring.steps._replace(next_frame_offset=frame_offsets),
        )

    # Reading

    def _sample_uniform_slots(self, ring: RingState, key_data: Array, is_enabled: Array) -> jax.Array:
        """Sample among the slots that have a step, by rejection. The newest step's slot always qualifies."""
        size = jnp.where(ring.lap > 0, self.capacity, jnp.maximum(ring.head, 1)).astype(jnp.uint32)
        unbiased_limit = np.uint32(2**32 - 1) // size * size

        def try_candidates(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            attempt, slots = carry
            bits = _generate_bits(key_data + attempt, (_CANDIDATE_COUNT, *self.batch_shape))
            candidates = (bits % size).astype(jnp.int32)
            has_step = _gather_rows(ring.steps.next_obs_offset, candidates) > 0
            for candidate in jnp.where(has_step & (bits < unbiased_limit), candidates, -1):
                slots = jnp.where(slots < 0, candidate, slots)
            return attempt + 1, slots

        initial_carry = (jnp.uint32(0), jnp.full(self.batch_shape, jnp.where(is_enabled, -1, 0), jnp.int32))
        _, slots = jax.lax.while_loop(lambda carry: carry[1].min() < 0, try_candidates, initial_carry)
        return slots

    def _gather_observations(self, ring: RingState, slots: jax.Array) -> PyTree:
        """Return the observations whose oldest frames are at `slots`."""
        frame_slots = [slots]
        while len(frame_slots) < self.stack.frames:
            offsets = _gather_rows(ring.steps.next_frame_offset, frame_slots[-1])
            frame_slots.append(self._wrap(frame_slots[-1] + offsets))
        frames = _gather_rows(ring.observations, jnp.stack(frame_slots, axis=-1))
        return self.stack.stack_frames(frames, slots.ndim)

    def _wrap(self, positions: Array) -> jax.Array:
        """Return the slots of positions that are less than one capacity outside the ring."""
        positions = jnp.where(positions < 0, positions + self.capacity, positions)
        return jnp.where(positions >= self.capacity, positions - self.capacity, positions)


def _assign_rows(
    ring: RingState, is_obs_new: jax.Array, is_stack_new: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Compute `assign_row_ids` for valid steps, as offsets from the head."""
    frame_count = len(ring.last_obs_offsets)
    row_counts = frame_count * is_obs_new + 1 + (frame_count - 1) * is_stack_new
    ends = row_counts.cumsum(dtype=jnp.int32).reshape(row_counts.shape)
    obs_offsets: list[jax.Array] = []
    next_obs_offsets: list[jax.Array] = []
    for frame in reversed(range(frame_count)):
        next_offsets = ends - frame_count + frame
        if obs_offsets:
            next_offsets = jnp.where(is_stack_new, next_offsets, obs_offsets[0])
        previous_offsets = jnp.concatenate([ring.last_obs_offsets[frame][None], next_offsets[:-1]])
        offsets = jnp.where(is_obs_new, ends - row_counts + frame, previous_offsets)
        obs_offsets.insert(0, offsets.astype(jnp.int32))
        next_obs_offsets.insert(0, next_offsets)
    return jnp.stack(obs_offsets), jnp.stack(next_obs_offsets), ends[-1, -1]


def _gather_rows(columns: PyTree, slots: jax.Array) -> PyTree:
    return jax.tree.map(
        lambda column: column.at[slots].get(mode="promise_in_bounds", wrap_negative_indices=False), columns
    )


def _scatter_rows(columns: PyTree, values: PyTree, slots: jax.Array, mask: jax.Array) -> PyTree:
    """Write `values` where `mask` is set. Those slots must be distinct."""

    def scatter_leaf(column: jax.Array, leaf: jax.Array) -> jax.Array:
        # Distinct indices, also for the dropped writes, make a GPU's scatter deterministic and parallel.
        indices = jnp.where(mask.ravel(), slots.ravel(), len(column) + jnp.arange(slots.size))
        rows = leaf.reshape(slots.size, *column.shape[1:]).astype(column.dtype)
        return column.at[indices].set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)

    return jax.tree.map(scatter_leaf, columns, values)


def _generate_bits(key_data: Array, shape: tuple[int, ...]) -> jax.Array:
    """Return uint32 values from a keyed hash of their index, which unlike Threefry fuses into one kernel."""
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for word in (key_data[0], key_data[1]):
        # MurmurHash3's finalizer, which is a bijection.
        bits = bits + word
        bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
        bits = bits ^ (bits >> 16)
    return bits
