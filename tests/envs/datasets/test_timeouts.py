"""A timeout is a truncation, however a log records it."""

import itertools
import json

import numpy as np
import pytest

from covey import InputError
from covey.envs.datasets.timeouts import TimeLimit
from dataset_files import read_transitions, write_csv, write_hdf5, write_jsonl, write_parquet

UNKNOWN_LIMIT = TimeLimit(None, is_confirmed=False)
ENV_LIMIT = TimeLimit(5, is_confirmed=False)
KEY = "TimeLimit.truncated"

# The columns of a step, given whether it is terminal and whether it is a timeout.
END_ENCODINGS = {
    "dones_and_timeouts": lambda end, timeout: {"dones": end or timeout, "timeouts": timeout},
    "terminals_and_timeouts": lambda end, timeout: {"terminals": end, "timeouts": timeout},
    "terminals_that_include_timeouts": lambda end, timeout: {
        "terminals": end or timeout,
        "timeouts": timeout,
    },
    "terminated_and_done": lambda end, timeout: {"terminated": end, "done": end or timeout},
    "info": lambda end, timeout: {
        "done": end or timeout,
        "infos": {"x": 1} | ({KEY: True} if timeout else {}),
    },
    "singular_names": lambda end, timeout: {"termination": end, "truncation": timeout},
    "prefixed_names": lambda end, timeout: {"is_done": end or timeout, "is_truncated": timeout},
    "timed_out": lambda end, timeout: {"done": end or timeout, "timed_out": timeout},
    "generic_info_key": lambda end, timeout: {"done": end or timeout, "info": {"time_outs": timeout}},
    "flattened_generic_info_key": lambda end, timeout: {"done": end or timeout, "info/truncated": timeout},
    "flattened_info": lambda end, timeout: {"done": end or timeout, f"info/{KEY}": timeout},
}


def make_episodes(lengths, **constant_columns):
    """Return the rows of consecutive episodes, with `dones` at the end of each."""
    return [
        {
            "obs": [episode, t],
            "new_obs": [episode, t + 1],
            "actions": 0,
            "rewards": 1.0,
            "dones": t == length - 1,
        }
        | constant_columns
        for episode, length in enumerate(lengths)
        for t in range(length)
    ]


def add_episode_ids(rows):
    return [row | {"eps_id": row["obs"][0]} for row in rows]


def read_ends(path, time_limit):
    """Return the indices of the terminated rows and of the truncated rows."""
    transitions = read_transitions(path, time_limit=time_limit)
    return np.flatnonzero(transitions.terminated).tolist(), np.flatnonzero(transitions.truncated).tolist()


@pytest.mark.parametrize("write", [write_jsonl, write_parquet, write_csv, write_hdf5])
@pytest.mark.parametrize("encoding", END_ENCODINGS)
def test_marked_timeout_is_truncation(write, encoding):
    rows = make_episodes([3, 3, 2])
    for index, row in enumerate(rows):
        is_done = row.pop("dones")
        row |= END_ENCODINGS[encoding](is_done and index != 5, index == 5)

    assert read_ends(write(rows), UNKNOWN_LIMIT) == ([2, 7], [5])


@pytest.mark.parametrize("write", [write_jsonl, write_parquet, write_csv, write_hdf5])
@pytest.mark.parametrize(
    "columns", [{"info": {"timeout": 30}}, {"info": {"truncated": True}, "truncated": False}]
)
def test_info_key_with_another_meaning_is_ignored(write, columns):
    assert read_ends(write(make_episodes([2, 3], **columns)), ENV_LIMIT) == ([1, 4], [])


@pytest.mark.parametrize("encode_info", [dict, json.dumps, repr])
def test_info_of_sample_batch_separates_ends_at_time_limit(encode_info):
    rows = make_episodes([5, 5], infos=encode_info({}))
    rows[4]["infos"] = encode_info({KEY: False})
    rows[9]["infos"] = encode_info({KEY: True})
    sample_batch = {name: [row[name] for row in rows] for name in rows[0]}

    assert read_ends(write_jsonl([sample_batch]), ENV_LIMIT) == ([4], [9])


@pytest.mark.parametrize("write", [write_jsonl, write_parquet, write_csv, write_hdf5])
def test_done_at_time_limit_is_truncation(write):
    assert read_ends(write(make_episodes([5, 3, 5])), ENV_LIMIT) == ([7], [4, 12])


@pytest.mark.parametrize("seed", range(5))
def test_interleaved_episodes_are_counted_across_files(seed):
    rng = np.random.default_rng(seed)
    lengths = [5, *rng.integers(1, 6, 8).tolist()]
    rows = sorted(add_episode_ids(make_episodes(lengths)), key=lambda row: row["obs"][1] + rng.random())
    for index, file_rows in enumerate(np.array_split(rows, 4)):
        write_jsonl(file_rows, f"logs/{index}.jsonl")

    transitions = read_transitions("logs", time_limit=ENV_LIMIT)

    assert transitions.truncated.tolist() == [row["new_obs"][1] == 5 for row in rows]
    assert transitions.terminated.tolist() == [row["dones"] and row["new_obs"][1] < 5 for row in rows]


def test_rllib_step_index_finds_timeout_of_incomplete_episode():
    rows = [row | {"t": row["obs"][1]} for row in make_episodes([5], unroll_id=0)]

    assert read_ends(write_jsonl(rows[3:]), ENV_LIMIT) == ([], [1])


@pytest.mark.parametrize(
    ("rows", "time_limit", "message"),
    [
        (make_episodes([4, 2, 4]), UNKNOWN_LIMIT, "line 4: .* the length of the 2 longest episodes"),
        (make_episodes([4, 2, 4]), ENV_LIMIT, "line 4: .* the length of the 2 longest episodes"),
        (make_episodes([4]), UNKNOWN_LIMIT, "no other episode exceeds"),
        (make_episodes([4, 2], unroll_id=0), UNKNOWN_LIMIT, "no other episode exceeds"),
        (make_episodes([2, 4, 2]), UNKNOWN_LIMIT, "line 6: .* no other episode exceeds"),
        (make_episodes([5, 7]), ENV_LIMIT, "line 12: .* exceeds the env's time limit of 5"),
        (make_episodes([5, 7]), TimeLimit(5), "line 12: .* exceeds data_time_limit of 5"),
        (make_episodes([3, 5])[::-1], ENV_LIMIT, "lengths are unknown"),
    ],
)
def test_ambiguous_done_is_rejected_until_time_limit_is_set(rows, time_limit, message):
    path = write_jsonl(rows)

    with pytest.raises(InputError, match=f"{message}.*data_time_limit"):
        read_ends(path, time_limit)
    assert read_ends(path, TimeLimit(0)) == ([index for index, row in enumerate(rows) if row["dones"]], [])


def test_dones_of_varied_lengths_below_time_limit_are_terminal():
    assert read_ends(write_jsonl(make_episodes([2, 4, 2])), ENV_LIMIT) == ([1, 5, 7], [])


def make_autoreset_rows(env_count):
    """Return the interleaved rows of envs whose `new_obs` at an episode's end is from after the reset."""
    rows = make_episodes([5, 3, 5, 2])
    for row, following_row in itertools.pairwise(rows):
        row |= {"new_obs": following_row["obs"], "timeouts": row["obs"][1] == 4}
    return [
        row | {name: [row[name][0] + env / 8, row[name][1]] for name in ("obs", "new_obs")}
        for row in rows[:-1]
        for env in range(env_count)
    ]


@pytest.mark.parametrize("write", [write_jsonl, write_parquet, write_csv, write_hdf5])
@pytest.mark.parametrize("env_count", [1, 3])
def test_next_obs_from_after_reset_is_rejected(write, env_count):
    with pytest.raises(InputError, match=r"(line|row) \d+: .* includes automatic resets"):
        read_ends(write(make_autoreset_rows(env_count)), ENV_LIMIT)


def test_next_obs_from_after_reset_is_rejected_at_inferred_timeout():
    rows = [{name: row[name] for name in row if name != "timeouts"} for row in make_autoreset_rows(1)]

    with pytest.raises(InputError, match=r"line 5: .* includes automatic resets"):
        read_ends(write_jsonl(rows), ENV_LIMIT)


def test_timeout_in_start_state_that_ordinary_steps_reach_is_accepted():
    rows = make_episodes([4, 4, 4])
    for row in rows:
        t = row["obs"][1]
        row |= {"obs": [0, t % 2], "new_obs": [0, (t + 1) % 2]}

    assert read_ends(write_jsonl(rows), TimeLimit(4)) == ([], [3, 7, 11])


def test_version_1_ignores_timeouts_column():
    transitions = read_transitions(write_jsonl(make_episodes([1], timeouts=True)), version="v1")

    assert transitions.terminated.tolist() == [True]
