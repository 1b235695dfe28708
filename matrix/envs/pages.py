"""Reads the files of a package from the indexes' pages, in JSON or HTML, once in each run."""

import hashlib
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qs, unquote, urlsplit
from weakref import WeakValueDictionary

import requests
from packaging.utils import canonicalize_name, canonicalize_version
from pypi_simple import (
    ACCEPT_JSON_PREFERRED,
    DistributionPackage,
    ProjectPage,
    RepositoryPage,
    UnsupportedContentTypeError,
    UnsupportedRepoVersionError,
)

from matrix.cache.directory import Cache
from matrix.digest import digest
from matrix.envs.http import REFUSALS, TRY_LATER, IndexClient, index_error, server
from matrix.envs.index_copy import public
from matrix.envs.index_settings import IndexEntry, IndexSettings
from matrix.envs.local_urls import path_of
from matrix.errors import InfrastructureError, NotStored
from matrix.host import redact

CHUNK = 1 << 20
UNREADABLE = (UnsupportedContentTypeError, UnsupportedRepoVersionError, ValueError)
EMPTY_LISTING = re.compile(r"links for|index of|listing for|pypi:repository-version", re.I)
"""What tells the page of a package that has no files from a maintenance page."""
LINKS = "--find-links"
"""In place of a package's name, for the list of all files on those pages."""
Files = list[DistributionPackage]
T = TypeVar("T")
_shared: "WeakValueDictionary[int, IndexPages]" = WeakValueDictionary()
_sharing = threading.Lock()


def pages_of(indexes: IndexSettings) -> "IndexPages":
    """The one reader of this very `IndexSettings`, so that all of a run sees the same files."""
    with _sharing:
        return _shared.get(id(indexes)) or _shared.setdefault(id(indexes), IndexPages(indexes))


class IndexPages:
    """Reads and remembers the indexes' and `--find-links` pages. A failure is not remembered."""

    def __init__(self, indexes: IndexSettings) -> None:
        self.client = IndexClient(indexes)
        self.notice: Callable[[str], None] = lambda _: None
        self.indexes = indexes
        self._asked: dict[str, None] = {}
        self._known: dict[Hashable, Any] = {}
        self._locks: defaultdict[Hashable, threading.Lock] = defaultdict(threading.Lock)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Memoise `make` under this key for the rest of the run, unless it raises."""
        with self._locks[key]:
            if key not in self._known:
                self._known[key] = make()
        made: T = self._known[key]
        return made

    def of_indexes(self, package: str) -> Files:
        """The package's files on the first index that has it. As in uv, no other counts."""
        self._asked[package] = None
        origins = [entry.identity for entry in self.indexes.asked_for(package)]
        read = partial(self._first_listing, package)
        return self.once(("package", package), lambda: self._copied(package, origins, read))

    def of_links(self, package: str) -> Files:
        """The package's files on the `--find-links` pages."""
        origins = list(map(public, self.indexes.pages))
        links = self.once("links", lambda: self._copied(LINKS, origins, self._links))
        return [file for file in links if is_of(file, package)]

    def sha256(self, url: str, cache: Cache, digests: dict[str, str] | None = None) -> str:
        """The hash of a file: as the index or the URL gives it, or else of its bytes."""
        address, _, fragment = url.partition("#")
        given = digests or {name: values[0] for name, values in parse_qs(fragment).items()}
        found, copy = given.get("sha256", "").lower(), self.client.copy
        if "://" not in url:
            return _sha256_of(Path(url))

        def read() -> str:
            is_local = url.startswith("file:")
            is_copied = self.indexes.bundle or (self.indexes.offline and not is_local)
            if is_copied and (known := found or copy.sha256(url)):
                return known
            if found and not is_local:
                return found
            hashed = _sha256_of(path_of(url)) if is_local else self._hash_url(address, cache, given)
            if not self.indexes.offline:
                copy.keep_sha256(url, hashed)
            return hashed

        return self.once(("file", address), read)

    @property
    def is_for_bundle(self) -> bool:
        """Whether a bundle is read or gathered. Then every wheel has its metadata beside it."""
        return bool(self.indexes.bundle) or self.client.copy.downloads is not None

    def _copied(self, package: str, origins: list[str], read: Callable[[], Files]) -> Files:
        """The list that `read` gives, which is kept for offline runs; or in those, the kept one."""
        copy, indexes = self.client.copy, self.indexes
        if not origins:
            return []
        if indexes.bundle and (kept := copy.releases(package, origins)) is not None:
            return kept
        try:
            files = read()
        except NotStored:
            if (kept := copy.releases(package, origins)) is not None:
                return kept
            if package == LINKS:
                raise indexes.lacks("the pages of --find-links") from None
            raise indexes.lacks(f"the list of {package}'s releases", package) from None
        if not indexes.bundle:
            copy.keep_releases(package, origins, files)
        return files

    def has_hashed(self, url: str) -> bool:
        """Whether this run has asked for the hash of that file."""
        return ("file", url) in self._known

    def _hash_url(self, url: str, cache: Cache, given: dict[str, str]) -> str:
        """Download and hash a file, unless another hash or the server shows it to be unchanged."""
        with self.client.request(url, {"Accept-Encoding": "identity"}) as response:
            self.client.check(url, response)
            marks = [response.headers.get(name) for name in ("ETag", "Last-Modified")]
            name = digest(redact(url), given, marks, response.headers.get("Content-Length"))
            note = cache.folder("pages") / f"{name}.sha256"
            with suppress(FileNotFoundError):
                if len(known := note.read_text()) == 64:
                    return known
            hashed = hashlib.sha256(start := response.raw.read(CHUNK))
            check_start(url, start)
            while chunk := response.raw.read(CHUNK):
                hashed.update(chunk)
        if any(marks) or given.keys() & hashlib.algorithms_guaranteed:
            note.write_text(hashed.hexdigest())
        return hashed.hexdigest()

    def _first_listing(self, package: str) -> Files:
        entries, refusals = self.indexes.asked_for(package), 0
        for entry in entries:
            url = _url(entry, package)
            with self.client.request(url, {"Accept": ACCEPT_JSON_PREFERRED}) as response:
                refusals += response.status_code in REFUSALS
                if response.status_code in REFUSALS and refusals < len(entries):
                    # A bucket, such as PyTorch's, tells everyone 403 of whatever it lacks.
                    is_public = response.status_code == 403 and not self.client.login(url)
                    if not (is_public or self._accepts_login(entry, package)):
                        self.client.check(url, response)
                    self._notice_refusal(entry, package, response.status_code)
                    continue
                # pypiserver sends a client on to PyPI for whatever it lacks.
                is_other = entry.packages and server(response.url)[1] != server(url)[1]
                if response.status_code == 404 or is_other:
                    continue
                files = self._listing(url, response, package)
            if entry.dates_from and not all(file.upload_time for file in files):
                url = _url(IndexEntry(entry.dates_from), package)
                with self.client.request(url, {"Accept": ACCEPT_JSON_PREFERRED}) as response:
                    if response.status_code != 404:
                        return _with_upload_times(files, self._listing(url, response, package))
            return files
        return []

    def _accepts_login(self, entry: IndexEntry, refused: str) -> bool:
        """Whether the index gives us some other page, and for the sake of our login if we have one.

        Only then can a refusal be told from a wrong login, after which a namesake must not be used.
        """

        def answers(url: str, *, anonymous: bool = False) -> bool:
            with self.client.request(url, anonymous=anonymous) as response:
                return response.ok and server(response.url) == server(url)

        def prove() -> bool:
            others = [_url(entry, name) for name in list(self._asked)[:20] if name != refused]
            for url in (entry.url_with_login.rstrip("/") + "/", *others):
                if answers(url) and not (self.client.login(url) and answers(url, anonymous=True)):
                    return True
            raise LookupError  # Not remembered: a later package may yet be the proof.

        with suppress(LookupError, InfrastructureError):
            return self.once(("admits", entry), prove)
        return False

    def _notice_refusal(self, entry: IndexEntry, package: str, status: int) -> None:
        text = (
            f"{redact(entry.url)} answers {status} for {package}. "
            "Whatever it answers so for is taken from the other indexes."
        )
        self.once(("refused", entry), lambda: self.notice(text))

    def _links(self) -> Files:
        files: Files = []
        for url in self.indexes.pages:
            with self.client.request(url) as response:
                files += self._listing(url, response, None)
        return files

    def _listing(self, url: str, response: requests.Response, package: str | None) -> Files:
        """The files on a page, which must be a list of files and not, say, a login form."""
        self.client.check(url, response)
        content, kind = response.content, response.headers.get("Content-Type", "text/html")
        with suppress(*UNREADABLE):
            if package and "html" not in kind:
                return _distinct(ProjectPage.from_response(response, package).packages, url)
            links = RepositoryPage.from_html(content, response.url).links
            files = [
                replace(
                    DistributionPackage.from_link(replace(link, text=_name(link.url)), package),
                    upload_time=_time(link.get_str_attrib("data-upload-time")),
                )
                for link in links
            ]
            if any(file.package_type for file in files) or EMPTY_LISTING.search(response.text):
                return _distinct(files, url)
        raise index_error(url, f"answered with something other than a list of files. {TRY_LATER}")


def check_start(url: str, start: bytes) -> None:
    """Raise if these first bytes are those of a web page or a message, and not of an archive."""
    if not start or start.lstrip()[:1] in (b"<", b"{") or _is_no_zip(url, start):
        raise index_error(url, f"answered with something other than that file. {TRY_LATER}")


def is_of(file: DistributionPackage, package: str) -> bool:
    """Whether the file is a release of the package."""
    return canonicalize_name(file.project or "") == package


def _is_no_zip(url: str, start: bytes) -> bool:
    return urlsplit(url).path.endswith((".whl", ".zip")) and not start.startswith(b"PK")


def _url(entry: IndexEntry, package: str) -> str:
    return f"{entry.url_with_login.rstrip('/')}/{package}/"


def _name(url: str) -> str:
    """The file's name in a link's target, as pip and uv read it. The link's text may be cut."""
    return unquote(urlsplit(url).path.rpartition("/")[2])


def _time(text: str | None) -> datetime | None:
    with suppress(ValueError):
        time = datetime.fromisoformat(text or "")
        return time if time.tzinfo else time.replace(tzinfo=UTC)
    return None


def _distinct(files: Files, page: str) -> Files:
    """One file for each name: of two uploads, the last. No server may name a file on our disk."""
    allowed = (f for f in files if page.startswith("file:") or not f.url.startswith("file:"))
    return list({file.filename: file for file in allowed if file.package_type}.values())


def _sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _with_upload_times(files: Files, others: Files) -> Files:
    """Each file with the upload time of its namesake, or else the first of its release."""
    uploads = sorted((f.upload_time, f.filename, _public(f)) for f in others if f.upload_time)
    times = {key: time for time, *keys in reversed(uploads) for key in keys}
    return [
        replace(f, upload_time=f.upload_time or times.get(f.filename) or times.get(_public(f)))
        for f in files
    ]


def _public(file: DistributionPackage) -> str:
    """The file's version without its local part, since `2.5.1+cpu` was released with 2.5.1."""
    return canonicalize_version((file.version or "").partition("+")[0])
