"""Incremental snapshots of `TransitionMemory`, which store each row once, in an immutable segment."""

import numpy as np
import pytest

from counting_algorithm import collect_rollout
from covey.core import serialization
from covey.core.pytree import tree_equal, tree_index
from covey.distributed import TransitionMemory
from covey.envs import FrameStack
from toy_envs import make_stacked_dot_env


@pytest.fixture(scope="module")
def rollout():
    return collect_rollout(make_stacked_dot_env, chunk_size=2, rollout_steps=60, image_size=8)


def make_buffer(capacity):
    return TransitionMemory(capacity, n_step=2, priority_exponent=1, stack=FrameStack(3))


@pytest.mark.parametrize("capacity", [13, 40, 999])
def test_restore_from_accumulated_segments_reproduces_samples_after_each_append(rollout, capacity):
    buffer = make_buffer(capacity)
    rng = np.random.default_rng(0)
    segments = []
    for start in range(0, 60, 4):
        buffer.append(tree_index(rollout, slice(start, start + 4)))
        buffer.set_priorities(buffer.sample(5, rng).ids, rng.random(5))
        record, new_segments = buffer.snapshot(segments[-1].end_id if segments else 0)
        segments += new_segments

        restored = make_buffer(capacity)
        restored.allocate(tree_index(rollout, 0))
        restored.restore(serialization.loads(serialization.dumps(record)), segments)

        expected = buffer.sample(200, np.random.default_rng(start))
        assert tree_equal(restored.sample(200, np.random.default_rng(start)), expected)
