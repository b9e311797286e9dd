"""Finding the changed blocks of large arrays, with and without the kernel's write tracking."""

import errno
import os

import numpy as np
import pytest

from covey.envs.base.argument_copies import ArgumentCopier
from covey.envs.state import array_blocks
from covey.envs.state.array_blocks import BLOCK_BYTES, compute_block_digests

TABLE_BYTES = 2**23


@pytest.fixture(params=["allowed", "forbidden"], autouse=True)
def userfaultfd_policy(request, monkeypatch):
    def reject_tracking(address, byte_count):
        raise OSError(errno.EPERM, "userfaultfd failed")

    if request.param == "forbidden":
        monkeypatch.setattr(array_blocks, "WriteTracker", reject_tracking)


def write_and_find_blocks(table, block_indices):
    digests = compute_block_digests(table)
    table[np.array(block_indices) * BLOCK_BYTES] += 1
    return np.flatnonzero(compute_block_digests(table) != digests).tolist()


@pytest.mark.parametrize("is_argument", [False, True])
def test_block_digests_change_with_each_write(is_argument):
    table = np.ones(TABLE_BYTES, np.uint8)
    if is_argument:
        table = ArgumentCopier(table).make_copy()
    for block_indices in ([0, 700, 2047], [700], [5]):
        assert write_and_find_blocks(table, block_indices) == block_indices


def test_block_digests_of_argument_ignore_writes_to_other_copy():
    table = np.ones(TABLE_BYTES, np.uint8)
    copier = ArgumentCopier(table)
    first_copy = copier.make_copy()
    second_copy = copier.make_copy()
    write_and_find_blocks(first_copy, [3])
    second_copy[-1] = table[-1] = 9
    assert np.array_equal(compute_block_digests(second_copy), compute_block_digests(table))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_block_digests_follow_writes_on_both_sides_of_fork():
    table = np.ones(TABLE_BYTES, np.uint8)
    digests = compute_block_digests(table)
    table[100 * BLOCK_BYTES] += 1
    process_id = os.fork()
    if process_id == 0:
        exit_code = 1
        try:
            exit_code = int(write_and_find_blocks(table, [200]) != [200])
        finally:
            os._exit(exit_code)
    table[300 * BLOCK_BYTES] += 1
    assert os.waitpid(process_id, 0)[1] == 0
    assert np.flatnonzero(compute_block_digests(table) != digests).tolist() == [100, 300]


def test_hash_arrays_once_sees_writes_from_before_each_block():
    table = np.ones(TABLE_BYTES, np.uint8)
    for value in (2, 3):
        table[-1] = value
        with array_blocks.hash_arrays_once():
            digests = compute_block_digests(table)
            assert compute_block_digests(table) is digests
        assert np.array_equal(digests, compute_block_digests(table.copy()))


def test_sample_untracked_arrays_finds_all_blocks_after_change_in_sample(monkeypatch):
    monkeypatch.setattr(array_blocks, "_MIN_SAMPLED_BYTES", TABLE_BYTES)
    with array_blocks.sample_untracked_arrays():
        assert write_and_find_blocks(np.ones(TABLE_BYTES, np.uint8), [2, 5]) == [2, 5]
