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
SCANNED = 4 << 20


class Withheld(StrEnum):
    DATA = "a model or data"
    SECRET = "it may hold a credential"


@dataclass(kw_only=True)
class Packer:
    folder: Path
    user_files: UserFiles
    privacy: Privacy
    models: set[str]
    """The contents that some stage takes as its model or data, be they Python."""
    may_pack: Callable[[File], bool]
    """Whether a model or data was asked for."""
    withheld: dict[str, Withheld] = field(default_factory=dict)
    telltale: list[str] = field(default_factory=list)
    """Packed files whose own text names a path of this machine."""
    needed: set[str] = field(default_factory=set)
    """The places of files that the script cannot do without."""
    _contents: dict[str, str] = field(default_factory=dict)

    @property
    def missing(self) -> list[str]:
        return sorted(self.needed.intersection(self.withheld))

    def lay_out(self, files: tuple[File, ...], name: str) -> dict[str, str]:
        """Pack the files under `name`, or beside it if it has others of their names."""
        top, number = name, 1
        files = tuple(map(self._as_file, files))
        while any(self._contents.get(f"{top}/{f.path}", f.content) != f.content for f in files):
            number += 1
            top = f"{name}-{number}"
        for file in files:
            self.pack(file, f"{top}/{file.path}")
        return {file.path: f"{top}/{file.path}" for file in files}

    def _as_file(self, file: File) -> File:
        """An empty folder as an empty file in it, which git and zip files carry too."""
        return file if file.content else File(f"{file.path}.keep", "")

    def pack(self, file: File, place: str) -> None:
        if place in self._contents:
            return
        self._contents[place] = file.content
        if not file.content:
            (self.folder / place).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / place).touch()
            return
        if reason := self._reason(file, place):
            self.withheld[place] = reason
            return
        copy_for_user(self.user_files.stored(file), self.folder / place)
        if self.privacy.holds_path(self._text(file)):
            self.telltale.append(place)

    def _reason(self, file: File, place: str) -> Withheld | None:
        if self.privacy.holds_secret(file.path, ""):
            return Withheld.SECRET
        # By its name alone, an sdist cannot be told from resnet-50.tar.gz.
        is_package = Path(place).parent == Path(FOLDER)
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
            return opened.read(SCANNED).decode(errors="replace")


def named_files(task: StoredTask) -> list[File]:
    """The files that the command names, and so cannot do without."""
    words, _ = with_copies(task)
    if task.is_step:
        words = tuple(value for value in json.loads(words[-1]).values() if isinstance(value, str))
    return _named_in(words, task)


def with_copies(task: StoredTask) -> tuple[tuple[str, ...], dict[str, str]]:
    """The command and variables, naming the stage's copy of each outside path."""
    copies = set(map(outside_paths.copy_of, task.spec.files))
    return outside_paths.redirect(task.spec.command, task.spec.variables, copies)


def _named_in(words: Iterable[str], task: StoredTask) -> list[File]:
    names = {Path(part) for word in words for part in (word, *re.split(r"[\s='\"]+", word))}
    names.discard(Path())
    files = (file for file in task.spec.files if file.content)
    return [f for f in files if names & {Path(f.path), *Path(f.path).parents}]


def models_of(tasks: Iterable[StoredTask], job: Row) -> set[str]:
    """The contents of the user's own files among those that stages were given as options."""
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
