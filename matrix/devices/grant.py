"""Gives a stage the devices that it holds, and no others."""

import fcntl
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from matrix.devices.choice import choose
from matrix.devices.device import Demand, Device
from matrix.devices.machine import Machine
from matrix.sandbox.launch import Devices

SLOTS = 100


def granting(kind: str, devices: Sequence[Device]) -> Devices:
    gpus = [d.uuid or d.name.removeprefix("gpu-") for d in devices if "gpu" in d.kinds]
    return Devices(
        gpus=tuple(gpus),
        paths=tuple(device.path for device in devices if device.path),
        names=tuple(device.uuid or device.path or device.name for device in devices),
        has_vulkan_hardware=kind == "vulkan" and not all(d.is_software for d in devices),
    )


def local_devices(resources: Mapping[str, float], hardware: str, sandbox_kind: str) -> Devices:
    """This machine's devices for a stage that is run by hand, outside any queue."""
    demand = replace(Demand.of(resources), cpu=0, memory=0)
    if not demand.kind:
        return Devices()
    machine = Machine.here(contained=sandbox_kind == "docker")
    same = replace(demand, hardware=hardware)
    best = choose(same if machine.suits(same) else demand, [machine])
    alike = [device for device in machine.devices if best and device.hardware == best.hardware]
    return granting(demand.kind, alike[: demand.count])


@contextmanager
def holding(folder: Path, shares: Mapping[str, float]) -> Iterator[None]:
    """Wait until other runs leave these shares of the devices free. A run's own queue cannot see
    them. Each byte of a device's file is a hundredth of it, and its lock goes with the process."""
    with ExitStack() as stack:
        for name, share in sorted(shares.items()):
            file = stack.enter_context((folder / name).open("w"))
            # The byte after the last is the right to collect, or two could each get half.
            fcntl.lockf(file, fcntl.LOCK_EX, 1, SLOTS)
            held: set[int] = set()
            while not _collect(file.fileno(), held, round(share * SLOTS)):
                time.sleep(0.05)
            fcntl.lockf(file, fcntl.LOCK_UN, 1, SLOTS)
        yield


def _collect(file: int, held: set[int], wanted: int) -> bool:
    for slot in range(SLOTS):
        if len(held) < wanted:
            with suppress(BlockingIOError, PermissionError):
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
                held.add(slot)
    return len(held) >= wanted
