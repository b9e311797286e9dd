"""Reporting a JAX env's image value that does not fit uint8, in which images are stored.

Compiled code cannot raise an error. The step's reward is replaced by a NaN whose payload is the value, so
every check for non-finite rewards stops the run, and no rollout needs another field.
"""

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.pytree import PyTree
from covey.envs.base.spaces import SpaceLayout

_PAYLOAD_BITS = 21
_TAG = 0x7FE00000  # a quiet NaN, with a further bit that arithmetic never sets
_PAYLOAD_BIAS = 2 ** (_PAYLOAD_BITS - 1)  # larger magnitudes are reported as this one


def mark_byte_overflow(reward: jax.Array, layout: SpaceLayout, obs: PyTree) -> jax.Array:
    """Return one step's float32 `reward`, or a NaN if an image of its `obs` has a value outside 0 to 255."""
    for leaf in layout.leaves:
        if leaf.dtype != np.uint8:
            continue
        values = jnp.asarray(leaf.extract(obs))
        if np.can_cast(values.dtype, np.uint8):
            continue
        values = values.astype(jnp.float32)
        lowest = values.min(initial=0)
        value = jnp.where(lowest < 0, lowest, values.max(initial=0))
        payload = (value + _PAYLOAD_BIAS).clip(0, 2 * _PAYLOAD_BIAS - 1).astype(jnp.int32)
        marker = jax.lax.bitcast_convert_type(_TAG | payload, jnp.float32)
        reward = jnp.where((value < 0) | (value > 255), marker, reward)
    return reward


def get_overflowed_byte(reward: np.ndarray) -> int | None:
    """Return the value that `mark_byte_overflow` put in a scalar `reward`, or None if there is none."""
    if reward.dtype.kind != "f" or not np.isnan(reward):
        return None
    payload = int(reward.astype(np.float32).view(np.int32)) - _TAG
    return payload - _PAYLOAD_BIAS if 0 <= payload < 2 * _PAYLOAD_BIAS else None
