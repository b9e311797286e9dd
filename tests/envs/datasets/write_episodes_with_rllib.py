"""Write the datasets in `rllib_episodes/` with RLlib's recorder, and its envs' steps to `truth.json` there.

Unlike the tests, this script needs msgpack-numpy. Run it as:

    PYTHONPATH=tests/support python tests/envs/datasets/write_episodes_with_rllib.py
"""

import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import ray
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.connectors.common import (
    AddObservationsFromEpisodesToBatch,
    BatchIndividualItems,
)
from ray.rllib.connectors.module_to_env import (
    ListifyDataForVectorEnv,
    NormalizeAndClipActions,
    UnBatchToIndividualItems,
)
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner
from ray.rllib.utils.spaces.space_utils import batch, get_base_struct_from_space, normalize_action
from write_with_rllib import StepRecorder

from dataset_envs import ENV_CONSTRUCTORS

OUTPUT_DIRECTORY = Path(__file__).parent / "rllib_episodes"
FRAGMENT_STEPS = 12


class RandomModule(RLModule):
    """Samples normalized actions, as RLlib's policies do, but needs no PyTorch."""

    def to(self, _device):
        return self

    def _forward(self, *_args, **_kwargs):
        action = normalize_action(self.action_space.sample(), get_base_struct_from_space(self.action_space))
        return {"actions": batch([action]), "action_logp": np.zeros(1, np.float32)}


class RandomConfig(AlgorithmConfig):
    def get_default_rl_module_spec(self):
        return RLModuleSpec(RandomModule)


def write_dataset(name):
    """Write two consecutive fragments of the env `name`, and return the steps that it took."""
    StepRecorder.steps.clear()
    ray.tune.register_env(name, lambda _: StepRecorder(ENV_CONSTRUCTORS[name]()))
    staging_directory = tempfile.mkdtemp()
    config = (
        RandomConfig()
        .environment(name, disable_env_checking=True)
        .env_runners(
            add_default_connectors_to_env_to_module_pipeline=False,
            add_default_connectors_to_module_to_env_pipeline=False,
            env_to_module_connector=lambda *_: [AddObservationsFromEpisodesToBatch(), BatchIndividualItems()],
            module_to_env_connector=lambda *_: [
                UnBatchToIndividualItems(),
                NormalizeAndClipActions(normalize_actions=True, clip_actions=False),
                ListifyDataForVectorEnv(),
            ],
        )
        .offline_data(output=staging_directory)
    )
    with mock.patch("ray.rllib.env.single_agent_env_runner.get_device"):  # which needs PyTorch
        env_runner = OfflineSingleAgentEnvRunner(config=config)
    for _ in range(2):
        env_runner.sample(num_timesteps=FRAGMENT_STEPS)

    # Each call writes every episode so far, so the last call's files hold them all.
    last_directory = max(Path(staging_directory).glob("*/*"))
    (OUTPUT_DIRECTORY / name).mkdir(parents=True)
    for index, path in enumerate(sorted(last_directory.iterdir())):
        shutil.copy(path, OUTPUT_DIRECTORY / name / f"{index:02}.parquet")
    return list(StepRecorder.steps)


if __name__ == "__main__":
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    ray.data.DataContext.get_current().execution_options.preserve_order = True
    ground_truth = {name: write_dataset(name) for name in ("pendulum", "lake", "nested")}
    (OUTPUT_DIRECTORY / "truth.json").write_text(json.dumps(ground_truth))
