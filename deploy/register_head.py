"""Prepare the autoscaler on the head of on-premises.yaml, and write its config to ~/autoscaler.yaml.

`ray up` records the head as running only on the machine where it is typed, and gives it the workers' node
type. Ray's autoscaler would then count it as a worker, find it terminated, and stop starting nodes.
"""

import json
from pathlib import Path

from ray.autoscaler import tags

# Private Ray API: no command changes the state file of this provider.
from ray.autoscaler._private.local.node_provider import LocalNodeProvider

HEAD_NODE_TYPE = "head"


def register_head() -> None:
    config = json.loads((Path.home() / "ray_bootstrap_config.yaml").read_text())
    config["head_node_type"] = HEAD_NODE_TYPE
    config["available_node_types"][HEAD_NODE_TYPE] = {"node_config": {}, "resources": {}, "max_workers": 0}
    (Path.home() / "autoscaler.yaml").write_text(json.dumps(config))

    head_tags = {
        tags.TAG_RAY_NODE_KIND: tags.NODE_KIND_HEAD,
        tags.TAG_RAY_USER_NODE_TYPE: HEAD_NODE_TYPE,
        tags.TAG_RAY_NODE_STATUS: tags.STATUS_UP_TO_DATE,
    }
    LocalNodeProvider(config["provider"], config["cluster_name"]).create_node({}, head_tags, count=1)


if __name__ == "__main__":
    register_head()
