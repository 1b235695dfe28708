"""Searches one line for steps in a metric. Every attempt that it counts ran alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from matrix.bisection.algorithms.metric_steps import (
    FEWEST,
    MetricStep,
    ends_differ,
    is_exact,
    next_samples,
    steps,
)
from matrix.bisection.context import SearchContext
from matrix.bisection.line import AxisLine, Boundary
from matrix.config.job import Job
from matrix.errors import InputError, suggestion
from matrix.failures.status import Status
from matrix.formatting import short
from matrix.records import USAGE, Attempt, Cell, Finding, FindingKind, MetricChange
from matrix.runner.cells import is_excluded

NOISY = (*USAGE, "latency_ms", "compile_seconds")
NOISE_FLOOR = 0.05
"""Time and memory differ a little between any two environments, and that is no step."""


def check_metric(job: Job, metric: str) -> None:
    """Refuse a `--metric` that names a stage which the job lacks."""
    stage, dot, _ = metric.partition(".")
    if dot and stage not in job.stages and len(job.stages) > 1:
        raise InputError(
            f'--metric {metric}: there is no stage "{stage}". {suggestion(stage, job.stages)}'
        )


@dataclass(frozen=True)
class MetricSearch:
    """Measures one metric of one stage, and finds the steps in it."""

    context: SearchContext
    stage: str
    name: str

    @classmethod
    def of(cls, context: SearchContext, metric: str, target: str) -> "MetricSearch":
        """The search for `stage.name`, or for a bare name in the target."""
        stage, _, name = metric.partition(".")
        has_stage = name and stage in context.job.stages
        return cls(context, stage, name) if has_stage else cls(context, target, metric)

    @property
    def floor(self) -> float:
        """The relative change below which there is no step."""
        return NOISE_FLOOR if self.name in NOISY else 0

    def samples(self, cell: Cell) -> list[float]:
        """This run's measurements; an earlier run's too, for a number that never varies."""
        every = self._measured(cell)
        if self.name in NOISY or not is_exact([attempt.metrics[self.name] for attempt in every]):
            every = [a for a in every if a.alone and a.run == self.context.log.run]
        return [attempt.metrics[self.name] for attempt in every]

    async def measure(self, cell: Cell, fresh: frozenset[str], count: int) -> list[float]:
        """At least `count` samples, or none if the cell cannot give them."""
        if is_excluded(self.context.job, cell):
            return []
        await self.context.runner.run(cell)
        for _ in range(count + FEWEST):
            if len(self.samples(cell)) < count and self._measured(cell):
                await self.context.runner.repeat(cell, fresh)
        return self.samples(cell) if len(self.samples(cell)) >= count else []

    async def boundaries(self, line: AxisLine) -> list[Boundary]:
        """The steps between each two neighbours among the line's starting positions."""
        found = []
        start = [p for p in line.start if await self.measure(line.cell(p), line.fresh, 1)]
        for ends in pairwise(start):
            samples = await self._search(line.cell, ends, line.fresh, line)
            found += [self._boundary(line, s, samples) for s in steps(samples, floor=self.floor)]
        return found

    async def symptom(self, good: Cell, bad: Cell, fresh: frozenset[str]) -> "MetricSymptom | None":
        """What sets two cells apart, if the metric does."""
        samples = await self._search([good, bad].__getitem__, (0, 1), fresh, None)
        if not ends_differ(samples, floor=self.floor):
            return None
        return MetricSymptom(self, fresh, median(samples[0]), median(samples[1]))

    def _measured(self, cell: Cell) -> list[Attempt]:
        attempts = (t.path.get(self.stage) for t in self.context.runner.trials(cell, [self.stage]))
        return [
            attempt
            for attempt in filter(None, attempts)
            if attempt.status in (Status.PASS, Status.MISMATCH) and self.name in attempt.metrics
        ]

    async def _search(
        self,
        cell: Callable[[int], Cell],
        ends: Sequence[int],
        fresh: frozenset[str],
        line: AxisLine | None,
    ) -> dict[int, list[float]]:
        samples: dict[int, list[float]] = {}
        probes, rechecked, subject = list(ends), set(), line.axis if line else self.name
        while probes:
            at = ", ".join(short(line.values[p]) for p in probes) if line else "both ends"
            with self.context.progress.searching(subject, f"measuring {at}"):
                for position in probes:
                    count = len(samples.get(position, ())) + 1
                    samples[position] = await self.measure(cell(position), fresh, count)
            probes = next_samples(samples, floor=self.floor)
            for position in [] if probes else self._unconfirmed(cell, samples, line):
                if position not in rechecked:
                    rechecked.add(position)
                    await self.context.runner.repeat(cell(position), fresh, execute=True)
                    samples[position] = []  # Its stored numbers may no longer count.
                    probes.append(position)
        return samples

    def _unconfirmed(
        self, cell: Callable[[int], Cell], samples: dict[int, list[float]], line: AxisLine | None
    ) -> list[int]:
        """The sides of steps that rest on numbers of different runs, and that this run lacks."""
        found = []
        for step in steps(samples, floor=self.floor):
            runs = {p: {a.run for a in self._measured(cell(p))} for p in (step.before, step.after)}
            both = set.intersection(*runs.values())
            if not (line.is_confirmed(self.context, list(runs), both) if line else both):
                found += [p for p in runs if self.context.log.run not in runs[p]]
        return found

    def _boundary(
        self, line: AxisLine, step: MetricStep, samples: dict[int, list[float]]
    ) -> Boundary:
        skipped, notes = line.skipped(self.context, step.before, step.after)
        change = MetricChange(
            name=f"{self.stage}.{self.name}",
            before=step.was,
            after=step.now,
            direction="up" if step.now > step.was else "down",
            ratio=step.now / step.was if step.was else None,
        )
        before, after = line.cell(step.before), line.cell(step.after)
        finding = Finding(
            kind=FindingKind.METRIC,
            axis=line.axis,
            before=line.values[step.before],
            after=line.values[step.after],
            stage=self.stage,
            confidence=int(step.confidence * 1000) / 1000,
            cells=(before, after),
            evidence=f"medians of {len(samples[step.before])} and {len(samples[step.after])} runs",
            skipped=skipped,
            metric=change,
            works=[line.pin(line.values[step.before])],
            notes=notes,
        )
        symptom = MetricSymptom(self, line.fresh, step.was, step.now)
        return Boundary(finding, line, symptom, bad=after, good=before, good_passes=True)


@dataclass(frozen=True)
class MetricSymptom:
    """A `Symptom` that is a metric's level: nearer to the median `bad` than to `good`."""

    search: MetricSearch
    fresh: frozenset[str]
    good: float
    bad: float

    async def shows(self, cell: Cell, *, firmly: bool = False) -> bool | None:
        """Whether the cell's median is nearer the bad side's; None if it gives no samples."""
        if not (samples := await self.search.measure(cell, self.fresh, FEWEST + 2 * firmly)):
            return None
        return abs(median(samples) - self.bad) < abs(median(samples) - self.good)

    async def tells_apart(self, good: Cell, bad: Cell) -> bool | None:
        """Whether the two differ in the same direction. Other axes may move the level of both."""
        other = await self.search.symptom(good, bad, self.fresh)
        if not all(map(self.search.samples, (good, bad))):
            return None
        return other is not None and (other.bad > other.good) == (self.bad > self.good)
