"""The training loop of a JAX env that steps in the learner's process."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import jax
import numpy as np

from covey.core import serialization
from covey.core.devices import get_platform
from covey.core.pytree import PyTree, to_host, tree_index, unwrap_prng_keys
from covey.distributed.checkpoint_store import BufferDelta
from covey.distributed.cluster.resources import ResourceRequest
from covey.distributed.coordinator import Coordinator
from covey.distributed.device import episode_window
from covey.distributed.device.dispatcher import CompiledProgram, Dispatcher, DispatchRequest, DispatchResult
from covey.distributed.device.program import Buffers, DeviceProgram, DispatchInputs
from covey.distributed.device.replay_sampler import DeviceReplaySampler
from covey.distributed.device.round_boundary import (
    RoundBoundary,
    count_rounds_to_boundary,
    get_boundary,
    set_boundary,
)
from covey.distributed.device.round_inputs import RoundInputs, derive_key_table
from covey.distributed.interfaces import (
    CommitGuard,
    DispatchLimit,
    DispatchStats,
    RoundResult,
    RoundTimings,
    UnsavedIdGetter,
)
from covey.distributed.online_source import OnlineBatchSource
from covey.distributed.rollout.jax_env_runner import JaxChunk, JaxEnvRunner
from covey.envs.base.seeding import Stream
from covey.learners.learner import HardwareInfo, get_state_shapes, get_weight_shapes


class DeviceLoop(Coordinator):
    """The `TrainingLoop` that runs many rounds in each dispatch, and yields one result for all of them.

    It takes its state from the host loop that it extends, and copies it back for a snapshot, so both loops
    read and write the same checkpoints. The host loop also runs the rounds that a restored checkpoint has in
    flight, and any round that the device rejects, whose fault it then names.

    Args:
        host_loop: The loop to take over, which has not been restored or run.
        dispatcher: Runs the compiled program.
        seed_index: This loop's index on the dispatcher's seed axis.
    """

    source: OnlineBatchSource

    def __init__(self, host_loop: Coordinator, dispatcher: Dispatcher, seed_index: int = 0) -> None:
        super().__init__(host_loop.source, host_loop.learner, host_loop.schedule)
        runner = self.env_runner
        assert isinstance(runner, JaxEnvRunner)
        self.dispatcher = dispatcher
        self._seed_index = seed_index
        self._runner = runner
        sampler = self.source.sampler
        self._replay_sampler = sampler if isinstance(sampler, DeviceReplaySampler) else None
        self._steps_per_round = self.schedule.chunk_count * runner.chunk_size * runner.rollout_steps
        self._running_totals = self.source.episode_tracker.running_totals
        self._is_on_device = False  # whether the dispatcher holds the envs and the replay buffer
        self._is_round_rejected = False
        self._get_dispatch_limit: Callable[[], DispatchLimit] = DispatchLimit

    @property
    def hardware(self) -> HardwareInfo:
        return super().hardware._replace(batched_seed_count=self.dispatcher.seed_count)

    # A seed's state is sliced from the batch only when it is read.

    @property
    def state(self) -> PyTree:
        return self._get_state()

    @state.setter
    def state(self, state: PyTree) -> None:
        self._get_state: Callable[[], PyTree] = lambda: state

    @property
    def weights(self) -> PyTree:
        return self._get_weights()

    @weights.setter
    def weights(self, weights: PyTree) -> None:
        self._get_weights: Callable[[], PyTree] = lambda: weights

    def compile_program(self) -> None:
        """Compile the program, or else the host loop's update. Later calls do nothing.

        Raises:
            InputError: It does not fit in the device's memory.
        """
        compiled_program = self.dispatcher.compiled_program
        if compiled_program.is_traced:
            return
        state = get_state_shapes(self.learner.algorithm)
        lag = self.schedule.lag
        sampler = self._replay_sampler
        buffers = Buffers(
            chunks=self._runner.get_stacked_state_shapes(self.schedule.chunk_count),
            lagged_weights=(get_weight_shapes(self.learner.algorithm),) * lag,
            ring=None if sampler is None else sampler.get_ring_shapes(),
            lagged_priorities=(None if sampler is None else sampler.encode_priorities(None),) * (lag + 1),
        )
        compiled_program.compile_program(state, buffers, self._make_request(1).inputs)
        if compiled_program.executable is None:
            self._prepare_learner()

    # Running

    @contextlib.contextmanager
    def run(
        self,
        worker_count: int,
        address: str | None = None,
        resource_request: ResourceRequest | None = None,
        commit_guard: CommitGuard = contextlib.nullcontext,
        get_dispatch_limit: Callable[[], DispatchLimit] = DispatchLimit,
    ) -> Iterator[Iterator[RoundResult]]:
        self._get_dispatch_limit = get_dispatch_limit
        try:
            with contextlib.closing(self._iterate_dispatches(commit_guard)) as results:
                yield results
        finally:
            self.dispatcher.remove_seed(self._seed_index)
            self._release_other_seeds()

    def drain_pending_rounds(self) -> Iterator[RoundResult]:
        """Yield this seed's result of a dispatch that another seed began."""
        if self.dispatcher.has_result(self._seed_index):
            yield from self._commit_dispatch(self.dispatcher.pop_result(self._seed_index))

    def _release_other_seeds(self) -> None:
        """Keep this seed's slice of the state, in place of the function that refers to the whole batch."""
        self.state = self._get_state()

    def _iterate_dispatches(self, commit_guard: CommitGuard) -> Generator[RoundResult]:
        if self.state is None:
            self._set_state(self.learner.init())
        while self.env_steps < self.schedule.total_steps:
            self.compile_program()
            if self._is_round_rejected:
                self._move_state_to_host(commit_guard)
                yield from self._iterate_host_rounds(1, commit_guard)
            elif self._is_on_device:
                with commit_guard():
                    yield from self._commit_dispatch(self.dispatcher.pop_result(self._seed_index))
            elif self.dispatcher.compiled_program.executable is None:
                yield from self._iterate_host_rounds(self.schedule.total_steps, commit_guard)
            elif round_count := self._count_restored_rounds():
                yield from self._iterate_host_rounds(round_count, commit_guard)
            else:
                self._move_state_to_device(commit_guard)

    def _count_restored_rounds(self) -> int:
        """Return the number of rounds that were begun before a checkpoint, and that the host must finish."""
        sampler = self._replay_sampler
        has_rejected_round = sampler is not None and sampler.holds_next_rollout
        return max(count_rounds_to_boundary(self.source), int(has_rejected_round))

    def _iterate_host_rounds(self, round_count: int, commit_guard: CommitGuard) -> Iterator[RoundResult]:
        """Run the host loop as if the run ended after `round_count` rounds, so that none stays in flight."""
        schedule = self.schedule
        self.schedule = schedule._replace(
            total_steps=min(self.env_steps + round_count * self._steps_per_round, schedule.total_steps),
            anneal_steps=schedule.anneal_steps or schedule.total_steps,
        )
        try:
            with super().run(worker_count=0, commit_guard=commit_guard) as results:
                yield from results
        finally:
            self.schedule = schedule

    def _make_request(self, max_round_count: int) -> DispatchRequest:
        """Tabulate the rounds up to the caller's limit, or up to the end of the run."""
        limit = self._get_dispatch_limit()
        schedule = self.schedule
        last_step = min(max(limit.env_steps, self.env_steps + 1), schedule.total_steps)
        round_count = min(math.ceil((last_step - self.env_steps) / self._steps_per_round), max_round_count)
        offsets = np.arange(round_count)
        round_indices = self.round_count + offsets
        seed = self._runner.seed
        device_indices = np.arange(self.learner.mesh.device_count)
        anneal_steps = schedule.anneal_steps or schedule.total_steps
        env_steps = self.env_steps + offsets * self._steps_per_round
        sampler = self._replay_sampler
        rounds = RoundInputs(
            learning_key_data=derive_key_table(seed, Stream.LEARNING, round_indices[:, None], device_indices),
            replay_key_data=derive_key_table(
                seed, Stream.REPLAY, offsets + (sampler.rollout_count if sampler else 0)
            ),
            progress=np.minimum(env_steps / anneal_steps, 1).astype(np.float32),
            update_count=self._count_updates(round_count),
            rollout_phase=(round_indices % self._runner.rollout_steps).astype(np.int32),
        )
        info_names = [
            f"{prefix}/{key}" for key in self._runner.info_keys for prefix in ("info", "final_info")
        ]
        inputs = DispatchInputs(
            round_limit=np.array(round_count, np.int32),
            rounds=rounds,
            window=episode_window.create_window(self._running_totals, limit.recent_returns, info_names),
            target_return=episode_window.pack_floats(
                np.nan if limit.target_return is None else limit.target_return
            ),
        )
        return DispatchRequest(inputs, limit.seconds)

    def _count_updates(self, round_count: int) -> np.ndarray:
        """Return the gradient steps of each of the next `round_count` rounds."""
        if self._replay_sampler is not None:
            return self._replay_sampler.count_updates(round_count)
        reads: Any = self.learner.algorithm.reads
        return np.full(round_count, reads.updates, np.int32)

    def _commit_dispatch(self, result: DispatchResult) -> Iterator[RoundResult]:
        """Advance the loop by the rounds that a dispatch committed, and yield their result, if any."""
        report = result.report
        round_count = int(report.round_count)
        update_counts = self._count_updates(round_count)
        self._get_state = functools.cache(result.get_state)
        self._get_weights = functools.cache(lambda: self.learner.get_weights(self.state))
        self.round_count += round_count
        self.env_steps += round_count * self._steps_per_round
        self.update_count += int(update_counts.sum())
        self._running_totals = episode_window.unpack_floats(report.window.running_totals)
        has_update = np.ones(round_count, bool)
        if self._replay_sampler is not None:
            has_update = update_counts > 0
            self._replay_sampler.record_rounds(round_count)
            self._replay_sampler.replay_buffer.record_position(*report.ring_position)
            self._replay_sampler.holds_next_rollout |= bool(report.holds_rejected_rollout)
        if report.is_rejected:
            self._is_round_rejected = True
            self.dispatcher.remove_seed(self._seed_index)
        if not round_count:
            return

        metrics = {name: table[:round_count][has_update] for name, table in report.metrics.items()}
        best_returns = episode_window.unpack_floats(report.window.best_returns)
        has_best = np.isfinite(best_returns).all()
        yield RoundResult(
            episodes=episode_window.get_new_episodes(report.window),
            metrics={name: values[-1].item() for name, values in metrics.items() if has_update[-1]},
            timings=RoundTimings(stepping=0.0, transfer=0.0, waiting=0.0, learning=result.seconds),
            end_time=time.perf_counter(),
            info_totals=jax.tree.map(episode_window.unpack_floats, report.window.info_totals),
            transfer_bytes={},
            dispatch=DispatchStats(
                episode_count=int(report.window.episode_count),
                metrics={name: values.tolist() for name, values in metrics.items() if len(values)},
                best_return=statistics.fmean(best_returns.tolist()) if has_best else None,
                get_best_weights=result.get_best_weights,
            ),
        )

    # Exchanging the state with the host loop

    def snapshot(
        self, get_first_unsaved_id: UnsavedIdGetter | None
    ) -> tuple[dict[str, Any], list[BufferDelta]]:
        if not self._is_on_device:
            return super().snapshot(get_first_unsaved_id)
        self._copy_state_to_source()
        try:
            return super().snapshot(get_first_unsaved_id)
        finally:
            if self._replay_sampler is not None:
                self._replay_sampler.replay_buffer.store_ring(None)

    def _move_state_to_device(self, commit_guard: CommitGuard) -> None:
        boundary = get_boundary(self.source, self.weights)
        self._chunks: list[JaxChunk] = list(map(self._runner.open_chunk, range(self.schedule.chunk_count)))
        for chunk, snapshot in zip(self._chunks, boundary.chunk_snapshots or ()):
            chunk.restore(serialization.loads(snapshot))
        chunk_states = [to_host(unwrap_prng_keys(chunk.state)) for chunk in self._chunks]
        sampler = self._replay_sampler
        with commit_guard():
            buffers = Buffers(
                chunks=jax.tree.map(lambda *leaves: np.stack(leaves), *chunk_states),
                lagged_weights=tuple(jax.tree.map(np.array, boundary.rollout_weights[:-1])),
                ring=None if sampler is None else sampler.take_ring(),
                lagged_priorities=tuple(
                    None if sampler is None else sampler.encode_priorities(priority_update)
                    for priority_update in boundary.priority_updates
                ),
            )
            self._running_totals = boundary.running_totals
            self.dispatcher.add_seed(self._seed_index, self.state, buffers, self._make_request)
            self._is_on_device = True

    def _move_state_to_host(self, commit_guard: CommitGuard) -> None:
        with commit_guard():
            self.dispatcher.remove_seed(self._seed_index)
            self._copy_state_to_source()
            self._is_on_device = False
            self._is_round_rejected = False

    def _copy_state_to_source(self) -> None:
        """Give the batch source a copy of the state on the device, and a reference to the replay buffer."""
        buffers = jax.tree.map(
            lambda leaf: leaf.addressable_data(0), self.dispatcher.get_buffers(self._seed_index)
        )
        chunk_states, lagged_weights = jax.tree.map(np.array, (buffers.chunks, buffers.lagged_weights))
        for index, chunk in enumerate(self._chunks):
            chunk.load_state(tree_index(chunk_states, index), self.round_count)
        sampler = self._replay_sampler
        if sampler is not None:
            sampler.replay_buffer.store_ring(buffers.ring)
        boundary = RoundBoundary(
            chunk_snapshots=[serialization.dumps(chunk.snapshot()) for chunk in self._chunks],
            rollout_weights=[*lagged_weights, self.weights],
            priority_updates=[
                None if sampler is None or priorities is None else sampler.decode_priorities(priorities)
                for priorities in buffers.lagged_priorities
            ],
            running_totals=self._running_totals,
        )
        set_boundary(self.source, self.round_count, boundary)


def make_device_loops(host_loops: list[Coordinator], vectorize: bool) -> list[DeviceLoop]:
    """Take over the loops of one or more seeds of an experiment, with one compiled program for all.

    Args:
        host_loops: Loops of JAX envs in this process, with no search, codecs or host replay buffer.
        vectorize: Whether the seeds form one batch, and so share their dispatches too.
    """
    host_loop = host_loops[0]
    source = host_loop.source
    runner = host_loop.env_runner
    assert isinstance(source, OnlineBatchSource)
    assert isinstance(runner, JaxEnvRunner)
    program = DeviceProgram(
        runner=runner,
        learner=host_loop.learner,
        schedule=host_loop.schedule,
        ring=source.sampler.ring if isinstance(source.sampler, DeviceReplaySampler) else None,
        batch_shapes=source.batch_shapes,
        is_vectorized=vectorize or get_platform() != "cpu",
        has_seed_axis=vectorize,
    )
    compiled_program = CompiledProgram(program, len(host_loops))
    if not vectorize:
        return [DeviceLoop(loop, Dispatcher(compiled_program)) for loop in host_loops]
    dispatcher = Dispatcher(compiled_program, len(host_loops))
    return [DeviceLoop(loop, dispatcher, index) for index, loop in enumerate(host_loops)]
