import base64
import os
import sys
from collections import OrderedDict
from pathlib import Path

import lz4.frame
import numpy as np
import pytest
from gymnasium.spaces import Dict

from covey import InputError
from dataset_files import OBSERVATION_SPACE, compress_column, make_sample_batch, read_transitions, write_jsonl

NON_CONTIGUOUS_OBS = np.arange(8.0).reshape(2, 4)[:, ::2]
PATHOLOGICAL_PICKLES = {
    "key_whose_hash_overflows_stack": b"\x80\x04}K\x01" + b"\x85" * 400_000 + b"K\x01s.",
    "key_whose_hash_takes_exponential_time": b"\x80\x04}K\x01" + b"2\x86" * 60 + b"K\x01s.",
    "exponential_leaf_count": b"\x80\x04K\x01" + b"q\x00h\x00\x86" * 60 + b".",
    "memo_index_of_4_billion": b"\x80\x04K\x01r\xff\xff\xff\xff.",
    "deeply_nested_tuple": b"\x80\x04K\x01" + b"\x85" * 400_000 + b".",
}


class CallOnUnpickle:
    def __init__(self, function, *args):
        self.function = function
        self.args = args

    def __reduce__(self):
        return self.function, self.args


def read_obs_column(compressed_column):
    return read_transitions(write_jsonl([make_sample_batch(obs=compressed_column)])).obs


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_compressed_column_supports_all_array_layouts(protocol):
    obs = NON_CONTIGUOUS_OBS

    for values in (obs, np.asfortranarray(obs), obs.astype(">f4"), list(obs), [list(row) for row in obs]):
        assert read_obs_column(compress_column(values, protocol)).tolist() == obs.tolist()


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_compressed_column_supports_object_array_of_dicts(protocol):
    column = compress_column(np.array([OrderedDict(x=row) for row in NON_CONTIGUOUS_OBS]), protocol)
    path = write_jsonl([make_sample_batch(obs=column, new_obs=column)])

    transitions = read_transitions(path, Dict(x=OBSERVATION_SPACE))

    assert transitions.obs["x"].tolist() == NON_CONTIGUOUS_OBS.tolist()


@pytest.mark.parametrize(
    "payload",
    [
        CallOnUnpickle(os.mkdir, "side_effect"),
        CallOnUnpickle(np.save, "side_effect", 0),
        np.array([CallOnUnpickle(os.mkdir, "side_effect")] * 2),
    ],
)
def test_compressed_column_with_function_call_is_not_executed(payload):
    with pytest.raises(InputError, match="Covey runs no code from data"):
        read_obs_column(compress_column(payload))

    assert not list(Path().glob("side_effect*"))


@pytest.mark.parametrize("case", PATHOLOGICAL_PICKLES)
def test_pathological_pickle_is_rejected_without_crash_or_hang(case):
    frame = lz4.frame.compress(PATHOLOGICAL_PICKLES[case])

    with pytest.raises(InputError, match="line 1: obs "):
        read_obs_column(base64.b64encode(frame).decode())


@pytest.mark.parametrize("missing_bytes", [1, 4, 40])
def test_truncated_compressed_column_is_rejected(missing_bytes):
    column = compress_column(np.ones((2, 2), np.float32))
    truncated_frame = base64.b64decode(column)[:-missing_bytes]

    assert read_obs_column(column).all()
    with pytest.raises(InputError, match="line 1: obs is not a valid compressed RLlib array"):
        read_obs_column(base64.b64encode(truncated_frame).decode())


def test_compressed_column_without_pyarrow_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)

    with pytest.raises(InputError, match=r"covey\[data\]"):
        read_obs_column(compress_column(np.ones((2, 2), np.float32)))
