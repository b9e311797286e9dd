"""Samplers that turn each round's rollout into the batch that an online algorithm trains on."""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from covey.core.errors import InputError
from covey.core.memory import check_available_memory
from covey.core.pytree import tree_nbytes
from covey.core.schema import from_record, storage_keys, to_record
from covey.distributed.replay.replay_buffer import TransitionMemory
from covey.distributed.replay.ring_buffer import Segment, divide_capacity
from covey.envs.base.frame_stack import FrameStack
from covey.envs.base.seeding import Stream, derive_key_data
from covey.envs.base.transition import Transition
from covey.learners.batch_specs import Gradients, Newest, Replay
from covey.learners.parallel import Host

MAX_BATCHES_IN_FLIGHT = 3  # one being sampled, one prefetched and one in use
_MAX_STEPS_PER_UPDATE = 10**6

type PriorityUpdate = tuple[np.ndarray, np.ndarray]  # (row ids, their new priorities)


class SampledBatch(NamedTuple):
    """The training data of one round."""

    batch: Transition | None = None  # None if no update is due
    update_count: int = 0
    row_ids: np.ndarray | None = None  # [update_count, batch_size] in the replay buffer


class BatchSampler(Protocol):
    """Produces one `SampledBatch` for each rollout of one learner host."""

    @property
    def batch_shapes(self) -> Transition:
        """The shapes and dtypes of every batch."""

    @property
    def replay_buffer(self) -> TransitionMemory | None:
        """The replay buffer, if the sampler has one."""

    def sample_batch(
        self, rollout: Transition, reset_mask: np.ndarray | None, priority_update: PriorityUpdate | None
    ) -> SampledBatch:
        """Consume the next rollout and return its round's batch.

        Args:
            rollout: [T, B, ...] transitions.
            reset_mask: [B] mask of the envs that were reset in mid-episode before this rollout, if any.
            priority_update: Priorities to set before the rollout is appended.
        """

    def snapshot(self, first_unsaved_id: int | None) -> tuple[dict[str, Any] | None, list[Segment]]:
        """Return the sampler's state as plain data, and the replay buffer's unsaved segments.

        Args:
            first_unsaved_id: The id of the first unsaved row, or None to omit the replay buffer.
        """

    def restore(self, record: Any, segments: Iterable[Segment] | None) -> bool:
        """Restore a snapshot.

        Args:
            record: The state from `snapshot`.
            segments: The replay buffer's saved segments, or None to resume with an empty buffer.

        Returns:
            False if the sampler has a replay buffer that was not restored, and otherwise True.
        """


class OnPolicySampler:
    """A `BatchSampler` whose batch is the rollout itself. It is read once, so it needs no replay buffer."""

    replay_buffer = None

    def __init__(self, spec: Newest | Gradients, rollout_shapes: Transition) -> None:
        self._update_count = spec.updates
        self.batch_shapes = rollout_shapes

    def sample_batch(
        self, rollout: Transition, reset_mask: np.ndarray | None, priority_update: PriorityUpdate | None
    ) -> SampledBatch:
        return SampledBatch(rollout, self._update_count)

    def snapshot(self, first_unsaved_id: int | None) -> tuple[None, list[Segment]]:
        return None, []

    def restore(self, record: None, segments: Iterable[Segment] | None) -> bool:
        return True


@storage_keys(
    "env_steps", "due_update_count", rng_state="generator", warm_up_steps="warm_up", buffer_record="memory"
)
class _ReplaySamplerSnapshot(NamedTuple):
    """The stored state of a `ReplaySampler`."""

    rng_state: Mapping[str, Any]
    env_steps: int
    warm_up_steps: int | None = None  # absent in some stored runs
    buffer_record: dict[str, Any] | None = None  # None if the replay buffer was not saved
    due_update_count: int | None = None  # of a rollout that was appended, but whose sampling raised


class ReplaySampler:
    """A `BatchSampler` that samples from a replay buffer at a fixed ratio of updates to env steps.

    Every batch is [max_update_count, batch_size, ...], so that the update is compiled once. Its `valid` field
    marks the updates that are due.

    Args:
        spec: The algorithm's replay specification.
        rollout_shapes: The [T, B, ...] shapes and dtypes of this host's shard of a rollout.
        frame_stack: The frame stacking of the observations.
        seed: The run's seed.
        total_steps: The length of the run, in env steps.
        host: This learner host.
        offline_transitions: [N, ...] batches that prefill the buffer and count toward the warm-up.

    Raises:
        InputError: The buffer does not fit in RAM, `offline_transitions` do not fit in the buffer, the run
            ends before its first update, or several hosts could disagree on the number of updates.
    """

    buffer_class = TransitionMemory

    def __init__(
        self,
        spec: Replay,
        rollout_shapes: Transition,
        frame_stack: FrameStack,
        seed: int,
        total_steps: int,
        host: Host,
        offline_transitions: Iterable[Transition] | None = None,
    ) -> None:
        has_invalid_steps = rollout_shapes.valid is not None
        if host.world_size > 1 and has_invalid_steps:
            raise InputError(
                f"all {host.world_size} learner hosts must take the same number of updates, but autoreset "
                "steps and absent agents do not count toward updates_per_step. "
                "Use one host, or give a vector env autoreset_mode=AutoresetMode.SAME_STEP."
            )
        self._host = host
        stream_indices = (host.rank,) if host.world_size > 1 else ()
        self._rng = np.random.default_rng(derive_key_data(seed, Stream.REPLAY, *stream_indices))
        self._updates_per_step = max(
            Fraction(spec.updates_per_step).limit_denominator(_MAX_STEPS_PER_UPDATE),
            Fraction(1, _MAX_STEPS_PER_UPDATE),
        )
        self._env_steps = 0  # valid steps, on all hosts
        self._due_update_count: int | None = None  # from appending a rollout until its batch is sampled
        self.replay_buffer = _allocate_replay_buffer(
            self.buffer_class, spec, rollout_shapes, frame_stack, host
        )

        steps_per_round = rollout_shapes.reward.size * host.world_size
        max_update_count = math.ceil(self._updates_per_step * steps_per_round)
        batch_shape = (max_update_count, spec.batch_size // host.world_size)
        self.batch_shapes = _get_batch_shapes(spec, rollout_shapes, batch_shape)
        check_available_memory(
            self.replay_buffer.nbytes + MAX_BATCHES_IN_FLIGHT * tree_nbytes(self.batch_shapes),
            f"storing the replay buffer and {max_update_count:,} batches per round",
            "Lower updates_per_step, batch_size, num_envs, rollout_steps or replay_capacity.",
        )

        prefilled_step_count = self._prefill_buffer(offline_transitions or ())
        self._warm_up_steps = max(spec.warm_up - prefilled_step_count, 0)

        # A run ends with a whole round, but with invalid steps, `total_steps` is the only lower bound on the
        # number of valid steps.
        final_env_steps = total_steps
        if not has_invalid_steps:
            final_env_steps = math.ceil(total_steps / steps_per_round) * steps_per_round
        if self._count_due_updates(final_env_steps) == 0:
            first_update_step = self._warm_up_steps + math.ceil(1 / self._updates_per_step)
            raise InputError(
                f"`steps` is {total_steps:,}, so the run would end before its first update, which is due at "
                f"step {first_update_step:,}. Increase `steps` or lower warm_up."
            )

    def sample_batch(
        self, rollout: Transition, reset_mask: np.ndarray | None, priority_update: PriorityUpdate | None
    ) -> SampledBatch:
        if self._due_update_count is None:  # otherwise it was appended before the run failed and was resumed
            self._due_update_count = self._append_rollout(rollout, reset_mask, priority_update)
        rng_state = self._rng.bit_generator.state
        try:
            sample = self._sample_updates(self._due_update_count)
        except BaseException:
            self._rng.bit_generator.state = rng_state
            raise
        self._due_update_count = None
        return sample

    def _append_rollout(
        self, rollout: Transition, reset_mask: np.ndarray | None, priority_update: PriorityUpdate | None
    ) -> int:
        """Update the replay buffer, and return the number of updates that are due."""
        if priority_update is not None:
            self.replay_buffer.set_priorities(*priority_update)
        if reset_mask is not None:
            self.replay_buffer.mark_discontinuity(reset_mask)
        self.replay_buffer.append(rollout)

        previous_update_count = self._count_due_updates(self._env_steps)
        self._env_steps += int(rollout.valid_mask.sum()) * self._host.world_size
        return self._count_due_updates(self._env_steps) - previous_update_count

    def _sample_updates(self, update_count: int) -> SampledBatch:
        if update_count == 0:
            return SampledBatch()
        batch, row_ids = self.replay_buffer.sample(self.batch_shapes.reward.shape, self._rng)
        is_valid = np.zeros(row_ids.shape, bool)
        is_valid[:update_count] = True
        return SampledBatch(batch._replace(valid=is_valid), update_count, row_ids[:update_count])

    def snapshot(self, first_unsaved_id: int | None) -> tuple[dict[str, Any], list[Segment]]:
        buffer_record = None
        segments: list[Segment] = []
        if first_unsaved_id is not None:
            buffer_record, segments = self.replay_buffer.snapshot(first_unsaved_id)
        state = _ReplaySamplerSnapshot(
            rng_state=self._rng.bit_generator.state,
            env_steps=self._env_steps,
            warm_up_steps=self._warm_up_steps,
            buffer_record=buffer_record,
            due_update_count=self._due_update_count,
        )
        return to_record(state), segments

    def restore(self, record: Mapping[str, Any], segments: Iterable[Segment] | None) -> bool:
        """Restore a snapshot, and return whether it had the replay buffer. If not, the warm-up repeats."""
        state = from_record(_ReplaySamplerSnapshot, record)
        self._rng.bit_generator.state = state.rng_state
        if state.buffer_record is None or segments is None:
            return False
        self.replay_buffer.restore(state.buffer_record, segments)
        self._env_steps = state.env_steps
        self._due_update_count = state.due_update_count
        if state.warm_up_steps is not None:
            self._warm_up_steps = state.warm_up_steps
        return True

    def _prefill_buffer(self, batches: Iterable[Transition]) -> int:
        """Append this host's shard of each [N, ...] batch, and return the number of steps on all hosts."""

        def shard_as_rollout(leaf: np.ndarray) -> np.ndarray:
            return np.array_split(leaf, self._host.world_size)[self._host.rank][:, None]

        step_count = 0
        for transitions in batches:
            step_count += len(transitions.reward)
            rollout = jax.tree.map(shard_as_rollout, transitions)
            if len(rollout.reward):
                self.replay_buffer.append(rollout)
            if self.replay_buffer.appended_count > self.replay_buffer.capacity:
                raise InputError(
                    f"data does not fit in the replay buffer, which was full by step {step_count:,}. "
                    "Raise replay_capacity, or select fewer files."
                )
        self.replay_buffer.mark_discontinuity(slice(None))
        return step_count

    def _count_due_updates(self, env_steps: int) -> int:
        """Return the total number of updates that are due after `env_steps`."""
        return math.floor(max(env_steps - self._warm_up_steps, 0) * self._updates_per_step)


def _allocate_replay_buffer(
    buffer_class: type[TransitionMemory],
    spec: Replay,
    rollout_shapes: Transition,
    frame_stack: FrameStack,
    host: Host,
) -> TransitionMemory:
    replay_buffer = buffer_class(
        divide_capacity(spec.capacity, host.world_size),
        n_step=spec.n_step,
        discount=spec.discount,
        priority_exponent=spec.priority_exponent,
        importance_exponent=spec.importance_exponent,
        stack=frame_stack,
    )
    replay_buffer.allocate(jax.tree.map(lambda leaf: np.zeros(leaf.shape[1:], leaf.dtype), rollout_shapes))
    return replay_buffer


def _get_batch_shapes(spec: Replay, rollout_shapes: Transition, batch_shape: tuple[int, int]) -> Transition:
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(batch_shape + leaf.shape[2:], leaf.dtype), rollout_shapes
    )
    return shapes._replace(
        extras=(),
        info=(),
        valid=shapes.terminated,
        duration=shapes.reward if spec.n_step > 1 else None,
        weight=shapes.reward if spec.priority_exponent else None,
    )
