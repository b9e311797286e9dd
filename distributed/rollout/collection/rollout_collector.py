"""Collects a run's rollouts in order, with results that do not depend on which workers join or fail."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from covey.core.pytree import PyTree, to_host
from covey.distributed.rollout.codec_state import CodecStatesByPath, TransferCodecs
from covey.distributed.rollout.collection.rebalancer import ChunkRebalancer
from covey.distributed.rollout.collection.scheduler import RolloutRequest, RolloutScheduler
from covey.distributed.rollout.collection.supervisor import WorkerSupervisor
from covey.distributed.rollout.crash_replay import CrashReport
from covey.distributed.rollout.env_runner import EnvRunner
from covey.distributed.rollout.recovery_log import RecoveryLog, SnapshotSchedule, requires_reset
from covey.distributed.rollout.rollout_tasks import ChunkRolloutResult, collect_training_rollouts
from covey.distributed.workers.fault_stats import FaultStats
from covey.distributed.workers.load_balancer import LoadBalancer
from covey.distributed.workers.pool import Pool, TaskResults, gather_results
from covey.distributed.workers.retry_policy import RetryPolicy
from covey.envs.base.transition import Transition
from covey.envs.state.snapshot import RestoreFailure


class ReceivedRollout(NamedTuple):
    """One round's rollout of all this host's chunks."""

    transitions: Transition  # [T, B, ...] in order of env
    gradient_codec_states: CodecStatesByPath  # after this rollout
    # [B] True for envs that were reset before this rollout because their restore failed.
    reset_mask: np.ndarray | None = None
    snapshots: Sequence[bytes] = ()  # of each chunk after this rollout, if they were requested
    stepping_seconds: float = 0.0  # of the slowest worker
    transfer_seconds: float = 0.0  # to send the weights, and to receive and concatenate the results
    transfer_bytes: dict[str, int] | None = None  # by metric name; None without workers
    inference_seconds: float = 0.0  # the part of `transfer_seconds` that learner inference took


class RolloutCollector:
    """The producer of a training run's rollouts.

    Each rollout passes through `plan_rollout`, `submit_rollout`, `receive_rollout` and `commit_rollout`, and
    each of those takes the rollouts in order. One thread may submit while another receives.

    Attributes:
        recovery_log: The state from which chunks are recovered. It may be replaced before `start`.
        fault_stats: The faults so far. They may be replaced before `start`.
    """

    scheduler_class = RolloutScheduler

    def __init__(
        self,
        runner: EnvRunner,
        chunk_count: int,
        retry_policy: RetryPolicy,
        load_balancer: LoadBalancer | None = None,
    ) -> None:
        self.runner = runner
        self.chunk_count = chunk_count
        self.recovery_log = RecoveryLog()
        self.fault_stats = FaultStats()
        self.transfer_codecs = TransferCodecs(runner)
        self._retry_policy = retry_policy
        self._load_balancer = load_balancer or LoadBalancer()
        self._snapshot_schedule = SnapshotSchedule()
        self._pool: Pool | None = None
        self._supervisor: WorkerSupervisor | None = None
        self._unvalidated_chunks: Sequence[int] = ()  # stays set if their rollout fails validation

    @property
    def submitted_count(self) -> int:
        """The index of the next rollout to submit."""
        return self._scheduler.submitted_count

    def start(self, pool: Pool) -> None:
        """Begin to open the chunks on `pool`, which has none open yet, and to recover their state."""
        self._pool = pool
        self._is_remote = pool.worker_count > 0
        self._scheduler = self.scheduler_class(pool, self.runner, self.recovery_log, self._retry_policy)
        self._rebalancer = None
        if pool.is_external_cluster and self.runner.env_properties.is_migratable:
            self._rebalancer = ChunkRebalancer(self._scheduler, self._load_balancer, self.fault_stats)
        self._supervisor = WorkerSupervisor(self._scheduler, self._load_balancer, self.fault_stats)
        self._supervisor.open_initial_chunks()

    def close(self) -> None:
        """Close the pool, if there is one. Any thread may call this."""
        if self._pool is not None:
            self._pool.close()

    def plan_rollout(
        self, weights: PyTree, gradient_codec_states: CodecStatesByPath | None = None
    ) -> tuple[int, PyTree]:
        """Assign `weights` to the next unplanned rollout.

        Args:
            weights: The learner's weights.
            gradient_codec_states: The gradient codec states after the rollout that produced `weights`, or
                None at the start of a run.

        Returns:
            The rollout's index, and the payload for `submit_rollout`.
        """
        if gradient_codec_states is None:
            gradient_codec_states = self.transfer_codecs.gradient_states
        index = self.recovery_log.planned_count
        rollout_input, payload = self.transfer_codecs.encode_weights(weights, index, gradient_codec_states)
        self.recovery_log.append_rollout_input(rollout_input)
        return index, payload

    def submit_rollout(self, payload: PyTree, is_last: bool) -> RolloutRequest:
        """Start rollout `submitted_count`. The chunks always snapshot after the run's last rollout."""
        rollout_input = self.recovery_log.rollout_inputs[self.submitted_count]
        take_snapshots = self._schedule_snapshot(rollout_input, is_last)
        task = functools.partial(collect_training_rollouts, self._is_remote, take_snapshots)
        return self._scheduler.submit_request(task, payload)

    def receive_rollout(self, request: RolloutRequest) -> ReceivedRollout:
        """Wait for the oldest outstanding request, and return its validated rollout.

        Raises:
            EnvError: An env returned an invalid value, or raised an exception that is not retried.
            WorkerLostError: A worker was lost more often than the retry policy allows.
        """
        if self._rebalancer is not None:
            self._rebalancer.rebalance_if_due()
        restore_failures = self._wait_for_request(request)

        results = gather_results(request.calls)
        chunk_rollouts = {index: result.rollout for index, result in results.values_by_chunk.items()}
        transitions, codec_states = self.transfer_codecs.decode_rollouts(
            chunk_rollouts, results.worker_indices
        )
        timings = self._scheduler.record_timings(request)
        if self._rebalancer is not None:
            self._rebalancer.record_round(timings.seconds_by_worker)
        if not all(result.is_validated for result in results.values_by_chunk.values()):
            self._validate_rollout(transitions)

        for failure in restore_failures.values():
            self.fault_stats.record_inexact_reason(failure.reason)
        self._record_conditions(results)
        transfer_bytes = None
        if self._is_remote:
            transfer_bytes = {"weight_bytes": request.payload_bytes * len(request.calls)}
            transfer_bytes |= self.transfer_codecs.count_received_bytes(chunk_rollouts)
        return ReceivedRollout(
            transitions=transitions,
            gradient_codec_states=codec_states,
            reset_mask=self._make_reset_mask(restore_failures),
            snapshots=self._extract_snapshots(list(results.values_by_chunk.values()), len(request.calls)),
            stepping_seconds=timings.stepping_seconds,
            transfer_seconds=timings.transfer_seconds,
            transfer_bytes=transfer_bytes,
        )

    def commit_rollout(self, rollout: ReceivedRollout) -> None:
        """Advance the recovery log and the codecs past the rollout that was received last.

        This is separate from `receive_rollout`, so that the caller can make it atomic with its other state.
        """
        needs_verification = not self.runner.env_properties.is_jax
        self.recovery_log.record_rollout(rollout.transitions, list(rollout.snapshots), needs_verification)
        self.transfer_codecs.gradient_states = rollout.gradient_codec_states

    def get_crash_report(self) -> CrashReport | None:
        """Return what is needed to replay the chunks that caused the run's error, or None if none did."""
        if self._supervisor is None:
            return None
        failed_chunks = self._supervisor.failed_chunks or self._unvalidated_chunks
        if not failed_chunks:
            return None
        return CrashReport(self.runner.first_chunk, list(failed_chunks), self.recovery_log.snapshot())

    def _schedule_snapshot(self, rollout_input: PyTree, is_last: bool) -> bool:
        """Return whether to snapshot after the next rollout, for which the log keeps `rollout_input`."""
        self._snapshot_schedule.record_rollout(rollout_input)
        is_snapshot_due = self._snapshot_schedule.is_snapshot_due()
        if is_snapshot_due:
            self._snapshot_schedule.record_snapshot()
        return is_snapshot_due or is_last

    def _wait_for_request(self, request: RolloutRequest) -> dict[int, RestoreFailure]:
        assert self._supervisor is not None
        return self._supervisor.wait_for_request(request)

    def _record_conditions(self, results: TaskResults) -> None:
        for result in results.values_by_chunk.values():
            if result.conditions:
                self.fault_stats.record_conditions(result.conditions)

    def _validate_rollout(self, transitions: Transition) -> None:
        self._unvalidated_chunks = range(self.chunk_count)
        first_step = self.recovery_log.received_count * self.runner.rollout_steps
        self.runner.validate_rollout(to_host(transitions), first_step)
        self._unvalidated_chunks = ()

    def _extract_snapshots(self, results: list[ChunkRolloutResult], call_count: int) -> list[bytes]:
        """Return the snapshots in `results`, and report their cost to the snapshot schedule."""
        snapshots = [result.snapshot for result in results if result.snapshot is not None]
        if snapshots:
            total_seconds = sum(result.snapshot_seconds for result in results)
            self._snapshot_schedule.record_duration(total_seconds / call_count)
        return snapshots

    def _make_reset_mask(self, restore_failures: Mapping[int, RestoreFailure]) -> np.ndarray | None:
        is_chunk_reset = [requires_reset(restore_failures.get(index)) for index in range(self.chunk_count)]
        return np.repeat(is_chunk_reset, self.runner.chunk_size) if any(is_chunk_reset) else None
