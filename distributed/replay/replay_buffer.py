"""A replay buffer for transitions, with deduplicated observations, n-step returns and priorities."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.core.errors import InputError
from covey.core.pytree import PyTree, to_host, tree_index
from covey.core.schema import from_record, to_record
from covey.distributed.replay.ring_buffer import RingBuffer, Segment
from covey.distributed.replay.sum_tree import SumTree
from covey.distributed.replay.transition_layout import (
    BufferSnapshot,
    StepRecord,
    assign_row_ids,
    make_step_record,
)
from covey.envs.base.frame_stack import FrameStack, are_rows_equal
from covey.envs.base.transition import Transition

MIN_PRIORITY = 1e-6  # keeps every step's sampling probability above zero
_NO_FRAME_STACK = FrameStack()
NO_ROW = -1


class TransitionSample(NamedTuple):
    """The result of `TransitionMemory.sample`."""

    transitions: Transition  # [*shape, ...]; `duration` counts steps, and `weight` is the importance weight
    ids: np.ndarray  # [*shape] row ids, for `set_priorities`


class TransitionMemory(RingBuffer):
    """A replay buffer for transitions, with n-step returns and optional prioritized experience replay.

    Each observation is stored once, so an episode of n steps takes n + 1 rows. With a `stack` of k frames,
    each frame is stored once, and the episode takes n + k rows.

    Args:
        capacity: A number of rows, or a size such as "2 GB".
        n_step: The maximum number of rewards in a sampled transition's return, which ends with its episode.
        discount: The discount factor of the n-step return.
        priority_exponent: A step is sampled in proportion to its priority to this power (Schaul et al.
            2016). 0 gives uniform sampling.
        importance_exponent: A step's importance weight is its sampling probability to minus this power.
        stack: The frame stacking of the observations.

    Raises:
        InputError: An argument is out of range.
    """

    def __init__(
        self,
        capacity: int | str,
        *,
        n_step: int = 1,
        discount: float = 0.99,
        priority_exponent: float = 0.0,
        importance_exponent: float = 0.4,
        stack: FrameStack = _NO_FRAME_STACK,
    ) -> None:
        unit_interval_values = (discount, priority_exponent, importance_exponent)
        if n_step < 1 or not all(0 <= value <= 1 for value in unit_interval_values):
            raise InputError(
                "n_step must be at least 1, and the discount and exponents must be between 0 and 1, but got "
                f"{n_step=}, {discount=}, {priority_exponent=}, {importance_exponent=}"
            )
        super().__init__(capacity)
        self.n_step = n_step
        self.discount = discount
        self.priority_exponent = priority_exponent
        self.importance_exponent = importance_exponent
        self.stack = stack
        # [frames, B] row ids of each env's last observation, or NO_ROW if its next step cannot reuse it.
        self._last_obs_ids = np.zeros((0, 0), np.int64)
        self._sum_tree: SumTree | None = None
        self._max_sampling_weight = 1.0  # the initial weight of a new step

    def allocate(self, example: Transition) -> None:
        """Allocate the buffer now, instead of in the first `append`.

        Args:
            example: One [B, ...] step of all envs, which defines the shapes and dtypes.

        Raises:
            InputError: The observations do not match `stack`, or the capacity is too small for B envs or too
                large for the available RAM.
        """
        self.stack.check_compatible(example.obs)
        # The order of the two record arrays is part of the stored format: it numbers a segment's columns.
        self._allocate_record_arrays(
            [self.stack.get_newest_frame(example.obs), make_step_record(example)],
            extra_row_bytes=SumTree.MAX_BYTES_PER_SLOT if self.priority_exponent else 0,
        )
        self._observations, self._steps = self._record_arrays
        self._sum_tree = SumTree(self.capacity) if self.priority_exponent else None
        self._check_capacity(env_count=len(example.reward))

    def append(self, rollout: Transition) -> None:
        """Append a rollout, overwriting the oldest rows if the buffer is full.

        A step continues the previous step of its env, also across calls, if its `obs` equals that step's
        `next_obs`. New steps get the highest priority so far. `extras` are not stored.

        Args:
            rollout: Time-major [T, B, ...] transitions, without `duration`.

        Raises:
            InputError: The rollout is not [T, B, ...], it does not match the earlier rollouts, or the
                capacity is too small for B envs.
        """
        rollout = to_host(rollout)
        rollout = rollout._replace(
            terminated=rollout.terminated.astype(bool),
            truncated=rollout.truncated.astype(bool),
            valid=rollout.valid_mask.astype(bool),
        )
        leading_shapes = {leaf.shape[:2] for leaf in jax.tree.leaves(rollout)}
        if rollout.duration is not None or rollout.reward.ndim != 2 or len(leading_shapes) > 1:
            raise InputError(
                "a rollout must have no duration, and all its leaves must have the same leading shape "
                f"[T, B]. The leading shapes are {sorted(leading_shapes)}."
            )
        step_count, env_count = rollout.reward.shape
        first_step = tree_index(rollout, 0)
        if not self._record_arrays:
            self.allocate(first_step)
        for obs in (first_step.obs, first_step.next_obs):
            self.stack.check_compatible(obs)
            self._observations.check_same_structure(self.stack.get_newest_frame(obs))
        self._steps.check_same_structure(make_step_record(first_step))
        self._check_capacity(env_count)
        # A longer write could wrap around and overwrite its own observations.
        steps_per_write = self.capacity // self._get_max_rows_per_step(env_count)
        for start in range(0, step_count, steps_per_write):
            self._write_rollout(tree_index(rollout, slice(start, start + steps_per_write)))

    def sample(self, shape: int | tuple[int, ...], rng: np.random.Generator) -> TransitionSample:
        """Sample n-step transitions, with replacement.

        Args:
            shape: The batch size or batch shape.
            rng: The random generator.

        Returns:
            The [*shape, ...] transitions and their row ids. If `n_step` exceeds 1, `duration` is the number
            of steps that each spans. With priorities, `weight` holds the importance weights, normalized so
            that their maximum along the last axis is 1.

        Raises:
            InputError: The buffer is empty.
        """
        self._check_not_empty()
        if self._sum_tree is None:
            slots = self._sample_uniform_slots(shape, rng)
            importance_weights = None
        else:
            slots = self._sum_tree.find_slots(rng.random(shape) * self._sum_tree.total_weight)
            importance_weights = self._compute_importance_weights(self._sum_tree.get_weights(slots))
        transitions, next_obs_slots = self._gather_n_step_transitions(slots)
        # One gather for both observations fetches the frames that they share only once.
        obs_pairs = self._gather_observations(np.stack([slots, next_obs_slots]))
        transitions = transitions._replace(
            obs=tree_index(obs_pairs, 0), next_obs=tree_index(obs_pairs, 1), weight=importance_weights
        )
        return TransitionSample(transitions, self._get_row_ids(slots))

    def set_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        """Set the priorities of sampled steps. Steps that have since been overwritten are ignored.

        Args:
            ids: Row ids from `sample`.
            priorities: Finite, non-negative priorities, with the shape of `ids`.

        Raises:
            InputError: `priority_exponent` is 0, or `priorities` is invalid.
        """
        if self._sum_tree is None:
            raise InputError(
                "this replay buffer has no priorities. Create it with a priority_exponent above 0."
            )
        ids = np.asarray(ids)
        priorities = np.asarray(priorities)
        if priorities.shape != ids.shape or not (np.isfinite(priorities) & (priorities >= 0)).all():
            raise InputError(
                f"priorities must be finite and non-negative, and must have the shape of ids, {ids.shape}. "
                f"Their shape is {priorities.shape}."
            )
        is_present = ids >= self.oldest_row_id
        weights = np.maximum(priorities[is_present], MIN_PRIORITY, dtype=float) ** self.priority_exponent
        self._sum_tree.set_weights(ids[is_present] % self.capacity, weights)
        self._max_sampling_weight = weights.max(initial=self._max_sampling_weight)

    def mark_discontinuity(self, env_mask: np.ndarray | slice) -> None:
        """Prevent the next step of some envs from continuing their last, even if the observations match.

        Args:
            env_mask: A [B] mask or a slice that selects the envs.
        """
        if self._last_obs_ids.size:
            self._last_obs_ids[:, env_mask] = NO_ROW

    def snapshot(self, first_unsaved_id: int) -> tuple[dict[str, Any], list[Segment]]:
        """Copy the buffer's state for an incremental checkpoint.

        Args:
            first_unsaved_id: The id of the first row that no earlier snapshot's segments contain.

        Returns:
            The state as plain data, and the rows from `first_unsaved_id` on that are immutable. The row of
            an env's last observation has no step written yet, so it is mutable. That row and all newer rows
            are in the state.
        """
        pending_ids = self._last_obs_ids[self._last_obs_ids != NO_ROW]
        first_mutable_id = int(pending_ids.min(initial=self.appended_count))
        mutable_segments = self.copy_segments(first_mutable_id, self.appended_count)
        sampling_weights = None
        if self._sum_tree is not None:
            sampling_weights = self._sum_tree.get_weights(np.arange(len(self)))
        state = BufferSnapshot(
            appended_count=self.appended_count,
            mutable_segments=[
                (segment.start_id, segment.end_id, segment.columns) for segment in mutable_segments
            ],
            last_obs_ids=self._last_obs_ids.copy(),
            sampling_weights=sampling_weights,
            max_sampling_weight=float(self._max_sampling_weight),
        )
        return to_record(state), self.copy_segments(first_unsaved_id, first_mutable_id)

    def restore(self, record: Mapping[str, Any], segments: Iterable[Segment]) -> None:
        """Replace the contents of an allocated buffer by a snapshot.

        Args:
            record: The state from the last `snapshot`.
            segments: The segments from that snapshot and the earlier ones, in order of id.

        Raises:
            InputError: The stored rows do not match this buffer's.
        """
        state = from_record(BufferSnapshot, record)
        mutable_segments = [
            Segment(start_id=start_id, end_id=end_id, columns=columns)
            for start_id, end_id, columns in state.mutable_segments
        ]
        self.restore_segments(itertools.chain(segments, mutable_segments))
        self.appended_count = state.appended_count
        self._last_obs_ids = state.last_obs_ids
        self._max_sampling_weight = state.max_sampling_weight
        if self._sum_tree is not None:
            assert state.sampling_weights is not None
            self._sum_tree = SumTree(self.capacity)
            self._sum_tree.set_weights(np.arange(len(self)), state.sampling_weights)

    # Writing

    def _get_max_rows_per_step(self, env_count: int) -> int:
        """Return the rows that one step of all envs takes if no frame is shared."""
        return 2 * self.stack.frames * env_count

    def _check_capacity(self, env_count: int) -> None:
        min_capacity = self._get_max_rows_per_step(env_count)
        if self.capacity < min_capacity:
            raise InputError(
                f"a replay buffer for {env_count} envs needs a capacity of at least {min_capacity} rows, "
                f"but its capacity is {self.capacity}"
            )

    def _write_rollout(self, rollout: Transition) -> None:
        """Write each step's `next_obs`, and also its `obs` unless the previous step has stored it."""
        is_valid = np.asarray(rollout.valid_mask)
        is_obs_new = is_valid & ~self._find_continuing_steps(rollout)
        is_stack_new = is_valid & ~self.stack.is_shifted_by_one_frame(rollout.obs, rollout.next_obs)
        obs_ids, next_obs_ids, end_id = assign_row_ids(
            self.appended_count, self._last_obs_ids, is_valid, is_obs_new, is_stack_new
        )
        self._last_obs_ids = np.where((is_valid & ~rollout.done)[-1], next_obs_ids[:, -1], NO_ROW)

        step_columns = self._steps.get_columns()
        new_slots = np.arange(self.appended_count, end_id) % self.capacity
        self.appended_count = end_id
        step_columns.next_obs_offset[new_slots] = 0
        self._write_observations(rollout.obs, obs_ids, is_obs_new, is_obs_new)
        self._write_observations(rollout.next_obs, next_obs_ids, is_valid, is_stack_new)

        step_ids = obs_ids[0]
        steps = make_step_record(rollout)._replace(next_obs_offset=next_obs_ids[0] - step_ids)
        # The last field, next_frame_offset, was written with the observations.
        self._scatter_rows(step_columns[:-1], steps[:-1], step_ids, is_valid)
        if self._sum_tree is not None:
            self._sum_tree.set_weights(new_slots, 0.0)
            self._sum_tree.set_weights(step_ids[is_valid] % self.capacity, self._max_sampling_weight)

    def _find_continuing_steps(self, rollout: Transition) -> np.ndarray:
        """Return a [T, B] mask of the steps whose `obs` is stored as the previous step's `next_obs`."""
        step_count, env_count = rollout.reward.shape
        if self._last_obs_ids.shape[1] != env_count:
            self._last_obs_ids = np.full((self.stack.frames, env_count), NO_ROW)

        # The first step can reuse a stored observation only if this write cannot overwrite it.
        max_end_id = self.appended_count + self._get_max_rows_per_step(env_count) * step_count
        first_continues = self._last_obs_ids[0] >= max(max_end_id - self.capacity, 0)
        last_obs = self._gather_observations(self._last_obs_ids[0] % self.capacity)
        first_continues &= are_rows_equal(last_obs, tree_index(rollout.obs, 0), (env_count,))

        has_same_obs = are_rows_equal(
            tree_index(rollout.next_obs, np.s_[:-1]),
            tree_index(rollout.obs, np.s_[1:]),
            (step_count - 1, env_count),
        )
        rest_continue = (rollout.valid_mask & ~rollout.done)[:-1] & has_same_obs
        return np.concatenate([first_continues[None], rest_continue])

    def _write_observations(
        self, obs: PyTree, frame_ids: np.ndarray, mask: np.ndarray, all_frames_mask: np.ndarray
    ) -> None:
        """Write the [T, B, ...] observations that `mask` selects into the [frames, T, B] `frame_ids`.

        Outside `all_frames_mask`, only the newest frame is written, because the others are already stored.
        """
        stack = self.stack
        columns = self._observations.get_columns()
        self._scatter_rows(
            stack.get_unstacked_leaves(columns), stack.get_unstacked_leaves(obs), frame_ids[0], mask
        )
        if stack.frames == 1:
            return
        frame_columns = stack.get_stacked_leaves(columns)
        offset_column = self._steps.get_columns().next_frame_offset
        for index, frame in enumerate(stack.split_frames(obs)):
            frame_mask = mask if index == stack.frames - 1 else all_frames_mask
            self._scatter_rows(frame_columns, frame, frame_ids[index], frame_mask)
            if index > 0:
                previous_ids = frame_ids[index - 1]
                self._scatter_rows(offset_column, frame_ids[index] - previous_ids, previous_ids, mask)

    def _scatter_rows(self, columns: PyTree, values: PyTree, row_ids: np.ndarray, mask: np.ndarray) -> None:
        selection = ... if mask.all() else mask  # indexing with a mask copies the values
        slots = row_ids[selection] % self.capacity
        for column, leaf in zip(jax.tree.leaves(columns), jax.tree.leaves(values)):
            column[slots] = leaf[selection]

    # Reading

    def _sample_uniform_slots(self, shape: int | tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Sample among the slots that have a step, by rejection. The newest step's slot always qualifies."""
        next_obs_offsets = self._steps.get_columns().next_obs_offset
        slots = rng.integers(len(self), size=shape)
        rejected_indices = np.flatnonzero(next_obs_offsets[slots] == 0)
        while rejected_indices.size:
            new_slots = rng.integers(len(self), size=rejected_indices.size)
            slots.flat[rejected_indices] = new_slots
            rejected_indices = rejected_indices[next_obs_offsets[new_slots] == 0]
        return slots

    def _compute_importance_weights(self, sampling_weights: np.ndarray) -> np.ndarray:
        ratios = sampling_weights.min(-1, keepdims=True) / sampling_weights
        return (ratios**self.importance_exponent).astype(np.float32)

    def _get_row_ids(self, slots: np.ndarray) -> np.ndarray:
        wrap_count, newest_slot = divmod(self.appended_count - 1, self.capacity)
        is_from_previous_wrap = slots > newest_slot
        return slots + (wrap_count - is_from_previous_wrap) * self.capacity

    def _gather_n_step_transitions(self, slots: np.ndarray) -> tuple[Transition, np.ndarray]:
        """Return the n-step transitions from `slots` without observations, and the slots of their `next_obs`.

        The sum ends with the episode, because an episode's final observation has no step.
        """
        first_step: StepRecord = self._steps.gather_rows(slots)
        reward = first_step.reward
        terminated = first_step.terminated
        truncated = first_step.truncated
        duration = np.ones(slots.shape, np.float32) if self.n_step > 1 else None
        next_obs_slots = slots + first_step.next_obs_offset
        for step_index in range(1, self.n_step):
            step = self._steps.gather_rows(next_obs_slots)
            has_step = step.next_obs_offset > 0
            reward = reward + np.float32(self.discount**step_index) * np.where(has_step, step.reward, 0)
            terminated = terminated | (has_step & step.terminated)
            truncated = truncated | (has_step & step.truncated)
            duration = duration + has_step
            next_obs_slots = next_obs_slots + step.next_obs_offset
        transitions = Transition((), first_step.action, reward, terminated, truncated, (), duration=duration)
        return transitions, next_obs_slots

    def _gather_observations(self, slots: np.ndarray) -> PyTree:
        """Return the observations whose oldest frames are at `slots`."""
        frame_slots = [slots]
        while len(frame_slots) < self.stack.frames:
            frame_slots.append(frame_slots[-1] + self._steps.gather_rows(frame_slots[-1]).next_frame_offset)
        frames = self._observations.gather_rows(np.stack(frame_slots, axis=-1))
        return self.stack.stack_frames(frames, slots.ndim)
