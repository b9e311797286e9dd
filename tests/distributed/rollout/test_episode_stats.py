import numpy as np

from covey.distributed.rollout.episode_stats import EpisodeTracker
from covey.envs import Transition


def test_episode_tracker_matches_reference_loop():
    rng = np.random.default_rng(0)
    env_count = 3
    tracker = EpisodeTracker(env_count)
    returns = np.zeros(env_count)
    lengths = np.zeros(env_count)
    for step_count in rng.integers(1, 9, 100):
        reward = rng.integers(-5, 5, (step_count, env_count)).astype(np.float32)
        done, valid = rng.random((2, step_count, env_count)) < 0.3
        expected_episodes = []
        for t, env_index in np.ndindex(step_count, env_count):
            returns[env_index] += reward[t, env_index]
            lengths[env_index] += valid[t, env_index]
            if done[t, env_index]:
                expected_episodes.append((env_index, returns[env_index], lengths[env_index]))
                returns[env_index] = 0
                lengths[env_index] = 0
        rollout = Transition(
            obs=0, action=0, reward=reward, terminated=done, truncated=done, next_obs=0, valid=valid
        )
        assert list(zip(*tracker.add_rollout(rollout))) == expected_episodes
