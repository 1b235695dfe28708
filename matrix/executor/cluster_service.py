"""Starts and stops the nodes of `matrix cluster`. Each is recorded, so that only it is stopped."""

import json
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from ipaddress import IPv4Address
from pathlib import Path

import psutil

from matrix.cache.directory import Cache
from matrix.errors import InputError
from matrix.executor import ray_process
from matrix.executor.ray_head import RayHead
from matrix.executor.ray_process import RayProcess
from matrix.executor.resources import NodeResources


@dataclass(frozen=True)
class StartedNode:
    """The record of a node that matrix started: its daemon, its folder and its head's address."""

    pid: int
    home: str
    address: str

    def process(self) -> psutil.Process | None:
        """Its daemon, or None once that has ended, even if another process now has its id."""
        with suppress(psutil.Error):
            if self.home in (process := psutil.Process(self.pid)).cmdline():
                return process
        return None


def start_head(cache: Cache, ip: str | None, port: int) -> StartedNode:
    """Start a cluster's head here, making a token if the user has none."""
    ip = _checked(ip) if ip else _outer_address()
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((ip, port))
        except OSError as error:
            raise InputError(
                f"port {port} of {ip}: {error.strerror}. Give another --port."
            ) from None
    token = ray_process.cluster_token() or ray_process.make_cluster_token()
    return _start(cache, ip, token, port=port)


def join(cache: Cache, address: str, ip: str | None) -> StartedNode:
    """Start a node here that joins the cluster at this address."""
    head = RayHead.reach(address)
    if not head.token:
        raise InputError(
            f"the cluster at {address} has no token, so anyone could use this machine."
        )
    return _start(cache, _checked(ip) if ip else head.own_ip, head.token, head=head.address)


def running(cache: Cache) -> list[StartedNode]:
    """The nodes started here that still run. The records of the others are removed."""
    found = []
    for record in sorted(_records(cache).iterdir()):
        if (node := StartedNode(**json.loads(record.read_text()))).process():
            found.append(node)
        else:
            record.unlink()
    return found


def stop(cache: Cache) -> list[StartedNode]:
    """Stop the nodes started here, wait until they have gone, and return them."""
    nodes = running(cache)
    for process in filter(None, (node.process() for node in nodes)):
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    for node in nodes:
        while node.process():
            time.sleep(0.02)
    running(cache)
    return nodes


def _start(
    cache: Cache, ip: str, token: str, *, head: str | None = None, port: int = 0
) -> StartedNode:
    cpu = int(NodeResources.here().cpu)
    daemon = RayProcess(ip=ip, cpu=cpu, token=token, head=head, port=port, ends_with_parent=False)
    try:
        node = StartedNode(daemon.process.pid, str(daemon.temp_dir), daemon.address())
        (_records(cache) / f"{node.pid}.json").write_text(json.dumps(asdict(node)))
    except BaseException:
        daemon.process.terminate()
        raise
    return node


def _records(cache: Cache) -> Path:
    """The folder of this node's records. Nodes may share a home folder, and with it a cache."""
    return cache.folder(f"nodes/{socket.gethostname()}")


def _addresses() -> dict[str, str]:
    """This node's IPv4 addresses, each with its interface."""
    every = psutil.net_if_addrs().items()
    return {a.address: name for name, found in every for a in found if a.family == socket.AF_INET}


def _checked(ip: str) -> str:
    with suppress(ValueError):
        if ip in _addresses() or IPv4Address(ip).is_loopback:
            return ip
    raise InputError(f'--node-ip-address "{ip}": this machine has {", ".join(_addresses())}.')


def _outer_address() -> str:
    """The default route's address. Ray would find it by opening a socket towards Google."""
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    outward = {route[0] for route in routes if route[1] == "00000000"}
    for address, interface in _addresses().items():
        if interface in outward:
            return address
    raise InputError(f"give --node-ip-address: one of {', '.join(_addresses())}.")
