"""Noticing that a callback or an evaluation has changed a global or a class attribute that the env reads."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from covey.envs.state.array_blocks import sample_untracked_arrays
from covey.envs.state.graph_delta import find_differing_labels
from covey.envs.state.shared_state import SharedState
from covey.experiments.experiment import Experiment


class SharedStateWatch:
    """Attributes each change of the env's shared state to the innermost block that was being watched."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._digests: dict[str, str] = {}
        self._open_label_sets: list[set[str]] = []

    @contextlib.contextmanager
    def record_changes(self, labels: set[str]) -> Iterator[None]:
        """Add the labels of the state that changes inside the block to `labels`, even if it raises."""
        self._compare_digests()
        self._open_label_sets.append(labels)
        try:
            yield
        finally:
            self._compare_digests()
            self._open_label_sets.pop()

    def _compare_digests(self) -> None:
        with sample_untracked_arrays():  # since a callback may run after every round
            digests = self._shared_state.compute_digests()
        if self._open_label_sets:
            self._open_label_sets[-1].update(find_differing_labels(digests, self._digests))
        self._digests = digests

    @functools.cached_property
    def _shared_state(self) -> SharedState:
        env_factory = self._experiment.env_factory
        constructor: Any = env_factory.env
        # An env that only workers construct may not be importable here.
        if isinstance(constructor, str) and not self._experiment.env_properties.is_worker_only:
            constructor = env_factory.load_constructor()
        return SharedState(constructor)
