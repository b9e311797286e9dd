"""Translating each way in which Ray loses an actor into an error that names the cause."""

import re

import ray

from covey.core.errors import ClusterLostError, RunError, WorkerLostError
from covey.distributed.cluster.node_versions import summarize_ray_error
from covey.distributed.cluster.session import ClusterSession

# What any call into Ray for an actor can raise. A timeout of `ray.get` must be caught before these.
ACTOR_LOSS_ERRORS = (ray.exceptions.RayError, ClusterLostError)

_MEMORY_USAGE_PATTERN = re.compile(r"[\d.]+GB used / [\d.]+GB limit")


def translate_actor_loss(
    error: Exception, actor_name: str, node_id: str, session: ClusterSession
) -> RunError:
    """Return the error to raise for one of `ACTOR_LOSS_ERRORS`.

    Args:
        error: The error of a call to the actor.
        actor_name: The actor's name in messages.
        node_id: The actor's node, or "" if it is unknown.
        session: The session in which the actor was started.

    Returns:
        A `WorkerLostError` if a replacement may succeed, and otherwise another `RunError`.

    Raises:
        ClusterLostError: An external cluster was lost.
    """
    if session.is_private and (loss_reason := session.find_loss_reason()):
        return WorkerLostError(f"{actor_name} was lost with the local Ray cluster, since {loss_reason}")
    if isinstance(error, ClusterLostError):
        return error
    if getattr(error, "actor_init_failed", False):
        return RunError(f"{actor_name} could not start: {str(error).strip().splitlines()[-1]}")
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        usage = _MEMORY_USAGE_PATTERN.search(str(error))
        return WorkerLostError(
            f"{actor_name} was killed by Ray's memory monitor, since its node ran out of memory"
            f"{f' ({usage[0]})' if usage else ''}. If this recurs, check the env for a leak, "
            "or reduce workers, num_envs or replay_capacity"
        )
    if node_id and not session.is_private:
        for node in session.call_gcs(ray.nodes):
            if node["NodeID"] == node_id and not node["Alive"]:
                reason = (node.get("DeathReasonMessage") or "no reason given").strip().rstrip(".")
                return WorkerLostError(
                    f"{actor_name} died with its node {node['NodeManagerAddress']}: {reason}"
                )
    if isinstance(error, ray.exceptions.ActorDiedError):
        return WorkerLostError(f"{actor_name} died")
    return WorkerLostError(f"{actor_name} was lost: {summarize_ray_error(error).rstrip('.')}")
