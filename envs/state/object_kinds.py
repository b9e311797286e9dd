"""The kinds of mutable objects that a snapshot carries, and how to read and write an object's attributes."""

import array
import contextlib
import enum
import random
from collections import OrderedDict, defaultdict, deque
from types import FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from covey.envs.state.env_code import read_closure
from covey.envs.state.opaque_objects import cache_by_class, find_native_base, is_opaque_class


class Kind(enum.StrEnum):
    """How a node's content is interpreted. The values are part of the snapshot format."""

    OBJECT = "object"  # only attributes
    NAMESPACE = "namespace"  # the attributes of a class, or the globals of a module
    RECORD = "record"  # a small dict with string keys, whose items are stored like attributes
    DICT = "dict"  # (default factory, keys, values)
    LIST = "list"  # the items
    DEQUE = "deque"  # (maxlen, items)
    SET = "set"  # the members, in iteration order
    BUFFER = "buffer"  # (type code, bytes) of a bytearray or an array.array
    ARRAY = "array"  # (dtype, shape, order, is_writable, bytes or their digest)
    OBJECT_ARRAY = "object array"  # (shape, items)
    JAX_ARRAY = "jax array"  # (dtype, shape, PRNG implementation, is_weakly_typed, bytes or their digest)
    RNG = "rng"  # (bit generator, state, state of the seed sequence)
    CONVERTED = "converted"  # the result of `convert_object`
    FUNCTION = "function"  # its free variables, defaults and attributes are stored like attributes
    OPAQUE = "opaque"  # only a fingerprint


_KINDS_BY_NATIVE_BASE: dict[type, Kind] = {
    object: Kind.OBJECT,
    SimpleNamespace: Kind.OBJECT,
    dict: Kind.DICT,
    OrderedDict: Kind.DICT,
    defaultdict: Kind.DICT,
    list: Kind.LIST,
    deque: Kind.DEQUE,
    set: Kind.SET,
    bytearray: Kind.BUFFER,
    array.array: Kind.BUFFER,
    np.ndarray: Kind.ARRAY,
    FunctionType: Kind.FUNCTION,
}
BIT_GENERATOR_CLASSES = (
    np.random.MT19937,
    np.random.PCG64,
    np.random.PCG64DXSM,
    np.random.Philox,
    np.random.SFC64,
)
RNG_CLASSES = (
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    np.random.SeedSequence,
    *BIT_GENERATOR_CLASSES,
)
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__")


@cache_by_class
def get_kind(cls: type) -> Kind:
    """Return the kind of the instances of `cls`."""
    if issubclass(cls, jax.Array) or cls.__name__ in ("ArrayImpl", "PRNGKeyArray"):
        return Kind.JAX_ARRAY
    if cls is object or is_opaque_class(cls):
        return Kind.OPAQUE
    if issubclass(cls, RNG_CLASSES):
        return Kind.RNG
    return _KINDS_BY_NATIVE_BASE.get(find_native_base(cls), Kind.OPAQUE)


def read_attributes(value: Any) -> dict[str, Any]:
    """Return an object's `__dict__` and slots, or a function's variables, without running any of its code."""
    cls = type(value)
    attributes = dict(_get_instance_dict(value))
    for name, descriptor in _get_slots(cls).items():
        with contextlib.suppress(AttributeError):
            attributes[name] = descriptor.__get__(value)
    if cls is FunctionType:
        attributes |= read_closure(value)
        attributes |= {name: getattr(value, name) for name in _FUNCTION_FIELDS if getattr(value, name)}
    return attributes


def write_attributes(target: Any, attributes: dict[str, Any]) -> None:
    """Make `read_attributes(target)` return `attributes`, without running any of the target's code."""
    remaining = dict(attributes)
    for name, descriptor in _get_slots(type(target)).items():
        if name in remaining:
            descriptor.__set__(target, remaining.pop(name))
        else:
            with contextlib.suppress(AttributeError):
                descriptor.__delete__(target)
    if type(target) is FunctionType:
        for name, cell in zip(target.__code__.co_freevars, target.__closure__ or ()):
            if name in remaining:
                cell.cell_contents = remaining.pop(name)
        for name in _FUNCTION_FIELDS:
            setattr(target, name, remaining.pop(name, None))
    write_items(_get_instance_dict(target), remaining)


def write_items(target: dict[str, Any], items: dict[str, Any]) -> None:
    """Make `target` equal to `items`, in the same order. It is cleared only if its keys differ."""
    if list(target) != list(items):
        target.clear()
    target.update(items)


def read_rng_state(rng: Any) -> tuple[Any, Any, Any]:
    """Return the content of an `RNG` node."""
    if isinstance(rng, random.Random):
        return None, random.Random.getstate(rng), None
    if isinstance(rng, np.random.SeedSequence):
        return None, None, _convert_arrays_to_tuples(rng.state)
    if isinstance(rng, np.random.RandomState):
        state: Any = rng.get_state(legacy=False)
        return state["bit_generator"], _convert_arrays_to_tuples(state), None
    bit_generator = rng.bit_generator if isinstance(rng, np.random.Generator) else rng
    seed_state = getattr(bit_generator.seed_seq, "state", None)  # `spawn` advances it
    state = bit_generator.state
    return state["bit_generator"], _convert_arrays_to_tuples(state), _convert_arrays_to_tuples(seed_state)


def create_rng(cls: Any, content: Any) -> Any:
    """Create a generator of class `cls` to which `write_rng_state` can apply `content`."""
    bit_generator_name, _, seed_state = content
    if issubclass(cls, random.Random):
        return random.Random.__new__(cls)
    seed_sequence = None if seed_state is None else np.random.SeedSequence(**seed_state)
    if cls is np.random.SeedSequence:
        return seed_sequence
    classes_by_name = {candidate.__name__: candidate for candidate in BIT_GENERATOR_CLASSES}
    bit_generator = classes_by_name[bit_generator_name](seed_sequence)
    if cls in BIT_GENERATOR_CLASSES:
        return bit_generator
    return {np.random.Generator: np.random.Generator, np.random.RandomState: np.random.RandomState}[cls](
        bit_generator
    )


def write_rng_state(rng: Any, content: Any) -> None:
    """Invert `read_rng_state`, except for the seed sequence, which only `create_rng` can set."""
    _, state, _ = content
    if isinstance(rng, random.Random):
        version, words, cached_sample = state
        random.Random.setstate(rng, (version, tuple(words), cached_sample))
    elif isinstance(rng, np.random.RandomState):
        rng.set_state(state)
    elif isinstance(rng, np.random.Generator):
        rng.bit_generator.state = state
    elif isinstance(rng, np.random.BitGenerator):
        rng.state = state


def _convert_arrays_to_tuples(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _convert_arrays_to_tuples(entry) for name, entry in state.items()}
    if isinstance(state, list | tuple | range):
        return tuple(map(_convert_arrays_to_tuples, state))
    if isinstance(state, np.ndarray):
        return tuple(state.tolist())
    return state.item() if isinstance(state, np.generic) else state


def _get_instance_dict(value: Any) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


@cache_by_class
def _get_slots(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    }
