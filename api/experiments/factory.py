"""Creating the env runner and the training loop of an experiment."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from covey.config.offline import make_dataset_reader
from covey.distributed.coordinator import Coordinator
from covey.distributed.device.loop import make_device_loops
from covey.distributed.device.replay_sampler import DeviceReplaySampler
from covey.distributed.inference.env_stepping import LearnerInferenceRunner
from covey.distributed.interfaces import TrainingSchedule
from covey.distributed.replay.batch_sampler import ReplaySampler
from covey.distributed.rollout import rollout_tasks
from covey.distributed.rollout.env_runner import EnvRunner
from covey.distributed.rollout.gradient_env_runner import GradientEnvRunner
from covey.distributed.source_factory import make_batch_source
from covey.distributed.swarm.exploration import make_exploration_runner
from covey.experiments.experiment import Experiment
from covey.experiments.size_limits import check_experiment_fits
from covey.learners import Learner

if TYPE_CHECKING:
    from covey.distributed.multihost.learner_group import LearnerGroup


def make_experiment_runner(experiment: Experiment) -> EnvRunner:
    """Create the runner that collects the experiment's rollouts."""
    run_settings = experiment.run_settings
    env_factory = experiment.env_factory
    env_properties = experiment.env_properties
    algorithm = experiment.algorithm
    runner_fields: dict[str, Any] = {
        "chunk_size": run_settings.num_envs // experiment.chunk_count,
        "rollout_steps": run_settings.rollout_steps,
        "seed": run_settings.seed,
        "concurrent_envs": run_settings.concurrent_envs,
        "info_keys": run_settings.log_info,
        "device_count": experiment.device_count,
        "compression": experiment.compression,
        "precision": run_settings.precision,
    }
    if algorithm.reads.needs_env_gradients:
        return GradientEnvRunner(env_factory, env_properties, algorithm, **runner_fields)
    if experiment.swarm_settings:
        return make_exploration_runner(
            env_factory, env_properties, algorithm, experiment.swarm_settings, **runner_fields
        )
    if run_settings.inference_groups:
        return LearnerInferenceRunner(
            env_factory, env_properties, algorithm, group_count=run_settings.inference_groups, **runner_fields
        )
    return rollout_tasks.make_env_runner(env_factory, env_properties, algorithm, **runner_fields)


def make_coordinator(
    experiment: Experiment, shares_compilation_with: Coordinator | None = None
) -> Coordinator:
    """Create the training loop for this process.

    Args:
        experiment: The experiment to run.
        shares_compilation_with: The loop of another seed, whose compiled code is reused.

    Raises:
        InputError: The dataset does not fit the experiment, or the experiment does not fit in memory.
    """
    run_settings = experiment.run_settings
    if shares_compilation_with is None:
        check_experiment_fits(experiment)
        learner = Learner(
            experiment.algorithm,
            run_settings.seed,
            experiment.device_count,
            experiment.initial_weights,
            run_settings.precision,
        )
    else:
        learner = shares_compilation_with.learner.with_seed(run_settings.seed)

    def get_env_runner() -> EnvRunner:
        if shares_compilation_with is not None and shares_compilation_with.env_runner is not None:
            return shares_compilation_with.env_runner
        return make_experiment_runner(experiment)

    schedule = TrainingSchedule(
        chunk_count=experiment.chunk_count,
        total_steps=run_settings.steps,
        lag=run_settings.lag,
        anneal_steps=run_settings.anneal_steps,
        clip_rewards=run_settings.clip_rewards,
    )
    source = make_batch_source(
        learner,
        schedule,
        seed=run_settings.seed,
        make_env_runner=get_env_runner,
        retry_policy=run_settings.make_retry_policy(),
        dataset=make_dataset_reader(run_settings, experiment.algorithm, experiment.env_properties),
        replay_sampler_class=DeviceReplaySampler if experiment.has_device_replay else ReplaySampler,
    )
    return Coordinator(source, learner, schedule)


def make_local_loops(experiments: list[Experiment]) -> Sequence[Coordinator]:
    """Create a loop in this process for each seed of an experiment. They share their compiled code."""
    loops = [make_coordinator(experiments[0])]
    loops += [
        make_coordinator(experiment, shares_compilation_with=loops[0]) for experiment in experiments[1:]
    ]
    if not experiments[0].trains_on_device:
        return loops
    return make_device_loops(loops, vectorize=bool(experiments[0].run_settings.vectorize_seeds))


def make_learner_group(experiment: Experiment) -> contextlib.closing[LearnerGroup]:
    """Start the training loop on the learner hosts, once the cluster has the resources for them."""
    from covey.distributed.multihost.learner_group import LearnerGroup  # imports Ray

    run_settings = experiment.run_settings
    # The callback runs in this process, so neither it nor anything that it refers to is sent to the hosts.
    remote_experiment = experiment.replace_run_settings(callback=None)
    learner_group = LearnerGroup(
        make_coordinator=lambda: make_local_loops([remote_experiment])[0],
        algorithm=experiment.algorithm,
        device_count=experiment.device_count,
        address=run_settings.address,
        resource_request=experiment.deployment.resource_request,
        startup_timeout=run_settings.make_retry_policy().get_timeout(is_startup=True),
        lockstep=experiment.has_round_hooks or experiment.trains_on_device,
    )
    return contextlib.closing(learner_group)
