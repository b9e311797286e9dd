"""IMPALA (Espeholt et al. 2018): one pass over each rollout, with V-trace to correct for policy lag."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from covey.core.pytree import PyTree
from covey.core.setting_types import NonNegativeFloat, PositiveFloat, PositiveInt, UnitInterval
from covey.envs.base.transition import Transition
from covey.learners import parallel
from covey.learners.algorithm import Metrics
from covey.learners.algorithms.ppo import PPO, ActorCriticSettings, LossInputs, State
from covey.learners.batch_specs import Newest
from covey.learners.returns import compute_truncated_ratio


@dataclass(frozen=True)
class Settings(ActorCriticSettings):
    minibatches: PositiveInt = 2
    """Minibatches in each rollout. Each holds the trajectories of an equal number of envs."""
    learning_rate: PositiveFloat = 2e-3
    """Learning rate of Adam."""
    gae_lambda: UnitInterval = 1.0
    """GAE's λ: 0 gives one-step TD targets, and 1 gives Monte Carlo returns up to the rollout's end."""
    entropy_weight: NonNegativeFloat = 0.01
    """Coefficient of the entropy bonus."""


class IMPALA(PPO):
    """The V-trace actor-critic, with PPO's networks, running statistics and action selection."""

    Settings: ClassVar[type[Any]] = Settings

    @staticmethod
    def needs_trajectories(settings: Any) -> bool:
        return True

    @property
    def reads(self) -> Newest:
        return Newest(updates=self.settings.minibatches)

    @property
    def independent_outputs(self) -> tuple[str, ...]:
        return ()  # each minibatch's targets depend on both networks after the previous minibatch

    def update(
        self, state: State, batch: Transition, key: jax.Array, progress: jax.Array
    ) -> tuple[State, Metrics]:
        def step(state: State, trajectories: Transition) -> tuple[State, Metrics]:
            state, rows = self.compute_advantages(state, trajectories, use_vtrace=True)
            rows = rows._replace(advantage=rows.advantage / state.return_stats.std)
            return self.apply_gradient_step(state, rows, progress)

        def split_envs(leaf: jax.Array) -> jax.Array:
            return jnp.stack(jnp.split(leaf, self.settings.minibatches, axis=1))

        state, metrics = jax.lax.scan(step, state, jax.tree.map(split_envs, batch))
        return state, jax.tree.map(jnp.mean, metrics)

    def compute_gradients(self, params: PyTree, rows: LossInputs) -> tuple[PyTree, Metrics]:
        """Return the gradient of a minibatch's mean loss, with the metrics.

        Advantages are not standardized. Without PPO's clipping, the amplified noise would destroy a policy
        that has converged.
        """
        return parallel.gradient(self.loss, params, rows, rows.valid)

    def policy_loss(self, log_prob: jax.Array, rows: LossInputs) -> tuple[jax.Array, Metrics]:
        """Return each row's V-trace policy loss, −stop_gradient(min(1, π / μ)) A log π (section 4.2)."""
        ratio = jax.lax.stop_gradient(compute_truncated_ratio(log_prob, rows.log_prob))
        return -ratio * rows.advantage * log_prob, {"mean_ratio": ratio}
