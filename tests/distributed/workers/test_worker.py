import time

import pytest

from covey import EnvError
from covey.distributed.workers.watchdog import Timeout
from covey.distributed.workers.worker import Worker


def sleep_for_each_chunk(chunks, durations):
    for seconds in durations:
        time.sleep(seconds)
    return chunks


@pytest.fixture
def worker():
    worker = Worker()
    worker.open_chunks(None, str, [3, 5])
    return worker


def test_run_task_returns_results_by_chunk_and_duration(worker):
    reply = worker.run_task(None, sleep_for_each_chunk, {3: 0.02, 5: 0.02})
    assert reply.results == {3: "3", 5: "5"}
    assert reply.seconds >= 0.04


def test_run_task_over_timeout_is_interrupted(worker):
    with pytest.raises(EnvError, match=r"timed out: no response within 0\.1 s.*increase rollout_timeout"):
        worker.run_task(Timeout(0.1, "rollout_timeout"), sleep_for_each_chunk, {3: 100})
