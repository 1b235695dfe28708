"""Gives any cell its result. A sweep, a search and a lock swap differ only in their cells."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from matrix.lab.budget import OutOfTime
from matrix.lab.locks import Locks
from matrix.lab.outside import OutsideChanges
from matrix.lab.planner import Planner, compares
from matrix.lab.rig import Rig
from matrix.plan.cells import Cell, Origin, pioneers_first
from matrix.plan.keys import Chain, Work
from matrix.records import Result
from matrix.releases.axis import Axis
from matrix.spec import steps
from matrix.spec.job import Job, Kind
from matrix.spec.patterns import matches
from matrix.verdicts.status import Status

CELLS_AT_ONCE, CELLS_FOR_EACH_CORE = 256, 8


@dataclass(kw_only=True)
class Lab(Rig):
    job: Job
    axes: dict[str, Axis]
    planner: Planner
    swept: Sequence[Cell] = ()
    _refreshed: int = 0

    @property
    def locks(self) -> Locks:
        return self.planner.locks

    @cached_property
    def outside(self) -> OutsideChanges:
        return OutsideChanges(self, self.refresh)

    async def sweep(self, cells: Sequence[Cell]) -> None:
        """Under a budget the newest go first, and those that it does not reach have no result."""
        self.swept = cells
        self.progress.cells(0, len(cells))
        done = count(1)

        async def take(cell: Cell) -> None:
            with suppress(OutOfTime):
                await self.ensure(cell, Origin.SWEEP)
            self.progress.cells(next(done), len(cells))

        order = sorted(cells, key=self._age) if self.budget else pioneers_first(self.job, cells)
        await self._for_each(order, take)

    def swept_results(self) -> list[Result]:
        results = filter(None, map(self.results.get, dict.fromkeys(self.swept)))
        return [result for result in results if result.origin is Origin.SWEEP]

    @property
    def left(self) -> int:
        """How many cells of the sweep the budget did not reach."""
        return len(set(self.swept)) - len(self.swept_results())

    async def recall(self, cell: Cell, origin: Origin) -> bool:
        """Take up the cell if stored attempts already give its result."""
        if self.attempts.rerun or not self.planner.is_familiar(cell):
            return False
        if known := self.history.result(cell, await self.chain(cell), origin):
            self._record(cell, origin)
        return known is not None

    async def refresh(self) -> None:
        """Bring every result up to date with the attempts made for other cells since."""
        if self._refreshed != (attempts := self.history.added):
            await self._for_each(list(self.results), lambda cell: self.ensure(cell, Origin.SEARCH))
            self._refreshed = attempts

    async def chain(self, cell: Cell) -> Chain:
        if cell not in self.chains:
            self.chains[cell] = await self.planner.chain(cell, await self._baseline(cell))
        return self.chains[cell]

    async def _for_each(
        self, cells: Sequence[Cell], do: Callable[[Cell], Awaitable[object]]
    ) -> None:
        waiting = iter(cells)

        async def work() -> None:
            for cell in waiting:
                await do(cell)

        width = max(CELLS_AT_ONCE, CELLS_FOR_EACH_CORE * self.queue.cores)
        await asyncio.gather(*(work() for _ in range(self.budget.width if self.budget else width)))

    def _age(self, cell: Cell) -> int:
        """How many swept values are newer than the cell's, over all axes that have an order."""
        return sum(
            self.axes[name].swept[::-1].index(value)
            for name, value in cell.axes
            if self.axes[name].spec.kind is not Kind.PARAMETER
        )

    async def _baseline(self, cell: Cell) -> Work | None:
        """For a model that comes with no reference, the oldest passing cell's last stage."""
        root = self.planner.chains[cell.target][0]
        step = root.step and steps.declaration(root.step)
        if not step or "reference" not in step.options or step.makes_reference:
            return None
        if root.options.get("reference") or not any(map(compares, self.job.chain(cell.target))):
            return None
        # A script may build another model in another environment; a file is the same in all.
        is_built = str(root.options.get("model")).endswith(".py")
        same_model = {n: cell.values[n] for n in root.axes if is_built or root.mentions(n)}
        for other in self.swept:
            if compares(self.job.stages[other.target]) and self.job.chain(other.target)[0] is root:
                if (candidate := other.at(same_model)) == cell:
                    return None
                origin = Origin.SWEEP if candidate == other else Origin.SEARCH
                result = self.results.get(candidate) or await self.ensure(candidate, origin)
                if result.status is Status.PASS:
                    return self.chains[candidate].works[-1]
        return None

    def _expected(self, result: Result) -> str | None:
        for entry in self.job.expects:
            if result.status.is_evidence and matches(entry, result.cell.values):
                texts = (result.fault.signature, result.fault.message) if result.fault else ()
                # An entry with a signature alone does not say where the failure is due.
                is_due = not texts and entry.axes
                if is_due or any(re.search(entry.signature, text) for text in texts):
                    return entry.reason or "expected"
        return None
