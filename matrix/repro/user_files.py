"""Puts back into the cache what it no longer holds, from the user's files if they are unchanged."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from matrix.cache.directory import Cache
from matrix.cache.files import File, missing_files, snapshot
from matrix.config import steps
from matrix.config.job import PLACEHOLDER
from matrix.config.requirements import path_from
from matrix.db.read import Row
from matrix.db.tasks import StoredTask
from matrix.envs import sources
from matrix.errors import InputError
from matrix.executor import outside_paths
from matrix.runner.layout import keep_local
from matrix.runner.workspace import Workspace

AGAIN = "Put it back as it was, or run the job again."


@dataclass(frozen=True)
class UserFiles:
    """The files and local packages of a stored job, from the cache or from their origins."""

    cache: Cache
    job: Row

    def restore(self, task: StoredTask) -> None:
        """Put all of a task's files and local packages back into the cache, or raise."""
        for files in (task.spec.files, *task.spec.tools):
            lost = set(missing_files(self.cache, {file.content for file in files if file.content}))
            for file in (file for file in files if file.content in lost):
                self.stored(file)
        for package, version in task.spec.lock.packages.items():
            if version.startswith(sources.LOCAL):
                self.source(package, version)

    def stored(self, file: File) -> Path:
        """Return the cache's copy of a file, restored if need be."""
        path = self.cache.root / "files" / file.content
        if not missing_files(self.cache, [file.content]):
            return path
        found = [place for place in self._possible_sources(file.path) if place.is_file()]
        if any(snapshot(self.cache, {file.path: place}) == (file,) for place in found):
            return path
        if file.path.startswith(f"{steps.PACKAGE}/"):
            raise InputError(f"the step {file.path} is of another matrix. Run the job again.")
        what = f"{found[0]} has changed" if found else f"{file.path} has gone from {self._folder}"
        raise InputError(f"{what} since the run, and the cache no longer holds it. {AGAIN}")

    def is_available(self, file: File) -> bool:
        """Whether the cache holds the file, or can get it back."""
        with suppress(InputError):
            return bool(self.stored(file))
        return False

    def source(self, package: str, url: str) -> Path:
        """Return the cache's copy of a local project or wheel, restored if need be."""
        name = url.removeprefix(sources.LOCAL)
        is_kept = self.cache.use("sources", name) and not self.cache.changes("sources", name)
        if not is_kept and url not in self._local_packages():
            raise InputError(
                f"the local package {package} has changed since the run, "
                f"and the cache no longer holds it. {AGAIN}"
            )
        return sources.folder(self.cache, url)

    @property
    def _folder(self) -> Path:
        return Path(self.job["folder"])

    def _possible_sources(self, name: str) -> Iterator[Path]:
        """Where a stage's file may have come from: one from elsewhere has lost its folder."""
        if name.startswith(f"{steps.PACKAGE}/"):
            yield steps.FOLDER / Path(name).relative_to(steps.PACKAGE)
        if name.startswith(f"{steps.OWN}/"):
            for step in filter(None, (stage["step"] for stage in self.job["stages"].values())):
                with suppress(InputError, OSError):
                    yield steps.sources(step).get(name, self._folder)
        yield self._folder / name
        texts = _texts([self.job["stages"], self.job["axes"]])
        for path in outside_paths.paths_in(texts) if name.startswith(outside_paths.FOLDER) else ():
            if name.startswith(folder := outside_paths.folder_of(path)):
                yield path_from(self._folder, path).parent / name.removeprefix(folder)
        for text in texts:
            if "/" in text and len(text) < 255 and text.isprintable():
                named = self._folder / Path(PLACEHOLDER.sub("*", text)).expanduser()
                yield named / name
                yield named.parent / re.sub(r"^outside-\d+/", "", name)

    def _local_packages(self) -> Iterator[str]:
        ours = [Path(self.job["file"])] if self.job["file"] else []
        workspace = Workspace(folder=self._folder, cache=self.cache, ours=ours, notice=print)
        for text in _texts(self.job):
            if url := re.search(r"(?<!\+)file://(\S+)", text):
                # It may have gone, or be a repository that holds no project.
                with suppress(InputError):
                    yield keep_local(workspace, Path(unquote(url[1])))


def _texts(value: object) -> Iterable[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    return [value] if isinstance(value, str) else []
