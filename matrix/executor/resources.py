"""A node's cores, memory and devices: measuring them, choosing among them and locking them."""

import fcntl
import math
import os
import re
import socket
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import psutil

from matrix import host
from matrix.errors import InputError, Unplaceable
from matrix.executor.devices import DEVICE_KINDS, Device, ResourceDemand, discover
from matrix.formatting import format_bytes
from matrix.sandbox.launch import GrantedDevices, Sandbox

MAX_NODES_IN_MESSAGE = 4
SLOTS = 100


@dataclass(frozen=True, kw_only=True)
class NodeResources:
    """What one node can give to attempts."""

    name: str
    cpu: float
    memory: float
    devices: tuple[Device, ...] = ()
    gpu_problem: str = ""
    """Why it has no GPU, or fewer than it should."""

    @classmethod
    def here(cls, *, contained: bool | None = None) -> Self:
        """Measure this node. Devices are listed only if `contained` says where stages run."""
        counts = declared_counts()
        devices, problem = ((), "") if contained is None else discover(counts, contained=contained)
        return cls(
            name=socket.gethostname(),
            cpu=counts.get("cpu", usable_cores()),
            memory=usable_memory(),
            devices=devices,
            gpu_problem=problem,
        )

    def suits(self, demand: ResourceDemand) -> bool:
        """Whether the node could meet this demand when it has nothing else to do."""
        return (
            demand.cpu <= self.cpu
            and demand.memory <= self.memory
            and (not demand.kind or sum(map(demand.accepts, self.devices)) >= demand.count)
        )

    def describe(self, kind: str) -> str:
        """What it has, for a message to a stage that asked for this kind of device."""
        devices = [str(device) for device in self.devices if kind in device.kinds]
        listed = "; ".join(f"{devices.count(text)} {text}" for text in dict.fromkeys(devices))
        accelerators = f" and {listed or f'no {kind}'}" * bool(kind)
        accelerators += f" ({self.gpu_problem})" * bool(kind == "gpu" and self.gpu_problem)
        memory = format_bytes(self.memory)
        return f"{self.name} has {self.cpu:g} cpu, {memory} of memory{accelerators}"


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
    """The bytes that this process may use: the node's, or its cgroups' limit."""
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


def declared_counts() -> Mapping[str, int]:
    """The counts that MATRIX_RESOURCES sets, such as `cpu=4,edgetpu=1`."""
    counts = {}
    for item in filter(None, host.VARIABLES.get("MATRIX_RESOURCES", "").split(",")):
        if not (match := re.fullmatch(rf"\s*(cpu|{'|'.join(DEVICE_KINDS)})=(\d{{1,4}})\s*", item)):
            raise InputError(
                f'MATRIX_RESOURCES: "{item}" is not cpu=N, gpu=N, vulkan=N or edgetpu=N.'
            )
        counts[match[1]] = int(match[2])
    return counts


def choose_device(demand: ResourceDemand, nodes: Sequence[NodeResources]) -> Device | None:
    """A device of the model and driver that a demand gets; None if it needs no device.

    It is one for a whole run, so that a difference between devices is never blamed on a release.
    Real before software, then the newest driver, which suits most releases, then the commonest.
    """
    fitting = [
        device
        for node in nodes
        for device in node.devices
        if demand.accepts(device) and node.suits(replace(demand, hardware=str(device.hardware)))
    ]
    if not (fitting if demand.kind else any(node.suits(demand) for node in nodes)):
        descriptions = [node.describe(demand.kind) for node in nodes[:MAX_NODES_IN_MESSAGE]]
        raise Unplaceable(f"it needs {demand}, but {'. '.join(descriptions)}. See `matrix doctor`.")
    counts = Counter(device.hardware for device in fitting)

    def merit(device: Device) -> tuple[bool, list[int], int, str]:
        driver = [int(number) for number in re.findall(r"\d+", device.driver)]
        return not device.is_software, driver, counts[device.hardware], device.model

    return max(fitting, key=merit, default=None)


def grant_devices(kind: str, devices: Sequence[Device]) -> GrantedDevices:
    """What a sandbox must know to give a stage these devices."""
    gpus = [d.uuid or d.name.removeprefix("gpu-") for d in devices if "gpu" in d.kinds]
    return GrantedDevices(
        gpus=tuple(gpus),
        paths=tuple(device.path for device in devices if device.path),
        names=tuple(device.uuid or device.path or device.name for device in devices),
        has_vulkan_hardware=kind == "vulkan" and not all(d.is_software for d in devices),
    )


def local_devices(
    resources: Mapping[str, float], hardware: str, sandbox: Sandbox
) -> GrantedDevices:
    """This node's devices for a stage that is run by hand, outside any queue."""
    demand = replace(ResourceDemand.of(resources), cpu=0, memory=0)
    if not demand.kind:
        return GrantedDevices()
    node = NodeResources.here(contained=sandbox.is_container)
    same = replace(demand, hardware=hardware)
    best = choose_device(same if node.suits(same) else demand, [node])
    alike = [device for device in node.devices if best and device.hardware == best.hardware]
    return grant_devices(demand.kind, alike[: demand.count])


@contextmanager
def lock_devices(folder: Path, shares: Mapping[str, float]) -> Iterator[None]:
    """Hold these shares of the devices against other runs, which a run's own queue cannot see.

    Each byte of a device's file is a hundredth of it, and its lock goes with the process.
    """
    with ExitStack() as stack:
        for name, share in sorted(shares.items()):
            file = stack.enter_context((folder / name).open("w"))
            # The byte after the last is the right to collect, or two could each get half.
            fcntl.lockf(file, fcntl.LOCK_EX, 1, SLOTS)
            held: set[int] = set()
            while not _lock_slots(file.fileno(), held, round(share * SLOTS)):
                time.sleep(0.05)
            fcntl.lockf(file, fcntl.LOCK_UN, 1, SLOTS)
        yield


def _lock_slots(file: int, held: set[int], wanted: int) -> bool:
    for slot in range(SLOTS):
        if len(held) < wanted:
            with suppress(BlockingIOError, PermissionError):
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
                held.add(slot)
    return len(held) >= wanted
