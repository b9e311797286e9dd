"""Batch specifications, with which an algorithm declares the data that its `update` receives.

They must stay NamedTuples: another type would change the stored fingerprints of user code that holds one.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax

from covey.core.pytree import Array, PyTree
from covey.core.schema import storage_keys
from covey.envs.base.transition import Transition

PRIORITIES_KEY = "priorities"
"""The key under which `Algorithm.update` returns new replay priorities among its metrics."""


class BatchSpec(Protocol):
    """What a batch specification requires of a run."""

    @property
    def accepts_dataset(self) -> bool:
        """Whether batches may contain transitions from the `data` setting."""

    @property
    def needs_env_gradients(self) -> bool:
        """Whether the env's rewards must be differentiable with respect to the actions."""


class BatchSizeConstraints(NamedTuple):
    """The sizes in an algorithm's settings that must be compatible with the number of learner devices."""

    batch_size: int | None  # rows of a batch, which the devices split. None: they split `num_envs`
    minibatches: int | None  # must divide each device's shard of a rollout. None: there is no such setting
    needs_trajectories: bool  # whether `minibatches` must divide the shard's envs, rather than its rows


class Newest(NamedTuple):
    """On-policy batches: each round's batch is the newest rollout, of shape [T, B, ...].

    Attributes:
        updates: The number of gradient steps that `update` takes on one rollout.
    """

    updates: int

    @property
    def accepts_dataset(self) -> bool:
        return False

    @property
    def needs_env_gradients(self) -> bool:
        return False


class Replay(NamedTuple):
    """Off-policy batches of shape [updates, batch_size, ...], sampled from a replay buffer.

    The buffer is a `covey.distributed.TransitionMemory`. In some rounds only a prefix of the updates is due.
    `batch.valid` marks that prefix, and `update` must skip the rest.

    Attributes:
        updates_per_step: Gradient steps for each env step after the warm-up.
        batch_size: Transitions in one gradient step.
        capacity: The capacity of the buffer, in observations or as a size such as "2GB".
        warm_up: Env steps before the first update is due.
        n_step: The number of rewards in each transition's n-step return.
        discount: The discount factor of that return.
        priority_exponent: The alpha of prioritized replay. If it is above 0, `update` must return the new
            priorities, [updates, batch_size], as the metric `priorities`.
        importance_exponent: The beta of prioritized replay, which determines `batch.weight`.
    """

    updates_per_step: float
    batch_size: int
    capacity: int | str
    warm_up: int = 0
    n_step: int = 1
    discount: float = 1.0
    priority_exponent: float = 0.0
    importance_exponent: float = 0.0

    @property
    def accepts_dataset(self) -> bool:
        return True

    @property
    def needs_env_gradients(self) -> bool:
        return False


class Logged(NamedTuple):
    """Offline batches of shape [updates, batch_size, ...], sampled uniformly from a dataset.

    There are no env steps, so the run's `steps` counts gradient steps.

    Attributes:
        batch_size: Transitions in one gradient step.
    """

    batch_size: int

    @property
    def accepts_dataset(self) -> bool:
        return True

    @property
    def needs_env_gradients(self) -> bool:
        return False


class LoggedEpisodes(NamedTuple):
    """Offline batches of whole episodes for differential privacy, Poisson-sampled with secret entropy.

    `obs` and `action` are [updates, slots, episode_rows, ...], where each occupied slot holds random rows of
    one episode. `extras` is a `PrivateBatchExtras`. As with `Logged`, `steps` counts gradient steps.

    Attributes:
        sampling_rate: The probability that an episode is in a batch.
        episode_rows: Rows sampled from each episode in a batch.
        noise_size: The minimum number of noise values for each update, over all devices.
        slot_group_size: Slots that are processed together. It divides each device's slot count.
    """

    sampling_rate: float
    episode_rows: int
    noise_size: int
    slot_group_size: int = 16

    @property
    def accepts_dataset(self) -> bool:
        return True

    @property
    def needs_env_gradients(self) -> bool:
        return False


@storage_keys("noise", is_occupied="taken")
class PrivateBatchExtras(NamedTuple):
    """The `extras` of a `LoggedEpisodes` batch."""

    noise: Array  # [updates, N] secret standard normal values, with N >= noise_size
    is_occupied: Array  # [updates, slots] true for a prefix of each device's slots


class Gradients(NamedTuple):
    """Gradients through a differentiable env, which each chunk computes from its own rollout.

    The batch has the rollout's rewards and flags, and one observation of each env. Its `extras` have the
    structure of `weights["params"]` with leaves of shape [1, 1, ...]. They are this device's share of the sum
    of the chunks' gradients.

    Attributes:
        loss: Maps a chunk's rollout to a scalar, which is differentiated with respect to `weights["params"]`.
        updates: The number of gradient steps that `update` takes in one round.
    """

    loss: Callable[[Transition], jax.Array]
    updates: int = 1

    @property
    def accepts_dataset(self) -> bool:
        return False

    @property
    def needs_env_gradients(self) -> bool:
        return True


def get_gradients(transition: Transition) -> PyTree:
    """Return the gradients in a rollout or batch of an algorithm that reads `Gradients`."""
    return transition.extras


def with_gradients(transition: Transition, gradients: PyTree) -> Transition:
    """Return a copy of `transition` from which `get_gradients` returns `gradients`."""
    return transition._replace(extras=gradients)
