import pickle

import numpy as np

from covey.distributed.cluster import connection
from covey.distributed.cluster.shared_buffers import share_value


def test_shared_value_unpickles_from_a_file_that_is_deleted_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "_private_directory", tmp_path)
    weights = {"bias": np.arange(3, dtype=np.int8), "kernel": np.arange(100_000.0)}
    shared_value = share_value(weights)
    message = pickle.dumps(shared_value)
    loaded_weights = pickle.loads(message)
    del shared_value

    assert len(message) < 1000
    np.testing.assert_equal(loaded_weights, weights)
    assert list(tmp_path.iterdir()) == []
