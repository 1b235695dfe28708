"""Streams cache entries and images between nodes in chunks, so that nothing is held whole."""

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
    """Runs `produce` in a thread, and hands out in chunks the stream that it writes."""

    def __init__(self, produce: StreamFunction) -> None:
        reader, writer = os.pipe()
        self._pipe = os.fdopen(reader, "rb")
        self._done = ThreadPoolExecutor(1).submit(_closing, produce, os.fdopen(writer, "wb"))

    def read(self) -> bytes:
        """The next chunk. It is empty at the end, and only if all went well."""
        if not (chunk := self._pipe.read(CHUNK)):
            self._done.result()
        return chunk

    def close(self) -> None:
        """Stop reading, which makes an unfinished `produce` fail."""
        self._pipe.close()


class ChunkWriter:
    """Runs `consume` in a thread, and feeds it chunks as one stream."""

    def __init__(self, consume: StreamFunction) -> None:
        reader, writer = os.pipe()
        self._pipe = os.fdopen(writer, "wb")
        self._done = ThreadPoolExecutor(1).submit(_closing, consume, os.fdopen(reader, "rb"))

    def write(self, chunk: bytes) -> bool:
        """Feed one chunk. Returns whether more is to come: an empty chunk is the end."""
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
        """End the stream."""
        with suppress(BrokenPipeError):
            self._pipe.close()


def _closing(function: StreamFunction, pipe: IO[bytes]) -> None:
    with pipe:
        function(pipe)


class CacheEntry(NamedTuple):
    """A file or folder of the cache, at `kind/name`."""

    kind: str
    name: str


def missing_entries(cache: Cache, entries: Sequence[CacheEntry]) -> list[CacheEntry]:
    """The entries that the cache lacks, or held damaged. The rest stay until we exit."""
    lost = set(files.missing_files(cache, (name for kind, name in entries if kind == "files")))

    def is_there(kind: str, name: str) -> bool:
        if kind in MADE_IN_PLACE:
            return cache.use(kind, name) and not cache.changes(kind, name)
        return name not in lost if kind == "files" else artefacts.is_kept(cache, name)

    return [entry for entry in entries if not is_there(*entry)]


def pack(cache: Cache, entries: Sequence[CacheEntry], stream: IO[bytes]) -> None:
    """Write these entries to the stream as a tar archive."""
    with tarfile.open(fileobj=stream, mode="w|", format=tarfile.GNU_FORMAT) as archive:
        archive.copybufsize = BUFFER  # type: ignore[attr-defined]
        for kind, name in entries:
            archive.add(cache.root / kind / name, f"{kind}/{name}")


def unpack(cache: Cache, entries: Sequence[CacheEntry], stream: IO[bytes]) -> None:
    """Put the entries that `pack` wrote into the cache, but only if the stream was whole."""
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
