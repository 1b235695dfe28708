"""Python interpreters: conda-forge's by version, or the user's own by path."""

import asyncio
import hashlib
import json
import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache as remembered
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.version import Version

from matrix import host
from matrix.cache.directory import Cache, unshare
from matrix.envs.conda_specs import CONDA_PYTHON, CondaSpec
from matrix.envs.index_settings import IndexSettings, without_token
from matrix.envs.lock import Lock
from matrix.errors import InfrastructureError, InputError

if TYPE_CHECKING:
    from matrix.envs.channels import ChannelIndex

logger = logging.getLogger(__name__)
OLDEST = Version("3.6")
DEFAULT = IndexSettings()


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


def interpreter(cache: Cache, request: str, indexes: IndexSettings = DEFAULT) -> Interpreter:
    """The interpreter for a path, or for a version or an identity, installed if need be."""
    if is_path(request):
        return _inspect(Path(request))
    prefix = cache.once("pythons", request, lambda prefix: _build(cache, request, indexes, prefix))
    build = next(prefix.glob("conda-meta/python-3*.json")).stem
    return Interpreter(build.split("-")[1], build, prefix / "bin" / "python", prefix)


def interpreter_of(cache: Cache, lock: Lock, indexes: IndexSettings = DEFAULT) -> Interpreter:
    """The interpreter of exactly the lock's build. On another node its version may mean another.

    A conda environment's own Python loads packages' code, and so must not run on the host. A plain
    one of its minor version installs its wheels, compiles its bytecode and supervises its stages.
    """
    if CONDA_PYTHON in lock.packages:
        return interpreter(cache, request_for(lock), indexes)
    if is_installed(cache, lock.python):
        if (usual := interpreter(cache, lock.python, indexes)).identity == lock.interpreter:
            return usual
        if is_path(lock.python):
            raise InfrastructureError(f"Python {lock.python} is not the build that the lock names.")
    return interpreter(cache, lock.interpreter, indexes)


def request_for(lock: Lock) -> str:
    """What to ask for to get a plain interpreter that takes the same wheels as the lock's."""
    if CONDA_PYTHON not in lock.packages:
        return lock.python
    return ".".join(lock.packages[CONDA_PYTHON].split(".")[:2])


@remembered
def available(indexes: IndexSettings = DEFAULT) -> list[Version]:
    """Every final release that conda-forge, or the user's mirror of it, has, oldest first."""
    try:
        releases = _channel(indexes).releases(CONDA_PYTHON).values()
    except InfrastructureError as error:
        raise _unavailable(error) from error
    versions = {Version(release.version) for release in releases if not release.is_prerelease}
    return sorted(version for version in versions if version >= OLDEST)


def _channel(indexes: IndexSettings) -> "ChannelIndex":
    """The one channel that interpreters come from. They run on the host, so no other counts."""
    from matrix.envs.channels import channels_of

    return channels_of(indexes).for_interpreters


def _build(cache: Cache, request: str, indexes: IndexSettings, prefix: Path) -> None:
    """Install a Python from conda-forge, and compile its standard library again.

    Half of its bytecode arrives stale, by a second that unpacking rounds. A stage keeps no
    bytecode, so each would compile those modules again.
    """
    logger.info("installing Python %s", request)
    try:
        _install(cache, request, _channel(indexes), prefix)
    except Exception as error:  # py-rattler's errors share no base class.
        raise _unavailable(error) from None
    unshare(prefix)  # Or a write to it would reach the packages from which it is installed again.
    library = next(prefix.glob("lib/python3*/os.py")).parent.resolve()
    # It fails on a few files that are not meant to compile, and one without bytecode still imports.
    host.call(
        [*host.DIE_WITH_PARENT, prefix / "bin" / "python", "-I", "-m", "compileall", "-qq", library]
    )


def _install(cache: Cache, request: str, channel: "ChannelIndex", prefix: Path) -> None:
    from rattler import VirtualPackage, install, solve

    parts = request.split("-")
    spec = CondaSpec("python", *((f"=={parts[1]}", parts[2]) if parts[1:] else (f"{request}.*",)))
    known = [build.record for build in channel.with_dependencies([spec], datetime.now(UTC))]
    virtual = VirtualPackage.detect()
    records = asyncio.run(
        solve([], [spec.match_spec], additional_packages=known, virtual_packages=virtual)
    )
    packages, client = cache.folder("conda") / "pkgs", channel.readers[0].client
    asyncio.run(install(records, prefix, cache_dir=packages, client=client, show_progress=False))


def _unavailable(error: Exception) -> InfrastructureError:
    said = without_token(str(error)).rstrip(".")
    return InfrastructureError(
        f"cannot get Python from conda-forge: {said}. --python also takes a path."
    )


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
