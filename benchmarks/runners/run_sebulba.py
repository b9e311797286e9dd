"""Run PPO on an Atari game as a bare Sebulba (Hessel et al. 2021), with no checks, statistics or recovery.

Two actor threads each step half of the envs in ale-py's vector env, and run the policy on the accelerator.
The main thread updates the policy meanwhile, so the actors' weights are one round old.
"""

import os
import queue
import statistics
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from ale_py.vector_env import AtariVectorEnv

from workloads import UpdateTimer, parse_runner_arguments

ACTOR_COUNT = 2


class ActorCritic(nn.Module):
    cnn: str
    action_count: int

    @nn.compact
    def __call__(self, frames):
        x = jnp.moveaxis(frames, 1, -1) / jnp.float32(255)
        if self.cnn == "nature":
            for channels, kernel_size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
                x = nn.relu(nn.Conv(channels, (kernel_size, kernel_size), stride, "VALID")(x))
        else:
            for channels in (16, 32, 32):
                x = nn.max_pool(nn.Conv(channels, (3, 3))(x), (3, 3), (2, 2), "SAME")
                for _ in range(2):
                    residual = nn.Conv(channels, (3, 3))(nn.relu(x))
                    x += nn.Conv(channels, (3, 3))(nn.relu(residual))
            x = nn.relu(x)
        features = nn.relu(nn.Dense(512 if self.cnn == "nature" else 256)(x.reshape(len(x), -1)))
        logits = nn.Dense(self.action_count, kernel_init=nn.initializers.orthogonal(0.01))(features)
        return nn.log_softmax(logits), nn.Dense(1)(features)[:, 0]


def make_update(workload, network, optimizer):
    def compute_advantages(rewards, dones, values):
        def accumulate(advantage, step):
            reward, done, value, next_value = step
            discount = workload.discount * (1 - done)
            advantage = reward + discount * (next_value + workload.gae_lambda * advantage) - value
            return advantage, advantage

        steps = (rewards, dones, values[:-1], values[1:])
        return jax.lax.scan(accumulate, jnp.zeros_like(values[0]), steps, reverse=True)[1]

    def compute_loss(params, frames, actions, old_log_probs, advantages, returns):
        log_probs, values = network.apply(params, frames)
        ratios = jnp.exp(jnp.take_along_axis(log_probs, actions[:, None], 1)[:, 0] - old_log_probs)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        clipped_ratios = ratios.clip(1 - workload.clip_range, 1 + workload.clip_range)
        policy_loss = -jnp.minimum(ratios * advantages, clipped_ratios * advantages)
        entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
        return (policy_loss + (values - returns) ** 2 / 2 - workload.entropy_weight * entropy).mean()

    @jax.jit
    def update(params, optimizer_state, key, rollouts):
        frames, actions, log_probs, values, rewards, dones = (
            jnp.concatenate([jnp.asarray(steps) for steps in field], axis=1) for field in zip(*rollouts)
        )
        advantages = compute_advantages(rewards, dones, values)
        columns = (frames, actions, log_probs, advantages, advantages + values[:-1])
        rows = [jax.lax.collapse(column, 0, 2) for column in columns]

        def apply_minibatch(state, indices):
            grads = jax.grad(compute_loss)(state[0], *(column[indices] for column in rows))
            updates, optimizer_state = optimizer.update(grads, state[1])
            return (optax.apply_updates(state[0], updates), optimizer_state), None

        key, *epoch_keys = jax.random.split(key, workload.epochs + 1)
        orders = [jax.random.permutation(epoch_key, workload.steps_per_round) for epoch_key in epoch_keys]
        indices = jnp.stack(orders).reshape(workload.epochs * workload.minibatches, -1)
        state, _ = jax.lax.scan(apply_minibatch, (params, optimizer_state), indices)
        return *state, key

    return update


def run_actor(workload, envs, act, seed, params_queue, rollout_queue, episode_returns):
    key = jax.random.key(seed)
    frames, _ = envs.reset(seed=seed * envs.num_envs)
    running_returns = np.zeros(envs.num_envs)
    for params in iter(params_queue.get, None):
        decisions = []
        rewards = np.zeros((workload.rollout_steps, envs.num_envs), np.float32)
        dones = np.zeros_like(rewards)
        for step in range(workload.rollout_steps):
            key, decision = act(params, key, frames)
            decisions.append(decision)
            frames, rewards[step], terminated, truncated, _ = envs.step(np.asarray(decision[1]))
            dones[step] = is_done = terminated | truncated
            running_returns += rewards[step]
            episode_returns.extend(running_returns[is_done])
            running_returns[is_done] = 0
        stored_frames, actions, log_probs, values = zip(*decisions)
        last_values = act(params, key, frames)[1][3]
        rollout_queue.put((stored_frames, actions, log_probs, (*values, last_values), rewards, dones))


def main():
    workload, _ = parse_runner_arguments()
    game = workload.env.removesuffix("NoFrameskip-v4").lower()
    thread_count = max(len(os.sched_getaffinity(0)) // ACTOR_COUNT, 1)
    env_groups = [
        AtariVectorEnv(game, workload.num_envs // ACTOR_COUNT, num_threads=thread_count, use_fire_reset=False)
        for _ in range(ACTOR_COUNT)
    ]
    network = ActorCritic(workload.cnn, int(env_groups[0].single_action_space.n))
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(workload.learning_rate, eps=1e-5))
    key = jax.random.key(0)
    params = jax.jit(network.init)(key, np.zeros((1, 4, 84, 84), np.uint8))
    optimizer_state = optimizer.init(params)
    update = make_update(workload, network, optimizer)

    @jax.jit
    def act(params, key, frames):
        key, action_key = jax.random.split(key)
        log_probs, values = network.apply(params, frames)
        actions = jax.random.categorical(action_key, log_probs)
        return key, (frames, actions, jnp.take_along_axis(log_probs, actions[:, None], 1)[:, 0], values)

    episode_returns = []
    queues = [(queue.SimpleQueue(), queue.SimpleQueue()) for _ in env_groups]
    for seed, (envs, (params_queue, rollout_queue)) in enumerate(zip(env_groups, queues)):
        params_queue.put(params)
        arguments = (workload, envs, act, seed, params_queue, rollout_queue, episode_returns)
        threading.Thread(target=run_actor, args=arguments, daemon=True).start()

    timer = UpdateTimer()
    round_count = workload.steps // workload.steps_per_round
    for round_index in range(1, round_count + 1):
        rollouts = [rollout_queue.get() for _, rollout_queue in queues]
        for params_queue, _ in queues:
            params_queue.put(params if round_index < round_count else None)
        params, optimizer_state, key = jax.block_until_ready(update(params, optimizer_state, key, rollouts))
        # The first update includes its compilation, during which the second rollout is already collected.
        if round_index > 1:
            timer.record_update(round_index * workload.steps_per_round)
    timer.report_measurement(statistics.fmean(episode_returns[-100:]) if episode_returns else None)


if __name__ == "__main__":
    main()
