"""Action distributions over nested action spaces. All leaves, and all entries of a leaf, are independent."""

import math
from collections.abc import Iterator
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces

from covey.core.pytree import Array, PyTree
from covey.envs.base.spaces import SpaceLayout, SpaceLeaf, get_discrete_range

_HALF_LOG_TWO_PI = math.log(math.tau) / 2
_MASKED_LOGIT = -1e30  # not −inf, which would make the gradient of the entropy NaN


class _LeafDistribution(Protocol):
    """The distribution of one action leaf. `log_prob` and `entropy` return terms that the caller sums."""

    output_shape: tuple[int, ...]  # of the network outputs that parameterize it

    def sample_noise(self, key: jax.Array, batch_shape: tuple[int, ...]) -> jax.Array: ...

    def sample(self, outputs: jax.Array, log_std: Any, noise: Array, /) -> jax.Array: ...

    def log_prob(self, outputs: jax.Array, log_std: Any, action: Array, /) -> jax.Array: ...

    def entropy(self, outputs: jax.Array, log_std: Any, /) -> jax.Array: ...


class _Categorical:
    """For a Discrete, MultiDiscrete or MultiBinary leaf. Entries are padded to the largest cardinality."""

    def __init__(self, leaf: SpaceLeaf) -> None:
        cardinality, _ = get_discrete_range(leaf.space)
        max_cardinality = cardinality.max()
        self.output_shape = (*leaf.shape, int(max_cardinality))
        self.is_category = np.arange(max_cardinality) < cardinality[..., None]  # False where it is padding
        self._padding_logits = np.where(self.is_category, 0, _MASKED_LOGIT).astype(np.float32)

    def sample_noise(self, key: jax.Array, batch_shape: tuple[int, ...]) -> jax.Array:
        return jax.random.gumbel(key, batch_shape + self.output_shape, jnp.float32)

    def sample(self, logits: jax.Array, log_std: None, noise: Array) -> jax.Array:
        return jnp.argmax(logits + self._padding_logits + noise, axis=-1).astype(jnp.int32)

    def log_prob(self, logits: jax.Array, log_std: None, action: Array) -> jax.Array:
        is_selected = action[..., None] == np.arange(self.output_shape[-1])
        return jnp.where(is_selected, jax.nn.log_softmax(logits + self._padding_logits), 0)

    def entropy(self, logits: jax.Array, log_std: None) -> jax.Array:
        log_probs = jax.nn.log_softmax(logits + self._padding_logits)
        return -jnp.exp(log_probs) * log_probs


class _Gaussian:
    """For a Box leaf. Samples are not clipped, so their log-probabilities hold. `ActionTransform` clips."""

    def __init__(self, leaf: SpaceLeaf) -> None:
        self.output_shape = leaf.shape

    def sample_noise(self, key: jax.Array, batch_shape: tuple[int, ...]) -> jax.Array:
        return jax.random.normal(key, batch_shape + self.output_shape, jnp.float32)

    def sample(self, mean: jax.Array, log_std: Array, noise: Array) -> jax.Array:
        return mean + jnp.exp(log_std) * noise

    def log_prob(self, mean: jax.Array, log_std: Array, action: Array) -> jax.Array:
        z_score = (action - mean) * jnp.exp(-log_std)
        return -(z_score**2) / 2 - log_std - _HALF_LOG_TWO_PI

    def entropy(self, mean: jax.Array, log_std: Array) -> jax.Array:
        return jnp.broadcast_to(log_std + 0.5 + _HALF_LOG_TWO_PI, mean.shape)


class ActionDistribution:
    """A policy's distribution over an action space: Gaussian for Box leaves, and categorical for the rest.

    It is parameterized by a network's `outputs`, of shape [*batch, size], and by `log_std`, a learned pytree
    that does not depend on the observation.

    Args:
        space: The action space, which may be nested.

    Attributes:
        size: The number of network outputs that the distribution needs.
    """

    def __init__(self, space: Space) -> None:
        self._layout = SpaceLayout(space, "action")
        self._distributions: list[_LeafDistribution] = [
            _Gaussian(leaf) if isinstance(leaf.space, spaces.Box) else _Categorical(leaf)
            for leaf in self._layout.leaves
        ]
        self._end_offsets = np.cumsum(
            [math.prod(distribution.output_shape) for distribution in self._distributions]
        )
        self.size = int(self._end_offsets[-1])

    def init(self, log_std: float) -> PyTree:
        """Return the initial `log_std` parameters.

        Args:
            log_std: The initial log standard deviation of every Box entry.

        Returns:
            A pytree shaped like an action, with None at each discrete leaf.
        """
        leaves = [
            jnp.full(distribution.output_shape, log_std, jnp.float32)
            if isinstance(distribution, _Gaussian)
            else None
            for distribution in self._distributions
        ]
        return self._layout.unflatten(leaves)

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> PyTree:
        """Sample the noise that `sample` consumes: normal for Box leaves, and Gumbel for the rest.

        Args:
            key: A PRNG key.
            shape: The batch shape of the actions that will be sampled.

        Returns:
            A pytree of [*shape, ...] arrays, with the structure of an action.
        """
        leaf_count = len(self._distributions)
        keys = jax.random.split(key, leaf_count) if leaf_count > 1 else [key]
        leaves = [
            distribution.sample_noise(leaf_key, shape)
            for distribution, leaf_key in zip(self._distributions, keys)
        ]
        return self._layout.unflatten(leaves)

    def apply_mask(self, outputs: Array, action_mask: Array | None) -> Array:
        """Give illegal actions zero probability.

        Args:
            outputs: [*batch, size] network outputs.
            action_mask: [*batch, categories] flags of the legal actions, in `ActionMask`'s layout, or None.

        Returns:
            `outputs`, with a very negative logit for each illegal action.
        """
        if action_mask is None:
            return outputs
        flags_by_leaf = [
            distribution.is_category
            if isinstance(distribution, _Categorical)
            else np.zeros(distribution.output_shape, bool)
            for distribution in self._distributions
        ]
        is_category = np.concatenate(flags_by_leaf, axis=None)
        if not is_category.all():
            # The mask has no entries for padding or for Gaussian means, so expand it to the outputs' layout.
            mask_indices = np.maximum(is_category.cumsum() - 1, 0)
            action_mask = action_mask[..., mask_indices] | ~is_category
        return jnp.where(action_mask, outputs, _MASKED_LOGIT)

    def sample(self, outputs: Array, log_std: PyTree, noise: PyTree | None) -> PyTree:
        """Sample actions, as a deterministic function of `noise`.

        Args:
            outputs: [*batch, size] network outputs.
            log_std: The parameters from `init`.
            noise: The result of `noise`, or None for the distribution's mode.

        Returns:
            A pytree of [*batch, ...] actions.
        """
        if noise is None:
            noise = self._layout.unflatten([0.0] * len(self._distributions))
        leaves = [
            distribution.sample(*arguments)
            for distribution, arguments in self._split_by_leaf(outputs, log_std, noise)
        ]
        return self._layout.unflatten(leaves)

    def log_prob(self, outputs: Array, log_std: PyTree, action: PyTree) -> jax.Array:
        """Compute the log-probability of actions.

        Args:
            outputs: [*batch, size] network outputs.
            log_std: The parameters from `init`.
            action: A pytree of [*batch, ...] actions.

        Returns:
            [*batch] log-probabilities, summed over all leaves and entries.
        """
        terms = [
            distribution.log_prob(*arguments)
            for distribution, arguments in self._split_by_leaf(outputs, log_std, action)
        ]
        return _sum_per_row(terms, outputs.shape[:-1])

    def entropy(self, outputs: Array, log_std: PyTree) -> jax.Array:
        """Compute the [*batch] entropies for [*batch, size] `outputs` and the parameters `log_std`."""
        terms = [
            distribution.entropy(*arguments)
            for distribution, arguments in self._split_by_leaf(outputs, log_std)
        ]
        return _sum_per_row(terms, outputs.shape[:-1])

    def encode_action(self, action: PyTree) -> jax.Array:
        """Flatten [N, ...] actions into an [N, size] input for a critic, with discrete entries one-hot."""
        leaves = [
            jax.nn.one_hot(leaf, distribution.output_shape[-1])
            if isinstance(distribution, _Categorical)
            else leaf
            for distribution, leaf in zip(self._distributions, self._layout.flatten(action))
        ]
        return _concatenate_rows(leaves)

    def _split_by_leaf(
        self, outputs: Array, *trees: PyTree
    ) -> Iterator[tuple[_LeafDistribution, tuple[Any, ...]]]:
        """Yield each leaf's distribution, with its slice of `outputs` and its leaf of each of `trees`."""
        slices = jnp.split(outputs, self._end_offsets[:-1], axis=-1)
        leaves_by_tree = map(self._layout.flatten, trees)
        for distribution, output_slice, *leaves in zip(self._distributions, slices, *leaves_by_tree):
            leaf_outputs = output_slice.reshape(outputs.shape[:-1] + distribution.output_shape)
            yield distribution, (leaf_outputs, *leaves)


class ActionFlattener:
    """Converts between nested Box actions and flat vectors of `size` entries."""

    def __init__(self, space: Space) -> None:
        self.layout = SpaceLayout(space, "action")
        self._end_offsets = np.cumsum([math.prod(leaf.shape) for leaf in self.layout.leaves])
        self.size = int(self._end_offsets[-1])

    def flatten(self, action: PyTree) -> jax.Array:
        """Map a pytree of [N, ...] actions to [N, size]."""
        return _concatenate_rows(self.layout.flatten(action))

    def unflatten(self, flat_action: Array) -> PyTree:
        """Map [N, size] to a pytree of [N, ...] actions."""
        slices = jnp.split(flat_action, self._end_offsets[:-1], axis=-1)
        leaves = [
            values.reshape(len(flat_action), *leaf.shape) for values, leaf in zip(slices, self.layout.leaves)
        ]
        return self.layout.unflatten(leaves)


class SquashedGaussian(ActionFlattener):
    """The distribution of tanh(x) for Gaussian x, over flattened Box actions."""

    def sample(self, outputs: Array, noise: Array | float) -> tuple[jax.Array, jax.Array]:
        """Sample actions with the reparameterization trick.

        Args:
            outputs: [N, 2 × size] network outputs: the means, then the log standard deviations.
            noise: [N, size] standard normal samples.

        Returns:
            The [N, size] actions, and their [N] log-probabilities.
        """
        mean, log_std = jnp.split(outputs, 2, axis=-1)
        log_std = log_std.clip(-10, 2)
        pre_tanh = mean + jnp.exp(log_std) * noise
        # This equals log(1 − tanh²), but does not underflow.
        log_jacobian = 2 * (math.log(2) - pre_tanh - jax.nn.softplus(-2 * pre_tanh))
        action = jnp.tanh(pre_tanh)
        log_probs = -(noise**2) / 2 - log_std - _HALF_LOG_TWO_PI - log_jacobian
        return action, log_probs.sum(-1)


def _concatenate_rows(leaves: list[Array]) -> jax.Array:
    """Flatten each row of the [N, ...] `leaves`, and concatenate them into [N, total size]."""
    return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], axis=-1)


def _sum_per_row(terms: list[jax.Array], batch_shape: tuple[int, ...]) -> jax.Array:
    return sum(term.reshape(*batch_shape, -1).sum(-1) for term in terms)  # type: ignore[return-value]
