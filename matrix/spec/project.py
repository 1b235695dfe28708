"""What the `pyproject.toml` of a user's own project says."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from matrix.errors import InputError, way_out
from matrix.spec.requirements import UNNAMED, parse, read_text


@dataclass(frozen=True)
class Project:
    file: Path
    tables: dict[str, Any]

    @classmethod
    def at(cls, folder: Path) -> Self:
        file = folder / "pyproject.toml"
        try:
            return cls(file, tomllib.loads(read_text(file)) if file.is_file() else {})
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{file} is not TOML: {error}.") from None

    @property
    def name(self) -> str:
        """Empty where only a build can tell."""
        return canonicalize_name(str(self._table("project").get("name", "")))

    @property
    def states_version(self) -> bool:
        return "version" in self._table("project")

    def group(self, name: str) -> list[str]:
        """The requirements of a dependency group. One on the project itself means this folder."""
        from packaging.dependency_groups import resolve_dependency_groups

        place, groups = f'--group "{name}"', self._table("dependency-groups")
        if canonicalize_name(name) not in map(canonicalize_name, groups):
            raise InputError(f"{place}: {self.file} has no such group. {way_out(name, groups)}")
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
