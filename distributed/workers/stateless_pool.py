"""A pool for tasks that leave no state on a worker, so that any worker can run or retry any task."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

from covey.distributed.cluster.resources import ResourceRequest
from covey.distributed.workers.backend import WorkerBackend
from covey.distributed.workers.batching import split_evenly
from covey.distributed.workers.fault_stats import FaultStats
from covey.distributed.workers.pool import PendingCall, Pool
from covey.distributed.workers.retry_policy import RETRYABLE_ERRORS, RetryPolicy, replace_failed_worker
from covey.distributed.workers.watchdog import Timeout
from covey.distributed.workers.worker import WorkerReply


class StatelessTaskPool:
    """A fault-tolerant parallel map over workers that each hold one handler object. It is a context manager.

    A handler is a chunk of the underlying `Pool`, and its chunk index is its worker's index.

    Args:
        make_handler: Creates a worker's handler, on that worker.
        worker_count: The number of workers. With 0, tasks run in the current process and are not retried.
        address: As for `Pool`.
        resource_request: As for `Pool`.
        retry_policy: The timeouts and retry limits. With None, tasks have default limits and no timeout.
        backend: As for `Pool`.
    """

    def __init__(
        self,
        make_handler: Callable[[], Any],
        worker_count: int,
        address: str | None = None,
        resource_request: ResourceRequest | None = None,
        retry_policy: RetryPolicy | None = None,
        *,
        backend: WorkerBackend | None = None,
    ) -> None:
        self.worker_count = worker_count
        self._make_chunk = functools.partial(_make_handler_chunk, make_handler)
        self._has_timeouts = retry_policy is not None
        self._retry_policy = RetryPolicy() if retry_policy is None else retry_policy
        self._fault_stats = FaultStats()
        self._pending_opens: dict[int, PendingCall] = {}  # by worker index
        # A worker's first call of a function may have to compile, so it gets the startup timeout.
        self._warmed_up: set[tuple[int, Callable[..., Any]]] = set()
        self._pool = Pool(
            None,
            chunks=max(worker_count, 1),
            workers=worker_count,
            address=address,
            resource_request=resource_request,
            backend=backend,
        )
        self._pool.chunk_assignments = {}  # handlers are opened on first use

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    @property
    def restart_count(self) -> int:
        """The number of workers that have been replaced."""
        return self._fault_stats.worker_restarts

    def map[Result](
        self, function: Callable[..., Result], arguments: Sequence[tuple[Any, ...]]
    ) -> list[Result]:
        """Return `function(handler, *args)` for each tuple in `arguments`, with one call per worker.

        The tasks of a worker that fails are redistributed over all workers.

        Raises:
            RunError: A failure was not retried.
        """
        results: dict[int, Result] = {}
        while len(results) < len(arguments):
            remaining_tasks = [index for index in range(len(arguments)) if index not in results]
            worker_indices = self._open_missing_handlers()
            spans = split_evenly(len(remaining_tasks), len(worker_indices))
            submitted = []
            for worker_index, span in zip(worker_indices, spans):
                task_indices = remaining_tasks[span.start : span.stop]
                call = self._submit(worker_index, function, [arguments[index] for index in task_indices])
                submitted.append((call, task_indices))
            for call, task_indices in submitted:
                reply = self._wait_or_replace_worker(call)
                if reply is None:
                    continue
                results.update(zip(task_indices, reply.results[call.worker_index]))
                self._warmed_up.add((call.worker_index, function))
                if len(results) == len(arguments):
                    self._retry_policy.record_success(reply.seconds)
        return [results[index] for index in range(len(arguments))]

    def _open_missing_handlers(self) -> list[int]:
        """Open a handler on each ready worker that has none, and return the workers that have one."""
        pool = self._pool
        if len(pool.chunk_assignments) < pool.chunk_count:
            # Wait for cluster capacity only if no worker is left.
            timeout_seconds = 0 if pool.chunk_assignments else self._retry_policy.startup_timeout
            for worker_index in (
                set(pool.wait_for_ready_workers(timeout_seconds)) - pool.chunk_assignments.keys()
            ):
                self._pending_opens[worker_index] = pool.open_chunks(
                    worker_index, [worker_index], self._make_chunk, self._get_timeout(is_startup=True)
                )
                pool.assign_chunks(worker_index, [worker_index])
        return sorted(pool.chunk_assignments)

    def _submit(
        self, worker_index: int, function: Callable[..., Any], arguments: list[tuple[Any, ...]]
    ) -> PendingCall:
        (call,) = self._pool.submit(
            functools.partial(_map_on_handler, function),
            {worker_index: arguments},
            assignments={worker_index: [worker_index]},
            timeout=self._get_timeout(is_startup=(worker_index, function) not in self._warmed_up),
        )
        return call

    def _wait_or_replace_worker(self, call: PendingCall) -> WorkerReply | None:
        """Return the reply to `call`, or None if its worker failed and has been replaced."""
        try:
            if call.worker_index in self._pending_opens:
                self._pending_opens.pop(call.worker_index).result()
            return call.result()
        except RETRYABLE_ERRORS as error:
            replace_failed_worker(self._pool, call.worker_index, error, self._retry_policy, self._fault_stats)
            self._warmed_up.clear()
            return None

    def _get_timeout(self, is_startup: bool) -> Timeout | None:
        return self._retry_policy.get_timeout(is_startup) if self._has_timeouts else None


def _make_handler_chunk(make_handler: Callable[[], Any], chunk_index: int) -> Any:
    return make_handler()


def _map_on_handler(
    function: Callable[..., Any], chunks: list[Any], arguments: list[list[tuple[Any, ...]]]
) -> list[list[Any]]:
    (handler,) = chunks
    (handler_arguments,) = arguments
    return [[function(handler, *args) for args in handler_arguments]]
