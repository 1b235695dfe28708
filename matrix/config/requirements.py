"""Requirements as users write them: PEP 508 lines, local paths and requirements files."""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from matrix import host
from matrix.config.job import CondaList, ListedHashes
from matrix.envs.conda_specs import CondaSpec, is_conda
from matrix.envs.index_settings import without_token
from matrix.errors import InputError, suggestion
from matrix.formatting import clip

FILE_LIMIT = 16 << 20
UNNAMED = "local-project"
"""Stands for the name of a project, which only its build can tell."""
ARCHIVE = r"\.(?:tar\.gz|tgz|tar\.bz2|tar\.xz|zip)"
LOCAL_PATH = re.compile(
    rf"(?!\w+://|file:)(?P<path>[./~].*?|[^@]*(?:\.whl|{ARCHIVE})|[\w.-]+/[^@]*?)"
    r"(?P<extras>\[[^\]]*\])?(?P<marker>\s*;.*)?",
    re.DOTALL,
)
BARE_URL = re.compile(r"(?P<url>(git\+|file:|https?://).*?)(?P<marker>(\s+;|;\s).*)?", re.DOTALL)
URL_HASH = re.compile(r"[#&](md5|sha1|sha224|sha256|sha384|sha512)=(\w+)")
IGNORED_OPTION = re.compile(r"--(?!req|con|edit|hash|index|pypi|extra|find|prefer|no-index)")
"""One of pip's options that is not applied. pip takes abbreviations."""


def read_text(path: Path, errors: str = "strict") -> str:
    """The text of a user's file, with Unix line ends. Any problem is an `InputError`."""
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
    return re.sub(r"\r\n?", "\n", text)


def with_its_line(error: Exception, text: str) -> str:
    """A parser's message, and the line that it names. Characters that do not show are escaped."""
    numbers = re.findall(r"\bline (\d+),? column", str(error))
    lines = text.split("\n")[int(numbers[-1]) - 1 :] if numbers else []
    quoted = f". That line is {clip(without_token(lines[0]), 80)!r}" if lines else ""
    return without_token(str(error)) + quoted


def path_from(folder: Path, given: str) -> Path:
    """A user's path from `folder`, with `~` expanded. `Path.expanduser` raises for `~nobody`."""
    return folder / os.path.expanduser(given)  # noqa: PTH111


def is_archive(url: str) -> bool:
    """Whether a URL names an sdist, or another archive of a project."""
    path = re.split("[?#]", url)[0]
    return url.startswith(("http", "file:")) and bool(re.search(f"{ARCHIVE}$", path))


def is_installable(path: Path) -> bool:
    """Whether there is a file at this path, or a folder with a project in it."""
    places = (path, path / "pyproject.toml", path / "setup.py")
    return any(map(os.path.isfile, places))  # `Path.is_file` raises for a long name.


def expand_variables(text: str) -> str:
    """The text with each `${NAME}` that is set replaced, as pip does it."""
    return re.sub(r"\$\{([A-Z0-9_]+)\}", lambda m: host.VARIABLES.get(m[1]) or m[0], text)


def parse(line: str, place: str) -> Requirement:
    """Parse a PEP 508 line, with its name made canonical. `place` begins the error message."""
    try:
        requirement = Requirement(line)
    except (InvalidRequirement, RecursionError):
        raise InputError(
            f"{place}: {json.dumps(host.redact(line)[:200], ensure_ascii=False)} "
            'is not a requirement. Write one such as numpy or "numpy<2".'
        ) from None
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def parse_conda(line: str, place: str) -> CondaSpec:
    """Parse a `conda:NAME` requirement. `place` begins the error message."""
    shown = json.dumps(without_token(line)[:200], ensure_ascii=False)
    if "::" in line or "/" in line:
        raise InputError(f"{place}: {shown} names a channel. Give that with --channel.")
    try:
        return CondaSpec.parse(line)
    except ValueError as error:
        raise InputError(
            f"{place}: {shown} is no conda package ({error}). "
            "Write one such as conda:numpy, conda:numpy==1.26.4 or conda:numpy==1.26.4=BUILD."
        ) from None


@dataclass
class RequirementsReader:
    """Turns entries and files into PEP 508 lines, and notes the indexes that the files name."""

    index_url: str | None = None
    extra_index_urls: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)
    no_index: bool = False
    origins: dict[str, set[str]] = field(default_factory=dict)
    """The packages that lock files took from each index other than PyPI."""
    constraints: list[str] = field(default_factory=list)
    hashes: list[ListedHashes] = field(default_factory=list)
    pythons: dict[str, str] = field(default_factory=dict)
    """The range of Pythons that each file was written for."""
    locked: set[str] = field(default_factory=set)
    """The lines that `-r` took from a lock or a list, and the pins of a requirements file."""
    notes: list[str] = field(default_factory=list)
    """What the files hold that is not applied."""
    conda_lists: list[CondaList] = field(default_factory=list)
    _open: list[Path] = field(default_factory=list)

    def line(
        self, entry: str, folder: Path, place: str, hashes: Iterable[tuple[str, str]] = ()
    ) -> str:
        """An entry as a PEP 508 line, with its hashes noted. A local path becomes a `file:` URL."""
        requirement = parse(_named(entry, folder), place)
        in_url = (("", f"{name}:{value}") for name, value in URL_HASH.findall(entry))
        # pip takes a file only if it has the URL's hash and one of the others.
        for listed in filter(None, (tuple(hashes), tuple(in_url))):
            self.hashes.append(ListedHashes(place, str(requirement), listed))
        return str(requirement)

    def file(self, path: Path, folder: Path, *, as_constraints: bool = False) -> list[str]:
        """Read a requirements file. As in pip, projects' paths start from `folder`, not from it."""
        if path.resolve() in self._open:
            raise InputError(f"{path} includes itself. Remove the -r or -c line that leads back.")
        self._open.append(path.resolve())
        lines = self.text(read_text(path, "replace"), path, folder, as_constraints=as_constraints)
        self._open.pop()
        return lines

    def text(
        self, text: str, path: Path, folder: Path, *, as_constraints: bool = False
    ) -> list[str]:
        """The requirements in a text of pip's format."""
        found = []
        beside = path.parent if path.is_file() else folder
        for place, entry, options in _lines(text, path, self.notes):
            self.index_url = options.index_url or self.index_url
            self.no_index |= bool(options.no_index)
            self.extra_index_urls += options.extra_index_urls or ()
            for link in options.find_links or ():
                is_beside = os.path.isdir(beside / link)  # noqa: PTH112
                self.find_links.append(str(beside / link) if is_beside else link)
            if options.requirements or options.constraints:
                found += self.file(beside / entry, folder, as_constraints=not options.requirements)
            elif is_conda(entry) and not as_constraints:
                found.append(str(parse_conda(entry, place)))
            elif entry:
                hashes = (("", f"{n}:{h}") for n, h in _hashes(options.hashes, place))
                line = self.line(entry, folder, place, hashes)
                if as_constraints:
                    self._constrain(Requirement(line), place)
                else:
                    found.append(line)
        return found

    def _constrain(self, requirement: Requirement, place: str) -> None:
        if requirement.url:
            self.notes.append(f"{place}: a URL or path is not applied as a constraint. Use -r.")
        else:
            requirement.extras = set()
            self.constraints.append(str(requirement))


@dataclass(frozen=True)
class Project:
    """The user's own project, as its pyproject.toml describes it."""

    file: Path
    tables: dict[str, Any]

    @classmethod
    def at(cls, folder: Path) -> Self:
        """The project in this folder. It has no tables if there is no pyproject.toml."""
        file = folder / "pyproject.toml"
        try:
            return cls(file, tomllib.loads(read_text(file)) if file.is_file() else {})
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{file} is not TOML: {error}.") from None

    @property
    def name(self) -> str:
        """Its canonical name, or "" where only a build can tell."""
        return canonicalize_name(str(self._table("project").get("name", "")))

    @property
    def states_version(self) -> bool:
        """Whether its version is written in the file, and not computed by the build."""
        return "version" in self._table("project")

    def group(self, name: str) -> list[str]:
        """The requirements of a dependency group. One on the project itself means this folder."""
        from packaging.dependency_groups import resolve_dependency_groups

        place, groups = f'--group "{name}"', self._table("dependency-groups")
        if canonicalize_name(name) not in map(canonicalize_name, groups):
            raise InputError(f"{place}: {self.file} has no such group. {suggestion(name, groups)}")
        try:
            found = [parse(line, place) for line in resolve_dependency_groups(groups, name)]
        except ExceptionGroup as errors:
            raise InputError(f"{place}: in {self.file}, {errors.exceptions[0]}") from None
        for requirement in found:
            if requirement.name == self.name:
                requirement.name, requirement.url = UNNAMED, self.file.parent.as_uri()
                requirement.specifier = SpecifierSet()
        return list(map(str, found))

    def _table(self, name: str) -> dict[str, Any]:
        table = self.tables.get(name)
        return table if isinstance(table, dict) else {}


def _hashes(given: Iterable[str] | None, place: str) -> Iterator[tuple[str, str]]:
    for text in given or ():
        if not (match := re.fullmatch(r"(\w+):([0-9a-fA-F]+)", text)):
            raise InputError(f'{place}: "{text}" is no hash. Write --hash=sha256:HEX.')
        yield match[1], match[2]


def _lines(text: str, path: Path, notes: list[str]) -> Iterator[tuple[str, str, Any]]:
    """The place of each line, its requirement or path, and its options."""
    import pip_requirements_parser as pip

    split = pip.get_line_parser()
    for line in pip.preprocess(text):
        if not isinstance(line, pip.TextLine):
            continue
        place = f"{path}, line {line.line_number}"
        try:
            requirement, options, rest = split(expand_variables(line.line))
        except (pip.OptionParsingError, ValueError) as error:
            problem = str(error).rpartition("error: ")[2].strip()
            raise InputError(f"{place}: {problem}. Write it as pip would read it.") from None
        # `pip freeze` does not quote a path that has spaces.
        paths = [*options.editables, *options.requirements, *options.constraints]
        if len(paths) > 1 or (requirement.strip() and (paths or rest)):
            raise InputError(f"{place}: it has two entries. Give each a line of its own.")
        given = " ".join([*paths, *rest])
        flags = re.findall(r"(?<!\S)--[\w-]+", line.line)
        ignored = [flag for flag in flags if IGNORED_OPTION.match(flag)]
        if options.hashes and not (requirement.strip() or given):
            ignored.append("--hash, which follows no requirement,")
        notes += [f"{place}: {flag} is not applied." for flag in dict.fromkeys(ignored)]
        if options.editables and "://" not in given and not given.startswith("file:"):
            given = given if given.startswith((".", "/", "~")) else f"./{given}"
        yield place, requirement.strip() or given, options


def _named(entry: str, folder: Path) -> str:
    """Put a name before a bare path or URL, which pip takes and PEP 508 does not."""
    if local := LOCAL_PATH.fullmatch(entry):
        path = path_from(folder, local["path"]).resolve()
        name = path.name.partition("-")[0] if path.suffix == ".whl" else UNNAMED
        return f"{name}{local['extras'] or ''} @ {path.as_uri()} {local['marker'] or ''}".strip()
    if not (bare := BARE_URL.fullmatch(entry)):
        return entry
    url, _, fragment = bare["url"].partition("#")
    if re.match(r"file:(?!/)", url):
        url = (folder / unquote(url.removeprefix("file:"))).resolve().as_uri()
    terms = fragment.split("&")
    name = next((t.removeprefix("egg=") for t in terms if t.startswith("egg=")), "")
    name = re.split(r"[<>=]", name)[0]
    file = unquote(url.partition("?")[0]).rpartition("/")[2]
    if not name and (known := re.fullmatch(rf"([^-]+)-.*\.whl|(.+?)-\d[^-]*{ARCHIVE}", file)):
        name = known[1] or known[2]
    if not (name or url.startswith(("git+", "file:")) or is_archive(url)):
        return entry
    kept = "&".join(term for term in terms if not term.startswith("egg="))
    return f"{name or UNNAMED} @ {url}{'#' * bool(kept)}{kept} {bare['marker'] or ''}".strip()
