import numpy as np
import pytest

from covey.distributed.replay.sum_tree import SumTree


@pytest.mark.parametrize("slot_count", [1, 3, 4096])
def test_sum_tree_keeps_exact_total_and_never_finds_zero_weight_slot(slot_count):
    tree = SumTree(slot_count)
    weights = np.zeros(slot_count)
    rng = np.random.default_rng(slot_count)

    for _ in range(200):
        slots = np.unique(rng.integers((slot_count + 1) // 2, size=20))  # the upper half keeps zero weight
        weights[slots] = 10 ** rng.uniform(-6, 9, len(slots))
        tree.set_weights(slots, weights[slots])
        assert tree.total_weight == pytest.approx(weights.sum(), rel=1e-12)
        prefix_sums = np.array([0, rng.random(), 1, 1 + 1e-9]) * tree.total_weight
        assert weights[tree.find_slots(prefix_sums)].all()
