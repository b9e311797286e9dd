"""The batch source of online algorithms: from the workers' rollouts to batches on the learner's devices."""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from covey.core.pytree import PyTree, flatten_with_paths, to_host, unflatten_from_paths
from covey.core.schema import from_record, storage_keys, to_record
from covey.distributed.checkpoint_store import BufferDelta, SegmentLoader
from covey.distributed.cluster.resources import ResourceRequest
from covey.distributed.interfaces import (
    CommitGuard,
    RolloutStats,
    RoundBatch,
    TrainingSchedule,
    UnsavedIdGetter,
)
from covey.distributed.prefetcher import Prefetcher
from covey.distributed.replay.batch_sampler import BatchSampler, PriorityUpdate, SampledBatch
from covey.distributed.rollout.codec_state import CodecStatesByPath
from covey.distributed.rollout.collection.rollout_collector import ReceivedRollout, RolloutCollector
from covey.distributed.rollout.collection.scheduler import RolloutRequest
from covey.distributed.rollout.episode_stats import EpisodeTracker, compute_info_totals
from covey.distributed.rollout.recovery_log import RecoveryLog
from covey.distributed.workers.fault_stats import FaultStats
from covey.distributed.workers.pool import Pool
from covey.envs.base.transition import Transition
from covey.learners.learner import Learner


@dataclass
class PendingRound:
    """The state of one round, from the moment that its weights are fixed until the learner has consumed it.

    A round is planned, then submitted to the workers, then received. Each stage fills in further fields, and
    releases those that it has consumed.
    """

    index: int

    # Planned
    payload: PyTree = None  # the weights, in the form in which they are sent
    priority_update: PriorityUpdate | None = None  # applied to the replay buffer just before sampling

    # Submitted
    request: RolloutRequest | None = None

    # Received
    rollout: ReceivedRollout | None = None
    sample: SampledBatch = field(default_factory=SampledBatch)
    sampling_seconds: float = 0.0


@storage_keys(running_totals="open_episodes", fault_stats="mishaps", pipeline="feed", sampler="batches")
class _SourceRecord(NamedTuple):
    """The source's entries in a snapshot."""

    running_totals: np.ndarray  # [2, B] of the `EpisodeTracker`
    fault_stats: dict[str, Any]
    pipeline: dict[str, Any]  # a `_PipelineRecord`
    sampler: dict[str, Any] | None


@storage_keys(
    recovery_log="history", codec_state="encoders", priority_updates="priorities", received_rounds="waiting"
)
@dataclass(frozen=True, kw_only=True)
class _PipelineRecord:
    """The pending rounds and the collector's state, as stored."""

    recovery_log: dict[str, Any]
    codec_state: list[Any] | None = None  # absent from a checkpoint that predates compression
    priority_updates: list[PriorityUpdate | None]  # of each round that is not yet received, in order
    received_rounds: list[tuple[Any, ...]]  # each a `_ReceivedRoundRecord`, in order


class _ReceivedRoundRecord(NamedTuple):
    """A round that is received and not yet completed. It is stored as a plain tuple in this order."""

    batch: dict[str, Any]  # by path; empty if no update is due
    update_count: int
    row_ids: np.ndarray | None
    transitions: dict[str, Any]  # by path
    reset_mask: np.ndarray | None


class OnlineBatchSource:
    """The `BatchSource` that samples one batch for each rollout, in order.

    Regardless of timing, batch r is sampled from exactly rollouts 0 to r, with the priorities that were
    planned with them. The main thread plans, submits and completes rounds. The prefetcher's thread, if there
    is one, receives them. While `_lock` is held, the recovery log, the replay buffer and the pending rounds
    are consistent with each other.
    """

    def __init__(
        self,
        collector: RolloutCollector,
        sampler: BatchSampler,
        learner: Learner,
        schedule: TrainingSchedule,
        weight_shapes: PyTree,
        rollout_shapes: Transition,
    ) -> None:
        """`weight_shapes` and `rollout_shapes` are the templates with which a snapshot is restored."""
        self.collector = collector
        self.batch_shapes = sampler.batch_shapes
        self.replay_buffer = sampler.replay_buffer
        self.sampler = sampler
        self._host = learner.host
        self._sharding = learner.mesh.batch_sharding
        self._schedule = schedule
        self._weight_shapes = weight_shapes
        self._rollout_shapes = rollout_shapes

        runner = collector.runner
        self._steps_per_round = schedule.chunk_count * runner.chunk_size * runner.rollout_steps  # all hosts
        self.episode_tracker = EpisodeTracker(collector.chunk_count * runner.chunk_size)
        self._lock = threading.RLock()
        self.pending_rounds: dict[int, PendingRound] = {}  # by index, in increasing order
        self.round_index = 0  # of the round that the learner consumes next
        self._snapshot_row_count = 0  # rows appended to the replay buffer before the last snapshot

    @property
    def fault_stats(self) -> FaultStats:
        return self.collector.fault_stats

    @property
    def unsaved_bytes(self) -> float:
        buffer = self.replay_buffer
        if not buffer:
            return 0
        return buffer.nbytes * (buffer.appended_count - self._snapshot_row_count) / buffer.capacity

    # The BatchSource protocol

    @contextlib.contextmanager
    def open(
        self,
        wait_for_learner: Callable[[], PyTree],
        worker_count: int,
        address: str | None,
        resource_request: ResourceRequest | None,
        commit_guard: CommitGuard,
    ) -> Iterator[None]:
        chunk_count = self.collector.chunk_count
        with Pool(
            None, chunks=chunk_count, workers=worker_count, address=address, resource_request=resource_request
        ) as pool:
            self.collector.start(pool)
            self._has_remote_workers = pool.worker_count > 0
            self.plan_initial_rounds(wait_for_learner())
            with self._start_prefetching(commit_guard):
                yield

    def wait_for_batch(self, remaining_steps: int) -> RoundBatch:
        lag = self._schedule.lag
        concurrent_task = None
        if self._has_remote_workers or not lag:
            self._submit_rounds(lag, remaining_steps)
        else:
            # Envs in this process step during the submission, on the main thread. So the later rounds are
            # submitted while another thread updates the learner.
            self._submit_rounds(0, remaining_steps)
            concurrent_task = functools.partial(self._submit_rounds, lag, remaining_steps)

        batch = next(self._batches)
        pending = self.pending_rounds[self.round_index]
        assert pending.rollout is not None
        valid = pending.rollout.transitions.valid
        env_steps = self._steps_per_round if valid is None else self._host.all_reduce_sum(int(valid.sum()))
        return RoundBatch(batch, pending.sample.update_count, env_steps, concurrent_task)

    def complete_round(self, weights: PyTree, priorities: np.ndarray | None) -> RolloutStats:
        with self._lock:
            completed = self.pending_rounds.pop(self.round_index)
            self.round_index += 1
        assert completed.rollout is not None
        sample = completed.sample
        priority_update = None
        if priorities is not None and sample.row_ids is not None:
            priority_update = (sample.row_ids, self._host.get_shard(priorities[: sample.update_count]))
        self.plan_round(weights, priority_update, completed.rollout.gradient_codec_states)
        return self._compute_stats(completed.rollout, completed.sampling_seconds)

    # The stages of a pending round

    def plan_initial_rounds(self, weights: PyTree) -> None:
        """Plan the first `lag` + 1 rounds of a new run. A restored run has its pending rounds already."""
        if not self.pending_rounds:
            for _ in range(self._schedule.lag + 1):
                self.plan_round(weights)

    def plan_round(
        self,
        weights: PyTree,
        priority_update: PriorityUpdate | None = None,
        gradient_codec_states: CodecStatesByPath | None = None,
    ) -> None:
        """Assign `weights` and `priority_update` to the next unplanned round."""
        with self._lock:
            index, payload = self.collector.plan_rollout(weights, gradient_codec_states)
            self.pending_rounds[index] = PendingRound(index, payload, priority_update)

    def _submit_rounds(self, lookahead: int, remaining_steps: int) -> None:
        """Submit the current round and the next `lookahead`, except any already submitted or not needed."""
        for index in range(self.collector.submitted_count, self.round_index + lookahead + 1):
            unsubmitted_steps = remaining_steps - (index - self.round_index) * self._steps_per_round
            if unsubmitted_steps <= 0:
                break
            pending = self.pending_rounds[index]
            is_last = unsubmitted_steps <= self._steps_per_round
            pending.request = self.collector.submit_rollout(pending.payload, is_last)
            pending.payload = None
            self._submitted_rounds.put(pending)

    def _receive_round(self, pending: PendingRound, commit_guard: CommitGuard) -> None:
        """Wait for the round's rollout, and sample its batch."""
        assert pending.request is not None
        rollout = self.collector.receive_rollout(pending.request)
        pending.request = None
        with commit_guard(), self._lock:
            start_time = time.perf_counter()
            transitions = preprocess_rewards(rollout.transitions, self._schedule)
            pending.sample = self.sampler.sample_batch(
                transitions, rollout.reset_mask, pending.priority_update
            )
            pending.sampling_seconds = time.perf_counter() - start_time
            # After sampling, so that if that raises, a resumed run collects this rollout again.
            self.collector.commit_rollout(rollout)
            pending.priority_update = None
            pending.rollout = rollout

    def _compute_stats(self, rollout: ReceivedRollout, sampling_seconds: float) -> RolloutStats:
        if rollout.reset_mask is not None:
            self.fault_stats.cut_episodes += self.episode_tracker.discard_episodes(rollout.reset_mask)
        # The observations and extras may be on an accelerator, and the statistics do not read them.
        transitions = to_host(rollout.transitions._replace(obs=(), next_obs=(), extras=()))
        episodes = self.episode_tracker.add_rollout(transitions)
        is_policy_episode = self.collector.runner.get_policy_env_mask(episodes.env_indices)
        return RolloutStats(
            episodes=episodes.select(is_policy_episode),
            info_totals=compute_info_totals(transitions),
            transfer_bytes=rollout.transfer_bytes or {},
            stepping_seconds=rollout.stepping_seconds,
            transfer_seconds=rollout.transfer_seconds,
            inference_seconds=rollout.inference_seconds,
            sampling_seconds=sampling_seconds,
        )

    # Prefetching

    @contextlib.contextmanager
    def _start_prefetching(self, commit_guard: CommitGuard) -> Iterator[None]:
        self._submitted_rounds = queue.SimpleQueue[PendingRound | None]()  # None ends the iteration
        restored_batches = [
            pending.sample.batch for pending in self.pending_rounds.values() if pending.rollout is not None
        ]
        self._batches: Generator[Transition | None] | Prefetcher
        self._batches = self._iterate_batches(restored_batches, commit_guard)
        # With lag=0 the next batch needs the next weights, so there is nothing to prefetch, and a single
        # device receives a batch fastest as a plain argument.
        lag = self._schedule.lag
        if lag or len(self._sharding.device_set) > 1:
            self._batches = Prefetcher(self._batches, self._sharding, depth=max(lag, 1), copy=False)
        with contextlib.ExitStack() as stack:
            stack.callback(self._batches.close)
            stack.callback(self._submitted_rounds.put, None)
            # This runs first, since the prefetcher may be waiting for a worker.
            stack.callback(self.collector.close)
            yield

    def _iterate_batches(
        self, restored_batches: list[Transition | None], commit_guard: CommitGuard
    ) -> Generator[Transition | None]:
        yield from restored_batches
        for pending in iter(self._submitted_rounds.get, None):
            self._receive_round(pending, commit_guard)
            yield pending.sample.batch

    # Checkpointing

    def snapshot(
        self, get_first_unsaved_id: UnsavedIdGetter | None
    ) -> tuple[dict[str, Any], list[BufferDelta]]:
        with self._lock:
            first_unsaved_id = get_first_unsaved_id(self._host.rank) if get_first_unsaved_id else None
            sampler_record, segments = self.sampler.snapshot(first_unsaved_id)
            buffer = self.replay_buffer
            self._snapshot_row_count = buffer.appended_count if buffer else 0
            stored = _SourceRecord(
                running_totals=self.episode_tracker.running_totals.copy(),
                fault_stats=to_record(self.fault_stats),
                pipeline=to_record(self._snapshot_pipeline()),
                sampler=sampler_record,
            )
            return to_record(stored), [BufferDelta(segments, buffer.oldest_row_id if buffer else 0)]

    def restore(self, record: dict[str, Any], load_segments: SegmentLoader | None) -> bool:
        stored = from_record(_SourceRecord, record)
        segments = load_segments(self._host.rank) if load_segments else None
        is_buffer_restored = self.sampler.restore(stored.sampler, segments)
        self._snapshot_row_count = self.replay_buffer.appended_count if self.replay_buffer else 0
        self.episode_tracker.running_totals = stored.running_totals
        self.collector.fault_stats = from_record(FaultStats, stored.fault_stats)
        self._restore_pipeline(from_record(_PipelineRecord, stored.pipeline), is_buffer_restored)
        return is_buffer_restored

    def _snapshot_pipeline(self) -> _PipelineRecord:
        recovery_log = self.collector.recovery_log
        priority_updates = []
        received_rounds = []
        gradient_codec_states = []
        for pending in self.pending_rounds.values():
            if pending.rollout is not None:
                received = _ReceivedRoundRecord(
                    batch=flatten_with_paths(pending.sample.batch),
                    update_count=pending.sample.update_count,
                    row_ids=pending.sample.row_ids,
                    transitions=flatten_with_paths(pending.rollout.transitions),
                    reset_mask=pending.rollout.reset_mask,
                )
                received_rounds.append(tuple(received))
                gradient_codec_states.append(pending.rollout.gradient_codec_states)
            elif pending.index >= recovery_log.received_count:
                priority_updates.append(pending.priority_update)
        return _PipelineRecord(
            recovery_log=recovery_log.snapshot(),
            codec_state=self.collector.transfer_codecs.snapshot(gradient_codec_states),
            priority_updates=priority_updates,
            received_rounds=received_rounds,
        )

    def _restore_pipeline(self, stored: _PipelineRecord, is_buffer_restored: bool) -> None:
        """Rebuild the pending rounds. Row ids and priorities are dropped unless `is_buffer_restored`."""
        transfer_codecs = self.collector.transfer_codecs
        input_shapes = transfer_codecs.get_input_shapes(self._weight_shapes)
        recovery_log = RecoveryLog.from_snapshot(stored.recovery_log, input_shapes)
        self.collector.recovery_log = recovery_log
        stored_states = [] if stored.codec_state is None else transfer_codecs.restore(stored.codec_state)

        self.round_index = recovery_log.received_count - len(stored.received_rounds)
        self.pending_rounds = {}
        for index, fields in enumerate(stored.received_rounds, self.round_index):
            received = _ReceivedRoundRecord(*fields)
            batch = unflatten_from_paths(self.batch_shapes, received.batch) if received.batch else None
            row_ids = received.row_ids if is_buffer_restored else None
            transitions = unflatten_from_paths(self._rollout_shapes, received.transitions)
            offset = index - self.round_index
            # An older checkpoint may have no codec states for its received rounds.
            gradient_states = (
                stored_states[offset] if offset < len(stored_states) else transfer_codecs.gradient_states
            )
            self.pending_rounds[index] = PendingRound(
                index,
                rollout=ReceivedRollout(transitions, gradient_states, received.reset_mask),
                sample=SampledBatch(batch, received.update_count, row_ids),
            )
        for index, priority_update in enumerate(stored.priority_updates, recovery_log.received_count):
            self.pending_rounds[index] = PendingRound(
                index,
                payload=recovery_log.rollout_inputs[index],  # the encoded form is not stored
                priority_update=priority_update if is_buffer_restored else None,
            )


def preprocess_rewards(transitions: Transition, schedule: TrainingSchedule) -> Transition:
    """Return `transitions` with the rewards that the learner sees. Episode returns use the original ones."""
    if not schedule.clip_rewards:
        return transitions
    return transitions._replace(reward=transitions.reward.clip(-1, 1))
