"""User code that is named as `file.py:name` gives the same result in this process and on Ray workers."""

import shutil
from pathlib import Path

import pytest

import covey
from covey.cli.commands import main
from covey.distributed.cluster import connection
from processes import REPOSITORY_ROOT, read_metrics, read_summary

pytestmark = pytest.mark.slow

EXAMPLES_DIRECTORY = REPOSITORY_ROOT / "examples"


@pytest.fixture(scope="module", autouse=True)
def shared_private_cluster():
    with connection.connect(address=None, cpu_count=2):
        yield


@pytest.mark.parametrize(
    ("algorithm", "env", "network", "workers"),
    [
        ("ppo", "CartPole-v1", "flax_network.py:Residual", 1),
        ("dqn", "CartPole-v1", "equinox_network.py:network", 1),
        ("sac", "jax/Pendulum", "flax_network.py:Residual", 0),
    ],
)
def test_network_reference_resumed_run_matches_uninterrupted_run(train, algorithm, env, network, workers):
    settings = {"network": f"{EXAMPLES_DIRECTORY}/{network}", "anneal_steps": 256}
    uninterrupted = train(env, algorithm, **settings)
    first_half = train(env, algorithm, steps=128, **settings)

    resumed = covey.resume(first_half.path, steps=256, workers=workers)

    assert resumed.summary["params_sha256"] == uninterrupted.summary["params_sha256"]
    assert resumed.summary["exact"]
    expected_returns = covey.evaluate(uninterrupted, episodes=2).returns
    assert covey.evaluate(resumed.path, episodes=2).returns == expected_returns


def test_algorithm_reference_adds_flags_and_works_with_workers_and_commands(capsys):
    shutil.copy(EXAMPLES_DIRECTORY / "penalised_ppo.py", "algorithm.py")
    assert len(Path("algorithm.py").read_text().splitlines()) < 30  # a variant of PPO needs no boilerplate
    sizes = ["--steps=128", "--num-envs=4", "--rollout-steps=16", "--hidden=16", "--epochs=2", "--devices=1"]
    command = ["train", "algorithm.py:PenalisedPPO", "CartPole-v1", "--kl-weight", "2", *sizes]

    assert main([*command, "--workers=0", "--out=local"]) == 0
    assert main([*command, "--workers=2", "--out=remote"]) == 0
    assert "PenalisedPPO on CartPole-v1 with the CartPole-v1 preset" in capsys.readouterr().out
    assert read_summary("remote")["params_sha256"] == read_summary("local")["params_sha256"]
    first_row = read_metrics("remote")[0]
    assert first_row["kl_penalty"] == pytest.approx(2 * first_row["approx_kl"], rel=1e-4)

    assert main(["train", "remote/config.toml", "--kl-weight", "0", "--out=unpenalized"]) == 0
    assert read_metrics("unpenalized")[0]["kl_penalty"] == 0

    assert main(["eval", "remote", "--episodes=1"]) == 0
    assert main(["resume", "local", "--steps=200"]) == 0
    assert main(["export", "remote"]) == 0
