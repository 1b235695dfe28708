"""Builds the environment of a lock, once, from files hard-linked out of uv's cache."""

from pathlib import Path

from matrix import host
from matrix.cache import sources
from matrix.cache.install import install
from matrix.cache.interpreters import Interpreter, interpreter_of
from matrix.cache.lock import Lock
from matrix.cache.uv import Uv
from matrix.digest import digest
from matrix.errors import InfrastructureError

BYTECODE = Path(__file__).with_name("bytecode.py")


def environment(uv: Uv, lock: Lock, image: str) -> Path:
    python = interpreter_of(uv.cache, lock)
    compiled = lock.from_source or any(map(sources.is_source, lock.packages.values()))
    system = uv.sandbox.identify(image) if compiled else uv.platform
    name = f"{lock.content_digest}-{digest(system, str(python.prefix))[:8]}"
    return uv.cache.once("environments", name, lambda path: _build(uv, lock, python, image, path))


def _build(uv: Uv, lock: Lock, python: Interpreter, image: str, folder: Path) -> None:
    install(uv, lock, python, image, folder)
    store = uv.cache.folder("bytecode")
    done = host.call([*host.TIED, python.executable, "-I", "-S", BYTECODE, folder, store])
    if done.returncode:
        # Without its bytecode a release would seem slower than its neighbours.
        raise InfrastructureError(f"compiling an environment failed. {done.stderr[-500:]}")
