"""Finds this machine's NVIDIA GPUs, Vulkan devices and Edge TPUs."""

import csv
import json
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from matrix import host
from matrix.devices.device import KINDS, Device
from matrix.steps import _vulkan

NVIDIA_FIELDS = "index,uuid,name,memory.total,driver_version,compute_cap"
CORAL_USB_IDS = {"1a6e:089a", "18d1:9302"}
"""Before and after it has loaded its firmware."""
USB = "/dev/bus/usb"
LAVAPIPE = "llvmpipe"


def discover(declared: Mapping[str, int], *, contained: bool) -> tuple[Device, ...]:
    """`declared` overrides how many there are of a kind."""
    devices = [*_with_vulkan(nvidia_gpus(), contained=contained), *edge_tpus()]
    for kind in KINDS:
        if kind in declared:
            found = [device for device in devices if kind in device.kinds]
            devices = [_without(kind, d) if d in found[declared[kind] :] else d for d in devices]
            devices += [
                Device(name=f"{kind}-{number}", kinds=(kind,), model=f"declared {kind}")
                for number in range(len(found), declared[kind])
            ]
    return tuple(device for device in devices if device.kinds)


def nvidia_gpus() -> list[Device]:
    """Those that CUDA_VISIBLE_DEVICES leaves to us, if it is set."""
    visible = host.VARIABLES.get("CUDA_VISIBLE_DEVICES")
    chosen = [name.strip() for name in (visible or "").split(",") if name.strip()]
    return [
        Device(
            name=f"gpu-{index}",
            kinds=("gpu",),
            model=model,
            driver=driver,
            memory=int(megabytes) << 20 if megabytes.isdigit() else 0,
            capability="".join(capability),
            uuid=uuid,
        )
        # Drivers before 510 refuse the question about compute capability.
        for index, uuid, model, megabytes, driver, *capability in _nvidia_smi(NVIDIA_FIELDS)
        or _nvidia_smi(NVIDIA_FIELDS.removesuffix(",compute_cap"))
        if visible is None or index in chosen or any(map(uuid.startswith, chosen))
    ]


def edge_tpus(root: Path = Path("/")) -> list[Device]:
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
        devices += [
            Device(name="edgetpu-usb", kinds=("edgetpu",), model="Edge TPU (USB)", path=USB)
        ]
    return devices


def _without(kind: str, device: Device) -> Device:
    return replace(device, kinds=tuple(other for other in device.kinds if other != kind))


def _nvidia_smi(fields: str) -> list[list[str]]:
    if not (program := shutil.which("nvidia-smi", path=host.VARIABLES.get("PATH"))):
        return []
    done = host.call([program, f"--query-gpu={fields}", "--format=csv,noheader,nounits"])
    rows = csv.reader([] if done.returncode else done.stdout.splitlines(), skipinitialspace=True)
    return [row for row in rows if len(row) == len(fields.split(","))]


def _with_vulkan(gpus: list[Device], *, contained: bool) -> list[Device]:
    # In a process of its own, since a broken driver can crash whoever loads it.
    done = host.call([sys.executable, "-I", "-S", _vulkan.__file__])
    rows = [] if done.returncode else json.loads(done.stdout.splitlines()[-1])
    listed = {found.uuid: found for found in map(_vulkan.Device._make, rows)}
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
