"""The settings `eval_every` and `target_return`."""

import os
import signal
import time

import pytest

import covey
from processes import read_metrics
from toy_envs import RandomObservationEnv


def get_eval_returns(rows):
    """Return the env step and the mean return of each evaluation in the metrics `rows`."""
    return [(row["env_steps"], row["eval_return"]) for row in rows if "eval_return" in row]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "algorithm", "lag"), [(RandomObservationEnv, "ppo", 0), ("jax/CartPole", "dqn", 1)]
)
def test_eval_every_evaluates_at_fixed_steps_without_changing_result(train, env, algorithm, lag):
    reference_run = train(env, algorithm, lag=lag, steps=448)
    run = train(env, algorithm, lag=lag, steps=448, eval_every=150, eval_episodes=4)
    assert run.summary["params_sha256"] == reference_run.summary["params_sha256"]

    eval_steps, eval_returns = zip(*get_eval_returns(run.metrics))
    assert eval_steps == (192, 320, 448)
    assert eval_returns[-1] == covey.evaluate(run, episodes=4).mean_return
    assert run.summary["best_return"] == max(eval_returns)

    unstored_env = env if callable(env) else None  # config.toml supplies an env that has a name
    best_evaluation = covey.evaluate(run.path / "checkpoints/best.safetensors", unstored_env, episodes=4)
    assert best_evaluation.mean_return == max(eval_returns)


def test_eval_env_kwargs_apply_only_to_evaluation(train):
    run = train("toy_envs:CounterEnv", eval_every=10**6, eval_env_kwargs={"max_steps": 7})
    assert run.summary["mean_return"] == 3
    assert get_eval_returns(run.metrics) == [(256, 7)]


@pytest.mark.slow
def test_interrupted_evaluation_is_repeated_on_resume(train):
    class InterruptingEnv(RandomObservationEnv):
        def __init__(self, should_interrupt=False):
            super().__init__()
            self.should_interrupt = should_interrupt

        def compute_reward(self, action):
            if self.should_interrupt and len(read_metrics()) == 3:  # during the second evaluation
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(200)
            return super().compute_reward(action)

    settings = {"eval_every": 128, "log_every": 0, "steps": 384}
    with pytest.raises(KeyboardInterrupt):
        train(InterruptingEnv, eval_env_kwargs={"should_interrupt": True}, out="run", **settings)
    assert read_metrics()[-1]["env_steps"] == 256
    assert len(get_eval_returns(read_metrics())) == 1

    moments = []
    covey.resume("run", InterruptingEnv, eval_env_kwargs={}, callback=moments.append)

    rows = read_metrics()
    callback_rows = [moment.metrics | {"env_steps": moment.env_steps} for moment in moments]
    assert [row["env_steps"] for row in rows] == [64, 128, 192, 256, 320, 384]
    assert get_eval_returns(rows) == get_eval_returns(train(InterruptingEnv, **settings).metrics)
    assert get_eval_returns(callback_rows) == get_eval_returns(rows)[1:]


@pytest.mark.slow
def test_target_return_stops_at_first_round_that_reaches_it_until_raised(train, capsys):
    run = train("CartPole-v1", steps=10**6, target_return=40, lag=1, log_every=0)
    rows_at_target = [row for row in run.metrics if row["episodes"] >= 100 and row["mean_return"] >= 40]
    assert run.summary["reached_target"]
    assert rows_at_target == run.metrics[-1:]

    assert covey.resume(run.path).summary == run.summary
    assert "Raise target_return" in capsys.readouterr().out
    assert covey.resume(run.path, target_return=200).summary["mean_return"] >= 200


@pytest.mark.slow
def test_target_return_with_eval_every_applies_to_saved_policy(train):
    run = train("jax/CartPole", steps=10**6, eval_every=500, target_return=100)
    *earlier_evaluations, (last_step, last_return) = get_eval_returns(run.metrics)
    assert last_step == run.summary["env_steps"]
    assert last_return >= 100
    assert all(eval_return < 100 for _, eval_return in earlier_evaluations)
    assert covey.evaluate(run.path, episodes=10).mean_return == last_return
