"""Builds a wheel, once, of each package from no index: a git commit, or a local project."""

import logging
import shutil
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from urllib.parse import parse_qs

from matrix.cache import git
from matrix.cache.directory import Cache
from matrix.cache.files import File, lay_out
from matrix.digest import digest
from matrix.envs.installer import Installer
from matrix.envs.interpreters import Interpreter
from matrix.envs.uv import BUILD_SECONDS
from matrix.errors import Unresolvable

logger = logging.getLogger(__name__)
LOCAL = "local:"


def is_source(url: str | None) -> bool:
    """Whether the URL is of a git commit, or of a local project or wheel in the cache."""
    return url is not None and url.startswith(("git+", LOCAL))


def keep_local(cache: Cache, files: tuple[File, ...], tree: git.WorkingTree | None = None) -> str:
    """Store a local project or wheel. Returns a URL that names its contents and place in git."""

    def keep(target: Path) -> None:
        lay_out(cache, files, target)
        if tree:
            tree.keep_history(target / ".git")

    in_git = [tree.prefix, tree.description] if tree else []
    name = digest([(file.path, file.content) for file in files], *in_git)
    cache.once("sources", name, keep)
    return LOCAL + name


def folder(cache: Cache, url: str) -> Path:
    """Where the cache keeps the files of a `local:` URL."""
    return cache.root / "sources" / url.removeprefix(LOCAL)


def date(cache: Cache, url: str) -> datetime | None:
    """The date of a git URL's commit. None for any other URL."""
    match = git.GIT_URL.fullmatch(url)
    return git.repository(cache, match["url"]).date(match["revision"]) if match else None


def wheel(
    installer: Installer,
    url: str,
    python: Interpreter,
    image: str,
    *,
    build_image: str | None = None,
    seconds: float = BUILD_SECONDS,
) -> Path:
    """The cached wheel of a source, built in the sandbox if it is missing.

    `build_image` is one on top of `image`, with tools that only the build needs.
    """
    name = digest(url, python.identity, installer.sandbox.identify(image))
    build = partial(_build, installer, url, python, build_image or image, seconds)
    return next(installer.cache.once("wheels", name, build).glob("*.whl"))


def _build(
    installer: Installer, url: str, python: Interpreter, image: str, seconds: float, target: Path
) -> None:
    logger.info("building a wheel of %s", url)
    with installer.cache.scratch() as scratch:
        project = _fetch(installer.cache, url, scratch / "work")
        built = project if [p.suffix for p in project.iterdir()] == [".whl"] else scratch / "dist"
        uv = partial(installer.uv.in_sandbox, scratch=scratch, python=python, image=image)

        def build(*options: str) -> None:
            command = ("build", "--wheel", "--python", python.executable, "--out-dir", built)
            uv(*command, *options, project, seconds=seconds)

        # The build tools of its own day are the likeliest to work.
        if when := date(installer.cache, url):
            with suppress(Unresolvable):
                build(f"--exclude-newer={when.isoformat()}")
        if not any(built.glob("*.whl")):
            build()
        target.mkdir()
        for file in built.glob("*.whl"):
            if not file.is_symlink():
                shutil.copyfile(file, target / file.name)


def _fetch(cache: Cache, url: str, target: Path) -> Path:
    if match := git.GIT_URL.fullmatch(url):
        git.repository(cache, match["url"]).check_out(match["revision"], target)
        return target / parse_qs((match["fragment"] or "#")[1:]).get("subdirectory", [""])[0]
    kept = folder(cache, url)
    if (kept / ".git").exists():
        target = git.restore_history(kept / ".git", target)
    history = shutil.ignore_patterns(".git")
    return Path(shutil.copytree(kept, target, ignore=history, dirs_exist_ok=True))
