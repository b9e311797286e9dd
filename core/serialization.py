"""Serializing plain data without pickle, as a safetensors file.

Arrays are stored as tensors under their paths. Everything else is JSON in the file's metadata, where a value
that JSON lacks is an object with one key, its type tag.
"""

import json
from collections import deque
from typing import Any

import jax
import numpy as np
import safetensors.numpy

_METADATA_KEY = "covey"
_HEADER_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header
_TAGS_BY_COLLECTION: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset"}
_COLLECTIONS_BY_TAG = {tag: cls for cls, tag in _TAGS_BY_COLLECTION.items()}
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def encode_safetensors(metadata: Any, arrays: dict[str, np.ndarray]) -> bytes:
    """Return the content of a safetensors file with these arrays and JSON-serializable `metadata`."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(arrays, {_METADATA_KEY: json.dumps(metadata)})


def decode_safetensors(content: bytes) -> tuple[Any, dict[str, np.ndarray]]:
    """Invert `encode_safetensors`, returning the metadata and the arrays."""
    arrays = safetensors.numpy.load(content)
    header_end = _HEADER_LENGTH_BYTES + int.from_bytes(content[:_HEADER_LENGTH_BYTES], "little")
    header = json.loads(content[_HEADER_LENGTH_BYTES:header_end])
    return json.loads(header["__metadata__"][_METADATA_KEY]), arrays


def dumps(value: Any) -> bytes:
    """Serialize plain data: scalars, strings, bytes, numeric arrays, NumPy generators and containers.

    Raises:
        TypeError: `value` contains anything else. The message gives its path.
    """
    arrays: dict[str, np.ndarray] = {}
    return encode_safetensors(_encode_value(value, "", arrays), arrays)


def loads(content: bytes) -> Any:
    """Invert `dumps`. JAX arrays are returned as NumPy arrays."""
    return _decode_node(*decode_safetensors(content))


def _encode_value(value: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    """Return the JSON form of `value`, and add its arrays to `arrays`."""
    cls = type(value)
    if value is None or cls in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array) and np.asarray(value).dtype.kind in "biuf":
        tag = "number" if isinstance(value, np.generic) else "array"
        return {tag: _add_array(np.asarray(value), path, arrays)}
    if cls is bytes:
        return {"bytes": _add_array(np.frombuffer(value, np.uint8), path, arrays)}
    if cls is dict:
        pairs = [
            [_encode_value(key, path, arrays), _encode_value(value[key], f"{path}/{key}", arrays)]
            for key in value
        ]
        return {"dict": pairs}
    if cls is np.random.Generator:
        return {"generator": _encode_value(value.bit_generator.state, path, arrays)}
    if cls not in (list, deque, *_TAGS_BY_COLLECTION):
        raise TypeError(f"{path or 'the value'} is a {cls.__name__}, which is not plain data")
    # Long lists of integers are common, as in random states, so they skip the recursive call.
    items = [
        item if type(item) is int else _encode_value(item, f"{path}/{index}", arrays)
        for index, item in enumerate(value)
    ]
    if cls is list:
        return items
    if cls is deque:
        return {"deque": [items, value.maxlen]}
    return {_TAGS_BY_COLLECTION[cls]: items}


def _add_array(array: np.ndarray, path: str, arrays: dict[str, np.ndarray]) -> str:
    """Add `array` under a unique tensor name derived from `path`, and return that name."""
    while path in arrays:
        path += "'"
    arrays[path] = array
    return path


def _decode_node(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(node, list):
        return [_decode_node(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, payload),) = node.items()
    match tag:
        case "array":
            return arrays[payload]
        case "number":
            return arrays[payload][()]
        case "bytes":
            return arrays[payload].tobytes()
        case "dict":
            return dict(_decode_node(payload, arrays))
        case "deque":
            return deque(*_decode_node(payload, arrays))
        case "generator":
            state = _decode_node(payload, arrays)
            bit_generator = _BIT_GENERATORS[state["bit_generator"]]()
            bit_generator.state = state
            return np.random.Generator(bit_generator)
    return _COLLECTIONS_BY_TAG[tag](_decode_node(payload, arrays))
