"""Counting this process's cores, and running compiled calls on several of them."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from covey.core.cgroups import get_cpu_quota


def count_usable_cores() -> int:
    """Return the number of CPU cores on which this process may run, within any container's CPU quota."""
    return math.ceil(min(os.process_cpu_count() or 1, get_cpu_quota()))


def limit_xla_threads() -> None:
    """Size XLA's thread pools by `count_usable_cores()`. XLA itself counts the cores and ignores a quota."""
    if get_cpu_quota() < (os.process_cpu_count() or 1):
        os.environ.setdefault("PJRT_NPROC", str(count_usable_cores()))


def run_concurrently[T](calls: Sequence[Callable[[], T]]) -> list[T]:
    """Run the first call on this thread and the others on a thread pool, and return the results in order.

    Compiled code releases the GIL, so such calls run in parallel.
    """
    futures = [_thread_pool.submit(call) for call in calls[1:]]
    results = [calls[0]()]
    for call, future in zip(calls[1:], futures):
        # A call that no thread has started runs here instead, so that nested use cannot deadlock.
        results.append(call() if future.cancel() else future.result())
    return results


_thread_pool = ThreadPoolExecutor(max(count_usable_cores() - 1, 1), "covey")
