"""A gated recurrent unit (Cho et al. 2014), for recurrent policies."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from covey.core.pytree import Array
from covey.envs.base.transition import Transition
from covey.learners.networks.mlp import LayerParams, apply_dense, init_orthogonal_layers

_MAX_TIMESCALE = 100  # the longest initial timescale of a unit, in steps


@dataclass(frozen=True)
class GRU:
    """A GRU. Each of its two projections is laid out as [update gate, reset gate, candidate state]."""

    input_size: int
    size: int  # of the carry, which is the hidden state

    def init(self, key: jax.Array) -> dict[str, LayerParams]:
        """Return parameters with timescales from one step to many (Tallec and Ollivier 2018)."""
        shapes = [(self.input_size, 3 * self.size), (self.size, 3 * self.size)]
        gains = [(3 * self.size / self.input_size) ** 0.5, 3**0.5]
        input_layer, carry_layer = init_orthogonal_layers(key, shapes, gains)
        update_gate_bias = jnp.log(jnp.geomspace(1, _MAX_TIMESCALE, self.size))
        input_layer["b"] = input_layer["b"].at[: self.size].set(update_gate_bias)
        return {"input": input_layer, "carry": carry_layer}

    def apply(
        self, params: dict[str, LayerParams], inputs: Array, carry: Array, episode_starts: Array | None = None
    ) -> jax.Array:
        """Return the [*batch, size] carry after each input.

        Args:
            params: The parameters from `init`.
            inputs: [*batch, input_size] features.
            carry: The [*batch, size] carry before each input.
            episode_starts: [T, B] flags. If given, the batch is a sequence that is unrolled from `carry[0]`,
                and the carry is zeroed before each flagged step. Otherwise each row is one independent step.
        """
        input_projections = apply_dense(params["input"], inputs)
        if episode_starts is None:
            return self._update_carry(params, input_projections, carry)

        def scan_step(carry: Array, step: tuple[Array, Array]) -> tuple[jax.Array, jax.Array]:
            input_projection, is_start = step
            next_carry = self._update_carry(params, input_projection, jnp.where(is_start[:, None], 0, carry))
            return next_carry, next_carry

        _, carries = jax.lax.scan(scan_step, carry[0], (input_projections, episode_starts))
        return carries

    def _update_carry(
        self, params: dict[str, LayerParams], input_projection: Array, carry: Array
    ) -> jax.Array:
        carry_projection = apply_dense(params["carry"], carry)
        gates = jax.nn.sigmoid((input_projection + carry_projection)[..., : -self.size])
        update_gate, reset_gate = jnp.split(gates, 2, axis=-1)
        candidate = jnp.tanh(
            input_projection[..., -self.size :] + reset_gate * carry_projection[..., -self.size :]
        )
        return candidate + update_gate * (carry - candidate)


def get_episode_starts(batch: Transition) -> jax.Array:
    """Return [T, B] flags of the steps at which the policy acted with a reset carry.

    Step 0 is never flagged, because the carry that the rollout recorded for it is already reset.
    """
    return jnp.roll(batch.done | ~batch.valid_mask, 1, axis=0).at[0].set(False)
