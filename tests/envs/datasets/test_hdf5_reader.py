import h5py
import numpy as np
import pytest

from covey import InputError
from covey.envs.datasets import hdf5_reader
from covey.envs.datasets.timeouts import TimeLimit
from dataset_envs import ENV_CONSTRUCTORS, collect_random_steps, get_spaces
from dataset_files import assert_matches_env_steps, read_transitions

ROW_COUNT = 12
D4RL_NAMES = ("observations", "actions", "next_observations", "rewards", "terminals", "timeouts")


def write_d4rl_file(**overrides):
    """Write episodes that end with a timeout at row 3, a terminal state at row 5 and a timeout at row 9."""
    rows = np.arange(ROW_COUNT)
    columns = {
        "observations": np.stack([rows, rows], axis=1),
        "actions": rows % 2,
        "rewards": rows[:, None] / 2,
        "terminals": rows == 5,
        "timeouts": np.isin(rows, [3, 9]),
        "infos/qpos": np.zeros((ROW_COUNT + 1, 3)),
        "metadata/algorithm": "SAC",
    }
    with h5py.File("log.hdf5", "w") as file:
        for name, values in (columns | overrides).items():
            if isinstance(values, dict):
                file.create_dataset(name, **values)
            elif values is not None:
                file[name] = values
    return "log.hdf5"


@pytest.mark.parametrize("env_name", ["pendulum", "lake"])
def test_hdf5_with_next_observations_matches_env_steps(env_name):
    env = ENV_CONSTRUCTORS[env_name]()
    env_steps = collect_random_steps(env)
    path = write_d4rl_file(**dict(zip(D4RL_NAMES, zip(*env_steps))))

    assert_matches_env_steps(read_transitions(path, *get_spaces(env)), env_steps, *get_spaces(env))


@pytest.mark.parametrize("batch_rows", [1, 2, 3, 5, 100])
@pytest.mark.parametrize("overrides", [{}, {"timeouts": None}])
def test_hdf5_without_next_observations_never_links_two_episodes(monkeypatch, batch_rows, overrides):
    monkeypatch.setattr(hdf5_reader, "_MAX_BATCH_ROWS", batch_rows)

    transitions = read_transitions(write_d4rl_file(**overrides), time_limit=TimeLimit(4))

    rows = transitions.obs[:, 0]
    assert rows.tolist() == [0, 1, 2, 4, 5, 6, 7, 8, 10]
    assert transitions.next_obs[:, 0].tolist() == [1, 2, 3, 5, 5, 7, 8, 9, 11]
    assert transitions.reward.tolist() == (rows / 2).tolist()
    assert rows[transitions.terminated].tolist() == [5]
    assert rows[transitions.truncated].tolist() == [2, 8, 10]


@pytest.mark.parametrize("batch_rows", [2, 3, 100])
def test_hdf5_change_of_episode_id_is_truncation(monkeypatch, batch_rows):
    monkeypatch.setattr(hdf5_reader, "_MAX_BATCH_ROWS", batch_rows)
    path = write_d4rl_file(timeouts=None, episode=[b"a"] * 4 + [b"b"] * 2 + [b"c"] * 6)

    transitions = read_transitions(path)

    assert transitions.obs[:, 0].tolist() == [0, 1, 2, 4, 5, 6, 7, 8, 9, 10]
    assert transitions.obs[transitions.truncated, 0].tolist() == [2, 10]


def test_hdf5_cyclic_group_is_rejected():
    with h5py.File(write_d4rl_file(observations=None), "a") as file:
        group = file.create_group("observations")
        group["self"] = group

    with pytest.raises(InputError, match="occurs more than once"):
        read_transitions("log.hdf5")


def test_hdf5_without_timeouts_or_next_observations_needs_time_limit():
    with pytest.raises(InputError, match="Set data_time_limit"):
        read_transitions(write_d4rl_file(timeouts=None), time_limit=TimeLimit(None, is_confirmed=False))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"actions": h5py.ExternalLink("other.hdf5", "actions")}, "actions is a link"),
        ({"actions": h5py.SoftLink("/terminals")}, "actions is a link"),
        ({"actions": {"shape": ROW_COUNT, "dtype": "u1", "external": "other.bin"}}, "stored in another file"),
        ({"actions": np.zeros(5)}, r"actions has shape \(5,\), but must have the 12 rows"),
        ({"observations": {"shape": (ROW_COUNT, 10**10), "dtype": "f4"}}, "values in each row"),
        (dict.fromkeys(D4RL_NAMES, {"shape": 10**12, "dtype": "f4", "chunks": True}), "never written"),  # noqa: RUF024
        ({"actions": {"shape": ROW_COUNT, "dtype": "f4", "maxshape": (None,), "chunks": (2**29,)}}, "chunks"),
        ({"rewards": np.where(np.arange(ROW_COUNT) == 6, np.nan, 0)}, "row 7: rewards is NaN"),
    ],
)
def test_hdf5_invalid_file_is_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        read_transitions(write_d4rl_file(**overrides))


def test_hdf5_terminals_at_shorter_time_limit_than_env_are_rejected():
    path = write_d4rl_file(terminals=np.arange(ROW_COUNT) % 4 == 3, timeouts=None)

    with pytest.raises(InputError, match=r"row 4: .* 3 longest episodes\. Set data_time_limit"):
        read_transitions(path, time_limit=TimeLimit(10, is_confirmed=False))
    transitions = read_transitions(path, time_limit=TimeLimit(4))
    assert not transitions.terminated.any()
    assert transitions.obs[transitions.truncated, 0].tolist() == [2, 6, 10]


def test_hdf5_dones_beside_terminals_need_no_time_limit():
    path = write_d4rl_file(dones=np.isin(np.arange(ROW_COUNT), [3, 5, 9]), timeouts=None)

    transitions = read_transitions(path, time_limit=TimeLimit(None, is_confirmed=False))

    assert transitions.obs[:, 0].tolist() == [0, 1, 2, 4, 5, 6, 7, 8, 10]


def test_hdf5_step_count_restarts_at_new_episode_id():
    path = write_d4rl_file(terminals=np.zeros(ROW_COUNT), timeouts=None, episode=[0] * 3 + [1] * 9)

    transitions = read_transitions(path, time_limit=TimeLimit(9))

    assert transitions.obs[:, 0].tolist() == [0, 1, 3, 4, 5, 6, 7, 8, 9, 10]
