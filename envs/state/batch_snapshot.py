"""Taking a snapshot of a batch of Python envs, and restoring it by state or by replay."""

import contextlib
import warnings
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import SyncVectorEnv

from covey.core import serialization
from covey.core.schema import from_record, storage_keys, to_record
from covey.envs.base.wrapper_inspection import fingerprint_attributes
from covey.envs.state.array_blocks import sample_untracked_arrays
from covey.envs.state.episode_replay import AnchoredActionLog, has_anchors, replay_episodes
from covey.envs.state.file_watcher import FileDigests, FileWatcher, find_changed_files
from covey.envs.state.native_libraries import find_native_libraries
from covey.envs.state.snapshot import RestoreFailure, RestoreMethod
from covey.envs.state.state_accessors import (
    EnvState,
    EnvStateAccessor,
    find_uncovered_wrappers,
    find_user_state_methods,
)
from covey.envs.state.state_graph import StateGraph
from covey.envs.state.state_tracker import SavedState, StateTracker, find_unreadable_objects
from covey.envs.vector.action_log import ActionLogSnapshot
from covey.envs.vector.env_batch import EnvBatch
from covey.envs.vector.single_env_batch import SingleEnvBatch

NOT_RESTORABLE = "the env cannot be restored from its state or by a replay, so its episodes were reset"

_MAX_NAMED_LABELS = 4


@storage_keys(
    "obs",
    "process_chunks",
    "file_digests",
    step_count="steps",
    global_rng="globals",
    is_inactive="resetting",
    env_states="state",
    action_log="replay",
    changed_attributes="changes",
    saved_state="objects",
)
class _BatchSnapshot(NamedTuple):
    """The stored form of an `EnvBatch`. A field that is None is omitted from the record."""

    step_count: int
    obs: list[np.ndarray]  # [B, ...]
    global_rng: dict[str, Any]  # from `ChunkGlobalRng.snapshot`
    is_inactive: np.ndarray | None = None  # [B], if the batch has invalid steps
    env_states: list[EnvState] | None = None  # for each env that has `get_state` and `set_state`
    action_log: dict[str, Any] | None = None  # the record of an `ActionLogSnapshot`, except for a vector env
    saved_state: dict[str, Any] | None = None  # the record of a `SavedState`; absent in format 1
    process_chunks: list[tuple[int, int]] | None = None  # the seed and index of each chunk in the process
    file_digests: FileDigests | None = None  # of the files that the envs have read in their steps
    changed_attributes: list[dict[str, str]] | None = None  # only in format 1: fingerprints for each env


class BatchSnapshotter:
    """Takes and restores the snapshots of one batch.

    Args:
        batch: A batch that has not been stepped yet.
        constructor: The callable that made its envs.
        is_probe: Whether the batch is temporary, and so is not one of the chunks of this process.
    """

    def __init__(self, batch: EnvBatch, constructor: Any, is_probe: bool = False) -> None:
        self.batch = batch
        self._is_probe = is_probe
        self._group = weakref.WeakSet[BatchSnapshotter]() if is_probe else _process_snapshotters
        self._env_class = type(batch.envs[0].unwrapped)
        # A chunk that was opened just before has read the shared arrays. If its digests were outdated, a
        # snapshot would only store more blocks.
        follows_new_chunk = any(other.batch.step_count == 0 for other in self._get_process_snapshotters())
        with sample_untracked_arrays() if follows_new_chunk else contextlib.nullcontext():
            self._tracker = StateTracker(batch.envs, constructor)
        self._group.add(self)
        self._file_watcher = FileWatcher(batch, self._tracker.code)
        self._restored_step_count = 0
        if isinstance(batch, SingleEnvBatch) and not self._get_envs_with_state_methods():
            batch.action_log = AnchoredActionLog(batch.action_log, self._tracker)

    @property
    def candidate_methods(self) -> list[RestoreMethod]:
        """The methods that may restore the batch exactly. Only a probe can show whether they do."""
        can_replay = isinstance(self.batch, SingleEnvBatch)
        return [RestoreMethod.STATE, RestoreMethod.REPLAY] if can_replay else [RestoreMethod.STATE]

    def take_snapshot(self) -> dict[str, Any]:
        """Return the plain data that each restore method needs, without changing the batch."""
        batch = self.batch
        global_rng = batch.global_rng.snapshot()
        env_states = self._get_env_states()
        batch.global_rng.restore(global_rng)  # undoes any samples, including the test samples
        snapshot = _BatchSnapshot(
            step_count=batch.step_count,
            obs=[leaf.copy() for leaf in batch.obs],
            global_rng=global_rng,
            is_inactive=batch.is_inactive.copy() if batch.has_invalid_steps else None,
            env_states=env_states,
            action_log=to_record(batch.action_log.snapshot()) if isinstance(batch, SingleEnvBatch) else None,
            saved_state=self._tracker.save(),
            process_chunks=self._get_process_chunks(),
            file_digests=self._file_watcher.compute_digests() or None,
        )
        return {key: value for key, value in to_record(snapshot).items() if value is not None}

    def restore_snapshot(
        self, record: dict[str, Any], method: RestoreMethod, may_replay: bool = False
    ) -> RestoreFailure | None:
        """Restore the result of `take_snapshot`, which may be from another process.

        Args:
            record: The snapshot.
            method: The method that a probe selected.
            may_replay: Whether to try a replay first if the envs created an opaque object after more steps
                than that probe took.

        Returns:
            None if all of the envs' state is as it was, or else the reason why it is not.

        Raises:
            EnvError: An env raised an exception.
        """
        batch = self.batch
        snapshot = from_record(_BatchSnapshot, record)
        with batch.guard_env_calls("while being restored"):
            if snapshot.saved_state is None:
                failure = self._restore_format_1_envs(snapshot, method)
            elif may_replay and self._has_late_opaque_state(snapshot):
                failure = self._restore_envs(snapshot, snapshot.saved_state, RestoreMethod.REPLAY)
                if failure is not None and failure.requires_reset:
                    failure = self._restore_envs(snapshot, snapshot.saved_state, method)
            else:
                failure = self._restore_envs(snapshot, snapshot.saved_state, method)
        batch.step_count = self._restored_step_count = snapshot.step_count
        self._tracker.needs_replay |= method is RestoreMethod.REPLAY
        batch.obs = [leaf.copy() for leaf in snapshot.obs]
        if snapshot.is_inactive is not None:
            batch.is_inactive = snapshot.is_inactive.copy()
        if isinstance(batch, SingleEnvBatch) and snapshot.action_log is not None:
            batch.action_log.restore(from_record(ActionLogSnapshot, snapshot.action_log))
        batch.global_rng.restore(snapshot.global_rng)
        return failure

    def _has_late_opaque_state(self, snapshot: _BatchSnapshot) -> bool:
        """Return whether the envs of a snapshot had created an opaque object, of which new envs have none."""
        if snapshot.action_log is None or self._tracker.needs_replay or self._is_probe:
            return False
        return has_anchors(from_record(ActionLogSnapshot, snapshot.action_log))

    def _restore_envs(
        self, snapshot: _BatchSnapshot, saved_state: dict[str, Any], method: RestoreMethod
    ) -> RestoreFailure | None:
        tracker = self._tracker
        shared_labels = get_changed_shared_labels(to_record(snapshot))
        has_running_chunks = any(
            other.batch.step_count not in (other._restored_step_count, snapshot.step_count)
            for other in self._get_process_snapshotters()
            if other is not self
        )
        has_same_chunks = not has_running_chunks and snapshot.process_chunks == self._get_process_chunks()
        include_shared = bool(shared_labels) and has_same_chunks
        if shared_labels and has_running_chunks:
            method = RestoreMethod.RESET  # since a replay would change the state that those chunks use

        initial_graph = tracker.read_graph()
        reset_reason = NOT_RESTORABLE if method is RestoreMethod.RESET else None
        if method is RestoreMethod.REPLAY:
            reset_reason, unreadable_labels = self._replay(snapshot, initial_graph)
        else:
            if snapshot.env_states is not None:
                tracker.restore(saved_state, initial_graph, include_shared)  # `set_state` may read this data
                self._set_env_states(snapshot.env_states, method)
            covered_envs = [] if snapshot.env_states is None else self._get_envs_with_state_methods()
            unreadable_labels = find_uncovered_labels(tracker.read_graph(), covered_envs)
        differing_labels = tracker.restore(saved_state, initial_graph, include_shared)

        reasons = [reset_reason] if reset_reason else []
        if shared_labels and not has_same_chunks:
            reasons.append(
                f"all envs of a process share {format_labels(shared_labels)}, and the chunks are now divided "
                "among the processes in another way"
            )
        elif shared_labels and reset_reason:
            reasons.append(
                f"the env changes {format_labels(shared_labels)}, which all envs of a process share"
            )
        if labels := set(differing_labels).difference(() if has_same_chunks else shared_labels):
            reasons.append(f"a snapshot could not restore {format_labels(labels)}")
        if snapshot.env_states is None:  # otherwise `set_state` is responsible for external state
            unreadable_labels += find_native_libraries(tracker.code)
            if paths := find_changed_files(snapshot.file_digests or []):
                reasons.append(f"the env's steps read {format_labels(paths)}, whose content has changed")
        if labels := set(unreadable_labels).difference(differing_labels):
            reasons.append(f"a snapshot cannot read the state of {format_labels(labels)}")
        return RestoreFailure("; ".join(reasons), reset_reason is not None) if reasons else None

    def _replay(self, snapshot: _BatchSnapshot, initial_graph: StateGraph) -> tuple[str | None, list[str]]:
        """Return the reason for a failure, and the unreadable objects that outlive an episode."""
        previous_graph = initial_graph
        is_new = self.batch.step_count == 0
        # Only a second replay shows whether an object that the first one created is replaced by a reset.
        for _ in range(2):
            reset_reason = self._replay_action_log(snapshot, is_new)
            graph = self._tracker.read_graph()
            labels_by_id = find_unreadable_objects(graph, include_episodic=False)
            persistent_ids = labels_by_id.keys() & set(map(id, previous_graph.objects.values()))
            if reset_reason or (persistent_ids == labels_by_id.keys() and not (is_new and persistent_ids)):
                break
            previous_graph = graph
            is_new = False
        return reset_reason, [labels_by_id[object_id] for object_id in persistent_ids]

    def _replay_action_log(self, snapshot: _BatchSnapshot, is_new: bool) -> str | None:
        if not isinstance(self.batch, SingleEnvBatch) or snapshot.action_log is None:
            return NOT_RESTORABLE
        action_log = from_record(ActionLogSnapshot, snapshot.action_log)
        return replay_episodes(self.batch, self._tracker, action_log, snapshot.obs, is_new)

    def _restore_format_1_envs(
        self, snapshot: _BatchSnapshot, method: RestoreMethod
    ) -> RestoreFailure | None:
        """Restore a snapshot that has only the results of `get_state`, the action log and fingerprints."""
        reset_reason = NOT_RESTORABLE if method is RestoreMethod.RESET else None
        needs_replay = snapshot.env_states is None or find_uncovered_wrappers(self.batch.envs[0])
        replay_failure = None
        if needs_replay and reset_reason is None:
            replay_failure = self._replay_action_log(snapshot, is_new=self.batch.step_count == 0)
        if snapshot.env_states is not None:
            self._set_env_states(snapshot.env_states, method)
        elif replay_failure:
            reset_reason = replay_failure
        if reset_reason:
            return RestoreFailure(reset_reason)

        labels: set[str] = set()
        for env, fingerprints in zip(self.batch.envs, snapshot.changed_attributes or ()):
            labels.update(label for label, _ in fingerprints.items() - fingerprint_attributes(env).items())
            if replay_failure:
                labels.update(type(wrapper).__name__ for wrapper in find_uncovered_wrappers(env))
        if labels:
            return RestoreFailure(f"the snapshot predates the saving of {format_labels(labels)}", False)
        return None

    # The envs' own `get_state` and `set_state`

    def _get_envs_with_state_methods(self) -> list[Any]:
        envs = self.batch.envs
        if find_user_state_methods(envs[0]) is None and isinstance(envs[0].unwrapped, SyncVectorEnv):
            envs = envs[0].unwrapped.envs
        return [env for env in envs if find_user_state_methods(env) is not None]

    def _get_env_states(self) -> list[EnvState] | None:
        """Return each env's state, or None if that fails, since `get_state` may be unrelated to snapshots."""
        envs = self._get_envs_with_state_methods()
        if not envs:
            return None
        with self.batch.guard_env_calls("in get_state"):
            try:
                env_states = [EnvStateAccessor(env).get_state() for env in envs]
            except Exception as error:
                message = f"the env's state is not saved, because get_state raised {error!r}"
                warnings.warn(message, stacklevel=1)
                return None
        try:
            serialization.dumps(env_states)
        except TypeError as error:
            warnings.warn(f"the result of the env's get_state cannot be saved: {error}", stacklevel=1)
            return None
        return env_states

    def _set_env_states(self, env_states: list[EnvState], method: RestoreMethod) -> None:
        # Before a reset, the state may still hold a curriculum, but the env need not accept it.
        ignored_errors = (Exception,) if method is RestoreMethod.RESET else ()
        with contextlib.suppress(*ignored_errors):
            for env, state in zip(self._get_envs_with_state_methods(), env_states):
                EnvStateAccessor(env).set_state(state)

    # The other chunks of this process

    def _get_process_snapshotters(self) -> list[BatchSnapshotter]:
        return [other for other in self._group if other.batch.envs and other._env_class is self._env_class]

    def _get_process_chunks(self) -> list[tuple[int, int]]:
        chunk_specs = [other.batch.chunk_spec for other in self._get_process_snapshotters()]
        return sorted((int(spec.seed), int(spec.chunk_index)) for spec in chunk_specs)


_process_snapshotters = weakref.WeakSet[BatchSnapshotter]()


def get_changed_shared_labels(record: dict[str, Any]) -> list[str]:
    """Return the class attributes and globals that had changed when the snapshot `record` was taken."""
    saved_state = from_record(_BatchSnapshot, record).saved_state
    return [] if saved_state is None else from_record(SavedState, saved_state).changed_shared_labels


def find_uncovered_labels(graph: StateGraph, restored_envs: list[Any]) -> list[str]:
    """Return the labels of the unreadable objects that the `set_state` of `restored_envs` does not cover."""
    labels = list(find_unreadable_objects(graph, include_episodic=True).values())
    if not restored_envs:
        return labels
    wrapper_names = {
        type(wrapper).__name__ for env in restored_envs for wrapper in find_uncovered_wrappers(env)
    }
    return [label for label in labels if label.partition(".")[0] in wrapper_names]


def format_labels(labels: Collection[str]) -> str:
    """List the first few of the attributes `labels`, for a message."""
    names = sorted(labels)
    omitted_count = len(names) - _MAX_NAMED_LABELS
    return ", ".join(names[:_MAX_NAMED_LABELS]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
