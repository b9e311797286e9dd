import re

import jax
import numpy as np
import pytest

from covey import InputError
from covey.core.pytree import tree_nbytes
from covey.distributed.compression.codecs import parse_codec

CODEC_SPECS = [
    "identity",
    "lz4",
    "bfloat16",
    "bfloat16+lz4",
    "quantize:1",
    "quantize:3",
    "quantize",
    "quantize:11",
    "quantize:16+lz4",
    "top_k:0.3",
    "top_k:0.5+quantize:4+lz4",
]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def get_initial_params(codec):
    return codec.get_params(codec.init_state())


def fit_params(codec, arrays, rng):
    """Return the codec's params after it has received one round of `arrays`."""
    messages = [codec.encode(array, get_initial_params(codec), rng) for array in arrays]
    return codec.get_params(codec.update_state(codec.init_state(), messages))


def sample_arrays(rng, count, shape, scale):
    return [np.asarray(rng.normal(scale, scale, shape), np.float32) for _ in range(count)]


@pytest.mark.parametrize("spec", CODEC_SPECS)
def test_decode_of_several_messages_equals_sum_of_separate_decodings(spec, rng):
    codec = parse_codec(spec)
    for _ in range(40):
        shape = tuple(rng.integers(1, 7, size=rng.integers(4)))
        scale = 10 ** rng.uniform(-6, 6)
        arrays = sample_arrays(rng, rng.integers(1, 16), shape, scale)
        for params in (get_initial_params(codec), fit_params(codec, arrays[:3], rng)):
            messages = [codec.encode(array, params, rng) for array in arrays]
            total = codec.decode(messages, params)
            expected = np.sum([codec.decode([message], params) for message in messages], axis=0, dtype=float)
            assert total.dtype == np.float32
            assert total.shape == shape
            np.testing.assert_allclose(total, expected, atol=3e-5 * scale)


@pytest.mark.parametrize("spec", CODEC_SPECS)
@pytest.mark.parametrize(
    "array",
    [
        pytest.param(np.zeros((0, 3), np.float32), id="empty"),
        pytest.param(np.zeros(4, np.float32), id="zeros"),
        pytest.param(np.full((2, 3), -2.5, np.float32), id="constant"),
        pytest.param(np.array(7, np.float32), id="scalar"),
    ],
)
def test_decode_constant_or_empty_array_is_exact(spec, array, rng):
    codec = parse_codec(re.sub(r"top_k:[\d.]+", "top_k:1", spec))
    with np.errstate(all="raise"):
        for params in (get_initial_params(codec), fit_params(codec, [array], rng)):
            message = codec.encode(array, params, rng)
            np.testing.assert_array_equal(codec.decode([message, message], params), 2 * array, strict=True)


def test_quantize_sum_of_many_messages_does_not_overflow(rng):
    codec = parse_codec("quantize:16")
    array = np.float32([0, 1])
    params = fit_params(codec, [array], rng)
    messages = [codec.encode(array, params, rng)] * 70_000
    assert codec.decode(messages, params) == pytest.approx([0, 70_000], abs=2)


@pytest.mark.parametrize("bits", [1, 2, 5, 8, 16])
def test_quantize_is_unbiased_within_range_and_clips_outside(bits):
    codec = parse_codec(f"quantize:{bits}")
    rng = np.random.default_rng(bits)
    params = np.float32([-1, 3])
    step_size = 4 / (2**bits - 1)
    values = np.float32([*rng.uniform(-1, 3, 20), -1, 3, -9, 9])
    sample_count = 20_000
    max_standard_error = step_size / 2 / sample_count**0.5

    message = codec.encode(np.tile(values, (sample_count, 1)), params, rng)
    errors = codec.decode([message], params).astype(float) - values.clip(-1, 3)

    assert np.abs(errors).max() <= step_size * 1.01
    assert np.abs(errors.mean(axis=0)).max() < 4 * max_standard_error
    assert message.values.nbytes == values.size * sample_count * bits / 8


def test_quantize_range_grows_immediately_and_shrinks_gradually(rng):
    codec = parse_codec("quantize")
    state = codec.init_state()
    upper_bounds = []
    for magnitude in [1, 1000, *[1] * 50]:
        message = codec.encode(np.float32([-magnitude, magnitude]), codec.get_params(state), rng)
        state = codec.update_state(state, [message])
        upper_bounds.append(codec.get_params(state)[1])
    assert upper_bounds[:2] == [1.5, 1500]
    assert upper_bounds[-1] == pytest.approx(1.5, rel=0.01)


def test_top_k_keeps_largest_magnitudes():
    codec = parse_codec("top_k:0.4")
    message = codec.encode(np.float32([1, -5, 2, 4, 0]), None, None)
    assert codec.decode([message], None).tolist() == [0, -5, 0, 4, 0]
    assert tree_nbytes(message) == 2 * (4 + 1)  # a float32 value and a uint8 index for each entry


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.int32, bool])
def test_lz4_non_contiguous_array_round_trips_exactly(dtype, rng):
    codec = parse_codec("lz4")
    array = rng.integers(2, size=(6, 5, 4)).astype(dtype).T[::2]
    message = jax.tree.map(np.copy, codec.encode(array, None, None))
    np.testing.assert_array_equal(codec.decode([message], None), array, strict=True)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("quantise", "Did you mean 'quantize'"),
        ("quantize:17", "bits for quantize must be from 1 to 16, not 17"),
        ("quantize:half", "invalid argument 'half'"),
        ("lz4:3", "invalid argument '3'"),
        ("top_k:100", "at most 1, not 100"),
        ("top_k:nan", "at most 1, not nan"),
        ("lz4+bfloat16", "out of order"),
        ("", "unknown codec ''"),
    ],
)
def test_parse_codec_invalid_spec_raises(spec, message):
    with pytest.raises(InputError, match=message):
        parse_codec(spec)
