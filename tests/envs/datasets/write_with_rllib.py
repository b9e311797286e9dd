"""Write the datasets in `rllib/` with RLlib, and the steps that its envs took to `rllib/truth.json`.

Unlike the tests, this script needs RLlib and PyTorch. Run it as:

    PYTHONPATH=tests/support python tests/envs/datasets/write_with_rllib.py
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import ClassVar

import gymnasium
import ray
from ray.rllib.algorithms.ppo import PPOConfig

from dataset_envs import ENV_CONSTRUCTORS, to_json_value

OUTPUT_DIRECTORY = Path(__file__).parent / "rllib"
STEP_COUNT = 24
NO_FLATTENING = {"_disable_preprocessor_api": True, "_disable_action_flattening": True}
DATASET_OPTIONS = {
    "cartpole": {"env_name": "cartpole", "compress": True},
    "pendulum": {"env_name": "pendulum", "compress": False},
    "lake": {"env_name": "lake", "compress": True},
    "nested-flat": {"env_name": "flattenable", "compress": True},
    "cartpole-parquet": {"env_name": "cartpole", "compress": True, "use_old_api_stack": False},
    "pendulum-parquet": {"env_name": "pendulum", "compress": False, "use_old_api_stack": False},
    "nested-packed": {"env_name": "nested", "compress": True, **NO_FLATTENING},
    "nested-text": {"env_name": "nested", "compress": False, **NO_FLATTENING},
}


class StepRecorder(gymnasium.Wrapper):
    steps: ClassVar[list] = []

    def reset(self, **kwargs):
        self.obs, info = self.env.reset(**kwargs)
        return self.obs, info

    def step(self, action):
        next_obs, reward, terminated, truncated, info = self.env.step(action)
        self.steps.append(to_json_value([self.obs, action, next_obs, reward, terminated, truncated]))
        self.obs = next_obs
        return next_obs, reward, terminated, truncated, info


def write_dataset(name, env_name, compress, use_old_api_stack=True, **experimental_options):
    """Write the dataset `name`, and return its entry in truth.json."""
    StepRecorder.steps.clear()
    ray.tune.register_env(name, lambda _: StepRecorder(ENV_CONSTRUCTORS[env_name]()))
    staging_directory = tempfile.mkdtemp()
    config = (
        PPOConfig()
        .api_stack(
            enable_rl_module_and_learner=not use_old_api_stack,
            enable_env_runner_and_connector_v2=not use_old_api_stack,
        )
        .environment(name, disable_env_checking=True)
        .env_runners(num_env_runners=0, rollout_fragment_length=STEP_COUNT // 2 if use_old_api_stack else 3)
        .training(train_batch_size=STEP_COUNT, minibatch_size=STEP_COUNT)
        .experimental(**experimental_options)
        .offline_data(
            output=staging_directory,
            output_compress_columns=["obs", "new_obs"] if compress else [],
            output_write_episodes=False,
        )
        .debugging(seed=0)
    )
    env_runner = config.build_algo().env_runner
    for _ in range(2 if use_old_api_stack else 1):  # the new stack would write its first rows again
        env_runner.sample()

    dataset_directory = OUTPUT_DIRECTORY / name
    dataset_directory.mkdir(parents=True)
    paths = sorted(
        path for path in Path(staging_directory).rglob("*") if path.suffix in (".json", ".parquet")
    )
    for index, path in enumerate(paths):
        shutil.copy(path, dataset_directory / f"{index:02}{path.suffix}")
    # The old stack takes one more step than it writes.
    return {"env": env_name, "steps": StepRecorder.steps[:STEP_COUNT]}


if __name__ == "__main__":
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    ground_truth = {name: write_dataset(name, **options) for name, options in DATASET_OPTIONS.items()}
    (OUTPUT_DIRECTORY / "truth.json").write_text(json.dumps(ground_truth))
