"""Sets of versions as real environments: their packages' releases, and their locks.

This is all that the searches know of indexes and resolvers. What depends on a package's kind is in
the functions at the top, and `SetResolver.locked` is the one place that resolves a candidate set.
"""

import asyncio
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from matrix.bisection.algorithms.newest_set import VersionRequest
from matrix.bisection.algorithms.set_trials import StagePackage, VersionSet
from matrix.bisection.cause import PYTHON, versions
from matrix.config.declared import Declaration
from matrix.diagnosis.upgrade.conda import (
    conda_releases,
    named_in_conflict,
    requirement_of,
    unpinned,
    with_old_builds,
)
from matrix.envs import cuda
from matrix.envs.conda_specs import is_conda, without_build
from matrix.envs.lock import Lock, Recipe, is_url, pin
from matrix.envs.releases import ReleaseIndex
from matrix.errors import Unresolvable
from matrix.runner.locks import LockResolver

NAMED_IN_CONFLICT = re.compile(r"([\w.-]+)(?:\[[^\]]*\]|\{[^}]*\})*(?:[=<>!~]=?\d| depends on)")
MAX_FORBIDDERS_ASKED = 4
Packages = Mapping[str, str]


class KnownRelease(NamedTuple):
    """A release, with whether one Python can install it."""

    version: str
    uploaded: datetime | None
    is_installable: bool
    needs_other_python: bool
    needs_build: bool


def releases_of(index: ReleaseIndex, name: str, python: str, *, pre: bool) -> list[KnownRelease]:
    """A package's releases that are not yanked, oldest first."""
    if is_conda(name):
        return [
            KnownRelease(release.version, release.uploaded, fits, not fits, needs_build=False)
            for release in conda_releases(index.conda, name, python)
            for fits in [release.file_for(python) is not None]
            if pre or not release.is_prerelease
        ]
    return [
        KnownRelease(
            version=str(version),
            uploaded=release.uploaded,
            is_installable=release.file_for(python) is not None,
            needs_other_python=release.serves_linux and not release.file_for(python),
            needs_build=release.is_source_only,
        )
        for version, release in index.releases(name).items()
        if not release.is_yanked and (pre or not version.is_prerelease)
    ]


def version_key(name: str, version: str) -> Any:
    """A sort key for the versions of this package."""
    if is_conda(name):
        import rattler

        return rattler.Version(version)
    return Version(version)


def allows(requirement: Requirement, version: str) -> bool:
    """Whether a requirement's range holds this version."""
    return is_url(version) or requirement.specifier.contains(version, prereleases=True)


def limit_lines(at_least: Packages, at_most: Packages) -> list[str]:
    """These limits as constraints. Neither the interpreter nor a URL can have one."""
    lines = []
    for name in sorted({*at_least, *at_most} - {PYTHON}):
        low, high = at_least.get(name), at_most.get(name)
        limits = [(s, v) for s, v in ((">=", low), ("<=", high)) if v and not is_url(v)]
        if limits and low == high:
            lines.append(pin(name, limits[0][1]))
        else:
            lines += [f"{name}{sign}{version.partition('+')[0]}" for sign, version in limits]
    return lines


def any_version(requirement: Requirement) -> str:
    """The requirement with its extras and its marker, and without its range."""
    if is_conda(requirement.name):
        return unpinned(requirement)
    free = requirement_of(str(requirement))
    free.specifier = SpecifierSet()
    return str(free)


def of_stage(chosen: VersionSet, stage: str) -> dict[str, str]:
    """The versions in one stage's environment, by name."""
    return {package.name: version for package, version in chosen.items() if package.stage == stage}


@dataclass(frozen=True)
class StageNeeds:
    """What one stage asks for, whatever the versions."""

    recipe: Recipe
    """With the direct requirements, and the declared limits as constraints."""
    limits: Sequence[Declaration] = ()

    @property
    def direct(self) -> set[str]:
        """The names of the direct requirements."""
        return {requirement_of(line).name for line in self.recipe.requirements}


@dataclass(kw_only=True)
class SetResolver:
    """A `PackageSource` on the real indexes. The interpreter is the package `python` of a set."""

    locks: LockResolver
    needs: dict[str, StageNeeds] = field(default_factory=dict)
    """In the order in which the stages run."""
    until: datetime
    """Later releases do not count."""
    pre: bool
    tools: Collection[str] = ()
    """The packages that the job's axes name, on which the others are seldom built."""
    pythons: dict[str, str] = field(default_factory=dict)
    """For each stage, the version of the interpreter for which releases are listed."""
    _known: dict[object, tuple[Recipe, Lock]] = field(default_factory=dict)
    _releases: dict[tuple[str, str], list[KnownRelease]] = field(default_factory=dict)
    _direct: dict[Recipe, set[str]] = field(default_factory=dict)

    async def locked(self, stage: str, recipe: Recipe) -> VersionSet:
        """Resolve a recipe for one stage. Raises `Unresolvable`."""
        lock = await self.locks.lock(recipe)
        # CUDA's libraries follow the tools that were built for them.
        chosen = {
            name: without_build(version) if is_conda(name) else version
            for name, version in versions(lock).items()
            if not (recipe.cuda and cuda.is_library(name))
        }
        self._known.setdefault((stage, frozenset(chosen.items())), (recipe, lock))
        return {StagePackage(stage, name): version for name, version in chosen.items()}

    async def all_locked(self, recipes: Mapping[str, Recipe]) -> VersionSet:
        """Resolve a recipe for each stage, side by side. Raises `Unresolvable`."""
        return _merged(await asyncio.gather(*(self.locked(*item) for item in recipes.items())))

    def recipe(self, chosen: VersionSet, stage: str) -> Recipe:
        """A recipe that has resolved to this stage's part of the set."""
        return self._known[stage, frozenset(of_stage(chosen, stage).items())][0]

    def lock(self, chosen: VersionSet, stage: str) -> Lock:
        """The lock of this stage's part of the set."""
        return self._known[stage, frozenset(of_stage(chosen, stage).items())][1]

    async def releases(self, package: StagePackage) -> list[KnownRelease]:
        """The package's releases up to the date of the run, oldest first."""
        if package.name == PYTHON:
            return []
        if (key := (package.name, self.pythons[package.stage])) not in self._releases:
            index = self.locks.index
            every = await self.locks.in_thread(lambda: releases_of(index, *key, pre=self.pre))
            self._releases[key] = [r for r in every if (r.uploaded or self.until) <= self.until]
        return self._releases[key]

    async def after(self, package: StagePackage, version: str) -> list[KnownRelease]:
        """All the releases after this one, whether or not they may be taken."""
        if is_url(version):
            return []
        releases = await self.releases(package)
        if not (releases and version):
            return releases
        present = version_key(package.name, version)
        return [r for r in releases if version_key(package.name, r.version) > present]

    def forbidding(self, package: StagePackage, version: str) -> list[Declaration]:
        """The declared limits that rule out this release."""
        limits = (d for d in self.needs[package.stage].limits if d.requirement.name == package.name)
        return [limit for limit in limits if not allows(limit.requirement, version)]

    def is_direct(self, package: StagePackage) -> bool:
        needs = self.needs[package.stage]
        if needs.recipe not in self._direct:
            self._direct[needs.recipe] = needs.direct
        return package.name in self._direct[needs.recipe]

    def order(self, package: StagePackage) -> tuple[object, ...]:
        # A new reader takes an old writer's files more often than the other way round, and a new
        # package works with its old dependencies more often than an old one with new ones.
        rank = (package.name not in self.tools) + (not self.is_direct(package))
        return -list(self.needs).index(package.stage), rank, package.name

    async def later(self, package: StagePackage, version: str) -> Sequence[str]:
        usable = (r.version for r in await self.after(package, version) if r.is_installable)
        return [release for release in usable if not self.forbidding(package, release)]

    async def resolve(self, base: VersionSet, request: VersionRequest) -> VersionSet | None:
        with suppress(Unresolvable):
            parts = (self._resolve_stage(stage, base, request) for stage in self.needs)
            return _merged(await asyncio.gather(*parts))
        return None

    async def force(self, base: VersionSet, pins: VersionSet) -> VersionSet | None:
        parts = {stage: self.recipe(base, stage) for stage in self.needs}
        for stage in {package.stage for package in pins}:
            pinned = self.pinning(stage, of_stage({**base, **pins}, stage), exact=True)
            builds = (item for item in self.lock(base, stage).packages.items() if is_conda(item[0]))
            parts[stage] = replace(pinned, keep=tuple(builds))
        with suppress(Unresolvable):
            return await self.all_locked(parts)
        return None

    def pinning(self, stage: str, chosen: Packages, *, exact: bool = False) -> Recipe:
        """The recipe of these versions and no limits. `exact` overrides what they require."""
        pins = tuple(sorted(pin(name, v) for name, v in chosen.items() if name != PYTHON))
        recipe = self.needs[stage].recipe
        return replace(
            recipe, python=chosen[PYTHON], requirements=pins, constraints=(), exact=exact
        )

    async def forbidders(
        self, package: StagePackage, release: str, others: Packages
    ) -> tuple[list[str], str]:
        """Those of the other packages that conflict with a release, and the resolver's words."""
        found: list[str] = []
        words = ""
        roots = list(map(requirement_of, self.needs[package.stage].recipe.requirements))
        for _ in range(MAX_FORBIDDERS_ASKED):
            chosen = {n: v for n, v in others.items() if n not in found} | {package.name: release}
            recipe = self.pinning(package.stage, chosen)
            # An extra has requirements too. A local project goes by its URL.
            held = (r for r in roots if r.extras and (r.name in chosen or r.url in chosen.values()))
            lines = (*recipe.requirements, *map(any_version, held))
            try:
                await self.locks.lock(replace(recipe, requirements=lines))
                break
            except Unresolvable as error:
                words = words or " ".join(str(error).partition("hint:")[0].split())
                names = set(NAMED_IN_CONFLICT.findall(str(error))) & others.keys()
                names |= named_in_conflict(str(error), others)
                if names & set(found) or not (names := names - {package.name, PYTHON}):
                    break
                found += names
        return sorted(found), re.sub(r"^.*?(?=Because )", "", words)

    async def _resolve_stage(
        self, stage: str, base: VersionSet, request: VersionRequest
    ) -> VersionSet:
        present = of_stage(base, stage)
        low, high = of_stage(request.at_least, stage), of_stage(request.at_most, stage)
        free = {package.name for package in request.newest if package.stage == stage}
        if not free and all(present.get(n) == v for n, v in (*low.items(), *high.items())):
            return {package: version for package, version in base.items() if package.stage == stage}
        stay = {
            name: version
            for name, version in present.items()
            if name not in (PYTHON, *free) and not is_url(version)
            if low.get(name, version) == version == high.get(name, version)
        }
        needs, old = self.needs[stage].recipe, self.lock(base, stage)
        recipe = replace(
            needs,
            python=high.get(PYTHON, present[PYTHON]),
            constraints=(*needs.constraints, *limit_lines(low, high)),
            keep=tuple((name, old.packages[name]) for name in sorted(stay)),
        )
        if recipe.has_conda:
            # Or a rebuild that came along unasked would be blamed on another's release.
            new = await self.locks.lock(recipe)
            if (kept := with_old_builds(new, old)) != new.packages:
                usable = (item for item in sorted(kept.items()) if not is_url(item[1]))
                recipe = replace(recipe, keep=tuple(usable))
        # The resolver builds a release only if it is pinned, or if there is no wheel at all.
        asked = {name: version for name, version in high.items() if low.get(name) == version}
        for chosen in (stay | asked, asked):
            if built := await self._needing_builds(stage, chosen):
                with suppress(Unresolvable):
                    lines = (*recipe.requirements, *(pin(name, chosen[name]) for name in built))
                    return await self.locked(stage, replace(recipe, requirements=lines))
        return await self.locked(stage, recipe)

    async def _needing_builds(self, stage: str, chosen: Packages) -> Collection[str]:
        return [
            name
            for name, version in sorted(chosen.items())
            if not is_url(version)
            for release in await self.releases(StagePackage(stage, name))
            if release.needs_build and release.version == version
        ]


def _merged(parts: Iterable[VersionSet]) -> VersionSet:
    return {package: version for part in parts for package, version in part.items()}
