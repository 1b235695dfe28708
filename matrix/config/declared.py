"""The dependencies that a project declares, as against the versions that its lock holds."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from matrix.config.formats.file import MINORS
from matrix.config.requirements import Project, RequirementsReader, parse, read_text
from matrix.errors import InputError

TOOL_EXTRAS = re.compile(r"tests?|testing|dev|develop|development|docs?|lint|typing|ci")
"""The extras that hold a project's own tools, and not what its users install."""


@dataclass(frozen=True)
class Declaration:
    """A requirement, and the file or flag that states it."""

    requirement: Requirement
    place: str
    is_limit_only: bool = False
    """Whether it is a constraint, which installs nothing."""


def dependencies(project: Project) -> list[Requirement]:
    """What the project's users install with it, in PEP 621's table or in Poetry's."""
    listed = _lines(project, "project", "dependencies")
    return listed or list(
        _from_table(project, _at(project.tables, "tool", "poetry"), "dependencies")
    )


def extras(project: Project) -> dict[str, list[Requirement]]:
    """The requirements of each of the project's extras."""
    names = _at(project.tables, "project", "optional-dependencies")
    return {name: _lines(project, "project", "optional-dependencies", name) for name in names}


def is_buildable(project: Project) -> bool:
    """Whether the project is a package to install, and not only a list of dependencies."""
    tool = _at(project.tables, "tool")
    if False in (_at(tool, "uv").get("package"), _at(tool, "poetry").get("package-mode")):
        return False
    return "build-system" in project.tables or project.file.with_name("setup.py").is_file()


def pythons(project: Project) -> list[str]:
    """The minor versions that the project's `requires-python` allows. None if it has none."""
    text = _at(project.tables, "project").get("requires-python")
    poetry = _at(project.tables, "tool", "poetry", "dependencies").get("python")
    wanted = parse(f"python{text or _range(str(poetry or ''))}", f"{project.file}, requires-python")
    allowed = [m for m in MINORS if any(wanted.specifier.filter([f"{m}.0", f"{m}.99"]))]
    return allowed if wanted.specifier else []


def oldest_python(project: Project) -> str | None:
    """The first of `pythons`."""
    return next(iter(pythons(project)), None)


def declarations(folder: Path, lock: Path | None = None) -> list[Declaration]:
    """All that a folder's pyproject.toml and Pipfile ask for, and the `.in` file of this lock."""
    project = Project.at(folder)
    tables, poetry = project.tables, _at(project.tables, "tool", "poetry")
    wanted = [*dependencies(project), *(r for extra in extras(project).values() for r in extra)]
    for table in (("dependency-groups",), ("tool", "pdm", "dev-dependencies")):
        wanted += [r for name in _at(tables, *table) for r in _lines(project, *table, name)]
    wanted += _lines(project, "tool", "uv", "dev-dependencies")
    wanted += _from_table(project, poetry, "dev-dependencies")
    for name in _at(poetry, "group"):
        wanted += _from_table(project, _at(poetry, "group", name), "dependencies")
    found = [Declaration(r, project.file.name) for r in wanted if r.name != project.name]
    limits = _lines(project, "tool", "uv", "constraint-dependencies")
    found += [Declaration(r, project.file.name, is_limit_only=True) for r in limits]
    if (pipfile := folder / "Pipfile").is_file():
        try:
            listed = tomllib.loads(read_text(pipfile))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{pipfile} is not TOML: {error}.") from None
        for name in ("packages", "dev-packages"):
            found += [Declaration(r, pipfile.name) for r in _from_table(project, listed, name)]
    if lock and lock.suffix == ".txt" and (source := lock.with_suffix(".in")).is_file():
        lines = RequirementsReader().file(source, folder)
        found += [Declaration(Requirement(line), source.name) for line in lines]
    return found


def lower_bound(requirement: Requirement) -> str | None:
    """The version below which a requirement allows nothing, if it names one."""
    bounds = (s for s in requirement.specifier if s.operator in (">=", ">", "~=", "=="))
    return max((s.version.removesuffix(".*") for s in bounds), key=Version, default=None)


def _at(table: Mapping[str, Any], *keys: str) -> Mapping[str, Any]:
    for key in keys:
        table = inner if isinstance(inner := table.get(key), dict) else {}
    return table


def _lines(project: Project, *keys: str) -> list[Requirement]:
    listed = _at(project.tables, *keys[:-1]).get(keys[-1], [])
    if not isinstance(listed, list):
        raise InputError(f'{project.file}: {".".join(keys)} is no list. Write ["numpy>=1.24"].')
    # A table includes another group, and PDM writes editable projects as pip does.
    lines = (line for line in listed if isinstance(line, str) and not line.startswith("-e "))
    return [parse(line, str(project.file)) for line in lines]


def _from_table(project: Project, tables: Mapping[str, Any], key: str) -> Iterator[Requirement]:
    """The requirements in a table of Poetry's or Pipenv's, which has a key for each."""
    for name, given in _at(tables, key).items():
        terms = given if isinstance(given, dict) else {"version": given}
        text = terms.get("version")
        if name != "python":
            wanted = f"{name}[{','.join(terms.get('extras', ()))}]"
            yield parse(wanted + _range(text if isinstance(text, str) else ""), str(project.file))


def _range(text: str) -> str:
    """Poetry's range in PEP 440's words. Alternatives have none, and so limit nothing."""
    found = []
    for sign, version in re.findall(r"([\^~<>=!]*)\s*(\d[\w.*+!]*)", "" if "|" in text else text):
        if sign not in ("^", "~"):
            found.append(f"{'==' if sign in ('', '=') else sign}{version}")
            continue
        with suppress(InvalidVersion):
            numbers = Version(version).release
            first = next((at for at, number in enumerate(numbers) if number), len(numbers) - 1)
            at = first if sign == "^" else min(1, len(numbers) - 1)
            found.append(f">={version},<{'.'.join(map(str, [*numbers[:at], numbers[at] + 1]))}")
    return ",".join(found)
