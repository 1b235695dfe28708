"""Finds a node's GPUs, Vulkan devices and Edge TPUs, and matches them to what stages ask for."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, islice
from math import ceil
from pathlib import Path
from typing import NamedTuple, Self

from matrix import host
from matrix.executor import nvidia
from matrix.formatting import format_bytes
from matrix.steps import _vulkan

DEVICE_KINDS = ("gpu", "vulkan", "edgetpu")
CORAL_USB_IDS = {"1a6e:089a", "18d1:9302"}
"""A USB Edge TPU's ids before and after it has loaded its firmware."""
USB = "/dev/bus/usb"
LAVAPIPE = "llvmpipe"


class Hardware(NamedTuple):
    """A device's model and driver, which must be equal for two results to be compared."""

    model: str
    driver: str

    def __str__(self) -> str:
        return self.model + f", driver {self.driver}" * bool(self.driver)


@dataclass(frozen=True, kw_only=True)
class Device:
    """One accelerator on a node."""

    name: str
    """Unique on its node, such as `gpu-0`."""
    kinds: tuple[str, ...]
    """An NVIDIA card can be both `gpu` and `vulkan`, and is then still one device."""
    model: str
    driver: str = ""
    memory: int = 0
    capability: str = ""
    uuid: str = ""
    path: str = ""
    is_software: bool = False

    @property
    def hardware(self) -> Hardware:
        """Its model and driver."""
        return Hardware(self.model, self.driver)

    @property
    def nominal_memory(self) -> int:
        """The size that it is sold with. An H100 80GB reports 79.6 GB, and a T4 of 16GB only 15."""
        # Firmware takes part of a gigabyte, and error correction of GDDR a sixteenth of the whole.
        plain, with_ecc = (ceil(self.memory * factor / 2**30) for factor in (1, 16 / 15))
        has_ecc = plain % 8 and not with_ecc % 8 and not self.is_partition
        return (with_ecc if has_ecc else plain) << 30

    @property
    def is_partition(self) -> bool:
        """Whether it is a MIG instance, of which CUDA gives a process only one."""
        return self.uuid.startswith("MIG-")

    def __str__(self) -> str:
        facts = [str(self.hardware)]
        facts += [format_bytes(self.memory)] * bool(self.memory)
        facts += [f"compute capability {self.capability}"] * bool(self.capability)
        return ", ".join(facts)


@dataclass(frozen=True, kw_only=True)
class ResourceDemand:
    """The cores, memory and devices that a stage asks of a node."""

    cpu: float = 1
    memory: float = 0
    kind: str = ""
    """The kind of device; empty for a stage that needs none."""
    amount: float = 0
    """A fraction of one device, or a number of whole ones."""
    model: str = ""
    device_memory: float = 0
    hardware: str = ""
    """Set by the planner, so that every cell meets the same model and driver."""
    nodes: frozenset[str] = frozenset()
    """The names of preferred nodes. It goes to one of them, if any is alive and suits it."""

    @classmethod
    def of(cls, resources: Mapping[str, float], hardware: str = "") -> Self:
        """The demand of a stored task, from the resources that it held."""
        kind = next((kind for kind in DEVICE_KINDS if kind in resources), "")
        cpu, memory, amount = (resources.get(name, 0) for name in ("cpu", "memory", kind))
        return cls(cpu=cpu, memory=memory, kind=kind, amount=amount, hardware=hardware)

    @property
    def count(self) -> int:
        """How many devices it uses, wholly or in part."""
        return ceil(self.amount)

    @property
    def resources(self) -> dict[str, float]:
        """Its amounts by name, as `TaskSpec.resources` has them."""
        amounts = {"cpu": self.cpu, "memory": self.memory, self.kind: self.amount}
        return {name: float(amount) for name, amount in amounts.items() if amount}

    def accepts(self, device: Device) -> bool:
        """Whether the device is of the kind, model and size that are asked for."""
        # By whole words: an A10 is no A100.
        model = rf"(?<![a-z0-9]){re.escape(self.model)}(?![a-z0-9])" if self.model else ""
        return (
            self.kind in device.kinds
            and self.hardware in ("", str(device.hardware))
            and self.device_memory <= device.nominal_memory
            and not (device.is_partition and self.count > 1)
            and bool(re.search(model, device.model, re.IGNORECASE))
        )

    def share_of(self, device: Device) -> float:
        """The fraction of this device that it takes, grown to cover the memory that it asks for."""
        for_memory = self.device_memory / device.nominal_memory if self.device_memory else 0
        return ceil(round(100 * max(min(self.amount, 1), for_memory), 6)) / 100

    def __str__(self) -> str:
        parts = [f"{self.cpu:g} cpu"]
        parts += [f"{format_bytes(self.memory)} of memory"] * bool(self.memory)
        if self.kind:
            parts.append(
                f"{self.amount:g} {self.kind}"
                + f' of the model "{self.model}"' * bool(self.model)
                + f" with {format_bytes(self.device_memory)}" * bool(self.device_memory)
            )
        return " and ".join(parts)


def discover(declared: Mapping[str, int], *, contained: bool) -> tuple[tuple[Device, ...], str]:
    """This node's devices, and why a GPU is missing. `declared` overrides a kind's count."""
    gpus, problem = nvidia.find_gpus()
    devices = [*_with_vulkan(list(map(_gpu, gpus)), contained=contained), *edge_tpus()]
    for kind in DEVICE_KINDS:
        if kind in declared:
            found = [device for device in devices if kind in device.kinds]
            devices = [_without(kind, d) if d in found[declared[kind] :] else d for d in devices]
            devices += islice(_undiscovered(kind, found), max(0, declared[kind] - len(found)))
    return tuple(device for device in devices if device.kinds), problem


def edge_tpus(root: Path = Path("/")) -> list[Device]:
    """The Edge TPUs on PCIe and USB."""
    driver = _text(root / "sys/module/apex/version")
    devices = [
        Device(
            name=f"edgetpu-{path.name.removeprefix('apex_')}",
            kinds=("edgetpu",),
            model="Edge TPU (PCIe)",
            driver=driver,
            path=str(path),
        )
        for path in sorted(root.glob("dev/apex_[0-9]*"))
    ]
    ports = root.glob("sys/bus/usb/devices/*")
    if CORAL_USB_IDS & {f"{_text(p / 'idVendor')}:{_text(p / 'idProduct')}" for p in ports}:
        # One changes its address when it starts, so several cannot be told apart and count as one.
        usb = Device(name="edgetpu-usb", kinds=("edgetpu",), model="Edge TPU (USB)", path=USB)
        devices.append(usb)
    return devices


def _without(kind: str, device: Device) -> Device:
    return replace(device, kinds=tuple(other for other in device.kinds if other != kind))


def _gpu(gpu: nvidia.Gpu) -> Device:
    return Device(
        name=f"gpu-{gpu.index}",
        kinds=("gpu",),
        model=gpu.model,
        driver=gpu.driver,
        memory=gpu.memory,
        capability=gpu.capability,
        uuid=gpu.uuid,
    )


def _undiscovered(kind: str, found: Sequence[Device]) -> Iterator[Device]:
    """Devices to make up a declared count. GPUs stay within CUDA_VISIBLE_DEVICES."""
    ids: Iterable[object] = count()
    if kind == "gpu" and nvidia.VISIBLE in host.VARIABLES:
        ids = [name for name in nvidia.visible_names()[len(found) :] if "/" not in name]
    for name in (f"{kind}-{each}" for each in ids):
        if all(device.name != name for device in found):
            yield Device(name=name, kinds=(kind,), model=f"declared {kind}")


def _with_vulkan(gpus: list[Device], *, contained: bool) -> list[Device]:
    # In a process of its own, since a broken driver can crash whoever loads it.
    done = host.call([sys.executable, "-I", "-S", _vulkan.__file__])
    rows = [] if done.returncode else json.loads(done.stdout.splitlines()[-1])
    listed = {found.uuid: found for found in map(_vulkan.VulkanDevice._make, rows)}
    devices = [
        replace(gpu, kinds=("gpu", "vulkan")) if gpu.uuid.removeprefix("GPU-") in listed else gpu
        for gpu in gpus
    ]
    devices += [
        Device(
            name=f"vulkan-{number}",
            kinds=("vulkan",),
            model=found.name,
            driver=found.driver,
            memory=0 if found.is_software else found.memory,
            uuid=found.uuid,
            path=found.render_node,
            is_software=found.is_software,
        )
        for number, found in enumerate(listed.values())
        if found.vendor != _vulkan.NVIDIA and not (contained and found.is_software)
    ]
    # In a container the software device is the image's, whatever the host has.
    image = Device(name="vulkan-software", kinds=("vulkan",), model=LAVAPIPE, is_software=True)
    return devices + [image] * contained


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
