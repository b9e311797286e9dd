import itertools
import threading
import time

import jax
import numpy as np
import pytest

from covey import InputError
from covey.distributed import Prefetcher
from covey.learners.parallel import DeviceMesh


def find_prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name == "prefetch"]


def test_prefetcher_shards_arrays_and_keeps_host_only_leaves_on_host():
    batch = {"x": np.arange(16.0).reshape(2, 8), "log": {"id": np.array([2**40])}, "names": np.array(["a"])}
    with Prefetcher([batch], DeviceMesh(jax.devices()).batch_sharding, host_only=("log",)) as prefetcher:
        (device_batch,) = prefetcher
    assert [shard.data.shape for shard in device_batch["x"].addressable_shards] == [(2, 2)] * 4
    np.testing.assert_array_equal(device_batch["x"], batch["x"])
    assert type(device_batch["names"]) is np.ndarray
    assert type(device_batch["log"]["id"]) is np.ndarray
    assert device_batch["log"]["id"] == 2**40


def test_prefetcher_source_that_reuses_its_buffer_does_not_change_earlier_batches():
    def generate_batches():
        storage = np.zeros(4096 + 16, np.float32)
        offset = -storage.ctypes.data % 64 // 4
        buffer = storage[offset : offset + 4096]  # aligned to 64 bytes, so that JAX could alias it
        for value in range(20):
            buffer[:] = value
            yield {"device": buffer, "host": buffer}

    batches = list(Prefetcher(generate_batches(), host_only=("host",)))
    assert [np.asarray(batch["device"]).min() for batch in batches] == list(range(20))
    assert [batch["host"].min() for batch in batches] == list(range(20))


def test_prefetcher_source_error_is_raised_after_earlier_batches():
    def generate_batches():
        yield np.zeros(4)
        raise OSError("read failed")

    prefetcher = Prefetcher(generate_batches())
    assert next(prefetcher).shape == (4,)
    with pytest.raises(OSError, match="read failed"):
        next(prefetcher)
    assert find_prefetch_threads() == []


def test_prefetcher_yields_short_last_batch_and_stops_its_thread():
    prefetcher = Prefetcher([np.zeros(4), np.zeros(1)])
    assert [len(batch) for batch in prefetcher] == [4, 1]
    assert find_prefetch_threads() == []
    assert next(prefetcher, None) is None


def test_prefetcher_slow_consumer_applies_backpressure_and_close_stops_thread():
    batch_counter = itertools.count()
    with Prefetcher((np.full(2**18, index) for index in batch_counter), depth=3) as prefetcher:
        next(prefetcher)
        time.sleep(0.3)
    assert next(batch_counter) <= 4
    assert find_prefetch_threads() == []


def test_prefetcher_integer_that_overflows_device_dtype_raises():
    with pytest.raises(InputError, match="'id' holds values that do not fit"):
        next(Prefetcher([{"id": np.array([2**31 + 5])}]))


def test_prefetcher_unknown_host_only_path_raises():
    with pytest.raises(InputError, match="there is no leaf 'ids'"):
        next(Prefetcher([{"id": np.array([1])}], host_only=("ids",)))
