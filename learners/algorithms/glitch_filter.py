"""Telling an isolated extreme reward, such as a simulator's glitch, from one that recurs, such as a goal's.

A replay buffer returns the same transition many times, so the number of samples cannot tell them apart. The
distinct transitions are therefore counted, as the occupied buckets of a hash table (Whang et al. 1990).
"""

import jax
import jax.numpy as jnp
import numpy as np

from covey.envs.base.transition import Transition
from covey.learners.parallel import all_reduce_sum
from covey.learners.reward_normalization import EXTREME_REWARD_EXPONENT

_BUCKET_BITS = 6
_HASH_MULTIPLIER = np.uint32(0x9E3779B1)  # 2**32 divided by the golden ratio
_MAX_GLITCH_COUNT = 2
_MAX_GLITCH_REWARD = 16.0  # in normalized units


def init_buckets() -> jax.Array:
    """Return the empty hash table, to keep in the learner state."""
    return jnp.zeros(2**_BUCKET_BITS, bool)


def clip_glitches(buckets: jax.Array, batch: Transition, n_step: int) -> tuple[jax.Array, Transition]:
    """Clip the extreme rewards of a replay batch, until they have occurred more than twice in the run.

    Args:
        buckets: The result of `init_buckets`, or the table from the previous call.
        batch: This device's shard of a batch, with normalized rewards and continuous actions.
        n_step: The number of transitions whose sums of rewards include any one reward.

    Returns:
        The new table, and the batch.
    """
    is_extreme = jnp.abs(batch.reward) > 2.0**EXTREME_REWARD_EXPONENT
    is_in_bucket = _hash_rows(batch)[..., None] == jnp.arange(len(buckets), dtype=jnp.uint32)
    counts = (is_in_bucket & is_extreme[..., None]).reshape(-1, len(buckets)).sum(0)
    buckets |= all_reduce_sum(counts) > 0
    is_glitch = is_extreme & (buckets.sum() <= min(_MAX_GLITCH_COUNT * n_step, len(buckets) // 2))
    reward = jnp.where(is_glitch, _MAX_GLITCH_REWARD * jnp.sign(batch.reward), batch.reward)
    return buckets, batch._replace(reward=reward)


def _hash_rows(batch: Transition) -> jax.Array:
    """Return the bucket of each row, from the bits of its action and of its observations that are floats."""
    hashes = jnp.zeros(batch.reward.shape, jnp.uint32)
    for leaf in jax.tree.leaves((batch.action, batch.obs)):
        if leaf.dtype == jnp.float32:
            bits = jax.lax.bitcast_convert_type(leaf, jnp.uint32).reshape(*hashes.shape, -1)
            hashes = (hashes + bits.sum(-1, dtype=jnp.uint32)) * _HASH_MULTIPLIER
    return hashes >> (32 - _BUCKET_BITS)
