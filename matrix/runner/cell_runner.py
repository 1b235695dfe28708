"""Gives any cell its result. A sweep, a search and a reduction differ only in their cells."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from contextlib import nullcontext, suppress
from dataclasses import replace

from matrix.executor.task import Chain
from matrix.failures.judge import untested_fault
from matrix.failures.status import Status
from matrix.records import Cell, Origin, Result
from matrix.runner.attempts import AttemptRunner, OutOfTime
from matrix.runner.history import Trial

LOST_OUTPUT = "the output of an earlier stage was lost, and making it again failed."


class CellRunner:
    """Runs cells as often as it is asked, reusing stored attempts, and records their results.

    `fresh` names the stages that each trial of a cell must execute for itself. The others may be
    shared between its trials.
    """

    def __init__(
        self,
        attempts: AttemptRunner,
        plan: Callable[[Cell], Awaitable[Chain]],
        *,
        may_be_stored: Callable[[Cell], bool] = lambda _: True,
        expected: Callable[[Result], str | None] = lambda _: None,
        judges_repeats: bool = True,
    ) -> None:
        """`may_be_stored` saves planning in vain. `expected` tells why a failure is known.

        Without `judges_repeats`, as for timing, trials and repeats leave the judges out.
        """
        self._judges_repeats = judges_repeats
        self.results: dict[Cell, Result] = {}
        """The latest result of each cell that this run has met."""
        self._attempts, self._history = attempts, attempts.history
        self._plan, self._may_be_stored, self._expected = plan, may_be_stored, expected
        self._chains: dict[Cell, Chain] = {}
        self._taken: defaultdict[object, set[str]] = defaultdict(set)

    async def plan(self, cell: Cell) -> Chain:
        """The cell's tasks, with their locks resolved. Only what gives a reference is executed."""
        if cell not in self._chains:
            self._chains[cell] = await self._plan(cell)
        return self._chains[cell]

    async def run(
        self, cell: Cell, fresh: frozenset[str] | None = None, *, swept: bool = False
    ) -> Result:
        """The cell's result, executing only the stages that have no attempt yet.

        Give `fresh` if it is to be evidence: a limit that was hit in a crowd is then tried alone.
        """
        chain = await self.plan(cell)
        known = self._history.result(cell, chain, Origin.SEARCH)
        # A flaky stage has passed too, and must not hide what the stages after it do.
        is_cut_short = known and known.status is Status.FLAKY and known.stage != cell.target
        if self._attempts.rerun or not known or is_cut_short:
            # What the run has already taken up stands, however late it is.
            # If an outside change has outdated it, it must be made good, or it would be an error.
            is_outdated = cell in self.results and not known
            with suppress(OutOfTime) if cell in self.results else nullcontext():
                await self._attempts.walk(
                    chain, fresh=(), taken=set(), alone=False, despite_budget=is_outdated
                )
        self._record(cell, swept=swept)
        if fresh is not None:
            limits = [t.attempt for t in self.trials(cell, fresh) if t.attempt.status.is_limit]
            if limits and not any(attempt.alone for attempt in limits):
                await self.repeat(cell, fresh)
        return self.results[cell]

    async def lookup(self, cell: Cell) -> Result | None:
        """The cell's result if stored attempts already give it."""
        if self._attempts.rerun or not self._may_be_stored(cell):
            return None
        is_known = self._history.result(cell, await self.plan(cell), Origin.SEARCH)
        return self._record(cell) if is_known else None

    async def repeat(self, cell: Cell, fresh: frozenset[str], *, execute: bool = False) -> bool:
        """Give a cell that has been run one more trial. Returns whether that worked.

        A stored attempt that no trial has used may serve, unless `execute` is given.
        """
        chain, before = self._repeated(cell), self.trials(cell, fresh)
        taken = self._taken[cell, fresh]
        taken.update(uid for trial in before for uid in trial.own)
        if execute:
            taken = {attempt.uid for task in chain.tasks for attempt in self._history.of(task.key)}
        alone = any(trial.attempt.status.is_limit for trial in before)
        await self._attempts.walk(chain, fresh=fresh, taken=taken, alone=alone)
        self._record(cell)
        return self.trials(cell, fresh) != before

    def trials(self, cell: Cell, fresh: Collection[str]) -> list[Trial]:
        """The independent trials of a cell that has been run, oldest first."""
        return self._history.trials(self._repeated(cell), fresh)

    def _repeated(self, cell: Cell) -> Chain:
        chain = self._chains[cell]
        return chain if self._judges_repeats else chain.without_judges()

    def _record(self, cell: Cell, *, swept: bool = False) -> Result:
        known, chain = self.results.get(cell), self._chains[cell]
        origin = Origin.PROBE if cell.overrides or cell.candidate else Origin.SEARCH
        origin = Origin.SWEEP if swept else known.origin if known else origin
        result = self._history.result(cell, chain, origin) or Result(
            cell=cell,
            origin=origin,
            status=Status.ERROR,
            stage=cell.target,
            fault=untested_fault(LOST_OUTPUT),
            attempts={},
            chain=chain,
        )
        if reason := self._expected(result):
            result = replace(result, expected=reason)
        if result != known:
            self.results[cell] = result
            self._attempts.store.save_result(result)
        return result
