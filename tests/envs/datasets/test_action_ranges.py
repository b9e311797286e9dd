"""Actions that look normalized are never assumed to be in the env's units."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from covey import InputError
from dataset_files import make_rows, read_transitions, write_jsonl

TORQUE_SPACE = Box(-2, 2, (1,))


def write_actions(peak, row_count=100):
    actions = np.linspace(-peak, peak, row_count).tolist()
    return write_jsonl([row | {"action": [action]} for row, action in zip(make_rows(row_count), actions)])


def test_actions_that_fill_unit_range_of_wider_space_need_data_actions():
    with pytest.raises(InputError, match=r"all 100 values of action are within ±1.* Set data_actions"):
        read_transitions(write_actions(1.0), action_space=TORQUE_SPACE)


@pytest.mark.parametrize(
    ("peak", "row_count", "options", "expected_peak"),
    [
        (1.0, 100, {"action_units": "normalized"}, 1.0),
        (1.0, 100, {"action_units": "env"}, 0.5),
        (1.0, 100, {"version": "v1"}, 0.5),
        (1.0, 100, {"action_space": Box(-1, 1, (1,))}, 1.0),
        (1.0, 5, {}, 0.5),
        (1.5, 100, {}, 0.75),
        (0.5, 100, {}, 0.25),
    ],
)
def test_unambiguous_actions_are_scaled_to_policy_range(peak, row_count, options, expected_peak):
    transitions = read_transitions(write_actions(peak, row_count), **{"action_space": TORQUE_SPACE} | options)

    assert transitions.action.max() == expected_peak
