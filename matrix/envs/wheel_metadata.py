"""A wheel's `METADATA`, kept so that a resolver can consider the wheel without having it."""

import io
import re
import tempfile
import zipfile

from pypi_simple import DistributionPackage

from matrix.digest import digest
from matrix.envs.http import TRY_LATER, IndexClient, index_error

PLAIN = {"Accept-Encoding": "identity"}
BLOCK = 1 << 18


def metadata_entry(file: DistributionPackage) -> str:
    """The name of a wheel's metadata in an `IndexCopy`."""
    return f"metadata/{digest(file.filename, file.digests)}"


def read_from_wheel(client: IndexClient, url: str) -> bytes:
    """The metadata in the wheel at a URL. Only parts are fetched, where the server allows it."""
    with (
        client.request(url, PLAIN | {"Range": "bytes=0-0"}) as response,
        tempfile.TemporaryFile() as whole,
    ):
        client.check(url, response)
        size = re.fullmatch(r"bytes 0-0/(\d+)", response.headers.get("Content-Range", ""))
        if not size:
            whole.writelines(response.iter_content(BLOCK))
        parts = size and io.BufferedReader(RemoteFile(client, url, int(size[1])), BLOCK)
        try:
            with zipfile.ZipFile(parts or whole) as wheel:
                own = re.compile(r"[^/]+\.dist-info/METADATA")
                return wheel.read(next(filter(own.fullmatch, wheel.namelist())))
        except (zipfile.BadZipFile, StopIteration):
            raise index_error(url, f"gave a wheel that cannot be read. {TRY_LATER}") from None


class RemoteFile(io.RawIOBase):
    """A file on a server, read by range requests."""

    def __init__(self, client: IndexClient, url: str, size: int) -> None:
        self._client, self._url, self._size, self._at = client, url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if (end := min(self._at + len(buffer), self._size)) <= self._at:
            return 0
        asked = PLAIN | {"Range": f"bytes={self._at}-{end - 1}"}
        with self._client.request(self._url, asked) as response:
            self._client.check(self._url, response)
            part = response.content[0 if response.status_code == 206 else self._at :]
        part = part[: end - self._at]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)
