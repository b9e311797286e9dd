"""Proximal policy optimization (Schulman et al. 2017), for discrete, continuous and nested actions."""

import functools
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import optax
from gymnasium import Space

from covey.core.pytree import Array, PyTree
from covey.core.schema import storage_keys
from covey.core.setting_types import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    UnitInterval,
)
from covey.envs.base.transition import Transition
from covey.learners import parallel
from covey.learners.algorithm import Metrics
from covey.learners.algorithms.stochastic_actor import DistributionParams, StochasticActorAlgorithm
from covey.learners.algorithms.value_scaling import scale_statistics
from covey.learners.batch_specs import Newest
from covey.learners.minibatching import scan_epochs, scan_trajectories
from covey.learners.networks.critic import Critic
from covey.learners.networks.feature_extractor import PreprocessedObservation
from covey.learners.networks.gru import get_episode_starts
from covey.learners.networks.settings import CriticSettings, MaskSettings, NetworkSettings
from covey.learners.optimizers import Optimizer, OptimizerSettings
from covey.learners.returns import compute_next_values, compute_truncated_ratio, gae
from covey.learners.reward_normalization import (
    RewardNormalizer,
    RewardScaling,
    RewardSettings,
    denormalize_values,
)
from covey.learners.running_statistics import RunningMeanVariance, Statistics, update_statistics

_MAX_LOG_RATIO = 20  # an infinite ratio would turn the zero gradient of a clipped row into NaN
_MAX_TARGET_Z_SCORE = 32
_MIN_TARGET_LIMIT = 4  # in normalized rewards, so that `return_stats` can follow a sudden rise of the scale


@dataclass(frozen=True)
class ActorCriticSettings(RewardSettings, OptimizerSettings, MaskSettings, CriticSettings, NetworkSettings):
    learning_rate: PositiveFloat = 5e-4
    """Learning rate of Adam."""
    anneal: bool = True
    """Learning rate annealing: decay it linearly over the run, to a minimum of 5%."""
    max_grad_norm: PositiveFloat = 0.5
    """Gradient clipping: the maximum norm of each network's gradient."""
    discount: UnitInterval = 0.99
    """Discount factor (gamma)."""
    gae_lambda: UnitInterval = 0.95
    """GAE's λ: 0 gives one-step TD targets, and 1 gives Monte Carlo returns up to the rollout's end."""
    entropy_weight: NonNegativeFloat = 0.0
    """Coefficient of the entropy bonus."""
    recurrent: Annotated[bool, Tag.ARCHITECTURE] = False
    """Recurrent policy: summarize the episode so far with a GRU."""
    carry_size: Annotated[PositiveInt, Tag.ARCHITECTURE] = 64
    """Hidden state size of the GRU."""
    initial_std: PositiveFloat = 1.0
    """Initial standard deviation of continuous actions, where 1 is half of their range."""
    normalize_returns: bool = True
    """Return normalization: standardize the critic's targets by their running mean and variance."""


@dataclass(frozen=True)
class Settings(ActorCriticSettings):
    epochs: PositiveInt = 10
    """Epochs: passes over each rollout."""
    minibatches: PositiveInt = 16
    """Minibatches in each epoch. It must divide the rollout's rows, or its envs if recurrent is set."""
    clip_range: PositiveFloat = 0.2
    """Clipping range ε: how far the ratio of an action's new to old probability may move from 1."""
    lag: NonNegativeInt = 0
    """Policy lag of the run. Above 0, V-trace corrects the returns for the older behavior policy."""


@storage_keys("params", "obs_stats", "return_stats", "reward_scaling", optimizer_state="optimizer")
class State(NamedTuple):
    params: dict[str, PyTree]  # "actor" (with the shared encoder) and "critic"
    optimizer_state: dict[str, optax.OptState]  # for each key of `params`
    obs_stats: Statistics
    return_stats: RunningMeanVariance  # of the returns of normalized rewards
    reward_scaling: RewardScaling | None = None


class Extras(TypedDict):
    """What `act` records in `Transition.extras`.

    Its keys are stored in checkpoints, so they must not change.
    """

    log_prob: jax.Array  # [T, B] of the action, under the behavior policy
    carry: PyTree  # [T, B, carry_size] the GRU's state before the step, if the policy is recurrent


class LossInputs(NamedTuple):
    """The inputs of the loss, for a whole rollout or a minibatch."""

    inputs: PreprocessedObservation
    action: PyTree  # [*batch, ...]
    log_prob: jax.Array  # [*batch] under the behavior policy
    advantage: jax.Array  # [*batch]
    target: jax.Array  # [*batch] the critic's target: the normalized return
    valid: Array | None  # [*batch]


class PPO(StochasticActorAlgorithm):
    """PPO with the clipped surrogate objective, GAE, and separate optimizers for the actor and the critic."""

    Settings: ClassVar[type[Any]] = Settings

    def __init__(self, settings: Any, observation_space: Space, action_space: Space) -> None:
        carry_size = settings.carry_size if settings.recurrent else 0
        super().__init__(settings, observation_space, action_space, carry_size)
        self.critic = Critic(settings, self.inputs)
        self.optimizer = Optimizer(settings, settings.max_grad_norm, epsilon=1e-5)
        self.reward_normalizer = RewardNormalizer(settings.discount, settings.normalize_rewards)

    @staticmethod
    def needs_trajectories(settings: Any) -> bool:
        return settings.recurrent

    @property
    def reads(self) -> Newest:
        return Newest(updates=self.settings.epochs * self.settings.minibatches)

    @property
    def independent_outputs(self) -> tuple[str, ...]:
        """The critic's outputs, by storage key, unless it shares a learned encoder with the actor."""
        if self.inputs.has_encoder_params:
            return ()
        return ("state/params/critic", "state/optimizer/critic", "metrics/value_loss")

    def init(self, key: jax.Array) -> State:
        actor_key, critic_key = jax.random.split(key)
        params = {
            "actor": self.init_actor(actor_key, key, self.settings.initial_std),
            "critic": self.critic.init(critic_key),
        }
        optimizer_state = {name: self.optimizer.init(params, subtree=name) for name in params}
        return State(
            params=params,
            optimizer_state=optimizer_state,
            obs_stats=self.inputs.init_statistics(),
            return_stats=RunningMeanVariance.create(),
            reward_scaling=self.reward_normalizer.init(),
        )

    def compute_extras(
        self, distribution_params: DistributionParams, action: PyTree, carry: PyTree
    ) -> Extras:
        return Extras(log_prob=self.actions.log_prob(*distribution_params, action), carry=carry)

    def update(
        self, state: State, batch: Transition, key: jax.Array, progress: jax.Array
    ) -> tuple[State, Metrics]:
        state, rows = self.compute_advantages(state, batch, use_vtrace=self.settings.lag > 0)
        step = functools.partial(self.apply_gradient_step, progress=progress)
        scan = scan_trajectories if self.settings.recurrent else scan_epochs
        return scan(step, state, rows, key, self.settings.epochs, self.settings.minibatches)

    def compute_advantages(
        self, state: State, batch: Transition, use_vtrace: bool = False
    ) -> tuple[State, LossInputs]:
        """Update the running statistics with a rollout, and compute its advantages and value targets.

        Args:
            state: The learner state.
            batch: The rollout, [T, B, ...].
            use_vtrace: Whether to correct for a behavior policy that is older than the current one.

        Returns:
            The state with the new statistics, and the loss inputs, [T, B, ...].
        """
        state, batch = self.normalize_rewards(state, batch)

        # The statistics are updated first, so that a saved policy was trained with its own statistics. Ratios
        # then start slightly off 1, but are still correct, because `act` recorded the probabilities.
        state = state._replace(obs_stats=update_statistics(state.obs_stats, batch.obs, batch.valid))
        actor_params = state.params["actor"]
        extras: Extras = batch.extras
        preprocessed_obs = self.inputs.preprocess(state.obs_stats, batch.obs)
        if self.settings.recurrent:
            preprocessed_obs = preprocessed_obs._replace(
                carry=extras["carry"], episode_starts=get_episode_starts(batch)
            )
        features = self.inputs.encode(actor_params["encoder"], preprocessed_obs)

        ratios = None
        if use_vtrace:
            distribution_params = self.apply_actor(actor_params, features, preprocessed_obs.action_mask)
            log_prob = self.actions.log_prob(*distribution_params, batch.action)
            ratios = compute_truncated_ratio(log_prob, extras["log_prob"])

        values = self._apply_critic(state, preprocessed_obs, features)
        next_carry = self.inputs.get_carry(features)
        if preprocessed_obs.encoder_inputs:  # an encoder is too expensive to run again on every observation
            value_function = functools.partial(self._compute_normalized_value, state)
            next_values = compute_next_values(batch, values, value_function, batch.next_obs, next_carry)
        else:
            next_values = self._compute_normalized_value(state, batch.next_obs, next_carry)

        advantage = gae(batch, values, next_values, self.settings.discount, self.settings.gae_lambda, ratios)
        returns = values + (advantage if ratios is None else ratios * advantage)
        if self.settings.normalize_returns:
            if self.settings.normalize_rewards:
                returns = _winsorize_returns(returns, state.return_stats)
            state = state._replace(return_stats=state.return_stats.update(returns, batch.valid))
        target = state.return_stats.normalize(returns)
        return state, LossInputs(
            preprocessed_obs, batch.action, extras["log_prob"], advantage, target, batch.valid
        )

    def normalize_rewards(self, state: State, batch: Transition) -> tuple[State, Transition]:
        """Normalize the batch's rewards, and convert the critic's values to any new scale."""
        batch, scaling, correction = self.reward_normalizer.normalize(state.reward_scaling, batch)
        if correction is not None:
            state = state._replace(return_stats=scale_statistics(state.return_stats, correction))
        return state._replace(reward_scaling=scaling), batch

    def compute_value(self, state: State, obs: PyTree, carry: PyTree = ()) -> jax.Array:
        """Return V(obs), in the env's units."""
        value = self._compute_normalized_value(state, obs, carry)
        return denormalize_values(value, state.reward_scaling)

    def _compute_normalized_value(self, state: State, obs: PyTree, carry: PyTree) -> jax.Array:
        preprocessed_obs = self.inputs.preprocess(state.obs_stats, obs, carry)
        features = self.inputs.encode(state.params["actor"]["encoder"], preprocessed_obs)
        return self._apply_critic(state, preprocessed_obs, features)

    def _apply_critic(
        self, state: State, preprocessed_obs: PreprocessedObservation, features: jax.Array
    ) -> jax.Array:
        normalized_values = self.critic.apply(state.params["critic"], preprocessed_obs, features)
        return state.return_stats.denormalize(normalized_values)

    def apply_gradient_step(
        self, state: State, rows: LossInputs, progress: jax.Array
    ) -> tuple[State, Metrics]:
        """Update the actor and the critic on one minibatch."""
        grads, metrics = self.compute_gradients(state.params, rows)
        params = {}
        optimizer_state = {}
        for name, subtree_state in state.optimizer_state.items():
            params[name], optimizer_state[name] = self.optimizer.apply_gradients(
                state.params, grads, subtree_state, progress, subtree=name
            )
        return state._replace(params=params, optimizer_state=optimizer_state), metrics

    def compute_gradients(self, params: PyTree, rows: LossInputs) -> tuple[PyTree, Metrics]:
        """Standardize a minibatch's advantages, and return its mean loss's gradient and metrics."""
        row_weights = parallel.compute_row_weights(rows.valid, rows.advantage.shape)
        rows = rows._replace(advantage=parallel.standardize(rows.advantage, row_weights))
        return parallel.gradient(self.loss, params, rows, rows.valid)

    def loss(self, params: PyTree, rows: LossInputs) -> tuple[jax.Array, Metrics]:
        """Return each row's loss, policy_loss + ½ (V − target)² − entropy_weight × entropy (eq. 9)."""
        features = self.inputs.encode(params["actor"]["encoder"], rows.inputs)
        distribution_params = self.apply_actor(params["actor"], features, rows.inputs.action_mask)
        log_prob = self.actions.log_prob(*distribution_params, rows.action)
        policy_loss, metrics = self.policy_loss(log_prob, rows)
        value = self.critic.apply(params["critic"], rows.inputs, self.inputs.stop_carry_gradient(features))
        value_loss = (value - rows.target) ** 2
        entropy = self.actions.entropy(*distribution_params)
        loss = policy_loss + value_loss / 2 - self.settings.entropy_weight * entropy
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, **metrics}

    def policy_loss(self, log_prob: jax.Array, rows: LossInputs) -> tuple[jax.Array, Metrics]:
        """Compute the clipped surrogate loss, −min(r A, clip(r, 1 − ε, 1 + ε) A) with r = π / π_old (eq. 7).

        Args:
            log_prob: The log probability of each row's action under the current policy.
            rows: The minibatch, with the behavior policy's `log_prob` and the standardized `advantage`.

        Returns:
            The loss of each row, and the metrics `approx_kl` and `clip_fraction` of each row.
        """
        log_ratio = log_prob - rows.log_prob
        ratio = jnp.exp(log_ratio.clip(max=_MAX_LOG_RATIO))
        clipped_ratio = ratio.clip(1 - self.settings.clip_range, 1 + self.settings.clip_range)
        loss = -jnp.minimum(ratio * rows.advantage, clipped_ratio * rows.advantage)
        return loss, {"approx_kl": ratio - 1 - log_ratio, "clip_fraction": ratio != clipped_ratio}


def _winsorize_returns(returns: jax.Array, return_stats: RunningMeanVariance) -> jax.Array:
    """Limit the critic's targets, because an outlier would stay in `return_stats` for the rest of the run."""
    limit = jnp.maximum(_MAX_TARGET_Z_SCORE * return_stats.std, _MIN_TARGET_LIMIT)
    return returns.clip(return_stats.mean.high - limit, return_stats.mean.high + limit)
