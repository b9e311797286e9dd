"""Behavior cloning: maximum likelihood of the logged actions, optionally with differential privacy."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import optax

from covey.core.pytree import PyTree
from covey.core.schema import storage_keys
from covey.envs.base.transition import Transition
from covey.learners import parallel
from covey.learners.algorithm import Metrics
from covey.learners.algorithms.offline import OfflineAlgorithm, OfflineSettings
from covey.learners.batch_specs import Logged, LoggedEpisodes
from covey.learners.minibatching import scan_replay_batches
from covey.learners.networks.feature_extractor import PreprocessedObservation
from covey.learners.privacy import dp_statistics
from covey.learners.privacy.dp_aggregation import PrivacySettings, PrivateMean, QueryState
from covey.learners.running_statistics import Statistics, update_statistics


@dataclass(frozen=True)
class Settings(PrivacySettings, OfflineSettings):
    pass


@storage_keys("params", "obs_stats", optimizer_state="optimizer", query_state="queries")
class State(NamedTuple):
    params: dict[str, PyTree]  # "actor"
    optimizer_state: optax.OptState
    obs_stats: Statistics
    query_state: QueryState | None = None  # in a private run


class LossInputs(NamedTuple):
    """The inputs of the loss, for N transitions."""

    inputs: PreprocessedObservation
    action: PyTree  # [N, ...]


class BC(OfflineAlgorithm):
    """Behavior cloning. With the privacy settings, each update is a DP-SGD step over sampled episodes."""

    Settings: ClassVar[type[Any]] = Settings

    @property
    def reads(self) -> Logged | LoggedEpisodes:
        return self.private_mean.batch_spec if self.settings.is_private else super().reads

    @functools.cached_property
    def private_mean(self) -> PrivateMean:
        """The mechanism that aggregates the episodes' gradients and observation residuals."""
        param_shapes = jax.eval_shape(lambda: {"actor": self.init_offline_actor(jax.random.key(0))})
        residual_shapes = dp_statistics.get_residual_shapes(jax.eval_shape(self.inputs.init_statistics))
        return PrivateMean(self.settings, param_shapes, residual_shapes)

    def init(self, key: jax.Array) -> State:
        params = {"actor": self.init_offline_actor(key)}
        query_state = self.private_mean.init() if self.settings.is_private else None
        return State(params, self.optimizer.init(params), self.inputs.init_statistics(), query_state)

    def update(
        self, state: State, batch: Transition, key: jax.Array, progress: jax.Array
    ) -> tuple[State, Metrics]:
        if self.settings.is_private:
            return scan_replay_batches(
                functools.partial(self.apply_private_step, progress=progress), state, batch
            )
        obs_stats = update_statistics(state.obs_stats, batch.obs, batch.valid)

        def step(state: State, transitions: Transition) -> tuple[State, Metrics, float]:
            rows = LossInputs(self.inputs.preprocess(obs_stats, transitions.obs), transitions.action)
            grads, metrics = parallel.gradient(self.loss, state.params, rows)
            params, optimizer_state = self.optimizer.apply_gradients(
                state.params, grads, state.optimizer_state, progress
            )
            return State(params, optimizer_state, obs_stats), metrics, 0.0

        return scan_replay_batches(step, state._replace(obs_stats=obs_stats), batch)

    def loss(self, params: PyTree, rows: LossInputs) -> tuple[jax.Array, Metrics]:
        """Return each row's negative log-likelihood, −log π(a | s)."""
        preprocessed_obs, action = rows
        features = self.inputs.encode(params["actor"]["encoder"], preprocessed_obs)
        distribution_params = self.apply_actor(params["actor"], features, preprocessed_obs.action_mask)
        loss = -self.actions.log_prob(*distribution_params, action)
        return loss, {"policy_loss": loss, "entropy": self.actions.entropy(*distribution_params)}

    def apply_private_step(
        self, state: State, episodes: Transition, progress: jax.Array
    ) -> tuple[State, Metrics, float]:
        """Take one private step. The data affects the state and the metrics only through the noisy mean."""
        assert state.query_state is not None

        def compute_contribution(obs: PyTree, action: PyTree) -> tuple[PyTree, PyTree]:
            rows = LossInputs(self.inputs.preprocess(state.obs_stats, obs), action)
            grads = jax.grad(lambda params: self.loss(params, rows)[0].mean())(state.params)
            return grads, dp_statistics.compute_residuals(state.obs_stats, obs)

        (grads, residuals), query_state = self.private_mean.aggregate_contributions(
            state.query_state, compute_contribution, episodes
        )
        params, optimizer_state = self.optimizer.apply_gradients(
            state.params, grads, state.optimizer_state, progress
        )
        obs_stats = dp_statistics.apply_residuals(state.obs_stats, residuals, progress)
        metrics = self.private_mean.get_metrics(query_state)
        return State(params, optimizer_state, obs_stats, query_state), metrics, 0.0
