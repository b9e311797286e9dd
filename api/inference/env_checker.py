"""`covey.check`: testing an env with random actions before training on it."""

import time
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box

from covey.config.settings import get_setting_names
from covey.config.validation import build_settings, check_known_settings
from covey.core.errors import EnvError
from covey.core.pytree import PyTree
from covey.core.setting_types import NonNegativeInt, PositiveFloat, PositiveInt
from covey.distributed.rollout.episode_stats import CompletedEpisodes, EpisodeTracker
from covey.distributed.rollout.rollout_tasks import iterate_rollouts, make_env_runner
from covey.distributed.workers.pool import Pool
from covey.envs import probing
from covey.envs.base.action_mask import NO_MASK, make_action_mask
from covey.envs.base.rescaling import keep_precision
from covey.envs.base.spaces import SpaceLayout
from covey.envs.base.transition import Transition
from covey.envs.factory import EnvFactory, EnvLike
from covey.envs.properties import EnvProperties
from covey.envs.restore_probe import probe_restore
from covey.envs.seed_check import find_ignored_seeds
from covey.envs.state.batch_snapshot import format_labels
from covey.envs.state.snapshot import RestoreMethod
from covey.learners import Decision, PolicyInterface
from covey.learners.networks.distributions import ActionDistribution
from covey.learners.networks.settings import MaskSettings

_JAX_ENV_COUNT = 64
_MAX_ROLLOUT_STEPS = 50
_MIN_ROLLOUT_COUNT = 3
_RESTORE_DESCRIPTIONS = {
    RestoreMethod.STATE: "yes, through its state",
    RestoreMethod.REPLAY: "yes, by replaying the current episode",
}
_STATE_METHODS_HINT = "Keep its state in attributes, or give it get_state() and set_state(state) methods"
_NOT_REPEATABLE = "no; draw only from self.np_random, and call super().reset(seed=seed) first in reset"
_IDENTICAL_STARTS = (
    "every episode has the same first observation; a JAX env must sample its start from the key"
)


@dataclass(frozen=True)
class CheckSettings(MaskSettings):
    """The settings of `covey.check`."""

    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the env."""
    episodes: PositiveInt = 3
    """Number of episodes that each copy of the env should finish."""
    seconds: PositiveFloat = 3.0
    """Time limit for those episodes, in seconds. The whole check takes about six times as long."""
    seed: NonNegativeInt = 0
    """Random seed of the start states and the actions."""


@dataclass
class CheckReport:
    """What `covey.check` found. It prints as a table. A value that could not be measured is None.

    Attributes:
        env: The env's name.
        properties: Its spaces, action mask and other probed properties.
        episodes: The number of episodes that ended under random actions.
        mean_return: The mean return of those episodes.
        mean_length: Their mean length, in env steps.
        steps_per_second: The env's throughput.
        repeatable: Whether the same seed and actions give the same steps.
        restore_method: How a run would restore the env from a snapshot.
        inexact_because: Why a run would not be exact after such a restore, or None if it would be.
        warnings: Findings that would not stop a run.
        problems: Errors that would stop a run.
    """

    env: str
    properties: EnvProperties | None = None
    episodes: int = 0
    mean_return: float | None = None
    mean_length: float | None = None
    steps_per_second: float | None = None
    repeatable: bool | None = None
    restore_method: RestoreMethod | None = None
    inexact_because: str | None = None
    warnings: list[str] = field(default_factory=list)
    problems: list[EnvError] = field(default_factory=list)

    def __str__(self) -> str:
        rows = [("env", self.env)]
        if self.properties:
            rows.append(("observations", str(self.properties.observation_space)))
            rows.append(("actions", str(self.properties.action_space)))
            if self.properties.mask_name != NO_MASK:
                rows.append(("action mask", self.properties.mask_name))
            if self.properties.agent_count:
                rows.append(("agents", str(self.properties.agent_count)))
        if self.episodes:
            averages = f"return {self.mean_return:,.4g} and length {self.mean_length:,.0f} on average"
            rows.append(("episodes", f"{self.episodes} with random actions, {averages}"))
        if self.steps_per_second:
            rows.append(("speed", f"{self.steps_per_second:,.0f} steps/s"))
        if self.restore_method:
            rows.append(("repeatable", "yes" if self.repeatable else _NOT_REPEATABLE))
            if self.inexact_because:
                rows.append(("restorable", f"no; {self.inexact_because}. {_STATE_METHODS_HINT}"))
            else:
                rows.append(("restorable", _RESTORE_DESCRIPTIONS[self.restore_method]))
        rows += [("warning", warning) for warning in self.warnings]
        rows += [("problem", str(problem)) for problem in self.problems]
        if not self.problems:
            rows.append(("problems", "none"))
        return "\n".join(f"{label:13}{' '.join(text.split())}" for label, text in rows)


def check(env: EnvLike, **settings: Any) -> CheckReport:
    """Test an env with random actions, as training would step it.

    Args:
        env: A Gymnasium id, a name such as `jax/CartPole` or `file.py:name`, or a callable that makes the
            env.
        **settings: The settings of `covey check`: `env_kwargs`, `action_mask`, `episodes`, `seconds`, `seed`.

    Returns:
        A printable report of the env's spaces and speed, and of whether it is repeatable and can be
        restored. An error of the env is not raised, but listed in the report's `problems`.

    Raises:
        InputError: A setting is invalid, or the env cannot be found or has unsupported spaces.
    """
    check_known_settings(settings, get_setting_names(CheckSettings), "check")
    check_settings = build_settings(CheckSettings, settings)
    env_factory = EnvFactory(env, check_settings.env_kwargs, check_settings.action_mask)
    report = CheckReport(env_factory.label)
    try:
        env_properties = probing.probe_env(env_factory)
        report.properties = env_properties
        env_factory = env_properties.apply_mask_name(env_factory)
        step_count = _run_random_episodes(env_factory, env_properties, check_settings, report)
        if env_properties.is_jax:  # it consists of pure functions of an explicit state
            report.repeatable = True
            report.restore_method = RestoreMethod.STATE
        else:
            _check_python_env(env_factory, env_properties, check_settings.seed, step_count, report)
        for name, quantity in env_properties.normalizers:
            report.warnings.append(f"Covey takes over from {name}, which normalizes the {quantity}")
        for leaf in env_properties.omitted_leaves:
            report.warnings.append(f"the policy will not read {leaf.path}, a {leaf.space_type} space")
    except EnvError as error:
        report.problems.append(error)
    return report


def _check_python_env(
    env_factory: EnvFactory, env_properties: EnvProperties, seed: int, step_count: int, report: CheckReport
) -> None:
    """Measure the env's speed, test its seeding, and restore it as a recovery does."""
    chunk_spec = env_properties.make_probe_chunk_spec(seed)
    report.steps_per_second = probing.measure_steps_per_second(env_factory, chunk_spec, step_count)
    report.repeatable = probing.is_repeatable(env_factory, chunk_spec, step_count)
    verdict = probe_restore(env_factory, env_properties, chunk_spec)
    report.restore_method = verdict.method
    report.inexact_because = verdict.failure.reason if verdict.failure else None
    if verdict.shared_labels:
        report.warnings.append(
            f"the env changes {format_labels(verdict.shared_labels)}, which all envs of a process share. "
            "Results may depend on the number of workers, and a recovery on another number is not exact"
        )
    if warning := find_ignored_seeds(env_factory, env_properties, seed, step_count):
        report.warnings.append(warning)


class _RandomPolicy(PolicyInterface):
    """Samples legal actions from the distribution of a network whose outputs are all zero."""

    def __init__(self, env_properties: EnvProperties) -> None:
        self._distribution = ActionDistribution(env_properties.action_space)
        self._mask = make_action_mask(env_properties.mask_name, *env_properties.spaces)

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> PyTree:
        return self._distribution.noise(key, shape)

    def act(self, weights: PyTree, obs: PyTree, noise: PyTree, carry: PyTree) -> Decision:
        row_count = len(jax.tree.leaves(obs)[0])
        zeros = np.zeros((row_count, self._distribution.size), np.float32)
        legal_actions = self._mask.get_legal_actions(obs) if self._mask else None
        outputs = self._distribution.apply_mask(zeros, legal_actions)
        return Decision(self._distribution.sample(outputs, self._distribution.init(log_std=-0.5), noise))


def _run_random_episodes(
    env_factory: EnvFactory, env_properties: EnvProperties, settings: CheckSettings, report: CheckReport
) -> int:
    """Collect rollouts as training does, and fill in `report`. Return the number of steps of each env."""
    env_count = _JAX_ENV_COUNT if env_properties.is_jax else env_properties.make_probe_chunk_spec().size
    # A rollout of a slow env is shortened to a quarter of the time limit.
    max_steps_within_time_limit = settings.seconds / 4 / env_count / (env_properties.step_seconds or 1e-9)
    rollout_steps = int(np.clip(max_steps_within_time_limit, 1, _MAX_ROLLOUT_STEPS))
    if not env_properties.is_jax:
        observation_space = keep_precision(env_properties.observation_space)
        env_properties = env_properties._replace(observation_space=observation_space)
    env_runner = make_env_runner(
        env_factory,
        env_properties,
        _RandomPolicy(env_properties),
        chunk_size=env_count,
        rollout_steps=rollout_steps,
        seed=settings.seed,
    )
    tracker = EpisodeTracker(env_count)
    episode_counts = np.zeros(env_count, int)
    completed_episodes: list[CompletedEpisodes] = []
    rollout_seconds: list[float] = []  # the first may include compilation, so the time limit excludes it
    bound_warnings: dict[str, str] = {}  # the first for each observation leaf
    has_identical_starts = False

    with Pool(env_runner.open_chunk, chunks=1) as pool:
        rollouts = iterate_rollouts(pool, env_runner, ())
        while len(rollout_seconds) < _MIN_ROLLOUT_COUNT or (
            episode_counts.min() < settings.episodes and sum(rollout_seconds[1:]) < settings.seconds
        ):
            start_time = time.perf_counter()
            rollout = next(rollouts)
            episodes = tracker.add_rollout(rollout)
            completed_episodes.append(episodes)
            np.add.at(episode_counts, episodes.env_indices, 1)
            if env_properties.is_jax and not rollout_seconds:
                has_identical_starts = _has_identical_starts(rollout)
            bound_warnings = _find_bound_violations(env_runner.observation_layout, rollout) | bound_warnings
            rollout_seconds.append(time.perf_counter() - start_time)

    step_count = rollout_steps * len(rollout_seconds)
    returns = np.concatenate([episodes.returns for episodes in completed_episodes])
    lengths = np.concatenate([episodes.lengths for episodes in completed_episodes])
    report.episodes = len(returns)
    report.steps_per_second = env_count * rollout_steps / min(rollout_seconds)
    report.warnings = list(bound_warnings.values())
    if has_identical_starts:
        report.warnings.append(_IDENTICAL_STARTS)
    if report.episodes:
        report.mean_return = float(returns.mean())
        report.mean_length = float(lengths.mean())
    else:
        report.warnings.append(f"no episode ended in {step_count:,} steps; the env may need a time limit")
    return step_count


def _has_identical_starts(rollout: Transition) -> bool:
    """Return whether all envs have the same observation at the first step of a [T, B] rollout."""
    return all((leaf[0] == leaf[0, 0]).all() for leaf in jax.tree.leaves(rollout.obs))


def _find_bound_violations(layout: SpaceLayout, rollout: Transition) -> dict[str, str]:
    """Return a warning for each observation leaf that left the bounds of its `Box`, by the leaf's name."""
    warnings = {}
    for leaf, values in zip(layout.leaves, layout.flatten(rollout.next_obs)):
        if not isinstance(leaf.space, Box):
            continue
        is_float = np.issubdtype(leaf.space.dtype, np.floating)
        rounded = values.astype(leaf.space.dtype) if is_float else values  # as the bounds are
        violations = values[(rounded < leaf.space.low) | (rounded > leaf.space.high)]
        if violations.size:
            warnings[leaf.name] = f"{leaf.name} reached {violations[0]:g}, outside the bounds of its space"
    return warnings
