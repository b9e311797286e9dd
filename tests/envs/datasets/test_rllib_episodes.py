"""RLlib's episodes. `write_episodes_with_rllib.py` wrote the files in `rllib_episodes/`."""

import json
import pickle
from pathlib import Path

import msgpack
import numpy as np
import pytest

from covey import InputError
from dataset_envs import ENV_CONSTRUCTORS, get_spaces
from dataset_files import assert_matches_env_steps, read_transitions, write_parquet

EPISODES_DIRECTORY = Path(__file__).parent / "rllib_episodes"
MKDIR_PICKLE = b"cos\nmkdir\n(S'side_effect'\ntR."


def encode_array(array):
    """Encode an array as msgpack-numpy does."""
    return {
        b"nd": True,
        b"type": array.dtype.str,
        b"kind": b"",
        b"shape": array.shape,
        b"data": array.tobytes(),
    }


def write_episode(is_finalized=False, **overrides):
    """Write a truncated fragment of two steps, after one step of lookback."""
    arrays = {
        "observations": np.arange(8.0).reshape(4, 2),
        "actions": np.array([1, -1, 0]),
        "rewards": np.ones(3),
    }
    state = {"id_": "a", "is_terminated": False, "is_truncated": True}
    for key, array in arrays.items():
        data = array if is_finalized else list(array)
        state[key] = {"data": data, "lookback": 1, "finalized": is_finalized}
    return write_parquet([{"item": msgpack.packb(state | overrides, default=encode_array)}])


@pytest.mark.parametrize("is_finalized", [False, True])
def test_episode_fragment_excludes_lookback(is_finalized):
    transitions = read_transitions(write_episode(is_finalized))

    assert transitions.obs.tolist() == [[2, 3], [4, 5]]
    assert transitions.next_obs.tolist() == [[4, 5], [6, 7]]
    assert transitions.action.tolist() == [0, 1]
    assert transitions.truncated.tolist() == [False, True]


def test_episode_with_timeout_in_info_is_not_terminated():
    infos = {"data": [{}, {}, {"TimeLimit.truncated": True}], "lookback": 0}

    transitions = read_transitions(write_episode(infos=infos, is_terminated=True, is_truncated=False))

    assert not transitions.terminated.any()
    assert transitions.truncated.tolist() == [False, True]


def test_episode_with_pickle_runs_no_code():
    pickled = {b"nd": True, b"type": [["", "|O"]], b"kind": b"O", b"shape": [1], b"data": MKDIR_PICKLE}
    buffer = {"data": [pickled] * 3, "lookback": 0}

    assert len(read_transitions(write_episode(infos=buffer)).reward) == 2
    with pytest.raises(InputError, match="row 1, step 0: obs contains 'a non-numeric array'"):
        read_transitions(write_episode(observations=buffer))
    assert not Path("side_effect").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({}), "it lacks observations"),
        (msgpack.packb({"agent_episodes": []}), "Only single-agent episodes"),
        (b"\x81\xa7rewards\xdd\x7f\xff\xff\xff", "exceeds max_array_len"),
    ],
)
def test_invalid_episode_is_rejected(content, message):
    with pytest.raises(InputError, match=f"row 1: item is not a valid RLlib episode: .*{message}"):
        read_transitions(write_parquet([{"item": content}]))


@pytest.mark.parametrize("env_name", ["pendulum", "lake", "nested"])
def test_episodes_that_rllib_wrote_match_env_steps(env_name):
    spaces = get_spaces(ENV_CONSTRUCTORS[env_name]())
    env_steps = json.loads((EPISODES_DIRECTORY / "truth.json").read_text())[env_name]

    transitions = read_transitions(EPISODES_DIRECTORY / env_name, *spaces, action_units="normalized")

    assert_matches_env_steps(transitions, env_steps, *spaces)


def test_episodes_with_bounded_actions_need_action_units():
    with pytest.raises(InputError, match="Set data_actions"):
        read_transitions(EPISODES_DIRECTORY / "pendulum", *get_spaces(ENV_CONSTRUCTORS["pendulum"]()))
