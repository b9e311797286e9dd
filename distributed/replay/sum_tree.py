"""A sum tree, for sampling the slots of a replay buffer in proportion to their weights."""

import numpy as np


class SumTree:
    """A binary tree in an array, where node n holds the sum of nodes 2n and 2n + 1 and node 1 is the root.

    Sums are recomputed from the children rather than incremented, so rounding errors do not accumulate.
    """

    MAX_BYTES_PER_SLOT = 32

    def __init__(self, slot_count: int) -> None:
        self._depth = (slot_count - 1).bit_length()
        self._first_leaf = 1 << self._depth
        self._nodes = np.zeros(2 * self._first_leaf)

    @property
    def total_weight(self) -> float:
        return float(self._nodes[1])

    def get_weights(self, slots: np.ndarray) -> np.ndarray:
        return self._nodes.take(slots + self._first_leaf)

    def set_weights(self, slots: np.ndarray, weights: np.ndarray | float) -> None:
        node_indices = slots + self._first_leaf
        self._nodes[node_indices] = weights
        children = self._nodes.reshape(-1, 2)
        for level in reversed(range(self._depth)):
            node_indices = node_indices >> 1
            if node_indices.size >= 1 << level:
                # Near the root, it is cheaper to recompute the whole level.
                node_indices = np.arange(1 << level, 2 << level)
            child_sums = children.take(node_indices, axis=0)
            self._nodes[node_indices] = child_sums[..., 0] + child_sums[..., 1]

    def find_slots(self, prefix_sums: np.ndarray) -> np.ndarray:
        """Return the slot whose interval of cumulative weight contains each of `prefix_sums`.

        The prefix sums lie between 0 and `total_weight`. A slot with zero weight is never returned.
        """
        node_indices = np.ones(prefix_sums.shape, np.int64)
        children = self._nodes.reshape(-1, 2)
        for _ in range(self._depth):
            child_sums = children.take(node_indices, axis=0)
            left_sums = child_sums[..., 0]
            is_right = (prefix_sums >= left_sums) & (child_sums[..., 1] > 0)
            prefix_sums = prefix_sums - left_sums * is_right
            node_indices = 2 * node_indices + is_right
        return node_indices - self._first_leaf
