"""The state that all envs of a process share: class attributes, module globals and a factory's closure."""

import os
from typing import Any

import numpy as np

from covey.envs.state.array_blocks import ArrayBlocks, read_blocks
from covey.envs.state.env_code import EnvCode
from covey.envs.state.graph_delta import compute_label_digests
from covey.envs.state.graph_reader import GraphReader
from covey.envs.state.graph_writer import GraphWriter
from covey.envs.state.object_kinds import Kind
from covey.envs.state.state_graph import StateGraph, to_numpy_array

_MAX_BACKUP_ARRAY_BYTES = 64 * 2**20


class SharedState:
    """Access to the shared state of the envs that `constructor` makes, without constructing one."""

    def __init__(self, constructor: Any) -> None:
        self._constructor = constructor
        self.code = EnvCode()
        self.code.scan([constructor])
        while self.code.scan(self.read_graph().get_code_objects()):
            continue

    def read_graph(self) -> StateGraph:
        """Read the current state."""
        reader = GraphReader(self.code, known_objects={}, skipped_objects={})
        reader.read_shared_state(self._constructor)
        return reader.graph

    def compute_digests(self) -> dict[str, str]:
        """Return a digest of each class attribute, global and environment variable that the code names."""
        graph = self.read_graph()
        digests = compute_label_digests(graph, graph.nodes)
        if not self.code.identifiers.isdisjoint(("environ", "getenv")):
            for name in self.code.identifiers.intersection(os.environ):
                digests[f"os.environ[{name!r}]"] = str(hash(os.environ[name]))
        return digests


class SharedStateBackup:
    """A copy of the shared state, with which the effects of a probe's envs on it are undone."""

    def __init__(self, shared_state: SharedState) -> None:
        self._shared_state = shared_state
        self._graph = shared_state.read_graph()
        self._blocks = {}
        for key, digests in self._graph.block_digests.items():
            array = to_numpy_array(self._graph.objects[key])
            if array.nbytes <= _MAX_BACKUP_ARRAY_BYTES:
                indices = np.arange(len(digests))
                self._blocks[key] = ArrayBlocks(indices, read_blocks(array, indices), is_complete=True)

    def restore(self) -> None:
        """Return all shared state to the backup."""
        targets = [self._shared_state.read_graph(), self._graph]
        writer = GraphWriter(self._graph.nodes, self._blocks, targets, self._shared_state.code, ())
        writer.write_nodes(list(self._graph.roots))

    def restore_counters(self) -> None:
        """Return only integers to the backup. A cache or a connection that was created since is kept."""
        current_graph = self._shared_state.read_graph()
        nodes = {}
        for key, node in current_graph.nodes.items():
            if node.kind in (Kind.NAMESPACE, Kind.RECORD) and key in self._graph.nodes:
                saved_values = self._graph.nodes[key].attributes
                counters = {name: value for name, value in saved_values.items() if type(value) is int}
                nodes[key] = node._replace(attributes=node.attributes | counters)
        preserved_keys = current_graph.nodes.keys() - nodes.keys()
        code = self._shared_state.code
        writer = GraphWriter(current_graph.nodes | nodes, {}, [current_graph], code, preserved_keys)
        writer.write_nodes(list(current_graph.roots))
