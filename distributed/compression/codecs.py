"""Codecs, which compress one array for transfer between processes.

Every codec follows the same protocol:

1. The receiver derives `params` from its state with `get_params`, and shares them with the senders.
2. Each sender calls `encode`.
3. The receiver calls `decode_before_sum` on each message, and `decode_after_sum` once on their sum.
4. The receiver calls `update_state` with the messages.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import lz4.block
import ml_dtypes
import numpy as np

from covey.core.errors import InputError, format_suggestion
from covey.core.pytree import PyTree

_RANGE_MARGIN = 0.25  # of the tracked range's width, added at each end so that values can grow
_RANGE_DECAY = 0.75  # the weight of the old range, when it shrinks towards the observed one


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Message:
    """The result of encoding one array."""

    values: Any  # an array, or in a chain the next codec's `Message` for that array
    side_info: Any  # None, or an array that the next codec in a chain leaves unencoded
    shape: tuple[int, ...] = field(metadata={"static": True})  # of the original array
    dtype: np.dtype = field(metadata={"static": True})  # of the original array

    @classmethod
    def for_array(cls, array: np.ndarray, values: Any, side_info: np.ndarray | None = None) -> Message:
        """Create a message that decodes to the shape and dtype of `array`."""
        return cls(values, side_info, array.shape, array.dtype)


@dataclass(frozen=True)
class Codec:
    """The identity codec, and the base class of the others. States and params are pytrees of arrays."""

    is_lossless: ClassVar[bool] = True
    # Whether a sender adds the compression error of each message to the array that it sends next.
    uses_error_feedback: ClassVar[bool] = False

    def init_state(self) -> PyTree:
        """Return the receiver's initial state."""
        return None

    def get_params(self, state: PyTree) -> PyTree:
        """Return the parameters that the senders and the receiver share."""
        return None

    def encode(self, array: np.ndarray, params: PyTree, rng: np.random.Generator) -> Message:
        """Compress `array`. Only stochastic codecs use `rng`."""
        return Message.for_array(array, array)

    def decode_before_sum(self, message: Message, params: PyTree) -> np.ndarray:
        """Decode one message into a form that can be summed."""
        return message.values

    def decode_after_sum(self, total: np.ndarray, params: PyTree, message_count: int) -> np.ndarray:
        """Finish decoding the sum of `message_count` results of `decode_before_sum`."""
        return total

    def update_state(self, state: PyTree, messages: Sequence[Message]) -> PyTree:
        """Return the receiver's state after it has received `messages`."""
        return state

    def decode(self, messages: Sequence[Message], params: PyTree) -> np.ndarray:
        """Return the sum of the arrays that `messages` encode, added in order."""
        total = functools.reduce(np.add, (self.decode_before_sum(message, params) for message in messages))
        return np.asarray(self.decode_after_sum(total, params, len(messages)), messages[0].dtype)


@dataclass(frozen=True)
class BFloat16(Codec):
    """Rounds values to bfloat16."""

    is_lossless = False

    def encode(self, array: np.ndarray, params: PyTree, rng: np.random.Generator) -> Message:
        return Message.for_array(array, array.astype(ml_dtypes.bfloat16).view(np.uint16))

    def decode_before_sum(self, message: Message, params: PyTree) -> np.ndarray:
        return message.values.view(ml_dtypes.bfloat16).astype(message.dtype)


@dataclass(frozen=True)
class Quantize(Codec):
    """Stochastic rounding to 2**bits uniform levels, which is unbiased within their range.

    All senders use the same levels, so messages are summed as integers. The state is the [min, max] of recent
    values, and the params are the [min, max] of the levels. Until the state has seen a value, that range is
    empty (min > max), and arrays are sent unquantized.
    """

    bits: int = 8
    is_lossless = False

    def __post_init__(self) -> None:
        if self.bits not in range(1, 17):
            raise InputError(f"the number of bits for quantize must be from 1 to 16, not {self.bits}")

    def init_state(self) -> np.ndarray:
        return np.array([np.inf, -np.inf], np.float32)

    def get_params(self, state: np.ndarray) -> np.ndarray:
        low, high = state.astype(float)
        if low > high:
            return state
        margin = (high - low) * _RANGE_MARGIN
        float32_max = np.finfo(np.float32).max
        return np.clip([low - margin, high + margin], -float32_max, float32_max).astype(np.float32)

    def encode(self, array: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> Message:
        observed_range = np.array([array.min(initial=np.inf), array.max(initial=-np.inf)], np.float32)
        step_size = self._get_step_size(params)
        if step_size < 0:
            return Message.for_array(array, array, observed_range)
        if step_size == 0:
            step_size = np.inf  # The range is a single value, so everything maps to level 0.
        scaled = np.subtract(array.ravel(), params[0], dtype=float) / step_size
        levels = np.clip(scaled + rng.random(array.size), 0, 2**self.bits - 1).astype("<u2")
        return Message.for_array(array, _pack_levels(levels, self.bits), observed_range)

    def decode_before_sum(self, message: Message, params: np.ndarray) -> np.ndarray:
        if self._get_step_size(params) < 0:
            return message.values
        levels = _unpack_levels(message.values, self.bits, math.prod(message.shape))
        return levels.astype(np.int64).reshape(message.shape)

    def decode_after_sum(self, total: np.ndarray, params: np.ndarray, message_count: int) -> np.ndarray:
        step_size = self._get_step_size(params)
        if step_size < 0:
            return total
        return total * step_size + message_count * float(params[0])

    def update_state(self, state: np.ndarray, messages: Sequence[Message]) -> np.ndarray:
        """Widen the range at once to cover the observed values, or shrink it gradually towards them."""
        minima, maxima = np.array([message.side_info for message in messages]).T
        observed_range = np.array([minima.min(), maxima.max()])
        low, high = _RANGE_DECAY * state.astype(float) + (1 - _RANGE_DECAY) * observed_range
        return np.array([min(low, observed_range[0]), max(high, observed_range[1])], np.float32)

    def _get_step_size(self, params: np.ndarray) -> float:
        """Return the distance between adjacent levels, which is negative while the range is empty."""
        return (float(params[1]) - float(params[0])) / (2**self.bits - 1)


@dataclass(frozen=True)
class TopK(Codec):
    """Keeps the `fraction` of entries with the largest magnitudes (Stich et al. 2018)."""

    fraction: float = 0.1
    is_lossless = False
    uses_error_feedback = True

    def __post_init__(self) -> None:
        if not 0 < self.fraction <= 1:
            raise InputError(
                f"the fraction of entries that top_k keeps must be above 0 and at most 1, not {self.fraction}"
            )

    def encode(self, array: np.ndarray, params: PyTree, rng: np.random.Generator) -> Message:
        flat = array.ravel()
        count = math.ceil(self.fraction * array.size)
        indices = np.sort(np.argpartition(-np.abs(flat), count - 1)[:count]) if count else np.arange(0)
        return Message.for_array(array, flat[indices], indices.astype(np.min_scalar_type(array.size)))

    def decode_before_sum(self, message: Message, params: PyTree) -> np.ndarray:
        dense = np.zeros(message.shape, message.dtype)
        dense.flat[message.side_info] = message.values
        return dense


@dataclass(frozen=True)
class LZ4(Codec):
    """Compresses an array's bytes losslessly."""

    def encode(self, array: np.ndarray, params: PyTree, rng: np.random.Generator) -> Message:
        compressed = lz4.block.compress(array.ravel().view(np.uint8))
        return Message.for_array(array, np.frombuffer(compressed, np.uint8))

    def decode_before_sum(self, message: Message, params: PyTree) -> np.ndarray:
        return np.frombuffer(lz4.block.decompress(message.values), message.dtype).reshape(message.shape)


@dataclass(frozen=True)
class Chain(Codec):
    """Applies `second` to the values that `first` produces. Its state and params are pairs of theirs.

    Only `first` can defer decoding until after the sum.
    """

    first: Codec
    second: Codec

    @property
    def is_lossless(self) -> bool:  # type: ignore[override]
        return self.first.is_lossless and self.second.is_lossless

    @property
    def uses_error_feedback(self) -> bool:  # type: ignore[override]
        return self.first.uses_error_feedback or self.second.uses_error_feedback

    def init_state(self) -> PyTree:
        return self.first.init_state(), self.second.init_state()

    def get_params(self, state: PyTree) -> PyTree:
        first_state, second_state = state
        return self.first.get_params(first_state), self.second.get_params(second_state)

    def encode(self, array: np.ndarray, params: PyTree, rng: np.random.Generator) -> Message:
        first_params, second_params = params
        message = self.first.encode(array, first_params, rng)
        return dataclasses.replace(message, values=self.second.encode(message.values, second_params, rng))

    def decode_before_sum(self, message: Message, params: PyTree) -> np.ndarray:
        first_params, second_params = params
        values = self.second.decode([message.values], second_params)
        return self.first.decode_before_sum(dataclasses.replace(message, values=values), first_params)

    def decode_after_sum(self, total: np.ndarray, params: PyTree, message_count: int) -> np.ndarray:
        first_params, _ = params
        return self.first.decode_after_sum(total, first_params, message_count)

    def update_state(self, state: PyTree, messages: Sequence[Message]) -> PyTree:
        first_state, second_state = state
        return (
            self.first.update_state(first_state, messages),
            self.second.update_state(second_state, [message.values for message in messages]),
        )


class _RegistryEntry(NamedTuple):
    make_codec: Callable[..., Codec]
    argument_type: type[int | float] | None  # None if the codec takes no argument
    stage: int  # must increase along a chain


_REGISTRY = {
    "identity": _RegistryEntry(Codec, None, stage=0),
    "top_k": _RegistryEntry(TopK, float, stage=1),
    "bfloat16": _RegistryEntry(BFloat16, None, stage=2),
    "quantize": _RegistryEntry(Quantize, int, stage=2),
    "lz4": _RegistryEntry(LZ4, None, stage=3),
}


def parse_codec(spec: str) -> Codec:
    """Create a codec from names with optional arguments, joined by `+`, as in `top_k:0.05+quantize:8`.

    Raises:
        InputError: A name or an argument is invalid, or the codecs are out of order.
    """
    codecs = []
    previous_stage = -1
    for part in spec.split("+"):
        name, colon, argument = part.strip().partition(":")
        if name not in _REGISTRY:
            hint = format_suggestion(name, _REGISTRY) or f" The codecs are: {', '.join(_REGISTRY)}."
            raise InputError(f"unknown codec {name!r}.{hint}")
        entry = _REGISTRY[name]
        if entry.stage <= previous_stage:
            raise InputError(
                f"the codecs in {spec!r} are out of order. Use top_k, then bfloat16 or quantize, then lz4"
            )
        previous_stage = entry.stage
        arguments = [_parse_argument(name, argument)] if colon else []
        codecs.append(entry.make_codec(*arguments))
    return _chain_codecs(codecs)


def _parse_argument(codec_name: str, argument: str) -> int | float:
    argument_type = _REGISTRY[codec_name].argument_type
    if argument_type is not None:
        with contextlib.suppress(ValueError):
            return argument_type(argument)
    raise InputError(
        f"invalid argument {argument!r} for the codec {codec_name}. An example is top_k:0.05+quantize:8+lz4"
    )


def _chain_codecs(codecs: list[Codec]) -> Codec:
    first, *rest = codecs
    return Chain(first, _chain_codecs(rest)) if rest else first


def _pack_levels(levels: np.ndarray, bits: int) -> np.ndarray:
    """Store each of the little-endian uint16 `levels` in `bits` bits."""
    if bits % 8 == 0:
        return levels.astype(f"<u{bits // 8}")
    return np.packbits(np.unpackbits(levels[:, None].view(np.uint8), axis=1, count=bits, bitorder="little"))


def _unpack_levels(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Invert `_pack_levels` for `count` levels."""
    if bits % 8 == 0:
        return packed
    return np.unpackbits(packed, count=count * bits).reshape(count, bits) @ (1 << np.arange(bits))
