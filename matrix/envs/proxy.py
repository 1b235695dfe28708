"""The only index that uv sees: a proxy on loopback, which serves what `IndexPages` has read.

So each page is fetched once in a run, an outage cannot pass for a missing release, and neither uv
nor a build is given a login. uv keeps downloads by their index's address, so that address is a
fixed name which exists nowhere, and the port is only that of uv's HTTP proxy.
"""

import hashlib
import json
import secrets
import threading
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

from pypi_simple import DistributionPackage

from matrix.digest import digest
from matrix.envs.http import TRY_LATER, index_error
from matrix.envs.pages import CHUNK, Files, IndexPages, check_start
from matrix.envs.wheel_metadata import metadata_entry, read_from_wheel
from matrix.errors import InfrastructureError, MatrixError

ADDRESS = "http://index.matrix.invalid"
EPOCH = "1970-01-01T00:00:00+00:00"
"""The upload time of a file that no date may hide."""
FAILED_DEPENDENCY = 424
"""A status after which uv does not try again. The client has done that already."""
IMMUTABLE = {"Cache-Control": "max-age=365000000, immutable"}
_sessions: dict[str, "ProxySession"] = {}
_starting = threading.Lock()


@dataclass
class ProxySession:
    """One uv call's view of the indexes, with the packages it asked for and the errors it met."""

    pages: IndexPages
    yanked: bool = False
    """Whether yanked files are shown as they were before the yank."""
    only: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For these packages, the only files that are shown, each with the hash that it must have."""
    asked: set[str] = field(default_factory=set)
    faults: dict[str, MatrixError] = field(default_factory=dict)

    @contextmanager
    def served(self) -> Iterator[str]:
        """The URL of the proxy, with a password that is good for this block alone."""
        password = secrets.token_hex(16)
        header = "Basic " + b64encode(f"uv:{password}".encode()).decode()
        with _starting:
            port = _server().server_port
        _sessions[header] = self
        try:
            yield f"http://uv:{password}@127.0.0.1:{port}"
        finally:
            del _sessions[header]

    def files(self, package: str) -> Files:
        """The files that are shown of a package."""
        files = [*self.pages.of_links(package), *self.pages.of_indexes(package)]
        if package not in self.only:
            return files
        wanted = self.only[package]
        named = (file for file in files if file.filename in wanted)
        return [file for file in named if _sha256(file) in ("", wanted[file.filename])]

    def sha256(self, package: str, file: DistributionPackage) -> str:
        """The hash that the file must have, or "" if nobody has said."""
        return self.only.get(package, {}).get(file.filename) or _sha256(file)

    def page(self, package: str) -> bytes:
        """The package's page in the JSON of PEP 691, or nothing if no index has the package."""
        key = ("page", package, self.yanked, digest(self.only.get(package)))
        return self.pages.once(key, lambda: self._page(package))

    def _page(self, package: str) -> bytes:
        indexed = self.pages.of_indexes(package)
        # Where an index dates only some files, uv passes over the others.
        dated = {file.url for file in indexed} if any(f.upload_time for f in indexed) else set()
        entries = []
        for file in self.files(package):
            sha256 = self.sha256(package, file)
            time = file.upload_time.isoformat() if file.upload_time else None
            # With its hash in its URL, uv's cache cannot give the bytes of an earlier upload.
            path = f"{package}/{sha256 or secrets.token_hex(8)}/{quote(file.filename)}"
            entry = {
                "filename": file.filename,
                "url": f"{ADDRESS}/files/{path}",
                "hashes": {"sha256": sha256} if sha256 else {},
                "requires-python": file.requires_python,
                "upload-time": time or (None if file.url in dated else EPOCH),
                "yanked": file.is_yanked and not (self.yanked or package in self.only),
                "core-metadata": bool(file.has_metadata)
                or (self.pages.is_for_bundle and file.package_type == "wheel"),
                "size": file.size,
            }
            entries.append({name: value for name, value in entry.items() if value is not None})
        page = {"meta": {"api-version": "1.1"}, "name": package, "files": entries}
        return json.dumps(page).encode() if entries else b""


class ProxyHandler(BaseHTTPRequestHandler):
    """Answers one connection of uv."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    _has_begun = False

    def do_GET(self) -> None:
        """Give a page or a file, and note for the call whatever goes wrong."""
        self._has_begun = False
        if not (session := _sessions.get(self.headers.get("Proxy-Authorization", ""))):
            self._answer(407)
            return
        try:
            self._route(session)
            session.faults.pop(self.path, None)
        except MatrixError as error:
            session.faults[self.path] = error
            self.close_connection = True
            if not self._has_begun:
                self._answer(FAILED_DEPENDENCY, {"Connection": "close"})

    do_HEAD = do_GET

    def handle(self) -> None:
        """Serve the connection, which uv may close as soon as it has read a wheel's metadata."""
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        """Nothing is logged."""

    def _route(self, session: ProxySession) -> None:
        match self.path.removeprefix(ADDRESS).split("/"):
            case ["", "simple", package, ""]:
                session.asked.add(package)
                self._page(session.page(package))
            case ["", "files", package, _, name]:
                self._file(session, package, unquote(name))
            case ["http:", *_]:  # A requirement's own URL.
                self._relay(session, self.path, anonymous=not session.pages.has_hashed(self.path))
            case _:
                self._answer(404)

    def _page(self, page: bytes) -> None:
        headers = {
            "Content-Type": "application/vnd.pypi.simple.v1+json",
            "Cache-Control": "no-cache",
            "ETag": f'"{hashlib.sha256(page).hexdigest()}"',
        }
        if self.headers.get("If-None-Match") == headers["ETag"]:
            self._answer(304, headers)
        else:
            self._answer(200 if page else 404, headers, page)

    def _file(self, session: ProxySession, package: str, name: str) -> None:
        wanted = name.removesuffix(".metadata")
        if not (file := next((f for f in session.files(package) if f.filename == wanted), None)):
            self._answer(404)
        elif name == wanted:
            session.pages.client.note_download(file.url, session.sha256(package, file))
            self._relay(session, file.url, session.sha256(package, file), IMMUTABLE)
        elif session.pages.is_for_bundle:
            self._answer(200, IMMUTABLE, self._kept_metadata(session, file))
        else:
            self._answer(200, IMMUTABLE, self._metadata(session, file))

    def _kept_metadata(self, session: ProxySession, file: DistributionPackage) -> bytes:
        client, entry = session.pages.client, metadata_entry(file)
        # Without a hash, the kept one may be that of an earlier upload.
        if (file.digests or client.copy.is_bundle) and (kept := client.copy.read(entry)):
            return kept
        if client.copy.is_bundle:
            return read_from_wheel(client, file.url)
        is_served = file.has_metadata
        found = self._metadata(session, file) if is_served else read_from_wheel(client, file.url)
        client.copy.write(entry, found)
        return found

    def _metadata(self, session: ProxySession, file: DistributionPackage) -> bytes:
        address, mark, query = file.url.partition("?")
        url = f"{address}.metadata{mark}{query}"
        with session.pages.client.request(url) as response:
            session.pages.client.check(url, response)
            metadata = response.content
        found = hashlib.sha256(metadata).hexdigest()
        is_sound = (file.metadata_digests or {}).get("sha256", found) == found
        if not (is_sound and b"metadata-version" in metadata.lower()):
            raise index_error(url, f"answered with something other than that file. {TRY_LATER}")
        return metadata

    def _relay(
        self,
        session: ProxySession,
        url: str,
        sha256: str = "",
        caching: Mapping[str, str] | None = None,
        *,
        anonymous: bool = False,
    ) -> None:
        """Pass a file on. Its last part is held back until the whole is known to be right."""
        client = session.pages.client
        passed = ("Range", "Authorization") if anonymous else ("Range",)
        asked = {name: self.headers[name] for name in passed if name in self.headers}
        asked["Accept-Encoding"] = "identity"
        with client.request(url, asked, method=self.command, anonymous=anonymous) as response:
            names = ("Content-Length", "Content-Range", "Accept-Ranges")
            headers = {name: response.headers[name] for name in names if name in response.headers}
            headers |= caching or {"Cache-Control": "no-store"}
            if self.command == "HEAD":
                # uv asks only whether it may read parts. If not, it asks for the whole.
                self._answer(200, headers if response.ok else {"Cache-Control": "no-store"})
                return
            client.check(url, response)
            is_whole, hashed = response.status_code == 200, hashlib.sha256()
            chunk = response.raw.read(CHUNK)
            if is_whole and not sha256:
                check_start(url, chunk)
            while True:
                hashed.update(chunk)
                following = response.raw.read(CHUNK)
                if not following and is_whole and sha256 not in ("", hashed.hexdigest()):
                    problem = "gave a file that does not have the expected hash"
                    raise index_error(url, f"{problem}. {TRY_LATER}")
                if not self._has_begun:
                    ending = {} if "Content-Length" in headers else {"Connection": "close"}
                    self._begin(response.status_code, headers | ending)
                self.wfile.write(chunk)
                if not (chunk := following):
                    return

    def _answer(
        self, status: int, headers: Mapping[str, str] | None = None, body: bytes = b""
    ) -> None:
        self._begin(status, {"Content-Length": str(len(body)), **(headers or {})})
        if body and self.command == "GET":
            self.wfile.write(body)

    def _begin(self, status: int, headers: Mapping[str, str]) -> None:
        self._has_begun = True
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


class ProxyServer(ThreadingHTTPServer):
    """The proxy's HTTP server. Each process has one, for as long as it lives."""

    request_queue_size = 1024  # Each uv asks for fifty files at once.


@cache
def _server() -> ProxyServer:
    try:
        server = ProxyServer(("127.0.0.1", 0), ProxyHandler)
    except OSError as error:
        raise InfrastructureError(f"cannot listen on loopback: {error.strerror}.") from error
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def _sha256(file: DistributionPackage) -> str:
    return file.digests.get("sha256", "").lower()
