"""A `WorkerBackend` with real `Worker`s in this process, simulated time, and failures on demand."""

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from covey.core.errors import RunError, WorkerLostError
from covey.distributed.workers.worker import Worker, WorkerReply


class SubmittedCall(NamedTuple):
    worker_index: int
    method: object  # an unbound method of `Worker`
    timeout: object
    args: tuple
    future: Future


@dataclass
class _FakeProcess:
    worker: Worker = field(default_factory=Worker)
    queued_calls: deque = field(default_factory=deque)
    is_dead: bool = False
    is_hung: bool = False
    slowdown_factor: float = 1.0


class FakeBackend:
    """A cluster on which worker i runs on node i.

    A call is queued until its result, or that of a later call to the same worker, is requested. So a worker
    that fails loses its calls in flight, unless `run_queued_calls` has completed them. A call takes one
    simulated second for each chunk that returns a result, times the worker's slowdown factor.

    Args:
        node_count: The number of nodes at the start.
        is_external_cluster: As in `WorkerBackend`. Chunks are rebalanced only if it is set.

    Attributes:
        calls: Every `SubmittedCall` so far.
        replaced_workers: The argument of each call of `replace_worker`.
    """

    def __init__(self, node_count, is_external_cluster=False):
        self.is_external_cluster = is_external_cluster
        self.calls = []
        self.replaced_workers = []
        self.is_closed = False
        self._nodes = set(range(node_count))
        self._processes = {worker_index: _FakeProcess() for worker_index in self._nodes}
        self._scheduled_faults = {}  # by worker index and method: a fault or None for each next execution
        self._seconds = 0.0
        self._lock = threading.RLock()  # the prefetcher's thread waits for calls while the main one submits

    # Fault injection. A worker's replacement is healthy.

    def kill_worker(self, worker_index):
        self._processes[worker_index].is_dead = True

    def hang_worker(self, worker_index):
        """Make the worker's calls exceed their timeout."""
        self._processes[worker_index].is_hung = True

    def set_slowdown(self, worker_index, factor):
        self._processes[worker_index].slowdown_factor = factor

    def remove_node(self, worker_index):
        """Kill a worker, and leave no capacity for its replacement."""
        self._nodes.remove(worker_index)
        self.kill_worker(worker_index)

    def add_node(self, worker_index):
        self._nodes.add(worker_index)
        self._processes[worker_index] = _FakeProcess()

    def schedule_fault(self, fault, worker_index, method, skip_count=0):
        """Call `fault(worker_index)` when the worker, or a replacement of it, is about to execute `method`.

        The fault follows those that are already scheduled, after `skip_count` further normal executions.
        """
        faults = self._scheduled_faults.setdefault((worker_index, method), deque())
        faults.extend([None] * skip_count)
        faults.append(fault)

    def run_queued_calls(self):
        """Complete all calls in flight, as workers that are faster than the learner do."""
        with self._lock:
            for process in self._processes.values():
                while process.queued_calls:
                    self._run_next_call(process)

    # Inspection

    def get_time(self):
        """Return the total simulated seconds of all calls so far. It can be a `LoadBalancer`'s clock."""
        return self._seconds

    def get_timeouts(self, worker_index, method):
        """Return the timeout of each call of `method` that has been submitted to a worker."""
        return [
            call.timeout for call in self.calls if (call.worker_index, call.method) == (worker_index, method)
        ]

    def get_open_chunks(self):
        """Return the indices of the open chunks of each worker that has any, after the calls in flight."""
        self.run_queued_calls()
        return {
            worker_index: sorted(process.worker._chunks)
            for worker_index, process in self._processes.items()
            if process.worker._chunks
        }

    # The WorkerBackend protocol

    def call(self, worker_index, method, timeout, *args):
        call = SubmittedCall(worker_index, method, timeout, args, Future())
        with self._lock:
            self._check_open()
            process = self._processes[worker_index]
            process.queued_calls.append(call)
            self.calls.append(call)

        def wait_for_result():
            with self._lock:
                self._check_open()
                while not call.future.done():
                    self._run_next_call(process)
            return call.future.result()

        return wait_for_result

    def put_shared(self, arrays):
        return arrays

    def replace_worker(self, worker_index):
        with self._lock:
            self._check_open()
            self.replaced_workers.append(worker_index)
            process = self._processes.pop(worker_index)
            process.is_dead = True
            process.worker.close()
            if worker_index in self._nodes:
                self._processes[worker_index] = _FakeProcess()

    def wait_for_ready_workers(self, busy_workers, timeout_seconds):
        if not self._nodes and timeout_seconds != 0:
            raise RunError("the fake cluster has no nodes")
        return sorted(self._nodes)

    def close(self):
        with self._lock:
            self.is_closed = True
            for process in self._processes.values():
                process.worker.close()

    def _check_open(self):
        if self.is_closed:
            raise RunError("the pool was closed")

    def _run_next_call(self, process):
        call = process.queued_calls.popleft()
        try:
            call.future.set_result(self._execute_call(process, call))
        except Exception as error:
            call.future.set_exception(error)

    def _execute_call(self, process, call):
        faults = self._scheduled_faults.get((call.worker_index, call.method))
        if faults and not process.is_dead and not process.is_hung:
            fault = faults.popleft()
            if fault is not None:
                fault(call.worker_index)
        if process.is_dead:
            raise WorkerLostError(f"worker {call.worker_index} died")
        if process.is_hung:
            assert call.timeout is not None, "a call without a timeout would block forever"
            raise WorkerLostError(f"worker {call.worker_index} timed out: {call.timeout}")

        result = call.method(process.worker, call.timeout, *call.args)
        if not isinstance(result, WorkerReply):
            return result
        seconds = process.slowdown_factor * len(result.results)
        self._seconds += seconds
        return result._replace(seconds=seconds)
