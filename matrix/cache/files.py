"""Stores users' files by content. Stages read these copies, so no edit in mid-run reaches them."""

# With tens of thousands of files, pathlib takes longer than the disk does.
# ruff: noqa: PTH101, PTH105, PTH108, PTH116, PTH123

import fcntl
import hashlib
import mmap
import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from matrix.cache.directory import Cache, CacheDamaged
from matrix.cache.manifests import LARGE, flush
from matrix.digest import digest
from matrix.errors import InputError

_originals: dict[str, Path] = {}
"""Where this process found each content, so that a damaged copy can be stored again."""


@dataclass(frozen=True, order=True)
class File:
    """A file that a stage sees. An empty folder has a path that ends in "/", and no content."""

    path: str
    content: str


def snapshot(cache: Cache, files: Mapping[str, Path]) -> tuple[File, ...]:
    """Store each source file, and name it by the path that a stage will see."""
    contents = {n: "" if n.endswith("/") else _content_hash(cache, s) for n, s in files.items()}
    sources = {content: files[name] for name, content in contents.items() if content}
    stored = _store(cache, {content: sources[content] for content in missing_files(cache, sources)})
    _originals.update({stored.get(content, content): path for content, path in sources.items()})
    return tuple(File(name, stored.get(c, c)) for name, c in sorted(contents.items()))


def missing_files(cache: Cache, contents: Iterable[str]) -> list[str]:
    """The contents that the cache lacks or held damaged. The rest stay until this process ends."""
    cache.lease()
    store = cache.folder("files")
    with cache.gc_lock(fcntl.LOCK_SH):
        return [content for content in contents if not _claim(f"{store}/{content}", content)]


def restore(cache: Cache, contents: Iterable[str]) -> None:
    """Store again what has been lost or damaged since this process took its snapshot."""
    lost = {c: _originals[c] for c in missing_files(cache, contents) if c in _originals}
    _store(cache, {content: path for content, path in lost.items() if path.is_file()})


def lay_out(
    cache: Cache, files: Collection[File], folder: Path, *, link: bool = True
) -> list[Path]:
    """Put the files into the folder, checking each. Returns the large ones, which are links."""
    folder.mkdir(parents=True, exist_ok=True)
    for parent in {file.path.rpartition("/")[0] for file in files}:
        (folder / parent).mkdir(parents=True, exist_ok=True)
    shared, store = [], cache.root / "files"
    for file in (file for file in files if file.content):
        stored, target = f"{store}/{file.content}", f"{folder}/{file.path}"
        data = _read_small(stored)
        if data is not None and hashlib.sha256(data).hexdigest() == file.content.removesuffix("x"):
            _write(target, data, 0o755 if file.content.endswith("x") else 0o644)
        elif not _claim(stored, file.content):
            raise CacheDamaged(f"the cache's copy of {file.path} is damaged or gone.")
        elif link:
            os.link(stored, target)
            shared.append(Path(target))
        else:
            shutil.copy(stored, target)
    return shared


def large_file_states(cache: Cache, contents: Iterable[str]) -> dict[str, str]:
    """For each large file among the contents, a text that changes when its copy is written to."""
    states, store = {}, cache.root / "files"
    for content in contents:
        with suppress(FileNotFoundError):
            if content and os.stat(path := f"{store}/{content}").st_size >= LARGE:
                states[content] = _state(path)
    return states


def external_data(model: Path) -> list[str]:
    """The names of the files beside an ONNX model in which it keeps tensors."""
    if model.suffix != ".onnx" or not model.stat().st_size:
        return []
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        entries = re.finditer(rb"\x0a\x08location\x12([\x01-\x7f])", data)
        names = {os.fsdecode(data[entry.end() : entry.end() + entry[1][0]]) for entry in entries}
    inside = (name for name in names if not name.startswith("/") and ".." not in Path(name).parts)
    return sorted(name for name in inside if (model.parent / name).is_file())


def copy_linked_data(folder: Path) -> None:
    """Put a copy in place of each hard link to a model's data, which new onnx releases refuse.

    They would otherwise be blamed for what is only our way of handing files over.
    """
    files = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    linked = {p for p in files if p.stat().st_nlink > 1 and p.suffix not in (".onnx", ".npz")}
    named = (model.parent / name for model in files if linked for name in external_data(model))
    for path in linked.intersection(named):
        mode = path.parent.stat().st_mode
        path.parent.chmod(0o700)
        Path(shutil.copy(path, f"{path}.copy")).replace(path)
        path.parent.chmod(mode)


def _content_hash(cache: Cache, source: Path) -> str:
    try:
        about = source.stat()
        executable = bool(about.st_mode & 0o100)
        if about.st_size < LARGE:
            return _hash(source, executable)
        name = digest(str(source), about.st_size, about.st_ino, about.st_ctime_ns)
        stamp = cache.root / "files" / name
        if stamp.is_symlink():
            return stamp.readlink().name
        content = _hash(source, executable)
    except OSError as error:
        raise InputError(
            f"{source} cannot be read: {error.strerror}. "
            "Change its permissions, or choose with --file."
        ) from None
    with suppress(FileExistsError):
        (cache.folder("files") / name).symlink_to(content)
    return content


def _store(cache: Cache, sources: Mapping[str, Path]) -> dict[str, str]:
    """Copy files into the cache. Returns each one's real hash: it may have been edited since."""
    if not sources:
        return {}
    stored, store = {}, cache.folder("files")
    with cache.scratch() as scratch:
        for expected, source in sources.items():
            copy, executable = f"{scratch}/{expected}", expected.endswith("x")
            shutil.copyfile(source, copy)
            os.chmod(copy, 0o555 if executable else 0o444)
            stored[expected] = _hash(copy, executable)
        flush(chain([scratch], (scratch / expected for expected in stored)))
        for expected, content in stored.items():
            os.replace(f"{scratch}/{expected}", path := f"{store}/{content}")
            if os.stat(path).st_size >= LARGE:
                _mark_checked(path)
    return stored


def _claim(path: str, content: str) -> bool:
    """Whether the copy has this content. If so it is marked as used, and if not removed."""
    try:
        is_large, executable = os.stat(path).st_size >= LARGE, content.endswith("x")
        if is_large and _is_untouched(path):
            os.utime(f"{path}.whole")
        elif _hash(path, executable) != content:
            os.unlink(path)
            return False
        elif is_large:
            os.chmod(path, 0o555 if executable else 0o444)
            _mark_checked(path)
        else:
            os.utime(path)
    except FileNotFoundError:
        return False
    except PermissionError:
        os.unlink(path)
        return False
    return True


def _state(path: str) -> str:
    about = os.stat(path)
    return f"{about.st_ino} {about.st_mode} {about.st_size} {about.st_mtime_ns}"


def _is_untouched(path: str) -> bool:
    with suppress(FileNotFoundError):
        return Path(f"{path}.whole").read_bytes() == _state(path).encode()
    return False


def _mark_checked(path: str) -> None:
    Path(f"{path}.whole").write_text(_state(path))


def _read_small(path: str) -> bytes | None:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read() if os.fstat(file.fileno()).st_size < LARGE else None
    return None


def _write(path: str, data: bytes, mode: int) -> None:
    with open(path, "wb") as file:
        file.write(data)
        os.fchmod(file.fileno(), mode)


def _hash(path: str | Path, executable: bool) -> str:
    hashed = hashlib.sha256()
    # Not `file_digest`, whose buffer costs more than a small file does.
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(1 << 16):
            hashed.update(chunk)
    return hashed.hexdigest() + "x" * executable
