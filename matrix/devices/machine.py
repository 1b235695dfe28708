"""What one machine can give to attempts."""

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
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
            cpu=counts.get("cpu", len(os.sched_getaffinity(0))),
            memory=psutil.virtual_memory().total,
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
