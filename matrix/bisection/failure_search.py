"""Whether a cell off the searched line has a failure that was found on it."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from matrix.bisection.algorithms.observations import Observation, segments
from matrix.bisection.algorithms.transitions import (
    Transition,
    next_probes,
    outward_probes,
    passes_needed,
    transitions,
)
from matrix.bisection.context import SearchContext
from matrix.bisection.line import AxisLine, Boundary
from matrix.failures.status import VARYING, Failure, Outcome, Status
from matrix.formatting import error_line, short
from matrix.records import Cell, Finding, FindingKind
from matrix.runner.cells import is_excluded
from matrix.runner.history import Trial

FIRM_PASSES = 3
FRUITLESS_RUNS = 3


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


@dataclass
class FailureSearch:
    context: SearchContext
    line: AxisLine
    _visited: set[int] = field(default_factory=set)
    _spent: set[int] = field(default_factory=set)
    _rechecks: Counter[int] = field(default_factory=Counter)

    async def visit(self, positions: Iterable[int]) -> None:
        """Run each position for the first time, or once more."""
        await asyncio.gather(*map(self._visit, positions))

    async def look_at(self, positions: Iterable[int]) -> None:
        await self.visit(set(positions) - self._visited)

    async def narrow(self, after_round: Callable[[], None], *, outwards: bool = False) -> None:
        await self.look_at(self.line.start)
        start, size = self.line.start, len(self.line.values)
        low, high = (0, size) if outwards else (start[0], start[-1])
        cells = {position: self.line.cell(position) for position in range(low, high)}
        known = await asyncio.gather(*(self._recall(cell) for cell in cells.values()))
        await self.look_at(position for position, found in zip(cells, known, strict=True) if found)
        while True:
            await self.context.outside.check()
            after_round()
            seen = self.seen()
            probes = outward_probes(seen, start[0], size) if outwards else []
            probes = probes or next_probes(seen, count=max(1, self.context.idle_cores()))
            left = self.line.remaining(self.disagreements()) or "looking further"
            if probes:
                with self.context.progress.searching(self.line.axis, left):
                    await self.visit(probes)
            elif not await self.recheck([b for b in self.reportable() if not self.is_confirmed(b)]):
                break

    async def recheck(self, found: Iterable[Transition]) -> bool:
        """Run the sides that this run has not seen end as stored. Returns whether any ran."""
        positions = {
            position
            for transition in found
            for position, runs in self._runs(transition).items()
            if self.context.log.run not in runs
            if self._rechecks[position] < passes_needed(transition.rate)
        }
        self._rechecks.update(positions)
        line = self.line
        await asyncio.gather(
            *(self.context.runner.repeat(line.cell(p), line.fresh, execute=True) for p in positions)
        )
        return bool(positions)

    def runs_that_saw(self, transition: Transition) -> set[int]:
        """The runs that saw both of its sides. Between two runs the world may have changed."""
        return set.intersection(*self._runs(transition).values())

    def is_confirmed(self, transition: Transition) -> bool:
        """Whether it may become a finding."""
        sides = (transition.before, transition.after)
        return self.line.is_confirmed(self.context, sides, self.runs_that_saw(transition))

    def reportable(self) -> list[Transition]:
        """The boundaries that are news."""
        return list(filter(self.is_news, self.transitions()))

    def is_news(self, transition: Transition) -> bool:
        """Whether it says something of the axis, which one failure beside another need not."""
        if not (transition.was and transition.now):
            return True
        # A parameter's order means nothing, and an outside failure is no release's doing.
        axis = self.context.axes.get(self.line.axis)
        is_ordered = not axis or axis.spec.is_ordered
        return is_ordered and self.context.outside.failures().isdisjoint(
            [transition.was, transition.now]
        )

    def seen(self) -> dict[int, Observation]:
        return {position: self._point(position) for position in sorted(self._visited)}

    def disagreements(self) -> list[tuple[int, int]]:
        line = segments(self.seen())
        return [
            (a.last, b.first)
            for a, b in pairwise(line)
            if {*a.point.outcomes} != {*b.point.outcomes}
        ]

    def transitions(self) -> list[Transition]:
        return transitions(self.seen())

    def boundary(self, transition: Transition) -> Boundary:
        line, sides = self.line, (transition.before, transition.after)
        failure, other = (
            (transition.now, transition.was) if transition.now else (transition.was, None)
        )
        assert failure, "a boundary has a failure on one side"
        good, bad = sides if transition.now else sides[::-1]
        failed = [t for t in evidence(self.context, line.cell(bad), line.fresh) if t.outcome]
        example = next((trial for trial in failed if trial.outcome == failure), failed[0])
        skipped, notes = line.skipped(self.context, *sides)
        if failure in self.context.outside.failures():
            notes.append(
                "this failure began with a change outside the job, which not all releases meet"
            )
        kind = FindingKind.BREAK if transition.now else FindingKind.FIX
        finding = Finding(
            kind=FindingKind.CHANGE if other else kind,
            axis=line.axis,
            before=line.values[transition.before],
            after=line.values[transition.after],
            stage=example.stage,
            confidence=int(transition.confidence * 1000) / 1000,
            cells=(line.cell(transition.before), line.cell(transition.after)),
            evidence=", ".join(map(self._tally, sides)),
            attempt=example.attempt,
            skipped=skipped,
            rate=transition.rate and round(transition.rate, 2),
            works=[
                line.pin(line.values[p]) for step in (-1, 1) for p in self._passes(bad, step)[:1]
            ],
            notes=notes + self._hidden(transition) + [VARYING.signature] * (failure == VARYING),
        )
        return Boundary(
            finding=finding,
            line=line,
            symptom=FailureSymptom(
                self.context, line.fresh, failure, other, transition.rate, since=example.attempt.run
            ),
            bad=line.cell(bad),
            good=line.cell(good),
            good_passes=other is None,
        )

    def _runs(self, transition: Transition) -> dict[int, set[int]]:
        sides = {transition.before: transition.was, transition.after: transition.now}
        line = self.line
        return {p: runs_with(self.context, line.cell(p), line.fresh, o) for p, o in sides.items()}

    def _message(self, position: int, outcome: Outcome) -> str:
        trials = evidence(self.context, self.line.cell(position), self.line.fresh)
        faults = (t.attempt.fault for t in sorted(trials, key=lambda t: t.outcome != outcome))
        fault = next(filter(None, faults))
        return error_line(fault.signature, fault.message)

    async def _recall(self, cell: Cell) -> bool:
        return not is_excluded(self.context.job, cell) and bool(
            await self.context.runner.lookup(cell)
        )

    async def _visit(self, position: int) -> None:
        cell = self.line.cell(position)
        if is_excluded(self.context.job, cell):
            self._spent.add(position)
        elif position not in self._visited:
            await self.context.runner.run(cell, self.line.fresh)
        elif not await self.context.runner.repeat(cell, self.line.fresh):
            self._spent.add(position)
        self._visited.add(position)

    def _point(self, position: int) -> Observation:
        cell = self.line.cell(position)
        if is_excluded(self.context.job, cell):
            return Observation()
        chain, trials = (
            self.context.runner.results[cell].chain,
            self.context.runner.trials(cell, self.line.fresh),
        )
        outcomes = tuple(trial.outcome for trial in trials if trial.attempt.status.is_evidence)
        spent = position in self._spent or len(trials) - len(outcomes) >= FRUITLESS_RUNS
        return Observation(outcomes, spent, None if chain.blocker else chain.tasks[-1].key)

    def _tally(self, position: int) -> str:
        outcomes = self._point(position).outcomes
        failures = len(outcomes) - outcomes.count(None)
        result = f"failed {failures}" if failures else f"passed {len(outcomes)}"
        return f"{short(self.line.values[position])} {result} of {len(outcomes)}"

    def _passes(self, position: int, step: int) -> list[int]:
        """The positions in one direction that are known to work, nearest first."""
        seen = self.seen()
        found = [
            b.after if step > 0 else b.before
            for b in self.transitions()
            if not (b.now if step > 0 else b.was)
        ]
        beyond = [p for p in found if (p - position) * step > 0 and not any(seen[p].outcomes)]
        return beyond[::step]

    def _hidden(self, transition: Transition) -> list[str]:
        """A run shows only its first failure: where one follows another, either may lurk."""
        if not (transition.was and transition.now):
            return []
        order = [*self.context.job.stages, VARYING.stage].index
        before, after = (short(self.line.values[p]) for p in (transition.before, transition.after))
        message = self._message(transition.before, transition.was)
        notes = [f"{before} fails otherwise, at {transition.was.stage}: {message}"]
        if order(transition.was.stage) <= order(transition.now.stage):
            notes += [
                f"that failure may hide this one, whose start is a range: after "
                f"{short(self.line.values[position])}, up to {after}"
                for position in self._passes(transition.after, -1)[:1]
            ]
        if order(transition.now.stage) <= order(transition.was.stage):
            notes += [
                f"this failure may hide that one, whose end is a range: after {before}, "
                f"up to {short(self.line.values[position])}"
                for position in self._passes(transition.before, 1)[:1]
            ]
        return notes
