"""Environments between two locks: one side's, with some packages taken from the other."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from packaging.requirements import Requirement

from matrix.cache.lock import Lock, is_url, pin
from matrix.errors import InfrastructureError, Unresolvable
from matrix.lab.locks import Locks
from matrix.releases.recipe import Recipe

PYTHON = "python"


def versions(lock: Lock) -> dict[str, str]:
    """The interpreter counts as the package `python`."""
    return {PYTHON: lock.python, **lock.packages}


@dataclass(frozen=True)
class Swap:
    locks: Locks
    recipe: Recipe
    base: Lock
    other: Lock

    @cached_property
    def differences(self) -> list[str]:
        return _differing(self.base, self.other)

    def taking(self, packages: Collection[str]) -> Recipe:
        """The base with these packages as the other side has them, and all else free to follow."""
        return self.setting({name: versions(self.other).get(name) for name in packages})

    def setting(self, changes: dict[str, str | None]) -> Recipe:
        """The base with these versions. None removes a package."""
        wanted = [self._loosened(line, changes) for line in self.recipe.requirements]
        pins = [pin(name, v) for name, v in changes.items() if v and name != PYTHON]
        latest = max(datetime.fromisoformat(lock.as_of) for lock in (self.base, self.other))
        return Recipe(
            python=changes.get(PYTHON) or self.base.python,
            requirements=tuple(sorted({*filter(None, wanted), *pins})),
            image=self.recipe.image,
            exact=self.recipe.exact,
            cuda=self.recipe.cuda,
            constraints=tuple(c for c in self.recipe.constraints if self._stays(c, changes)),
            yanked=self.recipe.yanked,
            as_of="now" if latest >= self.locks.now else latest.isoformat(),
            keep=tuple(item for item in self.base.packages.items() if item[0] not in changes),
            otherwise=tuple(item for item in self.other.packages.items() if item[0] not in changes),
            without=tuple(sorted(name for name, version in changes.items() if version is None)),
        )

    async def moved(self, packages: Collection[str]) -> dict[str, str | None]:
        """The new version of all that taking these changes; nothing if it cannot be done."""
        try:
            lock = await self.locks.lock(self.taking(packages))
        except (Unresolvable, InfrastructureError):
            return {}
        return {name: versions(lock).get(name) for name in _differing(self.base, lock)}

    def _stays(self, constraint: str, changes: dict[str, str | None]) -> bool:
        """A constraint holds unless it forbids a change, or the other side's version."""
        limit = Requirement(constraint)
        versions = (changes.get(limit.name), self.other.packages.get(limit.name))
        return all(limit.specifier.contains(v, prereleases=True) for v in versions if v)

    def _loosened(self, line: str, changes: dict[str, str | None]) -> str | None:
        """A requirement on which the sides differ keeps its name and extras, not its version."""
        requirement = Requirement(line)
        built = (name for name, version in self.base.packages.items() if version == requirement.url)
        name = next(built, requirement.name)
        if name in changes and changes[name] is None:
            return None
        if name in changes or (
            name in self.differences and not is_url(self.base.packages.get(name, ""))
        ):
            marker = f"; {requirement.marker}" if requirement.marker else ""
            return f"{name}[{','.join(sorted(requirement.extras))}]{marker}"
        return line


def _differing(first: Lock, second: Lock) -> list[str]:
    one, other = versions(first), versions(second)
    return [name for name in sorted({*one, *other}) if one.get(name) != other.get(name)]
