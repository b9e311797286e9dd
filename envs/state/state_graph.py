"""The state of envs as a graph of plain data.

Each mutable object becomes a node. Its key is the path by which it was first reached, so that separately
constructed copies of an env have the same keys. An immutable value is stored inside the node that holds it:
a scalar or a tuple as itself, and anything else as a dict with one key, its type tag.
"""

import marshal
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.envs.state.object_kinds import Kind

REPLACEMENT_MARK = "~"  # appended to a path that is already the key of another object


class Node(NamedTuple):
    """The state of one mutable object. `Kind` describes the content."""

    kind: str
    class_name: str
    content: Any
    attributes: dict[str, Any]

    def get_stored_values(self) -> list[Any]:
        """Return the attributes and the content, except a generator's state, whose dicts are not tagged."""
        return [*self.attributes.values(), None if self.kind == Kind.RNG else self.content]


@dataclass
class StateGraph:
    """The state of some envs at one moment, and the objects that hold it. The dicts are by node key."""

    roots: dict[str, Any] = field(default_factory=dict)  # the encoded value of each root
    nodes: dict[str, Node] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)
    # For messages: the attribute of an env, a wrapper, a class or a module that holds the node.
    labels: dict[str, str] = field(default_factory=dict)
    owner_names: dict[str, str] = field(default_factory=dict)  # of those envs, wrappers, classes and modules
    shared_keys: set[str] = field(default_factory=set)  # of the nodes that all envs of a process can reach
    block_digests: dict[str, np.ndarray] = field(default_factory=dict)  # of the large arrays
    classes: dict[str, type] = field(default_factory=dict)  # by qualified name
    credentials: dict[str, Any] = field(default_factory=dict)  # by the digest of their redacted form

    def get_code_objects(self) -> list[Any]:
        """Return the classes of the graph's objects, and the classes and functions that they hold."""
        held_objects = [
            value
            for value in self.objects.values()
            if issubclass(type(value), type | FunctionType | ModuleType)
        ]
        return [*self.classes.values(), *held_objects]


def get_path(key: str) -> str:
    """Return the path of a key, which is the same for an object and for those that have replaced it."""
    return key.replace(REPLACEMENT_MARK, "")


def iterate_referenced_keys(value: Any) -> Iterator[str]:
    """Yield the keys of all nodes that a stored value refers to, at any depth."""
    if type(value) is dict:
        ((tag, payload),) = value.items()
        yield from [payload] if tag == "ref" else iterate_referenced_keys(payload)
    elif type(value) is tuple or type(value) is list:
        for item in value:
            if type(item) in (dict, tuple, list):
                yield from iterate_referenced_keys(item)


def get_referenced_key(value: Any) -> str:
    """Return the key of the node that a stored value refers to, or an empty string if it is no reference."""
    return value.get("ref", "") if type(value) is dict else ""


def to_canonical_bytes(value: Any) -> bytes:
    """Serialize a stored value for comparison. Unlike `==`, this tells 1 from 1.0, and equates two NaNs."""
    return marshal.dumps(value, 2)  # later versions also encode which equal objects are identical


def to_numpy_array(value: Any) -> np.ndarray:
    """Return the array whose bytes an `ARRAY` or `JAX_ARRAY` node stores."""
    if isinstance(value, np.ndarray):
        return value
    return np.asarray(jax.random.key_data(value) if is_prng_key(value) else value)


def is_prng_key(value: Any) -> bool:
    """Return whether a JAX array holds typed keys."""
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
