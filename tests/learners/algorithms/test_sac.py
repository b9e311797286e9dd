import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from scipy import stats

import covey
from covey.envs import Transition
from covey.learners import SAC
from jax_helpers import call_jitted, make_initial_state
from toy_envs import RandomObservationEnv


class TargetActionEnv(RandomObservationEnv):
    """Rewards a nested action for its proximity to a fixed target."""

    action_space = Dict(distance=Box(300, 500, ()), offset=Box(-1, 1, (2,)))

    def compute_reward(self, action):
        return -abs(action["distance"] - 450) / 100 - abs(action["offset"] - [0.5, -0.5]).sum()


def test_sac_td_target_uses_minimum_critic_plus_entropy():
    settings = SAC.Settings(hidden=(), discount=0.5, initial_temperature=2)
    sac = SAC(settings, Box(-9, 9, (1,)), Box(-1, 1, (1,)))
    constant_critics = [[{"w": np.zeros((2, 1)), "b": np.array([q_value])}] for q_value in (6.0, 4.0)]
    state = make_initial_state(sac)._replace(target_params=constant_critics)
    obs = np.zeros((2, 1), np.float32)
    done = np.array([False, True])
    transitions = Transition(obs, None, np.ones(2), done, done, obs)
    noise = np.zeros((2, 1))

    td_targets = call_jitted(sac.compute_td_target, state, transitions, noise)

    soft_value = 4 - 2 * stats.norm.logpdf(0)
    np.testing.assert_allclose(td_targets, [1 + 0.5 * soft_value, 1], rtol=1e-6)


@pytest.mark.slow
def test_sac_with_nested_action_space_learns_target_action(train):
    settings = {"steps": 4000, "discount": 0, "learning_rate": 3e-3, "batch_size": 64, "hidden": (32, 32)}
    run = train(TargetActionEnv, "sac", **settings)

    action = covey.load(run.path)([0.5])

    assert action["distance"] == pytest.approx(450, abs=15)
    assert action["offset"] == pytest.approx([0.5, -0.5], abs=0.15)
