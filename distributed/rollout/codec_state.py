"""The learner's side of compression: it encodes the weights, and decodes the rollouts and gradients."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.core.array_pool import ArrayPool
from covey.core.pytree import PyTree, tree_nbytes
from covey.distributed.compression.codecs import Codec
from covey.distributed.compression.tree_codec import decode_tree, encode_tree, get_encoded_leaves, is_encoded
from covey.distributed.rollout.env_runner import EnvRunner
from covey.distributed.rollout.gradient_env_runner import GradientEnvRunner, GradientRequest
from covey.distributed.rollout.rollout_tasks import concatenate_rollouts
from covey.envs.base.seeding import Stream, derive_key_data
from covey.envs.base.transition import Transition
from covey.learners.batch_specs import get_gradients, with_gradients

type CodecStatesByPath = dict[str, PyTree]  # the state of each leaf's codec, by path


class _CodecRecord(NamedTuple):
    """A `TransferCodecs`'s snapshot. It is stored as a list in this order."""

    weight_states: CodecStatesByPath
    gradient_states: CodecStatesByPath
    pending_gradient_states: deque[CodecStatesByPath]  # after each rollout whose round is not yet completed


class TransferCodecs:
    """A run's stateful codecs. The codec states used for rollout r depend only on r, not on timing."""

    def __init__(self, runner: EnvRunner) -> None:
        self._runner = runner
        self._array_pool = ArrayPool()
        self._has_gradients = isinstance(runner, GradientEnvRunner)
        self._weight_states = _init_states(runner.compression.weights)
        self.gradient_states = _init_states(runner.compression.gradients)  # after the last committed rollout

    def get_input_shapes(self, weight_shapes: PyTree) -> PyTree:
        """Return the structure and the shapes of the input that a chunk acts on."""
        return self._make_chunk_input(weight_shapes, self.gradient_states)

    def encode_weights(
        self, weights: PyTree, rollout_index: int, gradient_states: CodecStatesByPath
    ) -> tuple[PyTree, PyTree]:
        """Encode the weights of a rollout, and advance the weight codecs.

        Args:
            weights: The learner's weights.
            rollout_index: The rollout's index, which seeds stochastic codecs.
            gradient_states: The states with which the chunks will encode that rollout's gradients.

        Returns:
            The chunks' input as they will decode it, and the same input in encoded form.
        """
        encoded_weights = weights
        codecs = self._runner.compression.weights
        if codecs:
            rng = np.random.default_rng(derive_key_data(self._runner.seed, Stream.COMPRESSION, rollout_index))
            encoded_weights = encode_tree(weights, codecs, _get_params(codecs, self._weight_states), rng)
            self._weight_states = _update_states(self._weight_states, [encoded_weights])
            weights = decode_tree(encoded_weights)
        return (
            self._make_chunk_input(weights, gradient_states),
            self._make_chunk_input(encoded_weights, gradient_states),
        )

    def decode_rollouts(
        self, rollouts: Mapping[int, Any], worker_indices: Mapping[int, int]
    ) -> tuple[Transition, CodecStatesByPath]:
        """Concatenate the chunks' rollouts, which are keyed by chunk index, and sum their gradients, if any.

        Returns:
            The [T, B, ...] rollout, and the value for `gradient_states` once that rollout is committed.
        """
        if not self._has_gradients:
            return concatenate_rollouts(rollouts, worker_indices, self._array_pool), self.gradient_states
        without_gradients = {index: with_gradients(rollout, ()) for index, rollout in rollouts.items()}
        rollout = concatenate_rollouts(without_gradients, worker_indices)
        gradients = list(map(get_gradients, rollouts.values()))
        gradient_sum = jax.tree.map(_sum_leaves, *gradients, is_leaf=is_encoded)
        states = self.gradient_states
        if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient_sum)):
            states = _update_states(states, gradients)
        return with_gradients(rollout, jax.tree.map(self._add_device_axes, gradient_sum)), states

    def count_received_bytes(self, rollouts: Mapping[int, Any]) -> dict[str, int]:
        """Return the size of the chunks' encoded rollouts, by metric name."""
        total_bytes = tree_nbytes(rollouts)
        if not self._has_gradients:
            return {"rollout_bytes": total_bytes}
        gradient_bytes = tree_nbytes(list(map(get_gradients, rollouts.values())))
        return {"rollout_bytes": total_bytes - gradient_bytes, "gradient_bytes": gradient_bytes}

    def snapshot(self, pending_gradient_states: Iterable[CodecStatesByPath]) -> list[Any]:
        """Return serializable data that also holds the gradient states of the received, pending rounds."""
        return list(_CodecRecord(self._weight_states, self.gradient_states, deque(pending_gradient_states)))

    def restore(self, record: list[Any]) -> list[CodecStatesByPath]:
        """Restore a snapshot, and return the `pending_gradient_states` that were passed to `snapshot`."""
        stored = _CodecRecord(*record)
        self._weight_states = stored.weight_states
        self.gradient_states = stored.gradient_states
        return list(stored.pending_gradient_states)

    def _make_chunk_input(self, weights: PyTree, gradient_states: CodecStatesByPath) -> PyTree:
        if not self._has_gradients:
            return weights
        return GradientRequest(weights, _get_params(self._runner.compression.gradients, gradient_states))

    def _add_device_axes(self, leaf: np.ndarray) -> np.ndarray:
        """Expand `leaf` to [1, devices, ...], since a batch is sharded along axis 1.

        The first device gets the whole value and the others get zeros, so that their sum is exact.
        """
        shards = np.zeros((1, self._runner.device_count, *leaf.shape), leaf.dtype)
        shards[0, 0] = leaf
        return shards


def _init_states(codecs: Mapping[str, Codec]) -> CodecStatesByPath:
    return {path: codec.init_state() for path, codec in codecs.items()}


def _get_params(codecs: Mapping[str, Codec], states: CodecStatesByPath) -> dict[str, PyTree]:
    return {path: codec.get_params(states[path]) for path, codec in codecs.items()}


def _update_states(states: CodecStatesByPath, encoded_trees: list[PyTree]) -> CodecStatesByPath:
    """Advance each codec with the messages for its leaf in `encoded_trees`."""
    leaves_by_tree = list(map(get_encoded_leaves, encoded_trees))
    next_states = {}
    for path, state in states.items():
        messages = [leaves[path].message for leaves in leaves_by_tree]
        next_states[path] = leaves_by_tree[0][path].codec.update_state(state, messages)
    return next_states


def _sum_leaves(*leaves: Any) -> np.ndarray:
    """Sum one leaf of the chunks' gradients, in chunk order.

    A chunk sends a non-finite gradient unencoded. So if any leaf is unencoded, the sum is non-finite, and the
    encoded leaves can be skipped.
    """
    plain_leaves = [leaf for leaf in leaves if not is_encoded(leaf)]
    with np.errstate(invalid="ignore", over="ignore"):
        if plain_leaves:
            return sum(plain_leaves[1:], plain_leaves[0])
        return leaves[0].codec.decode([leaf.message for leaf in leaves], leaves[0].params)
