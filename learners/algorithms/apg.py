"""Analytic policy gradients (Freeman et al. 2021): backpropagation of the return through the env."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from gymnasium import Space, spaces

from covey.core.pytree import PyTree
from covey.core.schema import storage_keys
from covey.core.setting_types import NonNegativeFloat, PositiveFloat, PositiveInt, UnitInterval
from covey.envs.base.action_transform import is_bounded
from covey.envs.base.spaces import SpaceLayout
from covey.envs.base.transition import Transition
from covey.learners import parallel
from covey.learners.algorithm import Algorithm, Decision, Metrics
from covey.learners.batch_specs import Gradients, get_gradients
from covey.learners.networks.distributions import ActionFlattener
from covey.learners.networks.feature_extractor import Inputs
from covey.learners.networks.mlp import Activation
from covey.learners.networks.settings import NetworkSettings
from covey.learners.optimizers import Optimizer, OptimizerSettings
from covey.learners.reward_normalization import RewardNormalizer, RewardScaling, RewardSettings
from covey.learners.running_statistics import Statistics, update_statistics

# Gradients shrink by orders of magnitude as the policy improves, which slows Adam unless the early ones are
# clipped. Large normalized rewards keep them above `max_grad_norm`.
_REWARD_MAGNITUDE = 256.0


@dataclass(frozen=True)
class Settings(RewardSettings, OptimizerSettings, NetworkSettings):
    activation: Activation = "relu"
    """Activation function after each hidden layer."""
    learning_rate: PositiveFloat = 3e-3
    """Learning rate of Adam."""
    anneal: bool = True
    """Learning rate annealing: decay it linearly over the run, to a minimum of 5%."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradient clipping: the maximum global norm of the gradient."""
    discount: UnitInterval = 1.0
    """Discount factor (gamma)."""
    action_noise: NonNegativeFloat = 0.1
    """Standard deviation of the exploration noise on actions, where 1 is half of their range."""
    max_skips: PositiveInt = 50
    """Maximum number of consecutive updates skipped for a non-finite gradient. One more ends the run."""


@storage_keys(
    "params",
    "obs_stats",
    "reward_scaling",
    optimizer_state="optimizer",
    skip_count="skipped",
    consecutive_skip_count="streak",
)
class State(NamedTuple):
    params: dict[str, PyTree]  # "encoder" and "network"
    optimizer_state: optax.OptState
    obs_stats: Statistics
    skip_count: jax.Array  # [] updates skipped in the whole run
    consecutive_skip_count: jax.Array  # [] updates skipped since the last one that was applied
    reward_scaling: RewardScaling | None = None


class APG(Algorithm):
    """APG with a deterministic policy and Gaussian exploration noise, for differentiable JAX envs."""

    Settings: ClassVar[type[Any]] = Settings
    action_space_requirement: ClassVar[str] = "Box actions"

    def __init__(self, settings: Any, observation_space: Space, action_space: Space) -> None:
        super().__init__(settings, observation_space, action_space)
        self.inputs = Inputs(settings, observation_space)
        self.actions = ActionFlattener(action_space)
        self.network = settings.head(self.inputs.size, self.actions.size, output_gain=0.01)
        self.optimizer = Optimizer(settings, settings.max_grad_norm)
        # The gradient ignores a constant reward. With a discount of 0, the estimate of the scale does too.
        self.reward_normalizer = RewardNormalizer(
            discount=0, enabled=settings.normalize_rewards, magnitude=_REWARD_MAGNITUDE
        )

    @staticmethod
    def fits(action_space: Space) -> bool:
        return all(isinstance(leaf.space, spaces.Box) for leaf in SpaceLayout(action_space, "action").leaves)

    @property
    def reads(self) -> Gradients:
        return Gradients(self.loss)

    def init(self, key: jax.Array) -> State:
        params = {"encoder": self.inputs.init_encoder(key), "network": self.network.init(key)}
        return State(
            params=params,
            optimizer_state=self.optimizer.init(params),
            obs_stats=self.inputs.init_statistics(),
            skip_count=jnp.int32(0),
            consecutive_skip_count=jnp.int32(0),
            reward_scaling=self.reward_normalizer.init(),
        )

    # Acting

    def weights(self, state: State) -> PyTree:
        return {"params": state.params, "obs": state.obs_stats}

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self.settings.action_noise * jax.random.normal(key, (*shape, self.actions.size))

    def act(self, weights: PyTree, obs: PyTree, noise: jax.Array | None, carry: PyTree) -> Decision:
        """Select actions, and squash the bounded ones with tanh, because clipping has a zero gradient."""
        params = weights["params"]
        features = self.inputs(params["encoder"], weights["obs"], obs)
        outputs = self.network.apply(params["network"], features)
        if noise is not None:
            outputs = outputs + noise
        layout = self.actions.layout
        action_leaves = []
        for leaf, values in zip(layout.leaves, layout.flatten(self.actions.unflatten(outputs))):
            action_leaves.append(jnp.tanh(values) if is_bounded(leaf.space) else values)
        return Decision(layout.unflatten(action_leaves))

    # Learning

    def loss(self, rollout: Transition) -> jax.Array:
        """Return −Σ gamma^(t − t₀) r_t over all rows, where t₀ is the rollout's or the episode's start."""
        times = jnp.arange(len(rollout.reward))[:, None]
        start_times = jax.lax.cummax(jnp.where(jnp.roll(rollout.done, 1, axis=0), times, 0))
        return -(self.settings.discount ** (times - start_times) * rollout.reward).sum()

    def update(
        self, state: State, batch: Transition, key: jax.Array, progress: jax.Array
    ) -> tuple[State, Metrics]:
        row_count = parallel.all_reduce_sum(float(batch.reward.size))
        local_grads = jax.tree.map(lambda leaf: leaf[0, 0] / row_count, get_gradients(batch))
        grads = parallel.all_reduce_sum(local_grads)
        reward_scaling = self.reward_normalizer.normalize(state.reward_scaling, batch).scaling
        if reward_scaling is not None:
            grads = jax.tree.map(lambda leaf: leaf / reward_scaling.units.divisor, grads)
        grad_norm = optax.tree.norm(grads)
        updated = self.optimizer.apply_gradients(state.params, grads, state.optimizer_state, progress)

        # After `max_skips`, a non-finite update is returned, so that the training loop ends the run.
        # `optax.apply_if_finite` would change the optimizer state's stored paths, and would not skip a
        # gradient whose elements are finite but whose norm overflows.
        is_skipped = ~jnp.isfinite(grad_norm) & (state.consecutive_skip_count < self.settings.max_skips)
        params, optimizer_state = optax.tree.where(is_skipped, (state.params, state.optimizer_state), updated)

        obs_stats = update_statistics(state.obs_stats, batch.obs)
        skip_count = state.skip_count + is_skipped
        metrics = {
            "mean_reward": parallel.all_reduce_sum(batch.reward.sum()) / row_count,
            "grad_norm": jnp.where(is_skipped, 0, grad_norm),
            "skipped_so_far": skip_count,
        }
        consecutive_skip_count = jnp.where(is_skipped, state.consecutive_skip_count + 1, 0)
        state = State(params, optimizer_state, obs_stats, skip_count, consecutive_skip_count, reward_scaling)
        return state, metrics
