"""The workers' side of learner inference: stepping envs with actions from the learner, or from a recording.

All workers step in lockstep, so one failure interrupts the rollout for all. It is then repeated from its
first step. A chunk that survived sends the observations that it has stored, and steps its envs again only
from where it stopped. So it needs no restore, and works with an env that has none.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from covey.core.errors import EnvError, RunError, TimeoutInterrupt
from covey.core.pytree import tree_index
from covey.distributed.inference.channels import Channel
from covey.distributed.inference.device_policy import get_final_step_mask
from covey.distributed.inference.step_format import StepArrays, StepFormat
from covey.distributed.rollout.python_env_runner import PythonChunk, PythonEnvRunner
from covey.distributed.rollout.recovery_log import RecordedActions
from covey.distributed.rollout.rollout_tasks import ChunkRolloutResult, collect_training_rollouts
from covey.envs.base.spaces import is_image
from covey.envs.base.transition import Transition
from covey.envs.base.validation import has_finite_norm
from covey.envs.vector.env_batch import EnvBatch
from covey.envs.vector.rollout_buffer import RolloutBuffer
from covey.envs.vector.stepping import StepFunction, open_stepper


class RolloutInterruptedError(RunError):
    """A worker stopped waiting for actions. Its chunks are intact, and can continue the rollout."""


class ActionSource(Protocol):
    """Where a worker gets its actions. Two sources are equal if one connection serves both."""

    @property
    def step_format(self) -> StepFormat:
        """The groups and their rows."""

    def connect(self, chunk_indices: Sequence[int], resources: contextlib.ExitStack) -> Channel:
        """Connect the worker that holds `chunk_indices`. Closing `resources` disconnects it."""


class InferenceRequest(NamedTuple):
    """The input of a rollout whose actions are yet to be selected."""

    rollout_index: int
    action_source: ActionSource


class ChunkRollout:
    """A chunk's T steps of one rollout.

    Attributes:
        step_count: The number of steps that the envs have taken so far.
        episode_starts: [T + 1, C] where the policy's carry must be reset.
    """

    def __init__(self, chunk: PythonChunk) -> None:
        runner = chunk.runner
        self.chunk = chunk
        self.step_count = 0
        self.buffer = RolloutBuffer.allocate(
            runner.observation_layout, runner.rollout_steps, runner.chunk_size, info_keys=runner.info_keys
        )
        chunk.env_batch.begin_rollout(self.buffer)
        self.episode_starts = np.empty((runner.rollout_steps + 1, runner.chunk_size), bool)
        self.episode_starts[0] = chunk.episode_starts

    def record_step(self) -> None:
        """Advance past the step that the envs have just written to `buffer`."""
        buffer = self.buffer
        t = self.step_count
        self.step_count += 1
        self.chunk.episode_starts = buffer.terminated[t] | buffer.truncated[t] | ~buffer.valid[t]
        self.episode_starts[t + 1] = self.chunk.episode_starts

    def get_outcomes(self) -> Transition:
        """Validate the complete rollout, and return the part of it that the learner does not have yet.

        Returns:
            A [T, C] rollout without `obs`, `action` and `extras`. Its `next_obs` is [1, N, ...], and has only
            the rows of `get_final_step_mask`, ordered by env and then by time.
        """
        chunk = self.chunk
        runner = chunk.runner
        layout = runner.observation_layout
        buffer = self.buffer
        outcomes = Transition(
            obs=(),
            action=(),
            reward=buffer.reward,
            terminated=buffer.terminated,
            truncated=buffer.truncated,
            next_obs=(),
            valid=buffer.valid if chunk.env_batch.has_invalid_steps else None,
            info=buffer.info or (),
        )
        done = outcomes.done
        columns, steps = np.nonzero(get_final_step_mask(done).T)
        is_done = done[steps, columns]
        final_rows = []
        next_obs_leaves = []
        for leaf, obs, final_obs in zip(layout.leaves, buffer.obs, buffer.final_obs):
            rows = obs[steps + 1, columns]
            rows[is_done] = final_obs[steps[is_done], columns[is_done]]
            final_rows.append(rows[None])
            next_obs = obs[1:]
            if not is_image(leaf.space):  # an image is always valid, and expensive to copy
                next_obs = next_obs.copy()
                next_obs[steps, columns] = rows
            next_obs_leaves.append(next_obs)

        rollout = outcomes._replace(
            obs=layout.unflatten([obs[:-1] for obs in buffer.obs]), next_obs=layout.unflatten(next_obs_leaves)
        )
        try:
            runner.validate_rollout(
                rollout, chunk.env_batch.step_count - self.step_count, _get_local_index(chunk)
            )
        except EnvError as error:
            error.chunk = chunk.spec.chunk_index
            raise
        return outcomes._replace(next_obs=layout.unflatten(final_rows))


class InferenceChunk(PythonChunk):
    """A chunk that keeps its latest rollout, and the worker's connection if it is the worker's first chunk.

    The learner holds the policy's carry, so `carry` keeps its initial value.

    Attributes:
        waiting_seconds: The time that the worker waited for actions in its latest call.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.waiting_seconds = 0.0
        self._rollouts: dict[int, ChunkRollout] = {}  # at most one, by index
        self._connection: tuple[ActionSource, Channel] | None = None
        self._connection_resources = contextlib.ExitStack()

    def get_rollout(self, rollout_index: int) -> ChunkRollout:
        """Return the rollout with this index if it has begun, or else begin it."""
        if rollout_index not in self._rollouts:
            self._rollouts = {rollout_index: ChunkRollout(self)}
        return self._rollouts[rollout_index]

    def get_channel(self, action_source: ActionSource, chunk_indices: list[int]) -> Channel:
        """Return the worker's channel to `action_source`, and connect if there is none."""
        if self._connection is None or self._connection[0] != action_source:
            self._connection_resources.close()
            channel = action_source.connect(chunk_indices, self._connection_resources)
            self._connection = (action_source, channel)
        return self._connection[1]

    def close(self) -> None:
        self._connection_resources.close()
        super().close()


@dataclass(frozen=True)
class LearnerInferenceRunner(PythonEnvRunner):
    """The `EnvRunner` of Python envs whose policy runs on the learner."""

    chunk_class = InferenceChunk

    group_count: int = 2  # of each learner host

    def collect_rollouts(self, chunks: list[Any], weights: Any) -> list[Transition]:
        """Step the chunks through one rollout. No weights reach a worker, so `weights` is something else.

        Args:
            chunks: The `InferenceChunk`s of this process, in order of index.
            weights: An `InferenceRequest`, for which the results are those of `ChunkRollout.get_outcomes`, or
                `RecordedActions`, for which they are whole rollouts without `extras`.

        Raises:
            RolloutInterruptedError: The connection ended, or the timeout expired while this process waited.
        """
        if isinstance(weights, RecordedActions):
            return self._replay_actions(chunks, weights)
        rollouts = [chunk.get_rollout(weights.rollout_index) for chunk in chunks]
        chunk_indices = list(map(_get_local_index, chunks))
        try:
            channel = chunks[0].get_channel(weights.action_source, chunk_indices)
        except (OSError, TimeoutInterrupt) as error:
            raise RolloutInterruptedError(str(error)) from None
        client = _InferenceClient(channel, weights.action_source.step_format, rollouts)
        self._step_rollouts(client)
        chunks[0].waiting_seconds = client.waiting_seconds
        return [rollout.get_outcomes() for rollout in rollouts]

    def _step_rollouts(self, client: _InferenceClient) -> None:
        # Envs that block gain more from all stepping at once than from overlapping with the policy.
        phases = [client.groups] if self.concurrent_envs else [[group] for group in client.groups]
        with self._open_stepper() as step_envs:
            for group in client.groups:
                client.send_inputs(group, 0)
            for t in range(self.rollout_steps):
                for groups in phases:
                    actions: dict[ChunkRollout, list[np.ndarray]] = {}
                    for group in groups:
                        actions |= client.receive_actions(group, t)
                    step_envs(actions, t)
                    if t + 1 < self.rollout_steps:
                        for group in groups:
                            client.send_inputs(group, t + 1)

    def _replay_actions(self, chunks: list[PythonChunk], recorded: RecordedActions) -> list[Transition]:
        """Replay each chunk's actions.

        A chunk's rollout ends early where the recorded one failed, or before an action that its mask forbids.
        In the second case the env has diverged from the recording, and so fails the verification.
        """
        leaves_by_rollout = {}
        for chunk in chunks:
            chunk.validate_current_observations()
            rollout = ChunkRollout(chunk)
            leaves_by_rollout[rollout] = recorded.leaves_by_chunk[_get_local_index(chunk)]
        with self._open_stepper() as step_envs:
            for t in range(self.rollout_steps):
                actions = {}
                for rollout, leaves in leaves_by_rollout.items():
                    if rollout.step_count == t < len(leaves[0]):
                        action_leaves = [leaf[t] for leaf in leaves]
                        if not self._has_forbidden_action(rollout.chunk.env_batch, action_leaves):
                            actions[rollout] = action_leaves
                step_envs(actions, t)

        transitions = []
        for rollout, leaves in leaves_by_rollout.items():
            action = self.action_transform.layout.unflatten(leaves)
            has_invalid_steps = rollout.chunk.env_batch.has_invalid_steps
            transition = rollout.buffer.to_transition(self.observation_layout, action, (), has_invalid_steps)
            transitions.append(tree_index(transition, slice(rollout.step_count)))
        return transitions

    def _has_forbidden_action(self, env_batch: EnvBatch, action_leaves: list[np.ndarray]) -> bool:
        """Return whether an env has legal actions, but its action in `action_leaves` is not one of them."""
        if self.action_mask is None:
            return False
        obs = self.observation_layout.unflatten(env_batch.obs)
        has_choice = ~(env_batch.is_inactive | self.action_mask.has_no_legal_action(obs))
        return bool((has_choice & ~self.action_mask.is_action_legal(obs, action_leaves)).any())

    @contextlib.contextmanager
    def _open_stepper(self) -> Iterator[Callable[[dict[ChunkRollout, list[np.ndarray]], int], None]]:
        """Provide a function that takes step t of any set of rollouts, given the leaves of their actions."""
        steppers: dict[tuple[ChunkRollout, ...], StepFunction] = {}
        transform_leaves = self.action_transform.transform_leaves

        def step_envs(actions: dict[ChunkRollout, list[np.ndarray]], t: int) -> None:
            rollouts = tuple(actions)
            if not rollouts:
                return
            if rollouts not in steppers:
                batches = [rollout.chunk.env_batch for rollout in rollouts]
                steppers[rollouts] = stack.enter_context(open_stepper(batches, self.concurrent_envs))
            # The transform copies the actions, so the envs keep no reference to the shared memory.
            env_actions = [transform_leaves(leaves) for leaves in actions.values()]
            steppers[rollouts](env_actions, [rollout.buffer for rollout in rollouts], t)
            for rollout in rollouts:
                rollout.record_step()

        with contextlib.ExitStack() as stack:
            yield step_envs


class _ChunkRows:
    """Views of one chunk's rows in the `StepArrays`."""

    def __init__(self, rollout: ChunkRollout, step_format: StepFormat, arrays: StepArrays) -> None:
        self.rollout = rollout
        location = step_format.locate_chunk(_get_local_index(rollout.chunk))
        self.group, _ = location
        self.actions = step_format.actions.get_views(arrays.actions[location])
        input_views = step_format.inputs.get_views(arrays.inputs[location])
        self._is_new_stack, self._episode_starts, *self._obs = input_views
        self._older_frames = step_format.older_frames.get_views(arrays.older_frames[location])
        self._stacked_leaves = step_format.stacked_leaves

    def write_inputs(self, t: int) -> None:
        """Write the observations before step `t`."""
        rollout = self.rollout
        obs_leaves = [leaf[t] for leaf in rollout.buffer.obs]
        if not has_finite_norm(obs_leaves):
            # Otherwise the env would receive a NaN action, and fail far from the cause.
            rollout.chunk.validate_current_observations()
        if self._stacked_leaves:
            self._write_new_stacks(t)
            for stacked in self._stacked_leaves:
                obs_leaves[stacked.leaf_index] = obs_leaves[stacked.leaf_index][stacked.newest_frame]
        for view, leaf in zip(self._obs, obs_leaves):
            view[...] = leaf
        self._episode_starts[...] = rollout.episode_starts[t]

    def _write_new_stacks(self, t: int) -> None:
        """Write the older frames of the stacks that the learner cannot derive from the previous step's."""
        obs = self.rollout.buffer.obs
        is_new = np.full(len(self._is_new_stack), t == 0)
        if t > 0:
            for stacked in self._stacked_leaves:
                stacks = obs[stacked.leaf_index]
                differs = stacks[t][stacked.older_frames] != stacks[t - 1][stacked.retained_frames]
                is_new |= differs.reshape(len(is_new), -1).any(axis=1)
        self._is_new_stack[...] = is_new
        if is_new.any():
            for view, stacked in zip(self._older_frames, self._stacked_leaves):
                view[...] = obs[stacked.leaf_index][t][stacked.older_frames]


class _InferenceClient:
    """A worker's exchange with the learner during one rollout.

    Attributes:
        groups: The groups in which the worker has chunks, in order.
        waiting_seconds: The time spent in the channel so far.
    """

    def __init__(self, channel: Channel, step_format: StepFormat, rollouts: list[ChunkRollout]) -> None:
        self.waiting_seconds = 0.0
        self._channel = channel
        self._rows_by_group: dict[int, list[_ChunkRows]] = {}
        for rollout in rollouts:
            rows = _ChunkRows(rollout, step_format, channel.arrays)
            self._rows_by_group.setdefault(rows.group, []).append(rows)
        self.groups = sorted(self._rows_by_group)

    def send_inputs(self, group: int, t: int) -> None:
        """Send the group's observations before step `t`."""
        for rows in self._rows_by_group[group]:
            rows.write_inputs(t)
        self._call_channel(self._channel.send, group)

    def receive_actions(self, group: int, t: int) -> dict[ChunkRollout, list[np.ndarray]]:
        """Wait for the group's actions, and return those of the rollouts that have yet to take step `t`."""
        self._call_channel(self._channel.receive, group)
        return {
            rows.rollout: rows.actions for rows in self._rows_by_group[group] if rows.rollout.step_count == t
        }

    def _call_channel(self, method: Callable[[int], None], group: int) -> None:
        start_time = time.perf_counter()
        try:
            method(group)
        except (OSError, TimeoutInterrupt) as error:
            # A timeout here is not this worker's fault. If another worker hangs, its own timeout reports it.
            raise RolloutInterruptedError(str(error)) from None
        self.waiting_seconds += time.perf_counter() - start_time


def collect_inference_rollouts(
    take_snapshots: bool, request: InferenceRequest, chunks: list[Any], _arguments: list[Any]
) -> list[tuple[ChunkRolloutResult, float]]:
    """The workers' task. Return each chunk's result, with the seconds that the worker waited for actions."""
    results = collect_training_rollouts(False, take_snapshots, chunks, [request])
    return [(result, chunks[0].waiting_seconds) for result in results]


def _get_local_index(chunk: PythonChunk) -> int:
    """Return a chunk's index among those of its learner host."""
    return chunk.spec.chunk_index - chunk.runner.first_chunk
