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

from matrix import host
from matrix.cache.directory import Cache
from matrix.errors import InputError
from matrix.formatting import size_of

VARIABLE, DEFAULT = "MATRIX_CACHE_SIZE", "20GB"
MEASURE_AGAIN_SECONDS = 24 * 3600
_disk_used: dict[Cache, int] = {}
"""For each cache that a run is using, the disk's used bytes when it began."""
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
    if not any((environments := cache.folder("environments")).iterdir()) and not _read(cache)[1]:
        record(cache, 0)
    _disk_used[cache], changed = _used(cache), environments.stat().st_mtime_ns
    try:
        yield
    finally:
        with suppress(OSError):
            (size, measured_at), growth = _read(cache), _growth(cache)
            record(cache, size + growth, measured_at)
            if growth > 1 << 20 or environments.stat().st_mtime_ns != changed:
                _grown.add(cache)
        _disk_used.pop(cache, None)


def has_room(cache: Cache) -> bool:
    """Whether the cache seems to be under its limit."""
    return _read(cache)[0] + _growth(cache) < limit()


def take_overfull() -> Iterator[Cache]:
    """Each cache that this process has added to, and that may now be over the limit."""
    while _grown:
        size, measured_at = _read(cache := _grown.pop())
        if size > limit() or time.time() - measured_at > MEASURE_AGAIN_SECONDS:
            yield cache


def record(cache: Cache, size: int, measured_at: float | None = None) -> None:
    """Record the cache's size, by default as measured now."""
    with suppress(OSError):
        when = time.time() if measured_at is None else measured_at
        (cache.root / "size.json").write_text(json.dumps([size, when]))


def _read(cache: Cache) -> tuple[int, float]:
    with suppress(OSError, ValueError, TypeError):
        size, measured_at = json.loads((cache.root / "size.json").read_bytes())
        return int(size), float(measured_at)
    return 0, 0


def _used(cache: Cache) -> int:
    return shutil.disk_usage(cache.root).used


def _growth(cache: Cache) -> int:
    return max(0, _used(cache) - _disk_used[cache]) if cache in _disk_used else 0
