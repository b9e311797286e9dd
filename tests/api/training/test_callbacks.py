from pathlib import Path

import numpy as np
import pytest

import covey
from processes import REPOSITORY_ROOT, read_summary
from toy_envs import CounterEnv


@pytest.mark.slow
def test_callback_can_log_evaluate_keep_policies_and_stop(train):
    policies_by_step = {}

    def callback(moment):
        assert "approx_kl" in moment.metrics
        assert moment.mean_return == 3
        policies_by_step[moment.env_steps] = moment.policy
        moment.log(doubled_steps=np.float32(2 * moment.env_steps), length=moment.evaluate().mean_length)
        if moment.env_steps > 300:
            moment.stop()

    run = train(CounterEnv, steps=10**6, callback=callback, callback_every=128)

    assert list(policies_by_step) == [128, 256, 384]
    assert run.summary["status"] == "stopped"
    assert run.metrics[-1]["doubled_steps"] == 768
    assert run.metrics[-1]["length"] == 3
    assert policies_by_step[384].to_bytes() == run.policy.to_bytes()
    assert policies_by_step[256].to_bytes() != run.policy.to_bytes()

    resumed_run = covey.resume(run, CounterEnv, steps=512)
    uninterrupted_run = train(CounterEnv, steps=512, anneal_steps=10**6)
    assert resumed_run.summary["params_sha256"] == uninterrupted_run.summary["params_sha256"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("callback", "error_type", "message"),
    [
        (lambda moment: 1 / 0, ZeroDivisionError, "division"),
        (lambda moment: moment.log(env_steps=1), covey.InputError, "already logs a metric named env_steps"),
        (lambda moment: moment.log(note="text"), covey.InputError, "single real number, but note is 'text'"),
    ],
    ids=["exception", "reserved_metric_name", "non_numeric_metric"],
)
def test_callback_error_propagates_and_round_is_checkpointed(train, callback, error_type, message):
    with pytest.raises(error_type, match=message):
        train("jax/CartPole", callback=callback, out="run")
    summary = read_summary("run")
    assert summary["status"] == "failed"
    assert summary["env_steps"] == 64
    assert covey.resume("run").summary["env_steps"] == 256


def test_callback_reference_is_imported_again_on_resume(train, capsys):
    Path("callbacks.py").write_text("def stop_run(moment):\n    moment.stop()")
    run = train("jax/CartPole", callback="callbacks.py:stop_run")

    # A retried job stays stopped, while `resume` runs until the callback stops it again.
    assert train("jax/CartPole", out=run.path, resume=True).summary == run.summary
    assert covey.resume(run.path).summary["env_steps"] == 128
    assert "Importing the callback" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.extended
def test_callback_with_learner_hosts_runs_in_driver_and_stops_at_its_round():
    policy_bytes_by_call = []
    callback_steps = []
    unpicklable_counter = (index for index in range(1, 100))

    def callback(moment):
        callback_steps.append(moment.env_steps)
        policy_bytes_by_call.append(moment.policy.to_bytes())
        if next(unpicklable_counter) == 5:
            moment.stop()

    algorithm = f"{REPOSITORY_ROOT}/examples/penalised_ppo.py:PenalisedPPO"
    sizes = {"num_envs": 4, "rollout_steps": 16, "hidden": (16,), "learner_hosts": 2, "workers": 2}
    run = covey.train(algorithm, "CartPole-v1", callback=callback, eval_every=128, lag=1, **sizes)

    assert callback_steps == [64, 128, 192, 256, 320]
    assert run.summary["env_steps"] == 320
    assert policy_bytes_by_call[-1] == run.policy.to_bytes()
    assert [row["env_steps"] for row in run.metrics if "eval_return" in row] == [128, 256]
