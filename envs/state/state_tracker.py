"""Saving, restoring and verifying the plain data that a group of envs holds."""

import contextlib
import dataclasses
import os
import re
import socket
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from covey.core.schema import from_record, storage_keys, to_record
from covey.envs.state.array_blocks import sample_untracked_arrays
from covey.envs.state.env_code import EnvCode
from covey.envs.state.graph_delta import (
    Location,
    compute_label_digests,
    decode_delta,
    encode_delta,
    find_differing_labels,
)
from covey.envs.state.graph_reader import GraphReader
from covey.envs.state.graph_writer import GraphWriter
from covey.envs.state.library_caches import SPACE_GENERATOR_NAME
from covey.envs.state.object_kinds import Kind
from covey.envs.state.opaque_objects import EPISODIC, UNREADABLE, is_constant
from covey.envs.state.set_order import find_reordered_sets, get_set_orders
from covey.envs.state.state_graph import StateGraph, get_referenced_key

_MAX_CLOCK_AGE_SECONDS = 3600
_UNIQUE_NAME = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")  # a UUID


@storage_keys("delta", "digests", "ignored", "namespaces", "changed_shared_labels", "set_orders")
class SavedState(NamedTuple):
    """The state of a `StateTracker`'s envs, and what verifies a restore of it."""

    delta: dict[str, Any]  # from `encode_delta`
    digests: list[tuple[str, str]]  # of all state, including what is not stored, by label
    ignored: list[Location]  # that the digests exclude
    namespaces: list[str]  # the names of the classes and modules whose attributes the digests include
    changed_shared_labels: list[str]  # of state that all envs of the process share
    set_orders: list[tuple[str, str]]  # from `get_set_orders`


class StateTracker:
    """Tracks the state of newly constructed envs, relative to the state that they have now.

    Only what has changed since then is stored. Everything else is expected to be the same in another newly
    constructed copy of the envs, which `restore` verifies.

    Args:
        envs: The envs, after their first reset.
        constructor: The callable that made them. Its closure may hold state that they share.

    Attributes:
        code: The envs' code.
        needs_replay: Whether the envs have held an object that a snapshot cannot carry or create, such as a
            simulator, initially, at a `save` or at a `detect_opaque_state`.
    """

    def __init__(self, envs: list[Any], constructor: Any) -> None:
        self._envs = envs
        self._constructor = constructor
        self._table_digests: dict[str, str] = {}
        self.code = EnvCode()
        self.code.scan([constructor, *map(type, envs)])
        self._initial_objects: dict[str, weakref.ref[Any]] = {}
        graph = self.read_graph()
        while self.code.scan(graph.get_code_objects()):
            graph = self.read_graph()

        # Weak references, because an env may rely on the finalizer of an object that it drops.
        for key, value in graph.objects.items():
            with contextlib.suppress(TypeError):
                self._initial_objects[key] = weakref.ref(value)
        self._shared_objects = {key: graph.objects[key] for key in graph.shared_keys}
        self._baseline = dataclasses.replace(graph, objects={})
        self._initial_shared_digests = compute_label_digests(graph, graph.shared_keys)
        self._process_specific_locations = list(_find_process_specific_values(graph))
        self.needs_replay = self._has_opaque_state(graph)

    def read_graph(self, assigned_objects: dict[str, Any] | None = None) -> StateGraph:
        """Read the envs' current state. `assigned_objects` have the given keys, wherever they are found."""
        known_objects = self._get_initial_objects() if assigned_objects is None else assigned_objects
        reader = GraphReader(self.code, known_objects, {}, self._table_digests)
        reader.read_shared_state(self._constructor)
        for env_index, env in enumerate(self._envs):
            reader.read_root(_format_root_key(env_index), env)
        return reader.graph

    def save(self) -> dict[str, Any]:
        """Return the record of a `SavedState`."""
        graph = self.read_graph()
        self.needs_replay |= self._has_opaque_state(graph)
        shared_digests = compute_label_digests(graph, graph.shared_keys)
        ignored = [*self._process_specific_locations, *self._find_unused_shared_generators(graph)]
        saved_state = SavedState(
            delta=encode_delta(graph, self._baseline),
            digests=list(compute_label_digests(graph, graph.nodes, set(ignored)).items()),
            ignored=ignored,
            namespaces=_get_namespace_names(graph),
            changed_shared_labels=find_differing_labels(shared_digests, self._initial_shared_digests),
            set_orders=list(get_set_orders(graph).items()),
        )
        return to_record(saved_state)

    def restore(self, record: dict[str, Any], initial_graph: StateGraph, include_shared: bool) -> list[str]:
        """Write a saved state into the envs.

        Args:
            record: The result of `save`.
            initial_graph: The envs' graph from before any replay, which may have made them drop objects.
            include_shared: Whether to write the state that all envs of the process share.

        Returns:
            The labels of all state that differs from the saved state afterwards.
        """
        saved_state = from_record(SavedState, record)
        current_graph = self.read_graph()
        preserved_keys = () if include_shared else current_graph.shared_keys
        nodes, blocks = decode_delta(saved_state.delta, self._baseline)
        writer = GraphWriter(nodes, blocks, [current_graph, initial_graph], self.code, preserved_keys)
        writer.write_nodes(list(current_graph.roots))

        graph = self.read_graph(writer.objects)
        digests = compute_label_digests(graph, graph.nodes, set(saved_state.ignored))
        # A module that a function imports is scanned only in a process that had already imported it.
        unscanned_names = set(saved_state.namespaces) ^ set(_get_namespace_names(graph))
        labels = [
            label
            for label in find_differing_labels(digests, dict(saved_state.digests))
            if label.rpartition(".")[0] not in unscanned_names
        ]
        return labels + find_reordered_sets(graph, dict(saved_state.set_orders), self.code)

    def save_env(self, env_index: int) -> dict[str, Any]:
        """Return the state of one env, without shared state and without the means to verify it."""
        return encode_delta(self._read_env_graph(env_index), self._baseline)

    def detect_opaque_state(self, env_index: int) -> None:
        """Update `needs_replay` for the objects that one env has created since its first reset."""
        with sample_untracked_arrays():
            self.needs_replay |= self._has_opaque_state(self._read_env_graph(env_index))

    def restore_env(self, env_index: int, record: dict[str, Any] | None) -> None:
        """Restore the state that `save_env` returned, or with None the initial state, as far as possible."""
        graph = self.read_graph()
        nodes, blocks = (self._baseline.nodes, {}) if record is None else decode_delta(record, self._baseline)
        GraphWriter(nodes, blocks, [graph], self.code, graph.shared_keys).write_nodes(
            [_format_root_key(env_index)]
        )

    def _read_env_graph(self, env_index: int) -> StateGraph:
        reader = GraphReader(
            self.code, self._get_initial_objects(), self._shared_objects, self._table_digests
        )
        reader.read_root(_format_root_key(env_index), self._envs[env_index])
        return reader.graph

    def _find_unused_shared_generators(self, graph: StateGraph) -> Iterator[Location]:
        """Yield the shared generators that the envs have not advanced, and that other code may have."""
        for key in graph.shared_keys:
            node = graph.nodes[key]
            if node.kind == Kind.RNG and node == self._baseline.nodes.get(key):
                yield key, None
            elif SPACE_GENERATOR_NAME in node.attributes:  # another process may or may not have created it
                generator_key = get_referenced_key(node.attributes[SPACE_GENERATOR_NAME])
                if graph.nodes.get(generator_key) == self._baseline.nodes.get(generator_key):
                    yield key, SPACE_GENERATOR_NAME

    def _has_opaque_state(self, graph: StateGraph) -> bool:
        """Return whether `graph` has an opaque object that has state, or that a new env lacks."""
        initial_classes = self._baseline.classes
        return any(
            node.kind == Kind.OPAQUE
            and not (is_constant(node.content) and node.class_name in initial_classes)
            for node in graph.nodes.values()
        )

    def _get_initial_objects(self) -> dict[str, Any]:
        """Return the objects of the baseline that still exist, by key."""
        objects = {key: reference() for key, reference in self._initial_objects.items()}
        return {key: value for key, value in objects.items() if value is not None}


def find_unreadable_objects(graph: StateGraph, include_episodic: bool) -> dict[int, str]:
    """Return the label of each object whose state cannot be compared, by `id`."""
    fingerprints = (UNREADABLE, EPISODIC) if include_episodic else (UNREADABLE,)
    return {
        id(graph.objects[key]): graph.labels[key]
        for key, node in graph.nodes.items()
        if node.kind == Kind.OPAQUE and node.content in fingerprints
    }


def _format_root_key(env_index: int) -> str:
    return f"env {env_index}"


def _get_namespace_names(graph: StateGraph) -> list[str]:
    return [name for key, name in graph.owner_names.items() if graph.nodes[key].kind == Kind.NAMESPACE]


def _find_process_specific_values(graph: StateGraph) -> Iterator[Location]:
    """Yield the attributes that hold a time, a process id or a resource's name, which differ by copy."""
    clock_readings = (time.time(), time.monotonic(), time.perf_counter())
    # A run's name often contains the date and the hour, as in 2030-01-31_12 or 20300131-12.
    current_date = re.compile(time.strftime("%Y.?%m.?%d.?\\d\\d"))
    process_ids = (os.getpid(), socket.gethostname())
    for key, node in graph.nodes.items():
        for name, value in node.attributes.items():
            if type(value) is float:
                is_recent = any(0 <= now - value < _MAX_CLOCK_AGE_SECONDS for now in clock_readings)
                is_specific = is_recent and value != round(value, 4)
            elif type(value) is str:
                is_unique_name = bool(_UNIQUE_NAME.search(value) or current_date.search(value))
                is_specific = is_unique_name or value in process_ids or value.startswith(os.sep)
            elif type(value) is dict and "value" in value:
                is_specific = value["value"][0].endswith(("Path", "datetime", "UUID"))
            else:
                age_ns = time.time_ns() - value if type(value) is int else -1
                is_recent = 0 <= age_ns < _MAX_CLOCK_AGE_SECONDS * 10**9
                is_specific = is_recent or (type(value) is int and value in process_ids)
            if is_specific:
                yield key, name
