"""What the indexes hold of a package, read afresh once in each run."""

import re
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path

import requests
from packaging import tags
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version
from pypi_simple import (
    ACCEPT_JSON_PREFERRED,
    DistributionPackage,
    Link,
    NoSuchProjectError,
    ProjectPage,
    PyPISimple,
    UnsupportedContentTypeError,
    UnsupportedRepoVersionError,
)
from requests.adapters import HTTPAdapter, Retry

from matrix.cache.lock import Indexes
from matrix.errors import InfrastructureError
from matrix.host import redact

TIMEOUT = 60
RETRY = Retry(total=3, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504))


@dataclass(frozen=True)
class Release:
    version: Version
    files: tuple[DistributionPackage, ...]

    @property
    def is_yanked(self) -> bool:
        return all(file.is_yanked for file in self.files)

    @property
    def uploaded(self) -> datetime | None:
        return min((file.upload_time for file in self.files if file.upload_time), default=None)

    @cached_property
    def is_source_only(self) -> bool:
        """Whether users of Python 3 on Linux had to build it, whatever their minor version."""
        return not any(
            tag.interpreter[2:3] == "3" and re.fullmatch(r"any|.*linux.*x86_64", tag.platform)
            for file in self.files
            for tag in _wheel_tags(file)
        )

    def file_for(self, python: str) -> DistributionPackage | None:
        """The file that this Python would install. Beside wheels for others, an sdist is no use."""
        files = [file for file in self.files if _allows(file.requires_python, python)]
        if self.is_source_only:
            return next((file for file in files if file.package_type == "sdist"), None)
        ranks = _tag_ranks(Version(python).release[:2])
        ranked = [(ranks[t], i) for i, f in enumerate(files) for t in _wheel_tags(f) if t in ranks]
        return files[min(ranked)[1]] if ranked else None


class Index:
    def __init__(self, indexes: Indexes) -> None:
        self.indexes = indexes
        self._known: dict[str, dict[Version, Release]] = {}
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=RETRY, pool_maxsize=16))

    def releases(self, package: str) -> dict[Version, Release]:
        """Oldest first, and empty if no index has the package."""
        with self._locks[package]:
            if package not in self._known:
                try:
                    files = [*self._from_links(package), *self._from_indexes(package)]
                except (
                    requests.RequestException,
                    UnsupportedContentTypeError,
                    UnsupportedRepoVersionError,
                    ValueError,
                ) as error:
                    raise InfrastructureError(
                        f"the index did not give the releases of {package}: {redact(str(error))}"
                    ) from error
                self._known[package] = _by_version(files)
        return self._known[package]

    @property
    def met_undated(self) -> bool:
        """Whether a package that was asked for has no upload times."""
        known = list(self._known.values())
        return any(found and not any(r.uploaded for r in found.values()) for found in known)

    def local_files(self, package: str, version: str) -> list[Path]:
        """The files of this release in the `--find-links` folders."""
        release = _by_version(f for f in self._local if _is_of(f, package)).get(Version(version))
        return [Path(file.url) for file in release.files] if release else []

    @cached_property
    def _local(self) -> list[DistributionPackage]:
        links = (Link(path.name, str(path), {}) for path in self.indexes.local_files)
        return [DistributionPackage.from_link(link) for link in links]

    def _from_indexes(self, package: str) -> list[DistributionPackage]:
        """As in uv, the first index that knows the package is the only one that counts."""
        for url in (*self.indexes.extra, self.indexes.default):
            client = PyPISimple(url, session=self._session, accept=ACCEPT_JSON_PREFERRED)
            with suppress(NoSuchProjectError):
                return client.get_project_page(package, timeout=TIMEOUT).packages
        return []

    def _from_links(self, package: str) -> list[DistributionPackage]:
        files = list(self._local)
        for url in self.indexes.pages:
            response = self._session.get(url, timeout=TIMEOUT)
            response.raise_for_status()
            files += ProjectPage.from_html(package, response.content, response.url).packages
        return [file for file in files if _is_of(file, package)]


def _is_of(file: DistributionPackage, package: str) -> bool:
    return canonicalize_name(file.project or "") == package


def _by_version(files: Iterable[DistributionPackage]) -> dict[Version, Release]:
    grouped = defaultdict(list)
    for file in files:
        if file.package_type in ("wheel", "sdist"):
            with suppress(InvalidVersion):
                grouped[Version(file.version or "")].append(file)
    return {version: Release(version, tuple(grouped[version])) for version in sorted(grouped)}


def _wheel_tags(file: DistributionPackage) -> frozenset[tags.Tag]:
    with suppress(InvalidWheelFilename):
        return parse_wheel_filename(file.filename)[3]
    return frozenset()


@cache
def _allows(requires_python: str | None, python: str) -> bool:
    with suppress(InvalidSpecifier):
        # A bare minor version stands for its late patch releases, which conda-forge installs.
        full = python if python.count(".") > 1 else f"{python}.99"
        return SpecifierSet(requires_python or "").contains(full, prereleases=True)
    return True


@cache
def _tag_ranks(python: tuple[int, ...]) -> dict[tags.Tag, int]:
    name = "cp" + "".join(map(str, python))
    abis = [name + "m" * (python < (3, 8))]
    supported = [*tags.cpython_tags(python, abis), *tags.compatible_tags(python, name)]
    return {tag: rank for rank, tag in enumerate(supported)}
