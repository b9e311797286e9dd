from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from covey import InputError
from covey.envs.datasets import DatasetReader
from dataset_envs import ENV_CONSTRUCTORS, collect_random_steps, get_spaces, to_json_value
from dataset_files import (
    ACTION_SPACE,
    OBSERVATION_SPACE,
    STEP_FIELDS,
    assert_matches_env_steps,
    make_rows,
    read_transitions,
    write_file,
    write_jsonl,
    write_parquet,
)


def to_struct(value):
    """Convert each tuple to a dict by index, since the elements of an Arrow list have one type."""
    if isinstance(value, tuple):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        return {str(key): to_struct(child) for key, child in value.items()}
    return to_json_value(value)


@pytest.mark.parametrize("env_name", ENV_CONSTRUCTORS)
def test_parquet_rows_match_env_steps(env_name):
    env = ENV_CONSTRUCTORS[env_name]()
    env_steps = collect_random_steps(env)
    path = write_parquet([to_struct(dict(zip(STEP_FIELDS, step))) for step in env_steps])

    transitions = read_transitions(path, *get_spaces(env))

    assert_matches_env_steps(transitions, env_steps, *get_spaces(env))


def test_parquet_partition_columns_are_read_from_directory_names():
    rows = make_rows()
    for t, row in enumerate(rows):
        row |= {"eps_id": f"a b{t // 2}", "truncated": t == 1, "action": t % 2}
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_to_dataset(table, "dataset", partition_cols=["eps_id", "action", "truncated"])

    batches = DatasetReader("dataset").read_batches((OBSERVATION_SPACE, ACTION_SPACE))

    assert [batch.episode_ids for batch in batches] == [["a b0"], ["a b0"], ["a b1"]]
    np.testing.assert_equal(read_transitions("dataset"), read_transitions(write_jsonl(rows)))


def test_parquet_null_error_names_row():
    rows = make_rows()
    rows[1]["obs"] = [1, None]

    with pytest.raises(InputError, match=r"log.parquet, row 2: obs contains null"):
        read_transitions(write_parquet(rows))


def test_parquet_truncated_file_is_rejected():
    content = Path(write_parquet(make_rows())).read_bytes()

    with pytest.raises(InputError, match=r"cannot read .*truncated.parquet"):
        read_transitions(write_file(content[:-9], "truncated.parquet"))
