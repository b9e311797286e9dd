"""Writing a stored state graph into a live env, within the limits that `value_decoder` sets."""

import array
import contextlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from covey.envs.state.array_blocks import ArrayBlocks, write_array_data
from covey.envs.state.env_code import EnvCode
from covey.envs.state.object_kinds import (
    Kind,
    read_attributes,
    write_attributes,
    write_items,
    write_rng_state,
)
from covey.envs.state.object_resolver import ObjectResolver
from covey.envs.state.state_graph import (
    Node,
    StateGraph,
    iterate_referenced_keys,
)
from covey.envs.state.value_decoder import DECODING_ERRORS, ValueDecoder


class GraphWriter:
    """Writes stored nodes into the objects with the same keys, and creates the objects that are missing.

    A value that cannot be rebuilt is left as it is. The caller finds those by reading the graph again.

    Args:
        nodes: The stored nodes, by key. Those that `write_nodes` cannot reach are ignored.
        blocks: The stored blocks of the large arrays, by key.
        targets: Graphs of the env, the current one first. Earlier ones supply objects that it has dropped.
        code: The env's code.
        preserved_keys: The nodes that may be referred to, but are not written.

    Attributes:
        objects: The object of each stored node that could be found or created, by key.
    """

    def __init__(
        self,
        nodes: Mapping[str, Node],
        blocks: Mapping[str, ArrayBlocks],
        targets: list[StateGraph],
        code: EnvCode,
        preserved_keys: Collection[str],
    ) -> None:
        self._decoder = ValueDecoder(targets, code)
        self.objects = self._decoder.objects
        self._nodes = nodes
        self._blocks = blocks
        self._targets = targets
        self._code = code
        self._preserved_keys = preserved_keys
        self._current_keys_by_id = {id(value): key for key, value in targets[0].objects.items()}

    def write_nodes(self, root_keys: list[str]) -> None:
        """Write the nodes that `root_keys` reach."""
        keys = self._find_reachable_keys(root_keys)
        ObjectResolver(self._nodes, self._blocks, self._targets, self._code, self._decoder).resolve_objects(
            keys
        )
        written_keys = [key for key in keys if key in self.objects and key not in self._preserved_keys]
        # Attributes come first, because an object's hash may depend on them.
        for write_part in (self._write_attributes, self._write_content):
            for key in reversed(written_keys):
                with contextlib.suppress(*DECODING_ERRORS):
                    write_part(key, self._nodes[key], self.objects[key])

    def _find_reachable_keys(self, root_keys: list[str]) -> list[str]:
        keys = [key for key in root_keys if key in self._nodes]
        visited = set(keys)
        for key in keys:
            for child_key in iterate_referenced_keys(self._nodes[key].get_stored_values()):
                if child_key not in visited and child_key in self._nodes:
                    visited.add(child_key)
                    keys.append(child_key)
        return keys

    def _write_attributes(self, key: str, node: Node, target: Any) -> None:
        if node.kind in (Kind.OPAQUE, Kind.JAX_ARRAY, Kind.CONVERTED) or type(target) is np.memmap:
            return
        current_node = self._get_current_node(target)
        current_values = current_node.attributes if current_node else {}
        if node.kind == Kind.NAMESPACE:
            self._write_namespace(key, node, target, current_values)
            return
        current = dict(target) if node.kind == Kind.RECORD else read_attributes(target)
        # The graph omits a few attributes, which stay as they are.
        attributes = {}
        if current_node and node.kind != Kind.RECORD:
            attributes = {name: current[name] for name in current if name not in current_values}
        for name, value in node.attributes.items():
            if name in current:
                attributes[name] = current[name]
            elif node.kind != Kind.RECORD and callable(getattr(type(target), name, None)):
                continue  # a snapshot must not override a method
            if name not in current or not self._is_unchanged(value, current_values.get(name)):
                with contextlib.suppress(*DECODING_ERRORS):
                    attributes[name] = self._decoder.decode_value(value)
        if node.kind == Kind.RECORD:
            write_items(target, attributes)
        else:
            write_attributes(target, attributes)

    def _write_namespace(self, key: str, node: Node, target: Any, current_values: dict[str, Any]) -> None:
        """Write the data, and never the functions, of a class or of the globals that the env's code names."""
        is_class = isinstance(target, type)
        allowed_names = self._code.modules[key.partition(" ")[2]].names if not is_class else None
        for name in current_values.keys() | node.attributes.keys():
            is_allowed = not name.startswith("__") if allowed_names is None else name in allowed_names
            if not is_allowed or callable(getattr(target, name, None) if is_class else target.get(name)):
                continue
            with contextlib.suppress(*DECODING_ERRORS):
                if name not in node.attributes:
                    type.__delattr__(target, name) if is_class else target.pop(name)
                elif not self._is_unchanged(node.attributes[name], current_values.get(name)):
                    value = self._decoder.decode_value(node.attributes[name])
                    type.__setattr__(target, name, value) if is_class else target.update({name: value})

    def _is_unchanged(self, value: Any, current_value: Any) -> bool:
        """Return whether a tagged value describes the object that the target holds already."""
        current_objects = self._targets[0].objects
        return (
            type(value) is dict
            and value == current_value
            and all(
                self.objects.get(key) is current_objects.get(key) for key in iterate_referenced_keys(value)
            )
        )

    def _write_content(self, key: str, node: Node, target: Any) -> None:
        content = node.content
        match node.kind:
            case Kind.DICT:
                factory, keys, values = self._decoder.decode_value(content)
                base: Any = OrderedDict if isinstance(target, OrderedDict) else dict
                base.clear(target)
                for item_key, item in zip(keys, values, strict=True):
                    base.__setitem__(target, item_key, item)
                if isinstance(target, defaultdict):
                    target.default_factory = factory
            case Kind.LIST:
                list.__setitem__(target, slice(None), self._decoder.decode_value(content))
            case Kind.DEQUE:
                items = self._decoder.decode_value(content[1])
                deque.clear(target)
                deque.extend(target, items)
            case Kind.SET:
                _write_set(target, self._decoder.decode_value(content))
            case Kind.BUFFER:
                data = self._decoder.decode_value(content[1])
                target[:] = data if content[0] is None else array.array(content[0], data)
            case Kind.OBJECT_ARRAY:
                for index, item in zip(
                    np.ndindex(target.shape), self._decoder.decode_value(content[1]), strict=True
                ):
                    np.ndarray.__setitem__(target, index, item)
            case Kind.ARRAY:
                current_node = self._get_current_node(target)
                if current_node is None or current_node.content[-1] != content[-1]:
                    write_array_data(target, content[-1], self._blocks.get(key))
                target.flags.writeable = content[3]
            case Kind.RNG:
                write_rng_state(target, content)

    def _get_current_node(self, target: Any) -> Node | None:
        return self._targets[0].nodes.get(self._current_keys_by_id.get(id(target), ""))


def _write_set(target: set[Any], members: tuple[Any, ...]) -> None:
    """Change as little as possible, since a set's iteration order depends on its history."""
    for member in set(target).difference(members):
        set.discard(target, member)
    for member in members:
        set.add(target, member)
