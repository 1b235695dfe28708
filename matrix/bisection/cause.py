"""Turns boundaries into findings: which other values they require, and which packages cause them.

The cause is the lock differences that flip the result. Its search works from the bad side, so what
must be put back is also the pin that the user needs.
"""

import asyncio
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from itertools import starmap

from packaging.requirements import Requirement

from matrix.bisection.algorithms.delta_debugging import MAX_GUESSES, isolate, minimise
from matrix.bisection.context import SearchContext
from matrix.bisection.line import Boundary, pin_text
from matrix.envs.conda_specs import CONDA_PYTHON, as_compared, is_conda, package_of, without_build
from matrix.envs.lock import Lock, Recipe, is_url, pin
from matrix.errors import InfrastructureError, Unresolvable
from matrix.failures.status import Status
from matrix.formatting import short
from matrix.records import Cell, Difference, Finding, FindingKind
from matrix.runner.cells import is_excluded
from matrix.runner.locks import LockResolver

PYTHON = "python"
StagePackage = tuple[str, str]
"""A stage and a package."""


def versions(lock: Lock) -> dict[str, str]:
    """The version of each package in a lock. The interpreter counts as the package `python`."""
    return {PYTHON: lock.python, **lock.packages}


@dataclass(frozen=True)
class LockSwap:
    """Makes recipes between two locks: `base`, with some packages taken from `other`."""

    locks: LockResolver
    recipe: Recipe
    base: Lock
    other: Lock
    named: Collection[str] = ()
    """The packages that the two sides ask for differently."""

    @cached_property
    def differences(self) -> list[str]:
        """The packages whose versions differ between the two locks, the likeliest cause first."""
        return sorted(_differing(self.base, self.other), key=self._rank)

    def _rank(self, name: str) -> tuple[bool, bool, int]:
        """conda's packages often force each other along, and then the first is named as the cause.

        That must be libopenblas, and not the libblas that is rebuilt to hold a link to it.
        """
        if not is_conda(name):
            return False, False, 0
        values = [lock.packages[name] for lock in (self.base, self.other) if name in lock.packages]
        build = self.locks.index.conda.find(name, values[0])
        is_rebuild = len(values) > len(set(map(without_build, values)))
        return name not in self.named, is_rebuild, -((build and build.size) or 0)

    def taking(self, packages: Collection[str]) -> Recipe:
        """The base with these packages as the other side has them, and all else free to follow."""
        return self.setting({name: versions(self.other).get(name) for name in packages})

    def setting(self, changes: dict[str, str | None]) -> Recipe:
        """The base with these versions. None removes a package."""
        wanted = [self._loosened(line, changes) for line in self.recipe.requirements]
        pins = [pin(name, v) for name, v in changes.items() if v and name != PYTHON]
        latest = max(datetime.fromisoformat(lock.as_of) for lock in (self.base, self.other))
        return replace(
            self.recipe,
            python=changes.get(PYTHON) or self.base.python,
            requirements=tuple(sorted({*filter(None, wanted), *pins})),
            constraints=tuple(c for c in self.recipe.constraints if self._stays(c, changes)),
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
        wanted = (changes.get(limit.name), self.other.packages.get(limit.name))
        return all(limit.specifier.contains(v, prereleases=True) for v in wanted if v)

    def _loosened(self, line: str, changes: dict[str, str | None]) -> str | None:
        """A requirement on which the sides differ keeps its name and extras, not its version."""
        if is_conda(line):
            name = package_of(line)
            if name in changes and changes[name] is None:
                return None
            return name if name in changes or name in self.differences else line
        requirement = Requirement(line)
        built = (name for name, version in self.base.packages.items() if version == requirement.url)
        name = next(built, requirement.name)
        if name in changes and changes[name] is None:
            return None
        is_release = not is_url(self.base.packages.get(name, ""))
        if name in changes or (name in self.differences and is_release):
            marker = f"; {requirement.marker}" if requirement.marker else ""
            return f"{name}[{','.join(sorted(requirement.extras))}]{marker}"
        return line


def _differing(first: Lock, second: Lock) -> list[str]:
    one, other = versions(first), versions(second)
    # Another Python is one difference, though conda's lock has it as a package too.
    names = {*one, *other} - {CONDA_PYTHON if first.python != second.python else ""}
    return [name for name in sorted(names) if one.get(name) != other.get(name)]


@dataclass(frozen=True)
class CauseSearch:
    """Finds the fewest differences between a boundary's two locks that flip its result."""

    boundary: Boundary
    swaps: dict[str, LockSwap]
    firmly: bool = False

    @classmethod
    def of(cls, context: SearchContext, boundary: Boundary) -> "CauseSearch":
        """The search over each stage whose lock differs between the two sides."""
        bad, good = (
            {task.stage: task.spec.lock for task in context.runner.results[cell].chain.tasks}
            for cell in (boundary.bad, boundary.good)
        )
        stages = (s for s in context.job.chain(boundary.bad.target) if s.name in bad.keys() & good)
        recipes = {stage.name: context.planner.recipe(stage, boundary.bad) for stage in stages}
        swaps = {s: LockSwap(context.locks, r, bad[s], good[s]) for s, r in recipes.items()}
        return cls(boundary, {stage: swap for stage, swap in swaps.items() if swap.differences})

    async def culprits(self) -> list[StagePackage]:
        """The cause: first the packages, swapped in all stages at once; then the stages."""
        packages = list(dict.fromkeys(name for _, name in self._changes()))
        packages.sort(key=lambda name: name not in self._own())
        if not packages:
            return []
        # Removing what a new release needs breaks it in another way, which misleads halving.
        kept = [p for p in packages if any(p in versions(s.other) for s in self.swaps.values())]
        own, others = frozenset(self._own()), set(kept) - self._own()
        named = self.boundary.symptom.suspects(self.boundary.bad, sorted(others))

        async def flips(some: Collection[str]) -> bool:
            return await self._flips(self._changes(some))

        # The usual culprit is the axis's own package, or else one that the traceback names.
        # Then only what it moves is left to try.
        for guess in filter(None, [own, *(frozenset([name]) for name in named)][:MAX_GUESSES]):
            if await flips(guess):
                reach = guess | await self._moved(guess)
                suspects, guesses = [package for package in packages if package in reach], [guess]
                break
        else:
            suspects, guesses = kept if kept and await flips(kept) else packages, []
        screen = partial(self._screen, set(kept))
        found = await isolate(
            suspects, flips, self._moved, is_conda, guesses=guesses, screen=screen
        )
        changes = await minimise(self._changes(found), self._flips)
        return changes if await replace(self, firmly=True)._flips(changes) else []

    async def notes(self, changes: Collection[StagePackage]) -> list[str]:
        """Which other conda packages were swapped along with the cause, and so may share in it."""
        names = frozenset(name for _, name in changes)
        along = (
            sorted(filter(is_conda, await self._moved(names) - names))
            if any(map(is_conda, names))
            else []
        )
        listed = ", ".join(along[:6]) + f" and {len(along) - 6} more" * (len(along) > 6)
        return [f"it cannot be swapped without {listed}, which may share in the cause"] * bool(
            along
        )

    async def pins(self, changes: Collection[StagePackage]) -> list[str]:
        """The pins that make the bad side pass, unless the axis's own package is a culprit."""
        boundary = self.boundary
        if not boundary.good_passes or any(package in self._own() for _, package in changes):
            return []
        moved: dict[str, str | None] = {}
        for stage, packages in _by_stage(changes).items():
            moved |= await self.swaps[stage].moved(packages)
        pins = [pin(name, version) for name, version in moved.items() if version and name != PYTHON]
        stays = self._own() and self._own().isdisjoint(moved)
        value = boundary.bad.values.get(boundary.line.axis)
        own = [boundary.line.pin(value)] if pins and stays and value else []
        return [" ".join([*own, *pins])] if pins else []

    def _changes(self, packages: Collection[str] | None = None) -> list[StagePackage]:
        return [
            (stage, package)
            for stage, swap in self.swaps.items()
            for package in swap.differences
            if packages is None or package in packages
        ]

    def _own(self) -> set[str]:
        """The differing packages that the axis sets itself. A commit's goes by its built name."""
        commit = self.boundary.bad.values.get(self.boundary.line.axis, "\0")
        return {
            package
            for stage, package in self._changes()
            for version in [versions(self.swaps[stage].base).get(package, "")]
            if package in self.boundary.line.packages
            or (is_url(version) and f"@{commit}" in version)
        }

    async def _moved(self, packages: frozenset[str]) -> frozenset[str]:
        chosen = _by_stage(self._changes(packages))
        return frozenset([name for s in chosen for name in await self.swaps[s].moved(chosen[s])])

    async def _screen(self, kept: set[str], options: list[frozenset[str]]) -> set[frozenset[str]]:
        """The options that may flip the result. Most are innocent, which one probe of all shows.

        Those that remove a package are probed apart: they often bring another failure, which
        says nothing. Each is then probed alone, side by side.
        """

        async def left(group: list[frozenset[str]]) -> list[frozenset[str]]:
            if len(group) < 2:
                return group
            shown = await self._shows(self._changes(frozenset().union(*group)))
            if shown is None:
                await asyncio.gather(*(self._flips(self._changes(option)) for option in group))
            return [] if shown else group

        groups = ([o for o in options if (o <= kept) == is_kept] for is_kept in (True, False))
        return {option for group in await asyncio.gather(*map(left, groups)) for option in group}

    async def _flips(self, changes: Collection[StagePackage]) -> bool:
        return await self._shows(changes) is False

    async def _shows(self, changes: Collection[StagePackage]) -> bool | None:
        symptom = await self.boundary.symptom.beside(cell := self._cell(changes), self.boundary.bad)
        return await symptom.shows(cell, firmly=self.firmly)

    def _cell(self, changes: Collection[StagePackage]) -> Cell:
        if len(changes) == len(self._changes()):
            return self.boundary.good
        # A stage is told its axis's value, which must go on naming the release that it has.
        takes_value = self._own() and set(self._changes(self._own())) <= set(changes)
        chosen = _by_stage(changes)
        side = self.boundary.good if takes_value else self.boundary.bad
        overrides = dict(side.overrides) | {
            stage: swap.taking(chosen[stage]) if stage in chosen else swap.recipe
            for stage, swap in self.swaps.items()
        }
        return replace(side, overrides=tuple(overrides.items()))


def _by_stage(changes: Collection[StagePackage]) -> dict[str, list[str]]:
    stages = dict.fromkeys(stage for stage, _ in changes)
    return {stage: sorted(package for s, package in changes if s == stage) for stage in stages}


def grouped(boundaries: Iterable[Boundary]) -> list[list[Boundary]]:
    """Group the boundaries that differ only in other axes or the target, and so are one finding."""
    groups: dict[object, list[Boundary]] = {}
    # A failing stage that one target sees as a break, another may see as a change.
    for boundary in sorted(boundaries, key=lambda b: b.finding.kind is FindingKind.CHANGE):
        found = boundary.finding
        fault = found.attempt and found.attempt.fault
        what = (fault and fault.signature) or (found.metric and found.metric.direction)
        key = (found.axis, found.before, found.after, found.stage, what)
        groups.setdefault(key, []).append(boundary)
    return list(groups.values())


async def make_finding(context: SearchContext, boundaries: Sequence[Boundary]) -> Finding:
    """The finding of a group of boundaries, with what it requires and what caused it."""
    first = boundaries[0]
    with context.progress.searching(first.line.axis, f"why {short(first.finding.after)} differs"):
        caused, required = await asyncio.gather(
            _with_cause(context, first), _with_requires(context, boundaries)
        )
    others = required.works[len(first.finding.works) :]
    return replace(caused, requires=required.requires, works=[*caused.works, *others])


async def _with_requires(context: SearchContext, boundaries: Sequence[Boundary]) -> Finding:
    """Add the axes that the finding requires: those with a value at which it does not hold."""
    boundary, finding = boundaries[0], boundaries[0].finding
    requires, works = dict(finding.requires), list(finding.works)
    for name in context.job.axes_of(finding.stage):
        if name == finding.axis or name not in boundary.bad.values:
            continue
        axis = context.axes[name]
        holds: dict[str, bool | None] = {other.bad.values[name]: True for other in boundaries}
        pairs = {
            value: cells
            for value in axis.swept
            for cells in [boundary.sides_at({name: value})]
            if value not in holds and not any(is_excluded(context.job, cell) for cell in cells)
        }
        answers = await asyncio.gather(*starmap(boundary.symptom.tells_apart, pairs.values()))
        holds.update(zip(pairs, answers, strict=True))
        if free := [value for value in pairs if holds[value] is False]:
            requires[name] = sorted(filter(holds.get, holds), key=axis.position.__getitem__)
            passing = [value for value in free if not context.runner.results[pairs[value][1]].fault]
            works += [pin_text(context, name, value) for value in passing[-1:]]
    return replace(finding, requires=requires, works=works)


async def _with_cause(context: SearchContext, boundary: Boundary) -> Finding:
    search, finding = CauseSearch.of(context, boundary), boundary.finding
    # A swap may have passed by luck, which its confirmation then shows.
    if not (changes := await search.culprits() or await replace(search, firmly=True).culprits()):
        return finding
    probes = (result for cell, result in context.runner.results.items() if cell.overrides)
    if len({name for _, name in changes}) > 1 and any(r.status is Status.ERROR for r in probes):
        # A swap that could not be tested may have cleared some of them.
        note = "its cause is not known, since not every swap of packages could be tested"
        return replace(finding, notes=[*finding.notes, note])
    locks = {s: (swap.other, swap.base) for s, swap in search.swaps.items()}
    step = 1 if finding.cells[0] == boundary.good else -1
    cause = [
        Difference(stage, package, *as_compared(package, *sides))
        for stage, package in changes
        for sides in [[versions(lock).get(package) for lock in locks[stage][::step]]]
    ]
    works, notes = await search.pins(changes), await search.notes(changes)
    return replace(
        finding, cause=cause, works=works + finding.works, notes=[*finding.notes, *notes]
    )
