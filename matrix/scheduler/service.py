"""Nodes that outlive the command that starts them. Each is recorded, so that only it is stopped."""

import json
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from ipaddress import IPv4Address
from pathlib import Path

import psutil

from matrix.cache.layout import Cache
from matrix.devices.machine import Machine
from matrix.errors import InputError
from matrix.scheduler import settings
from matrix.scheduler.head import Head
from matrix.scheduler.starter import Daemon


@dataclass(frozen=True)
class Service:
    pid: int
    home: str
    address: str
    """Its cluster's."""

    def process(self) -> psutil.Process | None:
        """None once it has ended, even if another process now has its id."""
        with suppress(psutil.Error):
            if self.home in (process := psutil.Process(self.pid)).cmdline():
                return process
        return None


def start_head(cache: Cache, ip: str | None, port: int) -> Service:
    ip = _checked(ip) if ip else _outer_address()
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((ip, port))
        except OSError as error:
            raise InputError(
                f"port {port} of {ip}: {error.strerror}. Give another --port."
            ) from None
    return _start(cache, ip, settings.cluster_token() or settings.make_cluster_token(), port=port)


def join(cache: Cache, address: str, ip: str | None) -> Service:
    head = Head.reach(address)
    if not head.token:
        raise InputError(
            f"the cluster at {address} has no token, so anyone could use this machine."
        )
    return _start(cache, _checked(ip) if ip else head.own_ip, head.token, head=head.address)


def running(cache: Cache) -> list[Service]:
    found = []
    for record in sorted(_records(cache).iterdir()):
        if (service := Service(**json.loads(record.read_text()))).process():
            found.append(service)
        else:
            record.unlink()
    return found


def stop(cache: Cache) -> list[Service]:
    services = running(cache)
    for process in filter(None, (service.process() for service in services)):
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    for service in services:
        while service.process():
            time.sleep(0.02)
    running(cache)
    return services


def _start(cache: Cache, ip: str, token: str, *, head: str | None = None, port: int = 0) -> Service:
    cpu = int(Machine.here().cpu)
    daemon = Daemon(ip=ip, cpu=cpu, token=token, head=head, port=port, is_tied=False)
    try:
        service = Service(daemon.process.pid, str(daemon.home), daemon.address())
        (_records(cache) / f"{service.pid}.json").write_text(json.dumps(asdict(service)))
    except BaseException:
        daemon.process.terminate()
        raise
    return service


def _records(cache: Cache) -> Path:
    """Machines may share a home folder, and with it a cache."""
    return cache.folder(f"nodes/{socket.gethostname()}")


def _addresses() -> dict[str, str]:
    """This machine's, each with its interface."""
    every = psutil.net_if_addrs().items()
    return {a.address: name for name, found in every for a in found if a.family == socket.AF_INET}


def _checked(ip: str) -> str:
    with suppress(ValueError):
        if ip in _addresses() or IPv4Address(ip).is_loopback:
            return ip
    raise InputError(f'--node-ip-address "{ip}": this machine has {", ".join(_addresses())}.')


def _outer_address() -> str:
    """That of the default route. Ray would find it by opening a socket towards Google."""
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    outward = {route[0] for route in routes if route[1] == "00000000"}
    for address, interface in _addresses().items():
        if interface in outward:
            return address
    raise InputError(f"give --node-ip-address: one of {', '.join(_addresses())}.")
