"""A lifeline is a file that a process keeps locked. The lock goes however the process dies."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path


def hold(path: Path) -> int:
    """Make the lifeline. It holds until the descriptor that is returned is closed."""
    # Locked before it has its name, or another run could take it for a dead one's.
    unnamed = path.with_suffix(".new")
    descriptor = os.open(unnamed, os.O_CREAT | os.O_WRONLY, 0o644)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    unnamed.rename(path)
    return descriptor


def is_held(path: Path) -> bool:
    try:
        with suppress(FileNotFoundError), path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def within(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if not path.suffix]
