"""Mirrors of git repositories, and the commits in them."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import unquote, urlsplit

from filelock import FileLock

from matrix import host
from matrix.cache.directory import Cache
from matrix.digest import digest
from matrix.errors import InfrastructureError, InputError

GIT_URL = re.compile(r"git\+(?P<url>\w+://[^/]*/[^@#]*)(@(?P<revision>[^#]+))?(?P<fragment>#.*)?")
REFS = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*", "+HEAD:refs/default")
NO_REPOSITORY = re.compile(r"not found|does not appear to be a git repository|not valid: ")
BLOBS_AT_ONCE = 2000
_fetched: dict[tuple[Cache, str], "Repository"] = {}
_offline: list[tuple[Path | None, Callable[[str], Exception]]] = []


@dataclass(frozen=True)
class Repository:
    """A git repository's URL, and its bare mirror in the cache."""

    url: str
    mirror: Path
    """Or a repository on this machine itself, if `open_history` gave it."""
    is_blobless: bool = False
    """Whether the contents of files are fetched only when they are read."""

    def git(self, *arguments: str) -> str:
        """What a git command prints here. The URL, which may hold a login, is never saved."""
        origin = ("-c", f"remote.origin.url={self.url}") * self.is_blobless
        return _git(self.mirror, *origin, *arguments)

    def fetch_blobs(self, blobs: Collection[str]) -> None:
        """Get the contents of these files in few requests, where git would make one for each."""
        wanted = sorted(blobs) if self.is_blobless else []
        fetch = ("-c", "fetch.negotiationAlgorithm=noop", "fetch", "--quiet", "--no-tags")
        for at in range(0, len(wanted), BLOBS_AT_ONCE):
            self.git(*fetch, "--no-write-fetch-head", "origin", *wanted[at : at + BLOBS_AT_ONCE])

    def absent_files(self, commit: str) -> dict[str, str]:
        """The hash of each file of a commit whose contents cannot be had, by its path."""

        def missing() -> set[str]:
            listed = self.git("rev-list", "--objects", "--no-walk", "--missing=print", commit)
            return set(re.findall(r"^\?(\w+)$", listed, re.M))

        self.fetch_blobs(blobs := missing())
        if blobs and not self.is_blobless:
            # A user's partial clone fetches from its own remote what a diff needs.
            nothing = self.git("hash-object", "-t", "tree", "/dev/null").strip()
            with suppress(InfrastructureError):
                self.git("diff-tree", "-r", "--shortstat", nothing, commit)
        blobs = blobs and missing()
        return {path: blob for path, blob in self.files(commit).items() if blob in blobs}

    def files(self, commit: str) -> dict[str, str]:
        """The hash of each file of a commit, by its path."""
        listed = self.git("ls-tree", "-r", "-z", "--full-tree", commit)
        return {path: blob for blob, path in re.findall(r"\d+ blob (\w+)\t([^\0]+)\0", listed)}

    def commit(self, revision: str) -> str:
        """The full hash of a tag, branch or commit."""
        command = ["rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}"]
        if commit := host.call(["git", "-C", self.mirror, *command]).stdout.strip():
            return commit
        raise InputError(
            f'{host.redact(self.url)} has no revision "{revision}". Give a tag, branch or commit.'
        )

    def date(self, commit: str) -> datetime:
        """When the commit was committed."""
        seconds = _git(self.mirror, "show", "--no-patch", "--format=%ct", commit)
        return datetime.fromtimestamp(int(seconds), UTC)

    def history(self, commit: str) -> list[str]:
        """The commit's first-parent line, oldest first."""
        return _git(self.mirror, "rev-list", "--first-parent", "--reverse", commit).split()

    def path(self, old: str, new: str) -> list[str]:
        """Commits from `old` to `new`, each a parent of the next; empty if there is no such way."""
        listed = _git(self.mirror, "rev-list", "--ancestry-path", "--parents", f"{old}..{new}")
        parents = {line.split()[0]: line.split()[1:] for line in listed.splitlines()}
        way = [new]
        while way[-1] in parents:
            way.append(next(p for p in parents[way[-1]] if p in parents or p == old))
        return way[::-1] if way[-1] == old else []

    def check_out(self, commit: str, folder: Path) -> None:
        """Check a commit out into a whole clone, since a build may ask git for its version."""
        absent = self.absent_files(commit)
        _git(self.mirror, "clone", "--quiet", "--no-checkout", "--no-hardlinks", ".", str(folder))
        if absent:
            _git(folder, "update-ref", "--no-deref", "HEAD", commit)
            _git(folder, "read-tree", commit)
            _git(folder, "update-index", "--skip-worktree", "--", *absent)
            _git(folder, "checkout-index", "--all", "--index")
        else:
            _git(folder, "checkout", "--quiet", "--detach", commit)
        if (folder / ".gitmodules").exists():
            origin = f"remote.origin.url={self.url}"
            _git(folder, "-c", origin, "submodule", "update", "--init", "--recursive", "--quiet")


@dataclass(frozen=True)
class WorkingTree:
    """A folder under git, as far as a build may ask git about it."""

    top: Path
    prefix: str
    """The folder's path from the top."""
    description: str
    """The commit, the nearest tag and the distance between them."""

    def keep_history(self, history: Path) -> None:
        """Save a bare clone at `history`, for `restore_history`."""
        _git(self.top, "clone", "--quiet", "--bare", ".", str(history))
        _git(history, "config", "matrix.prefix", self.prefix)


def working_tree(folder: Path) -> WorkingTree | None:
    """The folder's place in git. None outside a repository, and before its first commit."""
    with suppress(InfrastructureError):
        top, prefix = _git(folder, "rev-parse", "--show-toplevel", "--show-prefix").split("\n")[:2]
        description = _git(folder, "describe", "--tags", "--long", "--always", "--abbrev=40")
        return WorkingTree(Path(top), prefix, description)
    return None


def restore_history(history: Path, target: Path) -> Path:
    """Clone a saved history without files. Returns where in it the project's files belong."""
    _git(history, "clone", "--quiet", "--no-checkout", "--no-hardlinks", ".", str(target))
    _git(target, "read-tree", "HEAD")
    return target / _git(history, "config", "matrix.prefix").removesuffix("\n")


def stay_offline(bundle: Path | None, lacks: Callable[[str], Exception]) -> None:
    """From now on reach no server. `lacks` makes the error for a repository that has no copy."""
    _offline[:] = [(bundle, lacks)]
    host.VARIABLES["GIT_ALLOW_PROTOCOL"] = "file"  # Which also stops submodules.


def fetched() -> list[Repository]:
    """The repositories on servers that this run has read."""
    return [found for found in _fetched.values() if not found.url.startswith("file:")]


def _kept(cache: Cache, url: str) -> Repository | None:
    """In an offline run, the bundle's or the cache's copy of a repository on a server."""
    for bundle, lacks in () if url.startswith("file:") else _offline:
        cache.lease()
        copies = (top / "git" / digest(host.redact(url)) for top in (bundle, cache.root) if top)
        if not (mirror := next((c for c in copies if (c / "HEAD").exists()), None)):
            raise lacks(f"the repository {host.redact(url)}")
        return Repository(url, mirror)
    return None


def repository(cache: Cache, url: str) -> Repository:
    """The repository, fetched once in each run. Later calls may leave the login out of its URL."""
    key = (cache, host.redact(url))
    if key not in _fetched:
        _fetched[key] = _kept(cache, url) or _fetch(cache, url)
    return _fetched[key]


def open_history(cache: Cache, url: str) -> Repository:
    """Like `repository`, for one that may be huge. The rest of the run then uses this one.

    One on this machine is read where it is. Any other is fetched without the contents of its
    files, if its server allows that.
    """
    # The user's `url.<base>.insteadOf` may lead to a clone on this machine.
    place = _git(cache.folder("git"), "ls-remote", "--get-url", "--", url).removesuffix("\n")
    if place.startswith(("file://", "/")):
        folder = Path(place if place.startswith("/") else unquote(urlsplit(place).path))
        folder = next(filter(Path.is_dir, [folder, Path(f"{folder}.git")]), folder)
        try:
            _git(folder, "rev-parse", "--git-dir")
        except InfrastructureError as error:
            raise InputError(f"{folder} cannot be read as a git repository. {error}") from error
        opened = Repository(url, folder)
    else:
        opened = _kept(cache, url) or _fetch(cache, url, is_blobless=_offers_filters(url))
    _fetched[cache, host.redact(url)] = opened
    return opened


def _offers_filters(url: str) -> bool:
    """Whether the server can leave out blobs. Asking a dumb one to makes git recurse for ever."""
    variables = _variables() | {"GIT_TRACE_PACKET": "2"}
    trace = host.call(["git", "ls-remote", "--", url, "HEAD"], variables=variables).stderr
    return bool(re.search(r"< fetch=.*\bfilter\b", trace))


def _fetch(cache: Cache, url: str, *, is_blobless: bool = False) -> Repository:
    cache.lease()
    mirror = cache.folder("git") / (digest(host.redact(url)) + "-blobless" * is_blobless)
    fetched = Repository(url, mirror, is_blobless)
    source = ("--filter=blob:none", "origin") if is_blobless else ("--", url)
    with FileLock(f"{mirror}.lock"):
        _git(mirror.parent, "init", "--quiet", "--bare", mirror.name)
        try:
            fetched.git("fetch", "--quiet", "--prune", "--no-write-fetch-head", *source, *REFS)
        except InfrastructureError as error:
            if NO_REPOSITORY.search(str(error)):
                raise InputError(f"{host.redact(url)} is no git repository.") from error
            raise
        _git(mirror, "update-ref", "--no-deref", "HEAD", "refs/default")
    return fetched


def _variables() -> dict[str, str]:
    patience = {"GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": "120"}
    return patience | host.VARIABLES | {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}


def _git(folder: Path, *arguments: str) -> str:
    done = host.call(["git", "-C", folder, *arguments], variables=_variables())
    if done.returncode:
        raise InfrastructureError(f"git failed: {host.redact(done.stderr.strip())}")
    return done.stdout
