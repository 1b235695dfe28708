"""A lock as a requirements file that pip and uv install on another machine."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from matrix.cache import git, sources
from matrix.cache.files import File, snapshot
from matrix.cache.lock import Indexes, Lock, is_url, pin
from matrix.errors import InputError
from matrix.handover.bench import indexes_of
from matrix.handover.originals import AGAIN, Originals
from matrix.host import redact
from matrix.releases.index import Index

FOLDER = "packages"


@dataclass(frozen=True)
class Requirements:
    text: str
    files: tuple[File, ...]
    """The packages that only the user's machine has, by their paths from the file's folder."""


def python_of(lock: Lock) -> str:
    """The interpreter's whole version."""
    return lock.interpreter.split("-")[1]


def requirements(lock: Lock, originals: Originals) -> Requirements:
    indexes = indexes_of(originals.job)
    files = _linked_files(lock, indexes, originals)
    lines = [
        f"# Python {python_of(lock)}, resolved as of {lock.as_of[:10]}.",
        "# Nothing is left to resolve: in this folder, pip install --no-deps -r this file.",
        *_options(indexes),
        *[f"--find-links {FOLDER}"] * bool(files),
    ]
    for name, version in lock.packages.items():
        if own := _own_files(name, version, originals):
            is_wheel = [Path(file.path).suffix for file in own] == [".whl"]
            lines.append(f"./{own[0].path if is_wheel else Path(*Path(own[0].path).parts[:2])}")
            files += own
        else:
            lines.append(pin(name, version))
    # A query holds the signature of a signed URL.
    text = re.sub(r"(://[^\s?]+)\?[^\s#]*", r"\1", redact("\n".join(lines)))
    return Requirements(text + "\n", files)


def _options(indexes: Indexes) -> Iterator[str]:
    if indexes.default.rstrip("/") != Indexes().default:
        yield f"--index-url {indexes.default}"
    yield from (f"--extra-index-url {url}" for url in indexes.extra)
    yield from (f"--find-links {url}" for url in indexes.pages)


def _linked_files(lock: Lock, indexes: Indexes, originals: Originals) -> tuple[File, ...]:
    """What the lock takes from `--find-links` folders. It has their digests, but not names."""
    wanted = {origin for origin in lock.origins if "://" not in origin}
    index = Index(indexes)
    pins = [item for item in lock.packages.items() if wanted and not is_url(item[1])]
    paths = {f"{FOLDER}/{path.name}": path for item in pins for path in index.local_files(*item)}
    files = tuple(file for file in snapshot(originals.cache, paths) if file.content in wanted)
    if wanted - {file.content for file in files}:
        links = ", ".join(originals.job["indexes"]["find_links"])
        raise InputError(f"a package in {links} has changed or gone since the run. {AGAIN}")
    return files


def _own_files(name: str, url: str, originals: Originals) -> tuple[File, ...]:
    """The source of a local project or wheel, or of a commit in a local repository."""
    cache = originals.cache

    def tree(folder: Path, version: str) -> tuple[File, ...]:
        found = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
        kept = {n: p for n, p in found.items() if ".git" not in n.parts and not p.is_symlink()}
        return snapshot(cache, {f"{FOLDER}/{name}-{version[:10]}/{n}": p for n, p in kept.items()})

    if url.startswith(sources.LOCAL):
        return tree(originals.source(name, url), url.removeprefix(sources.LOCAL))
    if url.startswith("git+file:") and (match := git.GIT_URL.fullmatch(url)):
        with cache.scratch() as scratch:
            git.repository(cache, match["url"]).check_out(match["revision"], scratch / "commit")
            inner = re.search(r"subdirectory=([^&]+)", match["fragment"] or "")
            return tree(scratch / "commit" / (inner[1] if inner else ""), match["revision"])
    return ()
