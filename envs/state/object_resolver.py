"""Finding or creating the live object for each node of a stored state graph, without running its code."""

import array
import contextlib
from collections import defaultdict, deque
from collections.abc import Mapping
from types import CellType, FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.envs.state.array_blocks import ArrayBlocks, get_byte_view, write_array_data
from covey.envs.state.env_code import EnvCode
from covey.envs.state.library_objects import rebuild_object
from covey.envs.state.object_kinds import (
    Kind,
    create_rng,
    get_kind,
)
from covey.envs.state.opaque_objects import find_native_base, is_constant
from covey.envs.state.plain_values import parse_dtype
from covey.envs.state.state_graph import (
    Node,
    StateGraph,
    get_path,
    to_canonical_bytes,
    to_numpy_array,
)
from covey.envs.state.value_decoder import DECODING_ERRORS, ValueDecoder


class ObjectResolver:
    """Fills the `objects` of `decoder`. The other arguments are those of `GraphWriter`."""

    def __init__(
        self,
        nodes: Mapping[str, Node],
        blocks: Mapping[str, ArrayBlocks],
        targets: list[StateGraph],
        code: EnvCode,
        decoder: ValueDecoder,
    ) -> None:
        self._nodes = nodes
        self._blocks = blocks
        self._targets = targets
        self._code = code
        self._decoder = decoder
        self._objects = decoder.objects
        self._created_keys: set[str] = set()
        self._assigned_ids: set[int] = set()

    def resolve_objects(self, keys: list[str]) -> None:
        """Give each of `keys` an object of the env, or else a new and still empty one, where possible."""
        self._assign_objects(keys)
        self._drop_incomplete_objects()

    def _assign_objects(self, keys: list[str]) -> None:
        candidates_by_path = defaultdict(list)
        for graph in self._targets:
            for key in graph.nodes:
                candidates_by_path[get_path(key)].append((graph, key))
        for key in keys:
            self._reuse_object(key, [(graph, key) for graph in self._targets if key in graph.nodes])
        for key in keys:
            candidates = candidates_by_path.get(get_path(key), [])
            if key not in self._objects and not self._reuse_object(key, candidates):
                with contextlib.suppress(*DECODING_ERRORS):
                    self._objects[key] = self._create_object(key, candidates)
                    self._created_keys.add(key)

    def _reuse_object(self, key: str, candidates: list[tuple[StateGraph, str]]) -> bool:
        node = self._nodes[key]
        for graph, candidate_key in candidates:
            value = graph.objects[candidate_key]
            # An opaque object that the env has dropped may have been destroyed.
            is_stale = node.kind == Kind.OPAQUE and graph is not self._targets[0]
            is_available = id(value) not in self._assigned_ids and not is_stale
            is_foreign = candidate_key != key and candidate_key in graph.shared_keys
            if is_available and not is_foreign and _can_hold(graph.nodes[candidate_key], node):
                self._objects[key] = value
                self._assigned_ids.add(id(value))
                return True
        return False

    def _create_object(self, key: str, candidates: list[tuple[StateGraph, str]]) -> Any:
        node = self._nodes[key]
        if node.kind == Kind.OPAQUE:
            return self._decoder.find_constant(key, node)
        if node.kind == Kind.FUNCTION:
            code, namespace = self._code.nested_functions[node.class_name]
            return FunctionType(code, namespace, closure=tuple(CellType() for _ in code.co_freevars))
        if node.kind == Kind.JAX_ARRAY:
            return self._create_jax_array(key, node, candidates)
        if node.kind == Kind.CONVERTED:
            return rebuild_object(*self._decoder.decode_value(node.content))
        cls: Any = self._decoder.find_class(node.class_name)
        kind = {Kind.RECORD: Kind.DICT, Kind.OBJECT_ARRAY: Kind.ARRAY}.get(Kind(node.kind), node.kind)
        if get_kind(cls) != kind or hasattr(cls, "__del__"):
            raise TypeError(f"{node.class_name} cannot be created from a {node.kind} node")
        match node.kind:
            case Kind.RNG:
                return create_rng(cls, node.content)
            case Kind.ARRAY:
                return self._create_array(key, cls, node.content[2], candidates)
            case Kind.OBJECT_ARRAY:
                return np.ndarray.__new__(cls, node.content[0], object)
            case Kind.BUFFER if cls is array.array:
                return array.array(node.content[0])
        native_base: Any = find_native_base(cls)
        value = native_base.__new__(cls)
        if node.kind == Kind.DEQUE:
            deque.__init__(value, (), node.content[0])
        return value

    def _create_array(self, key: str, cls: Any, order: Any, candidates: list[tuple[StateGraph, str]]) -> Any:
        """Allocate an array, with the initial data to which its stored blocks refer."""
        dtype, shape, *_ = self._nodes[key].content
        value = np.ndarray.__new__(cls, shape, parse_dtype(dtype), order=order)
        if value.nbytes and not isinstance(self._nodes[key].content[-1], bytes):
            blocks = self._blocks.get(key)
            if blocks is None or not blocks.is_complete:
                graph, candidate_key = candidates[-1]
                get_byte_view(value)[:] = get_byte_view(to_numpy_array(graph.objects[candidate_key]))
        return value

    def _create_jax_array(self, key: str, node: Node, candidates: list[tuple[StateGraph, str]]) -> Any:
        _, _, implementation, is_weakly_typed, data = node.content
        host_array = self._create_array(key, np.ndarray, "C", candidates)
        write_array_data(host_array, data, self._blocks.get(key))
        if implementation is not None:
            return jax.random.wrap_key_data(host_array, impl=implementation)
        if is_weakly_typed and not host_array.ndim:
            return jnp.asarray(host_array.item())
        return jnp.asarray(host_array)

    def _drop_incomplete_objects(self) -> None:
        """Discard each new object that would lack a value, so that the env keeps its own object instead."""
        while incomplete_keys := [key for key in self._created_keys if not self._is_complete(key)]:
            for key in incomplete_keys:
                self._created_keys.remove(key)
                del self._objects[key]

    def _is_complete(self, key: str) -> bool:
        try:
            self._decoder.decode_value(self._nodes[key].get_stored_values())
        except LookupError:
            return False
        except DECODING_ERRORS:  # such as from hashing an object that has no attributes yet
            return True
        return True


def _can_hold(current: Node, stored: Node) -> bool:
    """Return whether the object that `current` describes can be given the state of `stored`."""
    dict_kinds = (Kind.DICT, Kind.RECORD)
    is_same_kind = current.kind == stored.kind or (current.kind in dict_kinds and stored.kind in dict_kinds)
    if not is_same_kind or current.class_name != stored.class_name:
        return False
    match stored.kind:
        case Kind.ARRAY:
            is_writable = current.content[3] or current.content[-1] == stored.content[-1]
            return is_writable and current.content[:3] == stored.content[:3]
        case Kind.JAX_ARRAY | Kind.CONVERTED:
            return to_canonical_bytes(current.content) == to_canonical_bytes(stored.content)
        case Kind.DEQUE | Kind.BUFFER | Kind.OBJECT_ARRAY:
            return current.content[0] == stored.content[0]
        case Kind.RNG:
            return current.content[0] == stored.content[0] and current.content[2] == stored.content[2]
        case Kind.OPAQUE:
            return not is_constant(stored.content) or current.content == stored.content
    return True
