from ray import cloudpickle

from covey.distributed.cluster import node_versions
from processes import PythonProcess

PROBE_WITHOUT_COVEY_SCRIPT = """
import pickle
import sys

sys.modules["covey"] = None
with open("probe.pickle", "rb") as file:
    print(pickle.load(file)()["covey"])
"""


def test_probe_runs_on_node_without_covey(tmp_path):
    (tmp_path / "probe.pickle").write_bytes(cloudpickle.dumps(node_versions._make_probe()))
    script = PythonProcess("-c", PROBE_WITHOUT_COVEY_SCRIPT).wait()
    assert script.stdout == "(not installed)\n", script.stderr
