"""A pool of chunks, held by Ray actors or by the current process, with the same results either way."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from covey.core.errors import InputError
from covey.core.pytree import PyTree
from covey.distributed.cluster.resources import ResourceRequest
from covey.distributed.workers import batching
from covey.distributed.workers.backend import InProcessBackend, WorkerBackend
from covey.distributed.workers.load_balancer import ChunkAssignments
from covey.distributed.workers.watchdog import Timeout
from covey.distributed.workers.worker import Task, Worker, WorkerReply


class SharedArgument(NamedTuple):
    """An argument that every chunk of a task receives. `Pool.put_shared` creates it."""

    handle: Any  # from `WorkerBackend.put_shared`


class PendingCall:
    """A call that has been submitted to one worker."""

    def __init__(self, worker_index: int, wait: Callable[[], WorkerReply]) -> None:
        self.worker_index = worker_index
        self._wait = wait
        self._reply: WorkerReply | None = None

    def result(self) -> WorkerReply:
        """Wait for the worker's reply, or raise the call's error. The reply is cached."""
        if self._reply is None:
            self._reply = self._wait()
        return self._reply


class TaskResults(NamedTuple):
    """The results of a task."""

    values_by_chunk: dict[int, Any]  # in ascending order of chunk index
    worker_indices: dict[int, int]  # the worker that computed each value, by chunk index


def gather_results(calls: Iterable[PendingCall]) -> TaskResults:
    """Wait for each of `calls` in turn, and merge their results."""
    values: dict[int, Any] = {}
    worker_indices: dict[int, int] = {}
    for call in calls:
        results = call.result().results
        values.update(results)
        worker_indices.update(dict.fromkeys(results, call.worker_index))
    return TaskResults({chunk_index: values[chunk_index] for chunk_index in sorted(values)}, worker_indices)


class Pool:
    """A fixed number of stateful objects, called chunks, that are distributed over workers.

    Results depend on the number of chunks, but not on the number of workers. Use the pool as a context
    manager.

    Args:
        make_chunk: Creates a chunk from its index, on the worker that will hold it. With None, the pool
            starts without chunks, and the caller opens them.
        chunks: The number of chunks.
        workers: The number of Ray actors that hold the chunks, capped at `chunks`. With 0, the chunks are in
            the current process, and Ray is not imported.
        address: The Ray cluster to join, unless this process is already connected to one. The default is
            `RAY_ADDRESS` if it is set, or else a new private cluster on this machine.
        resource_request: What each worker reserves on the cluster. The default is one CPU.
        backend: Hosts the `workers` in place of Ray or the current process. The pool closes it.

    Attributes:
        chunk_count: The number of chunks.
        worker_count: The maximum number of workers, or 0 if the chunks are in the current process.
        chunk_assignments: The chunk indices of each worker that holds any.
        is_external_cluster: Whether the workers run on a cluster that Covey did not start.

    Raises:
        InputError: `chunks` or `workers` is out of range, or the cluster cannot provide the resources.
    """

    def __init__(
        self,
        make_chunk: Callable[[int], Any] | None = int,  # by default, each chunk is its own index
        *,
        chunks: int,
        workers: int = 0,
        address: str | None = None,
        resource_request: ResourceRequest | None = None,
        backend: WorkerBackend | None = None,
    ) -> None:
        if chunks < 1 or workers < 0:
            raise InputError(
                f"a pool needs chunks >= 1 and workers >= 0, but got chunks={chunks} and workers={workers}"
            )
        self.chunk_count = chunks
        self.worker_count = min(workers, chunks)
        self.chunk_assignments: ChunkAssignments = {}
        if resource_request is None:
            resource_request = ResourceRequest()
        if backend is None:
            backend = _make_backend(self.worker_count, address, resource_request)
        self._backend = backend
        self.is_external_cluster = backend.is_external_cluster
        try:
            worker_indices = self.wait_for_ready_workers(resource_request.recovery_timeout)
            chunk_ranges = batching.split_evenly(chunks, len(worker_indices))
            self.chunk_assignments = dict(zip(worker_indices, map(list, chunk_ranges)))
            if make_chunk:
                calls = [
                    self.open_chunks(worker_index, chunk_indices, make_chunk)
                    for worker_index, chunk_indices in self.chunk_assignments.items()
                ]
                gather_results(calls)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def distribute(self, method: str | Callable[..., PyTree], /, **batch: PyTree) -> PyTree:
        """Split a batch evenly over the chunks, call `method(**part)` on each, and concatenate the results.

        Args:
            method: A function, or the name of a method of the chunks.
            **batch: Pytrees of arrays, which are split along axis 0. No chunk receives an empty part.
                Without a batch, every chunk is called with no arguments.

        Returns:
            The results, concatenated along axis 0 in chunk order.

        Raises:
            InputError: The batch is empty, or its arrays differ in length.
            RunError: The results differ in structure, dtype or trailing shape.
        """
        if batch:
            parts = batching.split_batch(batching.convert_to_arrays(batch), self.chunk_count)
        else:
            parts = [{}] * self.chunk_count
        task = functools.partial(_call_on_batch_parts, method)
        values, worker_indices = gather_results(self.submit(task, dict(enumerate(parts))))
        return batching.concatenate_results(batching.drop_empty_results(values), worker_indices)

    def snapshot(self) -> list[Any]:
        """Return the result of each chunk's `snapshot()`. Any number of workers can restore it."""
        return self._call_on_chunks("snapshot", [()] * self.chunk_count)

    def restore(self, snapshots: Sequence[Any]) -> list[Any]:
        """Pass each chunk's snapshot to its `restore` method, and return the results.

        Raises:
            InputError: The number of snapshots is not the number of chunks.
        """
        if len(snapshots) != self.chunk_count:
            raise InputError(
                f"restore needs one snapshot for each of {self.chunk_count} chunks, but got {len(snapshots)}"
            )
        return self._call_on_chunks("restore", [(snapshot,) for snapshot in snapshots])

    def close(self) -> None:
        """Close the chunks and terminate the workers, even during a task. A second call does nothing."""
        self._backend.close()

    # Submitting tasks

    def submit(
        self,
        task: Task,
        arguments: Mapping[int, Any] | SharedArgument,
        *,
        assignments: Mapping[int, list[int]] | None = None,
        timeout: Timeout | None = None,
    ) -> list[PendingCall]:
        """Start a task with one call per worker. Each worker runs its calls in order of submission.

        Args:
            task: Called on each worker as `task(chunks, arguments)`. It returns one result per chunk.
            arguments: The argument of each chunk by chunk index, or one argument for all chunks. A chunk
                that has no argument is skipped.
            assignments: The chunk indices to run, by worker index. The default is `chunk_assignments`.
            timeout: The time limit of each worker's call.

        Returns:
            The calls, for `gather_results`.
        """
        if assignments is None:
            assignments = self.chunk_assignments
        calls = []
        for worker_index, chunk_indices in assignments.items():
            if isinstance(arguments, SharedArgument):
                wait = self._backend.call(
                    worker_index, Worker.broadcast_task, timeout, task, chunk_indices, arguments.handle
                )
            else:
                worker_arguments = {index: arguments[index] for index in chunk_indices if index in arguments}
                if not worker_arguments:
                    continue
                wait = self._backend.call(worker_index, Worker.run_task, timeout, task, worker_arguments)
            calls.append(PendingCall(worker_index, wait))
        return calls

    def put_shared(self, arrays: PyTree) -> SharedArgument:
        """Prepare `arrays` for `submit`, in the form that is cheapest to send to many workers."""
        return SharedArgument(self._backend.put_shared(arrays))

    # Managing chunks and workers

    def open_chunks(
        self,
        worker_index: int,
        chunk_indices: list[int],
        make_chunk: Callable[[int], Any],
        timeout: Timeout | None = None,
    ) -> PendingCall:
        """Start creating chunks on a worker. This does not change `chunk_assignments`."""
        wait = self._backend.call(worker_index, Worker.open_chunks, timeout, make_chunk, chunk_indices)
        return PendingCall(worker_index, wait)

    def assign_chunks(self, worker_index: int, chunk_indices: list[int]) -> None:
        """Add chunks that have been opened on a worker to its entry in `chunk_assignments`."""
        assigned_chunks = self.chunk_assignments.get(worker_index, [])
        self.chunk_assignments[worker_index] = sorted([*assigned_chunks, *chunk_indices])

    def close_chunks(self, worker_index: int, chunk_indices: list[int]) -> None:
        """Start closing those of the chunks that are open on a worker, and unassign them."""
        self._backend.call(worker_index, Worker.close_chunks, None, chunk_indices)
        assigned_chunks = self.chunk_assignments.pop(worker_index, [])
        if remaining_chunks := [index for index in assigned_chunks if index not in chunk_indices]:
            self.chunk_assignments[worker_index] = remaining_chunks

    def wait_until_idle(self, worker_index: int, timeout: Timeout) -> None:
        """Wait until a worker has completed all calls that have been submitted to it."""
        wait = self._backend.call(worker_index, Worker.ping, timeout)
        wait()

    def replace_worker(self, worker_index: int) -> None:
        """Terminate a worker, and start a new one without chunks as soon as there is capacity for it."""
        self.chunk_assignments.pop(worker_index, None)
        self._backend.replace_worker(worker_index)

    def wait_for_ready_workers(self, timeout_seconds: float | None = None) -> list[int]:
        """Return the sorted indices of the workers that can be called.

        Args:
            timeout_seconds: With None, wait for all required workers. With a positive value, wait for at
                least one, and allow lost nodes this long to return. With 0, do not wait.
        """
        return self._backend.wait_for_ready_workers(self.chunk_assignments, timeout_seconds)

    def _call_on_chunks(self, method_name: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        calls = self.submit(functools.partial(_call_method, method_name), dict(enumerate(arguments)))
        return list(gather_results(calls).values_by_chunk.values())


def _make_backend(worker_count: int, address: str | None, resource_request: ResourceRequest) -> WorkerBackend:
    if not worker_count:
        return InProcessBackend()
    from covey.distributed.workers.ray_backend import RayBackend  # imports Ray

    return RayBackend(worker_count, address, resource_request)


def _call_method(method_name: str, chunks: list[Any], arguments: list[tuple[Any, ...]]) -> list[Any]:
    return [getattr(chunk, method_name)(*args) for chunk, args in zip(chunks, arguments)]


def _call_on_batch_parts(
    method: str | Callable[..., PyTree], chunks: list[Any], parts: list[PyTree]
) -> list[PyTree]:
    # Copying inputs and outputs makes one process behave like many: if a function modifies its input or
    # reuses its output array, neither the caller nor the next chunk is affected.
    results = []
    for chunk, part in zip(chunks, parts):
        function = getattr(chunk, method) if isinstance(method, str) else method
        result = function(**copy.deepcopy(part))
        results.append(copy.deepcopy(batching.convert_to_arrays(result)))
    return results
