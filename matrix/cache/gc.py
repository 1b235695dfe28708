"""Shrinks the cache to a size, removing nothing that a living run has used."""

# A cache has millions of links, for which pathlib takes longer than the disk does.
# ruff: noqa: PTH108, PTH116

import fcntl
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from matrix import liveness
from matrix.cache import size_limit
from matrix.cache.directory import MADE_IN_PLACE, Cache, remove
from matrix.cache.manifests import LARGE
from matrix.formatting import format_bytes

OUTPUTS = ("artefacts", "files")
DOWNLOADS = ("uv", "uv-builds", "bytecode", "conda", "git", "pages", "lists", "remade", "private")
"""Stores that keep no record of use. They go whole, and only between runs."""
WHEEL = "uv"
"""The kind of an unpacked wheel, whose name is its path in uv's store."""
REPORT_SECONDS = 5.0
SPARE = 0.2
"""An automatic collection frees this share of the limit too, or every run would need one."""
Entry = tuple[str, str]
"""A kind and a name. With no name it is a whole store."""


@dataclass(frozen=True)
class GcResult:
    """The cache's bytes before and after `gc`, and whether another run is using it."""

    before: int
    after: int
    is_in_use: bool


def enforce_limit() -> None:
    """After a run, shrink the cache if it has grown past $MATRIX_CACHE_SIZE."""
    for cache in size_limit.take_overfull():
        # The answer stands, whatever becomes of this. Of runs that end together, one does it.
        with suppress(OSError, Timeout), FileLock(cache.root / "size.lock", blocking=False):
            done = collect(limit := size_limit.limit(), cache, is_automatic=True)
            if done.before > limit:
                most, freed, left = map(format_bytes, (limit, done.before - done.after, done.after))
                _print(
                    f"the cache was over {size_limit.VARIABLE} ({most}): freed {freed}, {left} left"
                )


def collect(limit: int, cache: Cache | None = None, *, is_automatic: bool = False) -> GcResult:
    """Shrink the cache to `limit` bytes, the least recently used entries first.

    Copies of the user's small files go last: a finding cannot be replayed without them. They stay
    if the collection `is_automatic`, as does all that this process has used.
    """
    cache = cache or Cache.default()
    cache.clean_up()
    collector = Collector(cache, is_automatic=is_automatic)
    before = collector.measure()
    goal = limit * (1 - SPARE) if is_automatic and before > limit else limit
    for entry in _half_made(cache):
        collector.evict(*entry)
    used = _last_used(cache) | collector.unused_wheels() if before > limit else {}
    oldest = sorted(used, key=used.__getitem__)
    scripts = dict.fromkeys(entry for entry in oldest if _is_small_file(cache, *entry))
    last = [] if is_automatic else [*((kind, "") for kind in DOWNLOADS), *scripts]
    for entry in [*(entry for entry in oldest if entry not in scripts), *last]:
        if collector.total <= goal:
            break
        collector.report(f"the cache holds {format_bytes(collector.total)}; removing {entry[0]}")
        collector.evict(*entry)
        for wheel in collector.unused_wheels() if entry[0] == "environments" else ():
            if wheel not in used:  # That environment was the last to hold it.
                collector.evict(*wheel)
    size_limit.record(cache, collector.total)
    return GcResult(before, collector.total, collector.oldest_lease() is not None)


@dataclass
class Collector:
    """Removes entries from the cache, and keeps count of the bytes that remain.

    A file with many links counts once, until the last is removed. A folder's listing gives each
    file's inode, so only the first link to it costs a `stat`.
    """

    cache: Cache
    is_automatic: bool
    total: int = 0
    _links: Counter[int] = field(default_factory=Counter)
    _sizes: dict[int, int] = field(default_factory=dict)
    _bytecode: dict[int, str] = field(default_factory=dict)
    _wheels: dict[int, Path] = field(default_factory=dict)
    """Each unpacked wheel's METADATA, which every environment that has the wheel links to."""
    _reported_at: float = field(default_factory=time.monotonic)

    def measure(self) -> int:
        """Count the cache's bytes."""
        for kind in (*OUTPUTS, *DOWNLOADS, *MADE_IN_PLACE, "manifests", "scratch"):
            for entry in _below(self.cache.root / kind):
                if (inode := entry.inode()) not in self._sizes:
                    self._sizes[inode] = _size(entry)
                    self.total += self._sizes[inode]
                    self.report(f"measuring {kind}; {format_bytes(self.total)} so far")
                self._links[inode] += 1
                if kind == "bytecode" and not entry.is_dir():
                    self._bytecode[inode] = entry.path
        for metadata in self.cache.root.glob("uv/archive-v*/*/*.dist-info/METADATA"):
            with suppress(FileNotFoundError):
                self._wheels[metadata.stat().st_ino] = metadata
        return self.total

    def report(self, text: str) -> None:
        """Report what is going on, if nothing has been reported for a while."""
        # After a run, these lines should not push its answer off the screen.
        if time.monotonic() - self._reported_at >= REPORT_SECONDS * (5 if self.is_automatic else 1):
            self._reported_at = time.monotonic()
            _print(f"the run is over; checking {size_limit.VARIABLE}: " * self.is_automatic + text)

    def unused_wheels(self) -> dict[Entry, float]:
        """The unpacked wheels that no environment has, and when the last one had them."""
        unused = {}
        for metadata in (path for inode, path in self._wheels.items() if self._links[inode] == 1):
            with suppress(FileNotFoundError):
                if (about := metadata.stat()).st_nlink == 1:
                    name = metadata.parents[1].relative_to(self.cache.root / WHEEL)
                    unused[WHEEL, str(name)] = about.st_ctime
        return unused

    def evict(self, kind: str, name: str) -> None:
        """Remove an entry, unless it is in use or being made."""
        # A rename, since a full disk has no room even for a new folder.
        trash = self.cache.scratch_path()
        making = FileLock(f"{self.cache.root / kind / name}.lock", blocking=False)
        with suppress(Timeout, FileNotFoundError):
            with making if kind in MADE_IN_PLACE else nullcontext():
                self._move(kind, name, trash)
            self._delete(trash)

    def oldest_lease(self) -> float | None:
        """When the oldest living run began."""
        times = []
        for lease in liveness.within(self.cache.folder("leases")):
            with suppress(FileNotFoundError):
                protects = self.is_automatic or lease.name != self.cache.lease()
                if protects and liveness.is_held(lease):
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
            self._delete(self.cache.manifest(kind, Path(name).name))

    def _delete(self, top: Path) -> None:
        """Remove a file or folder in one pass, with the stored bytecode that only it had."""
        with suppress(FileNotFoundError):
            self._subtract(top.lstat().st_ino)
        for entry in _below(top):
            with suppress(OSError):
                (os.rmdir if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
            self._subtract(inode := entry.inode())
            if self._links[inode] == 1 and inode in self._bytecode:
                with suppress(OSError):
                    if os.stat(stored := self._bytecode.pop(inode)).st_nlink == 1:
                        os.unlink(stored)
                        self._subtract(inode)
        remove(top)  # What was read-only.

    def _subtract(self, inode: int) -> None:
        self._links[inode] -= 1
        if not self._links[inode]:
            self.total -= self._sizes.get(inode, 0)


def _print(text: str) -> None:
    print(f"{'gc':<12} {text}", file=sys.stderr, flush=True)


def _names(cache: Cache, kind: str) -> list[str]:
    entries = os.scandir(cache.folder(kind))
    return [e.name for e in entries if not (e.is_symlink() or e.name.endswith((".whole", ".lock")))]


def _half_made(cache: Cache) -> list[Entry]:
    return [(k, name) for k in MADE_IN_PLACE for name in _names(cache, k) if not cache.has(k, name)]


def _last_used(cache: Cache) -> dict[Entry, float]:
    used = {}
    for kind in (*OUTPUTS, *MADE_IN_PLACE):
        for name in _names(cache, kind):
            with suppress(FileNotFoundError):
                used[kind, name] = cache.marker(kind, name).stat().st_mtime
    return used


def _is_small_file(cache: Cache, kind: str, name: str) -> bool:
    with suppress(FileNotFoundError):
        return kind == "files" and (cache.root / kind / name).stat().st_size < LARGE
    return False


def _size(entry: os.DirEntry[str]) -> int:
    with suppress(FileNotFoundError):
        return entry.stat(follow_symlinks=False).st_blocks * 512
    return 0


def _below(top: Path) -> Iterator[os.DirEntry[str]]:
    """All that is in a folder, with each inner folder after its contents. No link is followed."""
    folders: list[os.DirEntry[str]] = []
    waiting = [] if top.is_symlink() else [str(top)]
    while waiting:
        with suppress(OSError):
            for entry in list(os.scandir(waiting.pop())):
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry)
                    waiting.append(entry.path)
                else:
                    yield entry
    yield from reversed(folders)
