"""The training loop on one learner host. A thread runs it, so that the actor can always answer the driver."""

import contextlib
import functools
import math
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import ray

from covey.core.errors import LearnerLostError
from covey.core.process_conditions import get_process_conditions
from covey.core.pytree import PyTree, to_host, tree_nbytes
from covey.distributed.checkpoint_store import BufferDelta
from covey.distributed.cluster.resources import ResourceRequest, check_reserved_gpu
from covey.distributed.coordinator import Coordinator, LoopCounts
from covey.distributed.interfaces import DispatchLimit, RoundResult
from covey.distributed.replay.ring_buffer import Segment
from covey.distributed.rollout.crash_replay import CrashReport
from covey.distributed.workers.fault_stats import FaultStats
from covey.distributed.workers.ray_actor import SerializedException
from covey.learners.learner import HardwareInfo
from covey.learners.parallel import Host

_MAX_WEIGHT_BYTES_PER_SECOND = 10e6  # sent to the driver, which keeps the best weights
# After this time without a host's heartbeat, JAX terminates all the others. The driver times out sooner.
_HEARTBEAT_TIMEOUT_SECONDS = 600


class CompletedRound(NamedTuple):
    """One host's result of a round."""

    result: RoundResult
    counts: LoopCounts  # after the round
    weights: PyTree  # after the round, or None if they were not sent


class HostStatus(NamedTuple):
    """A learner host's reply to the driver's poll."""

    completed_rounds: list[CompletedRound]  # consecutive rounds that the driver has not acknowledged
    fault_stats: FaultStats
    unsaved_bytes: float
    is_running: bool
    error: SerializedException | None  # that ended the loop


class LearnerProcess:
    """The service in a learner host's actor. `LearnerGroup` calls its public methods."""

    _coordinator: Coordinator

    def __init__(self) -> None:
        self._commit_condition = threading.Condition()  # held while a round is committed
        self._round_limit: float = math.inf
        self._dispatch_limit = DispatchLimit()
        self._completed_rounds: list[CompletedRound] = []
        self._error: SerializedException | None = None
        self._is_running = False

    def find_coordinator_address(self) -> str:
        """Return a free `host:port` on this node, for the coordination service of `jax.distributed`."""
        with socket.create_server((ray.util.get_node_ip_address(), 0)) as server:
            ip_address, port = server.getsockname()
            return f"{ip_address}:{port}"

    def initialize(
        self,
        host: Host,
        device_count: int,
        jax_coordinator_address: str,
        make_coordinator: Callable[[], Coordinator],
    ) -> HardwareInfo:
        """Connect to the other hosts, build the loop, and return this host's hardware."""
        jax.config.update("jax_num_cpu_devices", device_count)
        if host.world_size > 1:
            _initialize_jax_distributed(host, jax_coordinator_address)
        check_reserved_gpu("learner_gpus")
        self._coordinator = make_coordinator()
        if host.world_size > 1:
            self._coordinator.learner.mesh.connect_hosts()
        return self._coordinator.hardware

    def read_clock(self) -> float:
        """Return the clock by which this host's rounds are timed."""
        return time.perf_counter()

    def restore_segment(self, segment: Segment) -> None:
        replay_buffer = self._coordinator.source.replay_buffer
        assert replay_buffer is not None
        replay_buffer.restore_segments([segment])

    def restore(self, record: dict[str, Any], has_segments: bool) -> bool:
        """Restore the loop. With `has_segments`, `restore_segment` has already filled the replay buffer."""
        load_no_segments = (lambda _host_rank: iter(())) if has_segments else None
        return self._coordinator.restore(record, load_no_segments)

    def start(self, worker_count: int, address: str | None, resource_request: ResourceRequest | None) -> None:
        """Start the loop's thread."""
        self._coordinator.fault_stats.record_conditions(get_process_conditions("learner"))
        self._is_running = True
        arguments = (worker_count, address, resource_request)
        threading.Thread(target=self._run_loop, args=arguments, name="loop", daemon=True).start()

    def poll_status(
        self, acknowledged_count: int, round_limit: float, dispatch_limit: DispatchLimit
    ) -> HostStatus:
        """Report the rounds after the first `acknowledged_count`, and start none beyond `round_limit`."""
        with self._commit_condition:
            self._round_limit = round_limit
            self._dispatch_limit = dispatch_limit
            self._completed_rounds = [
                completed
                for completed in self._completed_rounds
                if completed.counts.round_count > acknowledged_count
            ]
            self._commit_condition.notify_all()
            return HostStatus(
                completed_rounds=list(self._completed_rounds),
                fault_stats=self._coordinator.fault_stats,
                unsaved_bytes=self._coordinator.unsaved_bytes,
                is_running=self._is_running,
                error=self._error,
            )

    def snapshot(self, first_unsaved_id: int | None) -> tuple[dict[str, Any], list[BufferDelta]]:
        """Snapshot the loop, and the replay buffer from row `first_unsaved_id` unless that is None."""
        get_first_unsaved_id = None if first_unsaved_id is None else lambda _host_rank: first_unsaved_id
        with self._commit_condition:
            return self._coordinator.snapshot(get_first_unsaved_id)

    def get_weights(self) -> PyTree:
        with self._commit_condition:
            return to_host(self._coordinator.weights)

    def get_crash_report(self) -> CrashReport | None:
        return self._coordinator.get_crash_report()

    def close(self) -> None:
        """Stop the workers. The loop's thread may be blocked on another host, so it ends with the process."""
        if self._is_running:
            self._coordinator.close_workers()

    def _run_loop(
        self, worker_count: int, address: str | None, resource_request: ResourceRequest | None
    ) -> None:
        loop = self._coordinator
        host = loop.learner.host
        weights_due_time = 0.0
        serialized_error = None
        try:
            with loop.run(
                worker_count, address, resource_request, self._guard_commit, lambda: self._dispatch_limit
            ) as results:
                for result in results:
                    weights = None
                    if host.rank == 0 and result.end_time >= weights_due_time:
                        weights = to_host(loop.weights)
                        interval = tree_nbytes(weights) / _MAX_WEIGHT_BYTES_PER_SECOND
                        weights_due_time = result.end_time + interval
                    counts = LoopCounts(loop.round_count, loop.env_steps, loop.update_count)
                    self._completed_rounds.append(CompletedRound(_make_picklable(result), counts, weights))
        except BaseException as error:
            if host.world_size > 1 and isinstance(error, jax.errors.JaxRuntimeError):
                error = LearnerLostError(f"the connection between the learner hosts was lost: {error}")
            serialized_error = SerializedException.from_exception(error)
        with self._commit_condition:
            self._is_running = False
            self._error = serialized_error

    @contextlib.contextmanager
    def _guard_commit(self) -> Iterator[None]:
        """Wait until the driver allows another round, and block the driver's calls inside the context."""
        with self._commit_condition:
            self._commit_condition.wait_for(lambda: self._coordinator.round_count < self._round_limit)
            yield


def _make_picklable(result: RoundResult) -> RoundResult:
    """Replace a dispatch's reference to its best weights on the device by one to a copy on the host."""
    if result.dispatch is None:
        return result
    get_best_weights = functools.partial(to_host, result.dispatch.get_best_weights())
    return result._replace(dispatch=result.dispatch._replace(get_best_weights=get_best_weights))


def _initialize_jax_distributed(host: Host, jax_coordinator_address: str) -> None:
    from jax._src.lib import _jax

    # By default Gloo listens on the address of the machine's name, which may be loopback or another network.
    ip_address = ray.util.get_node_ip_address()
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname=ip_address)
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        jax_coordinator_address,
        host.world_size,
        host.rank,
        cluster_detection_method="deactivate",  # detection would query the cloud's metadata address
        heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        coordinator_bind_address=jax_coordinator_address,
    )
