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
from matrix.db.works import StoredWork
from matrix.handover.originals import Originals
from matrix.handover.output import copy_for_user
from matrix.handover.privacy import Privacy

CODE = re.compile(
    r".+\.(py|pyi|pyx|pxd|sh|bash|c|cc|cpp|cu|h|hpp|rs|cmake|toml|cfg|ini|in|whl)|py\.typed"
    r"|Makefile|CMakeLists\.txt|requirements.*\.txt|(README|LICEN[CS]E|VERSION)(\.(md|rst|txt))?"
    r"|\w[\w.-]*-\d[\w.+!]*\.tar\.gz"
)
"""Whatever is not known to be code counts as a model or data."""
SCANNED = 4 << 20


class Withheld(StrEnum):
    DATA = "a model or data"
    SECRET = "it may hold a credential"


@dataclass(kw_only=True)
class Packer:
    folder: Path
    originals: Originals
    privacy: Privacy
    models: set[str]
    """The contents that some step takes as its model or data, be they Python."""
    may_pack: Callable[[File], bool]
    """Whether a model or data was asked for."""
    withheld: dict[str, Withheld] = field(default_factory=dict)
    telltale: list[str] = field(default_factory=list)
    """Packed files whose own text names a path of this machine."""
    _contents: dict[str, str] = field(default_factory=dict)

    def lay_out(self, files: tuple[File, ...], name: str) -> dict[str, str]:
        """Pack the files under `name`, or beside it if it has others of their names."""
        top, number = name, 1
        while any(self._contents.get(f"{top}/{f.path}", f.content) != f.content for f in files):
            number += 1
            top = f"{name}-{number}"
        for file in files:
            self.pack(file, f"{top}/{file.path}")
        return {file.path: f"{top}/{file.path}" for file in files}

    def pack(self, file: File, place: str) -> None:
        if place in self._contents:
            return
        self._contents[place] = file.content
        if reason := self._reason(file):
            self.withheld[place] = reason
            return
        copy_for_user(self.originals.stored(file), self.folder / place)
        if self.privacy.holds_path(self._text(file)):
            self.telltale.append(place)

    def _reason(self, file: File) -> Withheld | None:
        if self.privacy.holds_secret(file.path, ""):
            return Withheld.SECRET
        if not (self._is_code(file) or self.may_pack(file)):
            return Withheld.DATA
        return Withheld.SECRET if self.privacy.holds_secret("", self._text(file)) else None

    def _is_code(self, file: File) -> bool:
        if file.content in self.models:
            return False
        if CODE.fullmatch(Path(file.path).name):
            return True
        return file.content.endswith("x") and self._text(file).startswith("#!")

    def _text(self, file: File) -> str:
        with self.originals.stored(file).open("rb") as opened:
            return opened.read(SCANNED).decode(errors="replace")


def named_files(work: StoredWork) -> list[File]:
    """The files that the command names, and so cannot do without."""
    words = work.spec.command
    if work.is_step:
        words = tuple(value for value in json.loads(words[-1]).values() if isinstance(value, str))
    names = {Path(part) for word in words for part in (word, *re.split(r"[\s='\"]+", word))}
    names.discard(Path())
    return [f for f in work.spec.files if names & {Path(f.path), *Path(f.path).parents}]


def models_of(works: Iterable[StoredWork], job: Row) -> set[str]:
    """The contents of the user's own files among those that steps were given."""
    folder = Path(job["folder"])
    is_shipped = folder.is_relative_to(host.shipped("jobs"))
    return {
        file.content
        for work in works
        if work.is_step
        for file in named_files(work)
        if not (is_shipped and (folder / file.path).exists())
    }
