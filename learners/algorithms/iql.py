"""Implicit Q-learning (Kostrikov et al. 2021), which evaluates only the actions that are in the dataset."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from gymnasium import Space

from covey.core.pytree import PyTree
from covey.core.schema import storage_keys
from covey.core.setting_types import NonNegativeFloat, PositiveInt, UnitInterval
from covey.envs.base.transition import Transition
from covey.learners import parallel
from covey.learners.algorithm import Metrics
from covey.learners.algorithms.offline import OfflineAlgorithm, OfflineSettings
from covey.learners.algorithms.value_scaling import (
    compute_squared_errors,
    denormalize_mean_q,
    scale_statistics,
)
from covey.learners.minibatching import scan_replay_batches
from covey.learners.networks.critic import Critic
from covey.learners.networks.feature_extractor import PreprocessedObservation
from covey.learners.networks.mlp import Activation
from covey.learners.networks.settings import CriticSettings
from covey.learners.returns import compute_discounts
from covey.learners.reward_normalization import RewardNormalizer, RewardScaling, RewardSettings
from covey.learners.running_statistics import RunningMeanVariance, Statistics, update_statistics

_MAX_REGRESSION_WEIGHT = 100.0
_MAX_COUNTED_REWARD = 16.0  # after normalization, so that no outlier dominates `reward_moments`


@dataclass(frozen=True)
class Settings(RewardSettings, CriticSettings, OfflineSettings):
    hidden: tuple[PositiveInt, ...] = (128, 128)
    """Hidden layer sizes of each network. With none, the networks are linear."""
    activation: Activation = "relu"
    """Activation function after each hidden layer."""
    discount: UnitInterval = 0.99
    """Discount factor (gamma)."""
    target_rate: UnitInterval = 0.01
    """Polyak averaging rate: how far the target critics move toward the critics at each update."""
    expectile: UnitInterval = 0.8
    """Expectile τ of the value function: 0.5 fits the mean Q of the logged actions, and 1 their maximum."""
    advantage_weight: NonNegativeFloat = 3.0
    """Inverse temperature beta of the policy's weights, per standard deviation of advantage. 0 gives BC."""


@storage_keys(
    "params",
    "obs_stats",
    "reward_scaling",
    reward_moments="reward_stats",
    target_params="target",
    optimizer_state="optimizer",
)
class State(NamedTuple):
    params: dict[str, PyTree]  # "actor" (with the shared encoder), "critics" and "value"
    target_params: PyTree  # of the critics
    optimizer_state: optax.OptState
    obs_stats: Statistics
    reward_moments: RunningMeanVariance  # of the normalized rewards, including zeros
    reward_scaling: RewardScaling | None = None


class LossInputs(NamedTuple):
    """The inputs of the loss, for N transitions."""

    inputs: PreprocessedObservation
    action: PyTree  # [N, ...]
    target_q: jax.Array  # [N] the minimum of the target critics' Q(s, a)
    td_target: jax.Array  # [N] r + gamma V(s'), which the critics fit


class IQL(OfflineAlgorithm):
    """IQL with twin critics, an expectile value function and advantage-weighted regression."""

    Settings: ClassVar[type[Any]] = Settings

    def __init__(self, settings: Any, observation_space: Space, action_space: Space) -> None:
        super().__init__(settings, observation_space, action_space)
        self.critic = Critic(settings, self.inputs, self.actions.size, output_gain=0.01)
        self.value_network = Critic(settings, self.inputs, output_gain=0.01)
        self.reward_normalizer = RewardNormalizer(settings.discount, settings.normalize_rewards)

    def init(self, key: jax.Array) -> State:
        actor_key, value_key, *critic_keys = jax.random.split(key, 4)
        critic_params = [self.critic.init(critic_key) for critic_key in critic_keys]
        params = {
            "actor": self.init_offline_actor(actor_key),
            "critics": critic_params,
            "value": self.value_network.init(value_key),
        }
        return State(
            params=params,
            target_params=critic_params,
            optimizer_state=self.optimizer.init(params),
            obs_stats=self.inputs.init_statistics(),
            reward_moments=RunningMeanVariance.create(),
            reward_scaling=self.reward_normalizer.init(),
        )

    def update(
        self, state: State, batch: Transition, key: jax.Array, progress: jax.Array
    ) -> tuple[State, Metrics]:
        state, batch = self.normalize_rewards(state, batch)
        state = state._replace(obs_stats=update_statistics(state.obs_stats, batch.obs, batch.valid))

        def step(state: State, transitions: Transition) -> tuple[State, Metrics, float]:
            rows = self.compute_targets(state, transitions)
            grads, metrics = parallel.gradient(self.loss, state.params, rows)
            params, optimizer_state = self.optimizer.apply_gradients(
                state.params, grads, state.optimizer_state, progress
            )
            target_params = optax.incremental_update(
                params["critics"], state.target_params, self.settings.target_rate
            )
            state = state._replace(
                params=params, target_params=target_params, optimizer_state=optimizer_state
            )
            return state, metrics, 0.0

        state, metrics = scan_replay_batches(step, state, batch)
        q_unit = _compute_root_mean_square(state.reward_moments)
        return state, denormalize_mean_q(metrics, state.reward_scaling, q_unit)

    def normalize_rewards(self, state: State, batch: Transition) -> tuple[State, Transition]:
        """Normalize the batch's rewards, and add them to `reward_moments`."""
        batch, scaling, correction = self.reward_normalizer.normalize(state.reward_scaling, batch)
        moments = state.reward_moments
        counted_reward = batch.reward
        if correction is not None:
            moments = scale_statistics(moments, correction)
            counted_reward = counted_reward.clip(-_MAX_COUNTED_REWARD, _MAX_COUNTED_REWARD)
        moments = moments.update(counted_reward, batch.valid)
        return state._replace(reward_moments=moments, reward_scaling=scaling), batch

    def compute_targets(self, state: State, transitions: Transition) -> LossInputs:
        """Compute the regression targets of the value function and of the critics.

        Rewards are divided by their root mean square, which raises sparse ones above the critics' noise.
        """
        encoder_params = state.params["actor"]["encoder"]
        preprocessed_obs = self.inputs.preprocess(state.obs_stats, transitions.obs)
        preprocessed_next_obs = self.inputs.preprocess(state.obs_stats, transitions.next_obs)
        features = self.inputs.encode(encoder_params, preprocessed_obs)
        q_values = self.compute_q_values(state.target_params, preprocessed_obs, features, transitions.action)
        target_q = q_values.min(0)
        next_features = self.inputs.encode(encoder_params, preprocessed_next_obs)
        next_value = self.value_network.apply(state.params["value"], preprocessed_next_obs, next_features)
        reward = transitions.reward / _compute_root_mean_square(state.reward_moments)
        td_target = reward + compute_discounts(transitions, self.settings.discount) * next_value
        return LossInputs(preprocessed_obs, transitions.action, target_q, td_target)

    def compute_q_values(
        self,
        critic_params: PyTree,
        preprocessed_obs: PreprocessedObservation,
        features: jax.Array,
        action: PyTree,
    ) -> jax.Array:
        """Return Q(s, a) of both critics, [2, N]."""
        action_features = self.actions.encode_action(action)
        return jnp.stack(
            [
                self.critic.apply(params, preprocessed_obs, features, action_features)
                for params in critic_params
            ]
        )

    def loss(self, params: PyTree, rows: LossInputs) -> tuple[jax.Array, Metrics]:
        """Return the sum of three losses for each row, where A = target_q − V(s).

        - Value function (eq. 5): |τ − 1(A < 0)| A².
        - Critics (eq. 6): (Q(s, a) − td_target)².
        - Actor (eq. 7): −exp(beta A) log π(a | s), with A standardized over the batch.
        """
        expectile = self.settings.expectile
        features = self.inputs.encode(params["actor"]["encoder"], rows.inputs)
        advantage = rows.target_q - self.value_network.apply(params["value"], rows.inputs, features)
        value_loss = jnp.where(advantage > 0, expectile, 1 - expectile) * advantage**2

        td_errors = (
            self.compute_q_values(params["critics"], rows.inputs, features, rows.action) - rows.td_target
        )
        q_loss = compute_squared_errors(td_errors, self.settings.normalize_rewards).sum(0)

        z_score = parallel.standardize(
            jax.lax.stop_gradient(advantage), parallel.compute_row_weights(None, advantage.shape)
        )
        weight = jnp.minimum(jnp.exp(self.settings.advantage_weight * z_score), _MAX_REGRESSION_WEIGHT)
        distribution_params = self.apply_actor(params["actor"], features, rows.inputs.action_mask)
        policy_loss = -weight * self.actions.log_prob(*distribution_params, rows.action)

        metrics = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "q_loss": q_loss,
            "mean_q": rows.target_q,
        }
        return value_loss + q_loss + policy_loss, metrics


def _compute_root_mean_square(moments: RunningMeanVariance) -> jax.Array:
    return jnp.hypot(moments.mean.high, moments.std)
