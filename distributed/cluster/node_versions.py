"""Refusing the nodes of an external cluster whose software differs from this process's, or cannot start."""

import functools
import logging
import sys
from collections.abc import Callable

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from covey.distributed.cluster import connection
from covey.distributed.cluster.resources import ResourceBundle, count_schedulable, get_live_nodes

type Versions = dict[str, str]  # by the name that messages use

_NODE_ID_LABEL = "ray.io/node-id"
_PACKAGE_NAMES = ("covey", "jax", "jaxlib", "numpy", "gymnasium", "optax", "ray")
# A node may lack these, and they are compared only if this process has imported them.
_SIMULATOR_NAMES = ("mujoco", "ale_py", "brax", "gymnax", "pettingzoo")
_SOURCE_PACKAGES = ("covey", "covey.core", "covey.distributed", "covey.envs", "covey.learners")
# Any other error of a probe means that its node is being lost.
_NODE_SOFTWARE_ERRORS = (
    ray.exceptions.RuntimeEnvSetupError,
    ray.exceptions.RayTaskError,
    ray.exceptions.WorkerCrashedError,
)

logger = logging.getLogger("covey")


class NodeVerifier:
    """Probes each node that can hold a bundle, and records the result in the `ClusterSession`."""

    def __init__(self, bundle: ResourceBundle) -> None:
        self._bundle = bundle
        self._session = connection.get_session()
        self._probe_refs: dict[str, ray.ObjectRef] = {}  # by node ID

    def poll_nodes(self) -> bool:
        """Probe new nodes without waiting for them. Return whether all nodes are verified or refused."""
        session = self._session
        is_complete = True
        for node_id, node in get_live_nodes().items():
            if node_id in session.verified_nodes or count_schedulable(self._bundle, [node["Resources"]]) < 1:
                continue
            if node_id not in self._probe_refs:
                strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
                probe = _get_remote_probe().options(num_cpus=0, scheduling_strategy=strategy)
                self._probe_refs[node_id] = session.call_gcs(probe.remote)
            is_complete &= self._read_probe(node_id, f"{node['NodeManagerAddress']} (ID {node_id[:8]})")
        return is_complete

    def make_label_selector(self) -> dict[str, str] | None:
        """Return the constraint that keeps Ray from scheduling on the refused nodes, if there are any."""
        node_ids = ",".join(self._session.refused_nodes)
        return {_NODE_ID_LABEL: f"!in({node_ids})"} if node_ids else None

    def _read_probe(self, node_id: str, node_name: str) -> bool:
        """Verify or refuse a node if its probe has finished, and return whether it has."""
        try:
            with self._session.guard_call():
                node_versions = ray.get(self._probe_refs[node_id], timeout=0)
            problem = _describe_differences(node_versions)
        except ray.exceptions.GetTimeoutError:
            return False
        except _NODE_SOFTWARE_ERRORS as error:
            problem = f"cannot run a process of this job: {summarize_ray_error(error)}"
        except ray.exceptions.RayError:
            del self._probe_refs[node_id]
            return False
        if problem:
            self._session.refused_nodes[node_id] = f"The node {node_name} is refused, since it {problem}"
            logger.warning("%s", self._session.refused_nodes[node_id])
        else:
            self._session.verified_nodes.add(node_id)
        return True


def summarize_ray_error(error: Exception) -> str:
    """Return the type and the last line of an error, whose message may be a whole traceback or log."""
    last_line = str(error).strip().rpartition("\n")[2].strip().rstrip(".")
    return f"{type(error).__name__}: {last_line}."


def _describe_differences(node_versions: Versions) -> str:
    differences = [
        f"{name} {node_versions[name]} where the driver has {version}"
        for name, version in _get_local_versions().items()
        if node_versions.get(name, version) != version
        and (name in sys.modules or name not in _SIMULATOR_NAMES)
    ]
    if not differences:
        return ""
    return f"has {', and '.join(differences)}. Install the same versions on every node."


@functools.cache
def _get_local_versions() -> Versions:
    return _make_probe()()


@functools.cache
def _get_remote_probe() -> ray.remote_function.RemoteFunction:
    return ray.remote(_make_probe())  # type: ignore[return-value]


def _make_probe() -> Callable[[], Versions]:
    """Return the probe as a closure, which is pickled by value and so needs no Covey on the node."""

    def read_versions() -> dict[str, str]:  # `Versions` would be pickled as a reference to this module
        import hashlib
        import importlib.metadata
        import importlib.util
        import platform
        from pathlib import Path

        versions = {"Python": platform.python_version()}
        for name in _PACKAGE_NAMES + _SIMULATOR_NAMES:
            for distribution in importlib.metadata.distributions(name=name):
                versions.setdefault(name, distribution.version)
            if name in _PACKAGE_NAMES and importlib.util.find_spec(name) is None:
                versions[name] = "(not installed)"
        if versions.get("covey") == "(not installed)":
            return versions

        # Two commits can have one version number. An editable install has a directory for each package.
        source_files = {}
        for name in _SOURCE_PACKAGES:
            spec = importlib.util.find_spec(name)
            for directory in (spec and spec.submodule_search_locations) or ():
                for path in Path(directory).rglob("*.py", recurse_symlinks=True):
                    source_files[Path(*name.split("."), path.relative_to(directory))] = path
        digest = hashlib.sha256()
        for module_path, path in sorted(source_files.items()):
            digest.update(f"{module_path}\n{path.read_text(encoding='utf-8')}".encode())
        return versions | {"Covey's source with SHA-256": digest.hexdigest()[:12]}

    return read_versions
