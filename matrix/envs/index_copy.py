"""A copy on disk of what indexes and channels gave: release lists, wheels' metadata and files.

The cache has one, without the files, which `--offline` reads. A bundle is another. A list is kept
under its package's name, so that a machine with other index settings still finds it.
"""

import hashlib
import json
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlsplit

from pypi_simple import DistributionPackage

from matrix.cache.directory import Cache
from matrix.digest import digest
from matrix.envs.index_settings import IndexSettings, without_token

if TYPE_CHECKING:
    from rattler import RepoDataRecord

SUBDIRS = ("linux-64", "noarch")
FIELDS = (
    *("filename", "project", "version", "package_type", "digests", "requires_python", "has_sig"),
    *("is_yanked", "has_metadata", "metadata_digests", "size"),
)


class IndexCopy:
    """Reads and writes one such folder. What is missing or damaged reads as None."""

    def __init__(self, folder: Path, *, is_bundle: bool = False) -> None:
        self.folder, self.is_bundle = folder, is_bundle
        self.used: set[str] = set()
        """The entries that this process has read or written, by their names in the folder."""
        self.downloads: dict[str, str] | None = None
        """While a bundle is gathered, the hash of each file that was downloaded, by its URL."""

    def read(self, name: str) -> bytes | None:
        """The bytes of an entry."""
        with suppress(OSError):
            content = (self.folder / name).read_bytes()
            self.used.add(name)
            return content
        return None

    def write(self, name: str, content: bytes) -> None:
        """Store an entry. A connected run goes on if the cache has no room for it."""
        try:
            if self.read(name) != content:
                with self._new_file() as (file, path):
                    file.write(content)
                    file.flush()
                    _move(path, self.folder / name)
        except OSError:
            if self.is_bundle or self.downloads is not None:
                raise
        self.used.add(name)

    def json(self, name: str) -> Any:
        """The value of an entry that holds JSON."""
        with suppress(ValueError):
            return json.loads(self.read(name) or "")
        return None

    def releases(self, package: str, origins: object) -> list[DistributionPackage] | None:
        """A package's files on these indexes. A bundle that never saw them gives its latest."""
        names = [f"{_list_folder(package)}/{digest(origins)}.json"]
        if self.is_bundle:
            others = (self.folder / _list_folder(package)).glob("*.json")
            latest = sorted(others, key=lambda path: -path.stat().st_mtime)
            names += (str(path.relative_to(self.folder)) for path in latest)
        listed = next((found for found in map(self.json, names) if found is not None), None)
        return None if listed is None else list(map(_package, listed))

    def keep_releases(
        self, package: str, origins: object, files: Sequence[DistributionPackage]
    ) -> None:
        """Store a package's files on these indexes, without the secrets in their URLs."""
        rows = [
            {name: getattr(file, name) for name in FIELDS}
            | {"url": public(file.url), "time": file.upload_time and file.upload_time.isoformat()}
            for file in files
        ]
        self.write(f"{_list_folder(package)}/{digest(origins)}.json", json.dumps(rows).encode())

    def builds(self, channel: str, package: str) -> list["RepoDataRecord"] | None:
        """A conda package's builds on the channel at this URL."""
        from rattler import Channel, SparseRepoData

        records = []
        for subdir in SUBDIRS:
            if self.json(name := _repodata(channel, package, subdir)) is None:
                return None
            index = SparseRepoData(Channel(channel), subdir, self.folder / name)
            records += index.load_records(package)
        return records

    def keep_builds(self, channel: str, package: str, records: Sequence["RepoDataRecord"]) -> None:
        """Store a conda package's builds, as the channel's `repodata.json` of them alone."""
        for subdir in SUBDIRS:
            groups: dict[str, list[str]] = {"packages": [], "packages.conda": []}
            for record in records:
                if record.url.rsplit("/", 2)[1] == subdir:
                    group = "packages" + ".conda" * record.file_name.endswith(".conda")
                    groups[group].append(f"{json.dumps(record.file_name)}:{record.to_json()}")
            text = ",".join(f'"{name}":{{{",".join(sorted(groups[name]))}}}' for name in groups)
            self.write(_repodata(channel, package, subdir), f"{{{text}}}".encode())

    def sha256(self, url: str) -> str | None:
        """The hash of the file that was last seen at a URL."""
        known = (self.read(_hash_note(url)) or b"").decode(errors="replace")
        return known if len(known) == 64 and known.isalnum() else None

    def keep_sha256(self, url: str, sha256: str) -> None:
        """Note the hash of the file at a URL."""
        self.write(_hash_note(url), sha256.encode())

    def file_at(self, url: str) -> Path | None:
        """The stored file of a URL."""
        return self.file(file_name(url), sha256) if (sha256 := self.sha256(url)) else None

    def file(self, name: str, sha256: str) -> Path | None:
        """The stored file of this name and hash."""
        return next((p for p in self._places(name, sha256) if _sha256_of(p) == sha256), None)

    def keep_file(self, name: str, chunks: Iterable[bytes], expected: str = "") -> str:
        """Store a file once, and return its hash. If that is not the `expected` one, do neither."""
        hashed = hashlib.sha256()
        with self._new_file() as (file, path):
            for chunk in chunks:
                hashed.update(chunk)
                file.write(chunk)
            file.flush()
            if expected not in ("", sha256 := hashed.hexdigest()):
                return ""
            if not self.file(name, sha256):
                usual, beside = self._places(name, sha256)
                _move(path, beside if usual.exists() else usual)
        return sha256

    def _places(self, name: str, sha256: str) -> tuple[Path, Path]:
        """`files` is flat, so that pip can read it. Only a namesake needs a folder."""
        return self.folder / "files" / name, self.folder / "files" / sha256 / name

    @contextmanager
    def _new_file(self) -> Iterator[tuple[IO[bytes], Path]]:
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"{secrets.token_hex(8)}.part"
        try:
            with path.open("wb") as file:
                yield file, path
        finally:
            path.unlink(missing_ok=True)


def copy_for(indexes: IndexSettings) -> IndexCopy:
    """The copy that a run with these settings uses: its bundle, or else the cache's."""
    return _copy_in(Path(indexes.bundle or Cache.default().root / "lists"), bool(indexes.bundle))


def public(url: str) -> str:
    """The URL without its login, token, signature or fragment."""
    return without_token(url).partition("#")[0].partition("?")[0]


def file_name(url: str) -> str:
    """The name under which a URL's file is stored, which cannot lead out of its folder."""
    return unquote(urlsplit(url).path).rpartition("/")[2].lstrip(".") or "unnamed"


@cache
def _copy_in(folder: Path, is_bundle: bool) -> IndexCopy:
    return IndexCopy(folder, is_bundle=is_bundle)


def _sha256_of(path: Path) -> str | None:
    with suppress(OSError):
        about = path.stat()
        return _hashed(path, about.st_ino, about.st_size, about.st_ctime_ns)
    return None


@cache
def _hashed(path: Path, *_state: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _package(row: dict[str, Any]) -> DistributionPackage:
    time = row["time"] and datetime.fromisoformat(row["time"])
    return DistributionPackage(url=row["url"], upload_time=time, **{n: row[n] for n in FIELDS})


def _list_folder(package: str) -> str:
    return f"releases/{quote(package, safe='').lstrip('.')}"


def _repodata(channel: str, package: str, subdir: str) -> str:
    return f"builds/{digest(channel)}/{quote(package, safe='')}.{subdir}.json"


def _hash_note(url: str) -> str:
    return f"hashes/{digest(public(url))}"
