"""Invalid action masks, and the effect of a mask on a distribution and on DQN's target."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import covey
from covey.envs import Transition
from covey.learners import DQN, ActionDistribution
from toy_envs import CounterEnv
from toy_tasks import JaxRecallEnv, MaskedChoiceEnv


class MaskOnlyInStepEnv(CounterEnv):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"action_mask": [1, 0]}


class JaxMaskInInfoEnv(JaxRecallEnv):
    def step(self, state, action, key):
        return super().step(state, action, key)._replace(info={"action_mask": jnp.ones(2)})


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("ppo", MaskedChoiceEnv, {"action_mask": "lega"}, "these exist: observation/legal, observation/t"),
        ("ppo", MaskedChoiceEnv, {"action_mask": "t"}, "has 1 flags, but .* has 5 discrete categories"),
        ("ppo", functools.partial(MaskOnlyInStepEnv, 9), {}, "in the info of step, but not in that of reset"),
        ("ppo", JaxMaskInInfoEnv, {}, "a JAX env's must be in its observation"),
        ("dqn", "Taxi-v4", {"explore": "swarm"}, "swarm does not support the action mask info/action_mask"),
    ],
)
def test_unusable_action_mask_is_rejected(train, algorithm, env, settings, message):
    with pytest.raises(covey.InputError, match=message):
        train(env, algorithm, **settings)


def test_masked_distribution_covers_only_legal_actions():
    distribution = ActionDistribution(spaces.Discrete(4))

    @jax.jit
    def compute_log_prob_and_entropy(logits, action_mask, action):
        outputs = distribution.apply_mask(logits, action_mask)
        return distribution.log_prob(outputs, None, action), distribution.entropy(outputs, None)

    log_prob, entropy = compute_log_prob_and_entropy(
        np.float32([[0, 9, 0, 9]]), np.array([[True, False, True, False]]), np.int32([2])
    )

    assert log_prob.item() == pytest.approx(np.log(0.5))
    assert entropy.item() == pytest.approx(np.log(2))


@pytest.mark.parametrize("double_q", [False, True])
def test_dqn_target_bootstraps_from_best_legal_action(double_q):
    settings = DQN.Settings(
        hidden=(), duelling=False, discount=0.5, double_q=double_q, action_mask="observation/mask"
    )
    dqn = DQN(settings, spaces.Dict(mask=spaces.MultiBinary(3)), spaces.Discrete(3))
    q_values = np.float32([2, 100, 4])
    params = {"encoder": [], "network": [{"w": np.zeros((3, 3), np.float32), "b": q_values}]}
    obs = {"mask": np.int32([[1, 0, 1], [1, 0, 0]])}
    done = np.zeros(2, bool)

    @jax.jit
    def compute_td_target(params, transitions):
        state = dqn.init(jax.random.key(0))._replace(params=params, target_params=params)
        return dqn.compute_td_target(state, transitions)

    td_target = compute_td_target(params, Transition(obs, None, np.ones(2, np.float32), done, done, obs))

    assert td_target.tolist() == [1 + 0.5 * 4, 1 + 0.5 * 2]
