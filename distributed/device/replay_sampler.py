"""The host's handle on a `ReplayRing`: prefilling, checkpoints, and the batches of the host loop."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.core.compilation import jit
from covey.core.devices import get_local_devices
from covey.core.errors import InputError
from covey.core.memory import check_available_memory
from covey.core.pytree import Array, PyTree, flatten_with_paths, to_host
from covey.core.schema import from_record, storage_keys, to_record
from covey.distributed.device import priority_tree
from covey.distributed.device.replay_ring import NO_LAP, NewPriorities, ReplayRing, RingState, RowIds
from covey.distributed.replay.batch_sampler import PriorityUpdate, ReplaySampler, SampledBatch
from covey.distributed.replay.replay_buffer import NO_ROW, TransitionMemory
from covey.distributed.replay.ring_buffer import Segment
from covey.distributed.replay.transition_layout import BufferSnapshot
from covey.envs.base.frame_stack import FrameStack
from covey.envs.base.seeding import Stream, derive_key_data
from covey.envs.base.transition import Transition
from covey.learners.batch_specs import Replay

_MAX_CAPACITY = 2**29  # so that the sum of a slot and an offset fits an int32


class DeviceReplayBuffer(TransitionMemory):
    """A `TransitionMemory` that is prefilled or restored on the host, and then moves to a device.

    After `take_ring`, it only writes snapshots, of the state that was last passed to `store_ring`.
    """

    _ring: RingState | None = None

    def take_ring(self, env_count: int) -> RingState:
        """Return the contents. This buffer keeps no reference to them, so the caller may donate them."""
        ring = self._move_to_device(env_count) if self._ring is None else self._ring
        self._ring = None
        return ring

    def store_ring(self, ring: RingState | None) -> None:
        """Keep `ring` as the contents, or with None, release them."""
        self._ring = ring

    def record_position(self, lap: Array, head: Array) -> None:
        """Update `appended_count` from the fields of the newest `RingState`."""
        self.appended_count = int(lap) * self.capacity + int(head)

    def snapshot(self, first_unsaved_id: int) -> tuple[dict[str, Any], list[Segment]]:
        ring = self._ring
        if ring is None:
            return super().snapshot(first_unsaved_id)
        offsets = np.asarray(ring.last_obs_offsets).astype(np.int64)
        self._last_obs_ids = np.where(offsets < 0, self.appended_count + offsets, NO_ROW)
        self._max_sampling_weight = float(ring.max_sampling_weight)
        record, segments = super().snapshot(first_unsaved_id)
        if ring.priorities is not None:
            sampling_weights = np.asarray(ring.priorities[0]).ravel()[: len(self)].astype(float)
            record = to_record(
                from_record(BufferSnapshot, record)._replace(sampling_weights=sampling_weights)
            )
        return record, segments

    def _copy_rows(self, start_slot: int, row_count: int) -> dict[str, np.ndarray]:
        if self._ring is None:
            return super()._copy_rows(start_slot, row_count)
        # Each size is compiled, so it is rounded up to a power of two.
        padded_count = min(1 << row_count.bit_length(), self.capacity)
        padded_start = min(start_slot, self.capacity - padded_count)
        rows = _slice_rows([self._ring.observations, self._ring.steps], padded_start, padded_count)
        selection = slice(start_slot - padded_start, start_slot - padded_start + row_count)
        return {path: column[selection].copy() for path, column in flatten_with_paths(to_host(rows)).items()}

    def build_ring(self, env_count: int) -> RingState:
        """Return the contents, without a copy, while they have not moved to the device."""
        last_obs_offsets = np.zeros((self.stack.frames, env_count), np.int32)
        if self._last_obs_ids.shape == last_obs_offsets.shape:
            has_row = self._last_obs_ids != NO_ROW
            last_obs_offsets[has_row] = self._last_obs_ids[has_row] - self.appended_count
        priorities = None
        if self._sum_tree is not None:
            sampling_weights = self._sum_tree.get_weights(np.arange(self.capacity)).astype(np.float32)
            priorities = _build_tree(sampling_weights)
        lap, head = divmod(self.appended_count, self.capacity)
        return RingState(
            observations=self._observations.get_columns(),
            steps=self._steps.get_columns(),
            lap=np.array(lap, np.int32),
            head=np.array(head, np.int32),
            last_obs_offsets=last_obs_offsets,
            priorities=priorities,
            max_sampling_weight=np.array(self._max_sampling_weight, np.float32),
        )

    def _move_to_device(self, env_count: int) -> RingState:
        ring = self.build_ring(env_count)
        ring = jax.block_until_ready(jax.device_put(ring, get_local_devices()[0], may_alias=False))
        self._sum_tree = None
        for record_array in self._record_arrays:
            record_array.allocate(0)
        return ring


@storage_keys("holds_next_rollout")
class _DeviceSamplerSnapshot(NamedTuple):
    """The entries that a `DeviceReplaySampler` adds to the snapshot of a `ReplaySampler`."""

    holds_next_rollout: bool


class DeviceReplaySampler(ReplaySampler):
    """A `ReplaySampler` that runs the functions of a `ReplayRing`. See the base class for the arguments.

    The device loop compiles the same functions into its program, and then reports its progress here.

    Attributes:
        holds_next_rollout: Whether the device loop has appended the rollout of a round that it then rejected.

    Raises:
        InputError: The buffer has too many rows, or does not fit in the device's memory.
    """

    buffer_class = DeviceReplayBuffer
    replay_buffer: DeviceReplayBuffer

    def __init__(
        self, spec: Replay, rollout_shapes: Transition, frame_stack: FrameStack, seed: int, *arguments: Any
    ) -> None:
        super().__init__(spec, rollout_shapes, frame_stack, seed, *arguments)
        capacity = self.replay_buffer.capacity
        if capacity > _MAX_CAPACITY:
            raise InputError(
                f"replay_capacity is {capacity:,} rows, but device memory holds at most {_MAX_CAPACITY:,}. "
                "Lower it, or set device_replay to false."
            )
        check_available_memory(
            self.replay_buffer.nbytes,
            f"a replay buffer of {capacity:,} rows",
            "Lower replay_capacity, or set device_replay to false.",
            get_local_devices()[0],
        )
        self.ring = ReplayRing(spec, capacity, frame_stack, self.batch_shapes.reward.shape)
        self.holds_next_rollout = False
        self._seed = seed
        self._steps_per_round = rollout_shapes.reward.size
        self._env_count = rollout_shapes.reward.shape[1]

    @property
    def rollout_count(self) -> int:
        """The rollouts that have been sampled for. It restarts if a run is resumed without its buffer."""
        return self._env_steps // self._steps_per_round

    def take_ring(self) -> RingState:
        """Return the buffer's contents, as `DeviceReplayBuffer.take_ring` does."""
        return self.replay_buffer.take_ring(self._env_count)

    def get_ring_shapes(self) -> RingState:
        """Return the shapes of what `take_ring` returns. Call this first."""
        return jax.eval_shape(functools.partial(self.replay_buffer.build_ring, self._env_count))

    def count_updates(self, round_count: int) -> np.ndarray:
        """Return the number of updates that is due in each of the next `round_count` rounds."""
        steps = self._env_steps + self._steps_per_round * np.arange(round_count + 1, dtype=object)
        ratio = self._updates_per_step
        totals = np.maximum(steps - self._warm_up_steps, 0) * ratio.numerator // ratio.denominator
        return np.diff(totals).astype(np.int32)

    def record_rounds(self, round_count: int) -> None:
        """Advance the update schedule by `round_count` rounds."""
        self._env_steps += round_count * self._steps_per_round

    def sample_batch(
        self, rollout: Transition, reset_mask: np.ndarray | None, priority_update: PriorityUpdate | None
    ) -> SampledBatch:
        ring = self.take_ring()
        if reset_mask is not None:
            ring = ring._replace(last_obs_offsets=np.where(reset_mask, 0, ring.last_obs_offsets))
        (update_count,) = self.count_updates(1)
        ring, batch, row_ids = _compile_sampling(self.ring)(
            ring,
            to_host(rollout),
            self.encode_priorities(priority_update),
            not self.holds_next_rollout,
            derive_key_data(self._seed, Stream.REPLAY, self.rollout_count),
            update_count,
        )
        self.replay_buffer.store_ring(ring)
        self.replay_buffer.record_position(ring.lap, ring.head)
        self.holds_next_rollout = False
        self.record_rounds(1)
        if update_count == 0:
            return SampledBatch()
        return SampledBatch(to_host(batch), int(update_count), self._decode_row_ids(row_ids))

    def encode_priorities(self, priority_update: PriorityUpdate | None) -> NewPriorities | None:
        """Pad a priority update to the shape of a batch. Return None if sampling is uniform."""
        if not self.ring.spec.priority_exponent:
            return None
        laps = np.full(self.ring.batch_shape, NO_LAP, np.int32)
        slots = np.zeros(self.ring.batch_shape, np.int32)
        priorities = np.zeros(self.ring.batch_shape, np.float32)
        if priority_update is not None:
            row_ids, values = priority_update
            laps[: len(row_ids)], slots[: len(row_ids)] = np.divmod(row_ids, self.ring.capacity)
            priorities[: len(row_ids)] = values
        return NewPriorities(RowIds(laps, slots), priorities)

    def decode_priorities(self, new_priorities: NewPriorities) -> PriorityUpdate | None:
        """Invert `encode_priorities`."""
        row_ids = self._decode_row_ids(new_priorities.row_ids)
        if not len(row_ids):
            return None
        return row_ids, np.array(new_priorities.priorities)[: len(row_ids)]

    def snapshot(self, first_unsaved_id: int | None) -> tuple[dict[str, Any], list[Segment]]:
        record, segments = super().snapshot(first_unsaved_id)
        return record | to_record(_DeviceSamplerSnapshot(self.holds_next_rollout)), segments

    def restore(self, record: Mapping[str, Any], segments: Iterable[Segment] | None) -> bool:
        is_restored = super().restore(record, segments)
        self.holds_next_rollout = (
            is_restored and from_record(_DeviceSamplerSnapshot, record).holds_next_rollout
        )
        return is_restored

    def _decode_row_ids(self, row_ids: RowIds) -> np.ndarray:
        """Return the [updates, batch_size] ids of the updates that were due."""
        laps, slots = to_host(row_ids)
        return (laps.astype(np.int64) * self.ring.capacity + slots)[laps[:, 0] != NO_LAP]


@functools.lru_cache(maxsize=1)  # the seeds of an experiment share it
def _compile_sampling(ring: ReplayRing) -> Callable[..., Any]:
    def append_and_sample(
        state: RingState,
        rollout: Transition,
        new_priorities: NewPriorities | None,
        is_new: jax.Array,
        key_data: jax.Array,
        update_count: jax.Array,
    ) -> tuple[RingState, Transition, RowIds]:
        state = ring.add_rollout(state, rollout, new_priorities, is_new)
        return state, *ring.sample_batch(state, key_data, update_count)

    return jit(append_and_sample, donate_argnums=0)


@functools.partial(jax.jit, static_argnums=2)
def _slice_rows(columns: PyTree, start_slot: jax.Array, row_count: int) -> PyTree:
    return jax.tree.map(lambda column: jax.lax.dynamic_slice_in_dim(column, start_slot, row_count), columns)


_build_tree = jax.jit(priority_tree.build_tree)
