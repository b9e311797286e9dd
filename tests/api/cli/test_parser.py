import pytest

from covey.cli.commands import main
from covey.experiments.resolver import resolve_experiment
from covey.experiments.serialization import to_config


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--hidden 8 4 --anneal false --seed 1_000", {"hidden": (8, 4), "anneal": False, "seed": 1000}),
        ("--hidden=[8,4] --no-anneal --seed=1e3", {"hidden": (8, 4), "anneal": False, "seed": 1000}),
        (
            "--hidden 8 --normalize_obs=False --anneal",
            {"hidden": (8,), "normalize_obs": False, "anneal": True},
        ),
        ("--env-kwargs sutton_barto_reward=False", {"env_kwargs": {"sutton_barto_reward": False}}),
        ('--env-kwargs {"max_episode_steps":5}', {"env_kwargs": {"max_episode_steps": 5}}),
        ("--worker-resources node:192.0.2.2=0.01", {"worker_resources": {"node:192.0.2.2": 0.01}}),
    ],
)
def test_train_flags_accept_alternative_syntaxes(flags, expected, monkeypatch):
    config = {}

    def record_config(algorithm, env, **overrides):
        config.update(to_config(resolve_experiment(algorithm, env, overrides)))

    monkeypatch.setattr("covey.training.entry_points.train", record_config)
    assert main(["train", "ppo", "CartPole-v1", *flags.split()]) == 0
    assert {name: config[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train", "Learning rate of Adam. Default: ppo 0.0005, impala 0.002"),
        ("eval", "Number of episodes to run"),
    ],
)
def test_help_shows_setting_docstrings_and_defaults(command, expected, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert expected in " ".join(capsys.readouterr().out.split())
