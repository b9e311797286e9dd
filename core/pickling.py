"""Pickling for other processes: user code by value, and large arrays without copies at the receiver."""

import functools
import io
import pickle
import struct
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Buffer
from typing import Any, TypeAliasType

import cloudpickle

_MIN_OUT_OF_BAND_BYTES = 2**12
_PART_ALIGNMENT = 16
_SIZE_FIELD = struct.Struct("<Q8x")  # padded to the alignment


def dumps(value: Any) -> bytes:
    """Pickle `value` for another process of the same run. Stored files never contain pickles."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def encode_message(value: Any) -> bytes:
    """Pickle `value` as `dumps` does, but with its large read-only arrays after the pickle.

    `decode_message` returns those as views of the message. Writable arrays are copied, and stay writable.
    """
    array_parts = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if not view.readonly or view.nbytes < _MIN_OUT_OF_BAND_BYTES:
            return True
        array_parts.append(view)
        return False

    file = io.BytesIO()
    _Pickler(file, buffer_callback=keep_in_band).dump(value)
    pieces: list[Buffer] = []
    for part in [file.getbuffer(), *array_parts]:
        pieces += [_SIZE_FIELD.pack(len(part)), part, bytes(-len(part) % _PART_ALIGNMENT)]
    return b"".join(pieces)


def decode_message(message: Buffer) -> Any:
    """Invert `encode_message`."""
    view = memoryview(message)
    parts = []
    while view:
        (size,) = _SIZE_FIELD.unpack_from(view)
        end = _SIZE_FIELD.size + size
        parts.append(view[_SIZE_FIELD.size : end])
        view = view[end + -size % _PART_ALIGNMENT :]
    return pickle.loads(parts[0], buffers=parts[1:])


class Prepickled:
    """A value that is pickled once for many receivers. Unpickling it gives the value itself."""

    def __init__(self, value: Any) -> None:
        self._pickled_value = dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled_value,)


class _Pickler(cloudpickle.Pickler):
    """Handles annotations that a worker cannot resolve: `type` aliases and `TYPE_CHECKING` imports."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ForwardRef):  # as in the fields of a dataclass
            return str, (value.__forward_arg__,)
        if isinstance(value, TypeAliasType):
            return functools.partial(TypeAliasType, type_params=value.__type_params__), (value.__name__, Any)
        try:
            return super().reducer_override(value)
        except NameError:
            value.__annotations__ = get_annotations(value, format=Format.STRING)
            return super().reducer_override(value)
