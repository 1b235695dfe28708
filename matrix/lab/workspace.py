"""Which of the user's files a stage sees, and under what names."""

import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from pathspec import GitIgnoreSpec

from matrix import host
from matrix.cache import external, written
from matrix.cache.layout import Cache
from matrix.errors import InputError

FILE_LIMIT = 50_000
CACHES = {
    ".git",
    ".hg",
    ".tox",
    ".nox",
    ".cache",
    ".hypothesis",
    ".ipynb_checkpoints",
    "__pycache__",
}
MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
Files = dict[str, Path]


@dataclass(frozen=True, kw_only=True)
class Workspace:
    folder: Path
    cache: Cache
    ours: Collection[Path]
    """The job file, the database, and what this run's output is redirected to."""
    notice: Callable[[str], None]

    @cached_property
    def default(self) -> Files:
        return self.project(self.folder)

    def project(self, folder: Path) -> Files:
        """The folder, less what git ignores, environments, caches and what matrix wrote."""
        is_ignored = _git_ignores(folder)
        return _named(
            self._walk(folder, lambda path: is_ignored(path) or self._is_junk(path)), folder
        )

    def tree(self, path: Path, name: str = "") -> Files:
        """A file, or all that a folder holds."""
        if path.is_file():
            data = {str(Path(name).parent / n): path.parent / n for n in external.data_of(path)}
            return {name or path.name: path} | data
        found = _named(self._walk(path, lambda inner: inner.name == "__pycache__"), path)
        return {str(Path(name, inner)): source for inner, source in found.items()}

    def matching(self, globs: Iterable[str], place: str) -> Files:
        files: Files = {}
        for glob in globs:
            pattern = self.folder / Path(glob).expanduser()
            paths = [pattern] if pattern.exists() else sorted(Path("/").glob(str(pattern)[1:]))
            if not paths:
                raise InputError(
                    f'{place}: no file matches "{glob}". Paths start from {self.folder}.'
                )
            for path in paths:
                found = self.default if path == self.folder else self.tree(path, self.name_of(path))
                files |= {n: p for n, p in found.items() if not self._is_stray(p, pattern)}
        return files

    def name_of(self, path: Path) -> str:
        """Its place in the working folder: the same as here, or the top if from outside."""
        plain = Path(os.path.normpath(path))
        return (
            str(plain.relative_to(self.folder)) if plain.is_relative_to(self.folder) else plain.name
        )

    def without_shadows(self, files: Files, packages: Iterable[str]) -> Files:
        """Python looks in the working folder first, and would test one copy in every cell."""
        kept = dict(files)
        for package in packages:
            for name in [n for n in kept if re.fullmatch(r"[^/]+(\.py|/__init__\.py)", n)]:
                module = re.split(r"\.py$|/", name)[0]
                if module.lower() == package.lower().replace("-", "_"):
                    self.notice(
                        f"{module} in {self.folder} is left out: it would shadow {package}."
                    )
                    kept = {
                        n: p
                        for n, p in kept.items()
                        if n != name and not n.startswith(f"{module}/")
                    }
        return kept

    def _walk(self, folder: Path, skip: Callable[[Path], bool]) -> Iterator[Path]:
        count = 0
        for parent, folders, files in os.walk(folder, followlinks=True):
            here = Path(parent).resolve()
            folders[:] = [
                name
                for name in folders
                if not (skip(Path(parent, name)) or here.is_relative_to((here / name).resolve()))
            ]
            for path in (Path(parent, name) for name in files):
                if path.is_file() and not skip(path):
                    count += 1
                    yield path
            if count > FILE_LIMIT:
                raise InputError(
                    f"{folder} holds more than {FILE_LIMIT:,} files. "
                    'Name those that the command reads, with --file or "files".'
                )

    def _is_junk(self, path: Path) -> bool:
        if path.is_dir():
            marked = any(os.path.lexists(path / mark) for mark in MARKS)
            if marked or path.name in CACHES or path.resolve() == self.cache.root:
                return True
        return path.name == ".git" or self._is_ours(path)

    def _is_stray(self, path: Path, pattern: Path) -> bool:
        """Whether matrix wrote it, or a folder around it, that the pattern does not name."""
        unnamed = takewhile(lambda part: not pattern.is_relative_to(part), (path, *path.parents))
        return any(map(self._is_ours, unnamed))

    def _is_ours(self, path: Path) -> bool:
        whole = Path(re.sub(r"-(wal|shm|journal)$", "", str(path)))
        return whole in self.ours or (whole.exists() and written.is_remembered(self.cache, whole))


def _named(paths: Iterable[Path], folder: Path) -> Files:
    return {str(path.relative_to(folder)): path for path in paths}


def _git_ignores(folder: Path) -> Callable[[Path], bool]:
    git: list[str | Path] = ["git", "-C", folder]
    # Exit code 1 means a repository that does not ignore the folder as a whole.
    if shutil.which("git") and host.call([*git, "check-ignore", "--quiet", "."]).returncode == 1:
        listing = [
            *git,
            "ls-files",
            "-z",
            "--others",
            "--ignored",
            "--exclude-standard",
            "--directory",
        ]
        return {
            folder / name for name in host.call(listing).stdout.split("\0") if name
        }.__contains__
    rules = folder / ".gitignore"
    spec = GitIgnoreSpec.from_lines(
        rules.read_text(errors="replace").splitlines() if rules.is_file() else []
    )
    return lambda path: spec.match_file(f"{path.relative_to(folder)}{'/' * path.is_dir()}")
