"""Builds the batch source and the sampler that an algorithm's batch specification calls for."""

import dataclasses
from collections.abc import Callable, Iterator

from covey.distributed.inference.collector import InferenceCollector
from covey.distributed.inference.env_stepping import LearnerInferenceRunner
from covey.distributed.interfaces import BatchSource, TrainingSchedule
from covey.distributed.offline_source import OfflineBatchSource
from covey.distributed.online_source import OnlineBatchSource, preprocess_rewards
from covey.distributed.replay.batch_sampler import BatchSampler, OnPolicySampler, ReplaySampler
from covey.distributed.replay.offline_sampler import PoissonEpisodeSampler, UniformSampler
from covey.distributed.rollout.collection.rollout_collector import RolloutCollector
from covey.distributed.rollout.env_runner import EnvRunner
from covey.distributed.workers.fault_stats import FaultStats
from covey.distributed.workers.retry_policy import RetryPolicy
from covey.envs.base.transition import Transition
from covey.envs.datasets import DatasetReader
from covey.learners.algorithm import Algorithm
from covey.learners.batch_specs import Gradients, Logged, LoggedEpisodes, Newest, Replay
from covey.learners.learner import Learner, get_weight_shapes


def make_batch_source(
    learner: Learner,
    schedule: TrainingSchedule,
    *,
    seed: int,
    make_env_runner: Callable[[], EnvRunner],
    retry_policy: RetryPolicy,
    dataset: DatasetReader | None = None,
    replay_sampler_class: type[ReplaySampler] = ReplaySampler,
) -> BatchSource:
    """Build the batch source for the type of `learner.algorithm.reads`.

    Args:
        learner: The learner that consumes the batches.
        schedule: The run's length, lag and chunk count.
        seed: The run's seed. It replaces the env runner's, so that several seeds can share a runner's code.
        make_env_runner: Called only for an online algorithm.
        retry_policy: The timeouts and the restart limit of the workers.
        dataset: The data of an offline algorithm, or the data with which to prefill a replay buffer.
        replay_sampler_class: The sampler of an algorithm that reads `Replay`.

    Raises:
        InputError: The replay buffer or the dataset does not fit, or the run would end before any update.
    """
    algorithm = learner.algorithm
    sharding = learner.mesh.batch_sharding
    match algorithm.reads:
        case Logged() as spec if dataset is not None:
            sampler = UniformSampler(dataset, spec, learner, seed)
            return OfflineBatchSource(sampler, sharding, schedule.total_steps, FaultStats())
        case LoggedEpisodes() as spec if dataset is not None:
            private_sampler = PoissonEpisodeSampler(dataset, spec, learner)
            reason = "it is private, so its noise and samples cannot be reproduced"
            fault_stats = FaultStats(inexact_because=[reason])
            return OfflineBatchSource(private_sampler, sharding, schedule.total_steps, fault_stats)
        case Newest() | Gradients() | Replay() as spec if not algorithm.is_offline:
            runner = dataclasses.replace(make_env_runner(), seed=seed)
            return _make_online_source(
                spec, learner, schedule, runner, retry_policy, dataset, replay_sampler_class
            )
        case spec:
            raise TypeError(
                f"{type(algorithm).__name__}.reads is {spec!r}, but is_offline is {algorithm.is_offline}. An "
                "offline algorithm reads Logged, and an online one reads Newest, Replay or Gradients."
            )


def _make_online_source(
    spec: Newest | Gradients | Replay,
    learner: Learner,
    schedule: TrainingSchedule,
    runner: EnvRunner,
    retry_policy: RetryPolicy,
    dataset: DatasetReader | None,
    replay_sampler_class: type[ReplaySampler],
) -> OnlineBatchSource:
    """Build the source for this learner host's shard of the chunks."""
    host = learner.host
    chunk_count = schedule.chunk_count // host.world_size
    runner = dataclasses.replace(runner, first_chunk=host.rank * chunk_count)
    weight_shapes = get_weight_shapes(learner.algorithm)
    env_count = chunk_count * runner.chunk_size
    rollout_shapes = runner.get_rollout_shapes(weight_shapes, runner.rollout_steps, env_count)

    sampler: BatchSampler
    if isinstance(spec, Replay):
        sampler = replay_sampler_class(
            spec,
            rollout_shapes,
            runner.env_properties.frame_stack,
            runner.seed,
            schedule.total_steps,
            host,
            None if dataset is None else _read_transitions(dataset, learner.algorithm, schedule),
        )
    else:
        sampler = OnPolicySampler(spec, rollout_shapes)

    collector: RolloutCollector
    if isinstance(runner, LearnerInferenceRunner):
        keep_on_device = sampler.replay_buffer is None
        collector = InferenceCollector(
            runner, retry_policy, weight_shapes, rollout_shapes, keep_on_device, lag=schedule.lag
        )
    else:
        collector = RolloutCollector(runner, chunk_count, retry_policy)
    return OnlineBatchSource(collector, sampler, learner, schedule, weight_shapes, rollout_shapes)


def _read_transitions(
    dataset: DatasetReader, algorithm: Algorithm, schedule: TrainingSchedule
) -> Iterator[Transition]:
    batches = dataset.read_batches(algorithm.spaces, algorithm.mask)
    return (preprocess_rewards(batch.transitions, schedule) for batch in batches)
