"""A sum tree as pure JAX functions, for sampling slots in proportion to their weights.

Each node has 32 children, so a million slots need four levels, and a lookup takes few kernels.
"""

import jax
import jax.numpy as jnp

from covey.core.pytree import Array

_FAN_OUT = 32

# The levels, from the leaves up. Each is [nodes, 32], and the last has one node.
type PriorityTree = tuple[jax.Array, ...]


def build_tree(weights: Array) -> PriorityTree:
    """Return the tree of the [slots] float32 `weights`."""
    level = jnp.pad(weights, (0, -len(weights) % _FAN_OUT)).reshape(-1, _FAN_OUT)
    if len(level) == 1:
        return (level,)
    return (level, *build_tree(_sum_children(level)))


def get_weights(tree: PriorityTree, slots: jax.Array) -> jax.Array:
    return tree[0][slots // _FAN_OUT, slots % _FAN_OUT]


def set_weights(tree: PriorityTree, slots: jax.Array, weights: jax.Array, mask: jax.Array) -> PriorityTree:
    """Set the weights of the [N] `slots` that `mask` selects. Of duplicate slots, the last one counts.

    Sums are recomputed from the children, so the tree depends only on its leaves.
    """
    slots = jnp.where(mask, slots, tree[0].size)
    slots, weights = jax.lax.sort((slots, weights), num_keys=1, is_stable=True)
    is_written = (slots < tree[0].size) & (slots != jnp.append(slots[1:], -1))
    levels = []
    for level in tree:
        nodes = slots // _FAN_OUT
        is_last = is_written & (slots != jnp.append(slots[1:], -1))
        # Distinct indices, also for the dropped writes, make a GPU's scatter deterministic and parallel.
        rows = jnp.where(is_last, nodes, len(level) + jnp.arange(len(slots)))
        level = level.at[rows, slots % _FAN_OUT].set(weights, mode="drop", unique_indices=True)
        levels.append(level)
        weights = _sum_children(level.at[nodes].get(mode="clip"))
        is_written = slots < level.size
        slots = jnp.where(is_written, nodes, tree[0].size)
    return tuple(levels)


def sample_slots(tree: PriorityTree, uniforms: jax.Array) -> jax.Array:
    """Sample one slot for each column of the [levels, ...] `uniforms` in [0, 1), never one of zero weight."""
    nodes = jnp.zeros(uniforms.shape[1:], jnp.int32)
    for level, uniform in zip(reversed(tree), uniforms, strict=True):
        weights = level[nodes]
        ends = weights.cumsum(-1)
        starts = jnp.concatenate([jnp.zeros_like(ends[..., :1]), ends[..., :-1]], axis=-1)
        is_candidate = (weights > 0) & (starts <= uniform[..., None] * ends[..., -1:])
        nodes = nodes * _FAN_OUT + jnp.where(is_candidate, jnp.arange(_FAN_OUT), 0).max(-1)
    return nodes.astype(jnp.int32)


def _sum_children(nodes: jax.Array) -> jax.Array:
    """Sum the last axis in a fixed order. The order of XLA's own reduction depends on the shape."""
    while nodes.shape[-1] > 1:
        left, right = jnp.split(nodes, 2, axis=-1)
        nodes = left + right
    return nodes[..., 0]
