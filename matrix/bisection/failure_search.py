"""Searches one line for where failures begin and end, and tests other cells for such a failure."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise

from matrix.bisection.algorithms.observations import Observation, segments
from matrix.bisection.algorithms.transitions import (
    Transition,
    likely_probes,
    next_probes,
    outward_probes,
    passes_needed,
    transitions,
)
from matrix.bisection.context import SearchContext
from matrix.bisection.line import AxisLine, Boundary
from matrix.failures.packages import named_packages
from matrix.failures.status import VARYING, Failure, Outcome, Status
from matrix.formatting import error_line, short
from matrix.records import Cell, Finding, FindingKind
from matrix.runner.cells import is_excluded
from matrix.runner.history import Trial

FIRM_PASSES = 3
FRUITLESS_RUNS = 3


def evidence(context: SearchContext, cell: Cell, fresh: frozenset[str]) -> list[Trial]:
    """The trials of a cell that say something about its versions."""
    return [t for t in context.runner.trials(cell, fresh) if t.attempt.status.is_evidence]


@dataclass(frozen=True)
class FailureSymptom:
    """A `Symptom` that is one failure, as against the good side's outcome `otherwise`."""

    context: SearchContext
    fresh: frozenset[str]
    failure: Failure
    otherwise: Outcome = None
    rate: float | None = None
    since: int = 0
    """The run that first saw the failure. What is older cannot show that a cell is free of it."""

    async def shows(self, cell: Cell, *, firmly: bool = False) -> bool | None:
        """True if the cell has the failure, False if it surely ends `otherwise`, else None."""
        # A failure that has always shown so far may still be one that sometimes does not.
        needed = max(passes_needed(self.rate), FIRM_PASSES * firmly)
        runner = self.context.runner
        await runner.run(cell, self.fresh)
        trials = evidence(self.context, cell, self.fresh)
        is_old = all(t.outcome == self.otherwise and t.attempt.run < self.since for t in trials)
        if trials and is_old:
            await runner.repeat(cell, self.fresh, execute=True)
        for _ in range(2 * needed):
            outcomes = [trial.outcome for trial in evidence(self.context, cell, self.fresh)]
            if self.failure in outcomes or (self.failure == VARYING and any(outcomes)):
                return True
            if outcomes.count(self.otherwise) >= needed:
                return False
            if self.otherwise not in outcomes:
                break
            count = min(needed - outcomes.count(self.otherwise), max(1, self.context.idle_cores()))
            repeats = (runner.repeat(cell, self.fresh) for _ in range(count))
            if not any(await asyncio.gather(*repeats)):
                break
        return None

    async def beside(self, cell: Cell, bad: Cell) -> "FailureSymptom":
        """Itself, but repeating only the stages in which the cell differs from the bad side.

        Not for an intermittent failure, whose luck may lie in an output that they share.
        """
        chains = [await self.context.runner.plan(side) for side in (cell, bad)]
        shared = {task.key for task in chains[1].tasks}
        fresh = self.fresh & {task.stage for task in chains[0].tasks if task.key not in shared}
        return self if self.rate or not fresh else replace(self, fresh=fresh)

    def suspects(self, bad: Cell, packages: Iterable[str]) -> list[str]:
        """Those of the packages that the bad side's error and traceback name."""
        failed = (t.attempt for t in evidence(self.context, bad, self.fresh) if t.outcome)
        if not ((attempt := next(failed, None)) and attempt.fault):
            return []
        return named_packages(attempt.fault.message, self.context.log.log_of(attempt.uid), packages)

    async def tells_apart(self, good: Cell, bad: Cell) -> bool | None:
        """Whether `bad` has the failure and `good` does not; None if that cannot be told."""
        shown = await self.shows(bad, firmly=True)
        if shown:
            return not await self.shows(good)
        reached = self.context.runner.results[bad].attempts.get(self.failure.stage)
        got_past = reached and reached.status is Status.PASS
        return False if got_past and (shown is False or not self.rate) else None


@dataclass
class FailureSearch:
    """Runs the probes that the pure algorithms choose on one line, and makes boundaries."""

    context: SearchContext
    line: AxisLine
    _visited: set[int] = field(default_factory=set)
    _spent: set[int] = field(default_factory=set)
    _rechecks: Counter[int] = field(default_factory=Counter)

    async def look_at(self, positions: Iterable[int]) -> None:
        """Run those of the positions that this search has not yet visited."""
        await asyncio.gather(*map(self._visit, set(positions) - self._visited))

    async def narrow(self, after_round: Callable[[], None], *, outwards: bool = False) -> None:
        """Probe until every transition is settled and rechecked, or no run would help."""
        await self.look_at(self.line.start)
        start, size = self.line.start, len(self.line.values)
        low, high = (0, size) if outwards else (start[0], start[-1])
        cells = {position: self.line.cell(position) for position in range(low, high)}
        known = await asyncio.gather(*(self._is_stored(cell) for cell in cells.values()))
        await self.look_at(position for position, found in zip(cells, known, strict=True) if found)
        while True:
            await self.context.outside.check()
            after_round()
            seen = self.seen()
            probes = outward_probes(seen, start[0], size) if outwards else []
            count = max(1, self.context.idle_cores())
            probes = probes or next_probes(seen, count=count)
            left = self.line.remaining(self.disagreements()) or "looking further"
            if probes:
                likely = map(self.line.cell, likely_probes(seen, probes, count=count))
                with (
                    self.context.progress.searching(self.line.axis, left),
                    self.context.prefetcher.meanwhile(likely),
                ):
                    await asyncio.gather(*map(self._visit, probes))
            elif not await self.recheck([t for t in self.reportable() if not self.is_confirmed(t)]):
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
        runner, fresh, cells = self.context.runner, self.line.fresh, map(self.line.cell, positions)
        await asyncio.gather(*(runner.repeat(cell, fresh, execute=True) for cell in cells))
        return bool(positions)

    def runs_that_saw(self, transition: Transition) -> set[int]:
        """The runs that saw both of its sides. Between two runs the world may have changed."""
        return set.intersection(*self._runs(transition).values())

    def is_confirmed(self, transition: Transition) -> bool:
        """Whether the transition was seen in a run on which a finding may rest."""
        sides = (transition.before, transition.after)
        return self.line.is_confirmed(self.context, sides, self.runs_that_saw(transition))

    def reportable(self) -> list[Transition]:
        """The transitions that say something about the axis."""
        return list(filter(self.is_reportable, self.transitions()))

    def is_reportable(self, transition: Transition) -> bool:
        """Whether it says something of the axis, which one failure beside another need not."""
        if not (transition.was and transition.now):
            return True
        # A parameter's order means nothing, and an outside failure is no release's doing.
        axis = self.context.axes.get(self.line.axis)
        is_ordered = not axis or axis.spec.is_ordered
        return is_ordered and not self.context.outside.failures() & {transition.was, transition.now}

    def seen(self) -> dict[int, Observation]:
        """What has been observed at each visited position."""
        return {position: self._observation(position) for position in sorted(self._visited)}

    def disagreements(self) -> list[tuple[int, int]]:
        """The pairs of neighbouring tested positions whose outcomes differ."""
        pairs = pairwise(segments(self.seen()))
        return [(a.last, b.first) for a, b in pairs if {*a.point.outcomes} != {*b.point.outcomes}]

    def transitions(self) -> list[Transition]:
        """The transitions in what has been seen so far."""
        return transitions(self.seen())

    def boundary(self, transition: Transition) -> Boundary:
        """A transition with its cells, its evidence, and the nearest values that work."""
        line, sides = self.line, (transition.before, transition.after)
        was, now = transition.was, transition.now
        failure, other = (now, was) if now else (was, None)
        assert failure, "a boundary has a failure on one side"
        good, bad = sides if now else sides[::-1]
        failed = [t for t in self._evidence(bad) if t.outcome]
        example = next((trial for trial in failed if trial.outcome == failure), failed[0])
        skipped, notes = line.skipped(self.context, *sides)
        if failure in self.context.outside.failures():
            notes.append(
                "this failure began with a change outside the job, which not all releases meet"
            )
        works = [line.values[p] for step in (-1, 1) for p in self._passes(bad, step)[:1]]
        kind = FindingKind.BREAK if now else FindingKind.FIX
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
            works=list(map(line.pin, works)),
            notes=notes
            + self._hiding_notes(transition)
            + [VARYING.signature] * (failure == VARYING),
        )
        since = example.attempt.run
        symptom = FailureSymptom(self.context, line.fresh, failure, other, transition.rate, since)
        bad_cell, good_cell = line.cell(bad), line.cell(good)
        return Boundary(finding, line, symptom, bad=bad_cell, good=good_cell, good_passes=not other)

    def _runs(self, transition: Transition) -> dict[int, set[int]]:
        """For each side, the runs that have seen it end as the transition says."""
        sides = {transition.before: transition.was, transition.after: transition.now}
        return {
            position: {
                t.run
                for t in self._evidence(position)
                if t.run and (t.outcome == outcome or (outcome == VARYING and t.outcome))
            }
            for position, outcome in sides.items()
        }

    def _evidence(self, position: int) -> list[Trial]:
        return evidence(self.context, self.line.cell(position), self.line.fresh)

    def _message(self, position: int, outcome: Outcome) -> str:
        trials = self._evidence(position)
        faults = (t.attempt.fault for t in sorted(trials, key=lambda t: t.outcome != outcome))
        fault = next(filter(None, faults))
        return error_line(fault.signature, fault.message)

    async def _is_stored(self, cell: Cell) -> bool:
        context = self.context
        return not is_excluded(context.job, cell) and bool(await context.runner.lookup(cell))

    async def _visit(self, position: int) -> None:
        cell = self.line.cell(position)
        if is_excluded(self.context.job, cell):
            self._spent.add(position)
        elif position not in self._visited:
            await self.context.runner.run(cell, self.line.fresh)
        elif not await self.context.runner.repeat(cell, self.line.fresh):
            self._spent.add(position)
        self._visited.add(position)

    def _observation(self, position: int) -> Observation:
        cell = self.line.cell(position)
        if is_excluded(self.context.job, cell):
            return Observation()
        chain = self.context.runner.results[cell].chain
        trials = self.context.runner.trials(cell, self.line.fresh)
        outcomes = tuple(trial.outcome for trial in trials if trial.attempt.status.is_evidence)
        spent = position in self._spent or len(trials) - len(outcomes) >= FRUITLESS_RUNS
        return Observation(outcomes, spent, None if chain.blocker else chain.tasks[-1].key)

    def _tally(self, position: int) -> str:
        outcomes = self._observation(position).outcomes
        failures = len(outcomes) - outcomes.count(None)
        result = f"failed {failures}" if failures else f"passed {len(outcomes)}"
        return f"{short(self.line.values[position])} {result} of {len(outcomes)}"

    def _passes(self, position: int, step: int) -> list[int]:
        """The positions in one direction that are known to work, nearest first."""
        seen = self.seen()
        edges = ((t.after, t.now) if step > 0 else (t.before, t.was) for t in self.transitions())
        found = [side for side, failure in edges if not failure]
        beyond = [p for p in found if (p - position) * step > 0 and not any(seen[p].outcomes)]
        return beyond[::step]

    def _hiding_notes(self, transition: Transition) -> list[str]:
        """Notes on two adjacent failures. A run shows only its first, which may hide the other."""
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
