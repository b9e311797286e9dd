import pytest

from covey.core.errors import WorkerLostError
from covey.distributed.workers.retry_policy import RetryPolicy
from covey.distributed.workers.stateless_pool import StatelessTaskPool
from covey.distributed.workers.worker import Worker
from fake_backend import FakeBackend

ARGUMENTS = [(value,) for value in range(7)]
EXPECTED_RESULTS = [100, 101, 102, 103, 104, 105, 106]


def make_offset():
    return 100


def add_offset(offset, value):
    return offset + value


@pytest.fixture
def backend():
    return FakeBackend(node_count=3)


@pytest.fixture
def task_pool(backend):
    retry_policy = RetryPolicy(max_restarts=2, rollout_timeout=50)
    with StatelessTaskPool(make_offset, 3, retry_policy=retry_policy, backend=backend) as task_pool:
        yield task_pool


def count_tasks_by_worker(calls):
    """Return a `(worker_index, task_count)` pair for each of `calls` that runs tasks."""
    counts = []
    for call in calls:
        if call.method is Worker.run_task:
            _, arguments = call.args
            counts.append((call.worker_index, len(arguments[call.worker_index])))
    return counts


def test_map_without_workers_returns_results_in_order():
    with StatelessTaskPool(make_offset, 0) as task_pool:
        assert task_pool.map(add_offset, ARGUMENTS) == EXPECTED_RESULTS
        assert task_pool.map(add_offset, []) == []


def test_map_after_worker_death_redistributes_only_its_tasks(task_pool, backend):
    backend.kill_worker(0)
    assert task_pool.map(add_offset, ARGUMENTS) == EXPECTED_RESULTS
    assert count_tasks_by_worker(backend.calls) == [(0, 3), (1, 2), (2, 2), (0, 1), (1, 1), (2, 1)]
    assert task_pool.restart_count == 1


def test_map_after_simultaneous_death_and_timeout_returns_same_results(task_pool, backend):
    task_pool.map(add_offset, ARGUMENTS)
    backend.kill_worker(0)
    backend.hang_worker(2)
    assert task_pool.map(add_offset, ARGUMENTS) == EXPECTED_RESULTS
    assert backend.replaced_workers == [0, 2]


def test_map_after_death_of_replacement_returns_same_results(task_pool, backend):
    backend.kill_worker(0)
    backend.schedule_fault(backend.kill_worker, 0, Worker.open_chunks)
    assert task_pool.map(add_offset, ARGUMENTS) == EXPECTED_RESULTS
    assert backend.replaced_workers == [0, 0]


def test_map_after_node_loss_uses_remaining_workers_until_node_returns(task_pool, backend):
    task_pool.map(add_offset, ARGUMENTS)
    backend.remove_node(1)
    assert task_pool.map(add_offset, ARGUMENTS) == EXPECTED_RESULTS
    assert count_tasks_by_worker(backend.calls)[-2:] == [(0, 1), (2, 1)]
    backend.add_node(1)
    assert task_pool.map(add_offset, ARGUMENTS) == EXPECTED_RESULTS
    assert count_tasks_by_worker(backend.calls)[-3:] == [(0, 3), (1, 2), (2, 2)]


def test_map_consecutive_deaths_over_max_restarts_raise(task_pool, backend):
    for _ in range(3):
        backend.schedule_fault(backend.kill_worker, 0, Worker.run_task)
    with pytest.raises(WorkerLostError, match="consecutive failure 3; max_restarts is 2"):
        task_pool.map(add_offset, ARGUMENTS)
    assert task_pool.restart_count == 2


def test_map_deaths_between_successes_never_reach_max_restarts(task_pool, backend):
    for _ in range(4):
        backend.kill_worker(0)
        assert task_pool.map(add_offset, ARGUMENTS) == EXPECTED_RESULTS
    assert task_pool.restart_count == 4


def test_map_function_error_is_not_retried(task_pool):
    with pytest.raises(ZeroDivisionError):
        task_pool.map(lambda offset, value: offset / value, ARGUMENTS)
    assert task_pool.restart_count == 0


def test_map_first_call_of_each_function_gets_startup_timeout(task_pool, backend):
    for function in (add_offset, add_offset, max):
        task_pool.map(function, ARGUMENTS)
    assert [timeout.seconds for timeout in backend.get_timeouts(0, Worker.run_task)] == [900, 50, 900]


def test_map_without_retry_policy_retries_but_has_no_timeout(backend):
    backend.kill_worker(0)
    with StatelessTaskPool(make_offset, 3, backend=backend) as task_pool:
        assert task_pool.map(add_offset, ARGUMENTS) == EXPECTED_RESULTS
    assert {call.timeout for call in backend.calls} == {None}
