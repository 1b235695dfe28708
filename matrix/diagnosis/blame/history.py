"""What blame asks of a repository. It uses git's plumbing, whose output no setting changes."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from packaging.utils import canonicalize_name

from matrix.cache.git import Repository
from matrix.errors import InfrastructureError

PULL_REQUEST = re.compile(
    r"\AMerge(?:d)? (?:pull request|PR) #?(\d+)|\A.*\(#(\d+)\)\s*$|^See merge request \S*!(\d+)"
    r"|^(?:Pull Request resolved|Pull-Request): \S+/pull/(\d+)",
    re.M,
)
PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
PROJECT_NAME = re.compile(r"""\bname\s*=\s*["']?([\w.-]+)""")
CHANGE = re.compile(r":\d+ (\d+) (\w+) (\w+) \w+\0([^\0]+)\0")
ATTRIBUTES = Path(__file__).with_name("attributes")
"""Has git name the Python or C++ function that each hunk is in."""
MAX_PROJECT_FILES = 300


@dataclass(frozen=True)
class Commit:
    """A commit's place, time and message."""

    sha: str
    parents: tuple[str, ...]
    authored: int
    message: str

    @property
    def subject(self) -> str:
        """The first line of its message."""
        return self.message.partition("\n")[0].strip()

    @property
    def pull_request(self) -> int | None:
        """The number that its own message gives."""
        found = PULL_REQUEST.search(self.message)
        return int(next(filter(None, found.groups()))) if found else None


class FileChange(NamedTuple):
    """A path with the hashes of its contents before and after a commit. Zeros stand for none."""

    path: str
    before: str
    after: str


@dataclass(frozen=True)
class History:
    """Reads a repository's commits, tags and changes."""

    repository: Repository

    @cached_property
    def tags(self) -> list[str]:
        """The names of all tags."""
        listed = self.repository.git("for-each-ref", "--format=%(refname:strip=2)", "refs/tags")
        return listed.splitlines()

    def commits(self, *selection: str) -> list[Commit]:
        """The commits that these arguments of `git rev-list` select, each before its parents."""
        form = ("--topo-order", "--encoding=UTF-8", "--format=%P%x00%at%x00%B%x00")
        fields = self.repository.git("rev-list", *form, *selection, "--").split("\0")
        found = []
        for head, authored, message in zip(*[iter(fields)] * 3, strict=False):
            _, sha, *parents = head.split()
            text = message.encode(errors="surrogateescape").decode(errors="replace")
            found.append(Commit(sha, tuple(parents), int(authored), text))
        return found

    def commit(self, sha: str) -> Commit:
        """One commit."""
        return self.commits("--no-walk", sha)[0]

    def merge_base(self, one: str, other: str) -> str | None:
        """The latest commit that both descend from, if there is one."""
        with suppress(InfrastructureError):
            return self.repository.git("merge-base", one, other).strip()
        return None

    def changes(self, *selection: str) -> dict[str, list[FileChange]]:
        """The files that each selected commit changes, against its first parent."""
        form = ("--format=%x01%H", "--raw", "-z", "--no-abbrev", "--no-renames", "--root")
        plain = ("--no-show-signature", "--no-color", "--diff-merges=first-parent")
        listed = self.repository.git("log", *form, *plain, *selection, "--")
        return {
            entry.partition("\0")[0]: [
                FileChange(path, before, after)
                for mode, before, after, path in CHANGE.findall(entry)
                if mode != "160000"  # A submodule.
            ]
            for entry in re.split(r"(?:\A|(?<=\0))\x01", listed)[1:]
        }

    def diff(self, sha: str, paths: Sequence[str]) -> str | None:
        """A commit's changed lines in these files. None if their contents cannot be had."""
        settings = ("--literal-pathspecs", "-c", f"core.attributesFile={ATTRIBUTES}")
        command = ("-c", "core.quotePath=false", "diff-tree", "-p", "-U0", "--root", "--no-renames")
        with suppress(InfrastructureError):
            return self.repository.git(*settings, *command, sha, "--", *paths)
        return None

    def pull_request(self, commit: Commit, tip: str) -> int | None:
        """The pull request of a commit: its own, or that of the merge which brought it to `tip`."""
        if commit.pull_request:
            return commit.pull_request
        later = self.commits("--ancestry-path", f"{commit.sha}..{tip}")
        has_it = {commit.sha, *(other.sha for other in later)}
        merges = (other for other in reversed(later) if other.parents[0] not in has_it)
        return next(filter(None, (merge.pull_request for merge in merges)), None)

    def project_folder(self, sha: str, package: str, likely: str | None = None) -> str | None:
        """The folder from which a package is built at a commit. "" is the top, and None is none.

        `likely` is where it was at another commit.
        """
        files = self.repository.files(sha)
        paths = [path for path in map(PurePosixPath, files) if path.name in PROJECT_FILES]
        paths = sorted(paths, key=lambda path: len(path.parts))[:MAX_PROJECT_FILES]
        folders = {str(path): "/".join(path.parts[:-1]) for path in paths}
        if likely in folders.values():
            return likely
        if len(set(folders.values())) > 1:
            self.repository.fetch_blobs([files[path] for path in folders])
            for path, folder in folders.items():
                if package in self._declared_names(files[path]):
                    return folder
        named = (f for f in folders.values() if f"/{package}/" in f"/{canonicalize_name(f)}/")
        return next(named, next(iter(folders.values()), None))

    def _declared_names(self, blob: str) -> Iterator[str]:
        with suppress(InfrastructureError):
            text = self.repository.git("cat-file", "blob", blob)
            yield from map(canonicalize_name, PROJECT_NAME.findall(text))
