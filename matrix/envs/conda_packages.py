"""conda's unpacked packages in the cache, each under the SHA-256 of its file."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from packaging.utils import canonicalize_name

from matrix.cache.directory import Cache
from matrix.cache.files import File, missing_files, snapshot
from matrix.envs.conda_specs import is_conda
from matrix.envs.installer import Installer
from matrix.envs.lock import Lock
from matrix.errors import InfrastructureError, Unresolvable

if TYPE_CHECKING:
    from matrix.envs.channels import Build

logger = logging.getLogger(__name__)
KIND = "conda-packages"
SITE_PACKAGES = ("site-packages", "lib/python3*/site-packages")


@dataclass(frozen=True)
class LockedFile:
    """The file of one conda package in a lock."""

    package: str
    value: str
    path: str
    """Its place in its channel."""
    sha256: str
    url: str
    """Where it was when it was locked, without a login."""

    @property
    def name(self) -> str:
        """The file's own name."""
        return self.path.rpartition("/")[2]

    @property
    def local_path(self) -> Path | None:
        """Where the driver has it, if its channel is a folder."""
        return _local_path(self.url)


def locked_files(lock: Lock) -> list[LockedFile]:
    """The files of a lock's conda packages."""
    return [
        LockedFile(package, value, path, sha256, lock.urls[package])
        for package, value in lock.packages.items()
        if is_conda(package)
        for path, sha256 in (lock.hashes or {})[package].items()
    ]


def sha256_of(installer: Installer, build: "Build") -> str:
    """A build's hash. A folder's files are hashed, since its index may be out of date."""
    if path := _local_path(build.record.url):
        if not path.is_file():
            raise InfrastructureError(f"{path} is in its channel's index, but is not there.")
        return snapshot(installer.cache, {path.name: path})[0].content.removesuffix("x")
    if given := build.record.sha256:
        return given.hex()
    try:
        return installer.pages.sha256(build.channel.with_login(build.record.url), installer.cache)
    except InfrastructureError as error:
        raise InfrastructureError(build.channel.without_secrets(str(error))) from None


def stored_copy(cache: Cache, file: LockedFile) -> File | None:
    """A folder's package among the cache's files, from where it can be sent to a node."""
    if not (path := file.local_path):
        return None
    contents = {file.sha256, f"{file.sha256}x"}
    found = contents - set(missing_files(cache, contents))
    if not found and path.is_file():
        found = contents & {snapshot(cache, {path.name: path})[0].content}
    return File(file.name, min(found)) if found else None


def unpacked(installer: Installer, files: list[LockedFile]) -> dict[LockedFile, Path]:
    """The folder of each package, which is downloaded if it is missing or has been changed."""

    def folder(file: LockedFile) -> Path:
        return installer.cache.once(KIND, file.sha256, partial(_unpack, installer, file))

    with ThreadPoolExecutor(8) as threads:
        return dict(zip(files, threads.map(folder, files), strict=True))


def distributions(package: Path) -> Iterator[tuple[str, PathDistribution]]:
    """The Python distributions in an unpacked package, each with its canonical name."""
    for site in SITE_PACKAGES:
        for path in sorted(package.glob(f"{site}/*-info")):
            if "Name" in (distribution := PathDistribution(path)).metadata:
                yield canonicalize_name(distribution.name), distribution


def damaged(installer: Installer, packages: Mapping[LockedFile, Path]) -> set[str]:
    """The packages that were changed since they were unpacked. They will be unpacked again."""
    return {file.name for file in packages if installer.cache.changes(KIND, file.sha256)}


def _unpack(installer: Installer, file: LockedFile, target: Path) -> None:
    from rattler import exceptions, package_streaming

    with installer.cache.scratch() as scratch:
        archive = scratch / file.name
        if copy := stored_copy(installer.cache, file):
            archive.symlink_to(installer.cache.root / "files" / copy.content)
        else:
            _download(installer, file, archive)
        try:
            package_streaming.extract(archive, target)
        except exceptions.ExtractError as error:
            raise InfrastructureError(f"{file.name} cannot be unpacked: {error}") from None
    if not (target / "info" / "index.json").is_file():
        raise Unresolvable(f"{file.name} is no conda package: it has no info/index.json.")


def _download(installer: Installer, file: LockedFile, target: Path) -> None:
    """Fetch it from where it was locked or, if that channel is not in use, from one that is."""
    # Not above, or each of Ray's workers would import the HTTP libraries.
    from matrix.envs.channels import channels_of
    from matrix.envs.http import TRY_LATER, index_error
    from matrix.envs.pages import CHUNK

    channels, url = channels_of(installer.indexes), file.url
    channel = channels.channel_at(url)
    if not channel and not file.local_path and (build := channels.find(file.package, file.value)):
        channel, url = build.channel, build.record.url
    if not channel or _local_path(url):
        raise InfrastructureError(
            f"no channel has the {file.name} that was locked. "
            "Run the job again, to lock what is there now."
        )
    logger.info("downloading %s", url)
    client, hashed = installer.pages.client, hashlib.sha256()
    try:
        request = client.request(channel.with_login(url), {"Accept-Encoding": "identity"})
        with request as response, target.open("wb") as saved:
            client.check(channel.with_login(url), response)
            while chunk := response.raw.read(CHUNK):
                hashed.update(chunk)
                saved.write(chunk)
        if hashed.hexdigest() != file.sha256:
            raise index_error(url, f"gave a file that does not have the expected hash. {TRY_LATER}")
    except InfrastructureError as error:
        said = str(error).replace("the index", "the channel").replace("--index-url", "--channel")
        raise InfrastructureError(channel.without_secrets(said)) from None


def _local_path(url: str) -> Path | None:
    return Path(unquote(urlsplit(url).path)) if url.startswith("file:") else None
