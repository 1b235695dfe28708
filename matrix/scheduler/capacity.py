"""What this machine can give to attempts."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import psutil

from matrix import host
from matrix.errors import InputError, Unplaceable

DEVICE_FILES = {"gpu": ("nvidia[0-9]*",), "edgetpu": ("apex_[0-9]*",)}


def capacity() -> dict[str, float]:
    """Cores, memory and devices. MATRIX_RESOURCES, such as `cpu=4,edgetpu=1`, overrides any."""
    found: dict[str, float] = {
        "cpu": len(os.sched_getaffinity(0)),
        "memory": psutil.virtual_memory().total,
        "vulkan": 1,
        **{kind: len(_device_files(kind)) for kind in DEVICE_FILES},
    }
    for item in filter(None, host.VARIABLES.get("MATRIX_RESOURCES", "").split(",")):
        if not (match := re.fullmatch(r"\s*(cpu|gpu|edgetpu)=(\d+)\s*", item)):
            raise InputError(f'MATRIX_RESOURCES: "{item}" is not cpu=N, gpu=N or edgetpu=N.')
        found[match[1]] = int(match[2])
    return found


def check_fits(resources: Mapping[str, float], available: Mapping[str, float]) -> None:
    """Ray would let a task that no node can satisfy wait for ever."""
    for kind, amount in resources.items():
        if amount > available[kind]:
            unit, scale = (" GB of", 1 << 30) if kind == "memory" else ("", 1)
            hint = " Declare one that is there with MATRIX_RESOURCES." * (kind in DEVICE_FILES)
            raise Unplaceable(
                f"it needs {amount / scale:.3g}{unit} {kind}, "
                f"and this machine has {available[kind] / scale:.3g}.{hint}"
            )


def edgetpu_paths() -> tuple[str, ...]:
    """The PCIe devices, or else the USB bus: a USB device changes its address when it starts."""
    usb = ("/dev/bus/usb",) if Path("/dev/bus/usb").is_dir() else ()
    return _device_files("edgetpu") or usb


def _device_files(kind: str) -> tuple[str, ...]:
    return tuple(str(path) for name in DEVICE_FILES[kind] for path in Path("/dev").glob(name))
