"""What `matrix bounds` lowers, and the environment of each set of old releases."""

import asyncio
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from email import message_from_bytes

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from matrix.bisection.algorithms.set_trials import StagePackage, VersionSet
from matrix.bisection.cause import PYTHON
from matrix.config import declared
from matrix.config.requirements import parse
from matrix.diagnosis.upgrade.conda import requirement_of
from matrix.diagnosis.upgrade.environments import (
    SetResolver,
    allows,
    any_version,
    limit_lines,
    of_stage,
    version_key,
)
from matrix.diagnosis.upgrade.subject import Subject
from matrix.envs import interpreters, sources
from matrix.envs.conda_specs import is_conda
from matrix.envs.lock import Recipe, full_version, is_url, pin
from matrix.errors import InputError, Unresolvable


@dataclass(frozen=True)
class BoundsResolver:
    """An `OlderSource`. What is not lowered itself is as it was when the old releases were new."""

    resolver: SetResolver
    direct: Mapping[StagePackage, Requirement]
    """The dependencies whose bounds are sought, as they are declared."""
    wanted: Mapping[str, Sequence[str]]
    """For each stage, those without their ranges, and its tools."""
    projects: Mapping[str, Mapping[str, str]]
    """For each stage, the URL of each local project, whose own bounds must not be in the way."""

    @classmethod
    async def of(
        cls, subject: Subject, resolver: SetResolver, start: VersionSet
    ) -> "BoundsResolver":
        """Tell a project's dependencies from the tools of its tests."""
        direct: dict[StagePackage, Requirement] = {}
        wanted, projects = {}, {}
        for stage, needs in resolver.needs.items():
            present = of_stage(start, stage)
            lines = [requirement_of(line) for line in needs.recipe.requirements]
            local = [line for line in lines if (line.url or "").startswith(sources.LOCAL)]
            tools = [line for line in lines if line not in local]
            own: list[Requirement] = []
            for project in local:
                for requirement, is_tool in await _required_by(project, resolver, stage):
                    (tools if is_tool else own).append(requirement)
            if not local:
                listed = declared.dependencies(subject.project) if subject.project else []
                names = {r.name for r in listed or tools}
                limits = [limit.requirement for limit in needs.limits if not limit.is_limit_only]
                own = [r for r in (*tools, *limits) if r.name in names]
            own = [r for r in own if r.name in present and not is_conda(r.name)]
            for requirement in (r for r in own if not is_url(present[r.name])):
                merged = direct.setdefault(
                    StagePackage(stage, requirement.name), requirement_of(requirement.name)
                )
                merged.specifier &= requirement.specifier
            lowered = {package.name for package in direct if package.stage == stage}
            every = (any_version(r) if r.name in lowered else str(r) for r in (*own, *tools))
            wanted[stage] = sorted(set(every))
            projects[stage] = {n: v for n, v in present.items() if v in {p.url for p in local}}
        if not direct:
            raise InputError(
                "there is no dependency to find a bound for. Run it in a project that declares "
                'some, or name them: --with "numpy>=1.24".'
            )
        return cls(resolver, dict(sorted(direct.items())), wanted, projects)

    def requirements(self, stage: str) -> list[Requirement]:
        """A stage's direct dependencies and tools."""
        return list(map(requirement_of, self.wanted[stage]))

    async def oldest_declared(self, package: StagePackage) -> str | None:
        """The oldest release that the declared bound allows and this Python can install."""
        requirement = self.direct[package]
        releases = (
            await self.resolver.releases(package) if declared.lower_bound(requirement) else []
        )
        return next(
            (r.version for r in releases if r.is_installable and allows(requirement, r.version)),
            None,
        )

    async def earlier(self, package: StagePackage, version: str) -> Sequence[str]:
        requirement, present = self.direct[package], version_key(package.name, version)
        excluded = requirement_of(
            package.name + ",".join(str(s) for s in requirement.specifier if s.operator == "!=")
        )
        is_bounded = declared.lower_bound(requirement) is not None
        releases = [r for r in await self.resolver.releases(package) if r.is_installable]
        has_wheels = not all(release.needs_build for release in releases)
        return [
            release.version
            for release in releases
            if version_key(package.name, release.version) < present
            if allows(excluded, release.version)
            # A package's first releases often had no wheels. They would take minutes not to build.
            if not (release.needs_build and has_wheels)
            or (is_bounded and allows(requirement, release.version))
        ]

    async def lower(self, base: VersionSet, pins: VersionSet) -> VersionSet | None:
        with suppress(Unresolvable):
            stages = list(self.resolver.needs)
            recipes = await asyncio.gather(*(self._recipe(s, base, pins) for s in stages))
            return await self.resolver.all_locked(dict(zip(stages, recipes, strict=True)))
        return None

    async def _recipe(self, stage: str, base: VersionSet, pins: VersionSet) -> Recipe:
        if not (asked := of_stage(pins, stage)):
            return self.resolver.recipe(base, stage)
        locks, needs, present = (
            self.resolver.locks,
            self.resolver.needs[stage],
            of_stage(base, stage),
        )
        wanted = [r for r in self.requirements(stage) if r.name in present]
        named = {r.name: present[r.name] for r in wanted if not is_url(present[r.name])}
        lowered = {package.name for package in self.direct}
        limits = [c for c in needs.recipe.constraints if requirement_of(c).name not in lowered]
        chosen = await locks.lock(
            replace(
                needs.recipe,
                requirements=(*self.wanted[stage], *(pin(*item) for item in sorted(asked.items()))),
                constraints=(*limits, *limit_lines({}, named)),
                keep=tuple(sorted(item for item in named.items() if item[0] not in asked)),
            )
        )
        lines = (*self.wanted[stage], *(pin(n, chosen.packages[n]) for n in sorted(named)))
        dated = replace(needs.recipe, requirements=lines, constraints=tuple(limits), as_of=None)
        if not self.projects[stage]:
            return dated
        packages = (await locks.lock(dated)).packages | {PYTHON: present[PYTHON]}
        return self.resolver.pinning(stage, packages | dict(self.projects[stage]), exact=True)


async def _required_by(
    project: Requirement, resolver: SetResolver, stage: str
) -> list[tuple[Requirement, bool]]:
    """What a local project needs with its extras, each with whether it is only a tool."""
    installer, recipe = resolver.locks.installer, resolver.needs[stage].recipe

    def read() -> list[tuple[Requirement, bool]]:
        python = interpreters.interpreter(installer.cache, recipe.python)
        wheel = sources.wheel(installer, project.url or "", python, recipe.image)
        with zipfile.ZipFile(wheel) as archive:
            names = (n for n in archive.namelist() if n.endswith(".dist-info/METADATA"))
            metadata = message_from_bytes(archive.read(min(names, key=len)))
        lines = metadata.get_all("Requires-Dist", [])
        facts = {
            "python_version": python.minor,
            "python_full_version": full_version(python.version),
        }
        own, extras = canonicalize_name(metadata["Name"]), ["", *sorted(project.extras)]

        def of_extra(extra: str) -> Iterator[Requirement]:
            for requirement in (parse(line, wheel.name) for line in lines):
                marker, requirement.marker = requirement.marker, None
                if marker.evaluate(facts | {"extra": extra}) if marker else not extra:
                    if requirement.name == own:
                        extras.extend(sorted(requirement.extras - {*extras}))
                    else:
                        yield requirement

        return [(r, bool(declared.TOOL_EXTRAS.fullmatch(x))) for x in extras for r in of_extra(x)]

    return await resolver.locks.in_thread(read)
