"""A run's result does not depend on the number of Ray workers."""

from pathlib import Path

import jax
import numpy as np
import pytest

import covey
from covey.distributed.cluster import connection
from toy_envs import GlobalRngEnv, NestedCopyEnv

pytestmark = pytest.mark.slow

THREE_CHUNK_SIZES = {"num_envs": 12, "chunks": 3, "hidden": (64, 64)}


@pytest.fixture(scope="module", autouse=True)
def shared_private_cluster():
    with connection.connect(address=None, cpu_count=2):
        yield


def assert_same_result(remote_run, local_run):
    for name in ("params_sha256", "mean_return", "updates"):
        assert remote_run.summary[name] == local_run.summary[name], name


def test_ppo_on_jax_env_is_independent_of_worker_count(train):
    local_run = train("jax/Pendulum", steps=3000, lag=0, workers=0, **THREE_CHUNK_SIZES)
    remote_run = train("jax/Pendulum", steps=3000, lag=0, workers=1, **THREE_CHUNK_SIZES)
    assert local_run.summary["workers"] == 0
    assert remote_run.summary["workers"] == 1
    assert_same_result(remote_run, local_run)


@pytest.mark.extended
def test_ppo_with_lag_reaches_target_return_at_same_round_on_workers(train):
    settings = THREE_CHUNK_SIZES | {"steps": 10**6, "target_return": 40, "lag": 1}
    local_run = train("CartPole-v1", workers=0, **settings)
    remote_run = train("CartPole-v1", workers=2, **settings)
    assert remote_run.summary["workers"] == 2
    assert remote_run.summary["reached_target"]
    assert_same_result(remote_run, local_run)


@pytest.mark.parametrize(
    ("algorithm", "env", "workers", "settings"),
    [
        ("impala", "CartPole-v1", 1, {"lag": 2}),
        ("dqn", "CartPole-v1", 2, {"lag": 1, "priority_exponent": 0.6, "replay_capacity": 300}),
        ("sac", "jax/Pendulum", 2, {"lag": 1, "priority_exponent": 0.6, "n_step": 2}),
    ],
)
def test_off_policy_result_is_independent_of_worker_count(train, algorithm, env, workers, settings):
    local_run = train(env, algorithm, workers=0, steps=1024, **settings)
    remote_run = train(env, algorithm, workers=workers, steps=1024, **settings)
    assert_same_result(remote_run, local_run)
    obs = np.random.default_rng(0).normal(size=(9, *local_run.policy.observation_space.shape))
    np.testing.assert_array_equal(covey.load(remote_run.path)(obs), local_run.policy(obs))


@pytest.mark.parametrize(("env", "hidden"), [(GlobalRngEnv, (2,)), (NestedCopyEnv, (300, 300))])
def test_single_env_chunks_on_four_devices_are_independent_of_worker_count(train, env, hidden):
    settings = {"chunks": 4, "hidden": hidden, "devices": 4}
    assert_same_result(train(env, workers=2, **settings), train(env, workers=0, **settings))


PROCESS_DEPENDENT_ENV_SOURCE = """
import numpy as np
from toy_envs import CounterEnv

np.random.seed(0)

class ProcessDependentEnv(CounterEnv):
    def __init__(self):
        super().__init__()
        self.offset = np.random.normal()
        self.vector = np.random.normal(size=200_000)

    def get_observation(self):
        low_order_bits = (self.vector @ self.vector * 2**30) % 1  # depends on the number of BLAS threads
        return np.float32([self.offset + np.random.normal() + low_order_bits])
"""


def test_sys_path_import_time_seed_blas_and_jax_options_are_independent_of_worker_count(train, monkeypatch):
    Path("tabnanny.py").write_text(PROCESS_DEPENDENT_ENV_SOURCE)  # shadows a standard library module
    monkeypatch.syspath_prepend(Path.cwd())
    jax.config.update("jax_threefry_partitionable", False)
    try:
        local_run = train("tabnanny:ProcessDependentEnv", workers=0)
        remote_run = train("tabnanny:ProcessDependentEnv", workers=2)
    finally:
        jax.config.update("jax_threefry_partitionable", True)
    assert_same_result(remote_run, local_run)
