"""Determinism and transfers on a GPU. These tests start no Ray cluster."""

import jax
import numpy as np
import pytest

from covey import InputError
from covey.core.compilation import jit
from covey.distributed.prefetcher import Prefetcher
from endless_runs import assert_matches_uninterrupted_run, interrupt_run, start_run, wait_for_rounds
from processes import PythonProcess, get_reference, read_metrics, start_cli
from toy_envs import make_stacked_dot_env

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX finds no GPU")

IMAGE_ENV = pytest.param(get_reference(make_stacked_dot_env), id="images")

# Prints the default backend, and the hash of one rollout of the policy in `run` on the env in argv[1].
HASH_ROLLOUT_SCRIPT = """
import hashlib
import sys

import jax

import covey
from covey.distributed.rollout.rollout_tasks import iterate_rollouts, make_env_runner
from covey.envs import EnvFactory
from covey.envs.probing import probe_env

policy = covey.load("run")
weights = jax.device_put(policy.weights, jax.devices()[0])
env_factory = EnvFactory(sys.argv[1])
runner = make_env_runner(
    env_factory, probe_env(env_factory), policy.algorithm, chunk_size=4, rollout_steps=16, seed=0
)
with covey.Pool(runner.open_chunk, chunks=2) as pool:
    rollout = next(iterate_rollouts(pool, runner, weights))
content = b"".join(leaf.tobytes() for leaf in jax.tree.leaves(rollout))
print(jax.default_backend(), hashlib.sha256(content).hexdigest())
"""


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("env", ["jax/CartPole", IMAGE_ENV])
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_resume_with_recompilation_matches_uninterrupted_run(algorithm, env, lag, tmp_path):
    # Each process compiles into an empty cache, so that any autotuning could select different kernels.
    first_environment = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "first-cache")}
    second_environment = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "second-cache")}
    driver = start_run(algorithm, env, environment=first_environment, workers=0, lag=lag, checkpoint_every=0)
    wait_for_rounds(driver, 30)
    driver.process.kill()
    driver.wait()

    driver = start_cli("resume", "run", "--workers=0", environment=second_environment)
    wait_for_rounds(driver, 30)
    summary = interrupt_run(driver)

    assert summary["env_steps"] == read_metrics()[-1]["env_steps"]
    assert summary["updates"] > 0
    assert_matches_uninterrupted_run(algorithm, env, lag=lag)


@pytest.mark.parametrize("env", ["Pendulum-v1", IMAGE_ENV])
def test_python_env_rollout_on_gpu_host_equals_rollout_on_cpu_worker(train, env):
    train(env, out="run", hidden=(64, 64))

    gpu_process = PythonProcess("-c", HASH_ROLLOUT_SCRIPT, env)
    cpu_process = PythonProcess("-c", HASH_ROLLOUT_SCRIPT, env, environment={"JAX_PLATFORMS": "cpu"})

    assert gpu_process.wait().exit_status == 0, gpu_process.stderr
    assert cpu_process.wait().exit_status == 0, cpu_process.stderr
    gpu_backend, gpu_hash = gpu_process.stdout.split()
    cpu_backend, cpu_hash = cpu_process.stdout.split()
    assert gpu_backend == "gpu"
    assert cpu_backend == "cpu"
    assert gpu_hash == cpu_hash


def test_prefetcher_with_reused_array_transfers_each_content_to_gpu():
    def generate_batches():
        frames = np.zeros(2**24, np.uint8)
        for value in range(20):
            frames.fill(value)
            yield frames

    with Prefetcher(generate_batches()) as batches:
        received = [(batch.device.platform, int(batch.min()), int(batch.max())) for batch in batches]

    assert received == [("gpu", value, value) for value in range(20)]


# Trains briefly with the settings in argv[1], and prints the GPU memory that was allocated at the peak.
PEAK_GPU_BYTES_SCRIPT = """
import json
import sys

import jax

import covey

covey.train("ppo", "jax/CartPole", steps=4096, out="run", quiet=True, **json.loads(sys.argv[1]))
covey.load("run")([0, 0, 0, 0])
print(jax.devices()[0].memory_stats()["peak_bytes_in_use"])
"""


def test_train_with_learner_gpus_0_allocates_nothing_on_the_gpu():
    process = PythonProcess("-c", PEAK_GPU_BYTES_SCRIPT, '{"learner_gpus": 0}').wait()

    assert process.exit_status == 0, process.stderr
    assert int(process.stdout) == 0


def test_train_with_jax_platforms_cuda_saves_and_loads_its_policy():
    process = PythonProcess("-c", PEAK_GPU_BYTES_SCRIPT, "{}", environment={"JAX_PLATFORMS": "cuda"}).wait()

    assert process.exit_status == 0, process.stderr
    assert int(process.stdout) > 0


def test_jit_on_gpu_does_not_round_matrix_products_to_tf32():
    matrix = np.full((256, 256), 1 + 2**-15, np.float32)

    product = jit(jax.numpy.matmul)(matrix, np.eye(256, dtype=np.float32))

    np.testing.assert_array_equal(product, matrix)


def test_train_larger_than_gpu_memory_raises(train):
    with pytest.raises(InputError, match=r"GB on the NVIDIA .* are available"):
        train("jax/CartPole", hidden=(100_000, 100_000))
