"""The releases of packages on the indexes, and which Pythons can install them."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from functools import cache, cached_property
from pathlib import Path

from packaging import tags
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version
from pypi_simple import DistributionPackage, Link

from matrix.digest import digest
from matrix.envs.channels import Build, ChannelIndex, CondaRelease, channels_of
from matrix.envs.conda_specs import CondaSpec, is_conda
from matrix.envs.index_settings import IndexSettings
from matrix.envs.lock import full_version
from matrix.envs.pages import Files, is_of, pages_of
from matrix.errors import InputError

LINUX_PLATFORM = re.compile(r"any|.*linux.*x86_64")
LEGACY_MANYLINUX = {17: ["manylinux2014"], 12: ["manylinux2010"], 5: ["manylinux1"]}
IMAGE_PLATFORMS = (
    *(
        f"{name}_x86_64"
        for glibc in range(36, 4, -1)
        for name in (f"manylinux_2_{glibc}", *LEGACY_MANYLINUX.get(glibc, ()))
    ),
    "linux_x86_64",
)
"""The wheel platforms that `--python-platform` stands for under Docker, best first."""


@dataclass(frozen=True)
class Release:
    """One version of a package, with its wheels and sdists."""

    version: Version
    files: tuple[DistributionPackage, ...]

    @property
    def is_yanked(self) -> bool:
        """Whether all its files have been yanked."""
        return all(file.is_yanked for file in self.files)

    @property
    def uploaded(self) -> datetime | None:
        """When its first file was uploaded, if the index says."""
        return min((file.upload_time for file in self.files if file.upload_time), default=None)

    @cached_property
    def is_source_only(self) -> bool:
        """Whether users of Python 3 on Linux had to build it, whatever their minor version."""
        return not any(
            tag.interpreter[2:3] == "3" and LINUX_PLATFORM.fullmatch(tag.platform)
            for file in self.files
            for tag in _wheel_tags(file)
        )

    @property
    def serves_linux(self) -> bool:
        """Whether it has a wheel for Linux, or an sdist."""
        return not self.is_source_only or any(f.package_type == "sdist" for f in self.files)

    def file_for(self, python: str) -> DistributionPackage | None:
        """The file that this Python would install. Beside wheels for others, an sdist is no use."""
        files = [file for file in self.files if _allows(file.requires_python, python)]
        if self.is_source_only:
            return next((file for file in files if file.package_type == "sdist"), None)
        ranks = _tag_ranks(Version(python).release[:2])
        ranked = [(ranks[t], i) for i, f in enumerate(files) for t in _wheel_tags(f) if t in ranks]
        return files[min(ranked)[1]] if ranked else None

    def best_wheel(
        self, python: str, *, contained: bool, until: datetime | None, yanked: bool
    ) -> DistributionPackage | None:
        """The wheel that an installer prefers: by its tags, and then by its build number.

        Wheels that came after `until`, or unless `yanked` were yanked, are the last resort.
        """
        ranks = _tag_ranks(Version(python).release[:2], IMAGE_PLATFORMS if contained else None)

        def preference(file: DistributionPackage) -> tuple[bool, bool, int, object]:
            is_there = not (until and file.upload_time and file.upload_time > until)
            rank = min(ranks[tag] for tag in _wheel_tags(file) if tag in ranks)
            build = parse_wheel_filename(file.filename)[2]
            return is_there, yanked or not file.is_yanked, -rank, build

        fitting = [f for f in self.files if not ranks.keys().isdisjoint(_wheel_tags(f))]
        allowed = [file for file in fitting if _allows(file.requires_python, python)]
        return max(allowed or fitting, key=preference, default=None)


class ReleaseIndex:
    """Lists packages' releases, from the indexes and `--find-links`, afresh in each run."""

    def __init__(self, indexes: IndexSettings, notice: Callable[[str], None] | None = None) -> None:
        self.indexes = indexes
        self._pages = pages_of(indexes)
        self._pages.notice = notice or self._pages.notice
        self._known: dict[str, dict[Version, Release]] = {}
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    @property
    def conda(self) -> ChannelIndex:
        """What lists the `conda:` packages."""
        return channels_of(self.indexes)

    def file_for(self, package: str, value: str, python: str) -> DistributionPackage | Build | None:
        """The file of a release, PyPI's or conda's, that this Python would install."""
        if not is_conda(package):
            return self.releases(package)[Version(value)].file_for(python)
        return _conda_release(f"{package}=={value}", self).file_for(python)

    def releases(self, package: str) -> dict[Version, Release]:
        """The package's releases, oldest first. Empty if no index has it."""
        with self._locks[package]:
            if package not in self._known:
                self._known[package] = _by_version(self._files(package))
        return self._known[package]

    def read(self, packages: Iterable[str]) -> None:
        """Fetch the pages of these packages side by side."""
        if new := [name for name in packages if name not in self._known]:
            with ThreadPoolExecutor(16) as threads:
                list(threads.map(self.releases, new))

    def state(self, package: str, until: datetime, *, yanks: bool) -> str | None:
        """A digest of all that a resolver can have seen of the package by that time.

        It is None if a file could have changed without a sign of it on the page.
        """

        def state() -> str | None:
            every = (f for release in self.releases(package).values() for f in release.files)
            files = [file for file in every if (file.upload_time or until) <= until]
            facts = (
                f"{f.filename} {f.digests.get('sha256') or f.digests} {f.upload_time} "
                f"{f.requires_python} {yanks and f.is_yanked}"
                for f in files
            )
            return digest(sorted(facts)) if all(file.digests for file in files) else None

        return self._pages.once(("state", package, until, yanks), state)

    def local_files(self, package: str, version: str) -> list[Path]:
        """The files of this release in the `--find-links` folders."""
        release = _by_version(f for f in self._local if is_of(f, package)).get(Version(version))
        return [Path(file.url) for file in release.files] if release else []

    @cached_property
    def _local(self) -> Files:
        links = (Link(path.name, str(path), {}) for path in self.indexes.local_files)
        return [DistributionPackage.from_link(link) for link in links]

    def _files(self, package: str) -> Files:
        linked = [*(f for f in self._local if is_of(f, package)), *self._pages.of_links(package)]
        if linked and (entry := self.indexes.tied.get(package)):
            raise InputError(
                f"{package} is tied to {entry.url}, but --find-links has {linked[0].filename}. "
                "Leave one of them out."
            )
        indexed = self._pages.of_indexes(package)
        if indexed and not any(file.upload_time for file in (*linked, *indexed)):
            self._pages.notice(
                f"{package} has no upload times, so it resolves undated. "
                "dates_from in [[indexes]] can lend them."
            )
        return [*linked, *indexed]


def default_python(
    minors: Sequence[str],
    requirements: Iterable[str],
    index: ReleaseIndex,
    probed: Iterable[str] = (),
) -> str:
    """The newest of the Pythons that can meet the most of these requirements, and then of `probed`.

    A native library suits every Python, so the Python should be as old as conda's oldest pin.
    """
    requirements = set(requirements)
    pins = (line for line in filter(is_conda, requirements) if CondaSpec.parse(line).pinned)
    days = [time.date() for line in pins if (time := _conda_release(line, index).uploaded)]
    old = pythons_with_wheels(minors, min(days)) if days else minors
    groups = [_candidates(lines, index) for lines in (requirements, probed)]
    return max(
        [*reversed(old), *minors],
        key=lambda python: [sum(_can_meet(python, o) for o in group) for group in groups],
    )


def pythons_with_wheels(minors: Sequence[str], day: date) -> Sequence[str]:
    """The Pythons that had wheels by that day: 3.N comes in October of 2011 + N, they by April."""
    return [m for m in minors if date(2012 + int(m.split(".")[1]), 4, 1) <= day] or minors[:1]


def meets_all(python: str, requirements: Iterable[str], index: ReleaseIndex) -> bool:
    """Whether each requirement has a release that this Python can install."""
    return all(_can_meet(python, releases) for releases in _candidates(requirements, index))


def _candidates(
    requirements: Iterable[str], index: ReleaseIndex
) -> list[Sequence[Release | CondaRelease]]:
    """For each requirement, the releases that fit it, newest first."""
    lines = set(requirements)
    wanted = [r for line in lines if not is_conda(line) and not (r := Requirement(line)).url]
    from_pypi = (
        [releases[version] for version in reversed(list(r.specifier.filter(releases)))]
        for r in wanted
        for releases in [index.releases(r.name)]
    )
    return [*from_pypi, *([_conda_release(line, index)] for line in filter(is_conda, lines))]


def _conda_release(line: str, index: ReleaseIndex) -> CondaRelease:
    """All the builds that fit a requirement, as one release."""
    spec = CondaSpec.parse(line)
    return CondaRelease(spec.version, tuple(index.conda.matching(spec)))


def _can_meet(python: str, releases: Iterable[Release | CondaRelease]) -> bool:
    return any(release.file_for(python) for release in releases)


def _by_version(files: Iterable[DistributionPackage]) -> dict[Version, Release]:
    grouped = defaultdict(list)
    for file in files:
        if file.package_type in ("wheel", "sdist"):
            with suppress(InvalidVersion):
                grouped[Version(file.version or "")].append(file)
    return {version: Release(version, tuple(grouped[version])) for version in sorted(grouped)}


def may_suit(wheel: DistributionPackage, minor: str) -> bool:
    """Whether some build of this Python on Linux x86-64, such as a free-threaded one, takes it."""
    return any(
        LINUX_PLATFORM.fullmatch(tag.platform)
        and (not tag.abi.startswith("cp") or tag.interpreter == f"cp{minor.replace('.', '')}")
        for tag in _wheel_tags(wheel)
    )


def _wheel_tags(file: DistributionPackage) -> frozenset[tags.Tag]:
    with suppress(InvalidWheelFilename):
        return parse_wheel_filename(file.filename)[3]
    return frozenset()


@cache
def _allows(requires_python: str | None, python: str) -> bool:
    with suppress(InvalidSpecifier):
        return SpecifierSet(requires_python or "").contains(full_version(python), prereleases=True)
    return True


@cache
def _tag_ranks(
    python: tuple[int, ...], platforms: tuple[str, ...] | None = None
) -> dict[tags.Tag, int]:
    name = "cp" + "".join(map(str, python))
    abis = [name + "m" * (python < (3, 8))]
    specific = tags.cpython_tags(python, abis, platforms)
    supported = [*specific, *tags.compatible_tags(python, name, platforms)]
    return {tag: rank for rank, tag in enumerate(supported)}
