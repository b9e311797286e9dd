"""REINFORCE, as an example of a complete algorithm in one file.

Run this file, or train from the command line:

    covey train examples/reinforce.py:Reinforce CartPole-v1 --workers 2
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import optax

import covey
from covey.learners import (
    ActionDistribution,
    Algorithm,
    Decision,
    Inputs,
    NetworkSettings,
    RewardNormalizer,
    gae,
    parallel,
)


class State(NamedTuple):
    """The learner's state, which checkpoints store. By default, `act` receives `params` as its weights."""

    params: dict
    optimizer: optax.OptState
    reward_scaling: tuple


class Reinforce(Algorithm):
    @dataclass(frozen=True)
    class Settings(NetworkSettings):
        learning_rate: float = 0.01
        """Adam's learning rate."""
        discount: float = 0.99
        """The discount factor."""

    def __init__(self, settings, observation_space, action_space):
        super().__init__(settings, observation_space, action_space)
        self.inputs = Inputs(settings, observation_space)  # maps observations to feature vectors
        self.distribution = ActionDistribution(action_space)
        self.network = settings.head(self.inputs.size, self.distribution.size, output_gain=0.01)
        self.optimizer = optax.adam(settings.learning_rate)
        self.reward_normalizer = RewardNormalizer()

    def init(self, key):
        params = {
            "encoder": self.inputs.init_encoder(key),
            "network": self.network.init(key),
            "log_std": self.distribution.init(log_std=0.0),
        }
        return State(params, self.optimizer.init(params), self.reward_normalizer.init())

    def policy(self, params, obs):
        """Return the action distribution's parameters: logits or means, and the log standard deviation."""
        features = self.inputs(params["encoder"], {}, obs)  # {}: no observation normalization statistics
        return self.network.apply(params["network"], features), params["log_std"]

    def noise(self, key, shape):
        """Sample the random numbers that `act` turns into actions."""
        return self.distribution.noise(key, shape)

    def act(self, weights, obs, noise, carry):
        outputs, log_std = self.policy(weights, obs)
        return Decision(self.distribution.sample(outputs, log_std, noise))

    def update(self, state, batch, key, progress):
        """Take one gradient step on `batch`, a rollout of T steps from B envs."""
        # Adam's ε would suppress the gradient of very small rewards, so they are normalized.
        batch, reward_scaling, _ = self.reward_normalizer.normalize(state.reward_scaling, batch)

        # With λ = 1 and values of zero, GAE gives the discounted Monte Carlo returns.
        zero_values = jnp.zeros_like(batch.reward)
        returns = gae(batch, zero_values, zero_values, self.settings.discount, lambda_=1.0)
        baseline = returns.mean(axis=1, keepdims=True)
        advantage = returns - baseline

        def compute_loss(params, batch):
            outputs, log_std = self.policy(params, batch.obs)
            log_prob = self.distribution.log_prob(outputs, log_std, batch.action)
            return -log_prob * advantage, {"log_prob": log_prob}

        # The loss and the metrics are averaged over the valid rows of all devices.
        grads, metrics = parallel.gradient(compute_loss, state.params, batch, batch.valid)
        updates, optimizer_state = self.optimizer.update(grads, state.optimizer)
        return State(optax.apply_updates(state.params, updates), optimizer_state, reward_scaling), metrics


if __name__ == "__main__":
    run = covey.train(Reinforce, "CartPole-v1", steps=300_000, hidden=32, workers=2)
    print(covey.evaluate(run))
