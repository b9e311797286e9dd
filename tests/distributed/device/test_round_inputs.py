import numpy as np
import pytest

from covey.distributed.device.round_inputs import derive_key_table
from covey.envs.base.seeding import Stream, derive_key_data


@pytest.mark.parametrize("seed", [0, 7, 2**32, 2**128 - 1, 2**200])
def test_key_table_equals_keys_derived_one_at_a_time(seed):
    round_indices = np.array([0, 1, 2**31, 2**32 - 1])

    table = derive_key_table(seed, Stream.LEARNING, round_indices[:, None], np.arange(2))

    expected = [
        [derive_key_data(seed, Stream.LEARNING, index, device) for device in range(2)]
        for index in round_indices.tolist()
    ]
    np.testing.assert_array_equal(table, expected)
