"""Sweep the learning rate with Ray Tune. Trials share one cluster, and ASHA stops the weak ones early."""

import os
from pathlib import Path

import ray
from ray import tune

import covey

ENV = "CartPole-v1"  # or any other env, such as "my_env.py:make_env"
LAUNCH_DIRECTORY = Path.cwd()
SWEEP_DIRECTORY = Path("sweep").resolve()  # on a cluster, use a URL or a shared file system


def trial(config):
    """Train with the settings in `config`, and report an evaluation to Tune every 10,000 env steps."""

    def report_return(moment):
        tune.report({"return": moment.evaluate().mean_return, "env_steps": moment.env_steps})

    # Tune starts a trial in a directory of its own, where a relative path would name another file.
    if LAUNCH_DIRECTORY.is_dir():
        os.chdir(LAUNCH_DIRECTORY)
    covey.train(
        "ppo",
        ENV,
        steps=40_000,
        callback=report_return,
        callback_every=10_000,
        out=f"{SWEEP_DIRECTORY}/{tune.get_context().get_trial_id()}",
        **config,
    )


if __name__ == "__main__":
    ray.init(os.environ.get("RAY_ADDRESS", "local"))
    # Each trial reserves one bundle for its learner, and one for each of its workers, before it starts.
    trial_resources = tune.PlacementGroupFactory([{"CPU": 1}, {"CPU": 1}])
    scheduler = tune.schedulers.ASHAScheduler(time_attr="env_steps", grace_period=20_000, max_t=10**9)
    results = tune.Tuner(
        tune.with_resources(trial, trial_resources),
        param_space={"learning_rate": tune.grid_search([1e-3, 1e-7, 1e-8])},
        tune_config=tune.TuneConfig(metric="return", mode="max", scheduler=scheduler),
        run_config=tune.RunConfig(storage_path=f"{SWEEP_DIRECTORY}-tune", verbose=0),
    ).fit()
    for result in results:
        print(f"{result.config}: return {result.metrics['return']} at {result.metrics['env_steps']} steps")
