"""Start as many Ray nodes on loopback as the argument says. Between them they declare two GPUs.

They end when standard input does.
"""

import sys
from unittest import mock

from ray._private import ray_constants
from ray._private.node import Node
from ray._private.resource_and_label_spec import ResourceAndLabelSpec
from ray.cluster_utils import Cluster

NODE = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "no_monitor": True}

if __name__ == "__main__":
    assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray would look for this machine's public address."
    # With the dashboard and usage statistics off, Ray still starts the dashboard's process, which
    # asks the clouds' metadata addresses where it runs. Detecting a TPU asks one of them too.
    with (
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(
            ResourceAndLabelSpec, "_get_current_node_accelerator", return_value=(None, 0)
        ),
    ):
        cluster, count = Cluster(enable_token_auth=True), int(sys.argv[1])
        for _ in range(count):
            cluster.add_node(**NODE, num_cpus=2 // count, num_gpus=2 // count)
    print(cluster.address, flush=True)
    sys.stdin.read()
