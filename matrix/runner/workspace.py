"""Chooses which of the user's files a stage sees, from the job's folder and from outside it."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pathspec import GitIgnoreSpec

from matrix import host
from matrix.cache import written
from matrix.cache.directory import Cache
from matrix.cache.files import external_data
from matrix.config.job import Stage
from matrix.config.requirements import Project, path_from
from matrix.envs.conda_specs import is_conda
from matrix.errors import InputError
from matrix.executor import outside_paths

NOT_INSTALLED = re.compile(r"(test(s|ing)?|docs?|examples?|benchmarks?|scripts|tools)/.*")
COMPILED = (".c", ".cc", ".cpp", ".cu", ".f90", ".pyx", ".rs")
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
NO_DATA = re.compile(r".*\.(py[co]|egg-info|swp)|\.(DS_Store|idea|vscode|coverage)")
SYSTEM = re.compile(
    r"/((s?bin|lib\w*|etc|proc|sys|boot|nix|dev(?!/shm/)|run(?!/media/)"
    r"|usr(?!/(src|local/share)/))(/.*)?|(var/tmp|tmp)?)"
)
"""The machine's own paths, which a stage under Docker takes from its image."""
MAX_OUTSIDE_FILES, MAX_OUTSIDE_BYTES = 10_000, 8 << 30
MAX_LISTED = 5
Files = dict[str, Path]
"""Files by the name that a stage sees. That of an empty folder ends in "/"."""


@dataclass(frozen=True, kw_only=True)
class Workspace:
    """The job's folder, as a source of files for stages."""

    folder: Path
    cache: Cache
    ours: Collection[Path]
    """The job file, the database, and what this run's output is redirected to."""
    notice: Callable[[str], None]
    _ignored: list[Path] = field(default_factory=list)
    """What was left out only because git ignores it."""
    _outside: dict[str, Files] = field(default_factory=dict)

    @cached_property
    def default(self) -> Files:
        """The files of a stage that names none."""
        return self.project(self.folder)

    def project(self, folder: Path) -> Files:
        """The folder, less what git ignores, environments, caches and what matrix wrote."""
        is_ignored = _git_ignores(folder)

        def skip(path: Path, is_folder: bool) -> bool:
            if self._is_junk(path, is_folder):
                return True
            if not is_ignored(path, is_folder) or (is_folder and _is_empty(path)):
                return False
            self._ignored.append(path)
            return True

        return dict(self._walk(folder, skip))

    def tree(self, path: Path, name: str = "") -> Files:
        """A file, or all that a folder holds."""
        if path.is_file():
            data = {str(Path(name).parent / n): path.parent / n for n in external_data(path)}
            return {name or path.name: path} | data
        top = "" if name in ("", ".") else f"{name}/"
        found = self._walk(path, lambda inner, _: inner.name == "__pycache__")
        files = {top + inner: source for inner, source in found}
        return files or ({top: path} if top and _is_empty(path) else {})

    def named_inside(self, paths: Iterable[str]) -> Files:
        """What git ignores among these paths of a command. A bare word names no folder."""
        files: Files = {}
        for given in paths:
            path = Path(os.path.normpath(self.folder / given))
            if given.startswith("/") or self.name_of(path) in self.default:
                continue
            if not (os.path.isfile(path) or ("/" in given and os.path.isdir(path))):  # noqa: PTH112, PTH113
                continue
            within = list(takewhile(lambda part: part != self.folder, (path, *path.parents)))
            is_inside = path.is_relative_to(self.folder)
            is_ignored = is_inside and any(part in self._ignored for part in within)
            if is_ignored and not any(self._is_junk(part, part.is_dir()) for part in within):
                files |= self._limited(given, path, self.name_of(path))
        return files

    def named_outside(self, paths: Iterable[str]) -> Files:
        """Copies of what these paths of a command name outside the stage's working folder."""
        files: Files = {}
        for given in paths:
            if given not in self._outside:
                self._outside[given] = self._copy_of(given)
            files |= self._outside[given]
        return files

    def mention_ignored(self, files: Files, paths: Collection[str]) -> None:
        """Name what git's rules keep from a stage; first, what the scripts in `paths` mention."""
        names = [
            self.name_of(path) + "/" * path.is_dir()
            for path in self._ignored
            if path.is_relative_to(self.folder)
            and not (NO_DATA.fullmatch(path.name) or self._holds_ours(path))
        ]
        given = {*files, *(f"{name.rpartition('/')[0]}/" for name in files)} if names else set()
        if not (names := [name for name in names if name not in given]):
            return
        scripts = (files[p] for p in paths if p in files and p.endswith((".py", ".sh")))
        text = " ".join([*paths, *(script.read_text(errors="replace") for script in scripts)])
        names.sort(key=lambda name: (Path(name).name not in text, name))
        more = f" and {len(names) - MAX_LISTED:,} more" * (len(names) > MAX_LISTED)
        self.notice(
            f"Stages do not see what git ignores: {', '.join(names[:MAX_LISTED])}{more}. "
            f"To add one: --file . --file {shlex.quote(names[0])}"
        )

    def matching(self, globs: Iterable[str], place: str) -> Files:
        """The files that these globs name. One that matches nothing is an error."""
        files: Files = {}
        for glob in globs:
            pattern = self.folder / Path(glob).expanduser()
            paths = [pattern] if pattern.exists() else sorted(Path("/").glob(str(pattern)[1:]))
            if not paths:
                raise InputError(
                    f'{place}: no file matches "{glob}". Paths start from {self.folder}.'
                )
            for path in paths:
                if path == self.folder:
                    files |= self.default
                    continue
                found = self.tree(path, self.name_of(path))
                files |= {n: p for n, p in found.items() if not self._is_stray(p, pattern)}
        return files

    def name_of(self, path: Path) -> str:
        """A path's name in the working folder: the same as here, or at the top if from outside."""
        plain = Path(os.path.normpath(path))
        is_inside = plain.is_relative_to(self.folder)
        return str(plain.relative_to(self.folder)) if is_inside else plain.name

    def without_shadows(self, files: Files, packages: Iterable[str]) -> Files:
        """The files less modules named like these packages, which Python would import instead."""
        kept = dict(files)
        modules = [name for name in files if re.fullmatch(r"[^/]+(\.py|/__init__\.py)", name)]
        for package in packages:
            for name in modules:
                module = re.split(r"\.py$|/", name)[0]
                if module.lower() == package.lower().replace("-", "_"):
                    self.notice(
                        f"{module} in {self.folder} is left out: it would shadow {package}."
                    )
                    inside = f"{module}/"
                    kept = {n: p for n, p in kept.items() if n != name and not n.startswith(inside)}
        return kept

    def _copy_of(self, given: str) -> Files:
        # Hidden folders of the home hold caches and logins, and a stage has a home of its own.
        path = path_from(self.folder, given)
        if not (re.match(r"/|(\./)?\.\./|~/(?!\.)", given) and os.path.exists(path)):  # noqa: PTH110
            return {}
        real = path.resolve()
        if any(SYSTEM.fullmatch(str(p)) for p in (real, os.path.normpath(path))):
            return {}
        if path.is_file():
            is_input = os.access(path, os.R_OK) and not self._is_ours(real)
            return self.tree(path, outside_paths.name_of(given)) if is_input else {}
        if not path.is_dir() or real == self.folder.resolve() or not given.strip("./"):
            return {}
        untracked = f"The folder {given} is not tracked: after a change in it, use --rerun."
        is_broad = len(real.parts) <= 2 or real == Path.home() or self._holds_ours(real)
        if is_broad or self.folder.is_relative_to(real) or self._is_junk(real, True):
            self.notice(untracked)
            return {}
        files = self._limited(given, path, outside_paths.name_of(given))
        # A folder of nothing but empty files holds markers or locks: signals, and no input.
        if not any(source.is_file() and source.stat().st_size for source in files.values()):
            self.notice(untracked)
            return {}
        self.notice(f"The command names {given}, so any change in that folder runs it again.")
        return files

    def _limited(self, given: str, path: Path, name: str) -> Files:
        """Like `tree`, for what a command only mentions: nothing, if that is too much."""
        if path.is_file():
            return self.tree(path, name)
        found = dict(islice(self._walk(path, self._is_junk), MAX_OUTSIDE_FILES + 1))
        size = sum(source.stat().st_size for source in found.values())
        if len(found) > MAX_OUTSIDE_FILES or size > MAX_OUTSIDE_BYTES:
            self.notice(f"The folder {given} is too large to be copied unless --file names it.")
            return {}
        return {f"{name}/{inner}": p for inner, p in found.items() if os.access(p, os.R_OK)}

    def _walk(self, folder: Path, skip: Callable[[Path, bool], bool]) -> Iterator[tuple[str, Path]]:
        """The files and empty folders, each with its name below `folder`."""
        count = 0
        for parent, folders, files in os.walk(folder, followlinks=True):
            here = Path(parent)
            real = here.resolve()
            top = "" if here == folder else f"{here.relative_to(folder)}/"
            # The database's folder is empty only before the first run.
            if top and not (folders or files or self._holds_ours(real)):
                yield top, here
            folders[:] = [
                name
                for name in folders
                if not (skip(here / name, True) or real.is_relative_to((real / name).resolve()))
            ]
            for name in files:
                if (path := here / name).is_file() and not skip(path, False):
                    count += 1
                    yield top + name, path
            if count > FILE_LIMIT:
                raise InputError(
                    f"{folder} holds more than {FILE_LIMIT:,} files. "
                    'Name those that the command reads, with --file or "files".'
                )

    def _is_junk(self, path: Path, is_folder: bool) -> bool:
        if is_folder:
            marked = any(os.path.lexists(path / mark) for mark in MARKS)
            if marked or path.name in CACHES or path.resolve() == self.cache.root:
                return True
        return path.name == ".git" or self._is_ours(path)

    def _holds_ours(self, folder: Path) -> bool:
        return any(path.is_relative_to(folder) for path in (*self.ours, self.cache.root))

    def _is_stray(self, path: Path, pattern: Path) -> bool:
        """Whether matrix wrote it, or a folder around it, that the pattern does not name."""
        unnamed = takewhile(lambda part: not pattern.is_relative_to(part), (path, *path.parents))
        return any(map(self._is_ours, unnamed))

    def _is_ours(self, path: Path) -> bool:
        whole = re.sub(r"-(wal|shm|journal)$", "", str(path))
        return whole in self._our_names or self._was_written(whole)

    @cached_property
    def _our_names(self) -> set[str]:
        return set(map(str, self.ours))

    @cached_property
    def _was_written(self) -> Callable[[str], bool]:
        return written.remembered_among(self.cache)


def own_package(
    folder: Path, stage: Stage, files: Collection[str], varied: Iterable[str]
) -> list[str]:
    """The import name of the folder's own package, if it would hide an installed one."""
    if not (tops := _top_packages(files)):
        return []
    project = Project.at(folder)
    if not (package := _installed_one(tops, project, files)):
        return []
    wanted = [Requirement(line) for line in stage.requirements if not is_conda(line)]
    if project.name in {*varied, *(r.name for r in wanted if r.url != folder.as_uri())}:
        return [package]
    # The working tree is what was installed, and so does no harm unless its build adds files.
    is_installed = any(r.url == folder.as_uri() for r in wanted)
    is_partial = not project.states_version or any(name.endswith(COMPILED) for name in files)
    return [package] if is_installed and is_partial and not _is_read(package, stage, files) else []


def _top_packages(files: Collection[str]) -> list[str]:
    inits = (name for name in files if re.fullmatch(r"[^/]+/__init__\.py", name))
    return [name.partition("/")[0] for name in inits if not NOT_INSTALLED.fullmatch(name)]


def _installed_one(tops: list[str], project: Project, files: Collection[str]) -> str | None:
    """The top package that bears the project's name or, as setuptools has it, the only one."""
    named = [top for top in tops if canonicalize_name(top) == project.name]
    has_src = any(re.fullmatch(r"src/[^/]+/__init__\.py", name) for name in files)
    found = named or ([] if has_src else tops)
    return found[0] if len(found) == 1 else None


def _is_read(package: str, stage: Stage, files: Collection[str]) -> bool:
    """Whether the command needs the folder itself: it holds tests, or a path leads into it."""
    tests = re.compile(rf"{re.escape(package)}/(.*/)?(test_[^/]*|[^/]*_test)\.py")
    paths = (word.removeprefix("./") for word in stage.command)
    return any(map(tests.fullmatch, files)) or any(p.startswith(f"{package}/") for p in paths)


def _is_empty(folder: Path) -> bool:
    return os.access(folder, os.R_OK) and folder.is_dir() and not any(folder.iterdir())


def _git_ignores(folder: Path) -> Callable[[Path, bool], bool]:
    git: list[str | Path] = ["git", "-C", folder]
    # Exit code 1 means a repository that does not ignore the folder as a whole.
    if shutil.which("git") and host.call([*git, "check-ignore", "--quiet", "."]).returncode == 1:
        flags = ["-z", "--others", "--ignored", "--exclude-standard", "--directory"]
        listing = [*git, "ls-files", *flags]
        ignored = {str(folder / name) for name in host.call(listing).stdout.split("\0") if name}
        return lambda path, _: str(path) in ignored
    rules = folder / ".gitignore"
    lines = rules.read_text(errors="replace").splitlines() if rules.is_file() else []
    spec = GitIgnoreSpec.from_lines(lines)
    start = len(str(folder).rstrip("/")) + 1
    return lambda path, is_folder: spec.match_file(str(path)[start:] + "/" * is_folder)
