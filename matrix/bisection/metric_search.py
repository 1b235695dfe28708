"""Searches one line for steps in a metric. Every attempt that it counts ran alone."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise

from matrix.bisection.algorithms.metric_steps import Gap, MetricRounds, MetricStep, Trend
from matrix.bisection.algorithms.ratios import MARGIN, RISK, MetricVerdict, compare_pairs
from matrix.bisection.context import SearchContext
from matrix.bisection.line import AxisLine, Boundary
from matrix.bisection.rounds import MAX_FAILED_ROUNDS, is_noisy, measurements, run_round
from matrix.config.job import Job
from matrix.errors import InputError, suggestion
from matrix.formatting import describe, short
from matrix.records import Attempt, Cell, Finding, FindingKind, MetricChange
from matrix.runner.cells import is_excluded

RUNS_OF_A_CONSTANT, ROUNDS_TO_CONFIRM = 3, 2
"""A number that was the same this often is taken to have no noise, until a step rests on it."""
LEAD, FIRM_LEAD, MAX_VOTES = 2, 4, 16
"""By how many rounds a probe must be more often like one side of a step than like the other."""
TRENDS = {
    Trend.NOISE: "No difference stands out from the noise.",
    Trend.SMALL: f"A difference of less than {MARGIN:.0%} in time or memory counts as noise.",
    Trend.DRIFT: "That is a drift: the difference is real, and spread over many small changes.",
    Trend.UNLOCATED: "The difference is real, but the runs vary too much to tell where it arises.",
}


class MetricVaries(Exception):
    """A metric that was taken to be constant for each cell is not."""


def check_metric(job: Job, metric: str) -> None:
    """Raise `InputError` if a metric's prefix is no stage of the job."""
    stage, dot, _ = metric.partition(".")
    if dot and stage not in job.stages and len(job.stages) > 1:
        raise InputError(
            f'--metric {metric}: there is no stage "{stage}". {suggestion(stage, job.stages)}'
        )


def split_metric(job: Job, metric: str, target: str) -> tuple[str, str]:
    """The stage and the name in `stage.metric`. A bare name is the target's."""
    stage, _, name = metric.partition(".")
    return (stage, name) if name and stage in job.stages else (target, metric)


@dataclass(frozen=True)
class MetricOutcome:
    """A finished search between two ends."""

    seen: MetricRounds
    is_constant: bool
    """Whether each cell gave one number in all its runs."""

    def describe(self, metric: str, first: str, last: str) -> str | None:
        """Why there is no step, with the figures. None if an end could not be measured."""
        if not (pairs := self.seen.pairs(self.seen.ends)):
            return None
        found, trend = compare_pairs(pairs), self.seen.trend()
        values = f"{found.baseline:.4g} at {first} and {found.value:.4g} at {last}"
        if self.is_constant:
            return f"{metric} is {values}, in every run." + f" {TRENDS[trend]}" * (
                trend is not Trend.NOISE
            )
        ratio = "" if found.ratio is None else f"; ratio {found.ratio:.2f}"
        ratio += _interval_text(found.interval)
        return f"The medians of {metric} are {values} ({len(pairs)} rounds{ratio}). {TRENDS[trend]}"


@dataclass(frozen=True)
class MetricSearch:
    """Measures one metric of one stage, and finds where it changes."""

    context: SearchContext
    stage: str
    name: str

    @classmethod
    def of(cls, context: SearchContext, metric: str, target: str) -> "MetricSearch":
        """The search for `stage.metric`, or for the target's metric of a bare name."""
        return cls(context, *split_metric(context.job, metric, target))

    @property
    def floor(self) -> float:
        """Time and memory differ a little between any two environments, and that is no step."""
        return MARGIN * is_noisy(self.name)

    def attempts(self, cell: Cell) -> list[Attempt]:
        """The attempts, of any run, in which a cell that has been run gave the metric."""
        every = (one[self.stage] for one in measurements(self.context.runner, cell, [self.stage]))
        return [attempt for attempt in every if self.name in attempt.metrics]

    async def boundaries(self, line: AxisLine) -> tuple[list[Boundary], str | None]:
        """The steps between the line's starting positions, or else a note with its figures."""
        start = [p for p in line.start if await self._is_testable(line.cell(p))]
        if len(start) < 2:
            return [], None
        outcomes = [await self._search(line.cell, e, line.fresh, line) for e in pairwise(start)]
        if start[2:] and not any(outcome.seen.steps() for outcome in outcomes):
            # A drift may be too slow to show between any two neighbours.
            outcomes = [await self._search(line.cell, (start[0], start[-1]), line.fresh, line)]
        if found := [self._boundary(line, s, one) for one in outcomes for s in one.seen.steps()]:
            return found, None
        first, last = (f"{line.axis} {short(line.values[p])}" for p in (start[0], start[-1]))
        held = {n: v for n, v in line.cell(start[0]).axes if n != line.axis and n != "freeze"}
        metric = f"{self.stage}.{self.name}" + f" with {describe(held)}" * bool(held)
        return [], outcomes[0].describe(metric, first, last)

    async def between(self, good: Cell, bad: Cell, fresh: frozenset[str]) -> MetricOutcome:
        """Measure two cells until the metric sets them apart, or will not."""
        return await self._search([good, bad].__getitem__, (0, 1), fresh, None)

    async def measure(
        self, cells: Sequence[Cell], fresh: frozenset[str], *, as_constants: bool
    ) -> dict[Cell, float]:
        """One round: a value of each cell that gives one.

        `as_constants` takes stored numbers, and raises `MetricVaries` unless they all agree.
        """
        cells = [cell for cell in cells if await self._is_testable(cell)]
        if not as_constants:
            async with self.context.measuring:
                found = await run_round(
                    self.context.runner, cells, fresh=fresh, stages=[self.stage]
                )
            metrics = {cell: one[self.stage].metrics for cell, one in found.items()}
            return {cell: own[self.name] for cell, own in metrics.items() if self.name in own}
        for cell in cells:
            for _ in range(RUNS_OF_A_CONSTANT + MAX_FAILED_ROUNDS):
                self._require_constants(cells)
                if len(self.attempts(cell)) < RUNS_OF_A_CONSTANT:
                    await self.context.runner.repeat(cell, fresh)
        return {cell: self.attempts(cell)[0].metrics[self.name] for cell in cells}

    def _require_constants(self, cells: Iterable[Cell]) -> None:
        for cell in cells:
            if len({attempt.metrics[self.name] for attempt in self.attempts(cell)}) > 1:
                raise MetricVaries

    async def _is_testable(self, cell: Cell) -> bool:
        if is_excluded(self.context.job, cell):
            return False
        await self.context.runner.run(cell)
        return bool(self.attempts(cell))

    async def _search(
        self, cell: Callable[[int], Cell], ends: Gap, fresh: frozenset[str], line: AxisLine | None
    ) -> MetricOutcome:
        if not is_noisy(self.name):
            with suppress(MetricVaries):
                seen = await self._rounds(cell, ends, fresh, line, as_constants=True)
                for step in seen.steps():
                    await self._confirm(step, cell, fresh, line)
                return MetricOutcome(seen, is_constant=True)
        seen = await self._rounds(cell, ends, fresh, line, as_constants=False)
        return MetricOutcome(seen, is_constant=False)

    async def _rounds(
        self,
        cell: Callable[[int], Cell],
        ends: Gap,
        fresh: frozenset[str],
        line: AxisLine | None,
        *,
        as_constants: bool,
    ) -> MetricRounds:
        seen, failed = MetricRounds(ends=ends, floor=self.floor), Counter[int]()
        while positions := sorted(seen.next_round()):
            at = ", ".join(short(line.values[p]) for p in positions) if line else "both ends"
            with self.context.progress.searching(
                line.axis if line else self.name, f"measuring {at}"
            ):
                if lacking := {p for p in positions if not await self._is_testable(cell(p))}:
                    seen = replace(seen, untestable={*seen.untestable, *lacking})
                    continue
                cells = list(map(cell, positions))
                found = await self.measure(cells, fresh, as_constants=as_constants)
            values = {p: found[cell(p)] for p in positions if cell(p) in found}
            failed.update(p for p in positions if p not in values)
            # A cell that fails now and then is still measured, as long as it mostly works.
            spent = {
                position
                for position, times in failed.items()
                if times >= MAX_FAILED_ROUNDS + sum(position in one for one in seen.rounds)
            }
            seen = replace(
                seen, rounds=[*seen.rounds, values], untestable={*seen.untestable, *spent}
            )
        return seen

    async def _confirm(
        self,
        step: MetricStep,
        cell: Callable[[int], Cell],
        fresh: frozenset[str],
        line: AxisLine | None,
    ) -> None:
        """Constants that were measured at different times must hold side by side too."""
        positions = [step.before, step.after]
        sides = list(map(cell, positions))
        runs = set.intersection(*({a.run for a in self.attempts(side)} for side in sides))
        earlier = runs - {self.context.log.run}
        if not (line.is_confirmed(self.context, positions, earlier) if line else earlier):
            for _ in range(ROUNDS_TO_CONFIRM):
                await self.measure(sides, fresh, as_constants=False)
            self._require_constants(sides)

    def _boundary(self, line: AxisLine, step: MetricStep, outcome: MetricOutcome) -> Boundary:
        skipped, notes = line.skipped(self.context, step.before, step.after)
        change = step.change
        before, after = line.cell(step.before), line.cell(step.after)
        evidence = f"medians of {step.rounds} rounds in random order"
        if outcome.is_constant:
            runs = " and ".join(str(len(self.attempts(side))) for side in (before, after))
            evidence = f"the same numbers in all of {runs} runs"
        elif change.ratio is not None:
            evidence += f"; ratio {change.ratio:.2f}{_interval_text(change.interval)}"
        finding = Finding(
            kind=FindingKind.METRIC,
            axis=line.axis,
            before=line.values[step.before],
            after=line.values[step.after],
            stage=self.stage,
            confidence=0.999 if outcome.is_constant else step.confidence,
            cells=(before, after),
            evidence=evidence,
            skipped=skipped,
            metric=MetricChange(
                name=f"{self.stage}.{self.name}",
                before=change.baseline,
                after=change.value,
                direction="up" if step.difference > 0 else "down",
                ratio=change.ratio or (change.value / change.baseline if change.baseline else None),
            ),
            works=[line.pin(line.values[step.before])],
            notes=notes,
        )
        symptom = MetricSymptom(self, line.fresh, before, after, step, outcome.is_constant)
        return Boundary(
            finding=finding, line=line, symptom=symptom, bad=after, good=before, good_passes=True
        )


@dataclass(frozen=True)
class MetricSymptom:
    """A step in a metric, as the mark by which other cells are sorted into good and bad."""

    search: MetricSearch
    fresh: frozenset[str]
    good: Cell
    bad: Cell
    step: MetricStep
    is_constant: bool
    _votes: dict[Cell, Counter[bool | None]] = field(default_factory=dict, compare=False)

    async def shows(self, cell: Cell, *, firmly: bool = False) -> bool | None:
        """The cell takes turns with the good side: the machine may have changed since the step."""
        if cell in (self.good, self.bad):
            return cell == self.bad
        if self.is_constant:
            with suppress(MetricVaries):
                return await self._vote(cell, as_constants=True)
        votes = self._votes.setdefault(cell, Counter())
        while abs(votes[True] - votes[False]) < (FIRM_LEAD if firmly else LEAD):
            if votes.total() >= MAX_VOTES or votes[None] >= MAX_FAILED_ROUNDS:
                return None
            vote = await self._vote(cell, as_constants=False)
            votes[vote] += 1
        return votes[True] > votes[False]

    async def beside(self, cell: Cell, bad: Cell) -> "MetricSymptom":
        """Itself: every cell is measured alike."""
        return self

    def suspects(self, bad: Cell, packages: Iterable[str]) -> list[str]:
        """None, since a number names no package."""
        return []

    async def tells_apart(self, good: Cell, bad: Cell) -> bool | None:
        """Whether the two differ in the same direction. Other axes may move the level of both."""
        seen = (await self.search.between(good, bad, self.fresh)).seen
        for other in seen.steps():
            return (other.difference > 0) == (self.step.difference > 0)
        if not (pairs := seen.pairs(seen.ends)):
            return None
        found, ratio = compare_pairs(pairs), self.step.change.ratio
        if found.verdict is MetricVerdict.SAME:
            return False
        is_ruled_out = (
            found.interval and ratio and not found.interval[0] <= ratio <= found.interval[1]
        )
        return False if is_ruled_out else None

    async def _vote(self, cell: Cell, *, as_constants: bool) -> bool | None:
        """Whether, in one round, the cell is nearer to the bad side's level than to the good's."""
        sides = [cell, self.good]
        values = await self.search.measure(sides, self.fresh, as_constants=as_constants)
        if len(values) < len(sides):
            return None
        good, ratio = values[self.good], self.step.change.ratio
        bad = good + self.step.difference if ratio is None else good * ratio
        return abs(values[cell] - bad) < abs(values[cell] - good)


def _interval_text(interval: tuple[float, float] | None) -> str:
    return f", {interval[0]:.2f} to {interval[1]:.2f} at {1 - RISK:.0%}" if interval else ""
