"""A data frame with a column for each component reads the same from Parquet as from CSV."""

import numpy as np
import pandas
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from covey import InputError
from covey.envs.base.rescaling import keep_precision
from dataset_files import read_transitions

TIMESTAMPS = 1.8e9 + np.arange(3) / 8


def write_frame(suffix, observation_columns):
    columns = {"Action": [0, 1], "Reward": [0.5, 2], "done": True, "info.TimeLimit.truncated": [True, None]}
    for name, values in observation_columns.items():
        columns |= {f"obs{name}": list(values[:-1]), f"next_obs{name}": list(values[1:])}
    getattr(pandas.DataFrame(columns), f"to_{suffix}")(f"log.{suffix}")
    return f"log.{suffix}"


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_numbered_columns_keep_float64_timestamps(suffix):
    path = write_frame(suffix, {"_1": [7, 8, 9], "_0": TIMESTAMPS})

    transitions = read_transitions(path, keep_precision(Box(0, np.inf, (2,), np.float64)))

    assert transitions.next_obs.tolist() == [[TIMESTAMPS[1], 8], [TIMESTAMPS[2], 9]]
    assert transitions.reward.tolist() == [0.5, 2]
    assert transitions.truncated.tolist() == [True, False]
    assert transitions.terminated.tolist() == [False, True]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_columns_by_key_form_dict_observation(suffix):
    path = write_frame(suffix, {".arm": [[1, 2], [3, 4], [5, 6]], ".gear": [0, 1, 2], ".load.0": [7, 8, 9]})

    obs = read_transitions(path, Dict(arm=Box(0, 9, (2,)), gear=Discrete(3), load=Box(0, 9, (1,)))).obs

    assert obs["arm"].tolist() == [[1, 2], [3, 4]]
    assert obs["gear"].tolist() == [0, 1]
    assert obs["load"].tolist() == [[7], [8]]


def test_null_component_in_parquet_is_located():
    path = write_frame("parquet", {"_0": [1, 2, 3], "_1": [1, 2, None]})

    with pytest.raises(InputError, match="row 2: next_obs_1 contains null"):
        read_transitions(path)
