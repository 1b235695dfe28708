"""A lock as requirements files that pip and uv install on another machine."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from matrix.cache import git
from matrix.cache.files import File, snapshot
from matrix.envs import sources
from matrix.envs.conda_packages import locked_files, stored_copy
from matrix.envs.index_settings import IndexSettings
from matrix.envs.lock import Lock, is_url, pin
from matrix.envs.releases import ReleaseIndex
from matrix.errors import InputError
from matrix.host import redact
from matrix.repro.replay import indexes_of
from matrix.repro.user_files import AGAIN, UserFiles

FOLDER = "packages"


@dataclass(frozen=True)
class Requirements:
    """The requirements files of one lock, and the local packages that they name."""

    text: str
    tied: tuple[str, ...]
    """A file for each index that packages are tied to. Within one file, pip asks every index."""
    files: tuple[File, ...]
    """The packages that only the user's machine has, by their paths from the file's folder."""
    conda: str = ""
    """The conda packages as an explicit list, which is installed first."""

    def write(self, folder: Path, name: str) -> list[str]:
        """Write the files and return the names of pip's. Each is installed on its own."""
        main = f"requirements-{name}.txt"
        tied = {f"requirements-{name}.index-{n}.txt": text for n, text in enumerate(self.tied, 1)}
        texts = {main: self.text + "".join(f"# Then install {other}.\n" for other in tied), **tied}
        if self.conda:
            (folder / conda_list_name(name)).write_text(self.conda)
        for file, text in texts.items():
            (folder / file).write_text(text)
        return list(texts)


def conda_list_name(name: str) -> str:
    """Return the name of the file that lists a stage's conda packages."""
    return f"conda-{name}.txt"


def python_of(lock: Lock) -> str:
    """Return the full version of a lock's interpreter."""
    return lock.interpreter.split("-")[1]


def requirements(lock: Lock, user_files: UserFiles) -> Requirements:
    """Turn a lock into requirements files, without credentials."""
    indexes = indexes_of(user_files.job)
    files = _linked_files(lock, indexes, user_files)
    lines = [
        f"# Python {python_of(lock)}, resolved as of {lock.as_of[:10]}.",
        "# Nothing is left to resolve: in this folder, pip install --no-deps -r this file.",
        *_options(indexes),
        *[f"--find-links {FOLDER}"] * bool(files),
    ]
    tied: dict[str, list[str]] = {}
    if lock.has_conda:
        lines.insert(
            1, "# These go on top of the conda packages, which are listed beside this file."
        )
    for name, version in lock.pypi_packages.items():
        if own := _own_files(name, version, user_files):
            is_wheel = [Path(file.path).suffix for file in own] == [".whl"]
            lines.append(f"./{own[0].path if is_wheel else Path(*Path(own[0].path).parts[:2])}")
            files += own
        elif name in indexes.tied and not is_url(version):
            url = indexes.tied[name].url
            tied.setdefault(url, [f"--index-url {url}"]).append(pin(name, version))
        else:
            lines.append(pin(name, version))
    conda, builds = _conda_list(lock, user_files)
    return Requirements(_text(lines), tuple(map(_text, tied.values())), files + builds, conda)


def _conda_list(lock: Lock, user_files: UserFiles) -> tuple[str, tuple[File, ...]]:
    """What `conda list --explicit` would print, and the files from channels that are folders."""
    lines = ["# In this folder: conda create --prefix PREFIX --file this file.", "@EXPLICIT"]
    files = []
    for locked in locked_files(lock):
        location = locked.url
        if locked.local_path:
            if not (copy := stored_copy(user_files.cache, locked)):
                raise InputError(f"{locked.local_path} has changed or gone since the run. {AGAIN}")
            files.append(File(f"{FOLDER}/{locked.sha256[:10]}/{locked.path}", copy.content))
            location = f"./{files[-1].path}"
        lines.append(f"{location}#{locked.sha256}")
    return _text(lines) * lock.has_conda, tuple(files)


def _text(lines: list[str]) -> str:
    # A query holds the signature of a signed URL.
    return re.sub(r"(://[^\s?]+)\?[^\s#]*", r"\1", redact("\n".join(lines))) + "\n"


def _options(indexes: IndexSettings) -> Iterator[str]:
    if indexes.default.rstrip("/") != IndexSettings().default:
        yield f"--index-url {indexes.default}"
    yield from (f"--extra-index-url {registry.url}" for registry in indexes.general[:-1])
    yield from (f"--find-links {url}" for url in indexes.pages)


def _linked_files(lock: Lock, indexes: IndexSettings, user_files: UserFiles) -> tuple[File, ...]:
    """What the lock takes from `--find-links` folders. It has their digests, but not names."""
    wanted = {origin for origin in lock.origins if "://" not in origin}
    index = ReleaseIndex(indexes)
    pins = [item for item in lock.pypi_packages.items() if wanted and not is_url(item[1])]
    paths = {f"{FOLDER}/{path.name}": path for item in pins for path in index.local_files(*item)}
    files = tuple(file for file in snapshot(user_files.cache, paths) if file.content in wanted)
    if wanted - {file.content for file in files}:
        links = ", ".join(user_files.job["indexes"]["find_links"])
        raise InputError(f"a package in {links} has changed or gone since the run. {AGAIN}")
    return files


def _own_files(name: str, url: str, user_files: UserFiles) -> tuple[File, ...]:
    """The source of a local project or wheel, or of a commit in a local repository."""
    cache = user_files.cache

    def tree(folder: Path, version: str) -> tuple[File, ...]:
        found = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
        kept = {n: p for n, p in found.items() if ".git" not in n.parts and not p.is_symlink()}
        return snapshot(cache, {f"{FOLDER}/{name}-{version[:10]}/{n}": p for n, p in kept.items()})

    if url.startswith(sources.LOCAL):
        return tree(user_files.source(name, url), url.removeprefix(sources.LOCAL))
    if url.startswith("git+file:") and (match := git.GIT_URL.fullmatch(url)):
        with cache.scratch() as scratch:
            git.repository(cache, match["url"]).check_out(match["revision"], scratch / "commit")
            inner = re.search(r"subdirectory=([^&]+)", match["fragment"] or "")
            return tree(scratch / "commit" / (inner[1] if inner else ""), match["revision"])
    return ()
