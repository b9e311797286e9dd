from collections import deque

import numpy as np
import pytest

from covey.core import serialization


def test_round_trip_preserves_values_and_types_of_plain_data():
    value = {
        1: [None, True, 2**100, float("inf"), "é", b"\0", b"", (1, [2]), {3}, deque([4], 2)],
        "1": [np.float32(1), np.bool_(True), np.zeros((0, 2)), np.array(7), np.arange(6).reshape(2, 3).T],
        ("array", 0): {"dict": {"tuple": 1}},  # keys that equal type tags
    }
    assert repr(serialization.loads(serialization.dumps(value))) == repr(value)


def test_round_trip_preserves_generator_state():
    generator = np.random.default_rng(0)
    restored = serialization.loads(serialization.dumps(generator))
    assert restored.random() == generator.random()


def test_dumps_unsupported_type_error_names_its_path():
    with pytest.raises(TypeError, match=r"/a/0 is a \w*function"):
        serialization.dumps({"a": [print]})
