"""Rebuilding the values of a stored state graph.

The graph may come from anyone's checkpoint. So nothing is imported, and no constructor, `__setstate__` or
`__setattr__` is called. A stored name can select only a class of the env's own code, a class of which the env
already holds an instance, or a standard container.
"""

import array
import enum
import functools
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from covey.envs.state.array_blocks import get_byte_view
from covey.envs.state.env_code import EnvCode, get_qualified_name
from covey.envs.state.object_kinds import (
    RNG_CLASSES,
    Kind,
)
from covey.envs.state.opaque_objects import STATELESS, get_constant_name, is_constant
from covey.envs.state.plain_values import VALUE_CODECS_BY_NAME, parse_dtype
from covey.envs.state.state_graph import (
    Node,
    StateGraph,
)

_STANDARD_CLASSES = {
    get_qualified_name(cls): cls
    for cls in (
        *(bool, int, float, str, tuple, list, dict, set, bytearray, array.array),
        *(deque, OrderedDict, defaultdict, Counter, SimpleNamespace, RunningMeanStd),
        *(np.ndarray, np.ma.MaskedArray, *np.sctypeDict.values(), *RNG_CLASSES),
        *(getattr(gymnasium.spaces, name) for name in ("Box", "Discrete", "MultiDiscrete", "MultiBinary")),
    )
}
_UFUNCS = {get_constant_name(value): value for value in vars(np).values() if type(value) is np.ufunc}
DECODING_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


class ValueDecoder:
    """Rebuilds stored values, and looks up the classes and constants that they name.

    Args:
        targets: Graphs of the env, the current one first and the earliest one last.
        code: The env's code.

    Attributes:
        objects: The objects to which references resolve, by key. The caller fills it.
    """

    def __init__(self, targets: list[StateGraph], code: EnvCode) -> None:
        self.objects: dict[str, Any] = {}
        self._targets = targets
        self._code = code

    def decode_value(self, value: Any) -> Any:
        """Rebuild a stored value. Raise `LookupError` if it refers to something that the env lacks."""
        if type(value) is tuple or type(value) is list:
            return tuple([self.decode_value(item) for item in value])
        if type(value) is not dict:
            return value
        ((tag, payload),) = value.items()
        match tag:
            case "ref":
                return self.objects[payload]
            case "number":
                dtype = parse_dtype(payload[0])
                return np.frombuffer(payload[1], dtype)[0] if dtype.itemsize else dtype.type()
            case "dtype":
                return parse_dtype(payload)
            case "value":
                return VALUE_CODECS_BY_NAME[payload[0]].decode(*self.decode_value(payload[1]))
            case "enum":
                return _find_enum_member(self.find_class(payload[0]), payload[1])
            case "frozenset":
                return frozenset(self.decode_value(payload))
            case "tuple":
                return tuple.__new__(self.find_class(payload[0]), self.decode_value(payload[1]))
            case "view":
                return _create_view(*self.decode_value(payload))
            case "weakref" if payload is not None:
                return weakref.ref(self.decode_value(payload))
            case "method":
                return self._bind_env_method(*self.decode_value(payload))
            case "partial":
                return self._create_env_partial(*self.decode_value(payload))
            case "credential":
                return self._targets[-1].credentials[payload]
        raise LookupError(f"a value with the tag {tag!r} cannot be rebuilt")

    def find_class(self, name: str) -> type:
        """Return the class that a stored name selects. Raise `LookupError` if there is none."""
        for graph in self._targets:
            if name in graph.classes:
                return graph.classes[name]
        return self._find_standard_or_env_class(name)

    def find_constant(self, key: str, node: Node) -> Any:
        """Return an object that can replace the opaque `node`. Raise `LookupError` if there is none."""
        if not is_constant(node.content):
            raise LookupError(f"{node.class_name} is opaque")
        root_key = key.partition(".")[0]
        for graph in self._targets:
            for candidate_key, candidate in graph.nodes.items():
                # An env must not get another env's lock or log file.
                is_usable = node.content != STATELESS or candidate_key.partition(".")[0] == root_key
                if candidate.kind == Kind.OPAQUE and candidate == node and is_usable:
                    return graph.objects[candidate_key]
        _, _, name = node.content.partition(" ")
        return _UFUNCS.get(name) or self._find_standard_or_env_class(name)

    def _find_standard_or_env_class(self, name: str) -> type:
        cls = _STANDARD_CLASSES.get(name) or self._code.find_class(name)
        if cls is None:
            raise LookupError(f"the env's code has no class {name}")
        return cls

    def _create_env_partial(self, function: Any, arguments: Any, keywords: Any) -> functools.partial[Any]:
        is_python_function = type(function) in (FunctionType, MethodType)
        if not is_python_function or not self._code.is_env_module(function.__globals__.get("__name__", "")):
            raise LookupError("a partial may call only the env's code")
        return functools.partial(function, *arguments, **dict(keywords))

    def _bind_env_method(self, owner: Any, name: str) -> MethodType:
        function = getattr(type(owner), name, None)
        if type(function) is not FunctionType or not self._code.is_env_module(function.__module__):
            raise LookupError(f"{name} is not a method of the env's code")
        return MethodType(function, owner)


def _find_enum_member(cls: Any, identifier: Any) -> enum.Enum:
    if issubclass(cls, enum.Flag):
        return cls(identifier)
    return enum.EnumType.__getitem__(cls, identifier)


def _create_view(
    base: np.ndarray, dtype: str, shape: Any, offset: int, strides: Any, is_writable: bool
) -> np.ndarray:
    view = np.ndarray(shape, parse_dtype(dtype), get_byte_view(base), offset, strides)
    view.flags.writeable = is_writable and view.flags.writeable
    return view
