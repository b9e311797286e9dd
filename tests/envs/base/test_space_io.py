import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from covey.envs.base.space_io import parse_space, space_from_json, space_to_json

SPACES_BY_TEXT = {
    "Dict(a=Tuple([Discrete(3, start=-1), MultiBinary(2)]), b=MultiDiscrete([2, 3]))": Dict(
        a=Tuple([Discrete(3, start=-1), MultiBinary(2)]), b=MultiDiscrete([2, 3])
    ),
    "Box([-1, 0], [1, inf])": Box(np.float32([-1, 0]), np.float32([1, np.inf])),
    "Box(0, 255, (8, 8), uint8)": Box(0, 255, (8, 8), np.uint8),
}


def test_space_json_round_trip_preserves_nested_space():
    partly_bounded_box = Box(np.float32([-2, 3, -np.inf, -np.inf]), np.float32([4, np.inf, 5, np.inf]))
    space = Dict(
        b=Tuple([partly_bounded_box, Discrete(3, start=-1)]),
        a=MultiDiscrete([[2], [3]]),
        image=Box(0, 255, (4, 4, 3), np.uint8),
        bits=MultiBinary([2, 3]),
    )

    text = json.dumps(space_to_json(space))

    assert space_from_json(json.loads(text)) == space


@pytest.mark.parametrize("text", SPACES_BY_TEXT)
def test_parse_space_accepts_python_repr_json_and_instance(text):
    space = SPACES_BY_TEXT[text]
    expected = space_to_json(space)

    for value in (text, str(space), expected, space):
        assert space_to_json(parse_space(value, "observation_space")) == expected
