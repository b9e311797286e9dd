"""The batch source of offline algorithms: from a dataset to batches on the learner's devices."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.core.pytree import PyTree
from covey.core.schema import from_record, storage_keys, to_record
from covey.distributed.checkpoint_store import BufferDelta, SegmentLoader
from covey.distributed.cluster.resources import ResourceRequest
from covey.distributed.interfaces import CommitGuard, RolloutStats, RoundBatch, RoundPosition, UnsavedIdGetter
from covey.distributed.prefetcher import Prefetcher
from covey.distributed.replay.offline_sampler import OfflineSampler
from covey.distributed.rollout.episode_stats import NO_EPISODES
from covey.distributed.workers.fault_stats import FaultStats
from covey.envs.base.transition import Transition


@storage_keys(
    completed_updates="done", dataset_sha256="data", fault_stats="mishaps", repeated_updates="repeated"
)
class _SourceRecord(NamedTuple):
    """The source's entries in a snapshot."""

    completed_updates: int
    dataset_sha256: str | None
    fault_stats: dict[str, Any]
    repeated_updates: int | None = None  # None in format 1, which cannot repeat a round


class OfflineBatchSource:
    """The `BatchSource` that samples from a dataset. A step is an update. Snapshots hold no data rows.

    A run may end inside a round. An algorithm updates its statistics from a whole round at once, so if the
    run is extended, that round is repeated in full. A private run never repeats an update, which would spend
    its budget twice.
    """

    replay_buffer = None
    collector = None
    unsaved_bytes = 0.0

    def __init__(
        self,
        sampler: OfflineSampler,
        sharding: jax.sharding.Sharding,
        total_updates: int,
        fault_stats: FaultStats,
    ) -> None:
        self.fault_stats = fault_stats
        self._sampler = sampler
        self._sharding = sharding
        self._total_updates = total_updates
        self._completed_updates = 0
        self._repeated_updates = 0  # the updates of a partial last round, which the next round repeats
        self.batch_shapes: Transition = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), self._sample_batch(0)
        )

    @contextlib.contextmanager
    def open(
        self,
        wait_for_learner: Callable[[], PyTree],
        worker_count: int,
        address: str | None,
        resource_request: ResourceRequest | None,
        commit_guard: CommitGuard,
    ) -> Iterator[None]:
        wait_for_learner()
        round_starts = range(self._round_start, self._total_updates, self._sampler.updates_per_round)
        with Prefetcher(map(self._sample_batch, round_starts), self._sharding, depth=1) as self._batches:
            yield

    def wait_for_batch(self, remaining_steps: int) -> RoundBatch:
        round_updates = self._count_round_updates(self._round_start)
        position = RoundPosition(
            round_index=math.ceil(self._round_start / self._sampler.updates_per_round),
            start_steps=self._round_start,
            is_partial=self._is_repeatable(round_updates),
        )
        update_count = round_updates - self._repeated_updates
        return RoundBatch(next(self._batches), update_count, env_steps=update_count, position=position)

    def complete_round(self, weights: PyTree, priorities: np.ndarray | None) -> RolloutStats:
        round_updates = self._count_round_updates(self._round_start)
        self._completed_updates = self._round_start + round_updates
        self._repeated_updates = round_updates if self._is_repeatable(round_updates) else 0
        return RolloutStats(NO_EPISODES, info_totals={}, transfer_bytes={})

    def snapshot(
        self, get_first_unsaved_id: UnsavedIdGetter | None
    ) -> tuple[dict[str, Any], list[BufferDelta]]:
        stored = _SourceRecord(
            self._completed_updates,
            self._sampler.dataset_sha256,
            to_record(self.fault_stats),
            self._repeated_updates,
        )
        return to_record(stored), [BufferDelta(segments=[], oldest_row_id=0)]

    def restore(self, record: dict[str, Any], load_segments: SegmentLoader | None) -> bool:
        stored = from_record(_SourceRecord, record)
        self._completed_updates = stored.completed_updates
        self._repeated_updates = stored.repeated_updates or 0
        self.fault_stats = from_record(FaultStats, stored.fault_stats)
        if stored.dataset_sha256 != self._sampler.dataset_sha256:
            self.fault_stats.record_inexact_reason("the data changed")
        partial_updates = self._completed_updates % self._sampler.updates_per_round
        is_extended_inside_round = partial_updates and self._completed_updates < self._total_updates
        if (
            is_extended_inside_round
            and stored.repeated_updates is None
            and self._is_repeatable(partial_updates)
        ):
            self.fault_stats.record_inexact_reason("it was extended from a checkpoint inside a round")
        return True

    @property
    def _round_start(self) -> int:
        """The number of updates before the next round."""
        return self._completed_updates - self._repeated_updates

    def _is_repeatable(self, round_updates: int) -> bool:
        """Return whether a round of `round_updates` is partial, and would be repeated in a longer run."""
        return round_updates < self._sampler.updates_per_round and self._sampler.is_reproducible

    def _count_round_updates(self, completed_updates: int) -> int:
        """Return the number of updates in the round that follows `completed_updates`."""
        return min(self._sampler.updates_per_round, self._total_updates - completed_updates)

    def _sample_batch(self, completed_updates: int) -> Transition:
        """Sample an [updates, batch_size, ...] batch, in which updates past the run's end are not `valid`."""
        batch = self._sampler.sample_batch(completed_updates)
        valid = np.zeros(batch.reward.shape, bool)
        valid[: self._count_round_updates(completed_updates)] = True
        return batch._replace(valid=valid)
