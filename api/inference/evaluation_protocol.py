"""The defaults that keep an evaluation from stalling: a step limit, and random actions in Atari games."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from covey.core.pytree import Array, PyTree, tree_where
from covey.envs.properties import EnvProperties
from covey.learners import Algorithm, Decision, PolicyInterface
from covey.learners.networks.distributions import ActionDistribution

ATARI_EPSILON = 0.05  # Mnih et al. 2015

_MAX_STEP_LIMIT = 100_000
_MIN_STEP_LIMIT = 10_000
_TRAINING_LENGTH_FACTOR = 10


def choose_step_limit(env_properties: EnvProperties, training_length: float | None) -> int:
    """Return the default `max_steps`.

    Args:
        env_properties: The env's properties. One with a time limit is not cut off early.
        training_length: The length of an episode in training, if it is known.
    """
    if env_properties.max_episode_steps or env_properties.uses_ale or training_length is None:
        return _MAX_STEP_LIMIT
    step_limit = math.ceil(_TRAINING_LENGTH_FACTOR * training_length)
    return min(max(step_limit, _MIN_STEP_LIMIT), _MAX_STEP_LIMIT)


class EpsilonRandomPolicy(PolicyInterface):
    """Takes a random legal action with probability `epsilon`, and otherwise the algorithm's.

    Args:
        algorithm: The algorithm that selects the other actions.
        epsilon: The probability of a random action.
        greedy: Whether the algorithm acts greedily, or samples as in training.
    """

    def __init__(self, algorithm: Algorithm, epsilon: float, greedy: bool) -> None:
        self._algorithm = algorithm
        self._epsilon = epsilon
        self._greedy = greedy
        self._distribution = ActionDistribution(algorithm.spaces[1])

    def initial_carry(self, envs: Array) -> PyTree:
        return self._algorithm.initial_carry(envs)

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> PyTree:
        algorithm_key, choice_key, action_key = jax.random.split(key, 3)
        return (
            None if self._greedy else self._algorithm.noise(algorithm_key, shape),
            jax.random.bernoulli(choice_key, self._epsilon, shape),
            self._distribution.noise(action_key, shape),
        )

    def act(self, weights: PyTree, obs: PyTree, noise: Any, carry: PyTree) -> Decision:
        algorithm_noise, is_random, action_noise = noise
        decision = self._algorithm.act(weights, obs, algorithm_noise, carry)
        mask = self._algorithm.mask
        zeros = jnp.zeros((len(is_random), self._distribution.size), jnp.float32)
        outputs = self._distribution.apply_mask(zeros, mask.get_legal_actions(obs) if mask else None)
        random_action = self._distribution.sample(
            outputs, self._distribution.init(log_std=-0.5), action_noise
        )
        return decision._replace(action=tree_where(is_random, random_action, decision.action))
