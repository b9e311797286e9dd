"""Deep Q-learning (Mnih et al. 2015), with double Q-learning, a dueling head and Ape-X's per-env ε."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from gymnasium import Space, spaces

from covey.core.pytree import Array, PyTree
from covey.core.schema import storage_keys
from covey.core.setting_types import NonNegativeFloat, PositiveFloat, PositiveInt, Tag, UnitInterval
from covey.envs.base.transition import Transition
from covey.learners import parallel
from covey.learners.algorithm import Algorithm, Decision, Metrics
from covey.learners.algorithms import off_policy
from covey.learners.algorithms.value_scaling import denormalize_mean_q, scale_output_layer
from covey.learners.batch_specs import Replay
from covey.learners.minibatching import scan_replay_batches
from covey.learners.networks.feature_extractor import Inputs, PreprocessedObservation
from covey.learners.networks.settings import MaskSettings
from covey.learners.optimizers import Optimizer
from covey.learners.returns import compute_discounts
from covey.learners.reward_normalization import RewardNormalizer, RewardScaling
from covey.learners.running_statistics import Statistics, update_statistics

_EPSILON_PROGRESS_KEY = "settled"  # its key in the weights, which policy files store
_REWARD_UNITS_KEY = "reward_units"

type FinalEpsilon = jax.Array
"""DQN's carry, [B]: each env's ε after annealing. `act` has no other input that identifies an env."""


@dataclass(frozen=True)
class Settings(MaskSettings, off_policy.Settings):
    updates_per_step: PositiveFloat = 0.25
    """Update-to-data ratio: gradient steps for each env step after the warm-up."""
    batch_size: PositiveInt = 128
    """Batch size: transitions in each update."""
    n_step: PositiveInt = 3
    """N-step returns: the number of rewards in a TD target before it bootstraps."""
    learning_rate: PositiveFloat = 1e-3
    """Learning rate of Adam."""
    anneal: bool = True
    """Learning rate annealing: decay it linearly over the run, to a minimum of 5%."""
    max_grad_norm: PositiveFloat = 10.0
    """Gradient clipping: the maximum global norm of the gradient."""
    target_period: PositiveInt = 100
    """Target network period: updates between copies of the online network."""
    double_q: bool = True
    """Double Q-learning: the online network selects the next action, and the target network evaluates it."""
    duelling: Annotated[bool, Tag.ARCHITECTURE] = True
    """Dueling head: estimate the state value and the action advantages separately."""
    epsilon: UnitInterval = 0.4
    """Final ε, the probability of a random action, in the env that explores most."""
    epsilon_spread: NonNegativeFloat = 7.0
    """Ape-X's alpha: from the first env to the last, the exponent of epsilon rises from 1 to 1 + alpha."""
    exploration_fraction: UnitInterval = 0.1
    """Exploration schedule: the fraction of the run over which ε falls from 1 to its final value."""
    num_envs: PositiveInt = 8
    """Number of envs in the run."""


@storage_keys(
    "params",
    "obs_stats",
    "target_age",
    "reward_scaling",
    target_params="target",
    optimizer_state="optimizer",
    epsilon_progress="settled",
)
class State(NamedTuple):
    params: dict[str, PyTree]  # "encoder" and "network"
    target_params: PyTree
    optimizer_state: optax.OptState
    obs_stats: Statistics
    target_age: jax.Array  # [] updates since `params` were copied to `target_params`
    epsilon_progress: jax.Array  # [] the completed fraction of the exploration schedule
    reward_scaling: RewardScaling | None = None


class LossInputs(NamedTuple):
    """The inputs of the loss, for N transitions."""

    inputs: PreprocessedObservation
    action: jax.Array  # [N]
    td_target: Array  # [N]


class DQN(Algorithm):
    """DQN with ε-greedy exploration, n-step targets and optional prioritized replay."""

    Settings: ClassVar[type[Any]] = Settings
    action_space_requirement: ClassVar[str] = "one Discrete action"

    def __init__(self, settings: Any, observation_space: Space, action_space: Any) -> None:
        super().__init__(settings, observation_space, action_space)
        self.inputs = Inputs(settings, observation_space, self.mask)
        self.action_count = int(action_space.n)
        output_size = self.action_count + 1 if settings.duelling else self.action_count
        self.network = settings.head(self.inputs.size, output_size)
        self.optimizer = Optimizer(settings, settings.max_grad_norm)
        self.reward_normalizer = RewardNormalizer(settings.discount, settings.normalize_rewards)

    @staticmethod
    def fits(action_space: Space) -> bool:
        return isinstance(action_space, spaces.Discrete)

    @property
    def reads(self) -> Replay:
        return self.settings.batch_spec

    def init(self, key: jax.Array) -> State:
        params = {"encoder": self.inputs.init_encoder(key), "network": self.network.init(key)}
        return State(
            params=params,
            target_params=params,
            optimizer_state=self.optimizer.init(params),
            obs_stats=self.inputs.init_statistics(),
            target_age=jnp.int32(0),
            epsilon_progress=jnp.float32(0),
            reward_scaling=self.reward_normalizer.init(),
        )

    def compute_q_values(self, params: PyTree, preprocessed_obs: PreprocessedObservation) -> jax.Array:
        """Return Q of the normalized rewards, [B, action_count].

        With a dueling head, Q = V + A − mean(A) (Wang et al. 2016, eq. 9).
        """
        features = self.inputs.encode(params["encoder"], preprocessed_obs)
        outputs = self.network.apply(params["network"], features)
        if not self.settings.duelling:
            return outputs
        value = outputs[..., :1]
        advantages = outputs[..., 1:]
        return value + advantages - advantages.mean(-1, keepdims=True)

    # Acting

    def weights(self, state: State) -> PyTree:
        weights = {"q": state.params, "obs": state.obs_stats, _EPSILON_PROGRESS_KEY: state.epsilon_progress}
        if state.reward_scaling is not None:
            weights[_REWARD_UNITS_KEY] = state.reward_scaling.units
        return weights

    def with_weights(self, state: State, weights: PyTree) -> State:
        if units := weights.get(_REWARD_UNITS_KEY):
            # A policy that was saved without a scale has Q in the env's units.
            weights = weights | {_REWARD_UNITS_KEY: units._replace(scale=units.scale + (units.scale == 0))}
        return super().with_weights(state, weights)._replace(target_params=weights["q"])

    def initial_carry(self, envs: Array) -> FinalEpsilon:
        """Return ε^(1 + alpha i / (N − 1)) for each env i of N (Horgan et al. 2018, section 4.1)."""
        env_count = self.settings.num_envs
        relative_index = jnp.asarray(envs % env_count, jnp.float32) / max(env_count - 1, 1)
        return self.settings.epsilon ** (1 + self.settings.epsilon_spread * relative_index)

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Sample two uniform values for each action: whether to explore, and which random action to take."""
        return jax.random.uniform(key, (*shape, 2), jnp.float32)

    def act(self, weights: PyTree, obs: PyTree, noise: jax.Array | None, carry: FinalEpsilon) -> Decision:
        preprocessed_obs = self.inputs.preprocess(weights["obs"], obs)
        q_values = self.compute_q_values(weights["q"], preprocessed_obs)
        action = _select_greedy_action(q_values, preprocessed_obs.action_mask)
        if noise is not None:
            epsilon = _anneal_epsilon(carry, weights[_EPSILON_PROGRESS_KEY])
            is_exploring = noise[:, 0] < epsilon
            random_action = self._select_random_action(noise[:, 1], preprocessed_obs.action_mask)
            action = jnp.where(is_exploring, random_action, action)
        return Decision(action.astype(jnp.int32), carry=carry)

    def _select_random_action(self, uniform: jax.Array, action_mask: Array | None) -> Array:
        """Map each uniform value in [0, 1) to one of the legal actions."""
        if action_mask is None:
            return (uniform * self.action_count).astype(int)
        # Inverse-CDF sampling from the uniform distribution over the legal actions.
        legal_counts = action_mask.cumsum(-1)
        legal_rank = uniform * action_mask.sum(-1)
        return (legal_counts > legal_rank[:, None]).argmax(-1)

    # Learning

    def update(
        self, state: State, batch: Transition, key: jax.Array, progress: jax.Array
    ) -> tuple[State, Metrics]:
        state, batch = self.normalize_rewards(state, batch)
        obs_stats = update_statistics(state.obs_stats, batch.obs, batch.valid)
        fraction = self.settings.exploration_fraction
        epsilon_progress = jnp.minimum(progress / fraction, 1) if fraction else 1

        def step(state: State, transitions: Transition) -> tuple[State, Metrics, jax.Array]:
            preprocessed_obs = self.inputs.preprocess(obs_stats, transitions.obs)
            rows = LossInputs(
                preprocessed_obs, transitions.action, self.compute_td_target(state, transitions)
            )
            grads, metrics, td_errors = parallel.gradient(
                self.loss, state.params, rows, weight=transitions.weight
            )
            params, optimizer_state = self.optimizer.apply_gradients(
                state.params, grads, state.optimizer_state, progress
            )
            target_age = (state.target_age + 1) % self.settings.target_period
            target_params = optax.periodic_update(
                params, state.target_params, target_age, self.settings.target_period
            )
            state = state._replace(
                params=params,
                target_params=target_params,
                optimizer_state=optimizer_state,
                target_age=target_age,
            )
            return state, metrics, self.reward_normalizer.compute_priorities(td_errors)

        state = state._replace(obs_stats=obs_stats, epsilon_progress=jnp.float32(epsilon_progress))
        state, metrics = scan_replay_batches(step, state, batch)
        return state, denormalize_mean_q(metrics, state.reward_scaling)

    def normalize_rewards(self, state: State, batch: Transition) -> tuple[State, Transition]:
        """Normalize the batch's rewards, and convert both networks' Q to any new scale."""
        batch, scaling, correction = self.reward_normalizer.normalize(state.reward_scaling, batch)
        if correction is not None:
            state = state._replace(
                params=scale_output_layer(state.params, correction),
                target_params=scale_output_layer(state.target_params, correction),
            )
        return state._replace(reward_scaling=scaling), batch

    def compute_td_target(self, state: State, transitions: Transition) -> Array:
        """Return r + gamma Q_target(s', a'), where a' is the greedy action.

        With `double_q`, the online network selects a' (van Hasselt et al. 2016, eq. 4).
        """
        preprocessed_next_obs = self.inputs.preprocess(state.obs_stats, transitions.next_obs)
        target_q = self.compute_q_values(state.target_params, preprocessed_next_obs)
        selector_q = (
            self.compute_q_values(state.params, preprocessed_next_obs) if self.settings.double_q else target_q
        )
        discounts = compute_discounts(transitions, self.settings.discount)
        next_action = _select_greedy_action(selector_q, preprocessed_next_obs.action_mask)
        return transitions.reward + discounts * _gather_action_values(target_q, next_action)

    def loss(self, params: PyTree, rows: LossInputs) -> tuple[jax.Array, Metrics, jax.Array]:
        """Return each row's Huber loss of Q(s, a) − td_target, its metrics and its absolute TD error."""
        preprocessed_obs, action, td_target = rows
        q = _gather_action_values(self.compute_q_values(params, preprocessed_obs), action)
        loss = optax.huber_loss(q, td_target)
        return loss, {"value_loss": loss, "mean_q": q}, jnp.abs(q - td_target)


def _anneal_epsilon(final_epsilon: FinalEpsilon, epsilon_progress: jax.Array) -> jax.Array:
    """Interpolate each env's ε linearly from 1 to its final value."""
    return 1 + epsilon_progress * (final_epsilon - 1)


def _select_greedy_action(q_values: jax.Array, action_mask: Array | None) -> jax.Array:
    """Return the best legal action. A final observation may have no legal action, and then all qualify."""
    if action_mask is not None:
        q_values = jnp.where(action_mask | ~action_mask.any(-1, keepdims=True), q_values, -jnp.inf)
    return q_values.argmax(-1)


def _gather_action_values(q_values: jax.Array, action: jax.Array) -> jax.Array:
    """Return `q_values[i, action[i]]` for each row i."""
    return jnp.where(action[:, None] == jnp.arange(q_values.shape[-1]), q_values, 0).sum(-1)
