"""The connections between the learner and its workers, without envs or a policy."""

import contextlib
import os
import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import psutil
import pytest

from covey.core.errors import RunError
from covey.distributed.inference import session as session_module
from covey.distributed.inference.session import Node, Session
from covey.distributed.inference.step_format import RowField, RowFormat, make_step_format
from covey.envs import FrameStack, Transition

LEARNER_NODE = Node("learner", "127.0.0.1")
CHUNK_INDICES = [0, 1]


def open_session(node=None, row_size=4):
    """Open a session for one worker with one env in each of two groups."""
    rows = jax.ShapeDtypeStruct((1, 2, row_size), np.uint8)
    scalars = jax.ShapeDtypeStruct((1, 2), np.float32)
    shapes = Transition(rows, rows, scalars, scalars, scalars, rows)
    step_format = make_step_format(shapes, FrameStack(), chunk_size=1, group_count=2)
    return contextlib.closing(Session(step_format, [CHUNK_INDICES], node))


def get_listening_addresses():
    connections = psutil.Process().net_connections("tcp")
    return {tuple(entry.laddr) for entry in connections if entry.status == psutil.CONN_LISTEN}


@pytest.fixture
def resources(monkeypatch):
    """The resources of a worker that is on another node than `LEARNER_NODE`."""
    monkeypatch.setattr(session_module, "get_current_node", lambda: Node("worker", "127.0.0.1"))
    with contextlib.ExitStack() as stack:
        yield stack


def test_row_format_round_trips_every_dtype_between_host_and_device():
    leaves = [
        np.array([True, False]),
        np.array([[-128, 5, 127], [0, -1, 1]], np.int8),
        np.array([[[1.5], [-0.0]], [[np.inf], [1e-30]]], np.float32),
        np.array([-(2**31), 2**31 - 1], np.int32),
        np.array([[0.25], [-3]], np.float16),
    ]
    row_format = RowFormat(tuple(RowField(leaf.shape[1:], leaf.dtype) for leaf in leaves))
    rows = np.zeros((2, row_format.nbytes), np.uint8)
    for view, leaf in zip(row_format.get_views(rows), leaves):
        view[...] = leaf
    decoded_leaves = jax.jit(row_format.decode)(rows)
    np.testing.assert_equal(jax.device_get(decoded_leaves), leaves)
    np.testing.assert_equal(np.asarray(jax.jit(row_format.encode)(decoded_leaves)), rows)


def test_local_session_opens_no_port_and_its_memory_is_private_and_nameless(resources):
    addresses = get_listening_addresses()
    with open_session() as session:
        assert get_listening_addresses() == addresses
        channel = session.endpoint.connect(CHUNK_INDICES, resources)
        channel.arrays.inputs[1] = 7
        assert (session.arrays.inputs[1] == 7).all()
        file_status = os.fstat(session._memory_file.fileno())
        assert file_status.st_nlink == 0
        assert stat.S_IMODE(file_status.st_mode) == 0o600


def test_session_without_shared_memory_names_the_remedy(monkeypatch):
    monkeypatch.setattr(session_module, "_SHARED_MEMORY_DIRECTORY", "missing")
    with pytest.raises(RunError, match="--shm-size"):
        open_session()


@pytest.mark.parametrize("node", [None, LEARNER_NODE], ids=["unix", "tcp"])
def test_worker_with_wrong_key_is_rejected_and_one_with_the_key_connects(node, resources):
    with open_session(node) as session:
        with pytest.raises(ConnectionError):
            session.endpoint._replace(key=bytes(32)).connect(CHUNK_INDICES, resources)
        channel = session.endpoint.connect(CHUNK_INDICES, resources)
        channel.arrays.inputs[0, ..., 8:] = 7
        channel.send(0)
        (learner_channel,), _ = session.wait_for_channels()
        learner_channel.receive(0)
        assert (session.arrays.inputs[0, ..., 8:] == 7).all()


def test_worker_rejects_a_listener_without_the_key(resources):
    with open_session(LEARNER_NODE) as session, socket.create_server(("127.0.0.1", 0)) as server:

        def send_zeros():
            connection, _ = server.accept()
            connection.sendall(bytes(64))
            return connection

        with ThreadPoolExecutor(1) as executor:
            accepted = executor.submit(send_zeros)
            with pytest.raises(PermissionError, match="key"):
                session.endpoint._replace(port=server.getsockname()[1]).connect(CHUNK_INDICES, resources)
            accepted.result().close()


def test_port_is_open_only_until_the_workers_connect_despite_a_silent_client(resources):
    with open_session(LEARNER_NODE) as session:
        address = (LEARNER_NODE.ip_address, session.endpoint.port)
        assert address in get_listening_addresses()
        resources.enter_context(socket.create_connection(address))
        session.endpoint.connect(CHUNK_INDICES, resources)
        session.wait_for_channels()
        assert address not in get_listening_addresses()


@pytest.mark.timeout(30)
def test_messages_larger_than_the_socket_buffers_do_not_deadlock(resources):
    with ThreadPoolExecutor(1) as executor, open_session(LEARNER_NODE, row_size=2**24) as session:

        def echo_inputs():
            for group, (channel,) in enumerate(session.wait_for_channels()):
                channel.receive(group)
                session.arrays.actions[group] = session.arrays.inputs[group, ..., -1:]
                channel.send(group)

        server = executor.submit(echo_inputs)
        channel = session.endpoint.connect(CHUNK_INDICES, resources)
        for group in range(2):
            channel.arrays.inputs[group, ..., -1] = group + 1
            channel.send(group)
        for group in range(2):
            channel.receive(group)
            assert (channel.arrays.actions[group] == group + 1).all()
        server.result()
