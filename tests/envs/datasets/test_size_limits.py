"""A small file that would expand enormously is rejected before it is expanded."""

import gzip

import numpy as np
import pyarrow.parquet
import pytest

from covey import InputError
from dataset_files import (
    compress_column,
    format_jsonl,
    make_rows,
    make_sample_batch,
    read_transitions,
    write_file,
    write_jsonl,
)


@pytest.mark.parametrize("value", [b"[],", b"{},", b'"ab",'])
def test_jsonl_line_of_many_small_values_is_rejected(value):
    path = write_file(b'{"obs": [' + value * 7_000_000 + b"0]}")

    with pytest.raises(InputError, match="line 1: the line's values would take more than the limit"):
        read_transitions(path)


def test_jsonl_row_far_larger_than_space_is_rejected():
    with pytest.raises(InputError, match=r"line 1: obs has over 4,100 entries"):
        read_transitions(write_jsonl([make_rows()[0] | {"obs": [0, [[]] * 10**5]}]))


def test_jsonl_with_endless_blank_lines_is_rejected():
    with pytest.raises(InputError, match="blank lines in a row"):
        read_transitions(write_file(gzip.compress(b"\n" * 2**21), "log.jsonl.gz"))


def test_csv_with_endless_blank_rows_is_rejected():
    content = b"obs,action,reward,next_obs,done\n" + b",,,,\n" * 2**24

    with pytest.raises(InputError, match="blank rows exceed the limit"):
        read_transitions(write_file(gzip.compress(content, 1), "log.csv.gz"))


def test_compressed_column_far_larger_than_space_is_rejected():
    path = write_jsonl([make_sample_batch(obs=compress_column(np.zeros(10**6)))])

    with pytest.raises(InputError, match=r"line 1: obs .* content size, of at most"):
        read_transitions(path)


def test_parquet_row_far_larger_than_space_is_rejected():
    obs = pyarrow.FixedSizeListArray.from_arrays(np.zeros(10**6, np.int8), 10**6)
    table = pyarrow.Table.from_pylist(make_rows(1)).set_column(0, "obs", obs)
    pyarrow.parquet.write_table(table, "log.parquet")

    with pytest.raises(InputError, match="obs has about 1,000,000 values in each row"):
        read_transitions("log.parquet")


@pytest.mark.parametrize("line_bytes", [2**20 - 1, 2**20, 2**20 + 1, 2**21])
def test_jsonl_long_line_within_limits_is_read_whole(line_bytes):
    lines = format_jsonl(make_rows(2)).splitlines()

    transitions = read_transitions(write_file(f"{lines[0]:>{line_bytes - 1}}\n{lines[1]}"))

    assert transitions.obs[:, 0].tolist() == [0, 1]
