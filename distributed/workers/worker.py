"""The worker, which holds chunks and runs tasks on them, in the driver's process or in a Ray actor."""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController

from covey.distributed.cluster.process_reaper import tag_child_processes, track_child_processes
from covey.distributed.workers.watchdog import Timeout, enforce_timeout

# task(chunks, arguments) -> results, with one argument and one result per chunk. A task receives all of a
# worker's chunks together, so that it can serve them in one dispatch. A chunk's result must not depend on
# which other chunks are in the same call.
type Task = Callable[[list[Any], list[Any]], Sequence[Any]]

_CLOSE_TIMEOUT = Timeout(10.0)


class WorkerReply(NamedTuple):
    """A worker's response to one call."""

    results: dict[int, Any]  # by chunk index
    seconds: float  # spent on the worker, without queueing and transfer


class Worker:
    """A set of open chunks. The methods that a `WorkerBackend` calls take their timeout first."""

    def __init__(self) -> None:
        self._chunks: dict[int, Any] = {}
        self._threadpools = ThreadpoolController()

    def open_chunks(
        self, timeout: Timeout | None, make_chunk: Callable[[int], Any], chunk_indices: list[int]
    ) -> WorkerReply:
        """Create a chunk for each index."""
        start_time = time.perf_counter()
        with self._enter_user_code(timeout), track_child_processes():
            for chunk_index in chunk_indices:
                self._chunks[chunk_index] = make_chunk(chunk_index)
        self._threadpools = ThreadpoolController()  # the chunks may have loaded more native libraries
        return WorkerReply({}, time.perf_counter() - start_time)

    def run_task(self, timeout: Timeout | None, task: Task, arguments: dict[int, Any]) -> WorkerReply:
        """Run `task` on the chunks whose indices are the keys of `arguments`."""
        start_time = time.perf_counter()
        with self._enter_user_code(timeout):
            results = task([self._chunks[chunk_index] for chunk_index in arguments], list(arguments.values()))
        return WorkerReply(dict(zip(arguments, results, strict=True)), time.perf_counter() - start_time)

    def broadcast_task(
        self, timeout: Timeout | None, task: Task, chunk_indices: list[int], argument: Any
    ) -> WorkerReply:
        """Run `task` with one argument for all chunks.

        `argument` is the last parameter, because only that one may be an ObjectRef.
        """
        return self.run_task(timeout, task, dict.fromkeys(chunk_indices, argument))

    def ping(self, timeout: Timeout | None) -> None:
        """Do nothing. Calls run in order, so this one completes after all earlier ones."""

    def close_chunks(self, timeout: Timeout | None, chunk_indices: list[int]) -> None:
        """Close those of the chunks that are open.

        An error is printed instead of raised, so that it affects neither other chunks nor completed work.
        """
        for chunk_index in chunk_indices:
            try:
                chunk = self._chunks.pop(chunk_index, None)
                if hasattr(chunk, "close"):
                    with enforce_timeout(timeout or _CLOSE_TIMEOUT):
                        chunk.close()
            except Exception:
                traceback.print_exc()

    def close(self) -> None:
        """Close all chunks, in reverse order of creation."""
        self.close_chunks(None, list(reversed(self._chunks)))

    @contextlib.contextmanager
    def _enter_user_code(self, timeout: Timeout | None) -> Iterator[None]:
        # Ray's workers have one BLAS thread. The thread count changes the rounding of sums, so a worker in
        # the driver's process must have one too.
        with self._threadpools.limit(limits=1), tag_child_processes(), enforce_timeout(timeout):
            yield
