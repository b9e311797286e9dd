"""Learned embeddings of discrete observations."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.pytree import Array
from covey.envs.base.spaces import SpaceLeaf, get_discrete_range

DEFAULT_EMBEDDING_SIZE = 16

_MAX_ONE_HOT_SIZE = 1024
_MIN_SIZE_REDUCTION = 4  # the factor by which an embedding must be narrower than a one-hot encoding
_TARGET_FEATURE_COUNT = 2048  # of a leaf with so many entries that each gets a smaller embedding
_MAX_TABLE_ROWS = 2**16  # an optimizer updates every row at every step
_MIN_DIGIT_BASE = 16


@dataclass(frozen=True)
class Embedding:
    """A learned vector for each category of each entry. All entries share one table."""

    shape: tuple[int, ...]  # of one value
    cardinalities: np.ndarray  # [entries]
    starts: np.ndarray  # [entries] the lowest value of each
    embedding_size: int

    @property
    def size(self) -> int:
        return len(self.cardinalities) * self.embedding_size

    def init(self, key: jax.Array) -> dict[str, jax.Array]:
        return {"table": jax.random.normal(key, (self.cardinalities.sum(), self.embedding_size), jnp.float32)}

    def apply(self, params: dict[str, jax.Array], values: Array) -> jax.Array:
        indices = _flatten_entries(values, self.shape).astype(jnp.int32) - self.starts
        table_offsets = (self.cardinalities.cumsum() - self.cardinalities).astype(np.int32)
        table_rows = indices.clip(0, self.cardinalities - 1) + table_offsets
        embeddings = jnp.take(params["table"], table_rows, axis=0, mode="clip")
        return embeddings.reshape(*table_rows.shape[:-1], self.size)


@dataclass(frozen=True)
class DigitEmbedding:
    """An embedding of each digit of a category's index, which is unique but needs only a small table.

    This is the compositional embedding of Shi et al. 2020.
    """

    shape: tuple[int, ...]  # of one value
    starts: np.ndarray  # [entries] the lowest value of each
    bases: np.ndarray  # [entries]
    digit_count: int
    embedding: Embedding  # of the [digit_count × entries] digits

    @property
    def size(self) -> int:
        return self.embedding.size

    def init(self, key: jax.Array) -> dict[str, jax.Array]:
        return self.embedding.init(key)

    def apply(self, params: dict[str, jax.Array], values: Array) -> jax.Array:
        remainders = _flatten_entries(values, self.shape) - self.starts
        bases = jnp.broadcast_to(self.bases, remainders.shape)
        digits = []
        for _ in range(self.digit_count):
            digits.append(jax.lax.rem(remainders, bases))
            remainders = jax.lax.div(remainders, bases)
        return self.embedding.apply(params, jnp.concatenate(digits, axis=-1))


def make_compact_embedding(leaf: SpaceLeaf) -> Embedding | DigitEmbedding | None:
    """Return an embedding of bounded size for a discrete leaf, or None if one-hot encoding is as compact."""
    cardinalities, starts = map(np.ravel, get_discrete_range(leaf.space))
    one_hot_size = cardinalities.sum()
    if one_hot_size <= _MAX_ONE_HOT_SIZE:
        return None

    digit_count = 1
    bases = cardinalities
    while digit_count * bases.sum() > _MAX_TABLE_ROWS and bases.max() > _MIN_DIGIT_BASE**2:
        digit_count += 1
        bases = (cardinalities ** (1 / digit_count) + 1.001).astype(np.int32)  # never too small by rounding
    vector_count = digit_count * len(bases)
    embedding_size = min(max(_TARGET_FEATURE_COUNT // vector_count, 2), DEFAULT_EMBEDDING_SIZE)
    if _MIN_SIZE_REDUCTION * vector_count * embedding_size > one_hot_size:
        return None
    if digit_count == 1:
        return Embedding(leaf.shape, cardinalities, starts, embedding_size)
    digit_bases = np.tile(bases, digit_count)
    embedding = Embedding((vector_count,), digit_bases, np.zeros_like(digit_bases), embedding_size)
    return DigitEmbedding(leaf.shape, starts, bases, digit_count, embedding)


def _flatten_entries(values: Array, shape: tuple[int, ...]) -> Array:
    """Reshape [*batch, *shape] to [*batch, entries]."""
    return values.reshape(*values.shape[: values.ndim - len(shape)], math.prod(shape))
