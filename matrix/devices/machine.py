"""What one machine can give to attempts."""

import math
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from matrix import host
from matrix.devices.device import KINDS, Demand, Device, in_bytes
from matrix.devices.discovery import discover
from matrix.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Machine:
    name: str
    cpu: float
    memory: float
    devices: tuple[Device, ...] = ()

    @classmethod
    def here(cls, *, contained: bool | None = None) -> Self:
        """Its devices are looked for only once it is known whether stages run in containers."""
        counts = declared()
        return cls(
            name=socket.gethostname(),
            cpu=counts.get("cpu", usable_cores()),
            memory=usable_memory(),
            devices=() if contained is None else discover(counts, contained=contained),
        )

    def suits(self, demand: Demand) -> bool:
        """Whether it could take this when it has nothing else to do."""
        return (
            demand.cpu <= self.cpu
            and demand.memory <= self.memory
            and (not demand.kind or sum(map(demand.accepts, self.devices)) >= demand.count)
        )

    def offer(self, kind: str) -> str:
        """What it has, for a message to a stage that asked for this kind of device."""
        devices = [str(device) for device in self.devices if kind in device.kinds]
        listed = "; ".join(f"{devices.count(text)} {text}" for text in dict.fromkeys(devices))
        accelerators = f" and {listed or f'no {kind}'}" * bool(kind)
        return f"{self.name} has {self.cpu:g} cpu, {in_bytes(self.memory)} of memory{accelerators}"


def usable_cores(root: Path = Path("/")) -> int:
    """The whole cores that this process may use, given its affinity and its cgroups' quotas."""
    cores = [len(os.sched_getaffinity(0))]
    for folder in _cgroups("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No quota is "max", or in version 1 negative.
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                cores += [max(1, math.floor(quota / period))] * (quota > 0)
    return min(cores)


def usable_memory(root: Path = Path("/")) -> int:
    """The bytes that this process may use: the machine's, or its cgroups' limit."""
    sizes = [psutil.virtual_memory().total]
    for folder in _cgroups("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                sizes.append(int((folder / name).read_text()))
    return min(sizes)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroups and all above them. A container may have its own at the top."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top = root / "sys/fs/cgroup" / (controller if controllers else "")
                own = Path(path.lstrip("/"))
                yield from (top / folder for folder in (own, *own.parents))


def declared() -> Mapping[str, int]:
    """MATRIX_RESOURCES, such as `cpu=4,edgetpu=1`."""
    counts = {}
    for item in filter(None, host.VARIABLES.get("MATRIX_RESOURCES", "").split(",")):
        if not (match := re.fullmatch(rf"\s*(cpu|{'|'.join(KINDS)})=(\d{{1,4}})\s*", item)):
            raise InputError(
                f'MATRIX_RESOURCES: "{item}" is not cpu=N, gpu=N, vulkan=N or edgetpu=N.'
            )
        counts[match[1]] = int(match[2])
    return counts
