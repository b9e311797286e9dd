"""`Pool`, in process and on Ray workers. The tests on Ray share one private cluster."""

import os
import pickle
import sys
import threading
from collections import OrderedDict
from pathlib import Path

import cloudpickle
import numpy as np
import psutil
import pytest

from counting_algorithm import collect_next_rollout, open_env_pool
from covey import InputError, Pool, RunError
from covey.core.pytree import tree_equal
from covey.distributed.workers.pool import gather_results
from covey.distributed.workers.watchdog import Timeout

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import a test module


class RowCounter:
    def __init__(self, chunk_index):
        self.chunk_index = chunk_index
        self.row_count = 0

    def count_rows(self, x):
        self.row_count += len(x)
        return {"chunk_index": [self.chunk_index], "row_count": [self.row_count], "pid": [os.getpid()]}

    def get_home_directory(self):
        return [str(Path.home())]

    def snapshot(self):
        return self.row_count

    def restore(self, row_count):
        self.row_count = row_count


@pytest.fixture(scope="module")
def in_process_pool():
    with Pool(RowCounter, chunks=8, workers=0) as pool:
        yield pool


@pytest.fixture(scope="module")
def ray_pool():
    with Pool(RowCounter, chunks=8, workers=2) as pool:
        yield pool


@pytest.fixture(params=["in_process_pool", pytest.param("ray_pool", marks=pytest.mark.slow)])
def pool(request):
    return request.getfixturevalue(request.param)


def test_distribute_concatenates_array_results_in_order(pool):
    x = np.arange(20.0).reshape(10, 2)
    np.testing.assert_array_equal(pool.distribute(lambda x: x.sum(1), x=x), x.sum(1))


def test_distribute_concatenates_nested_results_in_order(pool):
    x = np.arange(20.0).reshape(10, 2)
    result = pool.distribute(
        lambda x, y: {"a": (x, {"b": y["z"]}), "row_count": [len(x)]}, x=x, y={"z": list("abcdefghij")}
    )
    np.testing.assert_array_equal(result["a"][0], x)
    assert "".join(result["a"][1]["b"]) == "abcdefghij"
    assert sorted(result["row_count"]) == [1, 1, 1, 1, 1, 1, 2, 2]


def test_distribute_skips_empty_results(pool):
    result = pool.distribute(lambda x: [value for value in x if value > 1], x=[1, 2, 3])
    assert result.tolist() == [2, 3]


def test_distribute_three_rows_calls_three_chunks_which_keep_their_state(pool):
    pool.restore([0] * 8)
    pool.distribute("count_rows", x=[1, 2, 3])
    result = pool.distribute("count_rows", x=[1, 2, 3])
    assert result["chunk_index"].tolist() == [0, 1, 2]
    assert result["row_count"].tolist() == [2, 2, 2]
    assert pool.snapshot() == [2, 2, 2, 0, 0, 0, 0, 0]


def test_workers_are_separate_processes_with_home_directory_of_user(pool):
    pids = set(pool.distribute("count_rows", x=np.arange(8))["pid"].tolist())
    assert len(pids - {os.getpid()}) == pool.worker_count
    assert set(pool.distribute("get_home_directory")) == {str(Path.home())}


def test_distribute_function_that_mutates_input_and_reuses_output_is_isolated(pool):
    x = np.arange(8)
    output_buffer = np.zeros(1, int)

    def increment_in_place(x):
        x += 1
        output_buffer[:] = x
        return output_buffer

    assert pool.distribute(increment_in_place, x=x).tolist() == list(range(1, 9))
    assert x.tolist() == list(range(8))


def test_distribute_matches_result_leaves_by_key_in_any_order(pool):
    def make_result(x):
        return OrderedDict(a=[0], b=[1]) if x[0] else OrderedDict(b=[1], a=[0])

    result = pool.distribute(make_result, x=[0, 1])
    assert result["a"].tolist() == [0, 0]
    assert result["b"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("mismatched_result", "message"),
    [
        ({"a": np.zeros((1, 2))}, "'b' is missing"),
        ({"a": np.zeros((1, 3)), "b": np.zeros(1)}, r"'a' is float64\[\*, 3\], not float64\[\*, 2\]"),
        ({"a": np.zeros((1, 2)), "b": np.zeros(1, "i")}, r"'b' is int32\[\*\], not float64\[\*\]"),
        ({"a": np.zeros((1, 2)), "b": np.zeros(1), "c": np.zeros(1)}, "'c' is not expected"),
    ],
    ids=["missing_leaf", "shape", "dtype", "extra_leaf"],
)
def test_distribute_mismatched_result_error_names_chunk_and_worker(pool, mismatched_result, message):
    def make_result(x):
        return mismatched_result if x[0] == 5 else {"a": np.zeros((1, 2)), "b": np.zeros(1)}

    worker_index = 1 if pool.worker_count else 0
    with pytest.raises(RunError, match=rf"chunk 5 \(worker {worker_index}\) does not match .*{message}"):
        pool.distribute(make_result, x=np.arange(8))


def test_distribute_ragged_or_empty_batch_raises(pool):
    with pytest.raises(InputError, match="must have the same number of rows"):
        pool.distribute(len, x=np.arange(3), y=np.arange(4))
    with pytest.raises(InputError, match="has 0 rows"):
        pool.distribute(len, x=np.arange(0))


def test_distribute_scalar_result_raises(pool):
    with pytest.raises(RunError, match="has no axis 0"):
        pool.distribute(lambda x: x.sum(), x=np.arange(9))


def test_distribute_function_error_keeps_its_type_and_pool_stays_usable(pool):
    with pytest.raises(KeyError, match="missing_key"):
        pool.distribute(lambda x: {}["missing_key"], x=[1])
    assert pool.distribute(lambda x: x, x=[1]).tolist() == [1]


def test_distribute_large_results_do_not_leak_memory(pool):
    def measure_memory_bytes():
        driver = psutil.Process()
        return sum(process.memory_full_info().uss for process in [driver, *driver.children(recursive=True)])

    def transfer_240_megabytes():
        for _ in range(30):
            pool.distribute(lambda: np.ones(2**20, np.uint8))

    transfer_240_megabytes()
    transfer_240_megabytes()
    initial_bytes = measure_memory_bytes()
    transfer_240_megabytes()
    assert measure_memory_bytes() - initial_bytes < 60 * 2**20


def test_distribute_unpicklable_function_runs_in_process(in_process_pool):
    lock = threading.Lock()
    assert not in_process_pool.distribute(lambda: [lock.locked()]).any()


@pytest.mark.slow
def test_distribute_unpicklable_function_on_workers_raises(ray_pool):
    lock = threading.Lock()
    with pytest.raises(InputError, match="an object that the workers need cannot be pickled"):
        ray_pool.distribute(lambda: [lock.locked()])


@pytest.mark.slow
def test_put_shared_large_argument_reaches_all_workers_through_object_store(ray_pool):
    def sum_weights(chunks, arguments):
        return [argument["weights"].sum() for argument in arguments]

    shared_argument = ray_pool.put_shared({"weights": np.arange(10**6)})
    results = gather_results(ray_pool.submit(sum_weights, shared_argument, timeout=Timeout(60)))
    assert len(pickle.dumps(shared_argument.handle)) < 1000
    assert list(results.values_by_chunk.values()) == [499999500000] * 8
    assert set(results.worker_indices.values()) == {0, 1}


@pytest.mark.slow
@pytest.mark.usefixtures("ray_pool")  # for its cluster
def test_env_snapshots_from_ray_workers_restore_in_process():
    options = {"chunks": 3, "chunk_size": 2, "rollout_steps": 30, "restoring": True}
    with open_env_pool("CartPole-v1", workers=2, **options) as pool:
        collect_next_rollout(pool)
        snapshots = pool.snapshot()
        expected_rollout = collect_next_rollout(pool)
    with open_env_pool("CartPole-v1", **options) as pool:
        pool.restore(snapshots)
        assert tree_equal(collect_next_rollout(pool), expected_rollout)
