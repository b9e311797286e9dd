"""A chunk that consists of one Gymnasium vector env."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from covey.core.errors import InputError
from covey.envs.base.action_mask import MASK_KEY, OBSERVATION_KEY
from covey.envs.base.casting import to_numeric_array
from covey.envs.base.info_fields import get_sub_env_info
from covey.envs.vector.autoreset_check import check_next_step_reset
from covey.envs.vector.chunk_spec import ChunkSpec
from covey.envs.vector.env_batch import EnvBatch, EnvStepTask
from covey.envs.vector.rollout_buffer import RolloutBuffer


class VectorEnvBatch(EnvBatch):
    """A `gymnasium.vector.VectorEnv`, in any autoreset mode."""

    def __init__(self, chunk_spec: ChunkSpec, envs: list[Any], mask_name: str) -> None:
        super().__init__(chunk_spec, envs, mask_name)
        self._autoreset_mode = AutoresetMode(envs[0].metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._is_mode_assumed = "autoreset_mode" not in envs[0].metadata
        self.has_invalid_steps = self._autoreset_mode is AutoresetMode.NEXT_STEP

    def _reset_envs(self, first_seed: int) -> None:
        obs, info = self.envs[0].reset(seed=first_seed)
        self._update_observations(obs, info, mask_required=np.ones(self.chunk_spec.size, bool))

    def _make_step_tasks(
        self, action_leaves: list[np.ndarray], buffer: RolloutBuffer, t: int
    ) -> Iterable[EnvStepTask]:
        action = self.action_layout.unflatten([leaf.copy() for leaf in action_leaves])
        return [(None, self.envs[0], action)]

    def _step_env(self, env_index: None, env: Any, action: Any, buffer: RolloutBuffer, t: int) -> None:
        obs, *results, info = env.step(action)
        targets = {"reward": buffer.reward, "terminated": buffer.terminated, "truncated": buffer.truncated}
        expected_shape = (self.chunk_spec.size,)
        for name, values in zip(targets, results, strict=True):
            if np.shape(values) != expected_shape:
                raise InputError(f"{name} has shape {np.shape(values)}, but must have shape {expected_shape}")
            targets[name][t] = to_numeric_array(np.where(self.is_inactive, False, values), name)
        if self._is_mode_assumed:
            check_next_step_reset(results, info, self.is_inactive)
        buffer.valid[t] = ~self.is_inactive
        done = buffer.terminated[t] | buffer.truncated[t]
        resets_in_same_step = self._autoreset_mode is AutoresetMode.SAME_STEP
        self._update_observations(obs, info, mask_required=~done | resets_in_same_step)

        # Splitting `info` by sub-env is slow, so it is done only to log fields or to read final observations.
        needs_info = buffer.valid[t] if buffer.info else done & resets_in_same_step
        for column in np.flatnonzero(needs_info).tolist():
            env_info = get_sub_env_info(info, column)
            if resets_in_same_step and done[column]:
                final_obs = env_info["final_obs"]
                env_info = env_info.get("final_info", {})
                final_obs = self._merge_info(final_obs, env_info, mask_required=False)
                self._write_observation(final_obs, buffer.final_obs, (t, column))
            buffer.write_info(t, column, env_info)
        if resets_in_same_step:
            return

        for final_leaf, leaf in zip(buffer.final_obs, self.obs):
            final_leaf[t, done] = leaf[done]
        if self._autoreset_mode is AutoresetMode.NEXT_STEP:
            self.is_inactive = done
        elif done.any():
            obs, info = env.reset(options={"reset_mask": done})
            self._update_observations(obs, info, mask_required=done, columns=done)

    def _update_observations(
        self, obs: Any, info: Any, mask_required: np.ndarray, columns: Any = Ellipsis
    ) -> None:
        """Write the `columns` of a batched observation to `self.obs`, with any action mask from `info`."""
        self.last_info = info[0] if isinstance(info, list) else info
        if self.action_mask and self.action_mask.info_key:
            masks = [
                self.action_mask.read_from_info(get_sub_env_info(info, column), required=is_required)
                for column, is_required in enumerate(mask_required)
            ]
            obs = {OBSERVATION_KEY: obs, MASK_KEY: np.array(masks)}
        self._last_obs = obs
        for leaf, target in zip(self.observation_layout.leaves, self.obs):
            target[columns] = np.asarray(leaf.extract_checked(obs, (self.chunk_spec.size,)))[columns]
