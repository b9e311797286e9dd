"""The batch of steps that envs produce and learners consume."""

from typing import NamedTuple

import numpy as np

from covey.core.pytree import Array, PyTree
from covey.core.schema import storage_keys


@storage_keys(
    "obs",
    "action",
    "reward",
    "terminated",
    "truncated",
    "next_obs",
    "extras",
    "valid",
    "duration",
    "weight",
    "info",
)
class Transition(NamedTuple):
    """T time steps of B envs.

    Only `terminated` disables bootstrapping. Both `terminated` and `truncated` end a multi-step return.

    Attributes:
        obs: [T, B, ...] The observation from which the action was selected.
        action: [T, B, ...] The action as the policy sampled it, before the mapping into the env's space.
        reward: [T, B] The reward.
        terminated: [T, B] Whether the episode reached a terminal state.
        truncated: [T, B] Whether the episode was cut short. It also marks the boundary between two segments
            that are not consecutive.
        next_obs: [T, B, ...] The observation after the step, before any reset.
        extras: [T, B, ...] Any other outputs of the policy.
        valid: [T, B] False for a row that is not an env step, such as a reset. None means all true.
        duration: [T, B] The number of env steps that a row spans. None means 1.
        weight: [T, B] The weight of a row in a loss, which corrects for non-uniform sampling. None means 1.
        info: A [T, B] array for each logged field of the envs' `info`, with NaN where a step lacked it.
    """

    obs: PyTree
    action: PyTree
    reward: Array
    terminated: Array
    truncated: Array
    next_obs: PyTree
    extras: PyTree = ()
    valid: Array | None = None
    duration: Array | None = None
    weight: Array | None = None
    info: PyTree = ()

    @property
    def done(self) -> Array:
        """[T, B] Whether the episode terminated or was truncated."""
        return self.terminated | self.truncated

    @property
    def valid_mask(self) -> Array:
        """[T, B] `valid`, or all true if that is None."""
        return np.ones(self.reward.shape, bool) if self.valid is None else self.valid
