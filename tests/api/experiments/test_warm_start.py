import shutil

import pytest

import covey
from covey.core.pytree import tree_equal
from covey.experiments.factory import make_coordinator
from covey.experiments.resolver import resolve_experiment


@pytest.fixture(scope="module")
def cartpole_run(tmp_path_factory):
    sizes = {"steps": 1, "num_envs": 4, "rollout_steps": 16, "hidden": (16,), "epochs": 2}
    output_directory = tmp_path_factory.mktemp("warm_start") / "run"
    return covey.train("ppo", "jax/CartPole", out=output_directory, workers=0, devices=1, quiet=True, **sizes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saved_algorithm", "algorithm", "env", "saved_settings"),
    [
        ("ppo", "impala", "jax/Pendulum", {"activation": "relu"}),
        ("dqn", "dqn", "jax/CartPole", {}),
        ("sac", "sac", "jax/Pendulum", {}),
        ("apg", "apg", "jax/Pendulum", {}),
    ],
)
def test_warm_start_inherits_weights_and_network_settings_and_resumes(
    train, saved_algorithm, algorithm, env, saved_settings
):
    saved_run = train(env, saved_algorithm, **saved_settings)

    experiment = resolve_experiment(algorithm, env, {"init_from": saved_run.path, "devices": 2})
    state = make_coordinator(experiment).learner.init()

    assert experiment.algorithm.settings.hidden == (16,)
    assert experiment.algorithm.settings.activation == saved_run.config["activation"]
    assert tree_equal(experiment.algorithm.weights(state), saved_run.policy.weights)
    if algorithm == "dqn":
        assert tree_equal(state.target_params, state.params)

    run = train(env, algorithm, init_from=saved_run.path, hidden=None)
    shutil.rmtree(saved_run.path)
    assert covey.resume(run, steps=512, quiet=True).summary["exact"]


@pytest.mark.slow
def test_warm_started_run_resumes_exactly_after_source_is_deleted(train, cartpole_run):
    shutil.copytree(cartpole_run.path, "source")
    run = train("jax/CartPole", init_from="source", hidden=None)
    shutil.rmtree("source")

    assert covey.resume(run, steps=512, quiet=True).summary["exact"]


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("ppo", "jax/CartPole", {"activation": "relu"}, "its activation is tanh, not relu"),
        ("ppo", "jax/CartPole", {"preprocess": {"*": "none"}}, "it reads other inputs"),
        ("ppo", "jax/Acrobot", {}, "it has the spaces"),
        ("dqn", "jax/CartPole", {}, "it is from ppo, and 'q/network/0/b' is missing"),
    ],
)
def test_warm_start_from_incompatible_policy_is_rejected(
    train, cartpole_run, algorithm, env, settings, message
):
    with pytest.raises(covey.InputError, match=message):
        train(env, algorithm, init_from=cartpole_run.path, **settings)
