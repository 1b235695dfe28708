"""Where things are in the cache, how an entry is made exactly once, and which are in use.

A process that uses the cache holds a lease, and touches each entry that it uses. An entry is safe
from `gc` if it was touched after the oldest living lease began.
"""

import fcntl
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache as remembered
from pathlib import Path
from typing import Self

from filelock import FileLock
from platformdirs import user_cache_path

from matrix import host, liveness
from matrix.cache import manifests
from matrix.errors import InfrastructureError

MADE_IN_PLACE = ("environments", "pythons", "sources", "wheels", "conda-packages")
"""The kinds of entry that count only with a marker. The others arrive whole, by a rename."""
_checked: set[Path] = set()
"""The entries that this process has made, or compared with their manifests."""


class CacheDamaged(InfrastructureError):
    """Something that an attempt reads from the cache has changed, so the attempt does not count."""

    is_retryable = False


@dataclass(frozen=True)
class Cache:
    """The cache's folder on one node. An entry is a file or folder at `root/kind/name`."""

    root: Path

    @classmethod
    def default(cls) -> Self:
        """The cache at $MATRIX_CACHE, or else in the user's cache folder."""
        chosen = host.VARIABLES.get("MATRIX_CACHE")
        return cls((Path(chosen).expanduser() if chosen else user_cache_path("matrix")).resolve())

    def folder(self, kind: str) -> Path:
        """The folder of one kind of entry, created if it is missing."""
        path = self.root / kind
        path.mkdir(parents=True, exist_ok=True)
        return path

    def once(self, kind: str, name: str, make: Callable[[Path], object]) -> Path:
        """The entry, made by `make` unless a thread or process has already finished it.

        It is made in place, because interpreters and environments cannot be moved. A marker
        beside it says that it is whole and on disk; what a killed maker left is thrown away, and
        so is an entry that has changed since.
        """
        path = self.folder(kind) / name
        if not (path in _checked and self.use(kind, name)):
            with FileLock(f"{path}.lock"):
                period = self._read_only_period()
                is_checked = path in _checked or self._was_checked(kind, name, period)
                if not is_checked and self.has(kind, name):
                    self._discard_if_changed(kind, name)
                if not self.use(kind, name):
                    self.marker(kind, name).unlink(missing_ok=True)
                    self.manifest(kind, name).unlink(missing_ok=True)
                    remove(path)
                    make(path)
                    if not self.manifest(kind, name).exists():
                        manifests.write(self.manifest(kind, name), path)
                    self.marker(kind, name).touch()
                if not is_checked:
                    self._note_checked(kind, name, period)
                _checked.add(path)
        return path

    def changes(self, kind: str, name: str) -> list[str]:
        """What has changed in an entry of `once`. If anything has, it will be made again."""
        path, period = self.root / kind / name, self._read_only_period()
        if self._was_checked(kind, name, period):
            return []
        if not manifests.changes(self.manifest(kind, name), path):
            self._note_checked(kind, name, period)
            return []
        with FileLock(f"{path}.lock"):  # Or this could discard what another has just made again.
            return self._discard_if_changed(kind, name)

    def _read_only_period(self) -> str:
        """A name for the time since a run last began or ended, if all that live use containers.

        Their stages cannot write to the cache, so an entry need be checked only once in that time.
        """
        with suppress(FileNotFoundError):
            since = (runs := self.root / "runs").stat().st_mtime_ns
            living = [path.name for path in liveness.within(runs) if liveness.is_held(path)]
            if living and all(name.startswith("docker-") for name in living):
                return f"{since} {sorted(living)}"
        return ""

    def _was_checked(self, kind: str, name: str, period: str) -> bool:
        with suppress(OSError):
            return bool(period) and self.marker(kind, name).read_bytes() == period.encode()
        return False

    def _note_checked(self, kind: str, name: str, period: str) -> None:
        """Write the period into the entry's marker, unless that has just been removed."""
        with suppress(OSError):
            if period and kind in MADE_IN_PLACE:
                with self.marker(kind, name).open("r+b") as marker:
                    marker.write(period.encode())
                    marker.truncate()

    def _discard_if_changed(self, kind: str, name: str) -> list[str]:
        path, manifest = self.root / kind / name, self.manifest(kind, name)
        # Earlier releases wrote no manifests. Their environments, which stages could change, are
        # quick to make again; a wheel may have taken hours.
        if kind != "environments" and self.has(kind, name) and not manifest.exists():
            manifests.write(manifest, path)
        if changed := manifests.changes(manifest, path):
            self.marker(kind, name).unlink(missing_ok=True)
            for inner in changed:
                # A new time shows the damage in the store that the file is linked from, too.
                with suppress(OSError):
                    os.utime(path / inner, follow_symlinks=False)
        return changed

    def manifest(self, kind: str, name: str) -> Path:
        """Where the record of an entry's contents is kept."""
        return self.root / "manifests" / kind / name

    def marker(self, kind: str, name: str) -> Path:
        """The file that shows that the entry is complete, and by its time when it was last used."""
        beside = self.root / kind / f"{name}.whole"
        # A large file has one too, so that its own time changes only when it is written to.
        is_beside = kind in MADE_IN_PLACE or (kind == "files" and beside.exists())
        return beside if is_beside else self.root / kind / name

    def has(self, kind: str, name: str) -> bool:
        """Whether the entry exists and is complete. Unlike `use`, this does not keep it."""
        return self.marker(kind, name).exists() and (self.root / kind / name).exists()

    def use(self, kind: str, name: str) -> bool:
        """Whether the entry is there. If so, it stays for as long as this process lives."""
        self.lease()
        with self.gc_lock(fcntl.LOCK_SH):
            if found := self.has(kind, name):
                os.utime(self.marker(kind, name))
        return found

    @remembered  # noqa: B019
    def lease(self) -> str:
        """The name of this process's liveness file, made on first use, which `gc` respects."""
        name = secrets.token_hex(6)
        with self.gc_lock(fcntl.LOCK_SH):
            liveness.hold(self.folder("leases") / name)
        return name

    @contextmanager
    def gc_lock(self, mode: int) -> Iterator[None]:
        """Lock out `gc`: shared to claim an entry, exclusive for `gc` to check and remove one."""
        # On NFS a shared lock needs the file open for reading, and an exclusive one for writing.
        with (self.folder("leases") / "turnstile.lock").open("a+") as file:
            fcntl.flock(file, mode)
            yield

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder from which the cache's files can be hard-linked."""
        folder = self.scratch_path()
        folder.mkdir(mode=0o700)
        try:
            yield folder
        finally:
            remove(folder)

    def scratch_path(self) -> Path:
        """An unused temporary path, which `clean_up` removes once this process has died."""
        return self.folder("scratch") / f"{self.lease()}-{secrets.token_hex(4)}"

    def clean_up(self) -> None:
        """Remove the leases and the temporary folders of processes that have died."""
        leases = self.folder("leases")
        for folder in self.folder("scratch").iterdir():
            if not liveness.is_held(leases / folder.name.partition("-")[0]):
                remove(folder)
        for lease in liveness.within(leases):
            if not liveness.is_held(lease):
                lease.unlink(missing_ok=True)


def unshare(folder: Path) -> None:
    """Put a copy in place of each hard link in the folder."""
    for name, state in manifests.scan(folder).items():
        if state.links > 1:
            copy = shutil.copy2(folder / name, f"{folder / name}.copy", follow_symlinks=False)
            Path(copy).replace(folder / name)


def remove(folder: Path) -> None:
    """Remove all that can be removed, read-only folders too. Links are not followed."""
    with suppress(OSError):
        folder.unlink()
    shutil.rmtree(folder, ignore_errors=True)
    for parent, folders, _ in os.walk(folder):
        for path in (Path(parent), *(Path(parent, name) for name in folders)):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
