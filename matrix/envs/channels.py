"""The builds of packages on conda channels, each read once in a run.

All that a solve may need is read before it begins, so an outage cannot pass for a conflict.
"""

import asyncio
import re
import threading
from base64 import b64encode
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from matrix.cache.directory import Cache
from matrix.envs.conda_specs import CondaSpec, variant
from matrix.envs.index_settings import CONDA_FORGE, NO_DEFAULTS, CondaChannel, IndexSettings
from matrix.envs.pages import IndexPages, pages_of
from matrix.errors import InfrastructureError, InputError
from matrix.formatting import clip

if TYPE_CHECKING:
    from rattler import Client, Gateway, RepoDataRecord, Version

SUBDIRS = ("linux-64", "noarch")
ARCHIVES = (".conda", ".tar.bz2")
UNDATED = datetime.fromtimestamp(0, UTC)
"""The time of a build that has no timestamp, which no date may hide."""
TIMEOUT = 600
T = TypeVar("T")
NAME = re.compile(r"[\w.-]+")


@dataclass(frozen=True, eq=False)
class Build:
    """One file of a conda package."""

    record: "RepoDataRecord"
    name: str
    channel: CondaChannel

    @cached_property
    def version(self) -> str:
        """Its version, as the channel spells it."""
        return str(self.record.version)

    @cached_property
    def string(self) -> str:
        """Its build string."""
        return str(self.record.build)

    @property
    def value(self) -> str:
        """Its `VERSION=BUILD` in a lock."""
        return f"{self.version}={self.string}"

    @property
    def path(self) -> str:
        """Its place in any mirror of its channel."""
        return f"{self.record.subdir}/{self.record.file_name}"

    @property
    def size(self) -> int | None:
        """The bytes of its file, if the channel says."""
        return self.record.size

    @cached_property
    def time(self) -> datetime:
        """When it was built."""
        return self.record.timestamp or UNDATED

    @cached_property
    def order(self) -> tuple["Version", int, datetime]:
        """A key by which older builds come first."""
        return self.record.version, self.record.build_number, self.time

    @cached_property
    def needs(self) -> dict[str, str]:
        """Its dependencies, by name."""
        return {_name_in(line): line for line in self.record.depends}

    def runs_on(self, python: str) -> bool:
        """Whether its own dependencies allow this version of Python."""
        minor = ".".join(python.split(".")[:2])
        if self.name == "python":
            return f"{self.version}.".startswith(f"{minor}.")
        lines = (self.needs.get(name) for name in ("python", "python_abi"))
        return all(_allows(line, minor) for line in lines if line)


@dataclass(frozen=True)
class CondaRelease:
    """One version of a conda package, with its builds, oldest first."""

    version: str
    builds: tuple[Build, ...]

    @property
    def is_prerelease(self) -> bool:
        """Whether it is one. A last letter alone, as in 1.1.1w or 2024a, makes none."""
        return bool(re.search(r"(?i)dev|rc|alpha|beta|\d[ab]\d", self.version))

    @property
    def uploaded(self) -> datetime | None:
        """When its first build was made, if the channel says."""
        return min((build.time for build in self.builds if build.time != UNDATED), default=None)

    def file_for(self, python: str) -> Build | None:
        """Its first build that this Python can install."""
        return next((build for build in self.builds if build.runs_on(python)), None)


class ChannelReader:
    """Reads and remembers one channel's builds. A failure is not remembered."""

    def __init__(self, channel: CondaChannel, pages: IndexPages) -> None:
        self.channel, self._pages = channel, pages
        self._known: dict[str, list[Build]] = {}
        self._lock = threading.Lock()

    def builds(self, name: str) -> list[Build]:
        """The package's builds, oldest first."""
        self.read([name])
        return self._known[name]

    def read(self, names: Iterable[str]) -> None:
        """Fetch the builds of these packages side by side."""
        with self._lock:
            if not (new := sorted(set(names) - self._known.keys())):
                return
            found: dict[str, list[Build]] = {name: [] for name in new}
            for record in self._records(new):
                name = record.name.normalized
                found[name].append(Build(record, name, self.channel))
            self._known |= {n: sorted(found[n], key=lambda build: build.order) for n in found}

    @cached_property
    def client(self) -> "Client":
        """py-rattler's client, which adds the login to requests for the channel's public URL."""
        from rattler import Client, networking

        url, login = self.channel.url, self._pages.client.login(self.channel.url_with_login)
        added: list[networking.MirrorMiddleware | networking.AddHeadersMiddleware] = []
        if self.channel.url_with_token != url:
            added.append(
                networking.MirrorMiddleware({f"{url}/": [f"{self.channel.url_with_token}/"]})
            )
        if login:
            header = {"Authorization": "Basic " + b64encode(":".join(login).encode()).decode()}
            own = urlsplit(url).hostname
            added.append(
                networking.AddHeadersMiddleware(lambda to, _: header if to == own else None)
            )
        return Client([networking.RetryMiddleware(2), *added], timeout=TIMEOUT)

    @cached_property
    def _gateway(self) -> "Gateway":
        from rattler import Gateway

        return Gateway(cache_dir=Cache.default().folder("conda") / "index", client=self.client)

    def _records(self, names: list[str]) -> list["RepoDataRecord"]:
        if folder := self.channel.folder:
            try:
                return [record for name in names for record in self._in_folder(name)]
            except Exception as error:  # py-rattler's errors share no base class.
                raise InputError(
                    f"the channel {folder} cannot be read: {_one_line(error)}"
                ) from None
        try:
            query = self._gateway.query(
                [self.channel.url],
                ["linux-64", "noarch"],
                names,
                recursive=False,
                channel_relations="disabled",
            )
            return [record for records in _wait(query) for record in records]
        except Exception as error:
            said = self.channel.without_secrets(_one_line(error))
            raise InfrastructureError(
                f"the channel at {self.channel.url} cannot be read: {clip(said, 400)} "
                "Check the address and the login, or try again later."
            ) from None

    @cached_property
    def _in_folder(self) -> Callable[[str], list["RepoDataRecord"]]:
        """What lists a package of a folder: its index, or without one the files themselves."""
        from rattler import Channel, RepoDataRecord, SparseRepoData

        folder = Path(self.channel.url)
        indexes = [
            SparseRepoData(Channel(folder.as_uri()), subdir, folder / subdir / "repodata.json")
            for subdir in SUBDIRS
            if (folder / subdir / "repodata.json").exists()
        ]
        files = defaultdict(list)
        for file in () if indexes else archives_in(folder):
            files[file.name.rsplit("-", 2)[0].lower()].append(file)

        def records(name: str) -> list["RepoDataRecord"]:
            read = (_wait(RepoDataRecord.from_package_archive(file)) for file in files[name])
            own = [record for record in read if record.subdir in SUBDIRS]
            return [*own, *(record for index in indexes for record in index.load_records(name))]

        return records


class ChannelIndex:
    """Lists conda packages: from the user's channels, and from conda-forge what those lack."""

    def __init__(self, channels: Sequence[CondaChannel], pages: IndexPages) -> None:
        self.pages = pages
        self._given = [ChannelReader(c, pages) for c in channels if c.url != NO_DEFAULTS]
        self._may_default = not {NO_DEFAULTS, CONDA_FORGE.url} & {c.url for c in channels}
        self._default = ChannelReader(CONDA_FORGE, pages)

    @cached_property
    def readers(self) -> list[ChannelReader]:
        """The channels in order. One that has Python is a mirror, and takes conda-forge's place."""
        is_complete = not self._may_default or any(r.builds("python") for r in self._given)
        return self._given if is_complete else [*self._given, self._default]

    @cached_property
    def for_interpreters(self) -> "ChannelIndex":
        """The index of one channel alone: the first of the user's with Python, or conda-forge."""
        alone = ChannelIndex([CondaChannel(NO_DEFAULTS)], self.pages)
        alone._given = [next((r for r in self._given if r.builds("python")), self._default)]
        return alone

    def channel_at(self, url: str) -> CondaChannel | None:
        """The channel in use that has a file at this URL."""
        given = (r.channel for r in self._given if url.startswith(f"{r.channel.url}/"))
        if found := next(given, None):
            return found
        is_default = url.startswith(f"{CONDA_FORGE.url}/") and self._default in self.readers
        return CONDA_FORGE if is_default else None

    def builds(self, name: str) -> list[Build]:
        """All builds of a package on the user's channels or, if they have none, on conda-forge."""
        own = [build for reader in self._given for build in reader.builds(name)]
        return sorted(own, key=lambda build: build.order) or self.matching(CondaSpec(name))

    def releases(self, package: str) -> dict[str, CondaRelease]:
        """The releases of `conda:NAME` by version, oldest first. Empty if no channel has it."""
        grouped = defaultdict(list)
        for build in self.builds(CondaSpec.parse(package).name):
            grouped[build.version].append(build)
        return {version: CondaRelease(version, tuple(found)) for version, found in grouped.items()}

    def matching(self, spec: CondaSpec) -> list[Build]:
        """The builds that fit, oldest first, on the first channel that has any."""
        for reader in self.readers:
            if reader is self._default and any(r.builds(spec.name) for r in self._given):
                break
            builds = reader.builds(spec.name)
            if spec.version or spec.build:
                builds = [build for build in builds if spec.match_spec.matches(build.record)]
            if builds:
                return builds
        return []

    def find(self, package: str, value: str) -> Build | None:
        """The build that a lock names."""
        return next(reversed(self.matching(CondaSpec.parse(f"{package}=={value}"))), None)

    def rebuilds(self, package: str, value: str, python: str) -> list[Build]:
        """The builds of a locked version for this Python: those configured alike, if any are."""
        version, _, string = value.partition("=")
        builds = self.matching(CondaSpec.parse(f"{package}=={version}"))
        builds = [build for build in builds if build.runs_on(python)]
        alike = [build for build in builds if variant(build.string) == variant(string)]
        return alike if len(alike) > 1 else builds

    def read(self, names: Iterable[str]) -> None:
        """Fetch the builds of these packages side by side."""
        left = list(names)
        for reader in self.readers:
            reader.read(left)
            left = [name for name in left if not reader.builds(name)]

    def with_dependencies(self, specs: Sequence[CondaSpec], until: datetime) -> list[Build]:
        """Every build up to that time that a solve of these specs could choose."""
        first = {spec.name: spec for spec in reversed(specs)}
        found: list[Build] = []
        seen, level = set(first), set(first)
        while level:
            self.read(level)
            builds = (b for n in sorted(level) for b in self.matching(first.get(n, CondaSpec(n))))
            found += (new := [build for build in builds if build.time <= until])
            needed = set[str]().union(*(build.needs for build in new))
            level = {name for name in needed - seen if not name.startswith("__")}
            seen |= level
        return found


def channels_of(indexes: IndexSettings) -> ChannelIndex:
    """The one reader of these settings' channels, so that all of a run sees the same builds."""
    pages = pages_of(indexes)
    return pages.once("channels", lambda: ChannelIndex(indexes.channels, pages))


def archives_in(folder: Path) -> Iterator[Path]:
    """The package files of a channel in a folder."""
    files = (file for inner in (*SUBDIRS, "") for file in sorted((folder / inner).glob("*")))
    return (file for file in files if file.name.endswith(ARCHIVES))


@cache
def _name_in(line: str) -> str:
    found = NAME.match(line.rpartition("::")[2])
    return found[0].lower() if found else "__"


@cache
def _allows(line: str, minor: str) -> bool:
    from rattler import MatchSpec, Version, VersionSpec

    allowed = VersionSpec(MatchSpec(line).version or "*")
    return any(allowed.matches(Version(f"{minor}.{patch}")) for patch in (0, 99))


def _wait(request: Coroutine[Any, Any, T]) -> T:
    """Run it in a thread of its own, since the caller's may have a running loop."""
    return ThreadPoolExecutor(1).submit(asyncio.run, request).result()


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") + "."
