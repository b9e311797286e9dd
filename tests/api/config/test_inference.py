"""Resolving the settings `inference` and `inference_groups`."""

import pytest

from covey.config import deployment
from covey.core.errors import InputError
from covey.distributed import placement
from covey.distributed.inference.policy_cost import count_policy_flops
from covey.experiments.resolver import resolve_experiment
from covey.experiments.serialization import to_config
from toy_datasets import CARTPOLE_SPACES, write_cartpole_dataset
from toy_envs import make_stacked_dot_env

LARGE_NETWORK = {"hidden": (1024, 1024)}


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(deployment, "get_platform", lambda: "gpu")


@pytest.fixture
def set_core_count(monkeypatch):
    def set_count(core_count):
        for module in (deployment, placement):
            monkeypatch.setattr(module, "count_usable_cores", lambda: core_count)

    return set_count


def resolve_config(algorithm="ppo", env="CartPole-v1", stored_config=None, **settings):
    return to_config(resolve_experiment(algorithm, env, settings, stored_config=stored_config))


def test_policy_flops_count_each_matrix_product_of_the_actor():
    algorithm = resolve_experiment("ppo", "CartPole-v1", {"hidden": (32, 16)}).algorithm
    assert count_policy_flops(algorithm) == 2 * (4 * 32 + 32 * 16 + 16 * 2)


def test_default_without_accelerator_is_worker():
    config = resolve_config(**LARGE_NETWORK)
    assert config["inference"] == "worker"
    assert "inference_groups" not in config


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "worker"),
        (LARGE_NETWORK, "learner"),
        ({"env": make_stacked_dot_env, "env_kwargs": {"image_size": 80}}, "learner"),
        ({"env": "jax/CartPole", **LARGE_NETWORK}, "worker"),
        ({"compress": {"weights": "bfloat16"}, **LARGE_NETWORK}, "worker"),
    ],
)
def test_default_with_accelerator_follows_from_the_network(arguments, expected, accelerator):
    assert resolve_config(**arguments)["inference"] == expected


def test_resumed_run_keeps_learner_inference_without_accelerator():
    assert resolve_config(stored_config={"inference": "learner"})["inference"] == "learner"


def test_resumed_run_of_format_1_keeps_worker_inference_with_accelerator(accelerator):
    assert resolve_config(stored_config={}, **LARGE_NETWORK)["inference"] == "worker"


@pytest.mark.parametrize(("chunk_count", "expected"), [(4, 2), (5, 1), (1, 1)])
def test_default_group_count_divides_chunks(chunk_count, expected):
    assert resolve_config(inference="learner", chunks=chunk_count)["inference_groups"] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "jax/CartPole"}, "a JAX env"),
        ({"algorithm": "dqn", "explore": "swarm"}, "explore=swarm"),
        ({"compress": {"weights": "bfloat16"}}, "compress is"),
        ({"chunks": 4, "inference_groups": 3}, r"inference_groups is 3, .* chunks \(4\). Try 2"),
        ({"inference": "worker", "inference_groups": 2}, "applies only to inference=learner"),
        ({"inference": "gpu"}, "inference"),
    ],
)
def test_inapplicable_learner_inference_is_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        resolve_config(**{"inference": "learner"} | arguments)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"num_envs": 2}, 2),
        ({"num_envs": 16}, 8),
        ({"num_envs": 100}, 20),
        ({"num_envs": 112}, 28),
        ({"num_envs": 1024}, 64),
        ({"num_envs": 9}, 1),
        ({"num_envs": 18, "inference_groups": 3}, 9),
    ],
)
def test_default_chunks_form_equal_groups(settings, expected):
    assert resolve_config(inference="learner", **settings)["chunks"] == expected


@pytest.mark.parametrize(
    ("core_count", "env_count", "worker_count", "hint"),
    [
        (16, 112, 14, ""),
        (16, 16, 8, "16 envs in 8 chunks keep about 4 of 14 workers busy. Try --num-envs 112 --chunks 28"),
        (
            16,
            128,
            11,
            "128 envs in 32 chunks keep about 11 of 14 workers busy. Try --num-envs 112 --chunks 28",
        ),
        (4, 112, 3, ""),
    ],
)
def test_default_workers_leave_cores_for_the_learner(
    core_count, env_count, worker_count, hint, set_core_count
):
    set_core_count(core_count)
    settings = {"inference": "learner", "num_envs": env_count, "rollout_steps": 4096, "steps": 10**9}
    planned_deployment = resolve_experiment("ppo", "CartPole-v1", settings).deployment
    assert planned_deployment.worker_count == worker_count
    assert planned_deployment.hint == hint


def test_worker_inference_with_accelerator_names_sizes_for_all_cores(accelerator, set_core_count):
    set_core_count(16)
    settings = {"num_envs": 32, "rollout_steps": 4096, "steps": 10**9}
    assert resolve_experiment("ppo", "CartPole-v1", settings).deployment.hint.endswith("Try --chunks 16")


def test_atari_sizes_follow_the_accelerator_unless_the_run_is_resumed(monkeypatch):
    names = ("num_envs", "chunks", "inference")
    cpu_config = resolve_config(env="ALE/Pong-v5")
    with monkeypatch.context() as patch:
        patch.setattr(deployment, "get_platform", lambda: "gpu")
        gpu_config = resolve_config(env="ALE/Pong-v5")
        assert resolve_config(env="ALE/Pong-v5", stored_config=cpu_config) == cpu_config
    assert resolve_config(env="ALE/Pong-v5", stored_config=gpu_config) == gpu_config
    assert [cpu_config[name] for name in names] == [8, 2, "worker"]
    assert [gpu_config[name] for name in names] == [112, 28, "learner"]


def test_learner_inference_for_offline_algorithm_is_rejected():
    with pytest.raises(InputError, match="an offline algorithm"):
        resolve_config("bc", None, inference="learner", data=write_cartpole_dataset(), **CARTPOLE_SPACES)
