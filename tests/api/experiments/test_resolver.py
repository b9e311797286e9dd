from dataclasses import dataclass

import pytest

from covey.experiments.resolver import resolve_experiment
from covey.learners import PPO
from toy_envs import CounterEnv


def test_resolve_explicit_num_envs_adjusts_default_chunks_devices_and_minibatches():
    experiment = resolve_experiment("ppo", "Acrobot-v1", {"num_envs": 7, "rollout_steps": 10})
    assert experiment.chunk_count == 1
    assert experiment.device_count == 1
    assert experiment.algorithm.settings.minibatches == 7


def test_resolve_explicit_chunks_rounds_up_num_envs_and_caps_workers():
    experiment = resolve_experiment("ppo", "CartPole-v1", {"chunks": 5, "workers": 9})
    assert experiment.run_settings.num_envs == 20
    assert experiment.deployment.worker_count == 5


@pytest.mark.parametrize(
    ("workers", "hint"),
    [
        (16, "Only 8 of 16 workers can be used, since chunks is 8. Try --chunks 16"),
        (100, "since num_envs is 32, in 8 chunks. Try --num-envs 400 --chunks 100"),
    ],
)
def test_resolve_more_workers_than_chunks_advises_larger_sizes(workers, hint):
    experiment = resolve_experiment("ppo", CounterEnv, {"workers": workers})
    assert experiment.deployment.hint.endswith(hint)


def test_resolve_default_of_user_settings_overrides_preset():
    class LowLearningRatePPO(PPO):
        @dataclass(frozen=True)
        class Settings(PPO.Settings):
            learning_rate: float = 1e-6

    settings = resolve_experiment(LowLearningRatePPO, "jax/CartPole", {}).algorithm.settings
    assert settings.learning_rate == 1e-6
    assert settings.minibatches == 4  # from the preset
