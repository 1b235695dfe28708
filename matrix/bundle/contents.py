"""The files, images and repositories behind some locks, and how they get into a bundle."""

import json
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from pypi_simple import DistributionPackage

from matrix.cache import git
from matrix.cache.directory import remove
from matrix.config.offline import FORMAT, MARK
from matrix.envs import conda_packages, environments, interpreters, sources, stored_images
from matrix.envs.catalog import Catalog
from matrix.envs.conda_specs import CondaSpec, is_conda
from matrix.envs.http import TRY_LATER, index_error
from matrix.envs.index_copy import IndexCopy, file_name, public
from matrix.envs.installer import Installer
from matrix.envs.interpreters import Interpreter
from matrix.envs.lock import Lock, is_url
from matrix.envs.pages import CHUNK, check_start
from matrix.envs.releases import ReleaseIndex
from matrix.envs.wheel_metadata import PLAIN
from matrix.errors import InfrastructureError, InputError, Unresolvable
from matrix.sandbox import docker

NOT_OF_A_RECORD = (
    "files",
    "paths_data",
    "link",
    "extracted_package_dir",
    "package_tarball_full_path",
)
"""What an installed conda package says of itself beyond its channel's record."""


@dataclass
class WantedFile:
    """One file to download. Its hash or size is empty if nobody has said."""

    url: str
    sha256: str = ""
    size: int | None = None


@dataclass(kw_only=True)
class BundleContents:
    """Collects what locks need, and stores in the bundle what that lacks."""

    bundle: IndexCopy
    installer: Installer
    index: ReleaseIndex
    files: dict[str, WantedFile] = field(default_factory=dict)
    images: set[str] = field(default_factory=set)
    pythons: dict[str, Interpreter] = field(default_factory=dict)
    entries: dict[str, bytes] = field(default_factory=dict)
    """Small files to write, by their names in the bundle."""
    _built: set[object] = field(default_factory=set)

    def add_lock(self, lock: Lock, image: str) -> None:
        """Want a lock's interpreter, files and image, and the tools that build its sources."""
        installer = self.installer
        python = interpreters.interpreter_of(installer.cache, lock, installer.indexes)
        self.add_python(interpreters.request_for(lock))
        self.images |= {image} if installer.sandbox.is_container else set()
        for locked in conda_packages.locked_files(lock):
            if not locked.local_path:
                build = self.index.conda.find(locked.package, locked.value)
                self._want(locked.url, locked.sha256, build.size if build else None)
        for name, version in lock.pypi_packages.items():
            hashes = (lock.hashes or {}).get(name, {})
            if sources.is_source(version):
                if self._is_first(version, python, image):
                    sources.build_again(installer, version, python, image)
            elif is_url(version):
                self._want(version, hashes[""])
            else:
                for file in self._installed(lock, name, python):
                    self._want(file.url, hashes.get(file.filename, ""), file.size)
        built = tuple(lock.packages[name] for name in lock.from_source)
        # Build tools are those of the lock's date.
        if built and self._is_first(*lock.from_source, built, lock.as_of, python, image):
            with suppress(Unresolvable):  # The run will find the same, with the same tools.
                environments.build_again(installer, lock, image)

    def add_python(self, request: str) -> None:
        """Want the packages of the very build that this machine has, so that keys are the same."""
        if request in self.pythons:
            return
        python = interpreters.interpreter(self.installer.cache, request, self.installer.indexes)
        self.pythons[request] = python
        if interpreters.is_path(request):
            return
        if not python.prefix.is_relative_to(self.installer.cache.root):
            raise InfrastructureError(
                f"Python {request} cannot be fetched, so it cannot be bundled. "
                "Try again later, or give --python a path that both machines have."
            )
        records = []
        for path in sorted(python.prefix.glob("conda-meta/*.json")):
            record = json.loads(path.read_bytes())
            build = (
                self.index.conda.for_interpreters.find(
                    f"conda:{record['name']}", f"{record['version']}={record['build']}"
                )
                if record["url"].startswith("file:")
                else None
            )
            if build:  # It was installed from a bundle.
                record["url"] = build.record.url
            self._want(record["url"], record.get("sha256", ""), record.get("size"))
            record |= {name: public(record.get(name) or "") for name in ("url", "channel")}
            records.append({k: v for k, v in record.items() if k not in NOT_OF_A_RECORD})
        for name in (request, python.identity):
            self.entries[interpreters.stored_records(name)] = json.dumps(records).encode()

    def add_named(self, text: str, catalog: Catalog) -> None:
        """Want what `--add` names: releases, a Python, or the file at a URL."""
        if re.match(r"\w+://", text):
            self._want(text)
        elif is_conda(text):
            if not self.index.conda.matching(CondaSpec.parse(text)):
                raise InputError(f'--add: no channel has "{text}".')
        elif text.startswith("python=="):
            self.add_python(catalog.python(text.removeprefix("python=="), "--add"))
        else:
            for file in self._named_files(text):
                self._want(file.url, file.digests.get("sha256", ""), file.size)

    def add_wheel(self, name: str, version: str, python: str) -> None:
        """Want the wheel of a release for this version of Python, on this machine."""
        release = self.index.releases(name).get(Version(version))
        if not (file := release and release.file_for(python)):
            raise InputError(f"the index has no {name} {version} for Python {python}.")
        self._want(file.url, file.digests.get("sha256", ""), file.size)

    def missing_files(self) -> list[WantedFile]:
        """The files that the bundle lacks or has damaged, each with its size if a server says."""
        for url, sha256 in (self.installer.pages.client.copy.downloads or {}).items():
            self._want(url, sha256)
        with ThreadPoolExecutor(8) as threads:
            return list(filter(None, threads.map(self._if_missing, self.files.values())))

    def missing_images(self) -> dict[str, int]:
        """The size of each image that the bundle lacks. Ours are built first if need be."""
        for image in self.images:
            self.installer.sandbox.provide(image)
        lacking = (
            image for image in self.images if not stored_images.has_image(self.bundle, image)
        )
        return {image: docker.image_size(image) for image in sorted(lacking)}

    def store(self, files: list[WantedFile], images: dict[str, int]) -> None:
        """Fill the bundle. The lists come last, so an interruption leaves it usable."""
        self.bundle.write(MARK, json.dumps({"format": FORMAT}).encode())
        # By this tag, a bundle in a job's folder is none of the files that a stage sees.
        self.bundle.write("CACHEDIR.TAG", b"A bundle of matrix.\n")
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(self._download, files))
        for file in self.files.values():
            self.bundle.keep_sha256(file.url, file.sha256)
        for image in images:
            stored_images.keep_image(self.bundle, image)
        for repository in git.fetched():
            remove(target := self.bundle.folder / "git" / repository.mirror.name)
            shutil.copytree(repository.mirror, target)
        cached = self.installer.pages.client.copy
        for name in sorted(cached.used):
            if (content := cached.read(name)) is not None:
                self.bundle.write(name, content)
        for name, content in self.entries.items():
            self.bundle.write(name, content)

    def _installed(self, lock: Lock, name: str, python: Interpreter) -> list[DistributionPackage]:
        """Those of a lock's files of a package that uv would install, here or in a container."""
        release = self.index.releases(name)[Version(lock.packages[name])]
        locked = [file for file in release.files if file.filename in (lock.hashes or {})[name]]
        if name in lock.from_source:
            return locked
        best = (
            release.best_wheel(python.version, contained=contained, until=until, yanked=yanked)
            for contained in {bool(self.installer.platform), False}
            for until, yanked in ((None, True), (datetime.fromisoformat(lock.as_of), False))
        )
        return [file for file in best if file and file in locked] or locked

    def _named_files(self, text: str) -> Iterator[DistributionPackage]:
        """Each release that fits, which may have needs that keep it from being resolved alone."""
        requirement = Requirement(text)
        releases = self.index.releases(canonicalize_name(requirement.name))
        fitting = list(requirement.specifier.filter(releases))
        if not fitting:
            raise InputError(f'--add: the index has no release that fits "{text}".')
        for version in fitting if requirement.specifier else ():
            pythons = (python.version for python in self.pythons.values())
            yield from filter(None, map(releases[version].file_for, pythons))

    def _is_first(self, *what: object) -> bool:
        is_new = what not in self._built
        self._built.add(what)
        return is_new

    def _want(self, url: str, sha256: str = "", size: int | None = None) -> None:
        """A file of a `--find-links` folder has no URL. It is the user's to carry."""
        if "://" in url:
            self.files.setdefault(public(url), WantedFile(url, sha256.lower(), size))

    def _with_login(self, url: str) -> str:
        channel = next((c for c in self.index.indexes.channels if url.startswith(c.url)), None)
        return channel.with_login(url) if channel else url

    def _if_missing(self, file: WantedFile) -> WantedFile | None:
        if file.sha256 and self.bundle.file(file_name(file.url), file.sha256):
            return None
        if file.size is None:
            client = self.installer.pages.client
            with client.request(self._with_login(file.url), PLAIN, method="HEAD") as response:
                length = response.headers.get("Content-Length", "")
                file.size = int(length) if response.ok and length.isdigit() else None
        return file

    def _download(self, file: WantedFile) -> None:
        client, url = self.installer.pages.client, self._with_login(file.url)

        def chunks() -> Iterator[bytes]:
            with client.request(url, PLAIN) as response:
                client.check(public(url), response)
                check_start(public(url), start := response.raw.read(CHUNK))
                yield start
                yield from iter(lambda: response.raw.read(CHUNK), b"")

        if not (kept := self.bundle.keep_file(file_name(url), chunks(), file.sha256)):
            problem = f"gave a file that does not have the expected hash. {TRY_LATER}"
            raise index_error(public(url), problem)
        file.sha256 = kept


def size_on_disk(folder: Path) -> int:
    """The bytes of all files in a folder."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
