"""A safe decoder for RLlib's compressed columns, which are pickles in LZ4 frames, encoded in base64.

A pickle can call any function that it names, and even one that names none can crash Python's unpickler. This
module therefore interprets the few opcodes that arrays need itself.
"""

import itertools
import pickletools
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import lz4.frame
import numpy as np
import pybase64

BASE64_PREFIX = "BCJNG"  # the magic number of an LZ4 frame
MAX_DECOMPRESSED_BYTES = 2**30

_MAX_OPCODE_COUNT = 2**22
_MAX_CACHED_LAYOUTS = 64

# The number of bytes between the start of the opcode and the start of its payload.
_BYTES_HEADER_SIZES = {"SHORT_BINBYTES": 2, "BINBYTES": 5, "BINBYTES8": 9, "BYTEARRAY8": 9}
_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERAL_OPCODES = (
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "SHORT_BINUNICODE", "BINUNICODE"),
    *_BYTES_HEADER_SIZES,
)
_POP_TO_MARK_OPCODES = ("TUPLE", "APPENDS", "SETITEMS")
_OPERAND_COUNTS = {
    "TUPLE1": 1,
    "TUPLE2": 2,
    "TUPLE3": 3,
    "APPEND": 1,
    "SETITEM": 2,
    "STACK_GLOBAL": 2,
    "REDUCE": 2,
    "BUILD": 1,
}


@dataclass
class _NumpyPlaceholder:
    """A dtype or an array, which a pickle creates with REDUCE and then initializes with BUILD."""

    value: Any = None  # a dtype from the start; an array only after `set_state`

    def set_state(self, state: tuple[Any, ...]) -> None:
        if self.value is not None:
            byte_order = ">" if state[1] == ">" else "<"
            self.value = self.value.newbyteorder(byte_order)
            return
        _, shape, dtype, is_fortran, content = state
        if dtype.value.hasobject:
            self.value = list(content)
        else:
            self.value = _make_array(content, dtype, shape, "F" if is_fortran else "C")


def _make_dtype(type_code: str, *_: Any) -> _NumpyPlaceholder:
    if not re.fullmatch(r"[biuf][1248]|O[48]?", type_code):
        raise ValueError(f"the pickle has the dtype {type_code!r:.20}, which is not numeric")
    return _NumpyPlaceholder(np.dtype("O" if type_code[0] == "O" else type_code))


def _make_array(
    content: bytes, dtype: _NumpyPlaceholder, shape: tuple[int, ...], order: Any, axis_order: Any = None
) -> np.ndarray:
    flat_array = np.frombuffer(content, dtype.value)  # rejects the object dtype
    if order == "K":
        return flat_array.reshape(shape).transpose(axis_order)
    return flat_array.reshape(shape, order=order)


# A safe replacement for each global that the pickle of an array may name.
_SAFE_GLOBALS: dict[str, Any] = {
    "dtype": _make_dtype,
    "ndarray": None,
    "_reconstruct": lambda *_: _NumpyPlaceholder(),
    "_frombuffer": _make_array,
    "scalar": lambda dtype, content: _make_array(content, dtype, (), "C").item(),
    "OrderedDict": lambda: {},
}


class _ArrayLayout(NamedTuple):
    """The bytes around the data in the pickle of a single array.

    Most pickles in a dataset differ only in that data, so they can be decoded without being interpreted.
    """

    prefix: bytes
    suffix: bytes
    dtype: np.dtype
    shape: tuple[int, ...]


_layouts_by_pickle_size: dict[int, _ArrayLayout] = {}


def load_compressed(text: str, max_bytes: int = MAX_DECOMPRESSED_BYTES) -> Any:
    """Decode a value that RLlib compressed: arrays and scalars, in any nesting of dicts, lists and tuples.

    Raises:
        Exception: `text` is corrupt, expands beyond `max_bytes`, or its pickle needs anything else. The
            exception's type varies.
    """
    content = _decompress(text, min(max_bytes, MAX_DECOMPRESSED_BYTES))
    layout = _layouts_by_pickle_size.get(len(content))
    if layout and content.startswith(layout.prefix) and content.endswith(layout.suffix):
        return np.ndarray(layout.shape, layout.dtype, content, len(layout.prefix))
    value, payload_ranges = _interpret_pickle(content)
    value = _resolve_placeholders(value, set())
    if isinstance(value, np.ndarray) and len(payload_ranges) == 1:
        _cache_layout(content, value, *payload_ranges[0])
    return value


def _decompress(text: str, max_bytes: int) -> bytes:
    import pyarrow

    frame = pybase64.b64decode(text, validate=True)
    size = lz4.frame.get_frame_info(frame)["content_size"]
    if not 0 < size <= max_bytes:
        raise ValueError(f"the LZ4 frame must declare its content size, of at most {max_bytes:,} bytes")
    # The lz4 package would allocate and fill two buffers.
    return pyarrow.decompress(frame, size, "lz4", asbytes=True)


def _cache_layout(content: bytes, array: np.ndarray, start: int, end: int) -> None:
    """Cache the layout of a pickle if `content[start:end]` is the data of `array` in C order."""
    is_array_data = array.flags.c_contiguous and end - start == array.nbytes
    if is_array_data and len(_layouts_by_pickle_size) < _MAX_CACHED_LAYOUTS:
        layout = _ArrayLayout(content[:start], content[end:], array.dtype, array.shape)
        _layouts_by_pickle_size[len(content)] = layout


def _interpret_pickle(content: bytes) -> tuple[Any, list[tuple[int, int]]]:
    """Return the pickled value, with placeholders, and the start and end offset of each bytes payload."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    payload_ranges: list[tuple[int, int]] = []
    for opcode, argument, offset in itertools.islice(pickletools.genops(content), _MAX_OPCODE_COUNT):
        name: str = opcode.name
        first_operand = (
            marks.pop() if name in _POP_TO_MARK_OPCODES else len(stack) - _OPERAND_COUNTS.get(name, 0)
        )
        operands = stack[first_operand:]
        del stack[first_operand:]
        if name in _BYTES_HEADER_SIZES:
            payload_start = (offset or 0) + _BYTES_HEADER_SIZES[name]
            payload_ranges.append((payload_start, payload_start + len(argument or b"")))
        match name:
            case "STOP":
                return stack.pop(), payload_ranges
            case "PROTO" | "FRAME":
                pass
            case "MARK":
                marks.append(len(stack))
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument or 0])
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(operands))
            case "APPEND" | "APPENDS":
                stack[-1].extend(operands)
            case "SETITEM" | "SETITEMS":
                stack[-1].update(zip(map(_require_string, operands[::2]), operands[1::2]))
            case "GLOBAL" | "STACK_GLOBAL":
                module_and_name = operands or str(argument).split()
                stack.append(_get_safe_global(*map(_require_string, module_and_name)))
            case "REDUCE":
                stack.append(operands[0](*operands[1]))
            case "BUILD":
                stack[-1].set_state(operands[0])
            case _ if name in _CONSTANT_OPCODES:
                stack.append(_CONSTANT_OPCODES[name])
            case _ if name in _LITERAL_OPCODES:
                stack.append(argument)
            case _:
                raise ValueError(f"the pickle has the opcode {name}, which no array needs")
    raise ValueError(f"the pickle has more than {_MAX_OPCODE_COUNT:,} opcodes")


def _require_string(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("the pickle has a dict key or a global name that is not a string")
    return value


def _get_safe_global(module: str, name: str) -> Any:
    if module.partition(".")[0] not in ("numpy", "collections") or name not in _SAFE_GLOBALS:
        raise ValueError(f"the pickle would call {module:.40}.{name:.40}, and Covey runs no code from data")
    return _SAFE_GLOBALS[name]


def _resolve_placeholders(node: Any, visited_ids: set[int]) -> Any:
    """Replace each placeholder by its value.

    A container may occur only once, because shared or cyclic references could expand without bound.
    """
    if isinstance(node, _NumpyPlaceholder):
        node = node.value
    if not isinstance(node, dict | list | tuple) or not node:
        return node
    if id(node) in visited_ids:
        raise ValueError("the pickle refers to the same list or dict more than once")
    visited_ids.add(id(node))
    if isinstance(node, dict):
        return {key: _resolve_placeholders(child, visited_ids) for key, child in node.items()}
    return type(node)(_resolve_placeholders(child, visited_ids) for child in node)
