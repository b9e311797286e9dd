"""Which devices a run uses, and how it reports them."""

from types import SimpleNamespace

import jax
import pytest

from covey.core import devices
from covey.distributed import placement
from covey.experiments.resolver import resolve_experiment
from covey.training import summary

JOB = {"RAY_JOB_CONFIG_JSON_ENV_VAR": "{}"}


@pytest.mark.parametrize(
    ("gpu_count", "worker_count", "address", "environment", "expected"),
    [
        (None, 2, None, {}, "gpu"),
        (0, 2, None, {}, "cpu"),
        (None, 2, "auto", {}, "cpu"),
        (None, 0, "auto", {}, "gpu"),
        (None, 0, None, JOB, "cpu"),
        (None, 2, "auto", JOB | {"CUDA_VISIBLE_DEVICES": "1"}, "gpu"),
    ],
)
def test_driver_uses_only_gpus_that_it_may(
    monkeypatch, gpu_count, worker_count, address, environment, expected
):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)

    with devices.restore_default_device():
        placement.avoid_unreserved_gpus(gpu_count, worker_count, address)
        platform = devices.get_platform()

    assert platform == expected
    assert devices.get_platform() == "gpu"


@pytest.mark.parametrize(
    ("env", "settings", "expected"),
    [
        ("CartPole-v1", {}, "updates on 1 × H100; policy, envs on the CPU"),
        ("CartPole-v1", {"inference": "learner"}, "updates, policy on 1 × H100; envs on the CPU"),
        ("jax/CartPole", {}, "updates, policy, envs on 1 × H100"),
    ],
)
def test_format_devices_names_the_device_of_each_task(monkeypatch, env, settings, expected):
    experiment = resolve_experiment("ppo", env, settings | {"workers": 0, "devices": 1})
    monkeypatch.setattr(summary, "get_local_devices", lambda: [SimpleNamespace(device_kind="H100")])

    assert summary.format_devices(experiment) == f"Devices: {expected}"
