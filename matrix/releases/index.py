"""What the indexes hold of a package, read afresh once in each run."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path

from packaging import tags
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version
from pypi_simple import DistributionPackage, Link

from matrix.cache.lock import Indexes
from matrix.cache.pages import Pages, is_of
from matrix.errors import InputError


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

    @property
    def serves_linux(self) -> bool:
        return not self.is_source_only or any(f.package_type == "sdist" for f in self.files)

    def file_for(self, python: str) -> DistributionPackage | None:
        """The file that this Python would install. Beside wheels for others, an sdist is no use."""
        files = [file for file in self.files if _allows(file.requires_python, python)]
        if self.is_source_only:
            return next((file for file in files if file.package_type == "sdist"), None)
        ranks = _tag_ranks(Version(python).release[:2])
        ranked = [(ranks[t], i) for i, f in enumerate(files) for t in _wheel_tags(f) if t in ranks]
        return files[min(ranked)[1]] if ranked else None


class Index:
    def __init__(self, indexes: Indexes, notice: Callable[[str], None] = lambda _: None) -> None:
        self.indexes = indexes
        self.undated: set[str] = set()
        """The packages that were asked for, and have no upload times."""
        self._notice = notice
        self._pages = Pages(indexes)
        self._known: dict[str, dict[Version, Release]] = {}
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def releases(self, package: str) -> dict[Version, Release]:
        """Oldest first, and empty if no index has the package."""
        with self._locks[package]:
            if package not in self._known:
                self._known[package] = _by_version(self._files(package))
        return self._known[package]

    @property
    def met_undated(self) -> bool:
        return bool(self.undated)

    def local_files(self, package: str, version: str) -> list[Path]:
        """The files of this release in the `--find-links` folders."""
        release = _by_version(f for f in self._local if is_of(f, package)).get(Version(version))
        return [Path(file.url) for file in release.files] if release else []

    @cached_property
    def _local(self) -> list[DistributionPackage]:
        links = (Link(path.name, str(path), {}) for path in self.indexes.local_files)
        return [DistributionPackage.from_link(link) for link in links]

    def _files(self, package: str) -> list[DistributionPackage]:
        linked = [*(f for f in self._local if is_of(f, package)), *self._pages.of_links(package)]
        if linked and (registry := self.indexes.tied.get(package)):
            raise InputError(
                f"{package} is tied to {registry.url}, but --find-links has {linked[0].filename}. "
                "Leave one of them out."
            )
        indexed = self._pages.of_indexes(package)
        if (linked or indexed) and not any(file.upload_time for file in (*linked, *indexed)):
            self.undated.add(package)
            if indexed:
                self._notice(
                    f"{package} has no upload times, so it resolves undated. "
                    "dates_from in [[indexes]] can lend them."
                )
        return [*linked, *indexed]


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
