"""A Ray actor that hosts one of Covey's service objects, and the handle through which it is called."""

import contextlib
import functools
import gc
import os
import pickle
import secrets
import signal
import sys
from collections.abc import Buffer, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jax
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from covey.core import pickling
from covey.core.compilation import configure_jax
from covey.core.errors import ClusterLostError, InputError, RunError, WorkerLostError, format_user_traceback
from covey.core.process_conditions import get_jax_options
from covey.distributed.cluster import connection, remote_console
from covey.distributed.cluster.resources import ResourceBundle, check_reserved_gpu
from covey.distributed.workers.actor_loss import ACTOR_LOSS_ERRORS, translate_actor_loss
from covey.distributed.workers.call_stream import StreamEndpoint, StreamServer
from covey.distributed.workers.call_transport import CallTransport
from covey.distributed.workers.error_origin import ErrorOrigin, WorkerTraceback, find_error_origin
from covey.distributed.workers.watchdog import TICK_SECONDS, Timeout

POOL_CLOSED_MESSAGE = "the pool was closed"

_TASK_GRACE_SECONDS = 0.5  # for a task to finish before termination interrupts it
_TIMEOUT_GRACE_SECONDS = 3.0  # for an actor to report that its own timeout has expired
_CLOSE_TIMEOUT_SECONDS = 10.0  # for the envs to close


class SerializedException(NamedTuple):
    """An exception in a form that can be sent to another process."""

    pickled_error: bytes
    user_traceback: str  # empty if only Covey's own errors are involved
    origin: ErrorOrigin | None

    @classmethod
    def from_exception(cls, error: BaseException) -> SerializedException:
        """Serialize `error`, or a `RunError` that describes it if it cannot be pickled and unpickled."""
        try:
            pickled_error = pickling.dumps(error)
            pickle.loads(pickled_error)
        except Exception:
            pickled_error = pickle.dumps(RunError(f"another process raised {error!r}"))
        return cls(pickled_error, format_user_traceback(error), find_error_origin(error))

    def to_exception(self) -> BaseException:
        """Return the exception, with the remote traceback as its cause."""
        error = pickle.loads(self.pickled_error)
        error.__cause__ = WorkerTraceback(self.user_traceback, self.origin) if self.user_traceback else None
        return error


class LocalClusterContext(NamedTuple):
    """What an actor on a private local cluster inherits from the driver."""

    home_directory: str  # the cluster has a temporary one, but envs need the user's
    console_address: str


@contextlib.contextmanager
def connect_for_actors(
    address: str | None, cpu_count: int, use_gpus: bool
) -> Iterator[LocalClusterContext | None]:
    """Connect to a cluster on which to start actors. The arguments are those of `connection.connect`.

    Yields:
        The context to pass to each `RayActorHandle`, which is None on an external cluster.
    """
    with connection.connect(address, cpu_count, use_gpus):
        private_directory = connection.get_private_directory()
        if private_directory is None:
            yield None
            return
        socket_path = private_directory / secrets.token_hex(4)
        with contextlib.closing(remote_console.ConsoleServer(socket_path)) as console:
            yield LocalClusterContext(str(Path.home()), console.address)


# The actor's side


class _TaskInterrupt(BaseException):
    """Interrupts the task of an actor that is being terminated. An env's `except Exception` misses it."""


class _ServiceActor:
    """The Ray actor, which sets up its process and forwards calls to a service object.

    Covey pickles the calls itself, so that no user code is loaded before the process has been set up.
    """

    def __init__(
        self,
        service_class: type,
        name: str,
        local_context: LocalClusterContext | None,
        import_paths: list[str],
        jax_options: dict[str, Any],
    ) -> None:
        if not ray.get_gpu_ids():  # Ray leaves all GPUs visible to an actor that has reserved none
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        for option, value in jax_options.items():
            jax.config.update(option, value)
        if local_context is not None:
            os.environ["HOME"] = local_context.home_directory
            connection.set_private_directory(Path(local_context.console_address).parent)
            remote_console.attach_to_console(local_context.console_address, name)
        existing_paths = [path for path in import_paths if Path(path).exists()]
        sys.path[:] = dict.fromkeys(existing_paths + sys.path)
        configure_jax()
        self._service = service_class()
        self._is_busy = False
        self._is_interrupted = False
        gc.freeze()  # otherwise every full collection traverses all of JAX's objects, and stalls a round
        signal.signal(signal.SIGUSR1, self._handle_interrupt_signal)

    def get_node_id_and_pid(self) -> tuple[str, int]:
        return ray.get_runtime_context().get_node_id(), os.getpid()

    def call(self, request: Buffer, *shared_args: Any) -> bytes | None:
        """Run a pickled call. Return its encoded result or error, or None if the actor was interrupted."""
        if self._is_interrupted:
            return None
        try:
            self._is_busy = True
            method, args = pickle.loads(request)
            return pickling.encode_message(method(self._service, *args, *shared_args))
        except _TaskInterrupt:
            return None
        except (Exception, SystemExit) as error:
            return pickling.encode_message(SerializedException.from_exception(error))
        finally:
            self._is_busy = False

    def close(self) -> None:
        self._service.close()

    def _handle_interrupt_signal(self, *_: object) -> None:
        self._is_interrupted = True
        if self._is_busy:
            raise _TaskInterrupt


class CoveyWorker(_ServiceActor):
    """The actor class of workers. Ray and `ps` show its name."""

    def __init__(self, *args: Any) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several workers may share a GPU
        super().__init__(*args)
        check_reserved_gpu("worker_gpus")

    def open_stream(self) -> StreamEndpoint:
        self._stream_server = StreamServer(ray.util.get_node_ip_address())
        return self._stream_server.endpoint

    def serve_stream(self) -> None:
        self._stream_server.serve_requests(self.call)


class CoveyLearner(_ServiceActor):
    """The actor class of learner processes. Ray and `ps` show its name."""


# The caller's side


class RayActorHandle:
    """A handle that starts a Ray actor and calls the service object in it.

    Args:
        actor_class: `CoveyWorker` or `CoveyLearner`.
        service_class: Instantiated in the actor without arguments. It must have a `close` method.
        name: The actor's name in error messages and console output.
        local_context: From `connect_for_actors`.
        resource_bundle: The resources that the actor reserves.
        cpu_only: Whether to restrict the actor's JAX to the CPU.
        **ray_options: Further options of the Ray actor.
    """

    def __init__(
        self,
        actor_class: type,
        service_class: type,
        name: str,
        local_context: LocalClusterContext | None,
        resource_bundle: ResourceBundle,
        cpu_only: bool,
        **ray_options: Any,
    ) -> None:
        self.name = name
        self._session = connection.get_session()
        self._is_terminated = False

        import_paths = [str(Path(path).absolute()) for path in sys.path]
        jax_options = get_jax_options()
        if cpu_only:
            jax_options["jax_platforms"] = "cpu"
        custom_resources = dict(resource_bundle)
        ray_options["num_cpus"] = custom_resources.pop("CPU", 0)
        ray_options["num_gpus"] = custom_resources.pop("GPU", 0)
        ray_options["resources"] = custom_resources

        remote_class = _get_remote_class(actor_class).options(**ray_options)
        actor_args = (service_class, name, local_context, import_paths, jax_options)
        with contextlib.suppress(ClusterLostError):  # the session then rejects every use of this handle
            self._actor = self._session.call_gcs(remote_class.remote, *actor_args)
            with self._session.guard_call():
                self._startup_ref = self._actor.get_node_id_and_pid.remote()
                self._transport = CallTransport(self._actor, name, use_stream=actor_class is CoveyWorker)

    def is_scheduled(self) -> bool:
        """Return whether the actor has its resources and a process, even if it is still starting."""
        # Private Ray API: the public state API needs the dashboard, and only tells that the actor is pending.
        from ray._private.state import actors

        actor_info = self._session.call_gcs(lambda: actors(self._actor._actor_id.hex()))
        return bool(actor_info and actor_info["Address"]["Port"])

    def is_started(self) -> bool:
        """Return whether the actor's startup has ended, successfully or not."""
        with self._session.guard_call():
            ready_refs, _ = ray.wait([self._startup_ref], timeout=0)
        return bool(ready_refs)

    @functools.cached_property
    def node_id(self) -> str:
        """The actor's node, or "" if it failed to start. Read it only when `is_started()` is true."""
        node_id, _ = self._get_node_id_and_pid()
        return node_id

    def call[*Args, Result](
        self, method: Callable[[Any, *Args], Result], *args: *Args, timeout: Timeout | None = None
    ) -> Callable[[], Result]:
        """Start `method(service, *args)` in the actor.

        Args:
            method: An unbound method of the service's class.
            *args: Its arguments. If the last is a `ray.ObjectRef`, the method receives the object's value.
            timeout: The actor is killed if it has not responded shortly after this time.

        Returns:
            A function that waits for the method, and returns its result or raises its error. It raises
            `WorkerLostError` if the actor has died or timed out.

        Raises:
            InputError: An argument cannot be pickled.
            RunError: The actor has been terminated.
        """
        pickled_args: list[Any] = list(args)
        shared_args = []
        if pickled_args and isinstance(pickled_args[-1], ray.ObjectRef):
            shared_args.append(pickled_args.pop())  # Ray resolves only references that are direct arguments
        try:
            request = pickling.dumps((method, pickled_args))
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(
                f"an object that the workers need cannot be pickled: {error}. "
                "Create such objects inside the env or its factory, or use workers=0."
            ) from None
        self._check_not_terminated()
        try:
            with self._session.guard_call():
                fetch_reply = self._transport.send_request(request, shared_args)
        except ACTOR_LOSS_ERRORS as error:
            return functools.partial(self._raise_loss, error)
        return functools.partial(self._wait_for_reply, fetch_reply, timeout)

    def _wait_for_reply(self, fetch_reply: Callable[[], Buffer | None], timeout: Timeout | None) -> Any:
        # A worker enforces its own timeout. This one catches a worker that is too unresponsive to do that.
        elapsed_seconds = 0.0
        while timeout is None or elapsed_seconds < timeout.seconds + _TIMEOUT_GRACE_SECONDS:
            try:
                self._check_not_terminated()
                with self._session.guard_call():
                    reply = fetch_reply()
            except ray.exceptions.GetTimeoutError:
                if remote_console.is_debugger_active():
                    elapsed_seconds = 0.0
                else:
                    elapsed_seconds += TICK_SECONDS
            except ACTOR_LOSS_ERRORS as error:
                self._raise_loss(error)
            else:
                return _decode_reply(reply)
        self._send_signal(signal.SIGKILL)
        raise WorkerLostError(f"{self.name} timed out: {timeout}")

    def _raise_loss(self, error: Exception) -> NoReturn:
        self._check_not_terminated()
        node_id, _ = self._get_node_id_and_pid()
        raise translate_actor_loss(error, self.name, node_id, self._session) from None

    def _check_not_terminated(self) -> None:
        # After Covey has disconnected, any call into Ray would start a new cluster.
        if self._is_terminated:
            raise RunError(POOL_CLOSED_MESSAGE)

    def _get_node_id_and_pid(self) -> tuple[str, int]:
        try:
            with self._session.guard_call():
                return ray.get(self._startup_ref, timeout=0)
        except ACTOR_LOSS_ERRORS:
            return "", 0

    def _send_signal(self, signal_number: int) -> bool:
        """Signal the actor's process from a task on its node. Return False if the actor never started."""
        node_id, pid = self._get_node_id_and_pid()
        if not node_id:
            return False

        # A closure is pickled by value, so the task does not have to import this module, and with it JAX.
        def send_signal() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal_number)

        same_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
        task = ray.remote(send_signal).options(num_cpus=0, scheduling_strategy=same_node)
        with contextlib.suppress(ClusterLostError):
            self._session.call_gcs(task.remote)
        return True


def terminate_actors(actors: Sequence[RayActorHandle]) -> None:
    """Let each actor close its service, interrupting its current task if necessary, and then kill it."""
    for actor in actors:
        actor._is_terminated = True
        if hasattr(actor, "_transport"):  # unless the cluster was lost before the actor's creation
            actor._transport.close()
    live_actors = [actor for actor in actors if not actor._session.find_loss_reason()]
    if live_actors:
        with contextlib.suppress(ClusterLostError), live_actors[0]._session.guard_call():
            _close_and_kill_actors(live_actors)


def _close_and_kill_actors(actors: Sequence[RayActorHandle]) -> None:
    actors_by_ref = {actor._actor.close.remote(): actor for actor in actors}
    _, late_refs = ray.wait(list(actors_by_ref), num_returns=len(actors_by_ref), timeout=_TASK_GRACE_SECONDS)
    interrupted_refs = []
    for close_ref in late_refs:
        if actors_by_ref[close_ref]._send_signal(signal.SIGUSR1):
            interrupted_refs.append(close_ref)
    ray.wait(interrupted_refs, num_returns=len(interrupted_refs), timeout=_CLOSE_TIMEOUT_SECONDS)
    for actor in actors:
        ray.kill(actor._actor)


@functools.cache
def _get_remote_class(actor_class: Any) -> Any:
    return ray.remote(actor_class)


def _decode_reply(message: Buffer | None) -> Any:
    if message is None:
        raise RunError(POOL_CLOSED_MESSAGE)
    reply = pickling.decode_message(message)
    if isinstance(reply, SerializedException):
        raise reply.to_exception()
    return reply
