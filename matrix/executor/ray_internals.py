"""Every use of Ray's private names, each with the reason why no public call will do.

Check these first when Ray is upgraded. A change must pass the traced test of
tests/executor/test_local_ray.py: Ray stays on loopback, and asks no cloud metadata address.
"""

import json
import logging
from typing import Any

NO_AGENTS = [
    *(f"--{agent}_agent_command=sh -c cat" for agent in ("dashboard", "runtime_env")),
    *(f"--{port}_port=1" for port in ("metrics_agent", "metrics_export", "runtime_env_agent")),
    "--dashboard_agent_listen_port=1",
]
"""Flags for a raylet. Its agents serve dashboards and `runtime_env`. It insists only that something
runs in their place, and that it need not wait to hear their ports."""
_started: list[object] = []
"""Kept for good: a node holds the pipe whose closing makes Ray's reaper end its processes."""


def start_node(**parameters: Any) -> tuple[str, set[int]]:
    """Start a node below this process. Returns its cluster's address and its processes' ids."""
    # `ray.init` cannot start a node that joins a head. Both it and `ray start` run the API server,
    # among five further Python processes that cost several times the rest.
    from ray._private import services
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class NodeWithoutApiServer(Node):  # type: ignore[misc]
        def start_api_server(self, **_: object) -> None:
            """Even with no dashboard and no usage statistics, it asks cloud metadata addresses."""

    # No setting turns the agents off: Ray always writes their commands into the raylet's.
    def without_agents(command: list[str], *more: object, **options: object) -> object:
        is_raylet = command[0] == services.RAYLET_EXECUTABLE
        return start_process(command + NO_AGENTS * is_raylet, *more, **options)

    start_process, services.start_ray_process = services.start_ray_process, without_agents
    is_head = not parameters["gcs_address"]
    node = NodeWithoutApiServer(
        RayParams(**parameters), head=is_head, shutdown_at_exit=False, spawn_reaper=True
    )
    _started.append(node)
    return node.address, {p.process.pid for group in node.all_processes.values() for p in group}


def gcs_client(address: str) -> Any:
    """A client of the head, whose `get_all_node_info` lists the nodes."""
    # `ray.nodes` serves only a driver, which needs a node here, and it takes no timeout.
    # `ray.util.state` needs the API server.
    from ray._raylet import GcsClient

    return GcsClient(address=address)


def is_adding_nodes(client: Any, timeout: int) -> bool:
    """Whether the cluster's autoscaler, of version 1 or 2, has nodes on their way."""
    # Only `ray status` tells, as text. `ray.util.state` needs the API server, and lists no such.
    from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]

    state = GetClusterStatusReply.FromString(client.get_cluster_status(timeout)).autoscaling_state
    status = client.internal_kv_get(DEBUG_AUTOSCALING_STATUS.encode(), None, timeout)
    first = json.loads(status or "{}").get("autoscaler_report") or {}
    return bool(
        state.pending_instance_requests
        or state.pending_instances
        or first.get("pending_launches")
        or first.get("pending_nodes")
    )


def local_node_ids() -> set[str]:
    """The ids of the Ray nodes whose processes are visible here."""
    # `ray.init` joins through no other, but offers no way to ask first: it waits, and then fails.
    from ray._private.services import find_node_ids

    return set(find_node_ids())


def init_driver(address: str, temp_dir: str) -> None:
    """Call `ray.init` to join a cluster through the node that has this folder."""
    import ray
    from ray._private import utils, worker
    from ray.job_config import JobConfig

    # Ray would store and log our command line, with any index's credentials. No option names a job.
    utils.get_entrypoint_name = lambda: "matrix"
    # It would print its remarks on lost nodes amid our JSON, whatever `log_to_driver` says.
    worker.print_to_stdstream = lambda *_, **__: None
    ray.init(
        address,
        # Or Ray puts the current folder on its workers' path, where a file could shadow us. The
        # public way out is a `working_dir`, which is uploaded and needs the agents.
        job_config=JobConfig(_client_job=True),
        log_to_driver=False,
        logging_level=logging.ERROR,
        # No public option picks among this host's nodes, of which one may be another run's.
        _temp_dir=temp_dir,
    )
