"""`covey.record`, which writes a policy's episodes or a search's best trajectory as a Minari dataset."""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec

from covey.config.stored_config import merge_env_kwargs
from covey.config.validation import build_settings, check_known_settings
from covey.core.credentials import redact_value
from covey.core.errors import InputError, RunError
from covey.core.imports import require_extra
from covey.core.job_paths import resolve_artifact_path
from covey.core.pytree import PyTree, tree_concatenate
from covey.core.schema import from_record
from covey.core.storage import Directory
from covey.distributed import placement
from covey.distributed.cluster.connection import keep_connection_open
from covey.distributed.cluster.resources import ResourceRequest
from covey.distributed.swarm.epoch import SwarmEpochRunner
from covey.distributed.swarm.settings import EnvSwarmSettings
from covey.distributed.swarm.simulator import make_simulator, step_walkers
from covey.envs.base.action_mask import OBSERVATION_KEY
from covey.envs.base.action_transform import ActionTransform, quantize_action
from covey.envs.base.spaces import SpaceLayout
from covey.envs.base.transition import Transition
from covey.envs.datasets import minari_io
from covey.envs.datasets.columns import Column, ColumnParser
from covey.envs.factory import EnvFactory, EnvLike
from covey.envs.properties import EnvProperties
from covey.experiments.resumption import get_stored_env
from covey.inference.evaluation import (
    PolicySource,
    load_policy_and_config,
    make_evaluator,
    resolve_env_factory,
)
from covey.inference.evaluator import EpisodeSettings
from covey.inference.policy import Policy
from covey.runs.run_directory import TRAJECTORY_FILE, get_run_path, holds_search, read_config
from covey.search.search_result import Plan, Trajectory

_DEFAULT_DATASET_NAME = "episodes-v0"


@dataclass(frozen=True)
class RecordSettings(EpisodeSettings):
    """The settings of `record`."""

    out: str | None = None
    """Output directory or URL, which must be new. Default: episodes-v0 in the run directory."""


class _Recording(NamedTuple):
    """Episodes, and the env that they come from."""

    env_factory: EnvFactory
    spaces: tuple[Space, Space]  # (observation space, action space)
    episodes: Iterable[Transition]  # each [T, ...]


def record(run: PolicySource | Plan, env: EnvLike | None = None, **overrides: Any) -> str:
    """Write a policy's episodes, or a search's best trajectory, as a Minari dataset.

    Args:
        run: A run, a policy or the result of `plan`, or the path or URL of its directory or policy file.
        env: The env to record in. The default is the run's env.
        **overrides: The settings of `covey record`, and replacements for a run's user code. A search takes
            only `out`, `env_kwargs` and `quiet`.

    Returns:
        The path or URL of the dataset's directory.

    Raises:
        InputError: A setting is invalid, the output directory is not empty, or the search has no trajectory.
        RunError: The search's trajectory no longer achieves its return in the env.
    """
    settings = build_settings(RecordSettings, overrides)
    require_extra("data", "record", "minari")
    run_directory = _find_run_directory(run)
    default_path = f"{run_directory}/{_DEFAULT_DATASET_NAME}" if run_directory else _DEFAULT_DATASET_NAME
    output_directory = Directory(resolve_artifact_path(settings.out or default_path))
    if output_directory.is_file() or output_directory.list_names():
        raise InputError(
            f"{output_directory} already exists, and record never overwrites. Set `out` to a new directory."
        )
    with keep_connection_open():
        if run_directory and holds_search(run_directory):
            check_known_settings(overrides, ["out", "env_kwargs", "quiet"], "record, for a search,")
            recording = _record_search(run_directory, env, settings)
        else:
            recording = _record_policy(run, env, settings, overrides)  # type: ignore[arg-type]
        _write_dataset(output_directory, recording)
    return str(output_directory)


def _find_run_directory(run: PolicySource | Plan) -> Directory | None:
    """Return the directory of a run or a search, or None for a `Policy` or a policy file."""
    path = None if isinstance(run, Policy) else get_run_path(run)
    if not path:
        return None
    directory = Directory(path)
    return None if directory.is_file() else directory


def _record_policy(
    run: PolicySource, env: EnvLike | None, settings: RecordSettings, overrides: dict[str, Any]
) -> _Recording:
    policy, config = load_policy_and_config(run, overrides, RecordSettings, "record")
    env_factory = resolve_env_factory(run, policy, config, env, settings)
    episodes = make_evaluator(policy, config, env_factory, settings, run).iterate_episodes(policy.weights)
    observation_space, action_space = policy.algorithm.spaces
    action_mask = policy.algorithm.mask
    if action_mask and action_mask.info_key:
        # A mask from `info` was added to the policy's observation, and is not part of the env's.
        observation_space = observation_space[OBSERVATION_KEY]  # type: ignore[index]
        episodes = (_remove_action_mask(episode) for episode in episodes)
    return _Recording(env_factory, (observation_space, action_space), episodes)


def _remove_action_mask(episode: Transition) -> Transition:
    return episode._replace(obs=episode.obs[OBSERVATION_KEY], next_obs=episode.next_obs[OBSERVATION_KEY])


def _record_search(run_directory: Directory, env: EnvLike | None, settings: RecordSettings) -> _Recording:
    try:
        trajectory = from_record(Trajectory, json.loads(run_directory.read(TRAJECTORY_FILE) or b""))
    except ValueError, TypeError:
        raise InputError(f"the search in {run_directory} has no complete {TRAJECTORY_FILE}") from None
    config: dict[str, Any] = read_config(run_directory.location) or {}
    env_kwargs = merge_env_kwargs(config, settings.env_kwargs)
    env_factory = EnvFactory(env or get_stored_env(config, settings.quiet), env_kwargs)
    if not trajectory.actions:
        raise InputError(f"the search in {run_directory} has found no trajectory")
    env_properties = placement.probe_env_on_cluster(
        env_factory, worker_count=0, address=None, resource_request=ResourceRequest()
    )
    env_factory = env_properties.apply_mask_name(env_factory)
    episode = _replay_actions(env_factory, env_properties, trajectory.seed, trajectory.actions)
    episode_return = episode.reward.sum(dtype=float)
    if not np.isclose(episode_return, trajectory.episode_return, rtol=1e-4, atol=1e-4):
        raise RunError(
            f"the trajectory's return was {trajectory.episode_return} in the search, "
            f"but is {episode_return} now, so the env has changed"
        )
    episode.truncated[-1] |= not episode.terminated[-1]
    return _Recording(env_factory, env_properties.spaces, [episode])


def _replay_actions(
    env_factory: EnvFactory, env_properties: EnvProperties, seed: int, env_actions: list[Any]
) -> Transition:
    """Replay a search's actions in the simulator that the search used, and return the [T, ...] episode."""
    action_transform = ActionTransform(env_properties.action_space)
    env_action_leaves = ColumnParser(env_properties.action_space).parse_leaves(
        Column(env_actions, is_row_major=True), "actions"
    )
    action_leaves = [
        quantize_action(leaf) if leaf.dtype.kind == "f" else leaf
        for leaf in action_transform.invert_leaves(env_action_leaves)
    ]
    epoch_runner = SwarmEpochRunner(EnvSwarmSettings().make_selection(), terminate_on_life_loss=False)
    transitions = []
    with contextlib.closing(make_simulator(env_factory, env_properties.is_jax, epoch_runner)) as simulator:
        walker = simulator.reset(seed)
        for t in range(len(env_actions)):
            action = [leaf[t : t + 1] for leaf in action_leaves]
            walker, transition = step_walkers(
                simulator, walker, action, np.ones(1, bool), action_transform.layout
            )
            transitions.append(transition)
    return tree_concatenate(transitions)


def _write_dataset(output_directory: Directory, recording: _Recording) -> None:
    with tempfile.TemporaryDirectory() as staging_directory:
        minari_io.write_dataset(
            Path(staging_directory),
            Path(str(output_directory)).name,
            recording.spaces,
            _convert_to_minari_episodes(recording),
            _get_env_spec(recording.env_factory),
        )
        # The JSON metadata is copied last, so that a directory that has it is complete.
        for path in sorted(
            Path(staging_directory, "data").iterdir(), key=lambda path: path.suffix == ".json"
        ):
            output_directory.copy_from(path, f"data/{path.name}")


def _get_env_spec(env_factory: EnvFactory) -> EnvSpec | None:
    """Return a spec from which Gymnasium alone makes the same env, if there is one."""
    if not isinstance(env_factory.env, str) or env_factory.is_atari_id:
        return None
    spec = gymnasium.registry.get(env_factory.env)
    if spec is None or not isinstance(spec.entry_point, str):
        return None
    kwargs = redact_value(spec.kwargs | dict(env_factory.kwargs))
    max_episode_steps = kwargs.pop("max_episode_steps", spec.max_episode_steps)
    return dataclasses.replace(spec, kwargs=kwargs, max_episode_steps=max_episode_steps)


def _convert_to_minari_episodes(recording: _Recording) -> Iterator[dict[str, PyTree]]:
    """Yield each episode as the fields of Minari's `EpisodeBuffer`, with T + 1 observations."""
    observation_space, action_space = recording.spaces
    layout = SpaceLayout(observation_space, "observation")
    action_transform = ActionTransform(action_space)
    for episode in recording.episodes:
        leaves = zip(layout.leaves, layout.flatten(episode.obs), layout.flatten(episode.next_obs))
        observations = [leaf.decode(np.concatenate([obs[:1], next_obs])) for leaf, obs, next_obs in leaves]
        yield {
            "observations": layout.unflatten(observations),
            "actions": action_transform(episode.action),
            "rewards": episode.reward,
            "terminations": episode.terminated,
            "truncations": episode.truncated,
        }
