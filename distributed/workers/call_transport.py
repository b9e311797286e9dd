"""The route of each call to a Ray actor: its call stream where possible, and otherwise a Ray call."""

import contextlib
import functools
import os
import threading
from collections.abc import Buffer, Callable, Sequence
from typing import Any

import ray

from covey.core.errors import WorkerLostError
from covey.distributed.workers.call_stream import PendingReply, StreamClient, StreamEndpoint
from covey.distributed.workers.watchdog import TICK_SECONDS


class CallTransport:
    """Delivers requests to the `call` method of an actor, in order.

    The actor reads its stream inside one long Ray call, `serve_stream`. So Ray keeps the two routes in order,
    and reports the loss of the actor or its node as the error of that call.

    Args:
        actor: Ray's handle of the actor.
        name: The actor's name in error messages.
        use_stream: Whether the actor has `open_stream` and `serve_stream`.
    """

    def __init__(self, actor: Any, name: str, use_stream: bool) -> None:
        self._actor = actor
        self._name = name
        self._lock = threading.Lock()
        self._is_closed = False
        self._stream: StreamClient | None = None
        self._serving_ref: ray.ObjectRef | None = None  # of `serve_stream`, unless the stream is paused
        requires_tls = os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")  # the stream is unencrypted
        self._endpoint_ref = actor.open_stream.remote() if use_stream and not requires_tls else None

    def send_request(self, request: bytes, shared_args: Sequence[Any]) -> Callable[[], Buffer | None]:
        """Start a call, with `shared_args` as further arguments that Ray resolves.

        Returns:
            A function that returns the reply. It raises what `ray.get` does with a timeout of `TICK_SECONDS`,
            or `WorkerLostError` if only the stream has failed.
        """
        with self._lock:
            self._connect_if_listening()
            stream = self._stream
            if stream is not None and stream.is_open and not shared_args:
                if self._serving_ref is None:
                    self._serving_ref = self._actor.serve_stream.remote()
                reply = stream.send_request(request)
                return functools.partial(self._fetch_reply, stream, reply, self._serving_ref)
            if stream is not None and self._serving_ref is not None:
                stream.pause_server()
                self._serving_ref = None
            reply_ref = self._actor.call.remote(request, *shared_args)
            return lambda: ray.get(reply_ref, timeout=TICK_SECONDS)

    def close(self) -> None:
        """Close the stream, so that the actor goes on to its next Ray call."""
        with self._lock:
            self._is_closed = True
            if self._stream is not None:
                self._stream.close()

    def _fetch_reply(
        self, stream: StreamClient, reply: PendingReply, serving_ref: ray.ObjectRef
    ) -> Buffer | None:
        try:
            content = stream.wait_for_reply(reply, TICK_SECONDS)
        except OSError as error:
            if self._is_closed:
                return None
            ray.get(serving_ref, timeout=TICK_SECONDS)  # raises if the actor is the cause
            raise WorkerLostError(f"the connection to {self._name} was lost: {error}") from None
        if content is None and not self._is_closed:
            ray.get(serving_ref, timeout=0)  # a lost node, unlike a dead process, leaves the connection open
            raise ray.exceptions.GetTimeoutError
        return content

    def _connect_if_listening(self) -> None:
        if self._endpoint_ref is None:
            return
        try:
            endpoint = ray.get(self._endpoint_ref, timeout=0)
            threading.Thread(target=self._connect_stream, args=[endpoint], daemon=True).start()
        except ray.exceptions.GetTimeoutError:
            return
        except ray.exceptions.RayError:
            pass  # if the actor has failed, the call reports that
        self._endpoint_ref = None

    def _connect_stream(self, endpoint: StreamEndpoint) -> None:
        with contextlib.suppress(OSError):  # a firewall may admit only Ray's ports
            self._stream = StreamClient(endpoint)
            if self._is_closed:
                self._stream.close()
