"""The settings and the actor that the offline algorithms, BC and IQL, share."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import Space

from covey.core.pytree import Array, PyTree
from covey.core.setting_types import PositiveFloat, PositiveInt
from covey.learners.algorithms.stochastic_actor import DistributionParams, StochasticActorAlgorithm
from covey.learners.batch_specs import Logged, LoggedEpisodes
from covey.learners.networks.settings import MaskSettings, NetworkSettings
from covey.learners.optimizers import Optimizer, OptimizerSettings

_INITIAL_STD = 0.5
_MIN_LOG_STD = math.log(0.05)  # without a minimum, deterministic data would make the gradient diverge


@dataclass(frozen=True)
class OfflineSettings(OptimizerSettings, MaskSettings, NetworkSettings):
    batch_size: PositiveInt = 256
    """Batch size: transitions in each update."""
    learning_rate: PositiveFloat = 1e-3
    """Learning rate of Adam."""
    anneal: bool = True
    """Learning rate annealing: decay it linearly over the run, to a minimum of 5%."""


class OfflineAlgorithm(StochasticActorAlgorithm):
    """The base of BC and IQL, which fit a stochastic actor to the actions in a dataset."""

    is_offline = True

    def __init__(self, settings: Any, observation_space: Space, action_space: Space) -> None:
        super().__init__(settings, observation_space, action_space)
        self.optimizer = Optimizer(settings)

    @property
    def reads(self) -> Logged | LoggedEpisodes:
        return Logged(self.settings.batch_size)

    def init_offline_actor(self, key: jax.Array) -> dict[str, PyTree]:
        """Return the actor's initial parameters."""
        return self.init_actor(key, key, _INITIAL_STD)

    def apply_actor(
        self, actor_params: PyTree, features: jax.Array, action_mask: Array | None
    ) -> DistributionParams:
        """Compute the action distribution, with a lower bound on its standard deviation."""
        log_std = jax.tree.map(lambda leaf: jnp.maximum(leaf, _MIN_LOG_STD), actor_params["log_std"])
        return super().apply_actor(actor_params | {"log_std": log_std}, features, action_mask)
