"""Detecting restored sets that iterate in another order, where the env's code can observe that.

A set's order depends on its whole history of insertions and removals, which Python offers no way to restore.
"""

import dis
import itertools
from collections.abc import Iterator

import xxhash

from covey.envs.state.env_code import EnvCode
from covey.envs.state.object_kinds import Kind
from covey.envs.state.state_graph import StateGraph, get_path, to_canonical_bytes

_UNORDERED_METHODS = frozenset(
    {
        "add",
        "discard",
        "remove",
        "clear",
        "update",
        "difference_update",
        "issubset",
        "issuperset",
        "isdisjoint",
    }
)
_UNORDERED_FUNCTIONS = frozenset({"len", "sorted", "min", "max", "bool", "any", "all"})
_UNORDERED_OPCODES = frozenset({"CONTAINS_OP", "COMPARE_OP", "TO_BOOL", "IS_OP"})


def get_set_orders(graph: StateGraph) -> dict[str, str]:
    """Return a digest of the iteration order of each set with several members, by key."""
    return {
        key: xxhash.xxh3_64_hexdigest(to_canonical_bytes(node.content))
        for key, node in graph.nodes.items()
        if node.kind == Kind.SET and len(node.content) > 1
    }


def find_reordered_sets(graph: StateGraph, expected_orders: dict[str, str], code: EnvCode) -> list[str]:
    """Return the labels of the sets that have another order than expected, and that `code` may iterate."""
    reordered_keys = [
        key for key, order in get_set_orders(graph).items() if order != expected_orders.get(key)
    ]
    if not reordered_keys:
        return []
    iterated_names = set(_iterate_order_dependent_attributes(code))
    return [
        f"the iteration order of {graph.labels[key]}"
        for key in reordered_keys
        if get_path(key).rpartition(".")[2] in iterated_names
    ]


def _iterate_order_dependent_attributes(code: EnvCode) -> Iterator[str]:
    """Yield the attributes that are loaded for anything but a membership test, an update or a reduction."""
    for code_object in code.code_objects:
        function_name = None
        for current, following in itertools.pairwise(dis.get_instructions(code_object)):
            if current.opname == "LOAD_GLOBAL":
                function_name = current.argval
            elif current.opname == "LOAD_ATTR":
                is_unordered = (
                    following.opname in _UNORDERED_OPCODES
                    or (following.opname == "LOAD_ATTR" and following.argval in _UNORDERED_METHODS)
                    or (following.opname == "CALL" and function_name in _UNORDERED_FUNCTIONS)
                )
                if not is_unordered:
                    yield current.argval
