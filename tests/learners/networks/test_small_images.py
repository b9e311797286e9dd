import jax
import numpy as np
from gymnasium.spaces import Box, Discrete

from covey.core.pytree import get_signatures
from covey.learners import PPO
from covey.learners.learner import get_state_shapes, get_weight_shapes


def test_act_on_image_smaller_than_cnn_downsampling_factor_returns_one_action_per_row():
    algorithm = PPO(PPO.Settings(), Box(0, 255, (3, 3, 1), np.uint8), Discrete(2))

    def select_actions(weights, obs):
        noise = algorithm.noise(jax.random.key(0), (5,))
        return algorithm.act(weights, obs, noise, algorithm.initial_carry(np.arange(5))).action

    obs = np.zeros((5, 3, 3, 1), np.uint8)
    assert jax.eval_shape(select_actions, get_weight_shapes(algorithm), obs).shape == (5,)


def test_cnn_gradient_on_image_smaller_than_downsampling_factor_has_parameter_shapes():
    algorithm = PPO(PPO.Settings(), Box(0, 255, (3, 3, 1), np.uint8), Discrete(2))
    state = get_state_shapes(algorithm)

    def compute_mean_value(params, state, obs):
        return algorithm.compute_value(state._replace(params=params), obs).mean()

    gradients = jax.eval_shape(
        jax.grad(compute_mean_value), state.params, state, np.zeros((5, 3, 3, 1), np.uint8)
    )
    assert get_signatures(gradients) == get_signatures(state.params)
