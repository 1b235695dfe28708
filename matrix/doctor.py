"""What a machine can run, and what it lacks for the rest."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from matrix import host
from matrix.cache import interpreters
from matrix.cache.layout import Cache
from matrix.cache.lock import Indexes
from matrix.devices.device import Device, in_bytes
from matrix.devices.machine import Machine
from matrix.errors import InfrastructureError
from matrix.releases.index import Index
from matrix.sandbox import images, shipping
from matrix.sandbox.docker import engine, engine_answers

ROOMY = 10 << 30
NO_DEVICE = {
    "gpu": "nvidia-smi lists none, so stages that ask for one are unplaceable",
    "vulkan": "none. On Debian, install libvulkan1 and mesa-vulkan-drivers",
    "edgetpu": "none at /dev/apex_N or on USB, so edgetpu-run is unplaceable",
}


class Health(StrEnum):
    OK = "ok"
    MISSING = "missing"
    """Some jobs cannot run."""
    BROKEN = "broken"
    """None can."""


@dataclass(frozen=True)
class Check:
    name: str
    health: Health
    detail: str


def examine(indexes: Indexes) -> list[Check]:
    contained = engine_answers()
    machine = Machine.here(contained=contained)
    return [
        Check("machine", Health.OK, f"{machine.cpu:g} cores, {in_bytes(machine.memory)} of memory"),
        *_cache(),
        _index(indexes),
        *(_docker() if contained else _processes()),
        *_devices(machine.devices, contained=contained),
        _program("git", "git axes and requirements"),
    ]


def _cache() -> Iterator[Check]:
    cache = Cache.default()
    try:
        with cache.scratch() as scratch:
            (scratch / "file").write_text("matrix")
            (scratch / "link").hardlink_to(scratch / "file")
    except OSError as error:
        yield Check("cache", Health.BROKEN, f"{error}. Set MATRIX_CACHE to another folder")
        return
    free = shutil.disk_usage(cache.root).free
    room = f"{cache.root}, {in_bytes(free)} free"
    yield _either("cache", free >= ROOMY, room, f"{room}. `matrix gc` makes room")
    try:
        versions = interpreters.available(cache)
        yield Check("pythons", Health.OK, f"{versions[0]} to {versions[-1]}, from conda-forge")
    except InfrastructureError as error:
        yield Check("pythons", Health.MISSING, str(error))


def _index(indexes: Indexes) -> Check:
    try:
        Index(indexes).releases("setuptools")
    except InfrastructureError as error:
        return Check("index", Health.BROKEN, str(error))
    return Check("index", Health.OK, f"{host.redact(indexes.default)} answers")


def _docker() -> Iterator[Check]:
    with engine() as client:
        yield Check("sandbox", Health.OK, f"Docker {client.version()['Version']}")
    built = [name for name in images.BASES if shipping.layers(name)]
    later = [name for name in images.BASES if name not in (*built, *images.CORAL)]
    source = "mmdebstrap" if _has("mmdebstrap") else "a pulled Debian"
    waiting = f"; {', '.join(later)} on first use, from {source}" * bool(later)
    yield Check("images", Health.OK, f"built: {', '.join(built) or 'none'}{waiting}")
    remedy = "run `matrix images build edgetpu`, or give the job a `folders` axis"
    yield _either("edgetpu_compiler", "edgetpu" in built, "in the image edgetpu", remedy)


def _processes() -> Iterator[Check]:
    reason = "no Docker engine answers, so stages are plain processes with the host's network"
    yield Check("sandbox", Health.MISSING, reason)
    yield _program("gcc", "Nuitka and builds from source")
    yield _program("edgetpu_compiler", "the step edgetpu")


def _devices(devices: Sequence[Device], *, contained: bool) -> Iterator[Check]:
    for kind, lack in NO_DEVICE.items():
        found = [Check(kind, Health.OK, str(device)) for device in devices if kind in device.kinds]
        yield from found or [Check(kind, Health.MISSING, lack)]
    if contained and any("gpu" in device.kinds for device in devices):
        yield _program("nvidia-ctk", "GPUs in containers. Install the NVIDIA Container Toolkit")


def _program(name: str, use: str) -> Check:
    return _either(name, _has(name), "on PATH", f"it is needed for {use}")


def _has(program: str) -> bool:
    return bool(shutil.which(program, path=host.VARIABLES.get("PATH")))


def _either(name: str, is_there: bool, fine: str, lacking: str) -> Check:
    return Check(name, Health.OK, fine) if is_there else Check(name, Health.MISSING, lacking)
