"""The stored difference between a state graph and that of the newly constructed envs."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import lz4.frame
import numpy as np
import pybase64
import xxhash

from covey.core.schema import from_record, storage_keys, to_record
from covey.envs.state.array_blocks import BLOCK_BYTES, ArrayBlocks, read_blocks
from covey.envs.state.object_kinds import Kind
from covey.envs.state.state_graph import (
    Node,
    StateGraph,
    get_path,
    get_referenced_key,
    to_canonical_bytes,
    to_numpy_array,
)

_MIN_PARTIAL_ARRAY_BLOCKS = 64  # a smaller array that has changed is stored whole
_BYTES_TAG = "\0bytes"
_INTEGER_TAG = "\0integer"
_MAX_DECIMAL_INTEGER_BITS = 1024

# A node's key and the name of one of its attributes, or None for the whole node. An ignored attribute
# includes the node that it refers to.
type Location = tuple[str, str | None]


@storage_keys("nodes", "blocks")
class _StoredDelta(NamedTuple):
    nodes: np.ndarray  # compressed JSON: a `_NodeChange` by key
    blocks: np.ndarray  # the compressed blocks of all large arrays, in the order of `nodes`


class _NodeChange(NamedTuple):
    """A node that is new or has changed. It is stored as a list in this order."""

    node: Node  # without the attributes that still have their initial values
    attribute_names: tuple[str, ...]
    block_indices: tuple[int, ...] | None  # None stands for all blocks
    block_bytes: int


def encode_delta(graph: StateGraph, baseline: StateGraph) -> dict[str, Any]:
    """Return the nodes of `graph` that differ from `baseline`, as data for `serialization.dumps`."""
    changes = {}
    block_contents = []
    for key, node in graph.nodes.items():
        initial_node = baseline.nodes.get(key)
        # A generator that was created without a seed differs between copies even before its first use.
        is_private_rng = node.kind == Kind.RNG and key not in graph.shared_keys
        if initial_node is not None and not is_private_rng and _is_same(tuple(node), tuple(initial_node)):
            continue
        block_indices, content = _read_changed_blocks(key, graph, baseline)
        block_contents.append(content)
        changed_node = node._replace(attributes=_select_changed_attributes(node, initial_node))
        changes[key] = _NodeChange(changed_node, tuple(node.attributes), block_indices, len(content))
    try:
        text = json.dumps(changes, separators=(",", ":"), default=_encode_bytes)
    except ValueError:  # Python limits the decimal digits of an integer, which a bit mask may exceed
        text = json.dumps(_tag_large_integers(changes), default=_encode_bytes)
    return to_record(_StoredDelta(_compress(text.encode()), _compress(b"".join(block_contents))))


def decode_delta(
    record: dict[str, Any], baseline: StateGraph
) -> tuple[dict[str, Node], dict[str, ArrayBlocks]]:
    """Invert `encode_delta`. Return all nodes and the stored blocks, by key."""
    stored = from_record(_StoredDelta, record)
    all_blocks = lz4.frame.decompress(stored.blocks.tobytes())
    nodes = dict(baseline.nodes)
    blocks = {}
    offset = 0
    for key, fields in json.loads(lz4.frame.decompress(stored.nodes.tobytes())).items():
        change = _NodeChange(*_restore_types(fields))
        node = Node(*change.node)
        values = (nodes[key].attributes if key in nodes else {}) | node.attributes
        attributes = {name: values[name] for name in change.attribute_names if name in values}
        nodes[key] = node._replace(attributes=attributes)
        is_complete = change.block_indices is None
        indices = range(-(-change.block_bytes // BLOCK_BYTES)) if is_complete else change.block_indices
        content = all_blocks[offset : offset + change.block_bytes]
        blocks[key] = ArrayBlocks(np.array(indices, np.int64), content, is_complete)
        offset += change.block_bytes
    return nodes, blocks


def compute_label_digests(
    graph: StateGraph, keys: Collection[str], ignored: Collection[Location] = ()
) -> dict[str, str]:
    """Return a digest of the state that each label covers, for the nodes at `keys` and without `ignored`."""
    ignored_keys = {key for key, _ in ignored}
    skipped_keys = {
        key if name is None else get_referenced_key(graph.nodes[key].attributes.get(name))
        for key, name in ignored
        if key in graph.nodes
    }
    totals = defaultdict[str, int](int)
    for key in set(keys) - skipped_keys:
        for label, state in _split_node(graph, key, ignored if key in ignored_keys else ()):
            totals[label] += xxhash.xxh3_64_intdigest(to_canonical_bytes(state))
    return {label: f"{total:x}" for label, total in totals.items()}


def find_differing_labels(first: dict[str, str], second: dict[str, str]) -> list[str]:
    """Return the labels whose digests differ, or that only one of the two has."""
    return sorted({label for label, _ in first.items() ^ second.items()})


def _split_node(graph: StateGraph, key: str, ignored: Collection[Location]) -> Iterator[tuple[str, Any]]:
    """Yield the labels of a node with the state that each covers."""
    kind, class_name, content, attributes = graph.nodes[key]
    if ignored:
        attributes = {name: value for name, value in attributes.items() if (key, name) not in ignored}
    if kind == Kind.SET:
        content = sorted(map(to_canonical_bytes, content))
    if key not in graph.owner_names:
        yield graph.labels[key], (key, kind, class_name, content, attributes)
        return
    for name, value in attributes.items():
        yield f"{graph.owner_names[key]}.{name}", (key, value)


def _is_same(first: Any, second: Any) -> bool:
    return first is second or to_canonical_bytes(first) == to_canonical_bytes(second)


def _select_changed_attributes(node: Node, initial_node: Node | None) -> dict[str, Any]:
    initial_values = initial_node.attributes if initial_node else {}
    return {
        name: value
        for name, value in node.attributes.items()
        if name not in initial_values or not _is_same(value, initial_values[name])
    }


def _read_changed_blocks(
    key: str, graph: StateGraph, baseline: StateGraph
) -> tuple[tuple[int, ...] | None, bytes]:
    """Return the indices and the bytes of the blocks to store for a node."""
    if key not in graph.block_digests:
        return (), b""
    array = to_numpy_array(graph.objects[key])
    digests = graph.block_digests[key]
    initial_key = get_path(key)  # an env may replace its table by a modified copy
    has_initial_layout = (
        initial_key in baseline.block_digests
        and baseline.nodes[initial_key].content[:3] == graph.nodes[key].content[:3]
    )
    if len(digests) < _MIN_PARTIAL_ARRAY_BLOCKS or not has_initial_layout:
        return None, read_blocks(array, np.arange(len(digests)))
    indices = np.flatnonzero(digests != baseline.block_digests[initial_key])
    return tuple(indices.tolist()), read_blocks(array, indices)


def _compress(content: bytes) -> np.ndarray:
    return np.frombuffer(lz4.frame.compress(content), np.uint8)


def _encode_bytes(value: bytes) -> dict[str, str]:
    return {_BYTES_TAG: pybase64.b64encode_as_string(value)}


def _tag_large_integers(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_tag_large_integers(item) for item in value]
    if type(value) is dict:
        return {name: _tag_large_integers(entry) for name, entry in value.items()}
    is_large = type(value) is int and value.bit_length() > _MAX_DECIMAL_INTEGER_BITS
    return {_INTEGER_TAG: hex(value)} if is_large else value


def _restore_types(value: Any) -> Any:
    """Convert the lists and tagged strings of parsed JSON back to tuples, bytes and integers."""
    if type(value) is list:
        return tuple([_restore_types(item) for item in value])
    if type(value) is not dict:
        return value
    if _INTEGER_TAG in value:
        return int(value[_INTEGER_TAG], 16)
    if _BYTES_TAG in value:
        return pybase64.b64decode(value[_BYTES_TAG])
    return {name: _restore_types(entry) for name, entry in value.items()}
