"""Installs the packages of a lock into a new virtual environment."""

import csv
import hashlib
import logging
import shutil
from base64 import urlsafe_b64encode
from contextlib import suppress
from pathlib import Path

from packaging.utils import canonicalize_name

from matrix import host
from matrix.cache import manifests
from matrix.cache.directory import Cache, CacheDamaged, remove
from matrix.digest import digest
from matrix.envs import sources
from matrix.envs.interpreters import Interpreter, interpreter_of
from matrix.envs.lock import Lock, is_url, pin
from matrix.envs.uv import Uv
from matrix.errors import InfrastructureError, Unresolvable

logger = logging.getLogger(__name__)
MAX_INSTALLS = 4
BYTECODE = Path(__file__).with_name("bytecode.py")


def install(uv: Uv, lock: Lock, python: Interpreter, image: str, folder: Path) -> None:
    """Make the environment in this folder, of the very files whose hashes the lock has."""
    from matrix.envs.proxy import ProxySession

    logger.info("building the environment %s, of %d packages", folder.name, len(lock.packages))
    uv.on_host("venv", "--no-project", "--python", python.executable, folder)
    wheels = [
        pin(name, sources.wheel(uv, version, python, image).as_uri())
        if sources.is_source(version)
        else _line(lock, name)
        for name, version in lock.packages.items()
        if name not in lock.from_source
    ]
    try:
        if wheels:
            with uv.cache.scratch() as scratch:
                uv.on_host(
                    *_install(uv, lock, folder, wheels, scratch),
                    *("--only-binary=:all:", "--link-mode=hardlink"),
                    call=ProxySession(uv.pages, only=lock.hashes or {}),
                )
        if lock.from_source:
            _build_sdists(uv, lock, python, image, folder)
    except Unresolvable:
        _check_files(uv, lock)
        raise


def _build_sdists(uv: Uv, lock: Lock, python: Interpreter, image: str, folder: Path) -> None:
    """Into a prefix of their own, so that no `setup.py` can write to the shared wheels."""
    from matrix.envs.proxy import ProxySession

    # A build may want another release of a package in the lock as its tool.
    sdists = {
        name: files for name, files in (lock.hashes or {}).items() if name in lock.from_source
    }
    with uv.cache.scratch() as scratch:
        built = scratch / "built"
        uv.in_sandbox(
            *_install(uv, lock, folder, [_line(lock, name) for name in lock.from_source], scratch),
            *(f"--prefix={built}", f"--exclude-newer={lock.as_of}"),
            *(f"--exclude-newer-package={name}=false" for name in lock.from_source),
            scratch=scratch,
            python=python,
            image=image,
            readable=[folder],
            call=ProxySession(uv.pages, only=sdists),
        )
        shutil.copytree(built, folder, symlinks=True, dirs_exist_ok=True, copy_function=_move)


def _line(lock: Lock, name: str) -> str:
    hashes = (lock.hashes or {}).get(name, {}).values()
    return " ".join([pin(name, lock.packages[name]), *(f"--hash=sha256:{h}" for h in hashes)])


def _install(uv: Uv, lock: Lock, folder: Path, lines: list[str], scratch: Path) -> list[str]:
    (scratch / "locked.txt").write_text("\n".join(lines))
    urls = {n: v for n, v in lock.packages.items() if is_url(v) and n in (lock.hashes or {})}
    for url in urls.values():
        uv.pages.sha256(url, uv.cache)  # The proxy gives a login only to URLs that it knows.
    return [
        *("pip", "install", "--no-deps", f"--python={folder}/bin/python", *uv.platform),
        *(*uv.refresh, *(f"--refresh-package={name}" for name in urls)),
        f"--requirements={scratch / 'locked.txt'}",
    ]


def _check_files(uv: Uv, lock: Lock) -> None:
    """A lock was once resolved, so if its files are not there, the fault is the index's."""
    from matrix.envs.proxy import ProxySession

    call, local = (
        ProxySession(uv.pages, only=lock.hashes or {}),
        {f.name for f in uv.indexes.local_files},
    )
    for name, files in call.only.items():
        if not (is_url(lock.packages[name]) or local & files.keys() or call.files(name)):
            raise InfrastructureError(
                f"the index no longer has the {next(iter(files))} that was locked: "
                "it was deleted or uploaded again. Run the job again, to lock what is there now."
            )


def _move(source: str, target: str) -> None:
    """Replace, and never write through, a file that is a link into the cache."""
    Path(source).replace(target)


def environment(uv: Uv, lock: Lock, image: str) -> Path:
    """The shared environment of a lock, built if it is missing or has been changed."""
    python = interpreter_of(uv.cache, lock)
    compiled = lock.from_source or any(map(sources.is_source, lock.packages.values()))
    system = uv.sandbox.identify(image) if compiled else uv.platform
    name = f"{lock.content_digest}-{digest(system, str(python.prefix))[:8]}"
    return uv.cache.once("environments", name, lambda path: _build(uv, lock, python, image, path))


def private_copy(cache: Cache, shared: Path, folder: Path) -> Path:
    """A copy of an environment that shares no file with it."""
    try:
        shutil.copytree(shared, folder, symlinks=True)
    finally:
        if cache.changes("environments", shared.name):
            raise CacheDamaged("an environment was changed while it was being copied.")
    for script in (folder / "bin").iterdir():
        if script.is_file() and not script.is_symlink():
            text = script.read_bytes()
            if text.startswith(b"#!") or script.name.startswith("activate"):
                script.write_bytes(text.replace(bytes(shared), bytes(folder)))
    return folder


def _build(uv: Uv, lock: Lock, python: Interpreter, image: str, folder: Path) -> None:
    manifest, evicted = uv.cache.manifest("environments", folder.name), set[str]()
    for _ in range(MAX_INSTALLS):
        install(uv, lock, python, image, folder)
        _compile(uv, python, folder)
        # In this order, a write to a linked file is seen either now or by the manifest.
        manifests.write(manifest, folder)
        if not (damaged := _evict_damaged_wheels(uv.cache, lock, folder, evicted)):
            return
        evicted |= damaged
        remove(folder)
    raise InfrastructureError(f"uv's copy of {', '.join(sorted(damaged))} keeps being changed.")


def _evict_damaged_wheels(cache: Cache, lock: Lock, folder: Path, evicted: set[str]) -> set[str]:
    """Remove the damaged ones among the unpacked wheels behind an environment, and name them.

    uv then fetches them again. Those `evicted` before are fresh, whatever their RECORD says.
    """
    unpacked: dict[str, list[Path]] = {}
    for info in cache.root.glob("uv/archive-v*/*/*.dist-info"):
        unpacked.setdefault(info.name, []).append(info)
    damaged = set()
    for installed in folder.glob("lib/python*/site-packages/*.dist-info"):
        if canonicalize_name(installed.name.partition("-")[0]) in lock.from_source:
            continue
        is_fresh, copies = installed.name in evicted, unpacked.get(installed.name, [])
        linked = [info for info in copies if _is_linked(info, installed)]
        if not (linked or is_fresh):  # Another build has evicted it since.
            damaged.add(installed.name)
        for info in linked or copies:
            if not _is_intact(cache, info, is_fresh=is_fresh):
                damaged.add(installed.name)
                with suppress(FileNotFoundError):
                    remove(info.parent.rename(cache.scratch_path()))
                cache.manifest("uv", info.parent.name).unlink(missing_ok=True)
    return damaged


def _is_linked(info: Path, installed: Path) -> bool:
    with suppress(FileNotFoundError):
        return (info / "METADATA").samefile(installed / "METADATA")
    return False


def _is_intact(cache: Cache, info: Path, *, is_fresh: bool) -> bool:
    wheel, note = info.parent, cache.manifest("uv", info.parent.name)
    states = manifests.scan(wheel)
    summary = digest({name: (s.mode, s.size, s.mtime) for name, s in states.items()}).encode()
    with suppress(FileNotFoundError):
        if noted := note.read_bytes():
            return noted == summary
    try:
        # uv renames the folder into place once it has written every file.
        if max((state.mtime for state in states.values()), default=0) > wheel.stat().st_ctime_ns:
            return False
        if not (is_fresh or _matches_record(info)):
            return False
    except (OSError, csv.Error):
        return False
    note.parent.mkdir(parents=True, exist_ok=True)
    note.write_bytes(summary)
    return True


def _matches_record(info: Path) -> bool:
    record = (info / "RECORD").read_text(encoding="utf-8", errors="replace")
    for row in csv.reader(record.splitlines()):
        if row[1:] and row[1].startswith("sha256="):
            with (info.parent / row[0]).open("rb") as file:
                found = urlsafe_b64encode(hashlib.file_digest(file, "sha256").digest())
            if found.decode().rstrip("=") != row[1].removeprefix("sha256=").rstrip("="):
                return False
    return bool(record)


def _compile(uv: Uv, python: Interpreter, folder: Path) -> None:
    store = uv.cache.folder("bytecode")
    done = host.call([*host.TIED, python.executable, "-I", "-S", BYTECODE, folder, store])
    if done.returncode:
        # Without its bytecode a release would seem slower than its neighbours.
        raise InfrastructureError(f"compiling an environment failed. {done.stderr[-500:]}")
