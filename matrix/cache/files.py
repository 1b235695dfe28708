"""Users' files by content. A stage reads these copies, so an edit in mid-run cannot reach it."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from matrix.cache.layout import Cache
from matrix.digest import digest
from matrix.errors import InputError

LARGE = 16 << 20
"""From this size on a file is shared read-only, and hashed again only when it was touched."""


@dataclass(frozen=True, order=True)
class File:
    path: str
    content: str


def snapshot(cache: Cache, files: Mapping[str, Path]) -> tuple[File, ...]:
    """Store each source file, and name it by the path that a stage will see."""
    return tuple(sorted(File(name, _store(cache, source)) for name, source in files.items()))


def lay_out(cache: Cache, files: Iterable[File], folder: Path) -> list[Path]:
    """Put the files into the folder. Returns the large ones, which are links and not copies."""
    folder.mkdir(parents=True, exist_ok=True)
    shared = []
    for file in files:
        stored, target = cache.root / "files" / file.content, folder / file.path
        target.parent.mkdir(parents=True, exist_ok=True)
        if stored.stat().st_size >= LARGE:
            target.hardlink_to(stored)
            shared.append(target)
        else:
            shutil.copyfile(stored, target)
            target.chmod(stored.stat().st_mode | 0o200)
    return shared


def _store(cache: Cache, source: Path) -> str:
    if not os.access(source, os.R_OK):
        raise InputError(f"{source} cannot be read. Change its permissions, or choose with --file.")
    about = source.stat()
    store = cache.folder("files")
    stamp = store / digest(str(source), about.st_size, about.st_ino, about.st_ctime_ns)
    if stamp.is_symlink() and cache.use("files", stamp.readlink().name):
        return stamp.readlink().name
    executable = bool(about.st_mode & 0o100)
    content = _hash(source, executable)
    if not cache.use("files", content):
        with cache.scratch() as scratch:
            copy = shutil.copyfile(source, scratch / "copy")
            if source.stat().st_ctime_ns != about.st_ctime_ns:
                content = _hash(copy, executable)
            copy.chmod(0o555 if executable else 0o444)
            copy.replace(store / content)
    if about.st_size >= LARGE:
        with suppress(FileExistsError):
            stamp.symlink_to(content)
    return content


def _hash(path: Path, executable: bool) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() + ("x" if executable else "")
