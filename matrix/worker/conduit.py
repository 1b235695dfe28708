"""A stream that is read or written a chunk at a time, so that nothing is ever held whole."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO

from matrix.errors import InfrastructureError

CHUNK = 8 << 20
Work = Callable[[IO[bytes]], object]


class Outlet:
    """Gives what `produce` writes."""

    def __init__(self, produce: Work) -> None:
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


class Inlet:
    """Takes what `consume` reads."""

    def __init__(self, consume: Work) -> None:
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


def _closing(work: Work, pipe: IO[bytes]) -> None:
    with pipe:
        work(pipe)
