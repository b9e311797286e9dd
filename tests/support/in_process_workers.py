"""A replacement for Ray under the public API, for tests of results that must not depend on the workers."""

import pickle

from covey.core import pickling
from covey.distributed.workers import pool
from covey.distributed.workers.backend import InProcessBackend
from covey.distributed.workers.worker import Worker
from fake_backend import FakeBackend


class PicklingBackend(FakeBackend):
    """Pickles arguments and results as the Ray backend does, so that workers share no objects."""

    def call(self, worker_index, method, timeout, *args):
        wait_for_result = super().call(worker_index, method, timeout, *_copy_by_pickling(args))
        return lambda: _copy_by_pickling(wait_for_result())


def use_in_process_workers(monkeypatch, tasks_before_failure=None, method=Worker.run_task):
    """Make every new pool use a `PicklingBackend` instead of Ray.

    `tasks_before_failure` maps a worker's index to the number of tasks that it completes before each death.
    Only calls of `method` count as tasks.
    """

    def make_backend(worker_count, address, resource_request):
        if not worker_count:
            return InProcessBackend()
        backend = PicklingBackend(worker_count)
        for worker_index, task_counts in (tasks_before_failure or {}).items():
            for task_count in task_counts:
                backend.schedule_fault(backend.kill_worker, worker_index, method, task_count)
        return backend

    monkeypatch.setattr(pool, "_make_backend", make_backend)


def _copy_by_pickling(value):
    return pickle.loads(pickling.dumps(value))
