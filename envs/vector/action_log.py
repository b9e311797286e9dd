"""A log of the unfinished episodes, by replaying which a deterministic env can be restored."""

from collections import deque
from typing import Any, NamedTuple, TypedDict

import gymnasium
import numpy as np

from covey.core.schema import storage_keys
from covey.envs.base.seeding import GlobalRngState, get_env_rng_state, get_global_rng_state

MAX_REPLAY_STEPS = 10_000  # bounds the size of the log and the time to restore


class ResetRecord(TypedDict, total=False):
    """The random state just before an env's reset. The keys are part of the snapshot format."""

    seed: int  # only for a seeded reset
    generator: Any  # only for an unseeded reset: the state of the env's `np_random`
    globals: GlobalRngState | None  # None if no env had used the global generators


@storage_keys("actions", "rewards", resets="origins", episode_lengths="ages")
class ActionLogSnapshot(NamedTuple):
    """The last T steps of a batch with B columns. An env's episode is its last `episode_length` steps."""

    resets: list[ResetRecord]  # for each env
    episode_lengths: list[int]  # for each env
    actions: list[np.ndarray]  # [T, B, ...] for each leaf, in the envs' form
    rewards: np.ndarray  # [T, B]


class ActionLog:
    """For each env of a batch, the random state before its last reset, and the steps since then."""

    def __init__(self, env_count: int) -> None:
        self.resets: list[ResetRecord] = [{} for _ in range(env_count)]
        self._episode_start_steps = [0] * env_count
        self._step_count = 0
        self._needs_trimming = False
        self._steps: deque[tuple[list[np.ndarray], np.ndarray]] = deque(maxlen=MAX_REPLAY_STEPS)

    def record_step(self, action_leaves: list[np.ndarray], rewards: np.ndarray) -> None:
        """Append a step. Both arguments are kept by reference, so `rewards` may be filled in afterwards."""
        if self._needs_trimming:  # done here, because resets may be recorded from several threads
            longest_episode_length = self._step_count - min(self._episode_start_steps)
            for _ in range(len(self._steps) - longest_episode_length):
                self._steps.popleft()
            self._needs_trimming = False
        self._steps.append((action_leaves, rewards))
        self._step_count += 1

    def record_seeded_reset(self, env_index: int, seed: int) -> None:
        """Record that an env is about to be reset with `seed`."""
        self._start_episode(env_index, {"seed": seed, "globals": get_global_rng_state()})

    def record_reset(self, env_index: int, env: gymnasium.Env, include_global_rng: bool) -> None:
        """Record that an env is about to be reset without a seed."""
        env_rng_state = get_env_rng_state(env)
        global_rng_state = get_global_rng_state() if include_global_rng else None
        self._start_episode(env_index, {"generator": env_rng_state, "globals": global_rng_state})

    def snapshot(self) -> ActionLogSnapshot:
        """Return a copy of the log, with its steps stacked into arrays."""
        steps_by_leaf = zip(*(actions for actions, _ in self._steps))
        return ActionLogSnapshot(
            resets=list(self.resets),
            episode_lengths=[self._step_count - start_step for start_step in self._episode_start_steps],
            actions=[np.stack(leaf_steps) for leaf_steps in steps_by_leaf],
            rewards=np.array([rewards for _, rewards in self._steps], np.float32),
        )

    def restore(self, snapshot: ActionLogSnapshot) -> None:
        """Replace the log by a snapshot."""
        self.resets = list(snapshot.resets)
        self._step_count = 0
        self._episode_start_steps = [-length for length in snapshot.episode_lengths]
        actions_by_step = map(list, zip(*snapshot.actions))
        self._steps.clear()
        self._steps.extend(zip(actions_by_step, snapshot.rewards))

    def _start_episode(self, env_index: int, reset: ResetRecord) -> None:
        self.resets[env_index] = reset
        self._episode_start_steps[env_index] = self._step_count
        self._needs_trimming = True
