"""Soft actor-critic with twin critics and a learned temperature (Haarnoja et al. 2018, arXiv 1812.05905)."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from gymnasium import Space
from jax.lax import stop_gradient

from covey.core.pytree import Array, PyTree
from covey.core.schema import storage_keys
from covey.core.setting_types import PositiveFloat, UnitInterval
from covey.envs.base.action_transform import is_bounded
from covey.envs.base.spaces import SpaceLayout
from covey.envs.base.transition import Transition
from covey.learners import parallel
from covey.learners.algorithm import Algorithm, Decision, Metrics
from covey.learners.algorithms import glitch_filter, off_policy
from covey.learners.algorithms.value_scaling import (
    compute_squared_errors,
    denormalize_mean_q,
    scale_output_layer,
)
from covey.learners.batch_specs import Replay
from covey.learners.minibatching import scan_replay_batches
from covey.learners.networks.critic import Critic
from covey.learners.networks.distributions import SquashedGaussian
from covey.learners.networks.feature_extractor import Inputs, PreprocessedObservation
from covey.learners.networks.settings import CriticSettings
from covey.learners.optimizers import Optimizer
from covey.learners.returns import compute_discounts
from covey.learners.reward_normalization import RewardNormalizer, RewardScaling
from covey.learners.running_statistics import Statistics, update_statistics

# Rewards from 0.5 to 8 stay as they are, because published temperatures and learning rates assume them.
_REWARD_MAGNITUDE = 2.0
_REWARD_TOLERANCE = 4.0


@dataclass(frozen=True)
class Settings(CriticSettings, off_policy.Settings):
    target_rate: UnitInterval = 0.005
    """Polyak averaging rate: how far the target critics move toward the critics at each update."""
    initial_temperature: PositiveFloat = 1.0
    """Initial entropy temperature alpha. It is then tuned toward an entropy of −1 per action dimension."""


@storage_keys(
    "params",
    "obs_stats",
    "reward_scaling",
    "glitch_buckets",
    target_params="target",
    optimizer_state="optimizer",
)
class State(NamedTuple):
    params: dict[str, PyTree]  # "encoder", "actor", "log_temperature" and "critics"
    target_params: PyTree  # of the critics
    optimizer_state: optax.OptState
    obs_stats: Statistics
    reward_scaling: RewardScaling | None = None
    glitch_buckets: jax.Array | None = None  # see `clip_glitches`


class LossInputs(NamedTuple):
    """The inputs of the loss, for N transitions."""

    inputs: PreprocessedObservation
    action: jax.Array  # [N, action_size] from the replay buffer
    td_target: Array  # [N]
    noise: jax.Array  # [N, action_size] for the actor's reparameterized sample


class SAC(Algorithm):
    """SAC with a tanh-squashed Gaussian policy, for bounded continuous actions."""

    Settings: ClassVar[type[Any]] = Settings
    action_space_requirement: ClassVar[str] = "Box actions with finite bounds"

    def __init__(self, settings: Any, observation_space: Space, action_space: Space) -> None:
        super().__init__(settings, observation_space, action_space)
        self.inputs = Inputs(settings, observation_space)
        self.actions = SquashedGaussian(action_space)
        self.actor = settings.head(self.inputs.size, 2 * self.actions.size, output_gain=0.01)
        self.critic = Critic(settings, self.inputs, self.actions.size, output_gain=0.01)
        self.optimizer = Optimizer(settings)
        self.reward_normalizer = RewardNormalizer(
            settings.discount, settings.normalize_rewards, _REWARD_MAGNITUDE, _REWARD_TOLERANCE
        )

    @staticmethod
    def fits(action_space: Space) -> bool:
        return all(is_bounded(leaf.space) for leaf in SpaceLayout(action_space, "action").leaves)

    @property
    def reads(self) -> Replay:
        return self.settings.batch_spec

    def init(self, key: jax.Array) -> State:
        actor_key, *critic_keys = jax.random.split(key, 3)
        params = {
            "encoder": self.inputs.init_encoder(key),
            "actor": self.actor.init(actor_key),
            "log_temperature": jnp.float32(math.log(self.settings.initial_temperature)),
            "critics": [self.critic.init(critic_key) for critic_key in critic_keys],
        }
        return State(
            params=params,
            target_params=params["critics"],
            optimizer_state=self.optimizer.init(params),
            obs_stats=self.inputs.init_statistics(),
            reward_scaling=self.reward_normalizer.init(),
            glitch_buckets=glitch_filter.init_buckets() if self.settings.normalize_rewards else None,
        )

    # Acting

    def weights(self, state: State) -> PyTree:
        return {"encoder": state.params["encoder"], "actor": state.params["actor"], "obs": state.obs_stats}

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.normal(key, (*shape, self.actions.size), jnp.float32)

    def act(self, weights: PyTree, obs: PyTree, noise: jax.Array | None, carry: PyTree) -> Decision:
        features = self.inputs(weights["encoder"], weights["obs"], obs)
        outputs = self.actor.apply(weights["actor"], features)
        action, _ = self.actions.sample(outputs, 0.0 if noise is None else noise)
        return Decision(self.actions.unflatten(action))

    # Learning

    def update(
        self, state: State, batch: Transition, key: jax.Array, progress: jax.Array
    ) -> tuple[State, Metrics]:
        state, batch = self.normalize_rewards(state, batch)
        obs_stats = update_statistics(state.obs_stats, batch.obs, batch.valid)

        def step(state: State, transitions: Transition) -> tuple[State, Metrics, jax.Array]:
            action_noise = transitions.extras[:, 0]
            next_action_noise = transitions.extras[:, 1]
            action = self.actions.flatten(transitions.action)
            td_target = self.compute_td_target(state, transitions, next_action_noise)
            rows = LossInputs(
                self.inputs.preprocess(obs_stats, transitions.obs), action, td_target, action_noise
            )
            grads, metrics, td_errors = parallel.gradient(
                self.loss, state.params, rows, weight=transitions.weight
            )
            params, optimizer_state = self.optimizer.apply_gradients(
                state.params, grads, state.optimizer_state, progress
            )
            target_params = optax.incremental_update(
                params["critics"], state.target_params, self.settings.target_rate
            )
            state = state._replace(
                params=params, target_params=target_params, optimizer_state=optimizer_state
            )
            return state, metrics, self.reward_normalizer.compute_priorities(td_errors)

        # Each transition needs noise for two actions, at `obs` and at `next_obs`. It is sampled for all the
        # updates at once, and is sliced with the batch.
        batch = batch._replace(extras=self.noise(key, (*batch.reward.shape, 2)))
        state, metrics = scan_replay_batches(step, state._replace(obs_stats=obs_stats), batch)
        return state, denormalize_mean_q(metrics, state.reward_scaling)

    def normalize_rewards(self, state: State, batch: Transition) -> tuple[State, Transition]:
        """Normalize the batch's rewards, and convert the critics' Q to any new scale."""
        batch, scaling, correction = self.reward_normalizer.normalize(state.reward_scaling, batch)
        if correction is not None:
            critics = [scale_output_layer(params, correction) for params in state.params["critics"]]
            targets = [scale_output_layer(params, correction) for params in state.target_params]
            state = state._replace(params=state.params | {"critics": critics}, target_params=targets)
        if state.glitch_buckets is not None:
            buckets, batch = glitch_filter.clip_glitches(state.glitch_buckets, batch, self.settings.n_step)
            state = state._replace(glitch_buckets=buckets)
        return state._replace(reward_scaling=scaling), batch

    def compute_q_values(
        self,
        critic_params: PyTree,
        preprocessed_obs: PreprocessedObservation,
        features: jax.Array,
        action: jax.Array,
    ) -> jax.Array:
        """Return Q(s, a) of both critics, [2, N]."""
        return jnp.stack(
            [self.critic.apply(params, preprocessed_obs, features, action) for params in critic_params]
        )

    def compute_td_target(self, state: State, transitions: Transition, noise: jax.Array) -> Array:
        """Return the soft TD target, r + gamma (min Q_target(s', a') − alpha log π(a' | s')) (eqs. 2, 3)."""
        preprocessed_next_obs = self.inputs.preprocess(state.obs_stats, transitions.next_obs)
        features = self.inputs.encode(state.params["encoder"], preprocessed_next_obs)
        next_action, log_prob = self.actions.sample(self.actor.apply(state.params["actor"], features), noise)
        next_q_values = self.compute_q_values(
            state.target_params, preprocessed_next_obs, features, next_action
        )
        next_q = next_q_values.min(0)
        soft_value = next_q - jnp.exp(state.params["log_temperature"]) * log_prob
        return transitions.reward + compute_discounts(transitions, self.settings.discount) * soft_value

    def loss(self, params: PyTree, rows: LossInputs) -> tuple[jax.Array, Metrics, jax.Array]:
        """Return the sum of three losses for each row, its metrics and its absolute TD error.

        Each loss has a gradient only with respect to its own parameters.

        - Critics (eq. 5): ½ (Q(s, a) − td_target)².
        - Actor (eq. 9): alpha log π(ã | s) − min Q(s, ã), where ã is sampled from π.
        - Temperature (eq. 18): −log alpha (log π(ã | s) + target_entropy).
        """
        features = self.inputs.encode(params["encoder"], rows.inputs)
        td_errors = (
            self.compute_q_values(params["critics"], rows.inputs, features, rows.action) - rows.td_target
        )
        value_loss = compute_squared_errors(td_errors, self.settings.normalize_rewards).sum(0) / 2

        features = stop_gradient(features)  # only the critics train the encoder (Yarats et al. 2019)
        action, log_prob = self.actions.sample(self.actor.apply(params["actor"], features), rows.noise)
        q = self.compute_q_values(stop_gradient(params["critics"]), rows.inputs, features, action).min(0)
        temperature = jnp.exp(stop_gradient(params["log_temperature"]))
        policy_loss = temperature * log_prob - q

        # The target entropy is −action_size.
        temperature_loss = -params["log_temperature"] * stop_gradient(log_prob - self.actions.size)

        metrics = {"value_loss": value_loss, "mean_q": q, "entropy": -log_prob, "temperature": temperature}
        return value_loss + policy_loss + temperature_loss, metrics, jnp.abs(td_errors).mean(0)
