"""`matrix bisect` between two environment files, such as those of `pip freeze`."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import filterfalse

from packaging.requirements import Requirement
from packaging.version import Version

from matrix.bisection.algorithms.delta_debugging import isolate
from matrix.bisection.bisector import Bisector
from matrix.bisection.cause import LockSwap
from matrix.bisection.check_ends import Ends, NoAnswer, check_ends, symptom_of
from matrix.bisection.context import SearchContext
from matrix.bisection.line import AxisLine
from matrix.config.ends import FileEnds
from matrix.db.order import ABSENT
from matrix.envs.channels import UNDATED
from matrix.envs.conda_specs import CondaSpec, as_compared, is_conda, package_of
from matrix.envs.lock import Recipe, is_url, pin, pinned_version
from matrix.envs.resolver import SETTLING
from matrix.errors import InfrastructureError, Unresolvable
from matrix.records import Cell


async def cells_of(context: SearchContext, ends: FileEnds) -> tuple[Cell, Cell]:
    """The good cell and the bad one, each with its file's recipe as its override."""
    (stage,) = context.job.stages.values()
    as_of = context.job.as_of or await context.locks.in_thread(lambda: _date_of(context, ends))
    plain = context.planner.recipe(stage, Cell(stage.name, ()))
    recipes = [
        replace(
            plain,
            requirements=(*plain.requirements, *lines),
            constraints=(*plain.constraints, *end.constraints),
            as_of=as_of,
        )
        for end in (ends.good, ends.bad)
        for lines in [sorted(map(context.planner.layouts.fixed, end.requirements))]
    ]
    recipes = await _resolvable(context, recipes)
    good, bad = (
        Cell(stage.name, (("freeze", end.name),), ((stage.name, recipe),))
        for end, recipe in zip((ends.good, ends.bad), recipes, strict=True)
    )
    return good, bad


async def bisect_files(bisector: Bisector, ends: FileEnds) -> None:
    """Find the changes that make the good file bad, then the release of each."""
    context = bisector.context
    bisector.notes += ends.notes
    good, bad = await cells_of(context, ends)
    recipes = [cell.overrides[0][1] for cell in (good, bad)]
    pair = Ends(good, bad, frozenset([good.target]))
    ran = await asyncio.gather(*(context.runner.run(end, swept=True) for end in (good, bad)))
    if not bisector.metric:
        await check_ends(context, [pair])
    symptom = await symptom_of(context, pair, bisector.metric)
    base, other = (result.chain.tasks[0].spec.lock for result in ran)
    named = set(map(package_of, {*recipes[0].requirements} ^ {*recipes[1].requirements}))
    swap = LockSwap(context.locks, recipes[0], base, other, named)
    if not swap.differences:
        raise NoAnswer("the two files give the same environment.")
    mixes = MixedEnvironments(context, swap, good, bad)

    async def matters(changes: frozenset[str]) -> bool:
        return bool(changes) and bool(await symptom.shows(mixes.taking(changes)))

    async def moved(changes: frozenset[str]) -> frozenset[str]:
        return frozenset(await swap.moved(changes))

    left = swap.differences
    while await matters(frozenset(left)):
        with context.progress.searching("freeze", f"{len(left)} packages differ"):
            # conda's packages have an order of their own, in which a library precedes its users.
            blamed = symptom.suspects(bad, [name for name in left if not is_conda(name)])
            culprits = await isolate(left, matters, moved, is_conda, guesses=[[n] for n in blamed])
        for name in culprits:
            known = len(bisector.boundaries)
            await bisector.follow(await mixes.line(name, culprits))
            others = {n: [swap.other.packages.get(n, ABSENT)] for n in culprits if n != name}
            for boundary in bisector.boundaries[known:]:
                boundary.finding.requires.update(others)
        # What forces a culprit along would only lead back to it.
        left = [name for name in left if name not in culprits]
        if set(culprits) & await moved(frozenset(left)):
            break


async def _resolvable(context: SearchContext, recipes: list[Recipe]) -> list[Recipe]:
    """Both recipes, loosened alike as far as it takes to lock them."""
    # pip lets an environment's pins conflict. Then no mix of the two can be held to more.
    exact = [replace(recipe, exact=True) for recipe in recipes]
    choices = [recipes, exact]
    if not context.job.as_of and recipes[0].as_of != "now":
        # What the files leave open may need a release that came after all their pins.
        choices += [[replace(recipe, as_of="now") for recipe in pair] for pair in choices]
    with suppress(InfrastructureError):
        for pair in choices:
            with suppress(Unresolvable):
                for recipe in pair:
                    await context.locks.lock(recipe)
                return pair
    return exact


@dataclass(frozen=True)
class MixedEnvironments:
    """Cells whose environment is the good file's with some changes."""

    context: SearchContext
    swap: LockSwap
    good: Cell
    bad: Cell

    def taking(self, packages: frozenset[str]) -> Cell:
        """The cell that has these packages as the bad file does."""
        return self._cell({name: self.swap.other.packages.get(name) for name in sorted(packages)})

    async def line(self, name: str, culprits: Sequence[str]) -> AxisLine:
        """The line through one culprit's releases, with the others as the bad file has them."""
        ends = [lock.packages.get(name, ABSENT) for lock in (self.swap.base, self.swap.other)]
        values, locks, pre = ends, self.context.locks, self.context.job.pre
        locked: dict[str, str] = {}
        if is_conda(name) and ABSENT not in ends:
            locked = dict(zip(map(str, as_compared(name, *ends)), ends, strict=True))
            values = await locks.in_thread(lambda: _conda_values(self.context, name, locked))
        elif ABSENT not in ends and not any(map(is_url, ends)):
            releases = await locks.in_thread(lambda: locks.index.releases(name))
            low, high = sorted(map(Version, ends))
            usual = (v for v, r in releases.items() if pre or not (v.is_prerelease or r.is_yanked))
            values = sorted([*ends, *(str(v) for v in usual if low < v < high)], key=Version)
        held = {other: self.swap.other.packages.get(other) for other in culprits}
        return AxisLine(
            axis=name,
            values=values,
            cell_at=lambda value: self._cell(
                held | {name: None if value == ABSENT else locked.get(value, value)}
            ),
            pin=lambda value: f"without {name}" if value == ABSENT else pin(name, value),
            fresh=frozenset([self.good.target]),
            start=[0, len(values) - 1],
            packages=frozenset([name]),
        )

    def _cell(self, versions: dict[str, str | None]) -> Cell:
        base, other = self.swap.base.packages, self.swap.other.packages
        changes = {name: v for name, v in sorted(versions.items()) if v != base.get(name)}
        if not changes:
            return self.good
        if changes == {name: other.get(name) for name in self.swap.differences}:
            return self.bad
        axes = tuple((name, version or ABSENT) for name, version in changes.items())
        recipe = self.swap.setting(changes)
        return Cell(self.good.target, axes if len(axes) < 4 else (), ((self.good.target, recipe),))


def _conda_values(context: SearchContext, package: str, ends: dict[str, str]) -> list[str]:
    """The labels of two locked builds in order, with the releases between them."""
    channels = context.locks.index.conda
    builds = {label: b for label, value in ends.items() if (b := channels.find(package, value))}
    first, last = sorted(ends, key=lambda label: builds[label].order)
    releases = channels.releases(package)
    listed = list(releases)
    low, high = (listed.index(builds[label].version) for label in (first, last))
    between = (
        v for v in listed[low + 1 : high] if context.job.pre or not releases[v].is_prerelease
    )
    # Ends that are configured differently may differ by that, and not by their versions.
    plain = [listed[low], *between, listed[high]] if low < high else []
    return list(dict.fromkeys([first, *plain, last]))


def _date_of(context: SearchContext, ends: FileEnds) -> str:
    """One date for whatever the files leave out, so that it cannot differ between them.

    It is that of the newest pin. But a range in which the files differ, or one in a conda file,
    gets its newest release, as it would in an install.
    """
    both = [{*end.requirements, *end.constraints} for end in (ends.good, ends.bad)]
    good, bad = (set(filterfalse(is_conda, lines)) for lines in both)
    specs = [CondaSpec.parse(line) for line in filter(is_conda, both[0] | both[1])]
    differing = list(map(Requirement, good ^ bad))
    limited = {requirement.name for requirement in differing if requirement.specifier}
    ranges = [requirement for requirement in differing if requirement.name in limited]
    for end in (ends.good, ends.bad):
        ranges += map(Requirement, filterfalse(is_conda, end.requirements if end.is_conda else ()))
    pins = [r for r in map(Requirement, good | bad) if pinned_version(r)]
    if not (pins or any(spec.pinned for spec in specs)):
        return "now"
    python = context.locks.python_version(next(iter(context.planner.layouts.pythons.values())))
    dating = (spec for spec in specs if spec.pinned or spec.name not in ("python", "pip"))
    times = (build.time for spec in dating for build in context.locks.index.conda.matching(spec))
    dates = [time + SETTLING for time in times if time != UNDATED]
    for requirement in {r for r in (*pins, *ranges) if not r.url}:
        releases = context.locks.index.releases(requirement.name)
        pinned = pinned_version(requirement)
        fitting = [Version(pinned)] if pinned else requirement.specifier.filter(releases)
        files = (releases[v].file_for(python) for v in fitting if v in releases)
        dates += [file.upload_time + SETTLING for file in files if file and file.upload_time]
    return max(dates).isoformat() if dates and max(dates) < context.locks.now else "now"
