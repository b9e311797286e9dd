"""Checkpoint storage: immutable files, committed by a manifest that is written last."""

import functools
import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from covey.core import serialization
from covey.core.errors import InputError
from covey.core.schema import from_record, storage_keys, to_record
from covey.core.storage import PARTIAL_SUFFIX, Directory
from covey.distributed.replay.ring_buffer import Segment

FORMAT_VERSION = 2
CHECKPOINT_DIRECTORY = "checkpoints"

_RETAINED_CHECKPOINT_COUNT = 3
_MANIFEST_PATTERN = re.compile(r"checkpoint-(\d+)\.json")
_FILE_PATTERN = re.compile(rf"(checkpoint|state|memory)-[\d-]+\.(json|safetensors)({PARTIAL_SUFFIX})?")

logger = logging.getLogger("covey")

# Maps a learner host's rank to the stored segments of its replay buffer.
type SegmentLoader = Callable[[int], Iterator[Segment]]


class BufferDelta(NamedTuple):
    """The change in one learner host's replay buffer since the last checkpoint."""

    segments: list[Segment]  # from the first row that is not saved yet
    oldest_row_id: int  # earlier rows have been overwritten, so their segments can be deleted


class CorruptCheckpointError(Exception):
    """A checkpoint's file is missing, is unreadable, or does not match its checksum."""

    def __init__(self, message: str, is_replay_segment: bool = False) -> None:
        super().__init__(message)
        self.is_replay_segment = is_replay_segment


@storage_keys("name", "sha256")
class _StateEntry(NamedTuple):
    """A manifest's entry for the state file."""

    name: str
    sha256: str


@storage_keys("name", "sha256", start_id="first", end_id="end", host_rank="host")
class _SegmentEntry(NamedTuple):
    """A manifest's entry for one segment of a replay buffer."""

    name: str
    sha256: str
    start_id: int
    end_id: int
    host_rank: int = 0


class _Manifest(NamedTuple):
    """The files of one checkpoint."""

    state: _StateEntry
    segments: list[_SegmentEntry]


class CheckpointStore:
    """A run's checkpoints. Each is one state file, and replay segments that consecutive checkpoints share."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._manifests: dict[int, _Manifest] = {}  # of the valid checkpoints, by number
        self._segments: list[_SegmentEntry] = []  # that the next checkpoint can reuse
        self._last_number = 0

    def get_first_unsaved_id(self, host_rank: int) -> int:
        """Return the id of the first row of that host's replay buffer that no segment holds."""
        return max((entry.end_id for entry in _filter_by_host(self._segments, host_rank)), default=0)

    def save(self, state: dict[str, Any], buffer_deltas: list[BufferDelta]) -> None:
        """Write a checkpoint, and delete the oldest ones.

        Args:
            state: Data that `serialization.dumps` accepts.
            buffer_deltas: The change in each learner host's replay buffer, in order of rank.
        """
        self._last_number += 1
        number = self._last_number
        segments = []
        for host_rank, delta in enumerate(buffer_deltas):
            saved_entries = _filter_by_host(self._segments, host_rank)
            segments += [entry for entry in saved_entries if entry.end_id > delta.oldest_row_id]
            segments += [self._write_segment(number, host_rank, segment) for segment in delta.segments]
        state_name = f"state-{number:06}.safetensors"
        manifest = _Manifest(_StateEntry(state_name, self._write_file(state_name, state)), segments)
        self._write_manifest(number, manifest)
        self._segments = segments
        self._manifests[number] = manifest
        self._delete_old_checkpoints()

    def load(self, restore: Callable[[dict[str, Any], SegmentLoader], bool]) -> bool:
        """Pass the newest valid checkpoint to `restore`.

        Args:
            restore: Takes the state and a loader of the replay segments, and returns whether it restored the
                replay buffer. If a segment is corrupt, it is called again with the next older checkpoint.

        Returns:
            Whether there is a checkpoint.

        Raises:
            InputError: Every checkpoint is corrupt, or one has a newer format.
        """
        matches = map(_MANIFEST_PATTERN.fullmatch, self._directory.list_names(CHECKPOINT_DIRECTORY))
        numbers = sorted((int(match[1]) for match in matches if match), reverse=True)
        problems: list[str] = []
        is_loaded = False
        is_segment_corrupt = False
        for number in numbers:
            try:
                manifest = self._read_manifest(number)
                if not is_loaded:
                    load_segments = functools.partial(self._load_segments, manifest.segments)
                    is_buffer_restored = restore(self._read_file(manifest.state), load_segments)
                    self._segments = manifest.segments if is_buffer_restored else []
                    is_loaded = True
                    for problem in problems:
                        logger.warning("%s. Falling back to checkpoint %d.", problem, number)
                self._manifests[number] = manifest
            except CorruptCheckpointError as error:
                problems.append(f"Checkpoint {number} is corrupt: {error}")
                is_segment_corrupt = error.is_replay_segment
        if numbers and not is_loaded:
            message = f"{self._directory} has no valid checkpoint. {'. '.join(problems)}."
            if is_segment_corrupt:
                message += " To resume without the replay buffer, turn checkpoint_memory off."
            raise InputError(message)
        self._last_number = max(numbers, default=0)
        return is_loaded

    def _write_manifest(self, number: int, manifest: _Manifest) -> None:
        body = {"state": to_record(manifest.state), "segments": list(map(to_record, manifest.segments))}
        document = {"format_version": FORMAT_VERSION, **body, "sha256": _compute_body_checksum(body)}
        content = json.dumps(document, indent=1).encode()
        self._directory.write(_get_relative_path(_format_manifest_name(number)), content)

    def _read_manifest(self, number: int) -> _Manifest:
        name = _format_manifest_name(number)
        try:
            document = json.loads(self._directory.read(_get_relative_path(name)) or b"")
            is_newer_format = document["format_version"] > FORMAT_VERSION
            body = {} if is_newer_format else {"state": document["state"], "segments": document["segments"]}
        except ValueError, LookupError, TypeError:
            raise CorruptCheckpointError(f"{name} cannot be read") from None
        if is_newer_format:
            raise InputError(
                f"{name} in {self._directory} has format {document['format_version']}, so it needs a newer "
                f"Covey. This version reads format {FORMAT_VERSION}."
            )
        if _compute_body_checksum(body) != document.get("sha256"):
            raise CorruptCheckpointError(f"{name} does not match its checksum")
        segments = [from_record(_SegmentEntry, entry) for entry in body["segments"]]
        return _Manifest(from_record(_StateEntry, body["state"]), segments)

    def _write_segment(self, number: int, host_rank: int, segment: Segment) -> _SegmentEntry:
        host_suffix = f"-{host_rank}" if host_rank else ""
        name = f"memory-{number:06}-{segment.start_id}{host_suffix}.safetensors"
        sha256 = self._write_file(name, segment.columns)
        return _SegmentEntry(name, sha256, segment.start_id, segment.end_id, host_rank)

    def _load_segments(self, entries: list[_SegmentEntry], host_rank: int) -> Iterator[Segment]:
        for entry in _filter_by_host(entries, host_rank):
            yield Segment(entry.start_id, entry.end_id, self._read_file(entry))

    def _write_file(self, name: str, value: Any) -> str:
        """Serialize `value` to a file, and return the file's checksum."""
        content = serialization.dumps(value)
        self._directory.write(_get_relative_path(name), content)
        return _compute_checksum(content)

    def _read_file(self, entry: _StateEntry | _SegmentEntry) -> Any:
        content = self._directory.read(_get_relative_path(entry.name))
        is_replay_segment = isinstance(entry, _SegmentEntry)
        if content is None:
            raise CorruptCheckpointError(f"{entry.name} is missing", is_replay_segment)
        if _compute_checksum(content) != entry.sha256:
            raise CorruptCheckpointError(f"{entry.name} does not match its checksum", is_replay_segment)
        return serialization.loads(content)

    def _delete_old_checkpoints(self) -> None:
        """Delete the files that no retained checkpoint uses.

        Manifests sort first by name, so an interruption never leaves one without its files.
        """
        self._manifests = dict(sorted(self._manifests.items())[-_RETAINED_CHECKPOINT_COUNT:])
        retained_names = set()
        for number, manifest in self._manifests.items():
            retained_names.add(_format_manifest_name(number))
            retained_names.add(manifest.state.name)
            retained_names.update(entry.name for entry in manifest.segments)
        for name in self._directory.list_names(CHECKPOINT_DIRECTORY):
            if _FILE_PATTERN.fullmatch(name) and name not in retained_names:
                self._directory.remove(_get_relative_path(name))


def _filter_by_host(entries: list[_SegmentEntry], host_rank: int) -> list[_SegmentEntry]:
    return [entry for entry in entries if entry.host_rank == host_rank]


def _format_manifest_name(number: int) -> str:
    return f"checkpoint-{number:06}.json"


def _get_relative_path(name: str) -> str:
    return f"{CHECKPOINT_DIRECTORY}/{name}"


def _compute_body_checksum(body: dict[str, Any]) -> str:
    return _compute_checksum(json.dumps(body).encode())


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
