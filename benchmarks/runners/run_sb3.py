"""Run a training workload with Stable-Baselines3 or with SBX, its port to JAX.

The options:
    sbx: Use SBX.
    threads: The number of PyTorch threads.
    device: PyTorch's device. The default is the CPU.
    subprocesses: Step each env in its own process.
    stepwise: Update after each step, instead of after each rollout.
"""

import importlib
import statistics

import torch
from gymnasium.wrappers import FlattenObservation
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

from workloads import NO_RENDER_KWARGS, UpdateTimer, parse_runner_arguments


class TimingCallback(BaseCallback):
    """A callback that records the end of each update phase, which is when the next rollout starts."""

    def __init__(self):
        super().__init__()
        self.timer = UpdateTimer()

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        if self.model._n_updates:
            self.timer.record_update(self.model.num_timesteps)

    _on_training_end = _on_rollout_start


def is_atari(workload):
    return "NoFrameskip" in workload.env


def make_envs(workload, vec_env_class):
    if is_atari(workload):
        envs = make_atari_env(f"ale_py:{workload.env}", workload.num_envs, seed=0, vec_env_cls=vec_env_class)
        return VecFrameStack(envs, 4)
    has_nested_obs = "Leaves" in workload.env  # SB3 does not support nested dicts
    return make_vec_env(
        workload.env,
        workload.num_envs,
        seed=0,
        vec_env_cls=vec_env_class,
        wrapper_class=FlattenObservation if has_nested_obs else None,
        env_kwargs=NO_RENDER_KWARGS,
    )


def make_algorithm_kwargs(workload, train_freq):
    """Translate the workload's settings. An off-policy algorithm updates every `train_freq` vector steps."""
    if workload.algorithm == "ppo":
        return {
            "n_steps": workload.rollout_steps,
            "n_epochs": workload.epochs,
            "batch_size": workload.steps_per_round // workload.minibatches,
            "gae_lambda": workload.gae_lambda,
            "clip_range": workload.clip_range,
            "ent_coef": workload.entropy_weight,
        }
    off_policy_kwargs = {
        "train_freq": train_freq,
        "gradient_steps": round(train_freq * workload.num_envs * workload.updates_per_step),
        "batch_size": workload.batch_size,
        "buffer_size": workload.replay_capacity,
        "learning_starts": workload.warm_up,
    }
    if workload.algorithm == "sac":
        return off_policy_kwargs
    return off_policy_kwargs | {
        "target_update_interval": round(workload.target_period / workload.updates_per_step),  # in env steps
        "exploration_fraction": workload.exploration_fraction,
        "exploration_final_eps": workload.epsilon,
    }


def main():
    workload, options = parse_runner_arguments()
    torch.set_num_threads(options.get("threads", 1))
    library = importlib.import_module("sbx" if options.get("sbx") else "stable_baselines3")
    algorithm_class = getattr(library, workload.algorithm.upper())
    train_freq = 1 if options.get("stepwise") else workload.rollout_steps
    model = algorithm_class(
        "CnnPolicy" if is_atari(workload) else "MlpPolicy",
        make_envs(workload, SubprocVecEnv if options.get("subprocesses") else DummyVecEnv),
        learning_rate=workload.learning_rate,
        gamma=workload.discount,
        policy_kwargs={"net_arch": workload.hidden},
        seed=0,
        device=options.get("device", "cpu"),
        **make_algorithm_kwargs(workload, train_freq),
    )
    callback = TimingCallback()
    model.learn(workload.steps, callback, log_interval=None)
    returns = [episode["r"] for episode in model.ep_info_buffer]
    callback.timer.report_measurement(statistics.fmean(returns) if returns else None)
    model.env.close()


if __name__ == "__main__":
    main()
