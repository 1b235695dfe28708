"""The checks of `matrix doctor`: what a node can run, and what it lacks for the rest."""

import fcntl
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from matrix import host
from matrix.cache.directory import Cache
from matrix.envs import interpreters
from matrix.envs.index_settings import IndexSettings
from matrix.envs.releases import ReleaseIndex
from matrix.errors import InfrastructureError, MatrixError
from matrix.executor.resources import NodeResources
from matrix.formatting import format_bytes
from matrix.sandbox import images
from matrix.sandbox.docker import engine, engine_answers, engine_features, image_layers
from matrix.sandbox.filesystems import network_type
from matrix.sandbox.kinds import open_sandbox
from matrix.sandbox.launch import Launch, Sandbox

ENOUGH_FREE_BYTES = 10 << 30
NO_DEVICE = {
    "gpu": "none, so stages that ask for one are unplaceable",
    "vulkan": "none. On Debian, install libvulkan1 and mesa-vulkan-drivers",
    "edgetpu": "none at /dev/apex_N or on USB, so edgetpu-run is unplaceable",
}
FALLBACK_PYTHON = "3.12"
PROBE = """
import fcntl, os, tempfile
for folder in (".", os.environ["HOME"], tempfile.gettempdir()):
    with open(os.path.join(folder, "written"), "w") as file:
        file.write("matrix")
try:
    fcntl.flock(open("../lifeline"), fcntl.LOCK_SH | fcntl.LOCK_NB)
except BlockingIOError:
    print("locked")
except OSError:
    pass
"""
CAUSES = {
    "bind source path does not exist": "The engine does not see this machine's files: it is "
    "remote, or matrix runs in a container. Share the cache and matrix's own folder with it at "
    "the same paths",
    "mounts denied": "Add the cache and matrix's own folder to Docker Desktop's file sharing",
    "permission denied": "A stage may not use the cache: it is mounted noexec, or the engine's "
    "user mapping or SELinux forbids it. Set MATRIX_CACHE to another folder",
    "container-init": "Podman needs an init for containers. Install catatonit",
    "no locks available": "The cache's filesystem has no locks. Set MATRIX_CACHE to a local folder",
    "cgroup": "The engine cannot use this machine's cgroups. A rootless one needs version 2, with "
    "memory and pids delegated to the user",
}
"""What an error's words mean, and the way out."""


class Health(StrEnum):
    """How a check came out."""

    OK = "ok"
    MISSING = "missing"
    """Some jobs cannot run."""
    BROKEN = "broken"
    """None can."""


@dataclass(frozen=True)
class Check:
    """One line of the doctor's report on a node."""

    name: str
    health: Health
    detail: str


def examine(indexes: IndexSettings) -> list[Check]:
    """Run every check on this node."""
    contained = engine_answers()
    node = NodeResources.here(contained=contained)
    attempt = _attempt(contained=contained)  # First, since it may build an image.
    return [
        Check("machine", Health.OK, f"{node.cpu:g} cores, {format_bytes(node.memory)} of memory"),
        *_cache(),
        _index(indexes),
        *(_docker() if contained else _processes()),
        attempt,
        *_devices(node, contained=contained),
        _program("git", "git axes and requirements"),
    ]


def _cache() -> Iterator[Check]:
    cache = Cache.default()
    try:
        with cache.scratch() as scratch:
            (scratch / "file").write_text("matrix")
            (scratch / "link").hardlink_to(scratch / "file")
            with (scratch / "file").open() as file:
                fcntl.flock(file, fcntl.LOCK_SH)
    except OSError as error:
        yield Check("cache", Health.BROKEN, f"{error}. Set MATRIX_CACHE to another folder")
        return
    free = shutil.disk_usage(cache.root).free
    shared = network_type(cache.root)
    room = f"{cache.root}, {format_bytes(free)} free" + f" on {shared}" * bool(shared)
    yield _either("cache", free >= ENOUGH_FREE_BYTES, room, f"{room}. `matrix gc` makes room")
    try:
        versions = interpreters.available()
        yield Check("pythons", Health.OK, f"{versions[0]} to {versions[-1]}, from conda-forge")
    except InfrastructureError as error:
        yield Check("pythons", Health.MISSING, str(error))


def _index(indexes: IndexSettings) -> Check:
    try:
        ReleaseIndex(indexes).releases("setuptools")
    except InfrastructureError as error:
        return Check("index", Health.BROKEN, str(error))
    return Check("index", Health.OK, f"{host.redact(indexes.default)} answers")


def _attempt(*, contained: bool) -> Check:
    """Run one command in the sandbox that a run would use."""
    cache, kind = Cache.default(), "docker" if contained else "process"
    try:
        with open_sandbox(kind, cache.folder("runs"), lambda _: None) as sandbox:
            sandbox.provide("cpu")
            try:
                sees_locks = _probe(cache, sandbox, sys.executable)
            except InfrastructureError as error:
                # Our own Python saves a download, but may need libraries that the image lacks.
                if not contained or _cause(error):
                    raise
                sees_locks = _probe(cache, sandbox, FALLBACK_PYTHON)
    except (MatrixError, OSError) as error:
        ways_out = [_cause(error), "--sandbox process needs no engine" * contained]
        said = [" ".join(str(error).split())[-600:].rstrip("."), *filter(None, ways_out)]
        return Check("attempt", Health.BROKEN, ". ".join(said))
    late = "; locks do not cross its mounts, so a killed run's stages end only after a delay"
    where = "in a container" if contained else "as a process"
    return Check("attempt", Health.OK, f"a command ran {where}" + late * (not sees_locks))


def _probe(cache: Cache, sandbox: Sandbox, request: str) -> bool:
    """Run `PROBE`, raising unless it passes. Returns whether it saw our liveness file's lock."""
    python = interpreters.interpreter(cache, request)
    with cache.scratch() as scratch:
        launch = Launch(
            command=(str(python.executable), "-I", "-c", PROBE),
            scratch=scratch,
            python=python.executable,
            image="cpu",
            readable=(python.prefix,),
            timeout=120,
            memory=256 << 20,
        )
        ending = sandbox.run(launch)
        if ending.disk_full:
            raise InfrastructureError("the disk is full. `matrix gc` makes room.")
        if ending.exit_code != 0 or not (scratch / "work" / "written").exists():
            raise InfrastructureError(f"a command could not write its files. {ending.log}")
    return "locked" in ending.log


def _cause(error: Exception) -> str:
    return next((cause for words, cause in CAUSES.items() if words in str(error).lower()), "")


def _docker() -> Iterator[Check]:
    features = engine_features()
    traits = {
        "rootless": features.is_rootless,
        "with SELinux's labels turned off for stages": features.has_selinux,
        "with no memory cgroup, so matrix measures memory itself": not features.limits_memory,
    }
    with engine() as client:
        about = [f"Docker {client.version()['Version']}", *filter(traits.get, traits)]
    yield Check("sandbox", Health.OK, ", ".join(about))
    built = [name for name in images.BASES if image_layers(name)]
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


def _devices(node: NodeResources, *, contained: bool) -> Iterator[Check]:
    devices = node.devices
    for kind, lack in NO_DEVICE.items():
        found = [Check(kind, Health.OK, str(device)) for device in devices if kind in device.kinds]
        yield from found
        lacking = [lack * (not found), node.gpu_problem * (kind == "gpu")]
        if any(lacking):
            yield Check(kind, Health.MISSING, ": ".join(filter(None, lacking)))
    if contained and any("gpu" in device.kinds for device in devices):
        yield _program("nvidia-ctk", "GPUs in containers. Install the NVIDIA Container Toolkit")


def _program(name: str, use: str) -> Check:
    return _either(name, _has(name), "on PATH", f"it is needed for {use}")


def _has(program: str) -> bool:
    return bool(shutil.which(program, path=host.VARIABLES.get("PATH")))


def _either(name: str, is_there: bool, fine: str, lacking: str) -> Check:
    return Check(name, Health.OK, fine) if is_there else Check(name, Health.MISSING, lacking)
