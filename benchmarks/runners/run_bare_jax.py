"""Run a workload in plain JAX, as a baseline for Covey's overhead.

It has no validation, normalization statistics, metrics or checkpoints, and uses XLA's default options.
"""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bare_off_policy import run_off_policy
from covey.core.compilation import configure_jax
from covey.envs.jax_envs.classic_control import CartPole
from workloads import parse_runner_arguments, report_measurement

OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(3e-4, eps=1e-5))
PONG_ACTION_COUNT = 6


def init_layers(key, weight_shapes, output_gain):
    """Return an orthogonal weight and a zero bias for each shape."""
    gains = [2**0.5] * (len(weight_shapes) - 1) + [output_gain]
    layers = []
    for layer_key, shape, gain in zip(jax.random.split(key, len(weight_shapes)), weight_shapes, gains):
        layers.append((jax.nn.initializers.orthogonal(gain)(layer_key, shape), jnp.zeros(shape[-1])))
    return layers


def apply_mlp(layers, x):
    for weight, bias in layers[:-1]:
        x = jnp.tanh(x @ weight + bias)
    weight, bias = layers[-1]
    return x @ weight + bias


def apply_actor_critic_mlps(params, obs):
    """Return the logits and the values, from separate networks."""
    actor_layers, critic_layers = params
    return apply_mlp(actor_layers, obs), apply_mlp(critic_layers, obs)[..., 0]


def apply_nature_cnn(params, frames):
    """Return the logits and the values, from one network with three convolutions and two dense layers."""
    x = jnp.moveaxis(frames, 1, -1) / 255
    for (kernel, bias), stride in zip(params[:3], (4, 2, 1)):
        x = jax.lax.conv_general_dilated(
            x, kernel, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(x + bias)
    features = jax.nn.relu(apply_mlp(params[3:4], x.reshape(len(x), -1)))
    outputs = apply_mlp(params[4:], features)
    return outputs[:, 1:], outputs[:, 0]


def compute_log_prob(logits, action):
    return (jax.nn.log_softmax(logits) * jax.nn.one_hot(action, logits.shape[-1])).sum(-1)


def compute_advantages(workload, rewards, dones, values, last_value):
    """Return the [T, B] generalized advantage estimates."""

    def step_backward(carry, inputs):
        next_advantage, next_value = carry
        reward, done, value = inputs
        bootstrap = ~done * workload.discount * (next_value + workload.gae_lambda * next_advantage)
        advantage = reward - value + bootstrap
        return (advantage, value), advantage

    initial_carry = (jnp.zeros(workload.num_envs), last_value)
    _, advantages = jax.lax.scan(step_backward, initial_carry, (rewards, dones, values), reverse=True)
    return advantages


def update_learner(workload, apply_network, learner_state, rollout, last_obs, key):
    """Run one round's epochs on a [T, B, ...] rollout, and return the new (params, optimizer state)."""
    params, _ = learner_state
    obs, actions, log_probs, rewards, dones = rollout
    _, values = apply_network(params, jax.lax.collapse(obs, 0, 2))
    values = values.reshape(rewards.shape)
    _, last_value = apply_network(params, last_obs)
    advantages = compute_advantages(workload, rewards, dones, values, last_value)
    value_targets = advantages + values
    columns = [jax.lax.collapse(x, 0, 2) for x in (obs, actions, log_probs, advantages, value_targets)]

    def compute_loss(params, obs, action, old_log_prob, advantage, value_target):
        logits, value = apply_network(params, obs)
        ratio = jnp.exp(compute_log_prob(logits, action) - old_log_prob)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        surrogate = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
        return (optax.l2_loss(value, value_target) - surrogate).mean()

    def update_on_minibatch(learner_state, row_indices):
        params, optimizer_state = learner_state
        grads = jax.grad(compute_loss)(params, *(column[row_indices] for column in columns))
        updates, optimizer_state = OPTIMIZER.update(grads, optimizer_state)
        return (optax.apply_updates(params, updates), optimizer_state), None

    epoch_keys = jax.random.split(key, workload.epochs)
    permutations = jax.vmap(lambda key: jax.random.permutation(key, workload.steps_per_round))(epoch_keys)
    minibatch_indices = permutations.reshape(workload.epochs * workload.minibatches, -1)
    learner_state, _ = jax.lax.scan(update_on_minibatch, learner_state, minibatch_indices)
    return learner_state


def run_cartpole(workload):
    """Train on CartPole, with the whole run in one compiled call."""
    env = CartPole()

    def reset_envs(key):
        _, obs = jax.vmap(env.reset)(jax.random.split(key, workload.num_envs))
        return obs

    def run_round(carry, key):
        learner_state, env_state = carry
        (actor_layers, _), _ = learner_state

        def step_envs(env_state, key):
            obs, step_count = env_state  # CartPole's observation is its state
            action_key, reset_key = jax.random.split(key)
            logits = apply_mlp(actor_layers, obs)
            action = jax.random.categorical(action_key, logits)
            step = jax.vmap(env.step, (0, 0, None))(obs, action, key)
            done = step.terminated | (step_count + 1 >= env.max_episode_steps)
            next_obs = jnp.where(done[:, None], reset_envs(reset_key), step.obs)
            next_env_state = (next_obs, jnp.where(done, 0, step_count + 1))
            return next_env_state, (obs, action, compute_log_prob(logits, action), step.reward, done)

        rollout_key, update_key = jax.random.split(key)
        step_keys = jax.random.split(rollout_key, workload.rollout_steps)
        env_state, rollout = jax.lax.scan(step_envs, env_state, step_keys)
        last_obs, _ = env_state
        learner_state = update_learner(
            workload, apply_actor_critic_mlps, learner_state, rollout, last_obs, update_key
        )
        *_, dones = rollout
        return (learner_state, env_state), dones.mean()

    def run_rounds(carry, round_keys):
        return jax.lax.scan(run_round, carry, round_keys)

    actor_key, critic_key, reset_key, training_key = jax.random.split(jax.random.key(0), 4)
    params = (
        init_layers(actor_key, list(itertools.pairwise((4, *workload.hidden, 2))), output_gain=0.01),
        init_layers(critic_key, list(itertools.pairwise((4, *workload.hidden, 1))), output_gain=1.0),
    )
    env_state = (reset_envs(reset_key), jnp.zeros(workload.num_envs, int))
    initial_carry = ((params, OPTIMIZER.init(params)), env_state)
    round_keys = jax.random.split(training_key, workload.steps // workload.steps_per_round)
    compiled_run = jax.jit(run_rounds).lower(initial_carry, round_keys).compile()

    start_time = time.time()
    _, done_rates = jax.block_until_ready(compiled_run(initial_carry, round_keys))
    seconds = time.time() - start_time
    mean_return = float(1 / done_rates[-16:].mean())  # on CartPole, an episode's return is its length
    report_measurement(start_time, workload.steps, seconds, mean_return)


def run_cnn_learner(workload):
    """Run only the learner, on random frames that are copied from host memory in every round."""
    weight_shapes = [(8, 8, 4, 32), (4, 4, 32, 64), (3, 3, 64, 64), (3136, 512), (512, 1 + PONG_ACTION_COUNT)]
    params = init_layers(jax.random.key(0), weight_shapes, output_gain=0.01)
    learner_state = (params, OPTIMIZER.init(params))

    rng = np.random.default_rng(0)
    batch_shape = (workload.rollout_steps, workload.num_envs)
    obs = rng.integers(256, size=(*batch_shape, 4, 84, 84), dtype=np.uint8)
    rewards = rng.random(batch_shape, np.float32)
    actions = rng.integers(PONG_ACTION_COUNT, size=batch_shape)
    log_probs = np.full(batch_shape, -np.log(PONG_ACTION_COUNT), np.float32)
    dones = rewards < 0.001
    rollout = (obs, actions, log_probs, rewards, dones)

    @jax.jit
    def update_cnn(learner_state, rollout, last_obs, key):
        return update_learner(workload, apply_nature_cnn, learner_state, rollout, last_obs, key)

    end_times = []
    for key in jax.random.split(jax.random.key(1), workload.steps // workload.steps_per_round):
        learner_state = jax.block_until_ready(update_cnn(learner_state, rollout, obs[-1], key))
        end_times.append(time.time())
    step_count = workload.steps - workload.steps_per_round
    report_measurement(end_times[0], step_count, end_times[-1] - end_times[0], mean_return=None)


def main():
    workload, _ = parse_runner_arguments()
    configure_jax()  # for its compilation cache
    if workload.algorithm != "ppo":
        run_off_policy(workload)
    elif workload.env.startswith("jax/"):
        run_cartpole(workload)
    else:
        run_cnn_learner(workload)


if __name__ == "__main__":
    main()
