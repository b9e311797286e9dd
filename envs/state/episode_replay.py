"""Restoring simulators by repeating a reset and the actions since then."""

import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import gymnasium
import numpy as np

from covey.envs.base.seeding import (
    GlobalRngState,
    get_global_rng_state,
    set_env_rng_state,
    set_global_rng_state,
)
from covey.envs.state.state_tracker import StateTracker
from covey.envs.vector.action_log import MAX_REPLAY_STEPS, ActionLog, ActionLogSnapshot
from covey.envs.vector.rollout_buffer import RolloutBuffer
from covey.envs.vector.single_env_batch import SingleEnvBatch

# An env's plain data is saved at the first reset after either limit.
_ANCHOR_INTERVAL_STEPS = 2000
_MAX_LATER_GLOBAL_RNG_STATES = 16
_MAX_UNLIMITED_ANCHOR_SECONDS = 0.1
_MAX_ANCHOR_TIME_FRACTION = 0.002
# The keys that an anchor adds to a `ResetRecord`.
_ENV_STATE_KEY = "objects"
_LATER_GLOBALS_KEY = "later_globals"


class AnchoredActionLog(ActionLog):
    """An action log that starts at an anchor: a reset before which the env's plain data was saved.

    A simulator's episode may depend on data from earlier episodes, such as a curriculum's level or the
    generator of a wrapper that adds noise to actions. Saving that at every reset would be too slow, so the
    log continues through several episodes. Envs that need no replay get no anchors.
    """

    def __init__(self, initial_log: ActionLog, tracker: StateTracker) -> None:
        super().__init__(len(initial_log.resets))
        # The longest episode may begin at the end of an anchor's interval.
        self._steps = deque(maxlen=MAX_REPLAY_STEPS + _ANCHOR_INTERVAL_STEPS)
        self.restore(initial_log.snapshot())
        self._tracker = tracker
        self._next_anchor_time = 0.0
        self._is_first_reset = True

    def record_reset(self, env_index: int, env: gymnasium.Env, include_global_rng: bool) -> None:
        if self._is_first_reset and not self._tracker.needs_replay:  # `step` may have created a simulator
            self._tracker.detect_opaque_state(env_index)
        self._is_first_reset = False
        anchor: Any = self.resets[env_index]
        can_continue = (
            _ENV_STATE_KEY in anchor
            and self._step_count - self._episode_start_steps[env_index] < _ANCHOR_INTERVAL_STEPS
            and len(anchor[_LATER_GLOBALS_KEY]) < _MAX_LATER_GLOBAL_RNG_STATES
            and include_global_rng == (anchor["globals"] is not None)
        )
        if not can_continue:
            super().record_reset(env_index, env, include_global_rng)
            if self._tracker.needs_replay:
                self._add_anchor(env_index)
        elif include_global_rng:  # in a new record, because a snapshot may refer to the current one
            later_states = [*anchor[_LATER_GLOBALS_KEY], get_global_rng_state()]
            self.resets[env_index] = anchor | {_LATER_GLOBALS_KEY: later_states}

    def _add_anchor(self, env_index: int) -> None:
        """Save the env's data in its reset record, unless that has proved too slow to do so often."""
        if time.monotonic() < self._next_anchor_time:
            return
        start_time = time.thread_time()
        anchor: Any = self.resets[env_index]
        anchor.update({_ENV_STATE_KEY: self._tracker.save_env(env_index), _LATER_GLOBALS_KEY: []})
        seconds = time.thread_time() - start_time
        if seconds > _MAX_UNLIMITED_ANCHOR_SECONDS:
            self._next_anchor_time = time.monotonic() + seconds / _MAX_ANCHOR_TIME_FRACTION


class _ReplayedResets(ActionLog):
    """Takes the place of a batch's log during a replay, to give each reset its recorded global generators."""

    def __init__(self, global_rng_states: Iterable[GlobalRngState]) -> None:
        super().__init__(env_count=0)
        self.reset_count = 0
        self._global_rng_states = iter(global_rng_states)

    def record_reset(self, env_index: int, env: gymnasium.Env, include_global_rng: bool) -> None:
        self.reset_count += 1
        if state := next(self._global_rng_states, None):
            set_global_rng_state(state)


def has_anchors(action_log: ActionLogSnapshot) -> bool:
    """Return whether the envs that wrote `action_log` held an object that only a replay can restore."""
    return any(_ENV_STATE_KEY in reset for reset in action_log.resets)


def replay_episodes(
    batch: SingleEnvBatch,
    tracker: StateTracker,
    action_log: ActionLogSnapshot,
    expected_obs: list[np.ndarray],
    is_new: bool,
) -> str | None:
    """Replay the logged steps of every env.

    Args:
        batch: The envs.
        tracker: The tracker of their plain data.
        action_log: The steps to replay.
        expected_obs: The [B, ...] leaves of the observations after those steps.
        is_new: Whether the envs have not been used since their first reset.

    Returns:
        The reason why the replay failed, or None if every reward and the last observations are as logged.
    """
    if max(action_log.episode_lengths) > len(action_log.rewards):
        return f"an episode was too long to replay, at over {MAX_REPLAY_STEPS:,} steps"
    batch.obs = [leaf.copy() for leaf in batch.obs]  # they may be part of a rollout
    for env_index, reset in enumerate(action_log.resets):
        is_first_episode = "seed" in reset and reset["seed"] == batch.action_log.resets[env_index].get("seed")
        if not (is_new and is_first_episode):
            _repeat_reset(batch, tracker, env_index, reset)
            if is_first_episode:  # it has no anchor, and a wrapper's generator may have advanced since
                tracker.restore_env(env_index, None)
        if not _repeat_steps(batch, env_index, action_log, expected_obs):
            return "the env did not reproduce its unfinished episodes in a replay"
    return None


def _repeat_reset(batch: SingleEnvBatch, tracker: StateTracker, env_index: int, reset: Any) -> None:
    if _ENV_STATE_KEY in reset:
        tracker.restore_env(env_index, reset[_ENV_STATE_KEY])
    set_env_rng_state(batch.envs[env_index], reset.get("generator"))
    if reset["globals"]:
        set_global_rng_state(reset["globals"])
    batch.reset_one(env_index, reset.get("seed"))


def _repeat_steps(
    batch: SingleEnvBatch, env_index: int, action_log: ActionLogSnapshot, expected_obs: list[np.ndarray]
) -> bool:
    reset: Any = action_log.resets[env_index]
    step_count = action_log.episode_lengths[env_index]
    first_step = len(action_log.rewards) - step_count
    columns = slice(env_index * batch.columns_per_env, (env_index + 1) * batch.columns_per_env)
    action_leaves = [leaf[first_step:, columns].reshape(-1, *leaf.shape[2:]) for leaf in action_log.actions]
    actions = batch.iterate_env_actions(action_leaves) if step_count else ()
    buffer = RolloutBuffer.allocate(batch.observation_layout, 1, batch.chunk_spec.size)

    original_log = batch.action_log
    batch.action_log = replayed_resets = _ReplayedResets(reset.get(_LATER_GLOBALS_KEY, ()))
    try:
        for t, action in enumerate(actions, first_step):
            batch.run_step_tasks([(env_index, batch.envs[env_index], action)], buffer, 0)
            has_ended_early = replayed_resets.reset_count > 0 and _ENV_STATE_KEY not in reset
            if has_ended_early or (buffer.reward[0, columns] != action_log.rewards[t, columns]).any():
                return False
    finally:
        batch.action_log = original_log
    return all(
        np.array_equal(leaf[columns], expected_leaf[columns])
        for leaf, expected_leaf in zip(batch.obs, expected_obs)
    )
