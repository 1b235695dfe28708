"""What the reader of every environment-file format is given, and the helpers that they share."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from matrix import host
from matrix.config.job import ListedHashes
from matrix.config.requirements import RequirementsReader, is_installable, path_from, read_text
from matrix.envs.conda_specs import CondaSpec
from matrix.envs.index_settings import IndexSettings
from matrix.errors import InputError
from matrix.formatting import clip

MINORS = [f"3.{minor}" for minor in range(6, 25)]
PYPI = (IndexSettings.default, "https://pypi.python.org/simple")
Table = Mapping[str, Any]


@dataclass
class EnvironmentFile:
    """A file's text, and what its reader finds in it besides requirements."""

    path: Path
    text: str
    reader: RequirementsReader
    project_folder: Path
    """Where pip would start a relative path from."""
    python: str | None = None
    binaries: list[str] = field(default_factory=list)
    from_conda: dict[CondaSpec, str | None] = field(default_factory=dict)
    """Each conda package, with the requirement that would stand for it on PyPI."""
    from_pip: list[str] = field(default_factory=list)
    """What a conda file takes from PyPI."""
    channels: list[str] = field(default_factory=list)
    conda_hashes: list[ListedHashes] = field(default_factory=list)

    @cached_property
    def folder(self) -> Path:
        """Where the file's own paths start from. A pipe has no folder."""
        is_pipe = not self.path.is_file() or self.path.is_relative_to("/dev")
        return self.project_folder if is_pipe else self.path.absolute().parent

    @cached_property
    def pyproject(self) -> Table:
        """The `pyproject.toml` beside a lock, which holds some of what its tool would install."""
        with suppress(InputError, tomllib.TOMLDecodeError):
            return tomllib.loads(read_text(self.folder / "pyproject.toml"))
        return {}

    def note(self, text: str) -> None:
        """Tell the user of something in the file that is not taken as it stands."""
        self.reader.notes.append(host.redact(f"{self.path}: {text}"))

    def note_left_out(self, names: Iterable[str], reason: str) -> None:
        """Tell the user of the packages that are not installed, if there are any."""
        if listed := ", ".join(sorted(set(names))):
            self.note(f"left out {listed}, {reason}.")

    def note_unread(self, lines: Iterable[str]) -> None:
        """Tell the user of the lines that name no package, if there are any."""
        if listed := ", ".join(f'"{clip(line.strip(), 80)}"' for line in lines if line.strip()):
            self.note(f"not read as packages: {listed}.")

    def local_url(self, given: str) -> str:
        """The `file:` URL of a project or archive that the file names by a path or such a URL."""
        name = unquote(re.sub(r"^file:(//)?", "", given)) if given.startswith("file:") else given
        name = re.sub(r"^/?\$\{PROJECT_ROOT\}", ".", name)
        path, other = (path_from(start, name) for start in (self.folder, self.project_folder))
        # An earlier revision of a lock is often saved away from its project.
        if not is_installable(path) and is_installable(other):
            self.note(f'"{name}" is not beside it, and is taken from {self.project_folder}.')
            path = other
        return path.resolve().as_uri()

    def requirement(
        self,
        entry: str,
        *,
        marker: str = "",
        index: str | None = None,
        hashes: Iterable[tuple[str, str]] = (),
    ) -> str:
        """The PEP 508 line of a locked package. `hashes` are file names and `algorithm:hex`."""
        entry = f"{entry} ; {marker}" if marker else entry
        line = self.reader.line(entry, self.folder, str(self.path), hashes)
        if index and can_apply(marker):
            self._add_index(canonicalize_name(Requirement(line).name), index.rstrip("/"))
        return line

    def require_python(self, specifier: str | None) -> None:
        """Keep the default Python among those that the file was written for."""
        if specifier:
            self.reader.pythons[str(self.path)] = str(SpecifierSet(specifier))

    def _add_index(self, package: str, url: str) -> None:
        reader = self.reader
        if not url.startswith("http"):
            folder = path_from(self.folder, unquote(url.removeprefix("file://")))
            if folder.is_dir():
                reader.find_links.append(str(folder))
            else:
                self.note(f"{package} came from {url}, which is not here. The index is asked.")
        elif host.redact(url) != url:
            reader.extra_index_urls.append(url)  # Only these keep their login.
        elif url not in PYPI:
            first = next((u for u, names in reader.origins.items() if package in names), url)
            reader.origins.setdefault(first, set()).add(package)
            if first != url:
                self.note(f"{package} came from {url}, but is taken from {first} on both sides.")


@cache
def pythons_for(marker: str) -> list[str]:
    """The minor versions of Python under which a marker holds on this machine, with no extras."""
    if not marker:
        return MINORS
    parsed = Marker(marker)
    return [
        minor
        for minor in MINORS
        if any(
            parsed.evaluate({"python_version": minor, "python_full_version": f"{minor}.{patch}"})
            for patch in (0, 99)
        )
    ]


def can_apply(marker: str) -> bool:
    """Whether a marker holds on this machine under some Python."""
    return bool(pythons_for(marker))


def all_of(markers: Iterable[str]) -> str:
    """The marker that holds where each of these does. An empty marker always holds."""
    given = sorted(set(filter(None, markers)))
    return given[0] if len(given) == 1 else " and ".join(f"({marker})" for marker in given)


def any_of(markers: Iterable[str]) -> str:
    """The marker that holds where one of these does."""
    given = sorted(set(markers))
    return "" if "" in given else " or ".join(given)


def vcs_url(kind: str, url: str, revision: str | None, subdirectory: str | None = None) -> str:
    """A repository's URL as pip writes it."""
    url = re.sub(r"^([\w.-]+@[\w.-]+):", r"ssh://\1/", url.removeprefix(f"{kind}+"))
    inner = f"#subdirectory={subdirectory}" if subdirectory else ""
    return f"{kind}+{url}{f'@{revision}' if revision else ''}{inner}"


def file_name(url: str) -> str:
    """The last part of a URL or path."""
    return unquote(urlsplit(url).path).rpartition("/")[2]
