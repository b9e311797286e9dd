import jax
import numpy as np
import pytest

from covey.distributed.device import episode_window
from covey.distributed.rollout.episode_stats import EpisodeTracker, compute_info_totals
from covey.envs.base.transition import Transition

add_rollout = jax.jit(episode_window.add_rollout)


@pytest.mark.parametrize("shape", [(1, 16), (40, 12)])
def test_window_equals_host_statistics(shape):
    rng = np.random.default_rng(0)
    tracker = EpisodeTracker(shape[1])
    window = episode_window.create_window(tracker.running_totals, [], ["info/cost", "final_info/cost"])
    episodes = []
    info_totals = []
    for _ in range(30):
        reward = (1e6 + 1e3 * rng.normal(size=shape)).astype(np.float32)  # float32 cannot hold their sums
        cost = np.where(rng.random(shape) < 0.5, np.nan, reward)
        rollout = Transition((), (), reward, *(rng.random((2, *shape)) < 0.2), (), info={"cost": cost})
        episodes.append(tracker.add_rollout(rollout))
        info_totals.append(compute_info_totals(rollout))
        window, _, _ = add_rollout(window, rollout, episode_window.pack_floats(np.nan))

    expected = np.concatenate([np.stack(entry) for entry in episodes], axis=1)
    assert window.episode_count == expected.shape[1] > 100
    np.testing.assert_array_equal(episode_window.get_new_episodes(window), expected[:, -100:])
    np.testing.assert_array_equal(episode_window.unpack_floats(window.running_totals), tracker.running_totals)
    for name, totals in window.info_totals.items():
        expected_totals = sum(entry[name] for entry in info_totals)
        np.testing.assert_array_equal(episode_window.unpack_floats(totals), expected_totals)


@pytest.mark.parametrize(
    ("earlier_count", "target", "expected"), [(84, 2, True), (84, 2.01, False), (83, 0, False)]
)
def test_window_reaches_target_only_when_full(earlier_count, target, expected):
    window = episode_window.create_window(np.zeros((2, 16)), [2.0] * earlier_count, [])
    done = np.ones((1, 16), bool)
    rollout = Transition((), (), np.full((1, 16), 2, np.float32), done, done, ())

    _, _, is_at_target = add_rollout(window, rollout, episode_window.pack_floats(target))

    assert is_at_target == expected
