"""The interface through which a pool reaches its workers, and its implementation without Ray."""

from collections.abc import Callable, Container
from concurrent.futures import Future
from typing import Any, Protocol

from covey.core.pytree import PyTree
from covey.distributed.workers.watchdog import Timeout
from covey.distributed.workers.worker import Worker


class WorkerBackend(Protocol):
    """A host for `Worker`s, which are identified by index. Each runs its calls in order of submission."""

    @property
    def is_external_cluster(self) -> bool:
        """Whether the workers run on a cluster that Covey did not start, whose capacity can change."""

    def call[*Args, Result](
        self,
        worker_index: int,
        method: Callable[[Worker, Timeout | None, *Args], Result],
        timeout: Timeout | None,
        *args: *Args,
    ) -> Callable[[], Result]:
        """Start `method(worker, timeout, *args)` on a worker.

        Returns:
            A function that waits for the method, and returns its result or raises its error. It raises
            `WorkerLostError` if the worker has died or has stopped responding.
        """

    def put_shared(self, arrays: PyTree) -> Any:
        """Return a handle that, as the last argument of a `call`, reaches the worker as `arrays`."""

    def replace_worker(self, worker_index: int) -> None:
        """Terminate a worker, and start a new one under its index as soon as there is capacity for it."""

    def wait_for_ready_workers(
        self, busy_workers: Container[int], timeout_seconds: float | None
    ) -> list[int]:
        """Return the sorted indices of the workers that can be called.

        Args:
            busy_workers: The workers that hold chunks. If one of these has died, the caller replaces it.
            timeout_seconds: As in `Pool.wait_for_ready_workers`.
        """

    def close(self) -> None:
        """Close all chunks and terminate the workers. A second call does nothing."""


class InProcessBackend:
    """A single worker, with index 0, that runs each call immediately on the caller's thread."""

    is_external_cluster = False

    def __init__(self) -> None:
        self._worker = Worker()

    def call[*Args, Result](
        self,
        worker_index: int,
        method: Callable[[Worker, Timeout | None, *Args], Result],
        timeout: Timeout | None,
        *args: *Args,
    ) -> Callable[[], Result]:
        # As with a Ray worker, an error is only raised when the caller asks for the result.
        future = Future[Any]()
        try:
            future.set_result(method(self._worker, timeout, *args))
        except Exception as error:
            future.set_exception(error)
        return future.result

    def put_shared(self, arrays: PyTree) -> Any:
        return arrays

    def replace_worker(self, worker_index: int) -> None:
        self._worker.close()

    def wait_for_ready_workers(
        self, busy_workers: Container[int], timeout_seconds: float | None
    ) -> list[int]:
        return [0]

    def close(self) -> None:
        self._worker.close()
