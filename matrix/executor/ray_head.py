"""Connects to a cluster's head, with a clear message where Ray would wait for minutes or abort."""

import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any, Self

from matrix.errors import InfrastructureError, InputError
from matrix.executor import ray_internals, ray_process
from matrix.executor.ray_daemon import LABEL

DEFAULT_PORT = 6379
TIMEOUT_SECONDS = 15


@dataclass(frozen=True, kw_only=True)
class RayNode:
    """Ray's own record of a node."""

    id: str
    host: str
    ip: str
    is_alive: bool
    is_head: bool
    is_ours: bool
    resources: dict[str, float]
    temp_dir: str
    socket: str


@dataclass(frozen=True)
class RayHead:
    """A connection to a cluster's head, which can list its nodes without being a driver."""

    address: str
    own_ip: str
    """The address by which this node reaches the head."""
    token: str | None
    client: Any

    @classmethod
    def reach(cls, given: str) -> Self:
        """Connect to the head at the HOST:PORT that the user gave, with the user's token."""
        address, own_ip = _locate(given)
        token = ray_process.cluster_token()
        os.environ.update(ray_process.ray_variables(token))
        from ray.exceptions import AuthenticationError

        try:
            head = cls(address, own_ip, token, ray_internals.gcs_client(address))
            head.client.get_all_node_info(timeout=TIMEOUT_SECONDS)
        except AuthenticationError:
            raise InputError(
                f"the cluster at {given} {'refuses this' if token else 'wants a'} token. Copy the "
                f"head's {ray_process.token_file().name} to {ray_process.token_file()}, "
                "or set RAY_AUTH_TOKEN."
            ) from None
        except Exception as error:  # Ray's errors of connection share no base class.
            raise InfrastructureError(f"no Ray head answers at {given}: {error}") from error
        return head

    def ray_nodes(self) -> list[RayNode]:
        """Every node that the head knows, living or dead, the head first."""
        try:
            infos = self.client.get_all_node_info(timeout=TIMEOUT_SECONDS).values()
        except Exception as error:
            raise InfrastructureError(f"the head at {self.address} is silent: {error}") from error
        found = [
            RayNode(
                id=info.node_id.hex(),
                host=info.node_manager_hostname,
                ip=info.node_manager_address,
                is_alive=info.state == info.ALIVE,
                is_head=info.is_head_node,
                is_ours=LABEL in info.labels,
                resources=dict(info.resources_total),
                temp_dir=info.temp_dir,
                socket=info.raylet_socket_name,
            )
            for info in infos
        ]
        return sorted(found, key=lambda node: (not node.is_head, node.host, node.ip))

    def is_adding_nodes(self) -> bool:
        """Whether an autoscaler has nodes on their way."""
        try:
            return ray_internals.is_adding_nodes(self.client, TIMEOUT_SECONDS)
        except Exception as error:
            raise InfrastructureError(f"the head at {self.address} is silent: {error}") from error

    def local_temp_dir(self) -> str | None:
        """The folder of a usable Ray node here, if any. Ray lets a driver in through no other."""
        ids = ray_internals.local_node_ids()
        here = (node for node in self.ray_nodes() if node.is_alive and node.id in ids)
        return next((node.temp_dir for node in here if os.access(node.socket, os.W_OK)), None)


def attach(address: str, temp_dir: str | Path) -> None:
    """Become a Ray driver, through the node that has this folder."""
    try:
        ray_internals.init_driver(address, str(temp_dir))
    except Exception as error:
        raise InfrastructureError(f"cannot join Ray at {address}: {error}") from error


def detach() -> None:
    """Stop being a Ray driver."""
    import ray

    # With the head gone, it would never return.
    leaving = Thread(target=ray.shutdown, daemon=True)
    leaving.start()
    leaving.join(TIMEOUT_SECONDS / 3)


def _locate(given: str) -> tuple[str, str]:
    """The head's IP:PORT, and our own address on the way to it."""
    match = re.fullmatch(r"([\w.-]+)(?::(\d{1,5}))?", given)
    if not match or int(match[2] or 0) > 65535:
        raise InputError(
            f'--address "{given}": write the head\'s HOST:PORT, such as 10.0.0.5:6379.'
        )
    port = int(match[2] or DEFAULT_PORT)
    reason = "it is no host name"
    with suppress(UnicodeError), socket.socket() as probe:
        probe.settimeout(TIMEOUT_SECONDS)
        try:
            probe.connect((match[1], port))
            return f"{probe.getpeername()[0]}:{port}", probe.getsockname()[0]
        except OSError as error:
            reason = error.strerror or str(error)
    raise InfrastructureError(
        f"no Ray head answers at {given}: {reason}. `matrix cluster start --head` starts one."
    )
