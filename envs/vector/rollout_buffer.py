"""The preallocated arrays into which a batch of Python envs writes a rollout."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from covey.core.pytree import PyTree
from covey.envs.base.info_fields import get_info_scalar
from covey.envs.base.spaces import SpaceLayout
from covey.envs.base.transition import Transition


class RolloutBuffer(NamedTuple):
    """Storage for T steps of B envs. Observations are lists of leaves."""

    obs: list[np.ndarray]  # [T + 1, B, ...] after any reset
    final_obs: list[np.ndarray]  # [T, B, ...] written only where an episode ended
    reward: np.ndarray  # [T, B]
    terminated: np.ndarray  # [T, B]
    truncated: np.ndarray  # [T, B]
    valid: np.ndarray  # [T, B]
    info: dict[str, np.ndarray]  # [T, B] for each logged field, with NaN where a step lacked it

    @classmethod
    def allocate(
        cls, layout: SpaceLayout, step_count: int, *batch_shape: int, info_keys: Iterable[str] = ()
    ) -> RolloutBuffer:
        """Return an empty buffer for observations with this `layout`, and for the `info_keys` to log."""
        shape = (step_count, *batch_shape)
        return cls(
            obs=layout.make_zeros(step_count + 1, *batch_shape),
            final_obs=layout.make_zeros(*shape),
            reward=np.zeros(shape, np.float32),
            terminated=np.zeros(shape, bool),
            truncated=np.zeros(shape, bool),
            valid=np.ones(shape, bool),
            info={key: np.full(shape, np.nan, np.float32) for key in info_keys},
        )

    def write_info(self, t: int, column: int, info: Any) -> None:
        """Store the logged fields of one env's `info`."""
        for key, values in self.info.items():
            values[t, column] = get_info_scalar(info, key)

    def to_transition(
        self, layout: SpaceLayout, action: PyTree, extras: PyTree, include_valid: bool
    ) -> Transition:
        """Combine the buffer with the policy's outputs. `valid` is None unless `include_valid` is set."""
        done = self.terminated | self.truncated
        next_obs = [leaf[1:].copy() for leaf in self.obs]
        for leaf, final_leaf in zip(next_obs, self.final_obs):
            leaf[done] = final_leaf[done]
        return Transition(
            obs=layout.unflatten([leaf[:-1] for leaf in self.obs]),
            action=action,
            reward=self.reward,
            terminated=self.terminated,
            truncated=self.truncated,
            next_obs=layout.unflatten(next_obs),
            extras=extras,
            valid=self.valid if include_valid else None,
            info=self.info or (),
        )
