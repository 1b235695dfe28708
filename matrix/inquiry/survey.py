"""Searches one line for the boundaries of its failures."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from matrix.inquiry.context import SearchContext
from matrix.inquiry.line import Lead, Line
from matrix.inquiry.symptom import FailureSymptom, evidence, runs_with
from matrix.plan.cells import Cell, is_excluded
from matrix.records import Finding, FindingKind
from matrix.search.boundaries import (
    Boundary,
    boundaries,
    next_probes,
    outward_probes,
    passes_needed,
)
from matrix.search.observations import VARYING, Outcome, Point, stretches
from matrix.spec.job import Kind
from matrix.words import error_line, short

FRUITLESS_RUNS = 3


@dataclass
class Survey:
    context: SearchContext
    line: Line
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

    async def recheck(self, found: Iterable[Boundary]) -> bool:
        """Run the sides that this run has not seen end as stored. Returns whether any ran."""
        positions = {
            position
            for boundary in found
            for position, runs in self._runs(boundary).items()
            if self.context.log.run not in runs
            if self._rechecks[position] < passes_needed(boundary.rate)
        }
        self._rechecks.update(positions)
        line = self.line
        await asyncio.gather(
            *(self.context.runner.repeat(line.cell(p), line.fresh, execute=True) for p in positions)
        )
        return bool(positions)

    def runs_that_saw(self, boundary: Boundary) -> set[int]:
        """The runs that saw both of its sides. Between two runs the world may have changed."""
        return set.intersection(*self._runs(boundary).values())

    def is_confirmed(self, boundary: Boundary) -> bool:
        """Whether it may become a finding."""
        sides = (boundary.before, boundary.after)
        return self.line.is_confirmed(self.context, sides, self.runs_that_saw(boundary))

    def reportable(self) -> list[Boundary]:
        """The boundaries that are news."""
        return list(filter(self.is_news, self.boundaries()))

    def is_news(self, boundary: Boundary) -> bool:
        """Whether it says something of the axis, which one failure beside another need not."""
        if not (boundary.was and boundary.now):
            return True
        # A parameter's order means nothing, and an outside failure is no release's doing.
        axis = self.context.axes.get(self.line.axis)
        is_ordered = not axis or axis.spec.kind is not Kind.PARAMETER
        return is_ordered and self.context.outside.failures().isdisjoint(
            [boundary.was, boundary.now]
        )

    def seen(self) -> dict[int, Point]:
        return {position: self._point(position) for position in sorted(self._visited)}

    def disagreements(self) -> list[tuple[int, int]]:
        line = stretches(self.seen())
        return [
            (a.last, b.first)
            for a, b in pairwise(line)
            if {*a.point.outcomes} != {*b.point.outcomes}
        ]

    def boundaries(self) -> list[Boundary]:
        return boundaries(self.seen())

    def lead(self, boundary: Boundary) -> Lead:
        line, sides = self.line, (boundary.before, boundary.after)
        failure, other = (boundary.now, boundary.was) if boundary.now else (boundary.was, None)
        assert failure, "a boundary has a failure on one side"
        good, bad = sides if boundary.now else sides[::-1]
        failed = [t for t in evidence(self.context, line.cell(bad), line.fresh) if t.outcome]
        example = next((trial for trial in failed if trial.outcome == failure), failed[0])
        skipped, notes = line.skipped(self.context, *sides)
        if failure in self.context.outside.failures():
            notes.append(
                "this failure began with a change outside the job, which not all releases meet"
            )
        kind = FindingKind.BREAK if boundary.now else FindingKind.FIX
        finding = Finding(
            kind=FindingKind.CHANGE if other else kind,
            axis=line.axis,
            before=line.values[boundary.before],
            after=line.values[boundary.after],
            stage=example.stage,
            confidence=int(boundary.confidence * 1000) / 1000,
            cells=(line.cell(boundary.before), line.cell(boundary.after)),
            evidence=", ".join(map(self._tally, sides)),
            attempt=example.attempt,
            skipped=skipped,
            rate=boundary.rate and round(boundary.rate, 2),
            works=[
                line.pin(line.values[p]) for step in (-1, 1) for p in self._passes(bad, step)[:1]
            ],
            notes=notes + self._hidden(boundary) + [VARYING.signature] * (failure == VARYING),
        )
        return Lead(
            finding=finding,
            line=line,
            symptom=FailureSymptom(
                self.context, line.fresh, failure, other, boundary.rate, since=example.attempt.run
            ),
            bad=line.cell(bad),
            good=line.cell(good),
            good_passes=other is None,
        )

    def _runs(self, boundary: Boundary) -> dict[int, set[int]]:
        sides = {boundary.before: boundary.was, boundary.after: boundary.now}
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

    def _point(self, position: int) -> Point:
        cell = self.line.cell(position)
        if is_excluded(self.context.job, cell):
            return Point()
        chain, trials = (
            self.context.runner.results[cell].chain,
            self.context.runner.trials(cell, self.line.fresh),
        )
        outcomes = tuple(trial.outcome for trial in trials if trial.attempt.status.is_evidence)
        spent = position in self._spent or len(trials) - len(outcomes) >= FRUITLESS_RUNS
        return Point(outcomes, spent, None if chain.obstacle else chain.works[-1].key)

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
            for b in self.boundaries()
            if not (b.now if step > 0 else b.was)
        ]
        beyond = [p for p in found if (p - position) * step > 0 and not any(seen[p].outcomes)]
        return beyond[::step]

    def _hidden(self, boundary: Boundary) -> list[str]:
        """A run shows only its first failure: where one follows another, either may lurk."""
        if not (boundary.was and boundary.now):
            return []
        order = [*self.context.job.stages, VARYING.stage].index
        before, after = (short(self.line.values[p]) for p in (boundary.before, boundary.after))
        message = self._message(boundary.before, boundary.was)
        notes = [f"{before} fails otherwise, at {boundary.was.stage}: {message}"]
        if order(boundary.was.stage) <= order(boundary.now.stage):
            notes += [
                f"that failure may hide this one, whose start is a range: after "
                f"{short(self.line.values[position])}, up to {after}"
                for position in self._passes(boundary.after, -1)[:1]
            ]
        if order(boundary.now.stage) <= order(boundary.was.stage):
            notes += [
                f"this failure may hide that one, whose end is a range: after {before}, "
                f"up to {short(self.line.values[position])}"
                for position in self._passes(boundary.before, 1)[:1]
            ]
        return notes
