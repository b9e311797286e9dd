"""Run a training workload with RLlib.

The options:
    runners: The number of env runner actors. With 0, the driver steps the envs.
    threads: The number of PyTorch threads.
"""

import ray
import torch
from ray.rllib.algorithms import dqn, impala, ppo, sac
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from workloads import UpdateTimer, parse_runner_arguments


def make_ppo_config(workload):
    return ppo.PPOConfig().training(
        train_batch_size_per_learner=workload.steps_per_round,
        minibatch_size=workload.steps_per_round // workload.minibatches,
        num_epochs=workload.epochs,
        lr=workload.learning_rate,
        lambda_=workload.gae_lambda,
        clip_param=workload.clip_range,
        vf_loss_coeff=0.5,
        vf_clip_param=float("inf"),
        use_kl_loss=False,
        grad_clip=0.5,
    )


def make_impala_config(workload):
    return impala.IMPALAConfig().training(
        train_batch_size_per_learner=workload.steps_per_round // workload.minibatches,
        lr=workload.learning_rate,
        entropy_coeff=workload.entropy_weight,
    )


def configure_replay(config, workload):
    return config.training(
        train_batch_size_per_learner=workload.batch_size,
        training_intensity=workload.batch_size * workload.updates_per_step,  # sampled rows per env step
        num_steps_sampled_before_learning_starts=workload.warm_up,
        replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": workload.replay_capacity},
    )


def make_dqn_config(workload):
    return configure_replay(dqn.DQNConfig(), workload).training(
        lr=workload.learning_rate,
        double_q=workload.double_q,
        dueling=workload.duelling,
        target_network_update_freq=round(workload.target_period / workload.updates_per_step),  # in env steps
        epsilon=[(0, 1.0), (round(workload.exploration_fraction * workload.steps), workload.epsilon)],
    )


def make_sac_config(workload):
    return configure_replay(sac.SACConfig(), workload).training(
        actor_lr=workload.learning_rate, critic_lr=workload.learning_rate, alpha_lr=workload.learning_rate
    )


CONFIG_FACTORIES = {
    "ppo": make_ppo_config,
    "impala": make_impala_config,
    "dqn": make_dqn_config,
    "sac": make_sac_config,
}


def build_algorithm(workload, env_runner_count):
    model_config = DefaultModelConfig(
        fcnet_hiddens=workload.hidden, fcnet_activation=workload.activation, vf_share_layers=False
    )
    config = CONFIG_FACTORIES[workload.algorithm](workload)
    return (
        config.environment(workload.env)
        .training(gamma=workload.discount)
        .env_runners(
            num_env_runners=env_runner_count,
            num_envs_per_env_runner=workload.num_envs // max(env_runner_count, 1),
            rollout_fragment_length=workload.rollout_steps,
        )
        .rl_module(model_config=model_config)
        .reporting(
            min_time_s_per_iteration=1 if workload.algorithm == "impala" else 0,
            min_sample_timesteps_per_iteration=0,
        )
        .debugging(seed=0, log_level="ERROR")
        .build_algo()
    )


def main():
    workload, options = parse_runner_arguments()
    torch.set_num_threads(options["threads"])
    ray.init(address="local", include_dashboard=False, num_cpus=max(options["runners"], 1) + 1)
    algorithm = build_algorithm(workload, options["runners"])

    timer = UpdateTimer()
    env_steps = 0
    mean_return = None
    while env_steps < workload.steps or len(timer.updates) < 2:
        result = algorithm.train()
        runner_metrics = result.get("env_runners", {})
        env_steps = runner_metrics.get("num_env_steps_sampled_lifetime", env_steps)
        mean_return = runner_metrics.get("episode_return_mean", mean_return)
        if "learners" in result:
            timer.record_update(int(env_steps))
    timer.report_measurement(None if mean_return is None else float(mean_return))
    algorithm.stop()
    ray.shutdown()


if __name__ == "__main__":
    main()
