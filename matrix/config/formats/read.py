"""Recognises the format of a file that lists an environment, and reads it into requirements."""

import re
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from matrix import host
from matrix.config.formats import conda, lists, locks
from matrix.config.formats.file import EnvironmentFile
from matrix.config.job import CondaList
from matrix.config.requirements import (
    ARCHIVE,
    RequirementsReader,
    parse_conda,
    read_text,
    with_its_line,
)
from matrix.envs.conda_specs import is_conda
from matrix.envs.lock import pinned_version
from matrix.errors import InputError


@dataclass(frozen=True)
class FileFormat:
    """One kind of environment file: how its text is recognised, and how it is read."""

    name: str
    detect: Callable[[str], object]
    read: Callable[[EnvironmentFile], Iterable[str]]
    """Gives PEP 508 lines, and a note for all that it leaves out."""
    is_conda: bool = False
    """Whether its names and versions are conda's."""


def _has_line(start: str) -> Callable[[str], object]:
    return re.compile(rf"^[ \t]*(?:{start})", re.MULTILINE).search


def _read_requirements(file: EnvironmentFile) -> list[str]:
    return file.reader.text(file.text, file.path, file.project_folder)


REQUIREMENTS = FileFormat("requirements file", lambda _: True, _read_requirements)
FORMATS = [
    FileFormat("pixi.lock", _has_line(r"environments:$"), conda.read_pixi_lock, is_conda=True),
    FileFormat(
        "conda-lock.yml", _has_line(r"(- )?manager: "), conda.read_conda_lock, is_conda=True
    ),
    FileFormat("Pipfile.lock", _has_line(r'(\{.*)?"_meta"\s*:'), locks.read_pipfile_lock),
    FileFormat(
        "conda list", _has_line(r'([\[{].*)?"build_string"'), conda.read_conda_json, is_conda=True
    ),
    FileFormat("pip list", lists.JSON_LIST.search, lists.read_pip_json),
    FileFormat(
        "poetry.lock", _has_line(r"(content-hash|python-versions)\s*="), locks.read_poetry_lock
    ),
    FileFormat("pdm.lock", _has_line(r"(content_hash|lock_version)\s*="), locks.read_pdm_lock),
    FileFormat("pylock.toml", _has_line(r"lock-version\s*="), locks.read_pylock),
    FileFormat("uv.lock", _has_line(r"\[\[package\]\]"), locks.read_uv_lock),
    FileFormat(
        "environment.yml",
        _has_line(r"""(\{.*)?["']?dependencies["']?\s*:"""),
        conda.read_environment_yml,
        is_conda=True,
    ),
    FileFormat("conda list", conda.is_conda_list, conda.read_conda_list, is_conda=True),
    FileFormat("pip list", lists.is_pip_list, lists.read_pip_list),
    REQUIREMENTS,
]
"""The first that recognises a text reads it. Names do not count: two files cannot share one."""


@dataclass(frozen=True)
class PackageList:
    """The requirements in a freeze, lock or list file that is one end of a bisection."""

    name: str
    requirements: tuple[str, ...]
    is_conda: bool = False
    python: str | None = None
    """The minor version, where the list gives it."""
    binaries: tuple[str, ...] = ()
    """What a conda list holds besides Python packages."""
    constraints: tuple[str, ...] = ()
    conda: CondaList | None = None
    """A conda file as it is written. `requirements` begin as its translation to PyPI."""


def is_distribution(end: str) -> bool:
    """Whether an end of a bisection is the path or URL of a wheel or an sdist."""
    is_named = re.search(rf"(\.whl|{ARCHIVE})([?#]\S*)?$", end)
    return bool(is_named) and not re.match(r"[\w.-]+==?", end)


def read_package_list(name: str, reader: RequirementsReader) -> PackageList:
    """Read the file that is one end of a bisection."""
    if is_distribution(name):
        return PackageList(host.redact(name), (reader.line(name, Path.cwd(), "--good or --bad"),))
    file, kind = _open(Path(name), reader, Path.cwd())
    known = len(reader.constraints)
    if not ((lines := _read(file, kind)) or file.from_conda):
        raise InputError(f"{name} lists no packages. Write it again, in the environment meant.")
    constraints = tuple(dict.fromkeys(reader.constraints[known:]))
    listed = _conda_list(file) if kind.is_conda else None
    return PackageList(
        name, tuple(lines), kind.is_conda, file.python, tuple(file.binaries), constraints, listed
    )


def read_included(path: Path, folder: Path, reader: RequirementsReader) -> list[str]:
    """The requirements of a file given with `-r`."""
    file, kind = _open(path, reader, folder)
    lines = _read(file, kind)
    if kind.is_conda:
        reader.conda_lists.append(_conda_list(file))
        lines = [*map(str, file.from_conda), *file.from_pip]
    reader.locked.update(filter(_is_pin, lines) if kind is REQUIREMENTS else lines)
    return lines


def _is_pin(line: str) -> bool:
    return not is_conda(line) and bool(pinned_version(Requirement(line)))


def read_entry(entry: str, folder: Path, place: str, reader: RequirementsReader) -> list[str]:
    """The requirements that an entry of `--with` or `packages` stands for."""
    if included := re.fullmatch(r"(-r|--requirements?)[\s=]*(.+)", entry.strip()):
        return read_included(folder / included[2], folder, reader)
    if included := re.fullmatch(r"(-c|--constraints?)[\s=]*(.+)", entry.strip()):
        return reader.file(folder / included[2], folder, as_constraints=True)
    if is_conda(entry.strip()):
        return [str(parse_conda(entry, place))]
    return [reader.line(re.sub(r"^(-e|--editable)\s+", "", entry.strip()), folder, place)]


def _conda_list(file: EnvironmentFile) -> CondaList:
    return CondaList(
        name=str(file.path),
        packages=file.from_conda,
        from_pip=tuple(dict.fromkeys(file.from_pip)),
        channels=tuple(dict.fromkeys(file.channels)),
        hashes=tuple(file.conda_hashes),
        python=file.python,
    )


def _open(
    path: Path, reader: RequirementsReader, folder: Path
) -> tuple[EnvironmentFile, FileFormat]:
    lines = read_text(path, errors="replace").split("\n")
    text = textwrap.dedent("\n".join(map(str.rstrip, lines)))
    return EnvironmentFile(path, text, reader, folder), next(f for f in FORMATS if f.detect(text))


def _read(file: EnvironmentFile, kind: FileFormat) -> list[str]:
    """Read the file. A program wrote it, so one of the wrong shape needs no finer message."""
    try:
        return list(dict.fromkeys(kind.read(file)))
    except KeyError as error:
        problem = f"the key {error} is missing"
    except (ValueError, RecursionError) as error:
        problem = with_its_line(error, file.text)
    except (TypeError, AttributeError):
        problem = "a value in it is of the wrong type"
    raise InputError(f"{file.path} is no valid {kind.name}: {problem}. Mend it, or write it again.")
