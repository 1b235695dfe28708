"""Tracks the files that matrix itself wrote. If stages saw them, no result could be reused."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from matrix.digest import digest

if TYPE_CHECKING:
    from matrix.cache.directory import Cache

LAG_SECONDS = 1
"""How long after matrix has ended a `tee` behind it may still write."""


def redirected_output() -> set[Path]:
    """The files that stdout and stderr go to, directly or through the next program of a pipe."""
    targets = {_target(Path(f"/proc/self/fd/{number}")) for number in (1, 2)}
    if any(target.startswith("pipe:") for target in targets):
        for stdin in Path("/proc").glob("[0-9]*/fd/0"):
            if (source := _target(stdin)).startswith("pipe:") and source in targets:
                targets |= _written_by(stdin.parent)
    return {Path(target) for target in targets if target.startswith("/") and Path(target).is_file()}


def remember(cache: "Cache", paths: Iterable[Path]) -> None:
    """Note files, or folders that hold nothing else, once they have been written."""
    for path in paths:
        (cache.folder("written") / digest(str(path.resolve()))).touch()


def remembered_among(cache: "Cache") -> Callable[[str], bool]:
    """A faster `is_remembered`, for testing very many paths of which few were ever noted."""
    markers = {marker.name for marker in cache.folder("written").iterdir()}
    return lambda path: (
        bool(markers)
        and digest(path) in markers
        and os.path.lexists(path)
        and is_remembered(cache, Path(path))
    )


def is_remembered(cache: "Cache", path: Path) -> bool:
    """Whether matrix wrote this file or folder, and nobody has since."""
    marker = cache.root / "written" / digest(str(path))
    if not marker.exists():
        return False
    latest = marker.stat().st_mtime + LAG_SECONDS
    return all(part.lstat().st_mtime <= latest for part in (path, *path.rglob("*")))


def _written_by(descriptors: Path) -> set[str]:
    with suppress(OSError):
        return {_target(link) for link in descriptors.iterdir() if link.lstat().st_mode & 0o200}
    return set()


def _target(link: Path) -> str:
    with suppress(OSError):
        return os.fspath(link.readlink())
    return ""
