"""A chunk of separate Gymnasium envs, one for each column."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from covey.core.errors import InputError
from covey.envs.base.casting import get_unchecked_dtypes
from covey.envs.vector.action_log import ActionLog
from covey.envs.vector.chunk_spec import ChunkSpec
from covey.envs.vector.env_batch import EnvBatch, EnvStepTask
from covey.envs.vector.env_calls import require_scalar_reward, reset_env
from covey.envs.vector.rollout_buffer import RolloutBuffer


class SingleEnvBatch(EnvBatch):
    """A batch of `gymnasium.Env`s. An env whose episode ends is reset within the same step.

    Attributes:
        action_log: The record from which the unfinished episodes can be replayed.
    """

    def __init__(self, chunk_spec: ChunkSpec, envs: list[Any], mask_name: str) -> None:
        super().__init__(chunk_spec, envs, mask_name)
        self.action_log = ActionLog(len(envs))
        first_leaf = self.observation_layout.leaves[0]
        is_single_box = not first_leaf.keys and isinstance(first_leaf.space, spaces.Box)
        self._fast_path_shape = first_leaf.shape if is_single_box else None
        self._fast_path_dtypes = get_unchecked_dtypes(first_leaf.space)

    def store_observations_as(self, stored_space: Space) -> None:
        super().store_observations_as(stored_space)
        if self.observation_layout.leaves[0].rescaling:
            self._fast_path_shape = None

    def reset_one(self, env_index: int, seed: int | None = None) -> None:
        """Reset one env, and write its observation to `self.obs`."""
        obs, info = reset_env(self.envs[env_index], seed)
        self._write_observation(self._merge_info(obs, info), self.obs, env_index)

    def iterate_env_actions(self, action_leaves: list[np.ndarray]) -> Iterator[Any]:
        """Yield each env's action from the [B, ...] leaves of the actions."""
        return self.action_layout.iterate_rows(action_leaves)

    def _reset_envs(self, first_seed: int) -> None:
        for env_index, env in enumerate(self.envs):
            self._resetting_env_index = env_index
            seed = first_seed + env_index
            env.action_space.seed(seed)
            self.action_log.record_seeded_reset(env_index, seed)
            self.reset_one(env_index, seed)

    def _make_step_tasks(
        self, action_leaves: list[np.ndarray], buffer: RolloutBuffer, t: int
    ) -> Iterable[EnvStepTask]:
        self.action_log.record_step(action_leaves, buffer.reward[t])
        return zip(range(len(self.envs)), self.envs, self.iterate_env_actions(action_leaves))

    def _step_env(self, env_index: int, env: Any, action: Any, buffer: RolloutBuffer, t: int) -> None:
        # This runs for every env at every step, so the common case avoids all helper calls.
        result = env.step(action)
        if len(result) != 5:
            raise InputError(
                f"step returned {len(result)} values, but must return five values: "
                "obs, reward, terminated, truncated, info"
            )
        obs, reward, terminated, truncated, info = result
        buffer.reward[t, env_index] = reward if type(reward) is float else require_scalar_reward(reward)
        if buffer.info:
            buffer.write_info(t, env_index, info)
        if terminated or truncated:
            buffer.terminated[t, env_index] = bool(terminated)
            buffer.truncated[t, env_index] = bool(truncated)
            final_obs = self._merge_info(obs, info, mask_required=False)
            self._write_observation(final_obs, buffer.final_obs, (t, env_index))
            self.action_log.record_reset(env_index, env, self.global_rng.is_used)
            self.reset_one(env_index)
        elif (
            type(obs) is np.ndarray
            and obs.shape == self._fast_path_shape
            and obs.dtype in self._fast_path_dtypes
        ):
            self.obs[0][env_index] = obs
            self._last_obs = obs
            self.last_info = info
        else:
            self._write_observation(self._merge_info(obs, info), self.obs, env_index)
