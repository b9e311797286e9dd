import jax
import numpy as np
import pytest

from covey import InputError
from covey.distributed import ReplayMemory

ROW_OF_100_BYTES = {"x": np.zeros((1, 25), np.float32)}


def make_rows(ids):
    ids = np.asarray(ids, int)
    return {"id": ids, "pair": (np.stack([ids, -ids], axis=1).astype(np.float32), ids % 2 == 0)}


def get_newest_ids(buffer, row_count):
    return buffer.get_newest_rows(row_count)["id"].tolist()


@pytest.mark.parametrize("capacity", [1, 3, 8, 50])
def test_buffer_matches_list_of_newest_rows(capacity):
    buffer = ReplayMemory(capacity)
    rng = np.random.default_rng(capacity)
    expected_ids = []

    for row_count in [1, *rng.integers(0, 21, 60)]:
        new_ids = list(range(buffer.appended_count, buffer.appended_count + row_count))
        buffer.append(make_rows(new_ids))
        expected_ids = (expected_ids + new_ids)[-capacity:]
        assert get_newest_ids(buffer, len(buffer)) == expected_ids
        sample = buffer.sample((2, 5), rng)
        assert set(sample["id"].ravel()) <= set(expected_ids)
        np.testing.assert_array_equal(sample["pair"][0][..., 1], -sample["id"])


def test_append_does_not_reallocate():
    buffer = ReplayMemory(8)
    buffer.append(make_rows([0]))
    initial_records = buffer._record_arrays[0].records

    buffer.append(make_rows(range(1, 20)))

    assert np.shares_memory(initial_records, buffer._record_arrays[0].records)


def test_sample_is_uniform_over_retained_rows():
    buffer = ReplayMemory(8)
    buffer.append(make_rows([0]))
    buffer.append(make_rows(range(1, 20)))

    counts = np.bincount(buffer.sample(80_000, np.random.default_rng(0))["id"], minlength=20)

    assert not counts[:12].any()
    assert np.abs(counts[12:] - 10_000).max() < 400


@pytest.mark.parametrize(
    "invalid_rows",
    [
        {"id": np.array([9])},
        make_rows([9]) | {"pair": (np.zeros((1, 1), np.float32), np.ones(1, bool))},
        make_rows([9]) | {"id": np.array([9.5])},
        make_rows([9]) | {"id": np.array([9, 9])},
    ],
    ids=["missing-leaf", "broadcastable-shape", "other-dtype", "unequal-lengths"],
)
def test_append_of_invalid_rows_leaves_buffer_unchanged(invalid_rows):
    buffer = ReplayMemory(2)
    buffer.append(make_rows([1, 2]))

    with pytest.raises(InputError):
        buffer.append(invalid_rows)

    assert get_newest_ids(buffer, 2) == [1, 2]
    assert buffer.appended_count == 2


def test_rows_are_copied_on_append_and_on_read():
    buffer = ReplayMemory(2)
    input_rows = make_rows([1, 2])
    buffer.append(input_rows)

    input_rows["id"][:] = 0
    output_rows = buffer.get_newest_rows(2)
    buffer.append(make_rows([3, 4]))

    assert output_rows["id"].tolist() == [1, 2]


def test_capacity_in_bytes_is_converted_to_rows():
    buffer = ReplayMemory("1 kB")

    buffer.append(ROW_OF_100_BYTES)

    assert buffer.capacity == 10
    assert buffer.nbytes == 1000


def test_capacity_accepts_scientific_notation():
    assert ReplayMemory("2e3").capacity == 2000


def test_capacity_beyond_available_memory_is_rejected():
    with pytest.raises(InputError, match=r"needs 100,000\.0 GB, but"):
        ReplayMemory(10**12).append(ROW_OF_100_BYTES)


def test_malformed_capacity_is_rejected():
    with pytest.raises(InputError, match="capacity is 'large', but must be a positive number of rows"):
        ReplayMemory("large")


def test_appended_count_is_exact_beyond_32_bits():
    buffer = ReplayMemory(3)
    buffer.append(make_rows([0]))
    buffer.appended_count = 2**32 - 1

    buffer.append(make_rows([1, 2, 3]))

    assert get_newest_ids(buffer, 3) == [1, 2, 3]
    assert buffer.appended_count == 2**32 + 2


def test_large_sample_memory_is_not_reused_while_referenced():
    buffer = ReplayMemory(50)
    buffer.append(np.arange(50, dtype=np.uint8).repeat(70_000).reshape(50, -1))
    rng = np.random.default_rng(0)
    references = []
    for _ in range(3):
        references.append(buffer.sample(40, rng)[:, -1])
        references.append(jax.device_put(buffer.sample(40, rng)))
    expected_values = [np.array(reference) for reference in references]

    for _ in range(6):
        assert not np.ptp(buffer.sample(40, rng), axis=1).any()

    for reference, expected in zip(references, expected_values):
        np.testing.assert_array_equal(reference, expected)
