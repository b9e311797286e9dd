"""The order in which the two ends of a network channel may send and receive."""

import socket

import jax
import numpy as np

from covey.distributed.inference.channels import LearnerNetworkChannel, WorkerNetworkChannel
from covey.distributed.inference.step_format import make_step_format
from covey.envs import FrameStack, Transition


def test_worker_sends_second_group_before_first_has_its_reply():
    rows = jax.ShapeDtypeStruct((1, 2, 4), np.uint8)
    scalars = jax.ShapeDtypeStruct((1, 2), np.float32)
    shapes = Transition(rows, rows, scalars, scalars, scalars, rows)
    step_format = make_step_format(shapes, FrameStack(), chunk_size=1, group_count=2)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as worker_socket,
        server.accept()[0] as learner_socket,
    ):
        learner_socket.settimeout(30)
        worker = WorkerNetworkChannel(worker_socket, step_format.make_arrays(), step_format, [0, 1])
        learner = LearnerNetworkChannel(learner_socket, step_format.make_arrays(), step_format, [0, 1])
        for group in range(2):
            worker.arrays.inputs[group, ..., -1] = group + 1
            worker.send(group)
        for group in range(2):
            learner.receive(group)
    assert learner.arrays.inputs[..., -1].ravel().tolist() == [1, 2]
