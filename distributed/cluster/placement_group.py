"""Reserving resources for several processes or for none, on nodes that have the driver's versions."""

import contextlib
import time
from collections.abc import Iterator

import ray
from ray.util.placement_group import PlacementGroup

from covey.core.errors import ClusterLostError, LearnerLostError
from covey.distributed.cluster import connection
from covey.distributed.cluster.node_versions import NodeVerifier
from covey.distributed.cluster.resources import ResourceRequest, wait_for_resources

_POLL_SECONDS = 0.05


@contextlib.contextmanager
def reserve_learner_hosts(
    host_count: int, resource_request: ResourceRequest, setting_names: str
) -> Iterator[PlacementGroup]:
    """Hold a placement group with the request's `worker_bundle` for each host during the block.

    Raises:
        InputError: As for `wait_for_resources`.
        RunError: As for `wait_for_resources`.
        LearnerLostError: The private cluster was lost.
    """
    session = connection.get_session()
    bundle = resource_request.worker_bundle
    verifier = NodeVerifier(bundle)
    group: PlacementGroup | None = None

    def request_group() -> PlacementGroup:
        selector = verifier.make_label_selector()
        return session.call_gcs(
            ray.util.placement_group,
            [dict(bundle)] * host_count,
            strategy="SPREAD",
            bundle_label_selector=selector and [selector] * host_count,
        )

    def remove_group() -> None:
        if group is not None:
            with contextlib.suppress(ClusterLostError):
                session.call_gcs(ray.util.remove_placement_group, group)

    def is_group_ready() -> bool:
        nonlocal group
        if not session.is_private:
            verifier.poll_nodes()
        group = group or request_group()
        table = session.call_gcs(ray.util.placement_group_table, group)
        node_ids = set(table["bundles_to_node_id"].values())
        if node_ids & session.refused_nodes.keys():
            remove_group()
            group = None
        elif table["state"] == "CREATED" and (session.is_private or node_ids <= session.verified_nodes):
            return True
        time.sleep(_POLL_SECONDS)
        return False

    def is_group_placed() -> bool:
        return group is not None and session.call_gcs(group.wait, _POLL_SECONDS)

    try:
        try:
            wait_for_resources(
                is_group_ready, host_count, "learner host", resource_request, setting_names, is_group_placed
            )
        except ClusterLostError as error:
            if not session.is_private:
                raise
            raise LearnerLostError(str(error)) from None
        assert group is not None
        yield group
    finally:
        remove_group()
