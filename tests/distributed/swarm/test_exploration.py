"""Training with `explore="swarm"`."""

import contextlib

import jax
import numpy as np
import pytest

import covey
from covey.core.pytree import to_host, tree_concatenate
from covey.distributed.workers.worker import Worker
from covey.experiments.factory import make_coordinator, make_experiment_runner
from covey.experiments.resolver import resolve_experiment
from covey.learners.learner import get_weight_shapes
from endless_runs import (
    ENDLESS_STEPS,
    SMALL_SETTINGS,
    assert_matches_uninterrupted_run,
    interrupt_run,
    start_run,
    wait_for_rounds,
)
from in_process_workers import use_in_process_workers
from search_envs import CorridorEnv
from toy_envs import RandomObservationEnv

SWARM_SETTINGS = {"explore": "swarm", "walkers": 6}


def collect_search_transitions(rollout_count, first_action_bias=0.0, **overrides):
    """Return a search chunk's transitions in order of recording, and how many steps its env took."""
    sizes = {"num_envs": 4, "chunks": 2, "rollout_steps": 16, "workers": 0, "devices": 1}
    greedy_linear_policy = {"hidden": (), "duelling": False, "epsilon": 0}
    settings = SWARM_SETTINGS | sizes | greedy_linear_policy | overrides
    experiment = resolve_experiment("dqn", CorridorEnv, settings)
    learner = make_coordinator(experiment).learner
    weights = to_host(learner.get_weights(learner.init()))
    weights["settled"] = np.float32(1)  # the end of the epsilon schedule
    weights["q"]["network"][-1]["b"] = np.float32([first_action_bias, 0, 0])

    with contextlib.closing(make_experiment_runner(experiment).open_chunk(1)) as chunk:
        initial_step_count = CorridorEnv.process_step_count
        rollouts = [chunk.collect_rollout(weights) for _ in range(rollout_count)]
    transitions = tree_concatenate(jax.tree.map(concatenate_columns, rollouts))
    return transitions, CorridorEnv.process_step_count - initial_step_count


def concatenate_columns(leaf):
    """Reshape [T, B, ...] to [B * T, ...]."""
    return leaf.swapaxes(0, 1).reshape(-1, *leaf.shape[2:])


def test_search_chunk_records_each_env_step_once():
    transitions, env_step_count = collect_search_transitions(
        40, repeat=(1, 5), env_kwargs={"goal_position": 6}
    )

    position_change, step_count_change = (transitions.next_obs - transitions.obs).T
    np.testing.assert_array_equal(transitions.reward, transitions.action - 1)
    np.testing.assert_array_equal(position_change, transitions.reward)
    np.testing.assert_array_equal(step_count_change, 1)
    np.testing.assert_array_equal(transitions.terminated, transitions.next_obs[:, 0] == 6)
    assert transitions.terminated.sum() > 10
    continues_segment = ~transitions.truncated[:-1]
    np.testing.assert_array_equal(
        transitions.next_obs[:-1][continues_segment], transitions.obs[1:][continues_segment]
    )
    pending_count = env_step_count - len(transitions.reward)
    assert 0 <= pending_count <= 60  # at most one epoch and one best path


def test_search_chunk_records_best_path_as_one_segment_after_each_search():
    transitions, _ = collect_search_transitions(20, repeat=2, guidance=0)

    segment_ends = np.flatnonzero(transitions.truncated)
    best_path_ends = segment_ends[1:][np.diff(segment_ends) == 30]
    best_path_starts = best_path_ends - 29
    assert len(best_path_ends) == 3
    assert not transitions.obs[best_path_starts].any()
    positions, step_counts = transitions.next_obs[: best_path_starts[0]].T  # of the first search
    assert transitions.next_obs[best_path_ends[0], 0] == positions[step_counts == 30].max()


@pytest.mark.parametrize(("guidance", "expected_frequency"), [(0, 1 / 3), (0.5, 2 / 3), (1, 1)])
def test_guidance_sets_frequency_of_policy_action(guidance, expected_frequency):
    transitions, _ = collect_search_transitions(20, first_action_bias=1e6, guidance=guidance, repeat=1)

    assert (transitions.action == 0).mean() == pytest.approx(expected_frequency, abs=0.1)


@pytest.mark.parametrize(("overrides", "expected_std"), [({}, 3**-0.5), ({"guidance_noise": 0}, 0)])
def test_search_guided_by_collapsed_policy_keeps_continuous_actions_diverse(overrides, expected_std):
    settings = {"num_envs": 4, "chunks": 2, "rollout_steps": 64, "workers": 0, "devices": 1, "hidden": ()}
    settings |= SWARM_SETTINGS | overrides | {"guidance": 1, "repeat": 1}
    experiment = resolve_experiment("sac", "MountainCarContinuous-v0", settings)
    weights = jax.tree.map(
        lambda leaf: np.zeros(leaf.shape, leaf.dtype), get_weight_shapes(experiment.algorithm)
    )
    weights["actor"][-1]["b"] = np.float32([0, -20])  # the mean and the log standard deviation

    with contextlib.closing(make_experiment_runner(experiment).open_chunk(1)) as chunk:
        actions = chunk.collect_rollout(weights).action

    assert actions.std() == pytest.approx(expected_std, abs=0.1)


@pytest.mark.slow
def test_swarm_run_counts_all_steps_but_only_policy_episodes(train):
    run = train(CorridorEnv, "dqn", steps=640, env_kwargs={"max_steps": 10}, **SWARM_SETTINGS)

    assert run.summary["env_steps"] == 640
    assert run.summary["episodes"] == 32
    assert run.config["explore"] == "swarm"


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "env"), [("sac", "Pendulum-v1"), ("dqn", "jax/CartPole")])
def test_swarm_run_is_independent_of_worker_count(train, algorithm, env, monkeypatch):
    use_in_process_workers(monkeypatch)
    settings = SMALL_SETTINGS.get(algorithm, {}) | SWARM_SETTINGS | {"steps": 640, "lag": 1}

    runs = [train(env, algorithm, workers=worker_count, **settings) for worker_count in (0, 1, 2)]

    assert len({run.summary["params_sha256"] for run in runs}) == 1


@pytest.mark.slow
def test_swarm_run_after_ray_workers_are_killed_and_resume_matches_uninterrupted_run():
    driver = start_run("dqn", "CartPole-v1", **SWARM_SETTINGS)
    wait_for_rounds(driver, 30)
    for worker in driver.find_actors():
        worker.kill()
    wait_for_rounds(driver)
    summary = interrupt_run(driver)

    covey.resume("run", steps=summary["env_steps"] + 640, workers=0, quiet=True, log_every=0)

    assert summary["worker_restarts"] == 2
    assert_matches_uninterrupted_run("dqn", "CartPole-v1", **SWARM_SETTINGS)


@pytest.mark.slow
def test_swarm_run_in_jax_env_after_worker_failures_and_resume_matches_uninterrupted_run(monkeypatch):
    use_in_process_workers(monkeypatch, tasks_before_failure={0: [30], 1: [30]}, method=Worker.broadcast_task)
    settings = SMALL_SETTINGS["dqn"] | SWARM_SETTINGS | {"anneal_steps": ENDLESS_STEPS}
    run = covey.train("dqn", "jax/CartPole", steps=2560, workers=2, out="run", quiet=True, **settings)

    covey.resume("run", steps=3200, workers=0, quiet=True, log_every=0)

    assert run.summary["worker_restarts"] == 2
    assert_matches_uninterrupted_run("dqn", "jax/CartPole", **SWARM_SETTINGS)


@pytest.mark.slow
def test_sac_with_swarm_solves_mountain_car():
    """Without the swarm, SAC never reaches the goal and learns to apply no force."""
    run = covey.train("sac", "MountainCarContinuous-v0", explore="swarm", devices=1, quiet=True)

    assert covey.evaluate(run, episodes=20).mean_return > 80


@pytest.mark.slow
def test_resume_of_policy_run_with_swarm_raises(train):
    train("CartPole-v1", "dqn", out="run")

    with pytest.raises(covey.InputError, match="its explore is 'policy', not 'swarm'"):
        train("CartPole-v1", "dqn", out="run", resume=True, steps=1000, **SWARM_SETTINGS)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("ppo", "CartPole-v1", SWARM_SETTINGS, "needs an off-policy algorithm: dqn or sac"),
        ("dqn", RandomObservationEnv, SWARM_SETTINGS, "get_state"),
        ("dqn", "CartPole-v1", SWARM_SETTINGS | {"chunks": 1}, "2 chunks"),
        ("dqn", "CartPole-v1", {"walkers": 8}, "needs explore=swarm"),
    ],
)
def test_swarm_run_with_invalid_input_raises(train, algorithm, env, settings, message):
    with pytest.raises(covey.InputError, match=message):
        train(env, algorithm, **settings)
