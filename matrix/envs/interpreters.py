"""Python interpreters: conda-forge's by version, or the user's own by path."""

import asyncio
import hashlib
import json
import logging
import shutil
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import cache as remembered
from pathlib import Path
from typing import Any, TypeVar

from packaging.version import Version

from matrix import host
from matrix.cache import manifests
from matrix.cache.directory import Cache
from matrix.envs.lock import Lock
from matrix.errors import InfrastructureError, InputError

logger = logging.getLogger(__name__)
OLDEST = Version("3.6")
CHANNELS = ["conda-forge"]
T = TypeVar("T")


@dataclass(frozen=True)
class Interpreter:
    """An installed build of Python."""

    version: str
    identity: str
    """Equal wherever the same build is installed."""
    executable: Path
    prefix: Path

    @property
    def minor(self) -> str:
        """Its version without the patch, such as 3.11."""
        return ".".join(self.version.split(".")[:2])


def is_path(request: str) -> bool:
    """Whether a Python is asked for by its path, and not by its version."""
    return "/" in request


def is_installed(cache: Cache, request: str) -> bool:
    """Whether this Python can be used without downloading it."""
    return is_path(request) or cache.has("pythons", request)


def interpreter(cache: Cache, request: str) -> Interpreter:
    """The interpreter for a path, or for a version or an identity, installed if need be."""
    if is_path(request):
        return _inspect(Path(request))
    prefix = cache.once("pythons", request, lambda prefix: _build(cache, request, prefix))
    build = next(prefix.glob("conda-meta/python-3*.json")).stem
    return Interpreter(build.split("-")[1], build, prefix / "bin" / "python", prefix)


def interpreter_of(cache: Cache, lock: Lock) -> Interpreter:
    """The interpreter of exactly the lock's build. On another node its version may mean another."""
    if is_installed(cache, lock.python):
        if (usual := interpreter(cache, lock.python)).identity == lock.interpreter:
            return usual
        if is_path(lock.python):
            raise InfrastructureError(f"Python {lock.python} is not the build that the lock names.")
    return interpreter(cache, lock.interpreter)


@remembered
def available(cache: Cache) -> list[Version]:
    """Every final release that conda-forge has, oldest first."""
    from rattler import Gateway

    gateway = Gateway(cache_dir=cache.folder("conda") / "index")
    query = gateway.query(
        CHANNELS, ["linux-64"], ["python >=3.6"], recursive=False, channel_relations="disabled"
    )
    versions = {Version(str(record.version)) for records in _wait(query) for record in records}
    return sorted(version for version in versions if not version.is_prerelease)


def _build(cache: Cache, request: str, prefix: Path) -> None:
    """Install a Python from conda-forge, and compile its standard library again.

    Half of its bytecode arrives stale, by a second that unpacking rounds. A stage keeps no
    bytecode, so each would compile those modules again.
    """
    logger.info("installing Python %s", request)
    _wait(_install(cache, request, prefix))
    # Or a write to the interpreter would reach the packages from which it is installed again.
    for name, state in manifests.scan(prefix).items():
        if state.links > 1:
            copy = shutil.copy2(prefix / name, f"{prefix / name}.copy", follow_symlinks=False)
            Path(copy).replace(prefix / name)
    library = next(prefix.glob("lib/python3*/os.py")).parent.resolve()
    # It fails on a few files that are not meant to compile, and one without bytecode still imports.
    host.call(
        [*host.DIE_WITH_PARENT, prefix / "bin" / "python", "-I", "-m", "compileall", "-qq", library]
    )


async def _install(cache: Cache, request: str, prefix: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    parts = request.split("-")
    records = await solve(
        CHANNELS,
        ["python =={1} {2}".format(*parts) if parts[1:] else f"python {request}.*"],
        gateway=Gateway(cache_dir=cache.folder("conda") / "index"),
        virtual_packages=VirtualPackage.detect(),
        channel_relations="disabled",
    )
    await install(records, prefix, cache_dir=cache.folder("conda") / "pkgs", show_progress=False)


def _wait(request: Coroutine[Any, Any, T]) -> T:
    try:
        return asyncio.run(request)
    except Exception as error:  # py-rattler's errors share no base class.
        raise InfrastructureError(
            f"cannot get Python from conda-forge: {error}. --python also takes a path."
        ) from error


@remembered
def _inspect(path: Path) -> Interpreter:
    script = (
        "import json, platform, sys; "
        "print(json.dumps([platform.python_version(), sys.base_prefix, sys.version]))"
    )
    try:
        answer = host.call([path, "-I", "-c", script]).stdout
        version, base, build = json.loads(answer)
    except (InfrastructureError, ValueError):
        raise InputError(f"python {path}: this is no Python 3 interpreter.") from None
    if Version(version.rstrip("+")) < OLDEST:
        raise InputError(f"python {path}: it is {version}, and matrix needs {OLDEST} or newer.")
    # A virtual environment or a shim stands for the installation behind it.
    prefix = Path(base).resolve()
    installed = prefix / "bin" / f"python{version.rsplit('.', 1)[0]}"
    executable = (installed if installed.exists() else path).resolve()
    content = hashlib.sha256(build.encode() + executable.read_bytes()).hexdigest()[:16]
    return Interpreter(version.rstrip("+"), f"python-{version}-{content}", executable, prefix)
