import functools

import jax
import minari
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import covey
from covey.cli.commands import main
from covey.core.pytree import tree_equal
from covey.envs.datasets import DatasetReader
from processes import read_summary
from toy_envs import MixedObservationEnv, make_counter_vector_env


def count_dataset_steps(path):
    reader = DatasetReader(path)
    return sum(len(batch.transitions.reward) for batch in reader.read_batches(reader.read_spaces()))


@pytest.mark.parametrize(
    ("algorithm", "env", "train_settings"),
    [
        pytest.param("ppo", "CartPole-v1", {}, id="box"),
        pytest.param("ppo", "Taxi-v4", {}, id="info_mask", marks=pytest.mark.slow),
        # obs_keys excludes the images from the policy, since a CNN would take long to compile.
        pytest.param("dqn", MixedObservationEnv, {"obs_keys": "gauge"}, id="images", marks=pytest.mark.slow),
        pytest.param(
            "dqn",
            functools.partial(make_counter_vector_env, AutoresetMode.NEXT_STEP),
            {},
            id="vector_env",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_record_writes_evaluation_episodes_as_minari_dataset(
    train, algorithm, env, train_settings, tmp_path, monkeypatch
):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    run = train(env, algorithm, **train_settings)
    episode_settings = {"episodes": 13, "sample": True, "max_steps": 60}
    expected_returns = covey.evaluate(run, env, **episode_settings).returns

    dataset = minari.load_dataset(covey.record(run, env, out="recorded-v2", **episode_settings))

    episodes = list(dataset)
    returns = [episode.rewards.sum() for episode in episodes]
    assert sorted(returns) == pytest.approx(sorted(expected_returns), abs=1e-4)
    for episode in episodes:
        done = episode.terminations | episode.truncations
        assert done[-1]
        assert not done[:-1].any()
        assert len(jax.tree.leaves(episode.observations)[0]) == len(done) + 1
        assert episode.actions[0, ...] in dataset.action_space
    if isinstance(env, str):
        assert dataset.recover_environment().spec.id == env

    assert count_dataset_steps("recorded-v2") == dataset.total_steps
    assert DatasetReader("recorded-v2").read_spaces()[1] == run.policy.action_space
    if env is MixedObservationEnv:  # one case suffices for training with the dataset's own spaces
        bc_run = train(None, "bc", data="recorded-v2", steps=1, **train_settings)
        assert bc_run.policy.action_space == run.policy.action_space
    with pytest.raises(covey.InputError, match="never overwrites"):
        covey.record(run, env, out="recorded-v2")


def test_record_in_callback_writes_datasets_that_are_read_together(train):
    paths = []

    def record_policy(moment):
        output_path = f"datasets/{moment.env_steps}"
        paths.append(covey.record(moment.policy, "CartPole-v1", episodes=2, sample=True, out=output_path))

    train("CartPole-v1", steps=128, callback=record_policy, callback_every=64)

    assert len(paths) == 2
    step_count = sum(minari.MinariDataset(f"{path}/data").total_steps for path in paths)
    assert count_dataset_steps("datasets") == step_count


@pytest.mark.parametrize("env", ["Pendulum-v1", pytest.param("jax/CartPole", marks=pytest.mark.slow)])
def test_record_search_writes_best_trajectory(env):
    plan = covey.plan(env, steps=3000, workers=0, quiet=True)

    dataset_path = covey.record(plan.path, quiet=True)

    (episode,) = minari.MinariDataset(f"{dataset_path}/data")
    assert episode.rewards.sum() == pytest.approx(plan.best_return, rel=1e-5)
    assert tree_equal(episode.actions, np.array(plan.actions))
    assert len(episode.observations) == len(plan.actions) + 1


@pytest.mark.slow
@pytest.mark.extended
def test_recorded_expert_is_cloned_and_warm_starts_ppo(capsys):
    expert = covey.train("ppo", "jax/CartPole", out="expert", devices=1, quiet=True)
    assert main(["record", "expert", "--episodes", "20", "--sample"]) == 0

    bc_flags = ["--data=expert/episodes-v0", "--devices=1"]
    assert main(["train", "bc", "CartPole-v1", "--out=clone", *bc_flags]) == 0
    assert "when evaluated" in capsys.readouterr().out
    assert read_summary("clone")["mean_return"] >= 475
    assert covey.evaluate("clone").mean_return >= 475

    fine_tuned = covey.train(
        "ppo", "jax/CartPole", init_from="clone", steps=10_000, learning_rate=1e-4, devices=1, quiet=True
    )
    assert fine_tuned.summary["mean_return"] > 200
    assert expert.metrics[9]["mean_return"] < 200  # after as many steps from a random initialization
