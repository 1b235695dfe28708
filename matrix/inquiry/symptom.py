"""Whether a cell off the searched line has a failure that was found on it."""

from dataclasses import dataclass

from matrix.inquiry.context import SearchContext
from matrix.lab.history import Trial
from matrix.plan.cells import Cell
from matrix.search.boundaries import passes_needed
from matrix.search.observations import VARYING, Failure, Outcome
from matrix.verdicts.status import Status

FIRM_PASSES = 3


def evidence(context: SearchContext, cell: Cell, fresh: frozenset[str]) -> list[Trial]:
    return [
        trial for trial in context.runner.trials(cell, fresh) if trial.attempt.status.is_evidence
    ]


def runs_with(
    context: SearchContext, cell: Cell, fresh: frozenset[str], outcome: Outcome
) -> set[int]:
    """The runs that have seen the cell end in this way."""
    return {
        trial.run
        for trial in evidence(context, cell, fresh)
        if trial.run and (trial.outcome == outcome or (outcome == VARYING and trial.outcome))
    }


@dataclass(frozen=True)
class FailureSymptom:
    context: SearchContext
    fresh: frozenset[str]
    failure: Failure
    otherwise: Outcome = None
    rate: float | None = None
    since: int = 0
    """The run that first saw the failure. What is older cannot show that a cell is free of it."""

    async def shows(self, cell: Cell, *, firmly: bool = False) -> bool | None:
        # A failure that has always shown so far may still be one that sometimes does not.
        needed = max(passes_needed(self.rate), FIRM_PASSES * firmly)
        await self.context.runner.run(cell, self.fresh)
        trials = evidence(self.context, cell, self.fresh)
        if trials and all(
            t.outcome == self.otherwise and t.attempt.run < self.since for t in trials
        ):
            await self.context.runner.repeat(cell, self.fresh, execute=True)
        for _ in range(2 * needed):
            outcomes = [trial.outcome for trial in evidence(self.context, cell, self.fresh)]
            if self.failure in outcomes or (self.failure == VARYING and any(outcomes)):
                return True
            if outcomes.count(self.otherwise) >= needed:
                return False
            if self.otherwise not in outcomes or not await self.context.runner.repeat(
                cell, self.fresh
            ):
                break
        return None

    async def parts(self, good: Cell, bad: Cell) -> bool | None:
        shown = await self.shows(bad, firmly=True)
        if shown:
            return not await self.shows(good)
        reached = self.context.runner.results[bad].attempts.get(self.failure.stage)
        got_past = reached and reached.status is Status.PASS
        return False if got_past and (shown is False or not self.rate) else None
