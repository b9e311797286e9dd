import pytest

from processes import PythonProcess

# Ray prints the error of a task whose result is never read, so the script waits for that output.
SIGNAL_DEAD_ACTOR_SCRIPT = """
import signal
import time

import psutil

from covey.distributed.workers.ray_actor import CoveyWorker, RayActorHandle, connect_for_actors
from covey.distributed.workers.worker import Worker

with connect_for_actors(None, cpu_count=1, use_gpus=False) as local_context:
    actor = RayActorHandle(CoveyWorker, Worker, "worker", local_context, {}, cpu_only=True)
    wait_for_reply = actor.call(Worker.close_chunks, None, [])
    wait_for_reply()
    _, pid = actor._get_node_id_and_pid()
    process = psutil.Process(pid)
    process.kill()
    process.wait()
    print(actor._send_signal(signal.SIGUSR1))
    time.sleep(3)
"""


@pytest.mark.slow
def test_send_signal_to_dead_actor_prints_no_error():
    driver = PythonProcess("-c", SIGNAL_DEAD_ACTOR_SCRIPT).wait()
    assert driver.stderr == ""
    assert driver.exit_status == 0
    assert "True" in driver.stdout


ROUTES_SCRIPT = """
import os
import socket

import numpy as np
import pytest
import ray

from covey.core.pickling import Prepickled
from covey.core.errors import WorkerLostError
from covey.distributed.workers.ray_actor import CoveyWorker, RayActorHandle, connect_for_actors
from covey.distributed.workers.watchdog import Timeout


class Counter:
    count = 0

    def count_call(self, array):
        self.count += 1
        return self.count, array.size


def start_actor():
    actor = RayActorHandle(CoveyWorker, Counter, "worker", local_context, {}, cpu_only=True)
    while actor._transport._serving_ref is None:
        first_count, _ = actor.call(Counter.count_call, np.zeros(1))()
    return actor, first_count


with connect_for_actors(None, cpu_count=1, use_gpus=False) as local_context:
    actor, first_count = start_actor()
    sizes = [1, 20, 3, 4, 50, 60, 7]
    # An object reference needs a Ray call.
    arguments = [(ray.put if size > 9 else Prepickled)(np.zeros(size)) for size in sizes]
    waits = [actor.call(Counter.count_call, argument) for argument in arguments]
    assert [wait() for wait in waits[::-1]][::-1] == list(enumerate(sizes, first_count + 1))

    actor._transport._stream._socket._connection.shutdown(socket.SHUT_RDWR)
    unanswered_wait = actor.call(lambda _: 0)
    with pytest.raises(WorkerLostError, match="the connection to worker was lost"):
        unanswered_wait()
    assert actor.call(lambda _: "by Ray")() == "by Ray"

    def exit_with_connection_open(_):
        if os.fork():
            os._exit(1)
        os.read(os.pipe()[0], 1)  # until the cluster kills it

    actor, _ = start_actor()
    with pytest.raises(WorkerLostError, match="worker (died|timed out)"):
        actor.call(exit_with_connection_open, timeout=Timeout(1))()
"""


@pytest.mark.slow
def test_calls_keep_their_order_across_routes_and_fail_with_a_lost_stream_or_actor():
    driver = PythonProcess("-c", ROUTES_SCRIPT).wait()
    assert driver.exit_status == 0, driver.stderr
