"""`matrix gc`: shrinks the cache to a size, removing nothing that a living run has used."""

import fcntl
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from filelock import FileLock, Timeout

from matrix import liveness
from matrix.cache.directory import MADE_IN_PLACE, Cache, remove

OUTPUTS = ("artefacts", "files")
DOWNLOADS = ("uv", "uv-builds", "bytecode", "conda", "git", "pages", "lists", "remade", "private")
"""Stores that others link to. They keep no record of use, so they go whole, and between runs."""


@dataclass(frozen=True)
class GcResult:
    """The cache's bytes before and after `gc`, and whether another run is using it."""

    before: int
    after: int
    is_in_use: bool


def collect(limit: int, cache: Cache | None = None) -> GcResult:
    """Shrink the cache to `limit` bytes: outputs, downloads, then environments, oldest first."""
    cache = cache or Cache.default()
    cache.clean_up()
    collector = Collector(cache, DiskUsage(cache))
    before = collector.usage.total
    for kind, name in _half_made(cache):
        collector.evict(kind, name)
    downloads = [(kind, "") for kind in DOWNLOADS]
    for kind, name in (
        *_oldest_first(cache, OUTPUTS),
        *downloads,
        *_oldest_first(cache, MADE_IN_PLACE),
    ):
        if collector.usage.total > limit:
            collector.evict(kind, name)
    return GcResult(before, collector.usage.total, collector.oldest_lease() is not None)


class DiskUsage:
    """The cache's bytes on disk. A file with many links counts once, until the last is removed."""

    def __init__(self, cache: Cache) -> None:
        self._links: Counter[int] = Counter()
        self.total = 0
        for kind in (*OUTPUTS, *DOWNLOADS, *MADE_IN_PLACE, "scratch"):
            for about in _stats_below(cache.root / kind):
                self.total += about.st_blocks * 512 * (about.st_ino not in self._links)
                self._links[about.st_ino] += 1

    def subtract(self, folder: Path) -> None:
        for about in _stats_below(folder):
            self._links[about.st_ino] -= 1
            self.total -= about.st_blocks * 512 * (self._links[about.st_ino] == 0)


@dataclass(frozen=True)
class Collector:
    """Removes entries from the cache, and keeps count of the bytes that remain."""

    cache: Cache
    usage: DiskUsage

    def evict(self, kind: str, name: str) -> None:
        """Remove an entry, or with no name a whole store, unless it is in use or being made."""
        # A rename, since a full disk has no room even for a new folder.
        trash = self.cache.scratch_path()
        making = FileLock(f"{self.cache.root / kind / name}.lock", blocking=False)
        with suppress(Timeout, FileNotFoundError):
            with making if kind in MADE_IN_PLACE else nullcontext():
                self._move(kind, name, trash)
            self.usage.subtract(trash)
            remove(trash)

    def oldest_lease(self) -> float | None:
        times = []
        for lease in liveness.within(self.cache.folder("leases")):
            with suppress(FileNotFoundError):
                if lease.name != self.cache.lease() and liveness.is_held(lease):
                    times.append(lease.stat().st_mtime)
        return min(times, default=None)

    def _move(self, kind: str, name: str, trash: Path) -> None:
        marker = self.cache.marker(kind, name)
        with self.cache.gc_lock(fcntl.LOCK_EX):
            since = self.oldest_lease()
            if since and (not name or (marker.exists() and marker.stat().st_mtime >= since)):
                return
            if marker.suffix == ".whole":
                marker.unlink(missing_ok=True)
            (self.cache.root / kind / name).rename(trash)
            remove(self.cache.manifest(kind, name))


def _names(cache: Cache, kind: str) -> list[str]:
    entries = os.scandir(cache.folder(kind))
    return [e.name for e in entries if not (e.is_symlink() or e.name.endswith((".whole", ".lock")))]


def _half_made(cache: Cache) -> list[tuple[str, str]]:
    return [(k, name) for k in MADE_IN_PLACE for name in _names(cache, k) if not cache.has(k, name)]


def _oldest_first(cache: Cache, kinds: tuple[str, ...]) -> list[tuple[str, str]]:
    used = {}
    for kind in kinds:
        for name in _names(cache, kind):
            with suppress(FileNotFoundError):
                used[kind, name] = cache.marker(kind, name).stat().st_mtime
    return sorted(used, key=used.__getitem__)


def _stats_below(top: Path) -> Iterator[os.stat_result]:
    inner = (f"{at}/{name}" for at, folders, files in os.walk(top) for name in folders + files)
    for path in chain([str(top)], inner):
        with suppress(FileNotFoundError):
            yield os.lstat(path)
