"""Looks up when releases appeared and where their notes are. What cannot be had is left out."""

import re
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from datetime import date
from typing import Any, TypeVar

import requests
from packaging.metadata import parse_email
from packaging.version import Version

from matrix.cache import git
from matrix.cache.directory import Cache
from matrix.envs import sources
from matrix.envs.channels import UNDATED
from matrix.envs.conda_specs import is_conda
from matrix.envs.index_settings import IndexSettings
from matrix.envs.lock import is_url
from matrix.envs.releases import Release, ReleaseIndex
from matrix.errors import MatrixError
from matrix.records import Difference
from matrix.report.finding import ReleaseNotes, differences, is_cause
from matrix.repro.case import Case, Notice
from matrix.repro.replay import indexes_of

TIMEOUT_SECONDS = 10
NOTES_LABEL = re.compile(r"change|release|history|news|what.?s.?new", re.IGNORECASE)
GITHUB = re.compile(r"https://github\.com/(?!sponsors/)[\w.-]+/[\w.-]+?(?=\.git\b|[/@#]|$)")
PLAIN_URL = re.compile(r"https?://[\w.:-]+(/[\w./%~+=?&#-]*)?", re.ASCII)
K = TypeVar("K")
V = TypeVar("V")


def release_notes_of(case: Case, cache: Cache, notice: Notice) -> ReleaseNotes:
    """Look up the dates of all releases that differ, and the notes of those to blame."""
    if not (finding := case.finding):
        return ReleaseNotes()
    changes = differences(*(side.cell for side in case.sides))
    blamed = [change for change in changes if is_cause(change, finding)]
    blamed += [change for change in changes if change.package == finding["axis"]]
    releases = {(c.package, v) for c in changes for v in (c.before, c.after) if v}
    lookup = ReleaseLookup(cache, ReleaseIndex(indexes_of(case.job)))
    threads = ThreadPoolExecutor(8)
    notes = {c.package: threads.submit(lookup.notes, c) for c in blamed}
    dates = {release: threads.submit(lookup.date, *release) for release in releases}
    asked: list[Future[Any]] = [*notes.values(), *dates.values()]
    wait(asked, timeout=TIMEOUT_SECONDS)
    threads.shutdown(wait=False, cancel_futures=True)
    if not all(map(_answered, dates.values())):
        notice("The index does not answer, so release dates are left out.")
    return ReleaseNotes(_answers(dates), _answers(notes))


@dataclass(frozen=True)
class ReleaseLookup:
    """Asks the index and the cache about single releases."""

    cache: Cache
    index: ReleaseIndex

    def date(self, package: str, version: str) -> date | None:
        """Return the day on which a release or a commit appeared."""
        if is_url(version):
            moment = sources.date(self.cache, version)
        elif is_conda(package):
            build = self.index.conda.find(package, version)
            moment = build.time if build and build.time != UNDATED else None
        else:
            release = self._release(package, version)
            moment = release.uploaded if release else None
        return moment.date() if moment else None

    def notes(self, change: Difference) -> str | None:
        """Return the URL of the release notes for a changed package."""
        package, version = change.package, change.after or change.before or ""
        if package == "python":
            return f"https://docs.python.org/3/whatsnew/{'.'.join(version.split('.')[:2])}.html"
        if is_url(version):
            return _comparison(change)
        if is_conda(package):
            return None
        for read in (self._installed_metadata, self._published_metadata):
            if link := notes_in(read(package, version)):
                return link
        is_public = self.index.indexes == IndexSettings()
        return f"https://pypi.org/project/{package}/{version}/" if is_public else None

    def _release(self, package: str, version: str) -> Release | None:
        return None if package == "python" else self.index.releases(package).get(Version(version))

    def _installed_metadata(self, package: str, version: str) -> bytes:
        name = re.compile(package.replace("-", "[-_.]"), re.IGNORECASE)
        pattern = f"environments/*/lib/*/site-packages/*-{version}.dist-info/METADATA"
        for path in self.cache.root.glob(pattern):
            if name.fullmatch(path.parent.name.rpartition(f"-{version}")[0]):
                return path.read_bytes()
        return b""

    def _published_metadata(self, package: str, version: str) -> bytes:
        release = self._release(package, version)
        for file in release.files if release else ():
            if file.has_metadata:
                response = requests.get(file.metadata_url, timeout=TIMEOUT_SECONDS)
                return response.content if response.ok else b""
        return b""


def notes_in(metadata: bytes) -> str | None:
    """The link that a package calls its notes, or else the releases of its GitHub repository."""
    fields = parse_email(metadata)[0]
    links = {"": fields.get("home_page", ""), "Download": fields.get("download_url", "")}
    plain = {
        label: link
        for label, link in (fields.get("project_urls", {}) | links).items()
        if PLAIN_URL.fullmatch(link)
    }
    named = (link for label, link in plain.items() if NOTES_LABEL.search(label))
    hosted = (f"{found[0]}/releases" for link in plain.values() if (found := GITHUB.match(link)))
    return next(named, None) or next(hosted, None)


def _comparison(change: Difference) -> str | None:
    """The URL of GitHub's comparison of two commits."""
    old, new = (git.GIT_URL.fullmatch(url or "") for url in (change.before, change.after))
    if old and new and (repository := GITHUB.match(new["url"])):
        return f"{repository[0]}/compare/{old['revision']}...{new['revision']}"
    return None


def _answered(future: Future[V]) -> bool:
    is_done = future.done() and not future.cancelled()
    return is_done and not isinstance(future.exception(), MatrixError | OSError)


def _answers(futures: Mapping[K, Future[V | None]]) -> dict[K, V]:
    return {key: value for key, f in futures.items() if _answered(f) and (value := f.result())}
