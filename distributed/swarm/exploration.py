"""Swarm exploration during training: odd-numbered chunks search, and their steps become training data."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from covey.core import serialization
from covey.core.compilation import jit
from covey.core.errors import EnvError
from covey.core.pytree import PyTree, flatten_with_paths, to_host, tree_concatenate, tree_index, tree_where
from covey.core.schema import from_record, storage_keys, to_record
from covey.core.setting_types import PositiveInt, StoredDefault, UnitInterval
from covey.distributed.rollout.env_runner import EnvRunner
from covey.distributed.rollout.jax_env_runner import JaxEnvRunner
from covey.distributed.rollout.python_env_runner import PythonEnvRunner
from covey.distributed.swarm.distances import balanced_distance, euclidean_distance
from covey.distributed.swarm.epoch import SwarmEpochRunner, Walkers, replicate_walker, sample_epochs
from covey.distributed.swarm.python_simulator import PythonSimulator
from covey.distributed.swarm.restorability import check_restorable
from covey.distributed.swarm.search_tree import ROOT_NODE, SearchTree
from covey.distributed.swarm.settings import EnvSwarmSettings
from covey.distributed.swarm.simulator import make_simulator, step_walkers
from covey.envs.base.seeding import Stream, derive_key_data, wrap_key_data
from covey.envs.base.transition import Transition
from covey.envs.factory import EnvFactory
from covey.envs.properties import EnvProperties
from covey.envs.state.batch_snapshot import format_labels
from covey.envs.state.snapshot import RestoreFailure
from covey.envs.vector.chunk_spec import ChunkSpec
from covey.learners.algorithm import PolicyInterface


@dataclass(frozen=True)
class SwarmExplorationSettings(EnvSwarmSettings):
    """The settings of swarm exploration."""

    walkers: PositiveInt = 8
    """Population size: the number of walkers in each searching chunk's swarm."""
    explore: Literal["policy", "swarm"] = "policy"
    """Exploration method: with swarm, half of the chunks run a search and not the policy. For dqn and sac."""
    guidance: UnitInterval = 0.5
    """Probability that a walker takes the policy's action instead of a random one."""
    search_depth: PositiveInt = 1000
    """Maximum search depth in env steps. A search ends earlier if all of its walkers die."""
    guidance_noise: Annotated[UnitInterval, StoredDefault(0.0)] = 1.0
    """Uniform noise on the policy's continuous actions in a search, where 1 is half of their range."""


@storage_keys("walkers", "nodes", "tree", "env", epoch_count="epochs", pending_transitions="waiting")
@dataclass(frozen=True)
class _SearchChunkSnapshot:
    epoch_count: int
    pending_transitions: list[dict[str, Any]]  # each by leaf path
    walkers: list[dict[str, Any]]  # the initial walker and the current walkers, each by leaf path
    nodes: np.ndarray  # [N]
    tree: dict[str, Any]
    env: dict[str, Any] | None = None  # of a Python env; absent in format 1


class SearchChunk:
    """A chunk that runs one search after another, each from a new reset, and records all of their steps.

    At the end of a search it also records the best path again, as one contiguous segment. Every env step is a
    separate transition, so an edge of several steps needs no special discount.
    """

    # The state of the current search.
    _initial_walker: Walkers
    _walkers: Walkers
    _nodes: np.ndarray  # [N] each walker's node
    _tree: SearchTree

    def __init__(self, runner: SwarmExplorationRunner, chunk_spec: ChunkSpec) -> None:
        self.runner = runner
        self._chunk_spec = chunk_spec
        self._settings = runner.swarm_settings
        is_adaptive = getattr(getattr(runner.policy, "settings", None), "adaptive_inputs", True)
        selection = self._settings.make_selection(balanced_distance if is_adaptive else euclidean_distance)
        self._epoch_runner = SwarmEpochRunner(selection, self._settings.mind_lives)
        self._simulator = make_simulator(
            runner.env_factory,
            runner.env_properties.is_jax,
            self._epoch_runner,
            chunk_spec.first_env_index,
            runner.env_properties.observation_space,
        )
        self._epoch_count = 0  # over all searches; it indexes the random streams
        self._pending_transitions: list[Transition] = []  # [rows, ...] each, not yet part of a rollout
        self._start_search()
        if isinstance(self._simulator, PythonSimulator):
            self._state_tracker = self._simulator.make_state_tracker()

    def collect_rollout(self, weights: PyTree) -> Transition:
        """Return a [T, B, ...] rollout. Segments follow each other down its columns, ended by `truncated`."""
        column_count = self.runner.chunk_size
        rollout_steps = self.runner.rollout_steps
        row_count = column_count * rollout_steps
        while sum(len(transitions.reward) for transitions in self._pending_transitions) < row_count:
            self._run_epoch(to_host(weights))

        if len(self._pending_transitions) > 1:
            transitions = tree_concatenate(self._pending_transitions)
        else:
            (transitions,) = self._pending_transitions
        self._pending_transitions = [tree_index(transitions, slice(row_count, None))]
        rollout = tree_index(transitions, np.arange(row_count).reshape(column_count, rollout_steps).T)

        # A simulator does not report `info`, so the logged fields are NaN.
        shape = (rollout_steps, column_count)
        info = {key: np.full(shape, np.nan, np.float32) for key in self.runner.info_keys}
        return rollout._replace(info=info if info else ())

    def snapshot(self) -> dict[str, Any]:
        """Return the chunk's state as plain data."""
        simulator = self._simulator
        snapshot = _SearchChunkSnapshot(
            epoch_count=self._epoch_count,
            pending_transitions=[
                flatten_with_paths(transitions) for transitions in self._pending_transitions
            ],
            walkers=[_to_stored_leaves(self._initial_walker), _to_stored_leaves(self._walkers)],
            nodes=self._nodes,
            tree=self._tree.snapshot(),
            env=simulator.snapshot_env(self._state_tracker)
            if isinstance(simulator, PythonSimulator)
            else None,
        )
        return to_record(snapshot)

    def restore(self, record: dict[str, Any] | None) -> RestoreFailure | None:
        """Return to the state of a snapshot, or do nothing if it is None."""
        if record is None:
            return None
        snapshot = from_record(_SearchChunkSnapshot, record)
        self._epoch_count = snapshot.epoch_count
        self._nodes = snapshot.nodes
        stored_initial_walker, stored_walkers = snapshot.walkers
        self._initial_walker = _from_stored_leaves(self._initial_walker, stored_initial_walker)
        self._walkers = _from_stored_leaves(self._initial_walker, stored_walkers)

        obs = self._initial_walker.obs
        action_layout = self.runner.action_transform.layout
        action = action_layout.unflatten(action_layout.make_zeros())
        scalar = np.zeros(())
        template = Transition(obs, action, reward=scalar, terminated=scalar, truncated=scalar, next_obs=obs)
        self._pending_transitions = [
            _from_stored_leaves(template, leaves) for leaves in snapshot.pending_transitions
        ]
        self._tree.restore(snapshot.tree)
        if snapshot.env is None or not isinstance(self._simulator, PythonSimulator):
            return None
        if labels := self._simulator.restore_env(self._state_tracker, snapshot.env):
            return RestoreFailure(f"a snapshot could not restore {format_labels(set(labels))}", False)
        return None

    def reset_episodes(self, step_count: int) -> None:
        """Start a new search, with the random streams advanced by `step_count`."""
        self._epoch_count += step_count
        self._pending_transitions = []
        self._start_search()

    def close(self) -> None:
        """Close the env."""
        self._simulator.close()

    def _derive_key_data(self, stream: Stream) -> np.ndarray:
        chunk_spec = self._chunk_spec
        return derive_key_data(chunk_spec.seed, stream, chunk_spec.chunk_index, self._epoch_count)

    def _start_search(self) -> None:
        reset_seed = int(self._derive_key_data(Stream.ENVS)[0] >> 1)  # fits a signed 32-bit integer
        self._initial_walker = self._simulator.reset(reset_seed)
        self._tree = SearchTree()
        self._walkers = replicate_walker(self._initial_walker, self._settings.walkers)
        self._nodes = np.full(self._settings.walkers, ROOT_NODE)

    def _run_epoch(self, weights: PyTree) -> None:
        key_data = self._derive_key_data(Stream.SWARM)
        rng = np.random.default_rng(key_data)
        samples = sample_epochs(rng, self._settings, self.runner.action_transform, epoch_count=1)
        action = self.runner.mix_policy_actions(weights, self._walkers.obs, samples.action, key_data)
        samples = samples._replace(action=to_host(action))

        self._walkers, edges = self._epoch_runner.run_epochs(self._move, self._walkers, samples)
        self._nodes = self._tree.add_epochs(self._nodes, samples.action, edges)
        self._epoch_count += 1
        if self._tree.needs_pruning:
            self._tree.prune(self._nodes)

        if not self._walkers.alive.any() or self._walkers.step_count.min() >= self._settings.search_depth:
            best = self._tree.best
            best_actions = [leaf[:, None] for leaf in self._tree.get_path(best.node).expand_repeats()]
            walker = self._step_and_record(self._initial_walker, best_actions, np.array([best.step_count]))
            replayed_return = walker.episode_return.item()
            if isinstance(self._simulator, PythonSimulator) and not np.isclose(
                replayed_return, best.episode_return, rtol=1e-9, atol=0
            ):
                raise EnvError(
                    f"a path had the return {best.episode_return} in the search, but {replayed_return} when "
                    "replayed. With explore='swarm', get_state must cover the env and its wrappers."
                )
            self._start_search()

    def _move(self, walkers: Walkers, action: list[np.ndarray], repeat: np.ndarray) -> Walkers:
        actions = [leaf[None].repeat(repeat.max(), axis=0) for leaf in action]
        return self._step_and_record(walkers, actions, repeat)

    def _step_and_record(self, walkers: Walkers, actions: list[np.ndarray], lengths: np.ndarray) -> Walkers:
        """Take the first [N] `lengths` of the [T, N, ...] `actions`, and record one segment per walker."""
        action_layout = self.runner.action_transform.layout
        episode_return = walkers.episode_return
        transitions = []
        active_masks = []
        for t in range(lengths.max()):
            is_active = walkers.alive & (t < lengths)
            walkers, transition = step_walkers(
                self._simulator,
                walkers._replace(episode_return=episode_return),
                tree_index(actions, t),
                is_active,
                action_layout,
            )
            episode_return = episode_return + transition.reward
            transitions.append(transition._replace(reward=transition.reward.astype(np.float32)))
            active_masks.append(is_active)

        was_active = np.transpose(active_masks)  # [N, T]
        segments = jax.tree.map(lambda *leaves: np.stack(leaves, axis=1)[was_active], *transitions)
        segment_ends = was_active.sum(axis=1).cumsum() - 1
        segments.truncated[segment_ends] = True
        self._pending_transitions.append(segments)
        return walkers._replace(episode_return=episode_return)


@dataclass(frozen=True)
class SwarmExplorationRunner(EnvRunner):
    """A mixin for an env runner. Chunks with an odd index search, and the others run the policy as usual."""

    swarm_settings: SwarmExplorationSettings = SwarmExplorationSettings()

    def get_policy_env_mask(self, env_indices: np.ndarray) -> np.ndarray:
        return (self.first_chunk + env_indices // self.chunk_size) % 2 == 0

    def open_chunk(self, index: int, restoring: bool = False) -> Any:
        if self.get_policy_env_mask(np.array(index * self.chunk_size)):
            return super().open_chunk(index, restoring)  # type: ignore[safe-super]
        return SearchChunk(self, self.get_chunk_spec(index))

    def collect_rollouts(self, chunks: list[Any], weights: PyTree) -> list[Transition]:
        policy_chunks = [chunk for chunk in chunks if not isinstance(chunk, SearchChunk)]
        policy_rollouts = []
        if policy_chunks:
            policy_rollouts = super().collect_rollouts(policy_chunks, weights)  # type: ignore[safe-super]
        remaining_rollouts = iter(policy_rollouts)
        return [
            chunk.collect_rollout(weights) if isinstance(chunk, SearchChunk) else next(remaining_rollouts)
            for chunk in chunks
        ]

    @functools.cached_property
    def mix_policy_actions(self) -> Callable[..., list[jax.Array]]:
        """A compiled function that replaces some of the [1, N, ...] random actions by the policy's."""

        def mix_actions(
            weights: PyTree, obs: PyTree, random_action: list[jax.Array], key_data: jax.Array
        ) -> list[jax.Array]:
            settings = self.swarm_settings
            noise_key, choice_key = jax.random.split(wrap_key_data(key_data))
            noise = self.policy.noise(noise_key, (settings.walkers,))
            carry = self.policy.initial_carry(np.arange(settings.walkers))
            decision = self.policy.act(weights, obs, noise, carry)
            policy_action = self.action_transform.layout.flatten(decision.action)
            random_action = tree_index(random_action, 0)
            policy_action = [
                _add_action_noise(leaf, random_leaf, settings.guidance_noise)
                for leaf, random_leaf in zip(policy_action, random_action)
            ]
            is_guided = jax.random.bernoulli(choice_key, settings.guidance, (settings.walkers,))
            action = tree_where(is_guided, policy_action, random_action)
            return tree_index(action, np.newaxis)

        return jit(mix_actions, on_cpu=True)


class PythonSwarmExplorationRunner(SwarmExplorationRunner, PythonEnvRunner):
    """Swarm exploration in a Python env."""


class JaxSwarmExplorationRunner(SwarmExplorationRunner, JaxEnvRunner):
    """Swarm exploration in a JAX env."""


def make_exploration_runner(
    env_factory: EnvFactory,
    env_properties: EnvProperties,
    policy: PolicyInterface,
    swarm_settings: SwarmExplorationSettings,
    **runner_fields: Any,
) -> SwarmExplorationRunner:
    """Create the exploration runner for an env. `runner_fields` are the other fields of `EnvRunner`."""
    runner_class = JaxSwarmExplorationRunner if env_properties.is_jax else PythonSwarmExplorationRunner
    return runner_class(env_factory, env_properties, policy, swarm_settings=swarm_settings, **runner_fields)


def check_explorable(env_factory: EnvFactory) -> None:
    """Check that a Python env can be searched, and that its state can go into a checkpoint without pickle."""
    check_restorable(env_factory, serialization.dumps, serialization.loads)


def _add_action_noise(action: jax.Array, random_action: jax.Array, noise_scale: float) -> jax.Array:
    """Widen a policy's continuous action leaf by a multiple of a uniformly random one.

    Before a sparse reward is found, a policy learns only to avoid any action cost. Without noise, its walkers
    would have the highest returns, and the whole swarm would clone them and stop moving.
    """
    if not noise_scale or action.dtype.kind != "f":
        return action
    limit = jnp.maximum(jnp.abs(action), 1)  # an unbounded action may lie outside [-1, 1]
    return (action + noise_scale * random_action).clip(-limit, limit)


def _to_stored_leaves(tree: PyTree) -> dict[str, Any]:
    """Flatten `tree` by path. The object array that holds a Python env's states becomes a list."""
    return {
        path: list(leaf) if leaf.dtype.hasobject else leaf for path, leaf in flatten_with_paths(tree).items()
    }


def _from_stored_leaves(template: PyTree, leaves_by_path: dict[str, Any]) -> PyTree:
    """Invert `_to_stored_leaves`. Only the structure of `template` is used."""
    leaves = []
    for path in flatten_with_paths(template):
        leaf = leaves_by_path[path]
        leaves.append(np.fromiter(leaf, object) if isinstance(leaf, list) else leaf)
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
