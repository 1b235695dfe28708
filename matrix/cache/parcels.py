"""Entries of one cache as a stream of bytes for another."""

import tarfile
from collections.abc import Sequence
from typing import IO, NamedTuple

from matrix.cache import artefacts, files, manifests
from matrix.cache.layout import MADE_IN_PLACE, Cache

BUFFER = 1 << 20


class Entry(NamedTuple):
    kind: str
    name: str


def missing(cache: Cache, entries: Sequence[Entry]) -> list[Entry]:
    """Those that the cache lacks, or held damaged. The others stay until this process ends."""
    lost = set(files.missing(cache, (name for kind, name in entries if kind == "files")))

    def is_there(kind: str, name: str) -> bool:
        if kind in MADE_IN_PLACE:
            return cache.use(kind, name) and not cache.changes(kind, name)
        return name not in lost if kind == "files" else artefacts.is_kept(cache, name)

    return [entry for entry in entries if not is_there(*entry)]


def pack(cache: Cache, entries: Sequence[Entry], stream: IO[bytes]) -> None:
    with tarfile.open(fileobj=stream, mode="w|", format=tarfile.GNU_FORMAT) as archive:
        archive.copybufsize = BUFFER  # type: ignore[attr-defined]
        for kind, name in entries:
            archive.add(cache.root / kind / name, f"{kind}/{name}")


def unpack(cache: Cache, entries: Sequence[Entry], stream: IO[bytes]) -> None:
    """Nothing is put in its place unless the stream was whole."""
    with cache.scratch() as scratch:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=BUFFER) as archive:
            archive.copybufsize = BUFFER  # type: ignore[attr-defined]
            archive.extractall(scratch, filter=_with_its_mode)
            stream.read()
        manifests.flush(scratch / kind / name for kind, name in entries)
        for kind, name in missing(cache, entries):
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
