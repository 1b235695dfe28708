"""Finds a set of versions that passes, from which a search can start, and what each stage needs."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial

from matrix.bisection.algorithms.newest_set import newest_set
from matrix.bisection.algorithms.set_trials import SetTrials, StagePackage, VersionSet
from matrix.bisection.cause import PYTHON
from matrix.bisection.check_ends import NoAnswer
from matrix.config.declared import Declaration
from matrix.diagnosis.upgrade.conda import pinned_release, requirement_of
from matrix.diagnosis.upgrade.environments import (
    SetResolver,
    StageNeeds,
    allows,
    any_version,
    limit_lines,
    of_stage,
    version_key,
)
from matrix.diagnosis.upgrade.probes import SetRunner
from matrix.diagnosis.upgrade.subject import Subject
from matrix.envs.lock import Recipe, applies, is_url
from matrix.errors import Unresolvable
from matrix.failures.status import Status
from matrix.formatting import count, error_line
from matrix.runner.exit_code import cell_name

RUNS_OF_THE_START = 4
"""Before it is given up, since its test may be flaky."""
UNPINNED = (
    "What the file does not pin starts at its release of the pins' day, "
    "which may be older than the one that you have installed."
)
Recipes = Mapping[str, Recipe]


@dataclass(kw_only=True)
class StartFinder:
    """Tries the given versions, and where they do not pass, the sets that are nearest to them."""

    subject: Subject
    resolver: SetResolver
    runner: SetRunner
    trials: SetTrials
    earlier_python: str | None
    """The Python that the versions were made for, if the run is on another."""
    before: VersionSet = field(default_factory=dict)
    """The versions as they were given."""
    notes: list[str] = field(default_factory=list)
    _problems: list[str] = field(default_factory=list)

    def with_files(self, starts: Sequence[Recipes]) -> list[Recipes]:
        """The job's own starts, with the requirements of the user's files."""
        return [{s: self._with_files(r) for s, r in start.items()} for start in starts]

    async def find(self, starts: Sequence[Recipes]) -> VersionSet:
        """A set that has passed. Raises `NoAnswer` with what was tried."""
        tried: list[tuple[Recipes, VersionSet]] = []
        for start in starts:
            versions = await self._take(start)
            self._note_unpinned(start)
            if versions and await self._passes(versions, 1 if starts[1:] else RUNS_OF_THE_START):
                return await self._started(versions)
            tried += [(start, versions)] if versions else []
        if found := await self._passing_in_part(tried):
            return found
        if versions := await self._take(starts[0]):
            await self.runner.results(versions, "start")
        problem, others = self._problems[0], 0
        async for how, versions in self._other_starts(starts[0]):
            if not self.trials.seen(versions):
                others += 1
                if await self._passes(versions, 1):
                    self.notes.append(f"The start {problem.rstrip('.')}. The search began {how}.")
                    return versions
        more = f" Nor does any of {count(others, 'other set')} that was tried." * bool(others)
        raise NoAnswer(
            f"the start does not pass, so there is nothing to search from. It {problem}"
            f"{'' if problem.endswith('.') else '.'}{more}"
        )

    def _note_unpinned(self, start: Recipes) -> None:
        """Say where the versions come from that the user's file does not give."""
        for stage, recipe in start.items() if self.subject.lists else ():
            pins = _pins(recipe, self.resolver.pythons[stage])
            others = of_stage(self.before, stage).keys() - {PYTHON, *pins}
            if (
                pins
                and others
                and not (recipe.as_of or recipe.has_conda)
                and UNPINNED not in self.notes
            ):
                self.notes.append(UNPINNED)

    async def _started(self, versions: VersionSet) -> VersionSet:
        await self.runner.results(versions, "start")
        return versions

    def _with_files(self, recipe: Recipe) -> Recipe:
        layouts, lists = self.runner.context.planner.layouts, self.subject.lists
        return replace(
            recipe,
            requirements=(*recipe.requirements, *sorted(map(layouts.fixed, self.subject.listed))),
            constraints=(*recipe.constraints, *(line for one in lists for line in one.constraints)),
        )

    async def _take(self, start: Recipes) -> VersionSet | None:
        """Lock a start, and set up the resolver for searching from it."""
        resolver, versions, conflict = self.resolver, None, ""
        # pip lets an environment's pins conflict.
        for exact in (False, True):
            try:
                recipes = {stage: replace(r, exact=exact) for stage, r in start.items()}
                versions = await resolver.all_locked(recipes)
                break
            except Unresolvable as error:
                conflict = conflict or " ".join(str(error).split())
        if not versions:
            self._problems.append(f"cannot be installed: {conflict}")
        self.before = versions or {}
        for stage, recipe in start.items():
            asking = partial(resolver.locks.python_version, recipe.python)
            python = resolver.pythons[stage] = await resolver.locks.in_thread(asking)
            if not versions:
                pins = _pins(recipe, python).items()
                self.before = {**self.before, **{StagePackage(stage, n): v for n, v in pins}}
            resolver.needs[stage] = await self._needs(stage, recipe)
        return versions

    async def _needs(self, stage: str, start: Recipe) -> StageNeeds:
        """A pin says where a package starts, and a range or a declaration how far it may go."""
        python, present = self.resolver.pythons[stage], of_stage(self.before, stage)
        job, lists = self.subject.job, self.subject.lists
        layouts = self.runner.context.planner.layouts
        files = {layouts.fixed(line): one.name for one in lists for line in one.requirements}
        files |= {line: one.name for one in lists for line in one.constraints}
        # An axis that stays in the job keeps its value, and a pin beside a file is meant to hold.
        fixed = {
            p for n in layouts.job.stages[stage].installs for p in layouts.job.axes[n].packages
        }
        declared = [
            one
            for one in self.subject.declarations
            if applies(one.requirement, python) and not one.requirement.url
            if self._is_met(one, present)
        ]
        named = [d.requirement for d in declared if not d.is_limit_only]
        named = [requirement for requirement in named if requirement.name in present]
        limits = [*declared]
        limits += [
            Declaration(requirement_of(c), files.get(c, job.place)) for c in start.constraints
        ]
        direct = list(map(any_version, named))
        indirect: list[str] = []
        for line in start.requirements:
            if not applies(requirement := requirement_of(line), python):
                continue
            is_held = requirement.name in fixed or (lists and line not in files)
            if pinned_release(requirement) and not is_held:
                is_locked_only = named and line in files and not requirement.extras
                (indirect if is_locked_only else direct).append(any_version(requirement))
            else:
                direct.append(line if requirement.url else any_version(requirement))
                limits.append(Declaration(requirement, files.get(line, job.place)))
        limits = [limit for limit in limits if limit.requirement.specifier]
        recipe = replace(
            start,
            requirements=tuple(sorted(set(direct))),
            constraints=tuple(
                sorted({f"{d.requirement.name}{d.requirement.specifier}" for d in limits})
            ),
            as_of=job.as_of or "now",
        )
        if indirect:
            recipe = await self._with_unclaimed(recipe, indirect, present)
        return StageNeeds(recipe, limits)

    def _is_met(self, declaration: Declaration, present: Mapping[str, str]) -> bool:
        requirement = declaration.requirement
        version = present.get(requirement.name)
        # A limit that the start is below holds for its upgrade. One that it is past is out of date.
        caps = (s for s in requirement.specifier if s.operator in ("<", "<=", "==", "~="))
        is_past = (
            version
            and not allows(requirement, version)
            and any(
                version_key(requirement.name, version)
                >= version_key(requirement.name, s.version.removesuffix(".*"))
                for s in caps
            )
        )
        note = f"{declaration.place}: {requirement} is not applied, since the start has {version}."
        if is_past and note not in self.notes:
            self.notes.append(note)
        return not is_past

    async def _with_unclaimed(
        self, recipe: Recipe, listed: Sequence[str], present: Mapping[str, str]
    ) -> Recipe:
        """Add those of a lock's packages that nothing declared needs, so that none is lost."""
        needed: Mapping[str, str] = {}
        with suppress(Unresolvable):
            keep = tuple((n, v) for n, v in present.items() if n != PYTHON and not is_url(v))
            needed = (await self.resolver.locks.lock(replace(recipe, keep=keep))).packages
        lines = (line for line in listed if requirement_of(line).name not in needed)
        return replace(recipe, requirements=tuple(sorted({*recipe.requirements, *lines})))

    async def _passes(self, versions: VersionSet, runs: int) -> bool:
        if await self.trials.can_start(versions, runs):
            return True
        outcome = await self.trials.outcome(versions)
        assert outcome, "a set that never passed has ended otherwise"
        self._problems.append(f"ends with: {self.runner.message(versions, outcome)}")
        return False

    async def _passing_in_part(
        self, tried: Sequence[tuple[Recipes, VersionSet]]
    ) -> VersionSet | None:
        """Where no start passes all of a job's cells, go on with the most that one does."""
        if len(self.runner.cells) < 2:
            return None
        runner, best = self.runner.context.runner, None
        for start, versions in tried:
            results = [await runner.run(cell) for cell in self.runner.cells_of(versions)]
            passed = sum(result.status is Status.PASS for result in results)
            if passed > (best[0] if best else 0):
                best = passed, start, versions, results
        if not best:
            return None
        _, start, versions, results = best
        for result in results:
            if result.fault:
                why = error_line(result.fault.signature, result.fault.message)
                self.notes.append(
                    f"Left out, since it does not pass at the start: {cell_name(result)}: {why}"
                )
        pairs = zip(self.runner.cells, results, strict=True)
        self.runner.cells = [cell for cell, result in pairs if not result.fault]
        job = self.runner.context.job
        used = {stage.name for cell in self.runner.cells for stage in job.chain(cell.target)}
        self.resolver.needs.clear()
        self.trials.clear()
        found = await self._take(
            {stage: recipe for stage, recipe in start.items() if stage in used}
        )
        return await self._started(found) if found and await self._passes(found, 1) else None

    async def _other_starts(self, start: Recipes) -> AsyncIterator[tuple[str, VersionSet]]:
        """Sets that may pass where the start does not, each with words for it."""
        pins = {stage: _pins(r, self.resolver.pythons[stage]) for stage, r in start.items()}
        is_locked = all(StagePackage(stage, PYTHON) in self.before for stage in start)
        if not is_locked and (nearest := await self._at_least(pins, keeps=True)):
            yield "at the nearest releases that this Python can install", nearest
        in_lock = dict.fromkeys(start, self.subject.locked)
        if self.subject.locked and (locked := await self._at_least(in_lock, keeps=True)):
            yield "at the versions of the project's lock", locked
        if newest := await self._at_least(pins):
            yield "at the newest releases", newest
        is_open = self.earlier_python or not any(pins.values())
        for day in await self._earlier_days() if is_open else ():
            if dated := await self._at_least(pins, as_of=day.isoformat()):
                yield f"at the releases of {day.date()}", dated
        if self.earlier_python and (moved := await self._upgraded_on_earlier_python(start)):
            yield f"at the newest set that passes on Python {self.earlier_python}", moved

    async def _at_least(
        self,
        pins: Mapping[str, Mapping[str, str]],
        *,
        keeps: bool = False,
        as_of: str | None = None,
    ) -> VersionSet | None:
        """The newest set with no direct package below its pin; or, if it `keeps`, the nearest."""
        recipes = {}
        for stage, needs in self.resolver.needs.items():
            floors = {
                name: version for name, version in pins[stage].items() if name in needs.direct
            }
            keep = [
                (n, await self._nearest(StagePackage(stage, n), v))
                for n, v in pins[stage].items()
                if keeps
            ]
            recipes[stage] = replace(
                needs.recipe,
                constraints=(*needs.recipe.constraints, *limit_lines(floors, {})),
                keep=tuple(sorted(keep)),
                as_of=as_of or needs.recipe.as_of,
            )
        with suppress(Unresolvable):
            return await self.resolver.all_locked(recipes)
        return None

    async def _nearest(self, package: StagePackage, version: str) -> str:
        releases = await self.resolver.releases(package)
        is_unusable = any(r.version == version and not r.is_installable for r in releases)
        return (
            [*await self.resolver.later(package, version), version][0] if is_unusable else version
        )

    async def _earlier_days(self) -> list[datetime]:
        """Days of the direct packages' releases, going back in growing steps."""
        times: set[datetime] = set()
        for stage, needs in self.resolver.needs.items():
            is_local = any(requirement_of(line).url for line in needs.recipe.requirements)
            names = {*needs.direct, *(of_stage(self.before, stage) if is_local else ())}
            for package in (StagePackage(stage, name) for name in sorted(names)):
                if package in self.before and not is_url(self.before[package]):
                    releases = await self.resolver.releases(package)
                    times.update(r.uploaded for r in releases if r.uploaded and r.is_installable)
        days = sorted(
            {time.replace(hour=23, minute=59, second=59, microsecond=0) for time in times}
        )[::-1]
        steps = (round(1.5**n) for n in range(2 * len(days).bit_length()))
        return [days[at] for at in dict.fromkeys(min(step, len(days) - 1) for step in steps)]

    async def _upgraded_on_earlier_python(self, start: Recipes) -> VersionSet | None:
        """Old releases may need the old Python, and only some new ones work at all."""
        earlier = {s: replace(r, python=self.earlier_python or r.python) for s, r in start.items()}
        versions = await self._take(earlier)
        upgraded = None
        if versions and await self._passes(versions, 1):
            upgraded = (await newest_set(self.resolver, self.trials, versions)).versions
        await self._take(start)
        self.before = versions or self.before
        if not upgraded:
            return None
        kept = {stage: of_stage(upgraded, stage) for stage in start}
        usable = {
            s: {n: v for n, v in kept[s].items() if n != PYTHON and not is_url(v)} for s in kept
        }
        return await self._at_least(usable, keeps=True)


def _pins(recipe: Recipe, python: str) -> dict[str, str]:
    wanted = (r for r in map(requirement_of, recipe.requirements) if applies(r, python))
    return {r.name: version for r in wanted if (version := pinned_release(r))}
