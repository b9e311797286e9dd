"""The simulator for a Python env, which restores a single env to each walker's state in turn."""

import contextlib
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np

from covey.core.errors import InputError
from covey.core.pytree import PyTree
from covey.core.schema import from_record, storage_keys, to_record
from covey.core.working_directory import preserve_working_directory
from covey.distributed.swarm.epoch import Edges, EpochSamples, SwarmEpochRunner, Walkers
from covey.envs.adapters import atari
from covey.envs.base import validation
from covey.envs.base.action_transform import ActionTransform
from covey.envs.base.multi_agent import is_multi_agent
from covey.envs.base.rescaling import keep_precision
from covey.envs.base.seeding import preserve_global_rng
from covey.envs.base.spaces import SpaceLayout
from covey.envs.base.unsupported_leaves import remove_unsupported_leaves
from covey.envs.factory import EnvFactory
from covey.envs.instantiation import make_standalone_env
from covey.envs.state.batch_snapshot import find_uncovered_labels
from covey.envs.state.state_accessors import EnvStateAccessor, can_save_state, find_user_state_methods
from covey.envs.state.state_tracker import StateTracker
from covey.envs.vector.env_calls import require_scalar_reward, reset_env, wrap_env_errors

STATE_METHODS_HINT = (
    "Add get_state() and set_state(state) methods, to the env or to a wrapper, that cover the complete state "
    "of the env and its wrappers. The env must draw random numbers only from self.np_random."
)


class _RepeatOutcome(NamedTuple):
    """The outcome of a sequence of env steps."""

    obs: PyTree
    episode_return: float
    duration: int  # env steps taken
    terminated: bool
    truncated: bool
    lives: int


@storage_keys("reset_seed", "walker_state", "saved_state")
class _EnvSnapshot(NamedTuple):
    reset_seed: int | None
    walker_state: Any  # in the form in which a walker holds it
    saved_state: dict[str, Any]  # from `StateTracker.save`


class PythonSimulator:
    """A `Simulator` for a single-agent Gymnasium env that can save and restore its state.

    A walker's `state` is the plain tuple (env state, lives, seed of the reset), and is stored by position.
    """

    def __init__(
        self,
        env_factory: EnvFactory,
        epoch_runner: SwarmEpochRunner,
        env: Any,
        stored_space: gymnasium.Space | None = None,
    ) -> None:
        self._env_factory = env_factory
        self._epoch_runner = epoch_runner
        self._env = env
        self._state_accessor = EnvStateAccessor(env)
        if stored_space is None:
            observation_space, _ = remove_unsupported_leaves(env.observation_space)
            stored_space = keep_precision(observation_space)
        self._observation_layout = SpaceLayout(stored_space, "observation")
        self.action_transform = ActionTransform(env.action_space)
        self._reset_seed: int | None = None

    def reset(self, seed: int) -> Walkers:
        layout = self._observation_layout
        state = np.empty(1, object)
        with self._guard_env_calls("in reset"):
            obs, info = reset_env(self._env, seed)
            self._reset_seed = seed
            state[0] = (self._save_state(), int(info.get("lives", 0)), seed)
            obs_leaves = [np.array([leaf.extract_checked(obs)], leaf.dtype) for leaf in layout.leaves]
        return Walkers(
            state=state,
            obs=layout.unflatten(obs_leaves),
            episode_return=np.zeros(1),
            step_count=np.zeros(1, np.int64),
            terminated=np.zeros(1, bool),
            truncated=np.zeros(1, bool),
            alive=np.ones(1, bool),
        )

    def move(
        self, walkers: Walkers, action_leaves: list[np.ndarray], repeat: np.ndarray, restore: bool = True
    ) -> Walkers:
        """Run `Simulator.move`. Without `restore`, the env continues from its current state."""
        _, _, seed = walkers.state[0]
        if seed != self._reset_seed:
            self.reset(seed)  # so that a saved state need not include what the reset fixes for an episode
        moved = jax.tree.map(np.copy, walkers)
        obs_buffers = list(zip(self._observation_layout.leaves, self._observation_layout.flatten(moved.obs)))
        with self._guard_env_calls("in the search"):
            env_action = self.action_transform.transform_leaves(action_leaves)
            for row, actions in self._iterate_action_sequences(env_action, repeat):
                env_state, lives, _ = walkers.state[row]
                if restore:
                    self._restore_state(env_state)
                outcome = self._step_actions(actions, walkers.episode_return[row].item(), lives)
                moved.state[row] = (self._save_state(), outcome.lives, seed)
                moved.episode_return[row] = outcome.episode_return
                moved.terminated[row] = outcome.terminated
                moved.truncated[row] = outcome.truncated
                moved.alive[row] = not (outcome.terminated or outcome.truncated or outcome.lives < lives)
                moved.step_count[row] += outcome.duration
                for leaf, buffer in obs_buffers:
                    buffer[row] = leaf.extract_checked(outcome.obs)
        self._check_finite(moved)
        return moved

    def run_epochs(self, walkers: Walkers, samples: EpochSamples) -> tuple[Walkers, Edges]:
        return self._epoch_runner.run_epochs(self.move, walkers, samples)

    def compute_replayed_return(self, seed: int, action_leaves: list[np.ndarray]) -> float:
        """Compute the return of a sequence of actions in a new env whose state is never restored.

        Args:
            seed: The seed of the reset.
            action_leaves: [T, ...] leaves, in the env's representation.
        """
        self.close()
        self._env = make_standalone_env(self._env_factory)
        self._state_accessor = EnvStateAccessor(self._env)
        self.reset(seed)
        with self._guard_env_calls("in the replay of the best path"):
            # Even for an `AtariSimulator`, step through Gymnasium, and continue after the loss of a life.
            action_rows = self.action_transform.layout.iterate_rows(action_leaves)
            return PythonSimulator._step_actions(
                self, action_rows, episode_return=0.0, lives=-sys.maxsize
            ).episode_return

    def make_state_tracker(self) -> StateTracker:
        """Return a tracker of all the env's data, including what is not part of a walker's state."""
        return StateTracker([self._env], self._env_factory.load_constructor())

    def snapshot_env(self, tracker: StateTracker) -> dict[str, Any]:
        """Return the env's present state, which outlives the walkers, as plain data."""
        with self._guard_env_calls("in get_state"):
            return to_record(_EnvSnapshot(self._reset_seed, self._save_state(), tracker.save()))

    def restore_env(self, tracker: StateTracker, record: dict[str, Any]) -> list[str]:
        """Restore the result of `snapshot_env`. Return the labels of the state that may still differ."""
        snapshot = from_record(_EnvSnapshot, record)
        initial_graph = tracker.read_graph()
        if snapshot.reset_seed is not None:
            self.reset(snapshot.reset_seed)
        with self._guard_env_calls("while being restored"):
            self._restore_state(snapshot.walker_state)
            labels = tracker.restore(snapshot.saved_state, initial_graph, include_shared=False)
        return labels + find_uncovered_labels(tracker.read_graph(), [self._env])

    def close(self) -> None:
        self._env.close()

    def _save_state(self) -> Any:
        return self._state_accessor.get_state()

    def _restore_state(self, state: Any) -> None:
        self._state_accessor.set_state(state)

    def _iterate_action_sequences(
        self, env_action: list[np.ndarray], repeat: np.ndarray
    ) -> Iterator[tuple[int, list[PyTree]]]:
        """Yield the row of each walker that moves, and its action for each step."""
        # Each step gets its own copy, because an env may modify its action in place.
        repeated_leaves = [leaf.repeat(repeat, axis=0) for leaf in env_action]
        actions = self.action_transform.layout.iterate_rows(repeated_leaves)
        for row, count in enumerate(repeat.tolist()):
            if count:
                yield row, list(itertools.islice(actions, count))

    def _step_actions(self, actions: Iterable[PyTree], episode_return: float, lives: int) -> _RepeatOutcome:
        """Step the env until the actions run out, the episode ends, or fewer than `lives` lives remain."""
        duration = 0
        for action in actions:
            obs, reward, terminated, truncated, info = self._env.step(action)
            # One reward at a time, so that the sum rounds exactly as in a replay.
            episode_return += float(require_scalar_reward(reward))
            duration += 1
            if terminated or truncated or info.get("lives", lives) < lives:
                break
        return _RepeatOutcome(
            obs, episode_return, duration, terminated, truncated, int(info.get("lives", lives))
        )

    @contextlib.contextmanager
    def _guard_env_calls(self, phase: str) -> Iterator[None]:
        with (
            preserve_global_rng(),
            preserve_working_directory(),
            wrap_env_errors(self._env_factory.label, phase),
        ):
            yield

    def _check_finite(self, walkers: Walkers) -> None:
        def format_location(t: int, row: int) -> str:
            return f"{self._env_factory.label}, at or before step {walkers.step_count[row]:,} of the search"

        layout = self._observation_layout
        obs_leaves = layout.flatten(walkers.obs)
        if not validation.has_finite_norm([walkers.episode_return, *obs_leaves]):
            validation.check_finite(walkers.episode_return[None], "reward", format_location)
            validation.validate_observations(layout, [leaf[None] for leaf in obs_leaves], format_location)


class AtariSimulator(PythonSimulator):
    """A simulator that calls the Atari emulator directly, without Gymnasium's overhead at every frame.

    Most of an emulator's state is the text of a random generator that games use only during a reset. A saved
    state is the two parts around that text, so that it does not have to be transferred.
    """

    def reset(self, seed: int) -> Walkers:
        self._rng_text = b""
        walker = super().reset(seed)
        self._initial_state, _, _ = walker.state[0]
        self._is_just_reset = True
        return walker

    def _save_state(self) -> list[bytes]:
        state = atari.save_emulator_state(self._env.unwrapped)
        if not self._rng_text:
            self._rng_text = max(re.findall(rb"[0-9 ]+", state), key=len)
        return state.split(self._rng_text, maxsplit=1)

    def _restore_state(self, state: list[bytes]) -> None:
        # A reset leaves Q*bert and Tetris in the middle of a frame, which ale-py 0.12 neither saves nor
        # restores. So the emulator must be in that condition exactly when the initial state is restored.
        game = self._env.unwrapped
        if state == self._initial_state:
            game.ale.reset_game()
        elif self._is_just_reset:
            game.ale.act(game._action_set[0])
        self._is_just_reset = False
        atari.restore_emulator_state(game, self._rng_text.join(state))

    def _iterate_action_sequences(
        self, env_action: list[np.ndarray], repeat: np.ndarray
    ) -> Iterator[tuple[int, list[PyTree]]]:
        action_set = self._env.unwrapped._action_set
        for row, (action_index, count) in enumerate(zip(env_action[0].tolist(), repeat.tolist())):
            if count:
                yield row, [action_set[action_index]] * count

    def _step_actions(self, actions: Iterable[PyTree], episode_return: float, lives: int) -> _RepeatOutcome:
        ale = self._env.unwrapped.ale
        duration = 0
        for action in actions:
            episode_return += ale.act(action)
            duration += 1
            if ale.game_over() or ale.lives() < lives:
                break
        terminated = ale.game_over(False)  # the argument is `with_truncation`
        return _RepeatOutcome(
            ale.getRAM(), episode_return, duration, terminated, ale.game_truncated(), ale.lives()
        )


def make_python_simulator(
    env_factory: EnvFactory,
    epoch_runner: SwarmEpochRunner,
    env_index: int = 0,
    stored_space: gymnasium.Space | None = None,
) -> PythonSimulator:
    """Create an env and its simulator, or raise an `InputError` if the env cannot be searched."""
    env = make_standalone_env(env_factory, env_index)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(env.close)
        _check_searchable(env, env_factory.label)
        simulator_class = AtariSimulator if atari.is_raw_emulator(env) else PythonSimulator
        simulator = simulator_class(env_factory, epoch_runner, env, stored_space)
        on_failure.pop_all()
    return simulator


def _check_searchable(env: Any, label: str) -> None:
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"{label} is a vector env, but a search needs a single env")
    if is_multi_agent(env):
        raise InputError(f"{label} has several agents, but a search needs a single-agent env")
    if atari.has_sticky_actions(env) and not find_user_state_methods(env):
        raise InputError(
            f"{label} has sticky actions, so its state cannot be restored. Set repeat_action_probability=0."
        )
    if not can_save_state(env):
        raise InputError(
            f"{label} cannot be searched, because it cannot save its state. {STATE_METHODS_HINT}"
        )
