"""DQN and SAC in plain JAX for `run_bare_jax.py`: one update for each vector step, in one call."""

import itertools
import time

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from covey.envs.jax_envs.classic_control import BUILT_IN_ENVS
from workloads import report_measurement

RETURN_WINDOW_STEPS = 1000  # of each env, at the end of the run


def init_mlp(key, sizes):
    shapes = list(itertools.pairwise(sizes))
    initializer = jax.nn.initializers.lecun_normal()
    keys = jax.random.split(key, len(shapes))
    return [(initializer(layer_key, shape), jnp.zeros(shape[1])) for layer_key, shape in zip(keys, shapes)]


def apply_mlp(layers, x):
    for weight, bias in layers[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    weight, bias = layers[-1]
    return x @ weight + bias


class BareDQN:
    def __init__(self, workload, env):
        self.workload = workload
        self.sizes = (env.observation_space.shape[0], *workload.hidden, int(env.action_space.n))
        self.optimizer = optax.chain(optax.clip_by_global_norm(10.0), optax.adam(workload.learning_rate))

    def init_params(self, key):
        params = init_mlp(key, self.sizes)
        return params, params

    def select_action(self, params, obs, key, progress):
        epsilon = jnp.maximum(1 - progress / self.workload.exploration_fraction, self.workload.epsilon)
        explore_draw, action_draw = jax.random.uniform(key, (2, len(obs)))
        random_action = (action_draw * self.sizes[-1]).astype(int)
        return jnp.where(explore_draw < epsilon, random_action, apply_mlp(params, obs).argmax(-1))

    def compute_loss(self, params, target_params, batch, key):
        obs, action, reward, discount, next_obs = batch
        td_target = reward + discount * apply_mlp(target_params, next_obs).max(-1)
        q = (apply_mlp(params, obs) * jax.nn.one_hot(action, self.sizes[-1])).sum(-1)
        return optax.huber_loss(q, td_target).mean()

    def update_target(self, params, target_params, round_index):
        return optax.periodic_update(params, target_params, round_index, self.workload.target_period)


class BareSAC:
    def __init__(self, workload, env):
        self.hidden = workload.hidden
        self.obs_size = env.observation_space.shape[0]
        self.action_limit = env.action_space.high
        self.optimizer = optax.adam(workload.learning_rate)

    def init_params(self, key):
        actor_key, *critic_keys = jax.random.split(key, 3)
        action_size = len(self.action_limit)
        actor = init_mlp(actor_key, (self.obs_size, *self.hidden, 2 * action_size))
        critics = [init_mlp(key, (self.obs_size + action_size, *self.hidden, 1)) for key in critic_keys]
        return {"actor": actor, "critics": critics, "log_temperature": jnp.zeros(())}, critics

    def sample_action(self, actor, obs, key):
        mean, log_std = jnp.split(apply_mlp(actor, obs), 2, axis=-1)
        log_std = log_std.clip(-10, 2)
        noise = jax.random.normal(key, mean.shape)
        action = jnp.tanh(mean + jnp.exp(log_std) * noise)
        log_prob = jax.scipy.stats.norm.logpdf(noise) - log_std - jnp.log(1 - action**2 + 1e-6)
        return action * self.action_limit, log_prob.sum(-1)

    def select_action(self, params, obs, key, progress):
        action, _ = self.sample_action(params["actor"], obs, key)
        return action

    def compute_loss(self, params, target_params, batch, key):
        obs, action, reward, discount, next_obs = batch

        def compute_q_values(critics, obs, action):
            inputs = jnp.concatenate([obs, action], axis=-1)
            return jnp.stack([apply_mlp(critic, inputs)[:, 0] for critic in critics])

        key, next_key = jax.random.split(key)
        temperature = jnp.exp(stop_gradient(params["log_temperature"]))
        next_action, next_log_prob = self.sample_action(stop_gradient(params["actor"]), next_obs, next_key)
        next_value = (
            compute_q_values(target_params, next_obs, next_action).min(0) - temperature * next_log_prob
        )
        td_errors = compute_q_values(params["critics"], obs, action) - (reward + discount * next_value)
        new_action, log_prob = self.sample_action(params["actor"], obs, key)
        q = compute_q_values(stop_gradient(params["critics"]), obs, new_action).min(0)
        temperature_loss = -params["log_temperature"] * stop_gradient(log_prob - len(self.action_limit))
        return ((td_errors**2).sum(0) / 2 + temperature * log_prob - q + temperature_loss).mean()

    def update_target(self, params, target_params, round_index):
        return optax.incremental_update(params["critics"], target_params, 0.005)


def run_off_policy(workload):
    env = BUILT_IN_ENVS[workload.env].env_class()
    agent = {"dqn": BareDQN, "sac": BareSAC}[workload.algorithm](workload, env)
    env_count = workload.num_envs
    round_count = workload.steps // env_count
    slot_count = workload.replay_capacity // env_count  # each holds one step of all envs

    def reset_envs(key):
        state, obs = jax.vmap(env.reset)(jax.random.split(key, env_count))
        return state, obs, jnp.zeros(env_count, int)

    def step_envs(params, envs, keys, progress):
        state, obs, step_count = envs
        action = agent.select_action(params, obs, keys[0], progress)
        step = jax.vmap(env.step, (0, 0, None))(state, action, keys[1])
        done = step.terminated | (step_count + 1 >= env.max_episode_steps)
        stepped_envs = (step.state, step.obs, step_count + 1)
        envs = jax.tree.map(lambda x, y: jax.vmap(jnp.where)(done, x, y), reset_envs(keys[1]), stepped_envs)
        return envs, (obs, action, step.reward, workload.discount * ~step.terminated, step.obs), done

    def run_round(carry, inputs):
        params, target_params, optimizer_state, envs, buffer = carry
        index, keys = inputs
        envs, transitions, done = step_envs(params, envs, keys, index / round_count)
        buffer = jax.tree.map(
            lambda column, rows: column.at[index % slot_count].set(rows), buffer, transitions
        )
        row_count = jnp.minimum(index + 1, slot_count) * env_count
        rows = jax.random.randint(keys[2], (workload.batch_size,), 0, row_count)
        batch = [column[rows // env_count, rows % env_count] for column in buffer]
        grads = jax.grad(agent.compute_loss)(params, target_params, batch, keys[3])
        updates, optimizer_state = agent.optimizer.update(grads, optimizer_state)
        params = optax.apply_updates(params, updates)
        target_params = agent.update_target(params, target_params, index)
        _, _, reward, *_ = transitions
        return (params, target_params, optimizer_state, envs, buffer), (reward.sum(), done.sum())

    def run_rounds(carry, round_keys):
        return jax.lax.scan(run_round, carry, (jnp.arange(round_count), round_keys))

    params_key, reset_key, training_key = jax.random.split(jax.random.key(0), 3)
    params, target_params = agent.init_params(params_key)
    envs = reset_envs(reset_key)
    round_keys = jax.random.split(training_key, (round_count, 4))
    _, transitions, _ = jax.eval_shape(step_envs, params, envs, round_keys[0], 0.0)
    buffer = jax.tree.map(lambda rows: jnp.zeros((slot_count, *rows.shape), rows.dtype), transitions)
    initial_carry = (params, target_params, agent.optimizer.init(params), envs, buffer)
    compiled_run = jax.jit(run_rounds).lower(initial_carry, round_keys).compile()

    start_time = time.time()
    _, (rewards, episode_counts) = jax.block_until_ready(compiled_run(initial_carry, round_keys))
    seconds = time.time() - start_time
    mean_return = rewards[-RETURN_WINDOW_STEPS:].sum() / episode_counts[-RETURN_WINDOW_STEPS:].sum()
    report_measurement(start_time, round_count * env_count, seconds, float(mean_return))
