"""The values that a run produces and stores: cells, attempts, results and findings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Self

from matrix.config.job import Job
from matrix.envs.lock import Recipe
from matrix.executor.task import Chain
from matrix.failures.judge import Fault
from matrix.failures.status import Failure, Outcome, Status
from matrix.steps.judging.names import METRICS

USAGE = ("seconds", "cpu_seconds", "peak_mb")
"""The metrics that every attempt has."""


class Origin(StrEnum):
    """Why a cell was run: for the sweep, for a search, or to probe an altered lock or model."""

    SWEEP = "sweep"
    SEARCH = "search"
    PROBE = "probe"


@dataclass(frozen=True)
class Cell:
    """A target stage, and a value for each axis that it and its ancestors use."""

    target: str
    axes: tuple[tuple[str, str], ...]
    overrides: tuple[tuple[str, Recipe], ...] = ()
    """Stages whose environments are not the ones that the axes would give."""
    candidate: str = ""
    """In a reduction, what stands in for the model."""

    @cached_property
    def values(self) -> dict[str, str]:
        """The value of each axis, by name."""
        return dict(self.axes)

    def at(self, changes: Mapping[str, str]) -> Self:
        """The cell with other values for those of these axes that it has."""
        axes = tuple([(name, changes.get(name, value)) for name, value in self.axes])
        return type(self)(self.target, axes, self.overrides, self.candidate)

    def up_to(self, stage: str, job: Job) -> "Cell":
        """The cell that stops at an earlier stage."""
        return Cell(stage, tuple((name, self.values[name]) for name in job.axes_of(stage)))


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One execution of a task, and how it ended."""

    uid: str
    key: str
    run: int
    lineage: Mapping[str, str]
    """For the key of everything upstream, the uid of the attempt that this one read."""
    status: Status
    fault: Fault | None
    metrics: Mapping[str, float]
    alone: bool
    node: str | None
    started_at: str
    finished_at: str | None = None
    device: str | None = None
    """The model and driver of the devices that it held."""
    held: Mapping[str, float] = field(default_factory=dict)
    """Amounts of `cpu`, `memory`, and its node's devices by name."""

    def judged_by(self, verdict: "Attempt") -> "Attempt":
        """This attempt, with the status and the figures that a judge gave to its outputs."""
        figures = {name: number for name, number in verdict.metrics.items() if name in METRICS}
        metrics = {**figures, **self.metrics}
        return replace(self, status=verdict.status, fault=verdict.fault, metrics=metrics)


@dataclass(frozen=True, kw_only=True)
class Result:
    """How a cell stands, given every attempt of its stages."""

    cell: Cell
    origin: Origin
    status: Status
    stage: str
    """The first stage that does not pass, or else the target."""
    fault: Fault | None
    attempts: Mapping[str, Attempt]
    """The deciding attempt of each stage that was reached, with its judge's verdict and figures."""
    verdicts: Mapping[str, Attempt] = field(default_factory=dict)
    """The deciding attempt of each judge, by the name of the stage that it judged."""
    rate: float | None = None
    """If flaky, the share of the stage's attempts that failed."""
    expected: str | None = None
    """The reason of the `[[expect]]` entry that covers it."""
    chain: Chain = field(default=Chain(()), compare=False)

    @property
    def outcome(self) -> Outcome:
        """The failure, or None for a pass."""
        return Failure(self.stage, self.fault.signature) if self.fault else None

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics of every stage that was reached, as `stage.name`."""
        return {
            f"{stage}.{name}": number
            for stage, attempt in self.attempts.items()
            for name, number in attempt.metrics.items()
        }


class FindingKind(StrEnum):
    """What differs: a pass fails, a failure passes, the failure changes, or a metric steps."""

    BREAK = "break"
    FIX = "fix"
    CHANGE = "change"
    METRIC = "metric"


@dataclass(frozen=True)
class Difference:
    """A package whose version in one stage's lock is part of a finding's cause."""

    stage: str
    package: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class MetricChange:
    """A metric's median on each side of a finding."""

    name: str
    before: float
    after: float
    direction: str
    ratio: float | None


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Two adjacent values of an axis between which the result changes, and the cause."""

    kind: FindingKind
    axis: str
    before: str
    after: str
    stage: str
    confidence: float
    cells: tuple[Cell, Cell]
    evidence: str
    attempt: Attempt | None = None
    """An attempt that shows the failure."""
    skipped: list[str] = field(default_factory=list)
    requires: dict[str, list[str]] = field(default_factory=dict)
    cause: list[Difference] = field(default_factory=list)
    rate: float | None = None
    metric: MetricChange | None = None
    works: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
