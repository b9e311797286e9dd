import jax
import pytest

from covey.core.pytree import tree_equal
from covey.experiments.factory import make_experiment_runner
from covey.experiments.resolver import resolve_experiment


@pytest.mark.slow
def test_jax_chunks_alternate_between_devices_with_identical_rollouts():
    settings = {"chunks": 4, "rollout_steps": 40, "hidden": (16,)}
    experiments = {
        device_count: resolve_experiment("ppo", "jax/CartPole", settings | {"devices": device_count})
        for device_count in (1, 2)
    }
    algorithm = experiments[1].algorithm
    weights = algorithm.weights(jax.jit(algorithm.init)(jax.random.key(0)))

    rollouts = {}
    device_ids = {}
    for device_count, experiment in experiments.items():
        env_runner = make_experiment_runner(experiment)
        chunks = [env_runner.open_chunk(index) for index in range(4)]
        rollouts[device_count] = env_runner.collect_rollouts(chunks, weights)
        device_ids[device_count] = [chunk.state.episodes.obs.device.id for chunk in chunks]

    assert device_ids[1] == [0, 0, 0, 0]
    assert device_ids[2] == [0, 1, 0, 1]
    assert tree_equal(rollouts[1], rollouts[2])
