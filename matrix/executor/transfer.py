"""A stream that is read or written a chunk at a time, so that nothing is ever held whole."""

import os
import tarfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, NamedTuple

from matrix.cache import artefacts, files, manifests
from matrix.cache.directory import MADE_IN_PLACE, Cache
from matrix.errors import InfrastructureError

CHUNK = 8 << 20
StreamFunction = Callable[[IO[bytes]], object]
BUFFER = 1 << 20


class ChunkReader:
    """Gives what `produce` writes."""

    def __init__(self, produce: StreamFunction) -> None:
        reader, writer = os.pipe()
        self._pipe = os.fdopen(reader, "rb")
        self._done = ThreadPoolExecutor(1).submit(_closing, produce, os.fdopen(writer, "wb"))

    def read(self) -> bytes:
        """Empty at the end, and only if all went well."""
        if not (chunk := self._pipe.read(CHUNK)):
            self._done.result()
        return chunk

    def close(self) -> None:
        self._pipe.close()


class ChunkWriter:
    """Takes what `consume` reads."""

    def __init__(self, consume: StreamFunction) -> None:
        reader, writer = os.pipe()
        self._pipe = os.fdopen(writer, "wb")
        self._done = ThreadPoolExecutor(1).submit(_closing, consume, os.fdopen(reader, "rb"))

    def write(self, chunk: bytes) -> bool:
        """Returns whether more is to come: an empty chunk is the end."""
        try:
            self._pipe.write(chunk)
        except BrokenPipeError:
            self._done.result()
            raise InfrastructureError("a transfer ended early.") from None
        if not chunk:
            self.close()
            self._done.result()
        return bool(chunk)

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._pipe.close()


def _closing(work: StreamFunction, pipe: IO[bytes]) -> None:
    with pipe:
        work(pipe)


class CacheEntry(NamedTuple):
    kind: str
    name: str


def missing_entries(cache: Cache, entries: Sequence[CacheEntry]) -> list[CacheEntry]:
    """Those that the cache lacks, or held damaged. The others stay until this process ends."""
    lost = set(files.missing_files(cache, (name for kind, name in entries if kind == "files")))

    def is_there(kind: str, name: str) -> bool:
        if kind in MADE_IN_PLACE:
            return cache.use(kind, name) and not cache.changes(kind, name)
        return name not in lost if kind == "files" else artefacts.is_kept(cache, name)

    return [entry for entry in entries if not is_there(*entry)]


def pack(cache: Cache, entries: Sequence[CacheEntry], stream: IO[bytes]) -> None:
    with tarfile.open(fileobj=stream, mode="w|", format=tarfile.GNU_FORMAT) as archive:
        archive.copybufsize = BUFFER  # type: ignore[attr-defined]
        for kind, name in entries:
            archive.add(cache.root / kind / name, f"{kind}/{name}")


def unpack(cache: Cache, entries: Sequence[CacheEntry], stream: IO[bytes]) -> None:
    """Nothing is put in its place unless the stream was whole."""
    with cache.scratch() as scratch:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=BUFFER) as archive:
            archive.copybufsize = BUFFER  # type: ignore[attr-defined]
            archive.extractall(scratch, filter=_with_its_mode)
            stream.read()
        manifests.flush(scratch / kind / name for kind, name in entries)
        for kind, name in missing_entries(cache, entries):
            arrived = scratch / kind / name
            if kind in MADE_IN_PLACE:
                cache.once(kind, name, arrived.rename)
            elif kind == "artefacts":
                artefacts.move_in(cache, name, arrived)
            else:
                arrived.touch()
                arrived.rename(cache.folder(kind) / name)


def _with_its_mode(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo:
    """The safe filter, which would however make read-only files writable."""
    return tarfile.data_filter(member, folder).replace(mode=member.mode & 0o755, deep=False)
