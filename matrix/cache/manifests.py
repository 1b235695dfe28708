"""Records what a folder of the cache holds, so that a later change to it is noticed.

Read-only modes would not do: a stage owns the files and may change their modes, and a package that
copies one of its own files expects to be able to write to the copy.
"""

import ctypes
import json
import os
import secrets
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

LARGE = 16 << 20
"""From this size on a file is linked and not copied, and read again only when it was touched."""
MAX_FSYNCS = 64
MAX_KNOWN_CHECKSUMS = 200_000
_known_checksums: dict[tuple[int, int, int], int | None] = {}
"""By inode, size and time: most of an environment's files are links to those of the last one."""


class FileState(NamedTuple):
    """What `lstat` says of a file. Of a folder, only the mode counts."""

    mode: int
    size: int = 0
    mtime: int = 0
    inode: int = 0
    ctime: int = 0
    links: int = 0


def scan(folder: Path) -> dict[str, FileState]:
    """The state of all that is in a folder, by relative path. Links are not followed."""
    found, waiting, start = {}, [str(folder)], len(str(folder)) + 1
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                s = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(s.st_mode):
                    waiting.append(entry.path)
                    found[entry.path[start:]] = FileState(s.st_mode)
                else:
                    found[entry.path[start:]] = FileState(
                        s.st_mode, s.st_size, s.st_mtime_ns, s.st_ino, s.st_ctime_ns, s.st_nlink
                    )
    return found


def write(manifest: Path, folder: Path) -> None:
    """Record the folder as it is now, once all of it is on disk."""
    states = scan(folder)
    rows = {
        name: [*state, _known_checksum(f"{folder}/{name}", state)] for name, state in states.items()
    }
    inner = (folder / name for name, state in states.items() if not stat.S_ISLNK(state.mode))
    flush([folder, *islice(inner, MAX_FSYNCS)])
    _save(manifest, rows)


def changes(manifest: Path, folder: Path) -> list[str]:
    """The paths that were added, removed or written to since the manifest was written."""
    try:
        rows = json.loads(manifest.read_bytes())
    except (FileNotFoundError, ValueError):
        return ["."]
    states, is_stale = scan(folder), False
    changed = [name for name in rows.keys() ^ states.keys() if not _is_bytecode(name)]
    for name, now in states.items():
        if not (row := rows.get(name)) or tuple(row[:-1]) == now:
            continue
        then = FileState(*row[:-1])
        if _is_bytecode(name) and now.inode != then.inode:
            continue
        if (now.mode, now.size, now.mtime) != (then.mode, then.size, then.mtime):
            changed.append(name)
        elif now.links == then.links:  # Otherwise a new link explains the new ctime.
            if _checksum(f"{folder}/{name}", now) != row[-1]:
                changed.append(name)
            rows[name], is_stale = [*now, row[-1]], True
    if is_stale and not changed:
        with suppress(OSError):
            _save(manifest, rows)
    return sorted(changed)


def flush(paths: Iterable[Path]) -> None:
    """Wait until these files and folders of one file system are on disk."""
    some = list(islice(paths, MAX_FSYNCS + 1))
    if len(some) <= MAX_FSYNCS:
        for descriptor in _opened(some):
            os.fsync(descriptor)
        return
    for descriptor in _opened(some[:1]):
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(some[0]))


def _opened(paths: Iterable[Path]) -> Iterator[int]:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def _save(manifest: Path, rows: object) -> None:
    manifest.parent.mkdir(parents=True, exist_ok=True)
    new = manifest.with_name(f"{secrets.token_hex(8)}.new")
    new.write_text(json.dumps(rows))
    flush([new])
    new.replace(manifest)


def _known_checksum(path: str, state: FileState) -> int | None:
    if state.links < 2:
        return _checksum(path, state)
    if len(_known_checksums) > MAX_KNOWN_CHECKSUMS:
        _known_checksums.clear()
    if (known := _known_checksums.get(key := (state.inode, state.size, state.mtime))) is None:
        known = _known_checksums[key] = _checksum(path, state)
    return known


def _checksum(path: str, state: FileState) -> int | None:
    if stat.S_ISREG(state.mode) and state.size < LARGE:
        with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return zlib.crc32(file.read())
    return None


def _is_bytecode(name: str) -> bool:
    """Whether it is a file that Python replaces by itself, and checks against its source."""
    return "__pycache__" in name
