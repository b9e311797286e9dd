"""The driver's proxy for a training loop that runs on learner hosts."""

import bisect
import contextlib
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from covey.core.errors import LearnerLostError, WorkerLostError
from covey.core.pytree import PyTree, unflatten_from_paths
from covey.core.schema import from_record, storage_keys, to_record
from covey.distributed.checkpoint_store import BufferDelta, SegmentLoader
from covey.distributed.cluster.placement_group import reserve_learner_hosts
from covey.distributed.cluster.resources import ResourceRequest, check_local_gpus, make_bundle
from covey.distributed.coordinator import Coordinator, CoordinatorRecord, LoopCounts
from covey.distributed.interfaces import (
    CommitGuard,
    DispatchLimit,
    RoundResult,
    RoundTimings,
    UnsavedIdGetter,
)
from covey.distributed.multihost.learner_process import CompletedRound, HostStatus, LearnerProcess
from covey.distributed.rollout.crash_replay import CrashReport
from covey.distributed.rollout.episode_stats import CompletedEpisodes
from covey.distributed.workers.fault_stats import FaultStats
from covey.distributed.workers.ray_actor import (
    CoveyLearner,
    RayActorHandle,
    connect_for_actors,
    terminate_actors,
)
from covey.distributed.workers.watchdog import Timeout
from covey.learners.algorithm import Algorithm
from covey.learners.learner import get_state_shapes
from covey.learners.parallel import Host

_POLL_INTERVAL_SECONDS = 0.05
_LOCKSTEP_POLL_INTERVAL_SECONDS = 0.003
_CALL_TIMEOUT = Timeout(60.0)
_RESOURCE_SETTINGS = "learner_hosts, learner_gpus or learner_resources"


@storage_keys("other_hosts")
class _GroupRecord(NamedTuple):
    """The entry that the group adds to the snapshot of host 0."""

    other_hosts: Sequence[dict[str, Any]] = ()  # their snapshots, without the replicated learner state


class LearnerGroup:
    """The `TrainingLoop` that runs a `Coordinator` on each learner host. Call `close` to stop the hosts.

    The driver receives only round results and snapshots. Rollouts go directly to the host of their chunks.
    `state` and `weights` are None after any round for which they were not sent.

    Args:
        make_coordinator: Called on each host to build its loop.
        algorithm: The algorithm that the hosts train.
        device_count: The number of devices on each host.
        address: The Ray cluster on which to start the hosts.
        resource_request: There is one host for each of `resource_request.learner_bundles`.
        startup_timeout: The time that a host may take to initialize, snapshot or restore.
        lockstep: The hosts commit no round until the caller has processed the previous one. The run can then
            be stopped at any round, and that round's weights can be fetched.
    """

    def __init__(
        self,
        make_coordinator: Callable[[], Coordinator],
        algorithm: Algorithm,
        device_count: int,
        address: str | None,
        resource_request: ResourceRequest,
        startup_timeout: Timeout,
        lockstep: bool = False,
    ) -> None:
        self.state: PyTree = None
        self.weights: PyTree = None
        self.round_count = 0
        self.env_steps = 0
        self.update_count = 0
        self._algorithm = algorithm
        self._startup_timeout = startup_timeout
        self._lockstep = lockstep
        self._get_dispatch_limit: Callable[[], DispatchLimit] = DispatchLimit
        self._hosts: list[RayActorHandle] = []
        self._statuses: list[HostStatus] = []  # from the last poll, by rank

        with contextlib.ExitStack() as stack:
            self._start_hosts(stack, address, resource_request)
            first_host = self._hosts[0]
            jax_coordinator_address = _wait_for_call(
                first_host.call(LearnerProcess.find_coordinator_address, timeout=startup_timeout)
            )
            hardware_by_rank = _wait_for_calls(
                host.call(
                    LearnerProcess.initialize,
                    Host(rank, len(self._hosts)),
                    device_count,
                    jax_coordinator_address,
                    make_coordinator,
                    timeout=startup_timeout,
                )
                for rank, host in enumerate(self._hosts)
            )
            self.hardware = hardware_by_rank[0]
            host_time = _wait_for_call(first_host.call(LearnerProcess.read_clock, timeout=_CALL_TIMEOUT))
            self._clock_offset = host_time - time.perf_counter()
            self._cleanup = stack.pop_all()

    def close(self) -> None:
        """Stop the hosts and their workers, and release their resources."""
        self._cleanup.close()

    @property
    def fault_stats(self) -> FaultStats:
        return sum((status.fault_stats for status in self._statuses), FaultStats())

    @property
    def unsaved_bytes(self) -> float:
        return sum(status.unsaved_bytes for status in self._statuses)

    # Running

    @contextlib.contextmanager
    def run(
        self,
        worker_count: int,
        address: str | None = None,
        resource_request: ResourceRequest | None = None,
        commit_guard: CommitGuard = contextlib.nullcontext,
        get_dispatch_limit: Callable[[], DispatchLimit] = DispatchLimit,
    ) -> Iterator[Iterator[RoundResult]]:
        """Start the hosts' loops, with `worker_count` divided evenly between them, and provide the rounds."""
        self._poll_hosts(round_limit=self.round_count)
        workers_per_host = worker_count // len(self._hosts)
        _wait_for_calls(
            host.call(
                LearnerProcess.start, workers_per_host, address, resource_request, timeout=_CALL_TIMEOUT
            )
            for host in self._hosts
        )
        self._commit_guard = commit_guard
        self._get_dispatch_limit = get_dispatch_limit
        with contextlib.closing(self._iterate_rounds()) as results:  # closing exits an open signal guard
            yield results

    def fetch_weights(self) -> PyTree:
        """Return the weights after the last round that was yielded. This requires `lockstep`."""
        if self.weights is None:
            self.weights = _wait_for_call(
                self._hosts[0].call(LearnerProcess.get_weights, timeout=_CALL_TIMEOUT)
            )
        return self.weights

    def drain_pending_rounds(self) -> Iterator[RoundResult]:
        """Pause all hosts at one round until the next is requested, and yield the rounds up to that one."""
        self._poll_hosts(round_limit=0)
        target_count = max(map(self._count_completed_rounds, self._statuses))
        while self.round_count < target_count:
            self._poll_hosts(round_limit=target_count)
            for status in self._statuses:
                if not status.is_running and self._count_completed_rounds(status) < target_count:
                    raise LearnerLostError("the learner hosts stopped at different rounds")
            yield from self._iterate_reported_rounds()

    def _count_completed_rounds(self, status: HostStatus) -> int:
        return status.completed_rounds[-1].counts.round_count if status.completed_rounds else self.round_count

    def _start_hosts(
        self, stack: contextlib.ExitStack, address: str | None, resource_request: ResourceRequest
    ) -> None:
        """Reserve resources for all the hosts or for none, and start their actors."""
        bundle = resource_request.learner_bundles[0]
        host_count = len(resource_request.learner_bundles)
        use_gpus = "GPU" in bundle or "GPU" in resource_request.worker_bundle
        local_context = stack.enter_context(connect_for_actors(address, host_count, use_gpus))
        if local_context is not None:  # GPUs are the only resource that a private cluster allocates
            bundle = make_bundle(0.001, bundle.get("GPU", 0), {})
            check_local_gpus(bundle, host_count, "learner host", _RESOURCE_SETTINGS)

        request = ResourceRequest(bundle, recovery_timeout=resource_request.recovery_timeout)
        group = stack.enter_context(reserve_learner_hosts(host_count, request, _RESOURCE_SETTINGS))

        stack.callback(terminate_actors, self._hosts)
        cpu_only = "GPU" not in bundle and "TPU" not in bundle
        for rank in range(host_count):
            host = RayActorHandle(
                CoveyLearner,
                LearnerProcess,
                f"learner {rank}",
                local_context,
                bundle,
                cpu_only,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
            )
            self._hosts.append(host)

    def _iterate_rounds(self) -> Generator[RoundResult]:
        poll_interval = _LOCKSTEP_POLL_INTERVAL_SECONDS if self._lockstep else _POLL_INTERVAL_SECONDS
        while True:
            poll_time = time.monotonic()
            self._poll_hosts(round_limit=self.round_count + 1 if self._lockstep else math.inf)
            is_running = any(status.is_running for status in self._statuses)
            errors = [status.error.to_exception() for status in self._statuses if status.error is not None]
            yield from self._iterate_reported_rounds()
            if errors:
                # One host's error makes the others lose their connection, so prefer any other error.
                raise min(errors, key=lambda error: isinstance(error, LearnerLostError))
            if not is_running:
                return
            time.sleep(max(poll_time + poll_interval - time.monotonic(), 0))

    def _poll_hosts(self, round_limit: float) -> None:
        """Fetch each host's status, and allow it to commit rounds up to `round_limit`."""
        self._statuses = _wait_for_calls(
            host.call(
                LearnerProcess.poll_status,
                self.round_count,
                round_limit,
                self._get_dispatch_limit(),
                timeout=_CALL_TIMEOUT,
            )
            for host in self._hosts
        )

    def _iterate_reported_rounds(self) -> Iterator[RoundResult]:
        """Yield the rounds that every host has reported. The caller may poll between two of them."""
        while reports := self._find_next_reports():
            with self._commit_guard():
                self.round_count, self.env_steps, self.update_count = reports[0].counts
                self.weights = reports[0].weights
                self.state = None
                yield _merge_results([report.result for report in reports], self._clock_offset)

    def _find_next_reports(self) -> list[CompletedRound] | None:
        """Return each host's first report after `round_count`, or None if any is missing."""
        reports = []
        for status in self._statuses:
            index = bisect.bisect(
                status.completed_rounds, self.round_count, key=lambda report: report.counts.round_count
            )
            if index == len(status.completed_rounds):
                return None
            reports.append(status.completed_rounds[index])
        return reports

    # Checkpointing

    def snapshot(
        self, get_first_unsaved_id: UnsavedIdGetter | None
    ) -> tuple[dict[str, Any], list[BufferDelta]]:
        """Return the snapshot of host 0, extended by those of the others. Drain the pending rounds first."""
        replies = _wait_for_calls(
            host.call(
                LearnerProcess.snapshot,
                get_first_unsaved_id(rank) if get_first_unsaved_id else None,
                timeout=self._startup_timeout,
            )
            for rank, host in enumerate(self._hosts)
        )
        first_record, *other_records = (record for record, _ in replies)
        self._load_state(first_record)
        self._poll_hosts(round_limit=self.round_count)
        group_record = _GroupRecord([_replace_learner_state(record, None) for record in other_records])
        return first_record | to_record(group_record), [buffer_delta for _, (buffer_delta,) in replies]

    def restore(self, record: dict[str, Any], load_segments: SegmentLoader | None) -> bool:
        timeout = self._startup_timeout
        if load_segments is not None:
            for rank, host in enumerate(self._hosts):
                for segment in load_segments(rank):
                    _wait_for_call(host.call(LearnerProcess.restore_segment, segment, timeout=timeout))

        learner_state = from_record(CoordinatorRecord, record).learner_state
        host_records = [record | to_record(_GroupRecord())]  # host 0 needs no other host's snapshot
        for other_record in from_record(_GroupRecord, record).other_hosts:
            host_records.append(_replace_learner_state(other_record, learner_state))
        restored_flags = _wait_for_calls(
            host.call(LearnerProcess.restore, host_record, load_segments is not None, timeout=timeout)
            for host, host_record in zip(self._hosts, host_records)
        )
        self._load_state(record)
        self._poll_hosts(round_limit=self.round_count)
        return all(restored_flags)

    def get_crash_report(self) -> CrashReport | None:
        reports = _wait_for_calls(
            host.call(LearnerProcess.get_crash_report, timeout=_CALL_TIMEOUT) for host in self._hosts
        )
        return next((report for report in reports if report is not None), None)

    def _load_state(self, record: dict[str, Any]) -> None:
        """Set the driver's copy of the learner state and the counts from a host's snapshot."""
        stored = from_record(CoordinatorRecord, record)
        self.state = unflatten_from_paths(get_state_shapes(self._algorithm), stored.learner_state)
        self.weights = self._algorithm.weights(self.state)
        self.round_count, self.env_steps, self.update_count = LoopCounts(*stored.counts)


def _merge_results(results: list[RoundResult], clock_offset: float) -> RoundResult:
    """Combine the hosts' results of one round. The metrics are already reduced over all hosts."""
    first = results[0]
    episodes_by_field = zip(*(result.episodes for result in results))
    seconds_by_phase = zip(*(result.timings for result in results))
    return RoundResult(
        episodes=CompletedEpisodes(*map(np.concatenate, episodes_by_field)),
        metrics=first.metrics,
        timings=RoundTimings(*map(max, seconds_by_phase)),
        end_time=first.end_time - clock_offset,
        info_totals={
            name: np.sum([result.info_totals[name] for result in results], 0) for name in first.info_totals
        },
        transfer_bytes={
            name: sum(result.transfer_bytes.get(name, 0) for result in results)
            for name in first.transfer_bytes
        },
        dispatch=first.dispatch,  # only a single host runs many rounds at once
    )


def _replace_learner_state(record: dict[str, Any], learner_state: Any) -> dict[str, Any]:
    return record | to_record(from_record(CoordinatorRecord, record)._replace(learner_state=learner_state))


def _wait_for_call[T](wait: Callable[[], T]) -> T:
    """Return the result of a call to a learner host, converting `WorkerLostError` to `LearnerLostError`."""
    try:
        return wait()
    except WorkerLostError as error:
        raise LearnerLostError(str(error)) from None


def _wait_for_calls[T](calls: Iterable[Callable[[], T]]) -> list[T]:
    """Start all of `calls` before waiting for any, since the hosts may block on each other."""
    started_calls = list(calls)
    return [_wait_for_call(wait) for wait in started_calls]
