"""Requirements as users write them: PEP 508 lines, local paths and requirements files."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from matrix import host
from matrix.errors import InputError

FILE_LIMIT = 16 << 20
UNNAMED = "local-project"
"""Stands for the name of a project, which only its build can tell."""
LOCAL_PATH = re.compile(
    r"(?P<path>[./~].*?|[^@]*\.whl)(?P<extras>\[[^\]]*\])?(?P<marker>\s*;.*)?", re.DOTALL
)
EGG = re.compile(r"(?P<url>(git\+|file:)[^#]+)#(.*&)?egg=(?P<name>[\w.-]+(\[.*\])?).*")


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        with path.open("rb") as file:
            content = file.read(FILE_LIMIT + 1)
        if len(content) > FILE_LIMIT:
            raise InputError(f"{path} is larger than the limit of {FILE_LIMIT >> 20} MB.")
        text = content.decode(json.detect_encoding(content), errors)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} holds a NUL byte, and so is not text. Save it as UTF-8.")
    return text


def path_from(folder: Path, given: str) -> Path:
    """Not `Path.expanduser`, which raises for a `~name` that is nobody's."""
    return folder / os.path.expanduser(given)  # noqa: PTH111


def parse(line: str, place: str) -> Requirement:
    try:
        requirement = Requirement(line)
    except (InvalidRequirement, RecursionError):
        raise InputError(
            f"{place}: {json.dumps(host.redact(line)[:200], ensure_ascii=False)} "
            'is not a requirement. Write one such as numpy or "numpy<2".'
        ) from None
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def pinned_version(requirement: Requirement) -> str | None:
    exact = (s.version for s in requirement.specifier if s.operator == "==")
    return next((version for version in exact if "*" not in version), None)


@dataclass
class Reader:
    """Turns entries and files into PEP 508 lines, and notes the indexes that the files name."""

    index_url: str | None = None
    extra_index_urls: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)
    origins: dict[str, set[str]] = field(default_factory=dict)
    """The packages that lock files took from each index other than PyPI."""
    _open: list[Path] = field(default_factory=list)

    def entry(self, entry: str, folder: Path, place: str) -> list[str]:
        """The lines that an entry stands for. A local path becomes a `file:` URL."""
        entry = re.sub(r"^(-e|--editable)\s+", "", entry.strip())
        if included := re.fullmatch(r"(-r|--requirements?)[\s=]*(.+)", entry):
            return self.file(folder / included[2], folder)
        return [str(parse(_named(entry, folder), place))]

    def file(self, path: Path, folder: Path) -> list[str]:
        """A file in pip's format. As in pip, projects' paths start from `folder`, not from it."""
        if path.resolve() in self._open:
            raise InputError(f"{path} includes itself. Remove the -r line that leads back.")
        self._open.append(path.resolve())
        lines = self.text(read_text(path, errors="replace"), path, folder)
        self._open.pop()
        return lines

    def text(self, text: str, path: Path, folder: Path) -> list[str]:
        found = []
        for place, entry, options in _lines(text, path):
            if options.constraints:
                raise InputError(f"{place}: constraints (-c) are not applied. Give pins, or -r.")
            self.index_url = options.index_url or self.index_url
            self.extra_index_urls += options.extra_index_urls or ()
            for link in options.find_links or ():
                is_beside = (path.parent / link).is_dir()
                self.find_links.append(str(path.parent / link) if is_beside else link)
            if options.requirements:
                found += self.file(path.parent / entry, folder)
            elif entry:
                found.append(str(parse(_named(entry, folder), place)))
        return found


def _lines(text: str, path: Path) -> Iterator[tuple[str, str, Any]]:
    """The place of each line, its requirement or path, and its options."""
    import pip_requirements_parser as pip

    split = pip.get_line_parser()
    for line in pip.preprocess(text):
        if not isinstance(line, pip.TextLine):
            continue
        place = f"{path}, line {line.line_number}"
        try:
            requirement, options, rest = split(line.line)
        except (pip.OptionParsingError, ValueError) as error:
            problem = str(error).rpartition("error: ")[2].strip()
            raise InputError(f"{place}: {problem}. Write it as pip would read it.") from None
        # `pip freeze` does not quote a path that has spaces.
        given = " ".join([*(options.editables or options.requirements or ()), *rest])
        if options.editables and "://" not in given:
            given = given if given.startswith((".", "/", "~")) else f"./{given}"
        yield place, requirement.strip() or given, options


def _named(entry: str, folder: Path) -> str:
    """pip also takes a bare path or URL, where PEP 508 wants a name before it."""
    if local := LOCAL_PATH.fullmatch(entry):
        path = path_from(folder, local["path"]).resolve()
        name = path.name.partition("-")[0] if path.suffix == ".whl" else UNNAMED
        return f"{name}{local['extras'] or ''} @ {path.as_uri()} {local['marker'] or ''}".strip()
    if egg := EGG.fullmatch(entry):
        inner = re.search(r"subdirectory=[^&\s]+", entry)
        return f"{egg['name']} @ {egg['url']}" + (f"#{inner[0]}" if inner else "")
    return f"{UNNAMED} @ {entry}" if entry.startswith(("git+", "file:")) else entry
