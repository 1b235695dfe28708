"""Which of the user's files go into a repro, and where."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from matrix import host
from matrix.cache.files import File
from matrix.db.read import Row
from matrix.db.tasks import StoredTask
from matrix.executor import outside_paths
from matrix.repro.output import copy_for_user
from matrix.repro.privacy import Privacy
from matrix.repro.requirements import FOLDER
from matrix.repro.user_files import UserFiles

CODE = re.compile(
    r".+\.(py|pyi|pyx|pxd|sh|bash|c|cc|cpp|cu|h|hpp|rs|cmake|toml|cfg|ini|in|whl)|py\.typed"
    r"|Makefile|CMakeLists\.txt|requirements.*\.txt|(README|LICEN[CS]E|VERSION)(\.(md|rst|txt))?"
)
"""Whatever is not known to be code counts as a model or data."""
PACKAGE_FILE = re.compile(rf"{FOLDER}/([0-9a-f]{{10}}/(linux-64|noarch)/)?[^/]+")
"""Where a repro has the files of `--find-links` and of conda's channels."""
SCANNED_BYTES = 4 << 20


class Withheld(StrEnum):
    """Why a file is left out of a repro."""

    DATA = "a model or data"
    SECRET = "it may hold a credential"


@dataclass(kw_only=True)
class Packer:
    """Copies files into a repro's folder, and records those that it leaves out."""

    folder: Path
    user_files: UserFiles
    privacy: Privacy
    models: set[str]
    """The contents that some stage takes as its model or data, be they Python."""
    may_pack: Callable[[File], bool]
    """Whether a model or data was asked for."""
    withheld: dict[str, Withheld] = field(default_factory=dict)
    with_local_paths: list[str] = field(default_factory=list)
    """Packed files whose own text names a path of this machine."""
    needed: set[str] = field(default_factory=set)
    """The paths in the folder of the files that the script cannot do without."""
    _contents: dict[str, str] = field(default_factory=dict)

    @property
    def missing(self) -> list[str]:
        """The files that the script needs and that were left out."""
        return sorted(self.needed.intersection(self.withheld))

    def lay_out(self, files: tuple[File, ...], name: str) -> dict[str, str]:
        """Pack files under `name`, or `name-2` if that has others. Returns where each went."""
        top, number = name, 1
        # An empty folder becomes an empty file in it, which git and zip files carry too.
        files = tuple(file if file.content else File(f"{file.path}.keep", "") for file in files)
        while any(self._contents.get(f"{top}/{f.path}", f.content) != f.content for f in files):
            number += 1
            top = f"{name}-{number}"
        for file in files:
            self.pack(file, f"{top}/{file.path}")
        return {file.path: f"{top}/{file.path}" for file in files}

    def pack(self, file: File, path: str) -> None:
        """Copy a file to a path in the folder, unless it must be withheld."""
        if path in self._contents:
            return
        self._contents[path] = file.content
        if not file.content:
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / path).touch()
        elif reason := self._why_withheld(file, path):
            self.withheld[path] = reason
        else:
            copy_for_user(self.user_files.stored(file), self.folder / path)
            if self.privacy.holds_path(self._text(file)):
                self.with_local_paths.append(path)

    def _why_withheld(self, file: File, path: str) -> Withheld | None:
        if self.privacy.holds_secret(file.path, ""):
            return Withheld.SECRET
        # By its name alone, an sdist cannot be told from resnet-50.tar.gz.
        is_package = PACKAGE_FILE.fullmatch(path)
        if not (is_package or self._is_code(file) or self.may_pack(file)):
            return Withheld.DATA
        return Withheld.SECRET if self.privacy.holds_secret("", self._text(file)) else None

    def _is_code(self, file: File) -> bool:
        if file.content in self.models:
            return False
        if CODE.fullmatch(Path(file.path).name):
            return True
        return file.content.endswith("x") and self._text(file).startswith("#!")

    def _text(self, file: File) -> str:
        with self.user_files.stored(file).open("rb") as opened:
            return opened.read(SCANNED_BYTES).decode(errors="replace")


def named_files(task: StoredTask) -> list[File]:
    """Return the files that the command names, and so cannot do without."""
    words, _ = with_copies(task)
    if task.is_step:
        words = tuple(value for value in json.loads(words[-1]).values() if isinstance(value, str))
    return _named_in(words, task)


def with_copies(task: StoredTask) -> tuple[tuple[str, ...], dict[str, str]]:
    """Return the command and variables, with the stage's copy in place of each outside path."""
    copies = set(map(outside_paths.copy_of, task.spec.files))
    return outside_paths.redirect(task.spec.command, task.spec.variables, copies)


def _named_in(words: Iterable[str], task: StoredTask) -> list[File]:
    names = {Path(part) for word in words for part in (word, *re.split(r"[\s='\"]+", word))}
    names.discard(Path())
    files = (file for file in task.spec.files if file.content)
    return [f for f in files if names & {Path(f.path), *Path(f.path).parents}]


def models_of(tasks: Iterable[StoredTask], job: Row) -> set[str]:
    """Return the content hashes of the user's models and data: files given as stage options."""
    folder = Path(job["folder"])
    is_shipped = folder.is_relative_to(host.shipped("jobs"))
    return {
        file.content
        for task in tasks
        if task.stage in job["stages"]
        for file in _given_files(task, job["stages"][task.stage])
        if not (is_shipped and (folder / file.path).exists())
    }


def _given_files(task: StoredTask, stage: Row) -> set[File]:
    """A command names its own script outright, and a model by a placeholder of `with`."""
    if not (task.is_step or stage["options"]):
        return set()
    filled = {*named_files(task), *_named_in(map(str, stage["options"].values()), task)}
    return filled - set(_named_in(stage["command"], task))
