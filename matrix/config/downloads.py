"""Checks files against the hashes that locks list, and unpacks the archives that they name."""

import hashlib
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from packaging.requirements import Requirement
from packaging.version import Version
from pypi_simple import DistributionPackage, Link

from matrix import host
from matrix.cache.directory import Cache
from matrix.cache.files import snapshot
from matrix.config.formats.file import can_apply, file_name
from matrix.config.job import ListedHashes
from matrix.config.requirements import is_archive, is_installable
from matrix.envs import sources
from matrix.envs.lock import applies, pinned_version
from matrix.envs.pages import pages_of
from matrix.envs.releases import Release, ReleaseIndex
from matrix.errors import InputError

ALGORITHMS = {name for name in hashlib.algorithms_guaranteed if not name.startswith("shake")}


@dataclass(frozen=True)
class Downloads:
    """Checks listed hashes and unpacks sdists, before any environment is resolved."""

    index: ReleaseIndex
    cache: Cache
    notice: Callable[[str], None]

    def check_hashes(self, listed: Sequence[ListedHashes], pythons: Sequence[str]) -> None:
        """Refuse a requirement if the file that one of these Pythons would install is another."""
        with ThreadPoolExecutor(8) as threads:
            answers = list(threads.map(lambda one: self._check(one, pythons), listed))
        unchecked: dict[str, list[str]] = {}
        for one, reason in zip(listed, answers, strict=True):
            if reason:
                unchecked.setdefault(reason, []).append(host.redact(one.requirement))
        for reason, lines in unchecked.items():
            self.notice(f"Hashes not checked, since {reason}: {', '.join(dict.fromkeys(lines))}.")

    def unpack_archives(
        self, lines: Iterable[str], listed: Sequence[ListedHashes]
    ) -> dict[str, str]:
        """Map each requirement on an sdist to one on its unpacked project, built in a sandbox."""
        unpacked = {}
        for line in lines:
            requirement = Requirement(line)
            url, marker = requirement.url or "", str(requirement.marker or "")
            if is_archive(url) and can_apply(marker):
                with self._local_copy(url) as path:
                    for one in listed:
                        if one.requirement == line:
                            _require_listed(one, path.name, _digests(path, one))
                    requirement.url = self._keep_project(path, url)
                unpacked[line] = str(requirement)
        return unpacked

    def _check(self, listed: ListedHashes, pythons: Sequence[str]) -> str | None:
        """Raise if a file's hash is not listed. Returns why it cannot be checked, if so."""
        requirement = Requirement(listed.requirement)
        if not (pythons := [python for python in pythons if applies(requirement, python)]):
            return None
        if not _algorithms(listed):
            return "their algorithm is unknown"
        if url := requirement.url:
            if not urlsplit(url).path.endswith(".whl"):
                return "a repository or a folder has none"
            with self._local_copy(url) as path:
                _require_listed(listed, path.name, _digests(path, listed))
            return None
        if not (version := pinned_version(requirement)):
            return "no one version is pinned"
        releases = self.index.releases(requirement.name)
        # `==2.1.0` also takes 2.1.0+cpu, and prefers it.
        fitting = [v for v in releases if Version(version) in (v, Version(v.public))]
        reason = None
        for python in pythons:
            files = ((releases[v], releases[v].file_for(python)) for v in reversed(fitting))
            for release, file in [(release, file) for release, file in files if file][:1]:
                digests = self._digests_of(file, listed)
                if _is_listed(digests, listed):
                    continue
                others = tuple(f for v in fitting for f in releases[v].files)
                if not _is_for_elsewhere(listed, file, Release(release.version, others), python):
                    _require_listed(listed, file.filename, digests)
                reason = "they are of the files for another system or Python"
        return reason

    def _digests_of(self, file: DistributionPackage, listed: ListedHashes) -> Mapping[str, str]:
        if _algorithms(listed) <= set(file.digests) or _is_listed(file.digests, listed):
            return file.digests
        with self._local_copy(file.url) as path:
            return _digests(path, listed)

    @contextmanager
    def _local_copy(self, url: str) -> Iterator[Path]:
        if not url.startswith("http"):
            path = Path(unquote(urlsplit(url).path) if url.startswith("file:") else url)
            if not (is_installable(path) and path.is_file()):
                raise InputError(f"there is no file {path}. Check the path.")
            yield path
            return
        with self.cache.scratch() as scratch:
            self._download(url, scratch / file_name(url))
            yield scratch / file_name(url)

    def _download(self, url: str, target: Path) -> None:
        client = pages_of(self.index.indexes).client
        with client.request(url, {"Accept-Encoding": "identity"}) as response:
            if response.status_code == 404:
                raise InputError(f"there is no file at {host.redact(url)}. Check the URL.")
            client.check(url, response)
            with target.open("wb") as file:
                file.writelines(response.iter_content(1 << 20))
        client.keep_archive(url, target)

    def _keep_project(self, archive: Path, url: str) -> str:
        with self.cache.scratch() as scratch:
            try:
                if archive.suffix == ".zip":
                    shutil.unpack_archive(archive, scratch)
                elif not hasattr(tarfile, "data_filter"):
                    raise InputError(f"to unpack {archive.name}, run matrix on Python 3.11.4+.")
                else:
                    with tarfile.open(archive) as tar:
                        tar.extractall(scratch, filter="data")
            except (shutil.ReadError, zipfile.BadZipFile, tarfile.TarError, EOFError):
                raise InputError(f"{host.redact(url)} is no archive that can be read.") from None
            top = list(scratch.iterdir())
            folder = top[0] if len(top) == 1 and top[0].is_dir() else scratch
            folder /= parse_qs(urlsplit(url).fragment).get("subdirectory", [""])[0]
            if not (folder.resolve().is_relative_to(scratch) and is_installable(folder)):
                raise InputError(f"{host.redact(url)} holds no pyproject.toml or setup.py.")
            files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
            return sources.keep_local(self.cache, snapshot(self.cache, files))


def _algorithms(listed: ListedHashes) -> set[str]:
    return {value.partition(":")[0].lower() for _, value in listed.files} & ALGORITHMS


def _digests(path: Path, listed: ListedHashes) -> dict[str, str]:
    digests = {}
    for algorithm in _algorithms(listed):
        with path.open("rb") as file:
            digests[algorithm] = hashlib.file_digest(file, algorithm).hexdigest()
    return digests


def _hash_specs(digests: Mapping[str, str]) -> set[str]:
    return {f"{algorithm}:{value}".lower() for algorithm, value in digests.items()}


def _is_listed(digests: Mapping[str, str], listed: ListedHashes) -> bool:
    return not _hash_specs(digests).isdisjoint(value.lower() for _, value in listed.files)


def _require_listed(listed: ListedHashes, name: str, digests: Mapping[str, str]) -> None:
    if digests and not _is_listed(digests, listed):
        found = max(_hash_specs(digests))
        raise InputError(
            f"{listed.place}: the hash of {name} is {found}, which is not listed "
            f"for {host.redact(listed.requirement)}. This is not the file that was locked. "
            "Check the index; if the file is right, write the hashes again."
        )


def _is_for_elsewhere(
    listed: ListedHashes, chosen: DistributionPackage, release: Release, python: str
) -> bool:
    """Whether every listed hash is known to be of a file other than a wheel for this Python."""
    known = {value: file.filename for file in release.files for value in _hash_specs(file.digests)}
    names = {name or known.get(value.lower(), "") for name, value in listed.files}
    if names & {"", chosen.filename}:
        return False
    wheels = (DistributionPackage.from_link(Link(n, n, {})) for n in names if n.endswith(".whl"))
    return not Release(release.version, tuple(wheels)).file_for(python)
