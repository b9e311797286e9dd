"""A differentiable env with a known optimal policy: a cart with noisy dynamics must stop at the origin.

This is a linear-quadratic regulator (LQR). The state x is the position and the velocity, and the action u is
the acceleration. To train on it:

    covey train apg examples/linear_quadratic.py:Cart
"""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from covey.envs import JaxEnv, Step

# The next state is Ax + Bu + noise.
A = np.array([[1, 0.2], [0, 1]])
B = np.array([[0.02], [0.2]])
NOISE_STD = 0.05

# The cost of a step is x'Qx + u'Ru.
Q = np.diag([1, 0.1])
R = np.array([[0.1]])

EPISODE_LENGTH = 100


class Cart(JaxEnv):
    """The observation is the state, and the reward is the negative cost."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Box(-np.inf, np.inf, (1,))
    max_episode_steps = EPISODE_LENGTH

    def reset(self, key):
        x = jax.random.normal(key, (2,))
        return x, x

    def step(self, x, u, key):
        next_x = A @ x + B @ u + NOISE_STD * jax.random.normal(key, (2,))
        cost = x @ Q @ x + u @ R @ u
        return Step(state=next_x, obs=next_x, reward=-cost)


def riccati_gains():
    """Return the [EPISODE_LENGTH, 1, 2] optimal gains: the optimal action at step t is -gains[t] @ x."""
    cost_to_go = np.zeros((2, 2))
    gains = []
    for _ in range(EPISODE_LENGTH):  # backward from the last step
        gain = np.linalg.solve(R + B.T @ cost_to_go @ B, B.T @ cost_to_go @ A)
        cost_to_go = Q + A.T @ cost_to_go @ (A - B @ gain)
        gains.append(gain)
    return np.array(gains[::-1])


def mean_return(act, episodes=2000):
    """Return the mean return of `act(x, t)`, which maps [episodes, 2] states to [episodes, 1] actions.

    Every call uses the same initial states and the same noise, so two policies can be compared precisely.
    """
    env = Cart()
    step_envs = jax.jit(jax.vmap(env.step))
    keys = jax.random.split(jax.random.key(0), (EPISODE_LENGTH + 1, episodes))
    x, _ = jax.vmap(env.reset)(keys[-1])
    total_reward = 0.0
    for t in range(EPISODE_LENGTH):
        u = jnp.asarray(act(np.asarray(x), t))
        step = step_envs(x, u, keys[t])
        x = step.state
        total_reward += float(step.reward.mean())
    return total_reward


def excess_cost(policy):
    """Return how far the policy's cost is above the optimal cost, as a fraction of the optimal cost."""
    gains = riccati_gains()
    policy_return = mean_return(lambda x, t: policy(x))
    optimal_return = mean_return(lambda x, t: -x @ gains[t].T)
    return policy_return / optimal_return - 1
