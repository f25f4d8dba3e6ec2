"""A Ray cluster on loopback, until standard input ends: a head that runs no work, and two nodes that each
claim a GPU. It prints its address. A raylet's process id on standard input kills its node, and adds another.
It prints a line once the cluster knows that the old one is dead.
"""

import sys
import tempfile
from pathlib import Path

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    local = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20}
    head = {"num_cpus": 0, "include_dashboard": False, **local}
    cluster = Cluster(initialize_head=True, head_node_args=head)

    def add_node():
        # Nodes that shared a folder would replace each other's copy of an upload while it is in use.
        cluster.add_node(
            num_cpus=1, num_gpus=1, temp_dir=tempfile.mkdtemp(prefix="", dir=Path.home()), **local
        )

    try:
        for _ in range(2):
            add_node()
        print(cluster.address, flush=True)
        for line in sys.stdin:
            nodes = {node.all_processes["raylet"][0].process.pid: node for node in cluster.worker_nodes}
            cluster.remove_node(nodes[int(line)], allow_graceful=False)
            add_node()
            cluster.wait_for_nodes(timeout=120)
            print("replaced", flush=True)
    finally:
        cluster.shutdown()
