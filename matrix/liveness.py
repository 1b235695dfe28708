"""Liveness files: a process keeps one locked, and the lock goes however the process dies."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path


def hold(path: Path) -> int:
    """Make and lock a liveness file. The lock holds until the returned descriptor is closed."""
    # Locked before it has its name, or another run could take it for a dead one's.
    unnamed = path.with_suffix(".new")
    descriptor = os.open(unnamed, os.O_CREAT | os.O_WRONLY, 0o644)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    unnamed.rename(path)
    return descriptor


def is_held(path: Path) -> bool:
    """Whether the process that made this liveness file still holds it."""
    try:
        with suppress(FileNotFoundError), path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def within(folder: Path) -> list[Path]:
    """The liveness files in a folder, without those that are still being made."""
    return [path for path in folder.iterdir() if not path.suffix]
