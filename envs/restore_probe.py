"""Finding out how an env can be restored, by restoring a snapshot of temporary copies."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from covey.core import serialization
from covey.core.errors import EnvError
from covey.core.pytree import tree_equal
from covey.envs.factory import EnvFactory
from covey.envs.instantiation import import_env_code, make_env_batch
from covey.envs.probing import run_random_rollout
from covey.envs.properties import EnvProperties
from covey.envs.state.batch_snapshot import NOT_RESTORABLE, BatchSnapshotter, get_changed_shared_labels
from covey.envs.state.graph_delta import find_differing_labels
from covey.envs.state.shared_state import SharedState, SharedStateBackup
from covey.envs.state.snapshot import RestoreFailure, RestoreMethod
from covey.envs.vector.chunk_spec import ChunkSpec
from covey.envs.vector.env_batch import EnvBatch
from covey.envs.vector.rollout_buffer import RolloutBuffer

_PROBE_SECONDS = 0.1  # of stepping for each env, in each rollout
_MAX_PROBE_STEPS = 200
_REPEATABILITY_STEPS = 10
_MAX_STEPS_TO_MID_EPISODE = 4
_NOT_REPEATABLE = "the env is not repeatable, since the same seed and actions gave different steps"

type BatchConstructor = Callable[[EnvFactory, ChunkSpec], EnvBatch]


class RestoreVerdict(NamedTuple):
    """How an env's snapshots are restored, and how exact that was in a probe."""

    method: RestoreMethod
    failure: RestoreFailure | None = None
    is_repeatable: bool = True
    shared_labels: tuple[str, ...] = ()  # the class attributes and globals that the env changes

    @property
    def is_exact_in_any_process(self) -> bool:
        """Whether a chunk is restored exactly even beside other chunks than before."""
        return self.failure is None and not self.shared_labels

    def restore(self, snapshotter: BatchSnapshotter, record: dict[str, Any] | None) -> RestoreFailure | None:
        """Restore a snapshot, or with None keep the initial state. Return the reason if that is inexact."""
        if record is not None:
            may_replay = self.method is RestoreMethod.STATE and self.is_repeatable and self.failure is None
            failure = snapshotter.restore_snapshot(record, self.method, may_replay)
        else:
            failure = RestoreFailure(NOT_RESTORABLE) if self.method is RestoreMethod.RESET else None
        if failure is None and not self.is_repeatable:
            return RestoreFailure(_NOT_REPEATABLE, requires_reset=False)
        return failure


def probe_restore(
    env_factory: EnvFactory,
    env_properties: EnvProperties,
    chunk_spec: ChunkSpec,
    make_batch: BatchConstructor = make_env_batch,
) -> RestoreVerdict:
    """Find the best method by which new envs, restored from a snapshot, continue as the original envs did.

    It constructs a few envs of `chunk_spec`, so call it before the real ones hold their ports or devices.

    Args:
        env_factory: The factory, with a resolved mask name.
        env_properties: The result of `probe_env`.
        chunk_spec: The chunk whose envs to test.
        make_batch: The function that constructs each batch.
    """
    step_count = _PROBE_SECONDS / (env_properties.step_seconds + 1e-9)
    step_count = int(np.clip(step_count, _REPEATABILITY_STEPS, _MAX_PROBE_STEPS))
    import_env_code(env_factory)
    probe = _RestoreProbe(env_factory, env_properties.make_probe_chunk_spec_within(chunk_spec), make_batch)
    try:
        return probe.run(step_count)
    except EnvError:  # if the failure is not specific to the probe, the run will report it
        return RestoreVerdict(RestoreMethod.RESET, RestoreFailure(NOT_RESTORABLE))
    finally:
        probe.undo_shared_changes()


class _RestoreProbe:
    """Opens one temporary batch after another, each with the same class attributes and globals."""

    def __init__(self, env_factory: EnvFactory, chunk_spec: ChunkSpec, make_batch: BatchConstructor) -> None:
        self._env_factory = env_factory
        self._chunk_spec = chunk_spec
        self._make_batch = make_batch
        self._shared_state = SharedState(env_factory.load_constructor())
        self._initial_backup = self._backup = SharedStateBackup(self._shared_state)

    def run(self, step_count: int) -> RestoreVerdict:
        initial_digests = self._shared_state.compute_digests()
        with self._open_first_batch(initial_digests) as snapshotter:
            first_steps = run_random_rollout(snapshotter.batch, _REPEATABILITY_STEPS, seed=2).buffer
            _step_to_mid_episode(snapshotter.batch, step_count)
            snapshot = serialization.dumps(snapshotter.take_snapshot())
            expected_steps = run_random_rollout(snapshotter.batch, step_count, seed=1).buffer
            methods = snapshotter.candidate_methods
        shared_labels = find_differing_labels(initial_digests, self._shared_state.compute_digests())
        shared_labels += get_changed_shared_labels(serialization.loads(snapshot))
        with contextlib.closing(self._open_batch()) as batch:
            repeated_steps = run_random_rollout(batch, _REPEATABILITY_STEPS, seed=2).buffer
        is_repeatable = tree_equal(first_steps, repeated_steps)

        verdicts = []
        # A robot or a live service must not be sent an episode of old actions.
        for method in methods if is_repeatable else [RestoreMethod.STATE]:
            verdict = RestoreVerdict(method, None, is_repeatable, tuple(sorted(set(shared_labels))))
            verdicts.append(self._try_method(verdict, snapshot, expected_steps))
            if verdicts[-1].failure is None:
                return verdicts[-1]
        return min(verdicts, key=lambda verdict: verdict.method is RestoreMethod.RESET)

    def undo_shared_changes(self) -> None:
        self._backup.restore()
        self._initial_backup.restore_counters()

    def _try_method(
        self, verdict: RestoreVerdict, snapshot: bytes, expected: RolloutBuffer
    ) -> RestoreVerdict:
        """Return `verdict` with the restore's failure, and with `RESET` if the envs continued differently."""
        failure = None
        with contextlib.closing(self._open_batch()) as batch, contextlib.suppress(EnvError):
            failure = verdict.restore(self._make_snapshotter(batch), serialization.loads(snapshot))
            if failure is None or not failure.requires_reset:
                steps = run_random_rollout(batch, len(expected.reward), seed=1).buffer
                if tree_equal(steps, expected):
                    return verdict._replace(failure=failure)
        reason = NOT_RESTORABLE if failure is None else f"{NOT_RESTORABLE}; {failure.reason}"
        return verdict._replace(method=RestoreMethod.RESET, failure=RestoreFailure(reason))

    @contextlib.contextmanager
    def _open_first_batch(self, initial_digests: dict[str, str]) -> Iterator[BatchSnapshotter]:
        """Open a batch. What the first construction in a process initializes is kept for all later ones."""
        batch = self._make_batch(self._env_factory, self._chunk_spec)
        if self._shared_state.compute_digests() != initial_digests:
            batch.close()
            self._backup = SharedStateBackup(self._shared_state)
            batch = self._open_batch()
        with contextlib.closing(batch):
            yield self._make_snapshotter(batch)

    def _open_batch(self) -> EnvBatch:
        self._backup.restore()
        return self._make_batch(self._env_factory, self._chunk_spec)

    def _make_snapshotter(self, batch: EnvBatch) -> BatchSnapshotter:
        return BatchSnapshotter(batch, self._env_factory.load_constructor(), is_probe=True)


def _step_to_mid_episode(batch: EnvBatch, step_count: int) -> None:
    """Take about `step_count` steps. Just after a reset, hidden state of the episode would go unnoticed."""
    buffer = run_random_rollout(batch, step_count + 3, seed=0).buffer
    for seed in range(_MAX_STEPS_TO_MID_EPISODE):
        if not (buffer.terminated[-1] | buffer.truncated[-1]).all():
            return
        buffer = run_random_rollout(batch, 1, seed).buffer
