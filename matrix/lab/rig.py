"""Runs the chains of cells as often as is asked, and records their results. It knows no job."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace

from matrix.db.store import Store
from matrix.lab.attempts import Attempts
from matrix.lab.budget import Budget, OutOfTime
from matrix.lab.history import History, Trial
from matrix.plan.cells import Cell, Origin
from matrix.plan.keys import Chain
from matrix.progress import Progress
from matrix.records import Result
from matrix.scheduler.queue import Queue
from matrix.verdicts.judge import obstacle
from matrix.verdicts.status import Status


@dataclass(kw_only=True)
class Rig:
    attempts: Attempts
    alone: bool = False
    """Whether every attempt has the machine to itself."""
    budget: Budget | None = None
    results: dict[Cell, Result] = field(default_factory=dict)
    chains: dict[Cell, Chain] = field(default_factory=dict)
    _taken: defaultdict[object, set[str]] = field(default_factory=lambda: defaultdict(set))

    @property
    def history(self) -> History:
        return self.attempts.history

    @property
    def store(self) -> Store:
        return self.attempts.store

    @property
    def queue(self) -> Queue:
        return self.attempts.queue

    @property
    def progress(self) -> Progress:
        return self.attempts.progress

    async def chain(self, cell: Cell) -> Chain:
        return self.chains[cell]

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

    async def repeat(self, cell: Cell, fresh: frozenset[str]) -> bool:
        """Run the `fresh` stages once more. Returns whether that gave a further trial."""
        chain, before = self.chains[cell], self.trials(cell, fresh)
        taken = self._taken[cell, fresh]
        taken.update(uid for trial in before for uid in trial.own)
        alone = self.alone or any(trial.attempt.status.is_limit for trial in before)
        await self._walk(chain, fresh=fresh, taken=taken, alone=alone)
        self._record(cell, self.results[cell].origin)
        return self.trials(cell, fresh) != before

    async def run_again(self, cell: Cell, fresh: frozenset[str]) -> None:
        """Execute the `fresh` stages now, whatever is stored. `repeat` may reuse some of them."""
        chain = self.chains[cell]
        known = [attempt for work in chain.works for attempt in self.history.of(work.key)]
        alone = self.alone or any(attempt.status.is_limit for attempt in known)
        await self._walk(chain, fresh=fresh, taken={a.uid for a in known}, alone=alone)
        self._record(cell, self.results[cell].origin)

    async def observe(self, cell: Cell, fresh: frozenset[str], origin: Origin) -> None:
        """`ensure`, for evidence: a limit that was hit in a crowd is first tried alone."""
        await self.ensure(cell, origin)
        limits = [t.attempt for t in self.trials(cell, fresh) if t.attempt.status.is_limit]
        if limits and not any(attempt.alone for attempt in limits):
            await self.repeat(cell, fresh)

    def trials(self, cell: Cell, fresh: Collection[str]) -> list[Trial]:
        return self.history.trials(self.chains[cell], fresh)

    async def _walk(
        self, chain: Chain, *, fresh: Collection[str], taken: set[str], alone: bool
    ) -> None:
        async with self.budget.turn() if self.budget else nullcontext():
            await self.attempts.walk(chain, fresh=fresh, taken=taken, alone=alone)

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
        if reason := self._expected(result):
            result = replace(result, expected=reason)
        if result != known:
            self.results[cell] = result
            self.store.save_result(result, self.chains[cell])
        return result

    def _expected(self, result: Result) -> str | None:
        """The reason for which its failure is known, of which only a job can have any."""
        return None
