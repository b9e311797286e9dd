"""Behavior cloning with differential privacy, from the dataset to the run directory."""

import json
import shutil
from pathlib import Path

import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import covey
from covey.core import serialization
from covey.experiments.factory import make_coordinator
from covey.experiments.resolver import resolve_experiment
from covey.learners import BC
from endless_runs import wait_for_rounds
from processes import read_metrics, read_summary, start_cli
from toy_datasets import CARTPOLE_SPACES, select_expert_action, write_cartpole_dataset


class CustomBC(BC):
    pass


@pytest.fixture
def dataset():
    return write_cartpole_dataset()


def read_rows(dataset):
    return [json.loads(line) for line in Path(dataset).read_text().splitlines()]


def read_charged_update_count():
    return json.loads(Path("run/privacy.json").read_text())["updates"]


def compute_reference_epsilon(noise_multiplier, update_count):
    """Return ε for the default `sampling_rate` and `privacy_delta`."""
    event = dp_accounting.PoissonSampledDpEvent(0.1, dp_accounting.GaussianDpEvent(noise_multiplier))
    accountant = dp_accounting.rdp.RdpAccountant(list(range(2, 64)))
    return accountant.compose(event, update_count).get_epsilon(1e-5)


def delete_checkpoints_and_summary():
    shutil.rmtree("run/checkpoints")
    Path("run/summary.json").unlink()


def test_private_batches_are_poisson_samples_of_episodes_with_fresh_noise(dataset):
    settings = CARTPOLE_SPACES | {"data": dataset, "noise_multiplier": 1, "sampling_rate": 0.3}
    source = make_coordinator(resolve_experiment("bc", None, settings)).source

    batches = [source._sample_batch(0) for _ in range(300)]

    episode_counts = np.concatenate([batch.extras.is_occupied.sum(1) for batch in batches])
    assert episode_counts.mean() == pytest.approx(20 * 0.3, rel=0.15)
    assert episode_counts.var() == pytest.approx(20 * 0.3 * 0.7, rel=0.15)
    assert len({batch.extras.noise.tobytes() for batch in batches}) == 300

    episode_ids_by_obs = {np.float32(row["obs"][0]): row["eps_id"] for row in read_rows(dataset)}
    for slots, is_occupied in zip(batches[0].obs, batches[0].extras.is_occupied):
        ids_by_slot = [{episode_ids_by_obs[value] for value in slot[:, 0]} for slot in slots[is_occupied]]
        assert all(len(episode_ids) == 1 for episode_ids in ids_by_slot)
        assert len(set().union(*ids_by_slot)) == is_occupied.sum()


@pytest.mark.slow
def test_private_gradient_sum_without_outlier_episode_differs_by_clip_norm(dataset):
    settings = {"noise_multiplier": 1e-6, "sampling_rate": 1, "privacy": {"*": {"clip": 0.01}}, "steps": 1}
    first_rows_by_episode = {}
    for row in read_rows(dataset):
        first_rows_by_episode.setdefault(row["eps_id"], row)
    first_rows = list(first_rows_by_episode.values())
    first_rows[0]["obs"] = [1e30, -1e30, 1e30, 1e30]

    def train_one_step(rows):
        """Return the initial weights minus the sum of the gradients of episodes that repeat one row each."""
        Path(dataset).write_text("".join(json.dumps(row) + "\n" for row in rows * 7))
        optimizers = {"*": optax.sgd(len(rows))}  # this learning rate turns the mean into a sum
        run = covey.train(
            "bc", data=dataset, optimizers=optimizers, devices=1, quiet=True, **CARTPOLE_SPACES, **settings
        )
        return np.concatenate(jax.tree.leaves(run.policy.weights["actor"]), axis=None)

    difference = train_one_step(first_rows) - train_one_step(first_rows[1:])
    assert np.linalg.norm(difference) == pytest.approx(0.01, rel=0.01)


@pytest.mark.slow
def test_private_bc_with_offset_observations_learns_statistics_and_policy_within_budget():
    dataset = write_cartpole_dataset(episode_count=1000, max_steps=20, offset=50)

    run = covey.train("bc", data=dataset, privacy_epsilon=8, devices=1, quiet=True, **CARTPOLE_SPACES)

    obs = np.array([row["obs"] for row in read_rows(dataset)])
    obs_stats = run.policy.weights["obs"][""]
    assert (np.abs(obs_stats.mean.high - obs.mean(0)) < 0.5 * obs.std(0)).all()
    assert obs_stats.std == pytest.approx(obs.std(0), rel=0.5)
    expert_actions = [select_expert_action(row) for row in obs - 50]
    assert (run.policy(obs) == expert_actions).mean() > 0.85
    assert run.summary["updates"] == 500
    assert not run.summary["exact"]
    assert 7.9 < run.summary["epsilon"] <= 8
    expected_epsilon = compute_reference_epsilon(run.config["noise_multiplier"], 500)
    assert run.summary["epsilon"] == pytest.approx(expected_epsilon)


@pytest.mark.slow
def test_private_run_is_not_determined_by_seed_and_stores_no_rows_losses_or_counts(train, dataset):
    run = train(None, "bc", data=dataset, noise_multiplier=1, steps=20, **CARTPOLE_SPACES)
    same_seed_run = train(None, "bc", data=dataset, noise_multiplier=1, steps=20, **CARTPOLE_SPACES)

    assert run.summary["params_sha256"] != same_seed_run.summary["params_sha256"]

    nonzero_metrics = {name for row in run.metrics for name, value in row.items() if value not in (0, None)}
    non_timing_metrics = {name for name in nonzero_metrics if "second" not in name}
    assert non_timing_metrics == {"env_steps", "updates", "epsilon", "delta", "clip/*"}

    last_checkpoint = max(run.path.glob("checkpoints/state-*"))
    loop_record = serialization.loads(last_checkpoint.read_bytes())["loop"]
    assert loop_record.keys() == {
        "learner",
        "round_start_learner",
        "counts",
        "done",
        "repeated",
        "data",
        "mishaps",
    }
    assert loop_record["round_start_learner"] is None  # a private run never repeats a round
    assert loop_record["repeated"] == 0
    assert loop_record["data"] is None  # the dataset's hash

    stored_bytes = b"".join(path.read_bytes() for path in run.path.rglob("*") if path.is_file())
    for row in read_rows(dataset):
        assert np.float32(row["obs"][:2]).tobytes() not in stored_bytes


@pytest.mark.slow
def test_private_run_resumed_after_kill_charges_repeated_updates(dataset):
    settings = {"noise-multiplier": 30, "steps": 1_000_000, "log-every": 0, "checkpoint-every": 999}
    flags = [f"--{name}={value}" for name, value in (CARTPOLE_SPACES | settings).items()]
    driver = start_cli("train", "bc", "--data", dataset, "--out=run", *flags)
    wait_for_rounds(driver, 20)
    driver.process.kill()
    driver.wait()
    lost_update_count = read_charged_update_count()
    assert lost_update_count >= max(read_metrics()[-1]["updates"], 200)

    run = covey.resume("run", steps=50, devices=1, quiet=True)

    expected_epsilon = compute_reference_epsilon(30, lost_update_count + 50)
    assert run.summary["epsilon"] == pytest.approx(expected_epsilon, rel=0.05)
    assert read_charged_update_count() == lost_update_count + 50


@pytest.mark.slow
def test_private_run_resume_never_exceeds_budget_and_requires_privacy_file(train, dataset):
    def stop_at_step_30(moment):
        if moment.env_steps == 30:
            moment.stop()

    settings = {"data": dataset, "privacy_epsilon": 2, "steps": 100, "out": "run"}
    train(None, "bc", callback=stop_at_step_30, **CARTPOLE_SPACES, **settings)
    delete_checkpoints_and_summary()

    summary = covey.resume("run", quiet=True, callback=lambda moment: None).summary
    assert summary["updates"] == 70
    assert 1.99 < summary["epsilon"] <= 2
    assert covey.resume("run", steps=500, quiet=True).summary == summary
    assert read_summary() == summary

    delete_checkpoints_and_summary()
    with pytest.raises(covey.InputError, match="has spent its privacy_epsilon"):
        covey.resume("run", quiet=True)

    Path("run/privacy.json").unlink()
    with pytest.raises(covey.InputError, match="the ε that the run has spent is unknown"):
        covey.resume("run", quiet=True)


@pytest.mark.slow
def test_private_run_with_nan_preprocessor_raises(train, dataset):
    settings = {"data": dataset, "noise_multiplier": 1, "sampling_rate": 1, "preprocess": {"*": jnp.log}}
    with pytest.raises(covey.RunError, match="NaN in any custom preprocessor"):
        train(None, "bc", **CARTPOLE_SPACES, **settings)


@pytest.mark.parametrize(
    ("algorithm", "overrides", "message"),
    [
        ("bc", {"seeds": [0, 1]}, "spend ε again"),
        ("bc", {"init_from": "anything"}, "init_from: the guarantee does not cover"),
        ("bc", {"learner_hosts": 2}, "learner_hosts: each would draw a separate sample"),
        (CustomBC, {}, "cannot have a custom algorithm"),
        ("iql", {}, "has no setting 'privacy_epsilon'"),
        ("bc", {"noise_multiplier": 0}, "noise_multiplier cannot be 0"),
        ("bc", {"noise_multiplier": 0.1}, "first round alone"),
        ("bc", {"privacy_delta": 0.05}, "below 1/20,"),
        ("bc", {"privacy": {"actor": {"noise": 0}}}, r"privacy\['actor'\] must be"),
        ("bc", {"privacy": {"actor": {"clip": float("inf")}}}, r"privacy\['actor'\] must be"),
        ("bc", {"privacy": {"critic": {"clip": 1}}}, "matches no path.*actor/network/0/w"),
        ("bc", {"privacy_epsilon": None, "privacy": {"actor": {"clip": 1}}}, "the run is not private"),
    ],
)
def test_private_run_with_invalid_setting_raises_before_creating_directory(
    dataset, algorithm, overrides, message
):
    settings = CARTPOLE_SPACES | {"privacy_epsilon": 1} | overrides
    with pytest.raises(covey.InputError, match=message):
        covey.train(algorithm, data=dataset, **settings)
    assert not Path("runs").exists()
