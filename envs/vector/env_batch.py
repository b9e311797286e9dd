"""The base class for a chunk's Python envs, which step together and reset when their episodes end."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space

from covey.core.errors import EnvError, InputError
from covey.core.pytree import PyTree
from covey.core.working_directory import preserve_working_directory
from covey.envs.base.action_mask import ActionMask, make_action_mask
from covey.envs.base.casting import cast_to_storage
from covey.envs.base.multi_agent import get_envs_per_instance
from covey.envs.base.seeding import ChunkGlobalRng, derive_env_seed, preserve_global_rng
from covey.envs.base.spaces import SpaceLayout
from covey.envs.base.underflow_monitor import SAMPLE_PERIOD, UnderflowMonitor
from covey.envs.vector.chunk_spec import ChunkSpec
from covey.envs.vector.env_calls import ENV_EXCEPTIONS, get_env_spaces, make_env_error
from covey.envs.vector.rollout_buffer import RolloutBuffer

# One call of `env.step`: the env's index in the batch (None for a vector env), the env, and its action.
type EnvStepTask = tuple[int | None, Any, Any]


class EnvBatch(ABC):
    """The env objects of one chunk, which together fill B columns of a rollout.

    A single env fills one column, a vector env one for each sub-env, and a multi-agent env one for each
    possible agent.

    Attributes:
        obs: The [B, ...] leaves of the current observations.
        is_inactive: [B] Whether a column's next row is not an env step, as in a reset or for an absent agent.
        last_info: The most recent info of any env.
        underflow_monitors: They receive a sample of the envs' own observations. There are none by default.
        step_count: The number of steps that each env has taken.
        has_invalid_steps: Whether some rows of a rollout may be marked as not valid.
    """

    has_invalid_steps = False

    def __init__(self, chunk_spec: ChunkSpec, envs: list[Any], mask_name: str) -> None:
        self.chunk_spec = chunk_spec
        self.envs = envs
        self.global_rng = ChunkGlobalRng(chunk_spec.seed, chunk_spec.chunk_index)
        column_counts = [get_envs_per_instance(env) for env in envs]
        self.columns_per_env = column_counts[0]
        if any(count * len(envs) != chunk_spec.size for count in column_counts):
            raise InputError(
                f"the env has {', '.join(map(str, column_counts))} sub-envs or agents, "
                f"but a chunk needs {chunk_spec.size}"
            )
        observation_space, action_space = get_env_spaces(envs[0], mask_name)
        self.observation_layout = SpaceLayout(observation_space, "observation", full_precision=True)
        self.action_layout = SpaceLayout(action_space, "action")
        self.action_mask = make_action_mask(mask_name, observation_space, action_space)
        self.obs = self.observation_layout.make_zeros(chunk_spec.size)
        self.is_inactive = np.zeros(chunk_spec.size, bool)
        self.last_info: Any = {}
        self.underflow_monitors: list[UnderflowMonitor] = []
        self._last_obs: Any = None  # of any env, as it returned it
        self.step_count = 0
        self._resetting_env_index: int | None = None  # for the error message, if the reset fails

    def reset(self) -> None:
        """Seed and reset every env."""
        chunk_spec = self.chunk_spec
        self.obs = self.observation_layout.make_zeros(chunk_spec.size)
        self.is_inactive = np.zeros(chunk_spec.size, bool)
        with self.guard_env_calls("in reset"):
            self._reset_envs(derive_env_seed(chunk_spec.seed, chunk_spec.first_env_index, self.step_count))

    def store_observations_as(self, stored_space: Space) -> None:
        """Switch from full precision, which probes need, to the storage that a run's space declares."""
        self.observation_layout = SpaceLayout(stored_space, "observation")
        leaves = zip(self.observation_layout.leaves, self.obs)
        self.obs = [cast_to_storage(leaf.encode(values), leaf.dtype, leaf.name) for leaf, values in leaves]

    def begin_rollout(self, buffer: RolloutBuffer) -> None:
        """Copy the current observations into the first row of `buffer`."""
        for buffer_leaf, leaf in zip(buffer.obs, self.obs):
            buffer_leaf[0] = leaf

    def step(self, action_leaves: list[np.ndarray], buffer: RolloutBuffer, t: int) -> None:
        """Step every env, and write the results to row `t` of `buffer`.

        Call it inside `preserve_global_rng()`, because it leaves the chunk's global generators installed.

        Args:
            action_leaves: The [B, ...] leaves of the actions, in the envs' representation.
            buffer: The rollout's buffer.
            t: The time index in the rollout.

        Raises:
            EnvError: An env raised an exception, returned an invalid value, or has no legal action.
        """
        with self.global_rng:
            self.run_step_tasks(self.begin_step(action_leaves, buffer, t), buffer, t)

    def begin_step(
        self, action_leaves: list[np.ndarray], buffer: RolloutBuffer, t: int
    ) -> Iterable[EnvStepTask]:
        """Start a step, and return its tasks, which may run in any order or concurrently."""
        if self.action_mask:
            self._check_legal_actions_exist(self.action_mask)
        if self.step_count % SAMPLE_PERIOD == 0 and self._last_obs is not None:
            for monitor in self.underflow_monitors:
                monitor.check_observation(self._last_obs)
        self.obs = [leaf[t + 1] for leaf in buffer.obs]
        self.step_count += 1
        return self._make_step_tasks(action_leaves, buffer, t)

    def run_step_tasks(self, tasks: Iterable[EnvStepTask], buffer: RolloutBuffer, t: int) -> None:
        """Run tasks from `begin_step` in order."""
        env_index = None
        try:
            for env_index, env, action in tasks:
                self._step_env(env_index, env, action, buffer, t)
        except ENV_EXCEPTIONS as error:
            raise self._make_error(error, env_index, f"at its step {self.step_count:,}") from error

    @contextlib.contextmanager
    def guard_env_calls(self, phase: str) -> Iterator[None]:
        """Install the chunk's global generators and convert failures to `EnvError`, outside of `step`."""
        self._resetting_env_index = None
        try:
            with preserve_global_rng(), preserve_working_directory(), self.global_rng:
                yield
        except EnvError:
            raise
        except ENV_EXCEPTIONS as error:
            raise self._make_error(error, self._resetting_env_index, phase) from error

    def close(self) -> None:
        """Close every env, even if closing one of them raises an exception."""
        with preserve_working_directory(), contextlib.ExitStack() as stack:
            while self.envs:
                stack.callback(self.envs.pop().close)

    @abstractmethod
    def _reset_envs(self, first_seed: int) -> None:
        """Reset the envs with consecutive seeds, and write their observations to `self.obs`."""

    @abstractmethod
    def _make_step_tasks(
        self, action_leaves: list[np.ndarray], buffer: RolloutBuffer, t: int
    ) -> Iterable[EnvStepTask]:
        """Split the [B, ...] leaves of the actions into one task for each env object."""

    @abstractmethod
    def _step_env(self, env_index: Any, env: Any, action: Any, buffer: RolloutBuffer, t: int) -> None:
        """Step one env object, write its results to `buffer` and `self.obs`, and reset it if it is done."""

    def _check_legal_actions_exist(self, action_mask: ActionMask) -> None:
        obs = self.observation_layout.unflatten(self.obs)
        has_no_action = action_mask.has_no_legal_action(obs) & ~self.is_inactive
        if has_no_action.any():
            location = self.chunk_spec.format_location(self.step_count, 0, int(has_no_action.argmax()))
            error = EnvError(action_mask.format_error(location))
            error.chunk = self.chunk_spec.chunk_index
            raise error

    def _make_error(self, cause: BaseException, env_index: int | None, phase: str) -> EnvError:
        column = None if env_index is None else env_index * self.columns_per_env
        error = make_env_error(cause, self.chunk_spec.format_env_name(column), phase)
        error.chunk = self.chunk_spec.chunk_index
        error.step = self.step_count
        return error

    def _merge_info(self, obs: Any, info: Any, mask_required: bool = True) -> PyTree:
        """Record `info` as the latest, and return `obs` with any action mask from `info` added."""
        self.last_info = info
        if self.action_mask:
            return self.action_mask.add_to_observation(obs, info, required=mask_required)
        return obs

    def _write_observation(self, obs: Any, targets: list[np.ndarray], index: Any) -> None:
        self._last_obs = obs
        for leaf, target in zip(self.observation_layout.leaves, targets):
            target[index] = leaf.extract_checked(obs)
