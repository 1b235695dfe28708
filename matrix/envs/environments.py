"""Builds the cached environment of a lock, and repairs damage to the packages behind it."""

import csv
import hashlib
import logging
import os
import shutil
from base64 import urlsafe_b64encode
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from packaging.utils import canonicalize_name

from matrix import host
from matrix.cache import manifests
from matrix.cache.directory import Cache, CacheDamaged, remove, unshare
from matrix.digest import digest
from matrix.envs import conda_packages, conda_prefix, sources
from matrix.envs.conda_specs import CONDA_PYTHON
from matrix.envs.installer import Installer
from matrix.envs.interpreters import Interpreter, interpreter_of
from matrix.envs.lock import Lock, is_url, pin
from matrix.errors import InfrastructureError, MatrixError, Unresolvable

logger = logging.getLogger(__name__)
MAX_INSTALLS = 4
BYTECODE = Path(__file__).with_name("bytecode.py")


def environment(installer: Installer, lock: Lock, image: str) -> Path:
    """The shared environment of a lock, built if it is missing or has been changed."""
    python = interpreter_of(installer.cache, lock, installer.indexes)
    compiled = lock.from_source or any(map(sources.is_source, lock.packages.values()))
    system = installer.sandbox.identify(image) if compiled or lock.has_conda else installer.platform
    name = f"{lock.content_digest}-{digest(system, str(python.prefix))[:8]}"
    manifest = installer.cache.manifest("environments", name)
    build = partial(_build, installer, lock, python, image, manifest)
    return installer.cache.once("environments", name, build)


def private_copy(installer: Installer, lock: Lock, image: str, folder: Path) -> Path:
    """A copy of a lock's environment that shares no file with it."""
    cache, shared = installer.cache, environment(installer, lock, image)
    if lock.has_conda:  # Its path is written into its libraries, so it is installed anew.
        python = interpreter_of(cache, lock, installer.indexes)
        with cache.scratch() as scratch:
            _build(installer, lock, python, image, scratch / "manifest", folder, private=True)
        return folder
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


def _build(
    installer: Installer,
    lock: Lock,
    python: Interpreter,
    image: str,
    manifest: Path,
    folder: Path,
    *,
    private: bool = False,
) -> None:
    logger.info("building the environment %s, of %d packages", folder.name, len(lock.packages))
    evicted = set[str]()
    for _ in range(MAX_INSTALLS):
        packages = conda_packages.unpacked(installer, conda_packages.locked_files(lock))
        try:
            if packages:
                _install_with_conda(installer, lock, packages, python, image, folder)
            else:
                installer.uv.on_host("venv", "--no-project", "--python", python.executable, folder)
                _install(installer, lock, python, image, folder)
        except MatrixError:
            if not (damaged := conda_packages.damaged(installer, packages)):
                raise
        else:
            _compile_bytecode(installer.cache, python, folder)
            # In this order, a write to a linked file is seen either now or by the manifest.
            manifests.write(manifest, folder)
            damaged = _evict_damaged_wheels(installer.cache, lock, folder, evicted)
            if not (damaged := damaged | conda_packages.damaged(installer, packages)):
                if private:
                    unshare(folder)
                return
        evicted |= damaged
        remove(folder)
    raise InfrastructureError(f"the copy of {', '.join(sorted(damaged))} keeps being changed.")


def _install_with_conda(
    installer: Installer,
    lock: Lock,
    packages: Mapping[conda_packages.LockedFile, Path],
    python: Interpreter,
    image: str,
    folder: Path,
) -> None:
    """Link conda's packages, and put the wheels on top.

    uv would run the environment's Python on the host. So it fills a virtual environment at the
    same path beforehand, whose scripts then name the right interpreter.
    """
    hashes = {name: files for name, files in (lock.hashes or {}).items() if name not in lock.urls}
    wheels = replace(lock, packages=lock.pypi_packages, hashes=hashes, urls={})
    has_python = CONDA_PYTHON in lock.packages
    with installer.cache.scratch() as scratch:
        (aside := scratch / "wheels").mkdir()
        if wheels.packages or not has_python:
            installer.uv.on_host("venv", "--no-project", "--python", python.executable, folder)
            own = [name for name, state in manifests.scan(folder).items() if state.links]
            _install(installer, wheels, python, image, folder)
            for name in own if has_python else ():
                (folder / name).unlink()
            folder.rename(aside)
        conda_prefix.link(installer, packages, python, image, folder)
        conda_prefix.add_wheels(packages, wheels.packages, aside, folder)


def _install(
    installer: Installer, lock: Lock, python: Interpreter, image: str, folder: Path
) -> None:
    """Fill the virtual environment in this folder with the very files whose hashes the lock has."""
    wheels = [
        pin(name, sources.wheel(installer, version, python, image).as_uri())
        if sources.is_source(version)
        else _hashed_pin(lock, name)
        for name, version in lock.packages.items()
        if name not in lock.from_source
    ]
    try:
        if wheels:
            with installer.cache.scratch() as scratch:
                command = _install_command(installer, lock, folder, wheels, scratch)
                command += ["--only-binary=:all:", "--link-mode=hardlink"]
                installer.uv.on_host(*command, session=installer.uv.proxy_session(lock.hashes))
        if lock.from_source:
            _build_sdists(installer, lock, python, image, folder)
    except Unresolvable:
        _check_files(installer, lock)
        raise


def _build_sdists(
    installer: Installer, lock: Lock, python: Interpreter, image: str, folder: Path
) -> None:
    """Build sdists into a prefix of their own, so that no `setup.py` can write to shared wheels."""
    # A build may want another release of a package in the lock as its tool.
    sdists = {n: files for n, files in (lock.hashes or {}).items() if n in lock.from_source}
    lines = [_hashed_pin(lock, name) for name in lock.from_source]
    with installer.cache.scratch() as scratch:
        built = scratch / "built"
        installer.uv.in_sandbox(
            *_install_command(installer, lock, folder, lines, scratch),
            *(f"--prefix={built}", f"--exclude-newer={lock.as_of}"),
            *(f"--exclude-newer-package={name}=false" for name in lock.from_source),
            scratch=scratch,
            python=python,
            image=image,
            readable=[folder],
            session=installer.uv.proxy_session(sdists),
        )
        # Replace, and never write through, a file that is a link into the cache.
        shutil.copytree(built, folder, symlinks=True, dirs_exist_ok=True, copy_function=os.replace)


def _hashed_pin(lock: Lock, name: str) -> str:
    hashes = (lock.hashes or {}).get(name, {}).values()
    return " ".join([pin(name, lock.packages[name]), *(f"--hash=sha256:{h}" for h in hashes)])


def _install_command(
    installer: Installer, lock: Lock, folder: Path, lines: list[str], scratch: Path
) -> list[str]:
    (scratch / "locked.txt").write_text("\n".join(lines))
    urls = {n: v for n, v in lock.packages.items() if is_url(v) and n in (lock.hashes or {})}
    for url in urls.values():  # The proxy gives a login only to URLs that it knows.
        installer.pages.sha256(url, installer.cache)
    return [
        *("pip", "install", "--no-deps", f"--python={folder}/bin/python", *installer.platform),
        *(*installer.uv.refresh_flags, *(f"--refresh-package={name}" for name in urls)),
        f"--requirements={scratch / 'locked.txt'}",
    ]


def _check_files(installer: Installer, lock: Lock) -> None:
    """Raise an infrastructure error if the index has lost a locked file: no version is to blame."""
    proxy = installer.uv.proxy_session(lock.hashes)
    local = {file.name for file in installer.indexes.local_files}
    for name, files in proxy.only.items():
        if not (is_url(lock.packages[name]) or local & files.keys() or proxy.files(name)):
            raise InfrastructureError(
                f"the index no longer has the {next(iter(files))} that was locked: "
                "it was deleted or uploaded again. Run the job again, to lock what is there now."
            )


def _evict_damaged_wheels(cache: Cache, lock: Lock, folder: Path, evicted: set[str]) -> set[str]:
    """Remove the damaged ones among the unpacked wheels behind an environment, and name them.

    uv then fetches them again. Those `evicted` before are fresh, whatever their RECORD says.
    """
    unpacked: dict[str, list[Path]] = {}
    for info in cache.root.glob("uv/archive-v*/*/*.dist-info"):
        unpacked.setdefault(info.name, []).append(info)
    damaged = set()
    # conda has a link from python3.1 to python3.11.
    for installed in {
        path.resolve() for path in folder.glob("lib/python*/site-packages/*.dist-info")
    }:
        name = canonicalize_name(installed.name.partition("-")[0])
        if name in lock.from_source or (lock.has_conda and name not in lock.packages):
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
    wheel, checked = info.parent, cache.manifest("uv", info.parent.name)
    states = manifests.scan(wheel)
    summary = digest({name: (s.mode, s.size, s.mtime) for name, s in states.items()}).encode()
    with suppress(FileNotFoundError):
        if stored := checked.read_bytes():
            return stored == summary
    try:
        # uv renames the folder into place once it has written every file.
        if max((state.mtime for state in states.values()), default=0) > wheel.stat().st_ctime_ns:
            return False
        if not (is_fresh or _matches_record(info)):
            return False
    except (OSError, csv.Error):
        return False
    checked.parent.mkdir(parents=True, exist_ok=True)
    checked.write_bytes(summary)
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


def _compile_bytecode(cache: Cache, python: Interpreter, folder: Path) -> None:
    store = cache.folder("bytecode")
    done = host.call(
        [*host.DIE_WITH_PARENT, python.executable, "-I", "-S", BYTECODE, folder, store]
    )
    if done.returncode:
        # Without its bytecode a release would seem slower than its neighbours.
        raise InfrastructureError(f"compiling an environment failed. {done.stderr[-500:]}")
