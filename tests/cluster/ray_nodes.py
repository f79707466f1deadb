"""A Ray cluster of several nodes on one host. To be run only as test_ray.py does.

It prints its address, and then takes a command on each line, which it answers when that is done:
`add` starts a node of one CPU, and `remove` kills the oldest of those. `free` prints how many CPUs
are unused. The head has none, so all work goes to the other nodes.

`ray start` would post a usage report, so each node is made as `ray.cluster_utils` makes one. With
its address given, and no TPU, it asks nothing of any host but the head.
"""

import os
import sys
import tempfile

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.services import wait_for_node

SMALL = {"num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 80 << 20}


def add_node(address):
    parameters = RayParams(
        **SMALL,
        num_cpus=1,
        gcs_address=address,
        node_ip_address="127.0.0.1",
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        include_log_monitor=False,
    )
    node = Node(parameters, head=False)
    wait_for_node(address, node.plasma_store_socket_name, 120)
    return node


def remove_node(node):
    node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)


answers, sys.stdout = sys.stdout, sys.stderr  # Ray prints that a node has died.
with tempfile.TemporaryDirectory(dir="/tmp") as os.environ["RAY_TMPDIR"]:
    head = ray.init(
        address="local",
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        num_cpus=0,
        log_to_driver=False,
        _system_config={"health_check_period_ms": 1000},  # A dead node is noticed sooner.
        **SMALL,
    ).address_info
    nodes = []
    try:
        print(head["gcs_address"], file=answers, flush=True)
        for line in sys.stdin:
            if line == "add\n":
                nodes.append(add_node(head["gcs_address"]))
            elif line == "remove\n":
                remove_node(nodes.pop(0))
            print(ray.available_resources().get("CPU", 0), file=answers, flush=True)
    finally:
        for node in nodes:
            remove_node(node)
        ray.shutdown()
