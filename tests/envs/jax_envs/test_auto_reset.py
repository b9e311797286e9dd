import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from covey.envs import AutoReset, JaxEnv, Step

ENV_COUNT = 64
STEP_COUNT = 100


class RandomTerminationEnv(JaxEnv):
    """Observes its random initial state, and terminates at each step with a fixed probability."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(1)
    reset_count = 0  # of whole batches

    def __init__(self, termination_probability):
        self.termination_probability = termination_probability

    @classmethod
    def count_reset(cls):
        cls.reset_count += 1

    def reset(self, key):
        jax.debug.callback(self.count_reset)
        state = jax.random.uniform(key, (2,))
        return state, state

    def step(self, state, action, key):
        return Step(state, state, 0.0, jax.random.uniform(key) < self.termination_probability)


@jax.jit
def run_rollout(termination_probability):
    """Return the initial observations, each step, and the observations after each step's resets."""
    batch = AutoReset(RandomTerminationEnv(termination_probability), ENV_COUNT)

    def step_batch(carry, keys):
        episodes, reset_pool, step = batch.step(*carry, jnp.zeros(ENV_COUNT, int), keys)
        return (episodes, reset_pool), (step, episodes.obs)

    episodes = batch.reset(jax.random.key(0))
    keys = batch.split_rollout_keys(jax.random.key(1), STEP_COUNT)
    _, (steps, obs_after_reset) = jax.lax.scan(
        step_batch, (episodes, batch.make_empty_reset_pool(episodes)), keys
    )
    return episodes.obs, steps, obs_after_reset


@pytest.mark.parametrize(
    ("termination_probability", "max_refill_count"), [(0.0, 0), (0.05, 7), (0.6, 100), (1.0, 100)]
)
def test_auto_reset_uses_unique_initial_states_and_refills_pool_on_demand(
    termination_probability, max_refill_count
):
    RandomTerminationEnv.reset_count = 0

    initial_obs, steps, obs_after_reset = jax.device_get(run_rollout(termination_probability))
    jax.effects_barrier()

    done = steps.terminated
    all_initial_obs = np.concatenate([initial_obs, obs_after_reset[done]])
    assert len(np.unique(all_initial_obs, axis=0)) == ENV_COUNT + done.sum()
    np.testing.assert_array_equal(obs_after_reset[~done], steps.obs[~done])
    refill_count = RandomTerminationEnv.reset_count - 1
    assert 0 <= refill_count <= max_refill_count
