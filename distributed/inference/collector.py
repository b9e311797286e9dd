"""The rollout collector of learner inference, which runs the policy while the workers step their envs."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from covey.core.devices import get_local_devices
from covey.core.errors import RunError
from covey.core.memory import check_available_memory
from covey.core.pytree import (
    PyTree,
    flatten_with_paths,
    to_host,
    tree_index,
    tree_nbytes,
    unflatten_from_paths,
)
from covey.distributed.inference.channels import Channel
from covey.distributed.inference.device_policy import (
    ActionRecord,
    DevicePolicy,
    DeviceRollout,
    get_final_step_mask,
)
from covey.distributed.inference.env_stepping import (
    ActionSource,
    InferenceRequest,
    LearnerInferenceRunner,
    RolloutInterruptedError,
    collect_inference_rollouts,
)
from covey.distributed.inference.session import Session, get_current_node
from covey.distributed.inference.step_format import StepArrays, StepFormat, make_step_format
from covey.distributed.rollout.collection.rollout_collector import ReceivedRollout, RolloutCollector
from covey.distributed.rollout.collection.scheduler import RolloutRequest, RolloutScheduler
from covey.distributed.rollout.crash_replay import CrashReport
from covey.distributed.workers.load_balancer import ChunkAssignments, LoadBalancer
from covey.distributed.workers.pool import PendingCall, Pool, gather_results
from covey.distributed.workers.retry_policy import RetryPolicy
from covey.distributed.workers.worker import WorkerReply
from covey.envs.base.seeding import Stream, derive_key_data
from covey.envs.base.transition import Transition
from covey.envs.state.snapshot import RestoreFailure


class _LockstepScheduler(RolloutScheduler):
    """A scheduler that submits a request only on demand, with one call to each worker for all its chunks.

    A worker runs one call at a time, so a further call for chunks that it has taken over would never be in
    step with the first.
    """

    def submit_attempt(self, request: RolloutRequest, action_source: ActionSource) -> list[PendingCall]:
        """Submit `request` for every chunk, and return the calls."""
        unbound_task: Callable[..., Any] = request.task  # `collect_inference_rollouts`, without its request
        task = functools.partial(unbound_task, InferenceRequest(request.index, action_source))
        attempt = dataclasses.replace(request, task=task, calls=[])
        with self.lock:
            super()._submit_calls(attempt, self.pool.chunk_assignments)
        return attempt.calls

    def _submit_calls(self, request: RolloutRequest, assignments: ChunkAssignments) -> None:
        pass


@dataclass(eq=False)
class _InProcessChannel:
    """The `ActionSource` and the `Channel` of envs in the learner's process."""

    step_format: StepFormat
    arrays: StepArrays
    receive: Callable[[int], None]  # runs the policy

    def connect(self, chunk_indices: Sequence[int], resources: contextlib.ExitStack) -> Channel:
        return self  # type: ignore[return-value]

    def send(self, group: int) -> None:
        pass


class InferenceCollector(RolloutCollector):
    """The `RolloutCollector` for a `LearnerInferenceRunner`.

    With workers, a rollout runs in `receive_rollout`, on the caller's thread. Without, it runs in
    `submit_rollout`. Once it is committed, its actions replace its weights in the recovery log.

    Args:
        runner: The run's env runner.
        retry_policy: The timeouts and the restart limit of the workers.
        weight_shapes: The shapes of the policy's weights.
        rollout_shapes: The [T, B, ...] shapes of this host's rollouts.
        keep_on_device: Whether a rollout's observations and extras stay on the device.
        load_balancer: As for `RolloutCollector`.
        lag: The number of earlier rollouts that may still be on the device during a rollout.

    Raises:
        InputError: The rollouts do not fit in the device's memory.
    """

    scheduler_class = _LockstepScheduler
    _scheduler: _LockstepScheduler

    def __init__(
        self,
        runner: LearnerInferenceRunner,
        retry_policy: RetryPolicy,
        weight_shapes: PyTree,
        rollout_shapes: Transition,
        keep_on_device: bool,
        load_balancer: LoadBalancer | None = None,
        lag: int = 0,
    ) -> None:
        check_available_memory(
            tree_nbytes(rollout_shapes) * (lag + 1 if keep_on_device else 1),
            "keeping the rollouts on the learner's device",
            "Lower num_envs, rollout_steps or lag.",
            get_local_devices()[0],
        )
        frame_stack = runner.env_properties.frame_stack
        step_format = make_step_format(rollout_shapes, frame_stack, runner.chunk_size, runner.group_count)
        super().__init__(runner, step_format.chunk_count, retry_policy, load_balancer)
        self._step_format = step_format
        self._weight_shapes = weight_shapes
        self._rollout_shapes = rollout_shapes
        self._keep_on_device = keep_on_device
        self._rollouts: dict[int, DeviceRollout] = {}  # by index, from their first step until their commit
        self._session: Session | None = None
        self._interruption_reason = ""

    def start(self, pool: Pool) -> None:
        # Its threads compile the policy while the workers start, and then wait for one worker's call each.
        self._executor = ThreadPoolExecutor(self.chunk_count, "inference")
        self._policy = self._executor.submit(self._compile_policy)
        self._node = get_current_node() if pool.is_external_cluster else None
        super().start(pool)

    def close(self) -> None:
        self._close_session()
        super().close()
        if self._pool is not None:
            self._executor.shutdown(wait=False)

    def submit_rollout(self, payload: PyTree, is_last: bool) -> RolloutRequest:
        take_snapshots = self._schedule_snapshot(self._rollout_shapes.action, is_last)
        task = functools.partial(collect_inference_rollouts, take_snapshots)
        request = self._scheduler.submit_request(task, ())  # type: ignore[arg-type]
        if not self._is_remote:
            self._run_in_process(request)
        return request

    def receive_rollout(self, request: RolloutRequest) -> ReceivedRollout:
        rollout = super().receive_rollout(request)
        outcomes = rollout.transitions
        self._verified_part = _get_verified_part(outcomes)
        device_rollout = self._rollouts[request.index]
        transitions = device_rollout.merge_outcomes(outcomes)
        if rollout.transfer_bytes is not None:
            rollout.transfer_bytes["rollout_bytes"] += outcomes.reward.size * self._step_format.inputs.nbytes
        return rollout._replace(
            transitions=transitions if self._keep_on_device else to_host(transitions),
            inference_seconds=device_rollout.inference_seconds,
        )

    def commit_rollout(self, rollout: ReceivedRollout) -> None:
        recovery_log = self.recovery_log
        index = recovery_log.received_count
        recovery_log.rollout_inputs[index] = self._rollouts[index].actions.split_by_chunk()
        recovery_log.policy_carry = flatten_with_paths(self._rollouts[index].get_carry())
        super().commit_rollout(rollout._replace(transitions=self._verified_part))
        del self._rollouts[index]

    def get_crash_report(self) -> CrashReport | None:
        report = super().get_crash_report()
        if report is None:
            return None
        index = self.recovery_log.received_count
        rollout = self._rollouts.get(index)
        actions = ActionRecord(self._step_format, 0) if rollout is None else rollout.actions
        rollout_inputs = self.recovery_log.rollout_inputs | {index: actions.split_by_chunk()}
        recovery_log = dataclasses.replace(self.recovery_log, rollout_inputs=rollout_inputs)
        return report._replace(recovery_record=recovery_log.snapshot())

    def _validate_rollout(self, transitions: Transition) -> None:
        """Do nothing, since the workers have validated the rollout, and it is not on this host."""

    # Running a rollout

    def _compile_policy(self) -> DevicePolicy:
        cache = self.runner.process_cache
        key = (DevicePolicy, self._step_format)
        if key not in cache:
            cache[key] = DevicePolicy(
                self.runner, self._step_format, self._weight_shapes, self._rollout_shapes
            )
        return cache[key]

    def _begin_rollout(self, index: int, arrays: StepArrays) -> DeviceRollout:
        runner = self.runner
        policy = self._policy.result()
        chunk_specs = list(map(runner.get_chunk_spec, range(self.chunk_count)))
        key_data = [
            derive_key_data(runner.seed, Stream.ACTING, spec.chunk_index, index * runner.rollout_steps)
            for spec in chunk_specs
        ]
        if previous_rollout := self._rollouts.get(index - 1):
            carry = previous_rollout.get_carry()
        elif index > 0:
            carry = unflatten_from_paths(policy.carry_shapes, self.recovery_log.policy_carry)
        else:  # every env starts an episode, which resets its carry
            carry = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), policy.carry_shapes)
        env_indices = np.concatenate([spec.env_indices for spec in chunk_specs])
        weights = self.recovery_log.rollout_inputs[index]
        self._rollouts[index] = DeviceRollout(policy, arrays, weights, np.array(key_data), env_indices, carry)
        return self._rollouts[index]

    def _run_in_process(self, request: RolloutRequest) -> None:
        arrays = self._step_format.make_arrays()
        rollout = self._begin_rollout(request.index, arrays)
        channel = _InProcessChannel(self._step_format, arrays, rollout.select_actions)
        (call,) = self._scheduler.submit_attempt(request, channel)
        request.calls = [PendingCall(call.worker_index, functools.partial(_read_reply, call))]

    def _wait_for_request(self, request: RolloutRequest) -> dict[int, RestoreFailure]:
        if self._is_remote:
            try:
                self._run_on_workers(request)
            except BaseException:
                self._close_session()  # so that no worker waits for actions
                raise
        return super()._wait_for_request(request)

    def _run_on_workers(self, request: RolloutRequest) -> None:
        """Attempt the rollout until every chunk has completed it in the same attempt."""
        assert self._supervisor is not None
        self._supervisor.wait_for_workers(request)
        max_batch_count = 0
        stall_count = 0
        while True:
            start_time = time.perf_counter()
            restart_count = self.fault_stats.worker_restarts
            self._interruption_reason = ""
            session = self._get_session()
            rollout = self._begin_rollout(request.index, session.arrays)
            request.calls = [
                PendingCall(call.worker_index, self._executor.submit(self._watch_call, call, session).result)
                for call in self._scheduler.submit_attempt(request, session.endpoint)
            ]
            self._serve_workers(rollout, session)
            self._supervisor.wait_for_workers(request)
            has_lost_workers = self.fault_stats.worker_restarts > restart_count
            if not has_lost_workers and not self._interruption_reason:
                # The workers' own times exclude their waiting, but the timeout must allow for it.
                self._retry_policy.record_success(time.perf_counter() - start_time)
                return

            self._close_session()
            self._record_conditions(gather_results(request.calls))  # a worker reports them only once
            if not has_lost_workers and rollout.actions.batch_count <= max_batch_count:
                stall_count += 1
            max_batch_count = max(max_batch_count, rollout.actions.batch_count)
            max_restarts = self._retry_policy.max_restarts
            if stall_count > max_restarts:
                raise RunError(
                    f"the workers do not receive their actions from the learner: {self._interruption_reason} "
                    f"(consecutive failure {stall_count}; max_restarts is {max_restarts}). "
                    "With inference=learner, every worker's node must be able to connect to the learner's."
                )

    def _get_session(self) -> Session:
        """Return the session for the current assignment of chunks, and open it if there is none."""
        chunk_lists = sorted(map(list, self._scheduler.pool.chunk_assignments.values()))
        session = self._session
        if session is None or session.chunk_lists != chunk_lists:
            self._close_session()
            session = self._session = Session(self._step_format, chunk_lists, self._node)
        return session

    def _close_session(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()

    def _serve_workers(self, rollout: DeviceRollout, session: Session) -> None:
        """Select the actions of every step, or return early with the session aborted."""
        try:
            groups = list(enumerate(session.wait_for_channels()))
            for _ in range(self.runner.rollout_steps):
                for group, channels in groups:
                    for channel in channels:
                        channel.receive(group)
                    rollout.select_actions(group)
                    for channel in channels:
                        channel.send(group)
        except OSError:
            session.abort()

    def _watch_call(self, call: PendingCall, session: Session) -> WorkerReply:
        """Wait for a call. If it fails, release the learner and the other workers, which wait for it."""
        try:
            return _read_reply(call)
        except RolloutInterruptedError as error:
            self._interruption_reason = self._interruption_reason or f"worker {call.worker_index}: {error}"
            session.abort()
            return WorkerReply({}, 0.0)
        except BaseException:
            session.abort()
            raise


def _read_reply(call: PendingCall) -> WorkerReply:
    """Return a call's `ChunkRolloutResult`s, with the time in which the worker was not waiting for actions.

    With the waiting, all workers would seem to be as slow as the slowest, and none would be rebalanced.
    """
    reply = call.result()
    results = {chunk_index: result for chunk_index, (result, _) in reply.results.items()}
    _, waiting_seconds = next(iter(reply.results.values()))
    return WorkerReply(results, reply.seconds - waiting_seconds)


def _get_verified_part(outcomes: Transition) -> Transition:
    """Return what the recovery log reads of a rollout, from the host: `next_obs` has only the last step."""
    last_row_indices = get_final_step_mask(outcomes.done).sum(axis=0).cumsum() - 1
    return outcomes._replace(next_obs=tree_index(outcomes.next_obs, np.s_[:, last_row_indices]))
