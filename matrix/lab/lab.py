"""Gives any cell its result. A sweep, a search and a lock swap differ only in their cells."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import count

from matrix.db.store import Store
from matrix.lab.attempts import Attempts
from matrix.lab.budget import Budget, OutOfTime
from matrix.lab.history import History, Trial
from matrix.lab.planner import Planner, compares
from matrix.plan.cells import Cell, Origin, pioneers_first
from matrix.plan.keys import Chain, Work
from matrix.records import Result
from matrix.releases.axis import Axis
from matrix.report.progress import Progress
from matrix.spec import steps
from matrix.spec.job import Job, Kind
from matrix.spec.patterns import matches
from matrix.verdicts.judge import obstacle
from matrix.verdicts.status import Status

CELLS_AT_ONCE, CELLS_FOR_EACH_CORE = 256, 8


@dataclass(kw_only=True)
class Lab:
    job: Job
    axes: dict[str, Axis]
    planner: Planner
    attempts: Attempts
    history: History
    store: Store
    progress: Progress
    alone: bool
    """Whether every attempt has the machine to itself."""
    budget: Budget | None = None
    swept: Sequence[Cell] = ()
    results: dict[Cell, Result] = field(default_factory=dict)
    chains: dict[Cell, Chain] = field(default_factory=dict)
    _refreshed: int = 0
    _taken: defaultdict[object, set[str]] = field(default_factory=lambda: defaultdict(set))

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

    async def ensure(self, cell: Cell, origin: Origin) -> Result:
        """The cell's result, running only what has no attempt yet."""
        chain = await self.chain(cell)
        known = self.history.result(cell, chain, origin)
        # A flaky stage has passed too, and must not hide what the stages after it do.
        is_cut_short = known and known.status is Status.FLAKY and known.stage != cell.target
        if self.attempts.rerun or not known or is_cut_short:
            # What the run has already taken up stands, however late it is.
            with suppress(OutOfTime) if cell in self.results else nullcontext():
                await self._walk(chain, fresh=(), taken=set(), alone=self.alone)
        return self._record(cell, origin)

    async def recall(self, cell: Cell, origin: Origin) -> bool:
        """Take up the cell if stored attempts already give its result."""
        if self.attempts.rerun or not self.planner.is_familiar(cell):
            return False
        if known := self.history.result(cell, await self.chain(cell), origin):
            self._record(cell, origin)
        return known is not None

    async def repeat(self, cell: Cell, fresh: frozenset[str]) -> bool:
        """Run the `fresh` stages once more. Returns whether that gave a further trial."""
        chain, before = self.chains[cell], self.trials(cell, fresh)
        taken = self._taken[cell, fresh]
        taken.update(uid for trial in before for uid in trial.own)
        alone = self.alone or any(trial.attempt.status.is_limit for trial in before)
        await self._walk(chain, fresh=fresh, taken=taken, alone=alone)
        self._record(cell, self.results[cell].origin)
        return self.trials(cell, fresh) != before

    async def observe(self, cell: Cell, fresh: frozenset[str], origin: Origin) -> None:
        """`ensure`, for evidence: a limit that was hit in a crowd is first tried alone."""
        await self.ensure(cell, origin)
        limits = [t.attempt for t in self.trials(cell, fresh) if t.attempt.status.is_limit]
        if limits and not any(attempt.alone for attempt in limits):
            await self.repeat(cell, fresh)

    def trials(self, cell: Cell, fresh: Collection[str]) -> list[Trial]:
        return self.history.trials(self.chains[cell], fresh)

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

        width = max(CELLS_AT_ONCE, CELLS_FOR_EACH_CORE * self.planner.queue.cores)
        await asyncio.gather(*(work() for _ in range(self.budget.width if self.budget else width)))

    async def _walk(
        self, chain: Chain, *, fresh: Collection[str], taken: set[str], alone: bool
    ) -> None:
        async with self.budget.turn() if self.budget else nullcontext():
            await self.attempts.walk(chain, fresh=fresh, taken=taken, alone=alone)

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

    def _record(self, cell: Cell, origin: Origin) -> Result:
        known = self.results.get(cell)
        if known and origin is not Origin.SWEEP:
            origin = known.origin
        result = self.history.result(cell, self.chains[cell], origin)
        if result is None:
            lost = obstacle("the output of an earlier stage was lost, and making it again failed.")
            result = Result(
                cell=cell,
                origin=origin,
                status=Status.ERROR,
                stage=cell.target,
                fault=lost,
                attempts={},
            )
        result = replace(result, expected=self._expected(result))
        if result != known:
            self.results[cell] = result
            self.store.save_result(result, self.chains[cell])
        return result

    def _expected(self, result: Result) -> str | None:
        for entry in self.job.expects:
            if result.status.is_evidence and matches(entry, result.cell.values):
                texts = (result.fault.signature, result.fault.message) if result.fault else ()
                if not texts or any(re.search(entry.signature, text) for text in texts):
                    return entry.reason or "expected"
        return None
