"""Writing small dataset files, and reading them back with `DatasetReader`."""

import base64
import json
import pickle
from pathlib import Path

import h5py
import lz4.frame
import numpy as np
import pandas
import pyarrow.parquet
from gymnasium.spaces import Box, Discrete

from covey.core.pytree import tree_concatenate
from covey.envs.base.action_transform import ActionTransform
from covey.envs.base.spaces import SpaceLayout
from covey.envs.datasets import DatasetReader

# The spaces of `make_rows` and `make_sample_batch`.
OBSERVATION_SPACE = Box(-9, 9, (2,))
ACTION_SPACE = Discrete(3, start=-1)

STEP_FIELDS = ("obs", "action", "next_obs", "reward", "terminated", "truncated")


def make_rows(row_count=3):
    """Return consecutive transitions of an unfinished episode."""
    constant_fields = {"action": 1, "reward": 1.0, "terminated": False, "truncated": False}
    return [{"obs": [float(t), 0.5], "next_obs": [t + 1.0, 0.5], **constant_fields} for t in range(row_count)]


def make_sample_batch(**overrides):
    """Return an RLlib sample batch of two transitions."""
    return {
        "type": "SampleBatch",
        "obs": [[0, 1], [1, 2]],
        "new_obs": [[1, 2], [2, 3]],
        "actions": [0, 1],
        "rewards": [1.0, 2.0],
        "dones": [False, True],
        **overrides,
    }


def compress_column(values, protocol=5):
    """Encode `values` as RLlib does a compressed column."""
    return base64.b64encode(lz4.frame.compress(pickle.dumps(values, protocol))).decode()


def format_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write_file(content, path="log.jsonl"):
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_jsonl(records, path="log.jsonl"):
    return write_file(format_jsonl(records), path)


def write_parquet(rows, path="log.parquet"):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def write_csv(rows, path="log.csv"):
    pandas.DataFrame(rows).to_csv(path)
    return path


def write_hdf5(rows, path="log.hdf5"):
    """Write a dataset for each key, and for each key of a dict. A row that lacks the latter gets a zero."""
    columns = pandas.json_normalize(rows, sep="/")
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            file[name] = values.fillna(False).tolist()
    return path


def read_transitions(
    path,
    observation_space=OBSERVATION_SPACE,
    action_space=ACTION_SPACE,
    action_units="auto",
    mask=None,
    **reader_options,
):
    batches = DatasetReader(str(path), action_units, **reader_options).read_batches(
        (observation_space, action_space), mask
    )
    return tree_concatenate([batch.transitions for batch in batches])


def assert_matches_env_steps(transitions, env_steps, observation_space, action_space):
    """Compare with `env_steps`, which has each step's `STEP_FIELDS` as the env received or returned them."""
    expected_columns = dict(zip(STEP_FIELDS, zip(*env_steps)))
    for field in ("reward", "terminated", "truncated"):
        actual = getattr(transitions, field)
        np.testing.assert_array_equal(actual, np.array(expected_columns[field], actual.dtype), strict=True)

    for field in ("obs", "next_obs"):
        for leaf in SpaceLayout(observation_space, "observation").leaves:
            expected = np.array([leaf.extract(row) for row in expected_columns[field]], leaf.dtype)
            np.testing.assert_array_equal(leaf.extract(getattr(transitions, field)), expected, strict=True)

    action_transform = ActionTransform(action_space)
    env_actions = action_transform(transitions.action)
    for leaf in action_transform.layout.leaves:
        expected = np.array([leaf.extract(row) for row in expected_columns["action"]], leaf.dtype)
        np.testing.assert_equal(leaf.extract(env_actions).shape, expected.shape)
        np.testing.assert_allclose(leaf.extract(env_actions), expected, atol=1e-6, rtol=0)
