"""The validation of a dataset's values. Each error names the file, the line and the field."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, MultiBinary

from covey import InputError
from covey.envs.base.action_mask import ActionMask
from covey.envs.base.rescaling import keep_precision
from dataset_files import (
    ACTION_SPACE,
    compress_column,
    make_rows,
    make_sample_batch,
    read_transitions,
    write_csv,
    write_hdf5,
    write_jsonl,
    write_parquet,
)

MASKED_SPACE = Dict(x=Box(-1, 1, ()), action_mask=MultiBinary(3))
MASKED_OBS = {"x": 0, "action_mask": [1, 1, 0]}
MASKED_ROW = make_rows()[0] | {"obs": MASKED_OBS, "next_obs": MASKED_OBS}


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("obs", [1, 2, 3], r"obs has shape \(3,\), but its space has shape \(2,\)"),
        ("obs", [[1], [2]], r"obs has shape \(2, 1\)"),
        ("obs", [1, [2]], "obs is ragged"),
        ("obs", ["1", 2], "obs contains '1'"),
        ("next_obs", [0, float("nan")], "next_obs is NaN"),
        ("action", 2, r"action is 2.0, outside Discrete\(3, start=-1\)"),
        ("action", 0.5, "action is 0.5, outside"),
        ("action", True, "action contains true"),
        ("reward", [1.0], r"reward has shape \(1,\)"),
        ("reward", 1e39, r"reward is 1e\+39, but must be a finite float32"),
        pytest.param("reward", 10**400, "reward", id="reward-overflow"),
        ("reward", None, "reward contains null"),
        ("terminated", "false", "terminated contains 'false'"),
        ("terminated", 2, "terminated is 2.0, but must be true or false"),
        ("eps_id", None, "eps_id is None"),
    ],
)
def test_row_with_invalid_value_is_rejected(field, value, message):
    rows = make_rows()
    rows[1][field] = value

    with pytest.raises(InputError, match=f"log.jsonl, line 2: {message}"):
        read_transitions(write_jsonl(rows))


def test_row_without_required_column_is_rejected():
    rows = make_rows()
    del rows[1]["reward"]

    with pytest.raises(InputError, match=r"log\.jsonl, line 2: the column rewards or reward is missing"):
        read_transitions(write_jsonl(rows))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"actions": [0, 5]}, "line 2, row 2: actions is 5.0, outside"),
        ({"obs": [[0, 1]]}, "line 2: obs has 1 rows, not 2"),
        ({"obs": compress_column(np.zeros((2, 3)))}, r"line 2, row 1: obs has shape \(3,\)"),
        ({"obs": "BCJNGinvalid"}, "line 2: obs is not a valid compressed RLlib array"),
        ({"obs": compress_column(np.array([["a", "b"]] * 2))}, "line 2: obs .* is not numeric"),
    ],
)
def test_sample_batch_with_invalid_column_is_rejected(overrides, message):
    path = write_jsonl([make_sample_batch(), make_sample_batch(**overrides)])

    with pytest.raises(InputError, match=f"log.jsonl, {message}"):
        read_transitions(path)


def test_observation_without_required_key_is_rejected():
    path = write_jsonl([MASKED_ROW, MASKED_ROW | {"obs": {"action_mask": [1, 1, 1]}}])

    with pytest.raises(InputError, match="line 2: obs/x is missing"):
        read_transitions(path, MASKED_SPACE)


def test_fractional_observation_in_integer_box_is_rejected():
    with pytest.raises(InputError, match=r"line 1: obs is 0\.5, but its space has an integer dtype"):
        read_transitions(write_jsonl(make_rows()), Box(0, 9, (2,), np.int64))


@pytest.mark.parametrize("write", [write_jsonl, write_parquet, write_csv, write_hdf5])
@pytest.mark.parametrize(
    ("dtype", "obs"), [(np.int64, [2**62 + 1, -3]), (np.float64, [1.8e9 + 0.25, 1e-100])]
)
def test_observation_keeps_precision_of_its_space(write, dtype, obs):
    space = keep_precision(Box(-(2**63 - 1), 2**63 - 1, (2,), dtype))

    transitions = read_transitions(write([make_rows()[0] | {"obs": obs, "next_obs": obs}]), space)

    assert transitions.obs.tolist() == [obs]


def test_masked_action_is_rejected():
    mask = ActionMask("observation/action_mask", MASKED_SPACE, ACTION_SPACE)

    with pytest.raises(InputError, match="line 1: action is illegal according to observation/action_mask"):
        read_transitions(write_jsonl([MASKED_ROW]), MASKED_SPACE, mask=mask)


def test_action_outside_box_is_rejected():
    path = write_jsonl(make_rows()[0] | {"action": [action]} for action in (0.1, 0.11))

    with pytest.raises(InputError, match=r"line 2: action is 0\.11, outside Box"):
        read_transitions(path, action_space=Box(-0.1, 0.1, (1,)))


def test_normalized_action_outside_unit_range_is_rejected():
    path = write_jsonl([make_sample_batch(actions=[[1], [1.5]])])

    with pytest.raises(InputError, match=r"row 2: actions is 1\.5, but a normalized action must be within"):
        read_transitions(path, action_space=Box(-2, 2, (1,)), action_units="normalized")
