"""Reading everything that is reachable from an env into a `StateGraph`."""

import enum
import functools
import itertools
import random
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium
import jax
import numpy as np
import xxhash

from covey.core.credentials import contains_credential, redact_text
from covey.envs.state.array_blocks import compute_block_digests, is_large_mapped_file
from covey.envs.state.env_code import (
    EnvCode,
    get_function_name,
    get_qualified_name,
    read_class_attributes,
    select_constructor_state,
)
from covey.envs.state.library_caches import SPACE_GENERATOR_NAME, clear_library_caches, get_shared_cache_names
from covey.envs.state.library_objects import convert_object, is_convertible
from covey.envs.state.object_kinds import Kind, get_kind, read_attributes, read_rng_state
from covey.envs.state.opaque_objects import (
    UNREADABLE,
    cache_by_class,
    compute_fingerprint,
    find_native_base,
    get_constant_name,
)
from covey.envs.state.plain_values import SCALAR_TYPES, find_codec, format_dtype
from covey.envs.state.state_graph import (
    REPLACEMENT_MARK,
    Node,
    StateGraph,
    is_prng_key,
    to_canonical_bytes,
    to_numpy_array,
)

_MAX_INLINE_BYTES = 1024  # the bytes of a larger array are represented by their digests
_MAX_RECORD_LENGTH = 256
_MAX_KEY_LENGTH = 160
_MIN_BULK_LENGTH = 8
_NUMBER_TYPES = frozenset({type(None), bool, int, float})
_ENV_CLASSES = (gymnasium.Env, gymnasium.vector.VectorEnv)


class GraphReader:
    """Builds one `StateGraph`, breadth first.

    Args:
        code: The env's code.
        known_objects: The objects that keep their keys wherever they are found. No other object gets those.
        skipped_objects: Further known objects, which are referred to, but not read.
        table_digests: The initial digest of each transition table of Gymnasium's, by key. New ones are added.
    """

    def __init__(
        self,
        code: EnvCode,
        known_objects: Mapping[str, Any],
        skipped_objects: Mapping[str, Any],
        table_digests: dict[str, str] | None = None,
    ) -> None:
        self.graph = StateGraph()
        self._code = code
        self._table_digests = {} if table_digests is None else table_digests
        self._known_keys = {id(value): key for key, value in known_objects.items()}
        self._reserved_keys = {*known_objects, *skipped_objects}
        self._keys_by_id = {id(value): key for key, value in skipped_objects.items()}
        self._pending_keys: deque[str] = deque()
        self._label = ""
        self._is_reading_shared_state = False

    def read_shared_state(self, constructor: Any) -> None:
        """Read the class attributes and the globals of the env's code, and its constructor's closure."""
        self._is_reading_shared_state = True
        for name, cls in sorted(self._code.classes.items()):
            self._read_namespace(f"class {name}", cls.__name__, cls, read_class_attributes(cls))
        for name, (namespace, names) in sorted(self._code.modules.items()):
            values = {entry: namespace[entry] for entry in sorted(names) if entry in namespace}
            self._read_namespace(f"module {name}", name, namespace, values)
        self.read_root("constructor", select_constructor_state(constructor))
        self.graph.shared_keys = set(self.graph.nodes)
        self._is_reading_shared_state = False

    def read_root(self, name: str, value: Any) -> None:
        """Read `value` and everything that it reaches."""
        self._label = name
        self.graph.roots[name] = self._encode_value(value, name)
        while self._pending_keys:
            key = self._pending_keys.popleft()
            self._label = self.graph.labels[key]
            value = self.graph.objects[key]
            try:
                self.graph.nodes[key] = self._read_node(key, value)
            except Exception:  # an unusual object makes a recovery inexact, but must not end the run
                self.graph.nodes[key] = Node(
                    Kind.OPAQUE.value, self._register_class(type(value)), UNREADABLE, {}
                )

    # Nodes

    def _read_namespace(self, key: str, owner_name: str, owner: Any, values: dict[str, Any]) -> None:
        graph = self.graph
        attributes = {}
        for name, value in values.items():
            self._label = f"{owner_name}.{name}"
            constant_name = None if self._is_env_function(value) else get_constant_name(value)
            # An imported function is only named, so that a snapshot cannot pass it to the env.
            attributes[name] = (
                {"name": constant_name} if constant_name else self._encode_value(value, key, name)
            )
        graph.roots[key] = {"ref": key}
        graph.nodes[key] = Node(Kind.NAMESPACE.value, "", None, attributes)
        graph.objects[key] = owner
        graph.labels[key] = graph.owner_names[key] = owner_name

    def _read_node(self, key: str, value: Any) -> Node:
        cls = type(value)
        if cls is list:  # a shortcut, since a table may consist of thousands of them
            return Node("list", "builtins:list", self._encode_items(tuple(value), key), {})
        kind = self._get_kind(value)
        class_name = self._register_class(cls)
        if kind is Kind.OPAQUE:
            return Node(kind.value, class_name, compute_fingerprint(value), {})
        if kind is Kind.FUNCTION:
            class_name = get_function_name(value.__code__, value.__globals__)
        content = self._read_content(kind, key, value)
        if _is_env_layer(cls):
            self.graph.owner_names[key] = cls.__name__
        owner_name = self.graph.owner_names.get(key)
        attributes = {}
        for name, entry in self._select_attributes(kind, value).items():
            if type(name) is not str:
                raise TypeError(f"the attribute name {name!r} is not a string")
            if owner_name:
                self._label = f"{owner_name}.{name}"
            if type(entry) in _NUMBER_TYPES:
                attributes[name] = entry
            elif name == "P" and self._is_initial_transition_table(key, cls, entry):
                attributes[name] = {"name": self._table_digests[key]}
            else:
                attributes[name] = self._encode_value(entry, key, name)
        return Node(kind.value, class_name, content, attributes)

    def _is_initial_transition_table(self, key: str, cls: type, table: Any) -> bool:
        """Recognize the unchanged table of an env such as Taxi, whose thousands of lists are slow to read."""
        if not cls.__module__.startswith("gymnasium.envs.toy_text."):
            return False
        digest = xxhash.xxh3_64_hexdigest(to_canonical_bytes(table))
        return self._table_digests.setdefault(key, digest) == digest

    def _get_kind(self, value: Any) -> Kind:
        kind = get_kind(type(value))
        if type(value) is dict and len(value) <= _MAX_RECORD_LENGTH:
            names = list(value)
            is_record = all(type(name) is str for name in names) and not contains_credential("\0".join(names))
            return Kind.RECORD if is_record else kind
        if kind is Kind.OPAQUE and is_convertible(value):
            return Kind.CONVERTED
        if kind is Kind.ARRAY and is_large_mapped_file(value):
            return Kind.OPAQUE
        if kind is Kind.ARRAY and value.dtype.hasobject:
            return Kind.OBJECT_ARRAY if value.dtype == object else Kind.OPAQUE
        if kind is Kind.FUNCTION and not self._is_env_function(value):
            is_wrapper_closure = value.__closure__ and str(value.__module__).startswith("gymnasium.")
            return kind if is_wrapper_closure else Kind.OPAQUE
        return kind

    def _select_attributes(self, kind: Kind, value: Any) -> dict[str, Any]:
        if kind is Kind.RECORD:
            return dict(value)
        if kind in (Kind.JAX_ARRAY, Kind.CONVERTED) or type(value) is np.memmap:
            return {}
        attributes = read_attributes(value)
        cls = type(value)
        clear_library_caches(cls, attributes)
        if not self._is_reading_shared_state:
            return attributes
        # Covey seeds every action space, even one that all envs share as a class attribute.
        if issubclass(cls, gymnasium.Space) and "sample" not in self._code.identifiers:
            attributes.pop(SPACE_GENERATOR_NAME, None)
        if not self._code.is_env_module(str(cls.__module__)):
            for name in get_shared_cache_names(cls):
                attributes.pop(name, None)
        return attributes

    def _read_content(self, kind: Kind, key: str, value: Any) -> Any:
        match kind:
            case Kind.DICT:
                base: Any = OrderedDict if issubclass(type(value), OrderedDict) else dict
                factory = value.default_factory if issubclass(type(value), defaultdict) else None
                return (
                    self._encode_value(factory, key, "default_factory"),
                    self._encode_items(tuple(base.keys(value)), f"{key}.keys"),
                    self._encode_items(tuple(base.values(value)), key),
                )
            case Kind.LIST:
                return self._encode_items(tuple(list.copy(value)), key)
            case Kind.DEQUE:
                return value.maxlen, self._encode_items(tuple(deque.__iter__(value)), key)
            case Kind.SET:
                return self._encode_items(tuple(set.__iter__(value)), key)
            case Kind.BUFFER:
                return getattr(value, "typecode", None), self._encode_value(bytes(value), key)
            case Kind.OBJECT_ARRAY:
                return value.shape, self._encode_items(tuple(np.asarray(value).flat), key)
            case Kind.ARRAY:
                order = "F" if value.flags.fnc else "C"
                data = self._read_array_data(key, value)
                return format_dtype(value.dtype), value.shape, order, value.flags.writeable, data
            case Kind.JAX_ARRAY:
                host_array = to_numpy_array(value)
                implementation = str(jax.random.key_impl(value)) if is_prng_key(value) else None
                data = self._read_array_data(key, host_array)
                return (
                    format_dtype(host_array.dtype),
                    host_array.shape,
                    implementation,
                    jax.typeof(value).weak_type,
                    data,
                )
            case Kind.RNG:
                return read_rng_state(value)
            case Kind.CONVERTED:
                return self._encode_value(convert_object(value), key)
        return None

    def _read_array_data(self, key: str, array: np.ndarray) -> bytes | str:
        if array.nbytes <= _MAX_INLINE_BYTES:
            return np.ndarray.tobytes(array, order="A")
        digests = compute_block_digests(array)
        self.graph.block_digests[key] = digests
        return xxhash.xxh3_64_hexdigest(digests.data)

    # Values

    def _encode_value(self, value: Any, parent_key: str, name: Any = None) -> Any:
        """Return the stored form of `value`, which is the attribute or item `name` of `parent_key`."""
        cls = type(value)
        if cls in SCALAR_TYPES:
            is_secret = (cls is str or cls is bytes) and contains_credential(value)
            return self._encode_credential(value) if is_secret else value
        if (key := self._keys_by_id.get(id(value))) is not None:
            return {"ref": key}
        path = parent_key if name is None else f"{parent_key}.{name}"
        if cls is tuple:
            return self._encode_items(value, path)
        return self._encode_immutable(value, path) or {"ref": self._add_object(value, path)}

    def _encode_items(self, items: tuple[Any, ...], path: str) -> tuple[Any, ...]:
        if _NUMBER_TYPES.issuperset(map(type, items)):
            return items
        if len(items) >= _MIN_BULK_LENGTH and _has_only_public_scalars(items):
            return items
        return tuple([self._encode_value(item, path, index) for index, item in enumerate(items)])

    def _encode_immutable(self, value: Any, path: str) -> dict[str, Any] | None:
        """Return the tagged form of a value that needs no node, or else None."""
        cls = type(value)
        if cls is dict or cls is list:
            return None
        if cls is np.ndarray or cls is np.memmap:
            return self._encode_view(value, path)
        if issubclass(cls, np.generic) and cls is not np.void:
            return {"number": (format_dtype(value.dtype), value.tobytes())}
        if issubclass(cls, np.dtype) and not value.hasobject:
            return {"dtype": format_dtype(value)}
        if codec := find_codec(value):
            return {"value": (cls.__name__, self._encode_value(codec.encode(value), path))}
        if issubclass(cls, enum.Enum):
            identifier = value.value if issubclass(cls, enum.Flag) else value.name
            return {"enum": (self._register_class(cls), identifier)}
        if cls is frozenset:
            return {"frozenset": tuple(sorted(self._encode_items(tuple(value), path), key=repr))}
        if issubclass(cls, tuple) and find_native_base(cls) is tuple and not read_attributes(value):
            return {"tuple": (self._register_class(cls), self._encode_items(tuple(value), path))}
        if value is _GLOBAL_PYTHON_RNG or value is _GLOBAL_NUMPY_RNG:
            return {"name": "global generator"}  # which `ChunkGlobalRng` saves
        if self._is_reading_shared_state and issubclass(cls, _ENV_CLASSES):
            return {"name": "env"}  # it may belong to another chunk
        return self._encode_callable(value, path)

    def _encode_callable(self, value: Any, path: str) -> dict[str, Any] | None:
        cls = type(value)
        if cls is functools.partial:
            return {
                "partial": self._encode_value((value.func, value.args, tuple(value.keywords.items())), path)
            }
        if cls is weakref.ref:
            return {"weakref": self._encode_value(value(), path)}
        if cls is MethodType or cls is BuiltinMethodType:
            owner = value.__self__
            if owner is not None and type(owner) is not ModuleType:
                return {"method": (self._encode_value(owner, path, "__self__"), value.__name__)}
        return None

    def _encode_view(self, array: np.ndarray, path: str) -> dict[str, Any] | None:
        base = array
        while isinstance(base.base, np.ndarray):
            base = base.base
        if base is array or not base.flags.forc or base.dtype.hasobject or not array.size:
            return None
        offset = array.__array_interface__["data"][0] - base.__array_interface__["data"][0]
        geometry = (format_dtype(array.dtype), array.shape, offset, array.strides, array.flags.writeable)
        return {"view": (self._encode_value(base, path, "base"), *geometry)}

    def _encode_credential(self, text: str | bytes) -> dict[str, str]:
        redacted = redact_text(text if isinstance(text, str) else text.decode(errors="replace"))
        digest = xxhash.xxh3_64_hexdigest(f"{self._label} {redacted}".encode(errors="replace"))
        self.graph.credentials.setdefault(digest, text)
        return {"credential": digest}

    def _add_object(self, value: Any, path: str) -> str:
        graph = self.graph
        key = self._known_keys.get(id(value))
        if key is None or key in graph.objects:
            key = path
            if len(key) > _MAX_KEY_LENGTH:  # as in a linked list
                key = xxhash.xxh3_128_hexdigest(key.encode(errors="replace"))
            while key in graph.objects or key in self._reserved_keys:
                key += REPLACEMENT_MARK
        self._keys_by_id[id(value)] = key
        graph.objects[key] = value
        graph.labels[key] = self._label
        self._pending_keys.append(key)
        return key

    def _register_class(self, cls: type) -> str:
        name = _get_cached_class_name(cls)
        self.graph.classes[name] = cls
        return name

    def _is_env_function(self, value: Any) -> bool:
        return type(value) is FunctionType and self._code.is_env_module(value.__globals__.get("__name__", ""))


_GLOBAL_PYTHON_RNG = random.random.__self__  # type: ignore[attr-defined]
_GLOBAL_NUMPY_RNG = np.random.normal.__self__  # type: ignore[attr-defined]
_get_cached_class_name = cache_by_class(get_qualified_name)


@cache_by_class
def _is_env_layer(cls: type) -> bool:
    is_pettingzoo_env = any(base.__module__ == "pettingzoo.utils.env" for base in cls.__mro__)
    return issubclass(cls, _ENV_CLASSES) or is_pettingzoo_env


def _has_only_public_scalars(items: tuple[Any, ...]) -> bool:
    """Return whether `items` is its own stored form. This runs no Python code for each item."""
    level: Any = items
    while (types := set(map(type, level))) == {tuple}:
        level = list(itertools.chain.from_iterable(level))
    if types <= _NUMBER_TYPES:
        return True
    return types <= SCALAR_TYPES and not contains_credential(to_canonical_bytes(items))
