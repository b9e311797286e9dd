"""RLlib's datasets and column layouts. `write_with_rllib.py` wrote the files in `rllib/`."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from covey import InputError
from dataset_envs import ENV_CONSTRUCTORS, NestedSpacesEnv, collect_random_steps, get_spaces, to_json_value
from dataset_files import (
    assert_matches_env_steps,
    compress_column,
    make_sample_batch,
    read_transitions,
    write_csv,
    write_hdf5,
    write_jsonl,
    write_parquet,
)

RLLIB_DIRECTORY = Path(__file__).parent / "rllib"
GROUND_TRUTH = json.loads((RLLIB_DIRECTORY / "truth.json").read_text())
TUPLE_SPACE = Tuple([Discrete(5), Discrete(5)])
TORQUE_SPACE = Box(-2, 2, (1,))


@pytest.mark.parametrize("name", GROUND_TRUTH)
def test_rllib_dataset_matches_env_steps(name):
    spaces = get_spaces(ENV_CONSTRUCTORS[GROUND_TRUTH[name]["env"]]())

    transitions = read_transitions(RLLIB_DIRECTORY / name, *spaces, action_units="normalized")

    assert_matches_env_steps(transitions, GROUND_TRUTH[name]["steps"], *spaces)


def test_rllib_actions_with_ambiguous_units_are_rejected():
    spaces = get_spaces(ENV_CONSTRUCTORS["pendulum"]())

    with pytest.raises(InputError, match=r"00.json, line 1, row 1: actions comes from.*data_actions"):
        read_transitions(RLLIB_DIRECTORY / "pendulum", *spaces)


def test_rllib_actions_in_unit_box_are_clipped():
    observation_space = ENV_CONSTRUCTORS["pendulum"]().observation_space

    transitions = read_transitions(RLLIB_DIRECTORY / "pendulum", observation_space, Box(-1, 1, (1,)))

    assert transitions.action.max() <= 1


def test_flattened_observations_with_one_hot_leaves_are_unflattened():
    env = NestedSpacesEnv()
    env_steps = collect_random_steps(env)
    obs, actions, next_obs, rewards, terminated, truncated = zip(*env_steps)
    subspaces = dict(env.observation_space.items())
    subspaces["arm"] = Dict(sorted(subspaces["arm"].items()))
    sorted_space = Dict(sorted(subspaces.items()))

    def compress_flattened(observations):
        return compress_column(
            np.array([gymnasium.spaces.flatten(sorted_space, row) for row in observations])
        )

    sample_batch = {
        "obs": compress_flattened(obs),
        "new_obs": compress_flattened(next_obs),
        "actions": to_json_value(actions),
        "rewards": rewards,
        "terminateds": to_json_value(terminated),
        "truncateds": truncated,
    }

    transitions = read_transitions(write_jsonl([sample_batch]), *get_spaces(env))

    assert_matches_env_steps(transitions, env_steps, *get_spaces(env))


def test_square_tuple_column_uses_layout_of_previous_batch():
    square_batch = make_sample_batch(actions=[[0, 1], [2, 3]])
    longer_batch = {
        name: column if name == "type" else [*column, column[0]] for name, column in square_batch.items()
    }

    transitions = read_transitions(write_jsonl([longer_batch, square_batch]), action_space=TUPLE_SPACE)

    assert transitions.action[0].tolist() == [0, 2, 0, 0, 2]


def test_square_tuple_column_in_first_batch_is_rejected():
    path = write_jsonl([make_sample_batch(actions=[[0, 1], [2, 3]])])

    with pytest.raises(InputError, match="ambiguous 2×2 layout"):
        read_transitions(path, action_space=TUPLE_SPACE)


def test_done_with_truncation_is_not_terminated():
    path = write_jsonl([make_sample_batch(dones=[False, True], truncateds=[False, True])])

    assert not read_transitions(path).terminated.any()


@pytest.mark.parametrize("write", [write_jsonl, write_parquet, write_csv, write_hdf5])
@pytest.mark.parametrize("marker", ["action_prob", "unroll_id"])
def test_rllib_rows_without_distribution_need_action_units(write, marker):
    path = write([{"obs": [0, 1], "new_obs": [1, 2], "actions": [0.5], "rewards": 1, "dones": 0, marker: 1}])

    with pytest.raises(InputError, match="Set data_actions"):
        read_transitions(path, action_space=TORQUE_SPACE)
    assert read_transitions(path, action_space=TORQUE_SPACE, action_units="normalized").action == 0.5
    assert read_transitions(path, action_space=TORQUE_SPACE, action_units="env").action == 0.25


def test_sample_batch_without_policy_columns_needs_action_units():
    with pytest.raises(InputError, match="Set data_actions"):
        read_transitions(write_jsonl([make_sample_batch(actions=[[0], [1]])]), action_space=TORQUE_SPACE)


def test_normalized_integer_actions_are_offset_by_lower_bound():
    path = write_jsonl([make_sample_batch(actions=[[0], [2]])])
    space = Box(-2, 2, (1,), np.int64)

    with pytest.raises(InputError, match="Set data_actions"):
        read_transitions(path, action_space=space)
    assert read_transitions(path, action_space=space, action_units="normalized").action.tolist() == [
        [-1],
        [0],
    ]
