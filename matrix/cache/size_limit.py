"""Tells whether the cache is over $MATRIX_CACHE_SIZE, without measuring it each time.

Measuring visits every file. So the cache records its size when it was last measured, and a run adds
what the disk has gained meanwhile. Other programs can make that too much, which costs one
measurement, or too little, which lasts a day at most.
"""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from matrix import host
from matrix.cache.directory import Cache
from matrix.errors import InputError
from matrix.formatting import size_of

VARIABLE, DEFAULT = "MATRIX_CACHE_SIZE", "20GB"
MEASURE_AGAIN_SECONDS = 24 * 3600


class SizeRecord(NamedTuple):
    """What `size.json` holds."""

    size: int = 0
    measured_at: float = 0
    disk_used: int = 0
    """When it was written, so that runs which overlap do not count the same growth twice."""


_starts: dict[Cache, tuple[SizeRecord, int]] = {}
"""For each cache that a run is using, its record and the disk's used bytes when the run began."""
_grown: set[Cache] = set()


def limit() -> int:
    """The size that the cache is kept under, in bytes."""
    try:
        return size_of(host.VARIABLES.get(VARIABLE) or DEFAULT)
    except ValueError as error:
        raise InputError(f"{VARIABLE}: {error}.") from None


@contextmanager
def watch(cache: Cache) -> Iterator[None]:
    """Add what the block writes to the cache's recorded size."""
    limit()
    environments = cache.folder("environments")
    if not any(environments.iterdir()) and not _read(cache).measured_at:
        record(cache, 0)
    used, changed = _used(cache), environments.stat().st_mtime_ns
    _starts[cache] = _read(cache), used
    try:
        yield
    finally:
        with suppress(OSError):
            record(cache, _estimate(cache), _read(cache).measured_at)
            if _used(cache) - used > 1 << 20 or environments.stat().st_mtime_ns != changed:
                _grown.add(cache)
        _starts.pop(cache, None)


def has_room(cache: Cache) -> bool:
    """Whether the cache seems to be under its limit."""
    return _estimate(cache) < limit()


def take_overfull() -> Iterator[Cache]:
    """Each cache that this process has added to, and that may now be over the limit."""
    while _grown:
        size, measured_at, _ = _read(cache := _grown.pop())
        if size > limit() or time.time() - measured_at > MEASURE_AGAIN_SECONDS:
            yield cache


def record(cache: Cache, size: int, measured_at: float | None = None) -> None:
    """Record the cache's size, by default as measured now."""
    with suppress(OSError):
        when = time.time() if measured_at is None else measured_at
        (cache.root / "size.json").write_text(json.dumps(SizeRecord(size, when, _used(cache))))


def _read(cache: Cache) -> SizeRecord:
    with suppress(OSError, ValueError, TypeError):
        size, measured_at, disk_used = json.loads((cache.root / "size.json").read_bytes())
        return SizeRecord(int(size), float(measured_at), int(disk_used))
    return SizeRecord()


def _used(cache: Cache) -> int:
    return shutil.disk_usage(cache.root).used


def _estimate(cache: Cache) -> int:
    now = _read(cache)
    if cache not in _starts:
        return now.size
    first, used = _starts[cache]
    since = now.disk_used if now != first and now.disk_used else used
    return now.size + max(0, _used(cache) - since)
