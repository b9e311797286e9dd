"""Measure the overhead of Covey's adapters and auto-reset on other libraries' JAX envs.

    python benchmarks/adapters.py [ENV ...]

The baseline is the library's own step function under `vmap`. It needs the gymnax, brax and playground extras.
"""

import statistics
import sys
import time

import jax
import numpy as np
from tables import format_median_and_range, print_header, print_row

from covey.core.compilation import configure_jax, jit
from covey.envs import AutoReset, EnvFactory
from covey.envs.base.action_transform import ActionTransform

BATCH_SIZES = {
    "gymnax/CartPole-v1": 256,
    "gymnax/Breakout-MinAtar": 64,
    "gymnax/Asterix-MinAtar": 64,
    "phys2d/CartPole-v1": 256,
    "brax/reacher": 64,
    "brax/inverted_double_pendulum": 64,
    "brax/hopper": 16,
    "playground/CartpoleBalance": 64,
}
DEFAULT_BATCH_SIZE = 64
ROLLOUT_STEPS = 128
REPEAT_COUNT = 7
SECONDS_PER_MEASUREMENT = 0.3


def make_native_rollout(env_name, env, batch_size):
    """Return the initial state and a compiled rollout function that calls the library's env directly.

    Only gymnax's step resets an env at the end of an episode, so the others do less work than Covey does.
    """
    native_env = env._env
    if env_name.startswith("gymnax/"):

        def reset(key):
            _, state = native_env.reset(key)
            return state

        def step(state, action, key):
            obs, state, reward, *_ = native_env.step(key, state, action)
            return state, (obs, reward)
    elif env_name.startswith("phys2d/"):
        reset = native_env.initial

        def step(state, action, key):
            next_state = native_env.transition(state, action, key)
            obs = native_env.observation(next_state, key)
            reward = native_env.reward(state, action, next_state, key)
            return next_state, (obs, reward, native_env.terminal(next_state, key))
    else:
        reset = native_env.reset

        def step(state, action, key):
            state = native_env.step(state, action)
            return state, (state.obs, state.reward)

    def collect_rollout(state, actions, key):
        keys = jax.random.split(key, (ROLLOUT_STEPS, batch_size))
        return jax.lax.scan(lambda state, inputs: jax.vmap(step)(state, *inputs), state, (actions, keys))

    initial_state = jit(jax.vmap(reset))(jax.random.split(jax.random.key(0), batch_size))
    return initial_state, jit(collect_rollout)


def make_adapted_rollout(env, batch_size):
    """Return the initial state and a compiled rollout function that uses Covey's adapter and auto-reset."""
    env_batch = AutoReset(env, batch_size)

    def step(carry, inputs):
        episodes, reset_pool = carry
        action, keys = inputs
        episodes, reset_pool, result = env_batch.step(episodes, reset_pool, action, keys)
        return (episodes, reset_pool), (result.obs, result.reward, result.terminated, result.truncated)

    def collect_rollout(episodes, actions, key):
        initial_carry = (episodes, env_batch.make_empty_reset_pool(episodes))
        keys = env_batch.split_rollout_keys(key, ROLLOUT_STEPS)
        (episodes, _), outputs = jax.lax.scan(step, initial_carry, (actions, keys))
        return episodes, outputs

    return jit(env_batch.reset)(jax.random.key(0)), jit(collect_rollout)


def measure_steps_per_second(initial_state, collect_rollout, actions):
    # Each call starts from the initial state, so that an env without resets never runs far past its end.
    call_count = 0
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < SECONDS_PER_MEASUREMENT:
        jax.block_until_ready(collect_rollout(initial_state, actions, jax.random.key(call_count)))
        call_count += 1
    return call_count * ROLLOUT_STEPS * actions.shape[1] / (time.perf_counter() - start_time)


def benchmark_env(env_name, batch_size):
    env = EnvFactory(env_name).make_env()
    action_transform = ActionTransform(env.action_space)
    action_leaves = action_transform.sample_leaves(np.random.default_rng(0), (ROLLOUT_STEPS, batch_size))
    actions = jax.device_put(action_transform.transform_leaves(action_leaves)[0])
    native_rollout = make_native_rollout(env_name, env, batch_size)
    adapted_rollout = make_adapted_rollout(env, batch_size)

    native_speeds = []
    adapted_speeds = []
    for repeat_index in range(1 + REPEAT_COUNT):
        native_speed = measure_steps_per_second(*native_rollout, actions)
        adapted_speed = measure_steps_per_second(*adapted_rollout, actions)
        if repeat_index > 0:  # the first repeat includes compilation
            native_speeds.append(native_speed)
            adapted_speeds.append(adapted_speed)
    ratios = [adapted / native for adapted, native in zip(adapted_speeds, native_speeds)]
    print_row(
        env_name,
        batch_size,
        f"{statistics.median(native_speeds):,.0f}",
        f"{statistics.median(adapted_speeds):,.0f}",
        format_median_and_range(ratios, ".0%"),
    )


def main():
    configure_jax()
    print_header("env", "copies", "bare, steps/s", "Covey", "share")
    for env_name in sys.argv[1:] or BATCH_SIZES:
        benchmark_env(env_name, BATCH_SIZES.get(env_name, DEFAULT_BATCH_SIZE))


if __name__ == "__main__":
    main()
