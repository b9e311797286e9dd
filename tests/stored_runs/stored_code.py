"""User code that the stored runs name. Their fingerprints cover its bytecode, so only add to this file."""

from dataclasses import dataclass
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

from covey.learners import (
    PPO,
    ActionDistribution,
    Algorithm,
    Decision,
    Inputs,
    NetworkSettings,
    gae,
    parallel,
)

HALFWAY_STEPS = 96


def stop_halfway(moment):
    if moment.env_steps == HALFWAY_STEPS:
        moment.stop()


class PenalizedPPO(PPO):
    @dataclass(frozen=True)
    class Settings(PPO.Settings):
        kl_weight: float = 1.0

    def policy_loss(self, log_prob, rows):
        loss, metrics = super().policy_loss(log_prob, rows)
        return loss + self.settings.kl_weight * metrics["approx_kl"], metrics


class ReinforceState(NamedTuple):
    params: dict
    optimizer: optax.OptState


class Reinforce(Algorithm):
    @dataclass(frozen=True)
    class Settings(NetworkSettings):
        learning_rate: float = 0.01

    def __init__(self, settings, observation_space, action_space):
        super().__init__(settings, observation_space, action_space)
        self.inputs = Inputs(settings, observation_space)
        self.distribution = ActionDistribution(action_space)
        self.network = settings.head(self.inputs.size, self.distribution.size, output_gain=0.01)
        self.optimizer = optax.adam(settings.learning_rate)

    def init(self, key):
        params = {
            "encoder": self.inputs.init_encoder(key),
            "network": self.network.init(key),
            "log_std": self.distribution.init(log_std=0.0),
        }
        return ReinforceState(params, self.optimizer.init(params))

    def compute_outputs(self, params, obs):
        return self.network.apply(params["network"], self.inputs(params["encoder"], {}, obs))

    def noise(self, key, shape):
        return self.distribution.noise(key, shape)

    def act(self, weights, obs, noise, carry):
        outputs = self.compute_outputs(weights, obs)
        return Decision(self.distribution.sample(outputs, weights["log_std"], noise))

    def update(self, state, batch, key, progress):
        zeros = jnp.zeros_like(batch.reward)
        returns = gae(batch, zeros, zeros, 0.99, lambda_=1.0)

        def compute_loss(params, batch):
            outputs = self.compute_outputs(params, batch.obs)
            return -self.distribution.log_prob(outputs, params["log_std"], batch.action) * returns, {}

        gradients, metrics = parallel.gradient(compute_loss, state.params, batch, batch.valid)
        updates, optimizer_state = self.optimizer.update(gradients, state.optimizer)
        return ReinforceState(optax.apply_updates(state.params, updates), optimizer_state), metrics


class TanhLayer:
    def init(self, key, x):
        return {"w": jax.random.normal(key, (x.shape[-1], 3))}

    def apply(self, params, x):
        return jnp.tanh(x @ params["w"])


class RandomWalkEnv(gymnasium.Env):
    """Has no state methods, so it is restored by replaying its actions. Fails at `failure_step`, if set."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float32)
    action_space = Discrete(2)

    def __init__(self, failure_step=None):
        self.failure_step = failure_step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal(size=2)
        self.step_count = 0
        return self.position.astype(np.float32), {}

    def step(self, action):
        self.step_count += 1
        if self.step_count == self.failure_step:
            raise RuntimeError("the simulator failed")
        self.position = self.position + self.np_random.normal(action - 0.5, size=2)
        reward = -abs(self.position[0])
        return self.position.astype(np.float32), reward, self.step_count == 21, False, {"cost": -reward}


class StatefulRandomWalkEnv(RandomWalkEnv):
    def get_state(self):
        return self.position, self.step_count

    def set_state(self, state):
        self.position, self.step_count = state


def make_frame_stack_env():
    def render_frame(position):
        return np.uint8(np.add.outer(np.arange(8) * position[0], np.arange(8) * position[1]) % 255)

    frame_space = Box(0, 255, (8, 8), np.uint8)
    env = gymnasium.wrappers.TransformObservation(RandomWalkEnv(), render_frame, frame_space)
    return gymnasium.wrappers.FrameStackObservation(env, 3)


def make_vector_env(num_envs):
    return gymnasium.vector.SyncVectorEnv([RandomWalkEnv] * num_envs)


class TwoAgentEnv(ParallelEnv):
    possible_agents = ("left", "right")

    def observation_space(self, agent):
        return RandomWalkEnv.observation_space

    def action_space(self, agent):
        return RandomWalkEnv.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.step_count = 0
        return self.make_observations(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.step_count += 1
        observations = self.make_observations()
        rewards = {agent: float(action) for agent, action in actions.items()}
        terminated = dict.fromkeys(self.agents, self.step_count == 7)
        truncated = dict.fromkeys(self.agents, False)
        infos = {agent: {} for agent in self.agents}
        self.agents = [agent for agent in self.agents if not terminated[agent]]
        return observations, rewards, terminated, truncated, infos

    def make_observations(self):
        return {agent: np.float32([index, self.step_count]) for index, agent in enumerate(self.agents)}
