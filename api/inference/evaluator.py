"""Running a policy for a fixed number of episodes, on envs that are separate from those of training."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from covey.core.errors import InputError
from covey.core.memory import check_available_memory
from covey.core.pytree import PyTree, to_host, tree_concatenate, tree_index
from covey.core.schema import storage_keys
from covey.core.setting_types import NonNegativeInt, PositiveInt, UnitInterval
from covey.distributed.cluster.resources import ResourceRequest
from covey.distributed.placement import probe_env_on_cluster
from covey.distributed.rollout.episode_stats import EpisodeTracker
from covey.distributed.rollout.rollout_tasks import iterate_rollouts, make_env_runner
from covey.distributed.workers.pool import Pool
from covey.distributed.workers.watchdog import Timeout
from covey.envs.base.action_mask import NO_MASK
from covey.envs.base.spaces import SpaceLayout, are_spaces_compatible
from covey.envs.base.transition import Transition
from covey.envs.factory import EnvFactory, EnvLike, EnvOptions
from covey.inference.evaluation_protocol import ATARI_EPSILON, EpsilonRandomPolicy, choose_step_limit
from covey.learners.algorithm import Algorithm
from covey.runs.progress_bar import format_number

_DEFAULT_ENV_COUNT = 10
_MIN_OTHER_FIELD_BYTES = 10  # of a transition: an action, a reward and two flags
_ROLLOUT_STEPS = 50
_ABSENT_AGENT_TIMEOUT_FACTOR = (
    10  # in lengths of the longest episode, after which an agent is no longer awaited
)
_SEED_OFFSET = 2**64  # so that evaluation never has the start states of training with the same seed


@dataclass(frozen=True)
class EpisodeSettings:
    """The settings of every command that runs a policy for some episodes."""

    episodes: PositiveInt = 100
    """Number of episodes to run."""
    seed: NonNegativeInt = 0
    """Random seed of the start states and of sampled actions."""
    sample: bool = False
    """Sample actions as in training, instead of taking the greedy action."""
    env_kwargs: dict[str, Any] | None = None
    """Keyword arguments for the env. They are merged into those of the run, unless the env is another one."""
    num_envs: PositiveInt | None = None
    """Number of parallel envs. The default is 10, or the run's num_envs if the factory takes env_index."""
    max_steps: PositiveInt | None = None
    """Step limit of an episode, after which its env runs no more. The default is 10,000 to 100,000."""
    epsilon: UnitInterval | None = None
    """Probability of a random action. The default is 0.05 for greedy play of an Atari game, and else 0."""
    workers: NonNegativeInt = 0
    """Number of Ray workers; 0 runs the envs in this process. It never changes the result."""
    address: str | None = None
    """Address of a Ray cluster to join."""
    quiet: bool = False
    """Do not print which user code is imported."""


@dataclass(frozen=True)
class EvalSettings(EpisodeSettings):
    """The settings of `covey.evaluate`."""

    video: str | None = None
    """Path of an .mp4 or .gif file in which to record one extra episode."""


@storage_keys("mean_return", "std_return", "mean_length", "episodes", "unfinished", "returns")
@dataclass(frozen=True)
class Evaluation:
    """The statistics of a policy's episodes, as `covey.evaluate` and `Moment.evaluate` return them.

    It prints as one line, such as `return 497.2 ± 11.5 and length 497, over 100 episodes`.

    Attributes:
        mean_return: The mean undiscounted return.
        std_return: The standard deviation of the returns.
        mean_length: The mean episode length, in env steps.
        episodes: The number of episodes. In a multi-agent env, each agent's episode counts as one.
        unfinished: How many of the episodes were cut off at `max_steps`. They count with their return so far.
        returns: The return of each episode, in the order in which they ended.
    """

    mean_return: float
    std_return: float
    mean_length: float
    episodes: int
    unfinished: int
    returns: list[float] = field(repr=False)

    def __str__(self) -> str:
        text = (
            f"return {format_number(self.mean_return)} ± {format_number(self.std_return)} "
            f"and length {self.mean_length:,.0f}, over {self.episodes} episodes"
        )
        if self.unfinished:
            text += f", of which {self.unfinished} were cut off"
        return text


class _Episode(NamedTuple):
    env_index: int
    episode_return: float
    length: int
    is_unfinished: bool


def make_eval_env_factory(
    algorithm: Algorithm, env: EnvLike, env_kwargs: dict[str, Any], options: EnvOptions
) -> EnvFactory:
    """Return a factory whose envs provide the action mask that `algorithm` was trained with."""
    return EnvFactory(env, env_kwargs, algorithm.mask.name if algorithm.mask else NO_MASK, options)


class Evaluator:
    """Evaluates weights of one algorithm, from the same start states each time.

    It opens new envs for each evaluation. Without workers, only the first evaluation compiles.

    Args:
        algorithm: The algorithm that selects the actions.
        env_factory: Makes the envs.
        settings: How many episodes to run, how and where.
        training_env_count: The run's `num_envs`, which is the default if the factory takes `env_index`.
        resource_request: The resources of each worker.
        timeout: The limit for probing the env, and for each rollout.
        training_length: The mean length of the training episodes, on which the default `max_steps` depends.

    Raises:
        InputError: The env's spaces are not those of the algorithm.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        env_factory: EnvFactory,
        settings: EpisodeSettings,
        training_env_count: int | None = None,
        resource_request: ResourceRequest | None = None,
        timeout: Timeout | None = None,
        training_length: float | None = None,
    ) -> None:
        self._training_length = training_length
        self._settings = settings
        self._resource_request = resource_request or ResourceRequest()
        self._timeout = timeout
        env_properties = probe_env_on_cluster(
            env_factory, settings.workers, settings.address, self._resource_request, timeout
        )
        if not are_spaces_compatible(env_properties.spaces, algorithm.spaces):
            raise InputError(
                f"{env_factory.label} has the spaces {env_properties.spaces}, but the policy needs "
                f"{algorithm.spaces}"
            )

        default_env_count = _DEFAULT_ENV_COUNT
        if env_properties.accepts_env_index and training_env_count:
            default_env_count = training_env_count
        env_count = min(settings.num_envs or default_env_count, settings.episodes)
        rollout_steps = min(_ROLLOUT_STEPS, settings.max_steps or _ROLLOUT_STEPS)
        observation_bytes = SpaceLayout(env_properties.observation_space, "observation").row_bytes
        check_available_memory(
            env_count * rollout_steps * (2 * observation_bytes + _MIN_OTHER_FIELD_BYTES),
            f"evaluating with num_envs={env_count:,}",
            "Lower num_envs.",
        )
        epsilon = settings.epsilon
        if epsilon is None:
            epsilon = ATARI_EPSILON if env_properties.uses_ale and not settings.sample else 0.0
        is_greedy = not settings.sample
        chunk_size = env_properties.fixed_batch_size or (1 if env_count % 2 else 2)
        self._chunk_count = math.ceil(env_count / chunk_size)
        self._env_runner = make_env_runner(
            env_factory,
            env_properties.with_rescaling(algorithm.settings),
            EpsilonRandomPolicy(algorithm, epsilon, is_greedy) if epsilon else algorithm,
            chunk_size=chunk_size,
            rollout_steps=rollout_steps,
            seed=settings.seed + _SEED_OFFSET,
            greedy=is_greedy and not epsilon,
        )

    def get_step_limit(self, training_length: float | None = None) -> int:
        """Return `max_steps`, or its default for a policy whose training episodes had `training_length`."""
        training_length = training_length or self._training_length
        return self._settings.max_steps or choose_step_limit(self._env_runner.env_properties, training_length)

    def evaluate(self, weights: PyTree, training_length: float | None = None) -> Evaluation:
        """Run the episodes, and return their statistics. `training_length` overrides the constructor's."""
        episodes: list[_Episode] = []
        for _, counted_episodes in self._iterate_rollouts(weights, training_length):
            episodes += counted_episodes
        returns = np.array([episode.episode_return for episode in episodes], np.float64)
        return Evaluation(
            mean_return=float(returns.mean()),
            std_return=float(returns.std()),
            mean_length=float(np.mean([episode.length for episode in episodes])),
            episodes=len(episodes),
            unfinished=sum(episode.is_unfinished for episode in episodes),
            returns=returns.tolist(),
        )

    def iterate_episodes(self, weights: PyTree) -> Iterator[Transition]:
        """Yield the [T, ...] transitions of each episode that `evaluate` would count, without extras."""
        open_segments: dict[int, list[Transition]] = {}  # of each env's current episode
        for rollout, counted_episodes in self._iterate_rollouts(weights):
            rollout = rollout._replace(extras=())
            episode_counts = Counter(episode.env_index for episode in counted_episodes)
            for env_index in range(rollout.reward.shape[1]):
                valid_steps = np.flatnonzero(rollout.valid_mask[:, env_index])
                episode_ends = np.flatnonzero(rollout.done[valid_steps, env_index]) + 1
                *ending_steps, trailing_steps = np.split(valid_steps, episode_ends)
                segments = open_segments.get(env_index, [])
                for episode_index, steps in enumerate(ending_steps):
                    if episode_index < episode_counts[env_index]:
                        yield tree_concatenate([*segments, tree_index(rollout, (steps, env_index))])
                    segments = []
                segments.append(tree_index(rollout, (trailing_steps, env_index)))
                open_segments[env_index] = segments

    def _iterate_rollouts(
        self, weights: PyTree, training_length: float | None = None
    ) -> Iterator[tuple[Transition, list[_Episode]]]:
        """Yield each [T, B] rollout with the episodes that end in it and count, until enough have ended."""
        env_runner = self._env_runner
        quota = _EpisodeQuota(
            self._settings.episodes,
            self.get_step_limit(training_length),
            self._chunk_count * env_runner.chunk_size,
            env_runner.env_properties.agent_count,
        )
        with Pool(
            env_runner.open_chunk,
            chunks=self._chunk_count,
            workers=self._settings.workers,
            address=self._settings.address,
            resource_request=self._resource_request,
        ) as pool:
            rollouts = iterate_rollouts(pool, env_runner, to_host(weights), self._timeout)
            while not quota.is_met:
                yield quota.add_rollout(next(rollouts))


class _EpisodeQuota:
    """Assigns each env a fixed number of episodes. Counting the first to end would favor short ones."""

    def __init__(self, episode_count: int, max_steps: int, env_count: int, agent_count: int | None) -> None:
        # In a multi-agent env each agent is a column of the batch, and all must get the same number.
        columns_per_env = agent_count or 1
        episode_count = math.ceil(episode_count / columns_per_env) * columns_per_env
        self._remaining_counts = np.bincount(np.arange(episode_count) % env_count, minlength=env_count)  # [B]
        self._max_steps = max_steps
        self._is_multi_agent = bool(agent_count)
        self._tracker = EpisodeTracker(env_count)
        self._step_count = 0  # of each env
        self._last_done_steps = np.zeros(env_count, int)  # [B] `_step_count` when an episode last ended
        self._max_length = 0  # of the counted episodes

    @property
    def is_met(self) -> bool:
        return not self._remaining_counts.any()

    def add_rollout(self, rollout: Transition) -> tuple[Transition, list[_Episode]]:
        """Return the rollout, truncated where an episode reaches `max_steps`, and its episodes that count."""
        self._step_count += len(rollout.reward)
        self._last_done_steps[rollout.done.any(axis=0)] = self._step_count

        is_first_episode = ~np.logical_or.accumulate(rollout.done)  # [T, B] no episode has ended yet
        is_valid = rollout.valid_mask
        lengths = self._tracker.running_lengths + is_valid.cumsum(axis=0)  # [T, B]
        is_at_limit = is_first_episode & is_valid & (lengths == self._max_steps)
        is_unfinished = is_at_limit.any(axis=0) & (self._remaining_counts > 0)  # [B]
        self._remaining_counts[is_unfinished] = 1  # the env is not reset, so this episode is its last
        rollout = rollout._replace(truncated=rollout.truncated | is_at_limit)

        episodes = []
        for env_index, episode_return, length in zip(*self._tracker.add_rollout(rollout)):
            if self._remaining_counts[env_index]:
                self._remaining_counts[env_index] -= 1
                self._max_length = max(self._max_length, length)
                episodes.append(_Episode(env_index, episode_return, length, bool(is_unfinished[env_index])))
        if self._is_multi_agent:
            self._drop_absent_agents()
        return rollout, episodes

    def _drop_absent_agents(self) -> None:
        """Stop waiting for agents that have long been absent. A possible agent may never appear."""
        running_lengths = self._tracker.running_lengths
        timeout_steps = _ABSENT_AGENT_TIMEOUT_FACTOR * max(*running_lengths, self._max_length)
        is_absent = (running_lengths == 0) & (self._step_count - self._last_done_steps > timeout_steps)
        self._remaining_counts[is_absent] = 0
