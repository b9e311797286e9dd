"""The settings that algorithms with a replay buffer share."""

from dataclasses import dataclass

from covey.core.setting_types import NonNegativeInt, PositiveFloat, PositiveInt, UnitInterval
from covey.learners.batch_specs import Replay
from covey.learners.networks.mlp import Activation
from covey.learners.networks.settings import NetworkSettings
from covey.learners.optimizers import OptimizerSettings
from covey.learners.reward_normalization import RewardSettings


@dataclass(frozen=True)
class Settings(RewardSettings, OptimizerSettings, NetworkSettings):
    updates_per_step: PositiveFloat = 1.0
    """Update-to-data ratio: gradient steps for each env step after the warm-up."""
    batch_size: PositiveInt = 256
    """Batch size: transitions in each update."""
    replay_capacity: PositiveInt | str = 1_000_000
    """Replay buffer capacity, in observations or as a size such as 2GB."""
    warm_up: NonNegativeInt = 1024
    """Warm-up: env steps before the first update."""
    n_step: PositiveInt = 1
    """N-step returns: the number of rewards in a TD target before it bootstraps."""
    priority_exponent: UnitInterval = 0.0
    """Prioritized replay's alpha: how strongly sampling favors large TD errors. 0 samples uniformly."""
    importance_exponent: UnitInterval = 0.4
    """Prioritized replay's beta: how much of the sampling bias the importance weights correct."""
    learning_rate: PositiveFloat = 3e-4
    """Learning rate of Adam."""
    anneal: bool = False
    """Learning rate annealing: decay it linearly over the run, to a minimum of 5%."""
    discount: UnitInterval = 0.99
    """Discount factor (gamma)."""
    hidden: tuple[PositiveInt, ...] = (256, 256)
    """Hidden layer sizes of each network. With none, the networks are linear."""
    activation: Activation = "relu"
    """Activation function after each hidden layer."""

    @property
    def batch_spec(self) -> Replay:
        """The replay batches that these settings describe."""
        return Replay(
            updates_per_step=self.updates_per_step,
            batch_size=self.batch_size,
            capacity=self.replay_capacity,
            warm_up=self.warm_up,
            n_step=self.n_step,
            discount=self.discount,
            priority_exponent=self.priority_exponent,
            importance_exponent=self.importance_exponent,
        )
