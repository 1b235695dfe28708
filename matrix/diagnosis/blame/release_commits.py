"""Finds the commit that a release was made from: by its tag, or failing that by its files."""

import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from matrix.cache.git import GIT_URL
from matrix.db.order import is_version
from matrix.diagnosis.blame.history import Commit, History
from matrix.diagnosis.blame.package import InstalledRelease, NoCommit
from matrix.errors import InputError
from matrix.formatting import short

VERSION_START = re.compile(r"(?<!\d)(?<!\d[._])\d")
FILLER_WORDS = {"v", "r", "rel", "release", "releases", "version", "ver", "tag", "tags"}
LANGUAGE_WORDS = {"py", "python", "pypi", "packages", "libs", "src"}
VERSION_FILE = re.compile(r"version|build_?info|about|git|commit", re.I)
RELEASE_WORDS = re.compile(r"\b(releas|bump|version)|^v?\d", re.I)
SAME_FILES = 0.9
"""The share of a release's Python files that its commit must have. A build writes a few itself."""
MAX_COMMITS = 20_000


@dataclass(frozen=True)
class ReleaseCommit:
    """The commit that stands for a release."""

    sha: str
    label: str
    """A tag's name, or else the start of the hash."""
    note: str | None = None
    """How it was found, if not by a tag."""


def tagged_versions(tags: Iterable[str], package: str) -> list[tuple[Version, str]]:
    """The tags that may be this package's, each with its version; the likeliest spelling first.

    Where some tags name the package, those that name none may be another package's.
    """
    words = set(package.split("-"))
    ranked = []
    for tag in tags:
        for start in VERSION_START.finditer(tag):
            prefix = set(re.split(r"[\W_]+", tag[: start.start()].lower())) - {""}
            named = canonicalize_name(tag[: start.start()].replace("/", "-").replace("@", "-"))
            others = prefix - FILLER_WORDS - LANGUAGE_WORDS
            is_own = others == words - FILLER_WORDS - LANGUAGE_WORDS or named == f"{package}v"
            if is_own or others <= words:
                with suppress(InvalidVersion):
                    version = Version(re.sub(r"(?<=\d)_(?=\d)", ".", tag[start.start() :]))
                    is_python = bool(prefix & LANGUAGE_WORDS)
                    rank = (not is_own, bool(others), not is_python, -len(tag))
                    ranked.append((rank, version, tag))
    return [(version, tag) for _, version, tag in sorted(ranked)]


@dataclass(frozen=True)
class ReleaseFinder:
    """Finds the commits of one package's releases."""

    history: History
    package: str

    def commit_of(self, release: InstalledRelease, *, is_later: bool) -> ReleaseCommit:
        """The release's commit. In doubt it takes one further from the other release."""
        if source := GIT_URL.fullmatch(release.version):
            commit = self.history.repository.commit(source["revision"])
            return ReleaseCommit(commit, short(commit))
        if not is_version(release.version):
            raise NoCommit(f"{self.package} was installed from a folder or a file, not a release.")
        wanted = Version(Version(release.version).public)
        tagged = tagged_versions(self.history.tags, self.package)
        for version, tag in tagged:
            if version == wanted and (sha := self._resolved(f"refs/tags/{tag}")):
                return ReleaseCommit(sha, tag)
        for find, how in (
            (self._recorded, "which its files name"),
            (self._with_same_files, "which has its Python files"),
            (self._announced, "whose subject names it"),
        ):
            if sha := find(release, is_later):
                note = f"{release.version} has no tag. {short(sha)}, {how}, stands for it."
                return ReleaseCommit(sha, short(sha), note)
        return self._beyond(release, wanted, tagged, is_later)

    def _resolved(self, revision: str) -> str | None:
        with suppress(InputError):
            return self.history.repository.commit(revision)
        return None

    def _recorded(self, release: InstalledRelease, _: bool) -> str | None:
        """A hash that the build wrote into the version or a file, as setuptools-scm does."""
        hashes = re.findall(r"\+.*?g([0-9a-f]{7,40})\b", release.version)
        for name, path in release.files.items():
            if name.endswith(".py") and name.count("/") < 3 and VERSION_FILE.search(path.name):
                text = path.read_text(errors="replace")
                hashes += re.findall(r"""["']g?((?=\d*[a-f])[0-9a-f]{7,40})["']""", text)
        return next(filter(None, map(self._resolved, hashes[:10])), None)

    def _with_same_files(self, release: InstalledRelease, is_later: bool) -> str | None:
        """The commit with most of its Python files. Their hashes tell, so no contents are read."""
        names = {
            (path.name, hashlib.sha1(b"blob %d\0%s" % (len(text), text)).hexdigest()): name
            for name, path in release.files.items()
            if name.endswith(".py") and (raw := path.read_bytes())
            for text in (raw, raw.replace(b"\r\n", b"\n"))
        }
        selection = ("--all", "--topo-order", f"--max-count={MAX_COMMITS}")
        commits, changes = self.history.commits(*selection), self.history.changes(*selection)

        def matched(files: Iterable[tuple[str, str]]) -> frozenset[str]:
            keys = ((PurePosixPath(path).name, blob) for path, blob in files if path[-3:] == ".py")
            return frozenset(names[key] for key in keys if key in names)

        held: dict[str, frozenset[str]] = {}
        for commit in reversed(commits):
            if commit.parents and commit.parents[0] in held:
                own = changes[commit.sha]
                lost, new = (matched((c.path, c[side]) for c in own) for side in (1, 2))
                parent = held[commit.parents[0]]
                held[commit.sha] = parent - lost | new if lost or new else parent
            else:
                held[commit.sha] = matched(self.history.repository.files(commit.sha).items())
        most, total = max(map(len, held.values()), default=0), len(set(names.values()))
        if not most or most < min(SAME_FILES * total, total - 1):
            return None
        best = [commit for commit in commits if len(held[commit.sha]) == most]
        # Commits that change only compiled code have the same Python files.
        widest = best[0 if is_later and release.native_bytes else -1]
        return next((c for c in best if _announces(c, release.version)), widest).sha

    def _announced(self, release: InstalledRelease, _: bool) -> str | None:
        commits = self.history.commits("--all", "--fixed-strings", f"--grep={release.version}")
        return next((c.sha for c in commits if _announces(c, release.version)), None)

    def _beyond(
        self,
        release: InstalledRelease,
        wanted: Version,
        tagged: list[tuple[Version, str]],
        is_later: bool,
    ) -> ReleaseCommit:
        """The nearest tag on the far side of the release, or else the default branch."""
        same = [entry for entry in tagged if wanted.post and str(entry[0]) == wanted.base_version]
        beyond = [entry for entry in tagged if (entry[0] > wanted) == is_later]
        nearest = sorted(beyond, key=lambda entry: entry[0], reverse=not is_later)
        names = [tag for _, tag in (*same * (not is_later), *nearest)]
        for name in [*names, *["HEAD"] * bool(is_later and tagged)]:
            if sha := self._resolved(name):
                note = f"{release.version} has no tag, so the range is widened to {name}."
                return ReleaseCommit(sha, name, note)
        raise NoCommit(
            f"the repository has no tag of {self.package} {release.version}, and no commit with "
            "its files. If it is a shallow clone or a fork, fetch all commits and tags."
        )


def _announces(commit: Commit, version: str) -> bool:
    """Whether its subject is that of this release, and not of the start of work on the next."""
    is_named = re.search(rf"(?<![\d.]){re.escape(version)}(?![.-]?\w)", commit.subject)
    is_last = is_named and not re.search(r"\d\.\d", commit.subject[is_named.end() :])
    return bool(is_last and RELEASE_WORDS.search(commit.subject))
