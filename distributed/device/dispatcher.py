"""Compiles a `DeviceProgram`, and holds its state between dispatches, for one seed or for a batch of them."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.compilation import compile_lowered, jit
from covey.core.concurrency import count_usable_cores
from covey.core.devices import get_local_devices, get_platform
from covey.core.memory import check_programs_fit
from covey.core.pytree import PyTree, to_host, tree_index, tree_nbytes
from covey.core.storage import StorageError
from covey.distributed.device.eligibility import calls_python, is_faster_in_host_loop
from covey.distributed.device.program import Buffers, DeviceProgram, DispatchInputs, DispatchReport
from covey.distributed.device.round_inputs import MAX_ROUNDS_PER_DISPATCH, pad_round_inputs

_MAX_DISPATCH_SECONDS = 1.0  # a dispatch cannot be interrupted


class DispatchRequest(NamedTuple):
    """What one seed asks of the next dispatch."""

    inputs: DispatchInputs  # with `round_limit` rounds, not padded
    seconds: float  # after which the dispatch should end


class DispatchResult(NamedTuple):
    """One seed's results of a dispatch."""

    report: DispatchReport  # on the host
    get_state: Callable[[], PyTree]
    get_best_weights: Callable[[], PyTree]
    seconds: float


class _Throughput(NamedTuple):
    """The rounds of the last dispatch, per second of its duration."""

    rounds_per_second: float = 0.0
    update_rounds_per_second: float = 0.0  # of the rounds that had an update


class CompiledProgram:
    """A `DeviceProgram` that is compiled once. Dispatchers of several seeds share it.

    Attributes:
        executable: Set by `compile_program`. It donates the buffers. None if the host loop should run.
    """

    def __init__(self, program: DeviceProgram, seed_count: int) -> None:
        is_parallel = seed_count > 1 or program.learner.mesh.device_count > 1
        self._has_idle_cores = count_usable_cores() > 1 and not is_parallel
        self.sharding = program.learner.mesh.replicated_sharding
        # Seeds with separate dispatchers run in sequence, and signals are handled only after all have run.
        self.max_dispatch_seconds = _MAX_DISPATCH_SECONDS / (1 if program.has_seed_axis else seed_count)
        self.is_traced = False
        self.executable: jax.stages.Compiled | None = None
        self._program = program
        self._seed_count = seed_count

    def compile_program(self, state: PyTree, buffers: Buffers, inputs: DispatchInputs) -> None:
        """Set `executable`, given one seed's arguments or their shapes. None of them is on the device yet.

        Raises:
            InputError: The program does not fit in the device's memory.
        """
        arguments = (state, buffers, inputs._replace(rounds=pad_round_inputs(inputs.rounds)))
        if self._program.has_seed_axis:
            arguments = _repeat_for_seeds.eval_shape(arguments, self._seed_count)
        run_dispatch = jit(
            self._program.run_dispatch,
            donate_argnums=1,
            in_shardings=self.sharding,
            out_shardings=self.sharding,
        )
        traced = run_dispatch.trace(*arguments)
        jaxpr = traced.jaxpr.jaxpr
        is_slower = not self._program.has_seed_axis and is_faster_in_host_loop(
            jaxpr, get_platform(), self._has_idle_cores
        )
        # An exception in a callback would end a dispatch after its buffers were donated.
        if not is_slower and not calls_python(jaxpr):
            executable = compile_lowered(traced.lower())
            check_programs_fit(
                [executable],
                get_local_devices()[0],
                "training on the device",
                "Lower num_envs, rollout_steps, replay_capacity or hidden, or train fewer seeds at once.",
                argument_bytes=tree_nbytes((state, buffers)) * self._seed_count,
            )
            self.executable = executable
        self.is_traced = True


class Dispatcher:
    """Runs the dispatches of one or more loops, each of which owns one index of the seed axis.

    When a loop asks for its next result, every loop that has no result waiting is advanced. The others, and
    those that have ended, keep their index and run no rounds, so a seed's result does not depend on them.

    Args:
        compiled_program: The program to run.
        seed_count: The length of the seed axis, or None if the program has none.
    """

    def __init__(self, compiled_program: CompiledProgram, seed_count: int | None = None) -> None:
        self.compiled_program = compiled_program
        self.seed_count = seed_count
        self._state: PyTree = None
        self._buffers: PyTree = None
        self._request_getters: dict[int, Callable[[int], DispatchRequest]] = {}
        self._waiting_results: dict[int, DispatchResult] = {}
        self._throughput = _Throughput()
        self._has_lost_buffers = False

    def add_seed(
        self, index: int, state: PyTree, buffers: Buffers, get_request: Callable[[int], DispatchRequest]
    ) -> None:
        """Take over a seed's state.

        Args:
            index: The seed's index.
            state: Its learner state.
            buffers: Its other state, which is donated.
            get_request: Returns its request for a dispatch of at most the given number of rounds.
        """
        self._check_buffers_exist()
        values = jax.device_put((state, buffers), self.compiled_program.sharding)
        if self.seed_count is None:
            self._state, self._buffers = values
        elif self._state is None:
            self._state, self._buffers = _repeat_for_seeds(values, self.seed_count)
        else:
            self._state = _insert_seed(self._state, values[0], index)
            self._buffers = _insert_seed_in_place(self._buffers, values[1], index)
        self._request_getters[index] = get_request
        # The next dispatch has one round, since it costs as much as if all seeds had been added.
        self._throughput = _Throughput()

    def remove_seed(self, index: int) -> None:
        """Stop advancing a seed. Its buffers stay readable."""
        self._request_getters.pop(index, None)

    def get_buffers(self, index: int) -> Buffers:
        """Return a seed's buffers after its newest result. The next dispatch may invalidate them.

        Raises:
            StorageError: A dispatch has failed, so there is nothing to write a checkpoint from.
        """
        self._check_buffers_exist()
        return self._select_seed(self._buffers, index)

    def has_result(self, index: int) -> bool:
        return index in self._waiting_results

    def pop_result(self, index: int) -> DispatchResult:
        """Return a seed's waiting result, after a dispatch if it has none."""
        if index not in self._waiting_results:
            self._dispatch()
        return self._waiting_results.pop(index)

    def _check_buffers_exist(self) -> None:
        if self._has_lost_buffers:
            raise StorageError(
                "the state of the envs and of any replay buffer was lost in a dispatch that failed on the "
                "device, so no further checkpoint is written. Earlier checkpoints are intact."
            )

    def _dispatch(self) -> None:
        executable = self.compiled_program.executable
        assert executable is not None
        self._check_buffers_exist()
        start_time = time.perf_counter()
        inputs_by_index = self._plan_dispatch()
        inputs = jax.device_put(self._stack_inputs(inputs_by_index), self.compiled_program.sharding)
        try:
            state, buffers, best_weights, report = executable(self._state, self._buffers, inputs)
            report = jax.device_get(report)  # an accelerator reports its errors here
        except BaseException:
            self._has_lost_buffers = True
            raise
        self._state = state
        self._buffers = buffers
        seconds = time.perf_counter() - start_time

        fetch_best_weights = functools.cache(lambda: to_host(best_weights))  # one transfer for all seeds
        round_counts = []
        for index, seed_inputs in inputs_by_index.items():
            seed_report = report if self.seed_count is None else tree_index(report, index)
            self._waiting_results[index] = DispatchResult(
                report=seed_report,
                get_state=functools.partial(self._select_seed, self._state, index),
                get_best_weights=functools.partial(self._copy_seed, fetch_best_weights, index),
                seconds=seconds,
            )
            update_counts = seed_inputs.rounds.update_count[: seed_report.round_count]
            round_counts.append((len(update_counts), np.count_nonzero(update_counts)))
        self._throughput = _Throughput(*np.max(round_counts, axis=0) / seconds)

    def _plan_dispatch(self) -> dict[int, DispatchInputs]:
        """Return the inputs of the seeds to advance, with as many rounds as fit in the time they allow."""
        max_seconds = self.compiled_program.max_dispatch_seconds
        max_round_count = int(
            np.clip(self._throughput.rounds_per_second * max_seconds, 1, MAX_ROUNDS_PER_DISPATCH)
        )
        requests = {
            index: get_request(max_round_count)
            for index, get_request in self._request_getters.items()
            if index not in self._waiting_results
        }
        seconds = min(max_seconds, *(request.seconds for request in requests.values()))
        max_round_count = max(int(self._throughput.rounds_per_second * seconds), 1)
        # Rounds become slower by orders of magnitude when the warm-up ends.
        max_update_round_count = max(int(self._throughput.update_rounds_per_second * seconds), 1)
        inputs_by_index = {}
        for index, (inputs, _) in requests.items():
            update_round_counts = np.cumsum(inputs.rounds.update_count[:max_round_count] > 0)
            round_limit = np.count_nonzero(update_round_counts <= max_update_round_count)
            if round_limit:
                inputs_by_index[index] = inputs._replace(round_limit=np.array(round_limit, np.int32))
        return inputs_by_index

    def _stack_inputs(self, inputs_by_index: dict[int, DispatchInputs]) -> DispatchInputs:
        """Return the program's inputs, in which the seeds that are absent have no rounds."""
        padded = {
            index: inputs._replace(rounds=pad_round_inputs(inputs.rounds))
            for index, inputs in inputs_by_index.items()
        }
        example = next(iter(padded.values()))
        if self.seed_count is None:
            return example
        idle_inputs = example._replace(round_limit=np.array(0, np.int32))
        inputs_by_seed = [padded.get(index, idle_inputs) for index in range(self.seed_count)]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *inputs_by_seed)

    def _select_seed(self, tree: PyTree, index: int) -> PyTree:
        return tree if self.seed_count is None else _extract_seed(tree, index)

    def _copy_seed(self, fetch_tree: Callable[[], PyTree], index: int) -> PyTree:
        selection = ... if self.seed_count is None else index
        return jax.tree.map(lambda leaf: np.array(leaf[selection]), fetch_tree())


@functools.partial(jax.jit, static_argnums=1)
def _repeat_for_seeds(tree: PyTree, seed_count: int) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (seed_count, *leaf.shape)), tree)


def _replace_seed(stacked: PyTree, tree: PyTree, index: jax.Array) -> PyTree:
    return jax.tree.map(lambda column, leaf: column.at[index].set(leaf), stacked, tree)


_insert_seed = jax.jit(_replace_seed)
_insert_seed_in_place = jax.jit(_replace_seed, donate_argnums=0)
_extract_seed = jax.jit(tree_index)
