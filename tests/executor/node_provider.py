"""A node provider for Ray's own autoscaler, whose nodes are processes on loopback.

As a program it is one node. It starts as matrix's do, without the API server, which would ask
cloud metadata addresses; but it has a worker group's resources, and not matrix's label.
"""

import itertools
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from ray.autoscaler.node_provider import NodeProvider

from matrix.executor import ray_internals

HEAD = "127.0.0.1:6379"
EVENTS = Path("/tmp/history")


class LoopbackProvider(NodeProvider):
    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        head = {"ray-node-type": "head", "ray-user-node-type": "head"}
        self._tags = {"head": head | {"ray-node-status": "up-to-date"}}
        self._processes, self._numbers = {}, itertools.count()
        EVENTS.touch()

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        for _ in range(count):
            group = tags["ray-user-node-type"]
            name = f"{group}-{next(self._numbers)}"
            own = {"RAY_CLOUD_INSTANCE_ID": name, "RAY_NODE_TYPE_NAME": group}
            self._processes[name] = subprocess.Popen(
                [sys.executable, __file__, json.dumps(resources), HEAD],
                env=os.environ | own | node_config | {"MATRIX_CACHE": f"/tmp/cache-{name}"},
                start_new_session=True,
            )
            self._tags[name] = tags | {"ray-node-status": "up-to-date"}
            _record("start", name)

    def terminate_node(self, node_id):
        if self._tags.pop(node_id, None):
            with suppress(ProcessLookupError):
                os.killpg(self._processes[node_id].pid, signal.SIGKILL)
            _record("end", node_id)

    def non_terminated_nodes(self, tag_filters):
        return [name for name, tags in [*self._tags.items()] if tag_filters.items() <= tags.items()]

    def is_running(self, node_id):
        return node_id in self._tags

    def node_tags(self, node_id):
        return self._tags.get(node_id, {})

    def internal_ip(self, node_id):
        return "127.0.0.1"


def _record(event, name):
    with EVENTS.open("a") as file:
        print(event, name, file=file)


if __name__ == "__main__":
    resources, head = json.loads(sys.argv[1]), next(iter(sys.argv[2:]), None)
    ray_internals.start_node(
        node_ip_address="127.0.0.1",
        gcs_address=head,
        gcs_server_port=None if head else 6379,
        num_cpus=resources.pop("CPU", 0),
        num_gpus=resources.pop("GPU", 0),
        memory=resources.pop("memory", None),
        resources=resources | {"TPU": 0},
        object_store_memory=100 << 20,
        # Nodes that start together on one machine would choose the same names.
        raylet_socket_name=f"/tmp/raylet-{os.getpid()}",
        plasma_store_socket_name=f"/tmp/store-{os.getpid()}",
        no_monitor=True,
        include_log_monitor=False,
    )
    Path("/tmp/started").touch()
    signal.pause()
