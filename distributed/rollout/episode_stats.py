"""The returns and lengths of episodes, which may span several rollouts."""

from typing import NamedTuple

import numpy as np

from covey.envs.base.transition import Transition

EPISODE_WINDOW = 100  # episodes over which `mean_return` and `mean_length` are averaged


class CompletedEpisodes(NamedTuple):
    """The N episodes that ended in one rollout, in order of their last step."""

    env_indices: np.ndarray  # [N]
    returns: np.ndarray  # [N] undiscounted
    lengths: np.ndarray  # [N]

    def select(self, mask: np.ndarray) -> CompletedEpisodes:
        """Return the episodes at which the [N] `mask` is set."""
        return CompletedEpisodes(self.env_indices[mask], self.returns[mask], self.lengths[mask])


NO_EPISODES = CompletedEpisodes(np.zeros(0, int), np.zeros(0), np.zeros(0, int))


class EpisodeTracker:
    """The running return and length of each env's current episode."""

    def __init__(self, env_count: int) -> None:
        self.running_totals = np.zeros((2, env_count))  # row 0 holds the returns, and row 1 the lengths

    @property
    def running_lengths(self) -> np.ndarray:
        """The [B] lengths of the current episodes."""
        return self.running_totals[1]

    def discard_episodes(self, env_mask: np.ndarray) -> int:
        """Discard the current episodes where the [B] `env_mask` is set, and return how many had a step."""
        started_count = int(np.count_nonzero(self.running_lengths[env_mask]))
        self.running_totals[:, env_mask] = 0
        return started_count

    def add_rollout(self, rollout: Transition) -> CompletedEpisodes:
        """Accumulate a [T, B] rollout on the host, and return the episodes that ended in it."""
        increments = [rollout.reward, rollout.valid_mask]
        cumulative = self.running_totals[:, None] + np.cumsum(increments, axis=1, dtype=float)  # [2, T, B]
        env_indices, end_steps = np.nonzero(rollout.done.T)  # sorted by env, and then by step
        cumulative_at_ends = cumulative[:, end_steps, env_indices]  # [2, N]

        # An episode's totals exclude everything up to the end of the same env's previous episode.
        has_predecessor = env_indices[1:] == env_indices[:-1]
        episode_totals = cumulative_at_ends.copy()
        episode_totals[:, 1:] -= np.where(has_predecessor, cumulative_at_ends[:, :-1], 0)

        self.running_totals = cumulative[:, -1]
        # For duplicate `env_indices`, NumPy keeps the last assignment, which is that env's last episode.
        self.running_totals[:, env_indices] -= cumulative_at_ends
        order = np.argsort(end_steps, kind="stable")
        returns, lengths = episode_totals[:, order]
        return CompletedEpisodes(env_indices[order], returns, lengths.astype(int))


def compute_info_totals(rollout: Transition) -> dict[str, np.ndarray]:
    """Return the `[sum, count]` of each recorded `info` field, ignoring NaN, by metric name.

    `info/NAME` covers all steps, and `final_info/NAME` the steps that end an episode.
    """
    totals = {}
    for name, values in dict(rollout.info).items():
        totals[f"info/{name}"] = _compute_sum_and_count(values)
        totals[f"final_info/{name}"] = _compute_sum_and_count(values[rollout.done])
    return totals


def _compute_sum_and_count(values: np.ndarray) -> np.ndarray:
    return np.array([np.nansum(values, dtype=float), np.sum(~np.isnan(values))])
