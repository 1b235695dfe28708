"""Resolves every lock that a run and its search can ask for, and executes nothing.

A search may stop between any two neighbours on a line, and then swaps the packages in which their
locks differ. Swapping several takes each from one of the two locks, or from where it goes when it
is swapped alone. So single swaps stand for all, and only a few differences are tried in every mix.
"""

import asyncio
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations, pairwise, permutations

from matrix.bisection.builds import rebuilds_around
from matrix.bisection.cause import LockSwap
from matrix.bisection.context import SearchContext
from matrix.bisection.file_ends import MixedEnvironments, cells_of
from matrix.config.ends import FileEnds
from matrix.config.job import Stage
from matrix.envs.conda_specs import is_conda, package_of
from matrix.envs.lock import Lock, Recipe
from matrix.errors import Unresolvable
from matrix.records import Cell
from matrix.runner.cells import is_excluded, sweep
from matrix.runner.judges import has_onnx, runs_model
from matrix.runner.references import References

EVERY_MIX = 3
"""With up to this many differences between two locks, every subset of them is resolved."""
MAX_COMMITS = 8
"""A commit must be built to be resolved, so only about this many are, evenly spread."""


@dataclass(kw_only=True)
class LockSurvey:
    """Has the context's `LockResolver` resolve all that a run can need. It keeps the locks."""

    context: SearchContext
    references: References
    _lines: set[tuple[Recipe, ...]] = field(default_factory=set)

    async def of_axes(self, *, search: bool, outwards: Collection[str] = ()) -> None:
        """Resolve the swept cells and, for a `search`, the lines through them."""
        job, axes = self.context.job, self.context.axes
        swept = {name: axis.swept for name, axis in axes.items()}
        cells = sweep(job, swept)
        await asyncio.gather(*map(self._with_judges, cells))
        if not search:
            return
        if "python" in axes:  # Ends that share no Python are joined by way of any in between.
            cells = sweep(job, swept | {"python": self._values("python", outwards)})
        await asyncio.gather(
            *(
                self._line(stage, cell, name, self._values(name, outwards))
                for name in axes
                for cell in {c.at({name: swept[name][0]}) for c in cells if name in c.values}
                for stage in job.chain(cell.target)
            )
        )

    async def of_files(self, ends: FileEnds) -> None:
        """Resolve two environment files, their mixes, and the releases of each difference."""
        good, bad = await cells_of(self.context, ends)
        await asyncio.gather(*map(self._with_judges, (good, bad)))
        recipes = [cell.overrides[0][1] for cell in (good, bad)]
        base, other = await asyncio.gather(*map(self._lock, recipes))
        if not (base and other):
            return
        named = set(map(package_of, {*recipes[0].requirements} ^ {*recipes[1].requirements}))
        swap = LockSwap(self.context.locks, recipes[0], base, other, named)
        mixes = MixedEnvironments(self.context, swap, good, bad)

        async def releases(name: str) -> None:
            line = await mixes.line(name, [name])
            await self._neighbours([line.cell_at(value).overrides[0][1] for value in line.values])

        await asyncio.gather(self._swaps(swap), *map(releases, swap.differences))

    async def of_requirement(self, line: str) -> None:
        """Resolve an environment of one requirement alone, on each Python that is in use."""
        locks = self.context.locks
        for python in sorted({recipe.python for recipe in locks.begun}):
            await self._lock(Recipe(python=python, requirements=(line,), image="cpu", as_of=None))

    def _values(self, name: str, outwards: Collection[str]) -> Sequence[str]:
        axis = self.context.axes[name]
        first, last = (axis.position[axis.swept[at]] for at in (0, -1))
        values = axis.values if name in outwards else axis.values[first : last + 1]
        if axis.spec.kind == "git":
            chosen = {*values[:: len(values) // MAX_COMMITS + 1], *axis.swept}
            return sorted(chosen, key=axis.position.__getitem__)
        return values

    async def _with_judges(self, cell: Cell) -> None:
        """Resolve a cell, and each environment in which its outputs may be judged."""
        judges = self.references.tasks
        for stage in self.context.job.chain(cell.target):
            await self._lock(self.context.planner.recipe(stage, cell))
        for task in (await self.context.planner.chain(cell)).tasks:
            stage, model = self.context.job.stages[task.stage], {task.stage: task}
            if stage.name not in self.references.judged:
                continue
            with suppress(Unresolvable):
                await judges.counting(task)
                await judges.judge(task, None, judges.rules(stage, cell), with_noise=False)
            if has_onnx(task) and (stage.ancestors or runs_model(stage)):
                await judges.running("evaluator", model, None)
                for good in (None, task):
                    await judges.running("noise", model, good)

    async def _line(self, stage: Stage, cell: Cell, name: str, values: Sequence[str]) -> None:
        def recipes(values: Iterable[str]) -> tuple[Recipe, ...]:
            cells = (cell.at({name: value}) for value in values)
            kept = (cell for cell in cells if not is_excluded(self.context.job, cell))
            return tuple(dict.fromkeys(self.context.planner.recipe(stage, cell) for cell in kept))

        if not (line := recipes(values)) or line in self._lines:
            return
        self._lines.add(line)
        for package in filter(is_conda, self.context.axes[name].spec.packages):
            around = (self._with_rebuilds(recipes([value]), package, value) for value in values)
            line = recipes(value for found in await asyncio.gather(*around) for value in found)
        yanked = tuple(replace(recipe, yanked=bool(recipe.as_of)) for recipe in line)
        for view in dict.fromkeys([line, yanked]):
            await self._neighbours(await self._changing_days(view) if name == "date" else view)

    async def _with_rebuilds(self, recipe: Sequence[Recipe], package: str, value: str) -> list[str]:
        """A conda release among the other builds of it that a search may try."""
        if not (recipe and (lock := await self._lock(recipe[0])) and package in lock.packages):
            return [value]
        earlier, later = await self.context.locks.in_thread(
            lambda: rebuilds_around(self.context, lock, package)
        )
        return [*earlier, value, *later]

    async def _changing_days(self, days: Sequence[Recipe]) -> list[Recipe]:
        """The ends, and the days on either side of each change. Between equal locks is no other."""
        ends = await asyncio.gather(*(self._lock(days[at]) for at in (0, -1)))
        if len(days) <= 2 or len({lock and lock.content_digest for lock in ends}) == 1:
            return list(dict.fromkeys([days[0], days[-1]]))
        halves = (days[: len(days) // 2 + 1], days[len(days) // 2 :])
        earlier, later = await asyncio.gather(*map(self._changing_days, halves))
        return [*earlier, *later[1:]]

    async def _neighbours(self, recipes: Sequence[Recipe]) -> None:
        """Resolve a line, and the swaps between neighbours. Either may prove the bad side."""
        locks = await asyncio.gather(*map(self._lock, recipes))
        locked = [(recipe, lock) for recipe, lock in zip(recipes, locks, strict=True) if lock]
        await asyncio.gather(
            *(
                self._swaps(LockSwap(self.context.locks, recipe, base, other))
                for pair in pairwise(locked)
                for (recipe, base), (_, other) in permutations(pair)
            )
        )

    async def _swaps(self, swap: LockSwap) -> None:
        names = await self.context.locks.in_thread(lambda: swap.differences)
        sizes = range(1, len(names) + 1) if len(names) <= EVERY_MIX else [1]
        subsets = (some for size in sizes for some in combinations(names, size))
        await asyncio.gather(*(self._lock(swap.taking(some)) for some in subsets))

    async def _lock(self, recipe: Recipe) -> Lock | None:
        with suppress(Unresolvable):
            return await self.context.locks.lock(recipe)
        return None
