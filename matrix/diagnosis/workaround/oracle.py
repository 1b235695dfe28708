"""Whether a probe is cured: a failure is gone, or a metric is back at the good side's level."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Protocol

from matrix.bisection.algorithms.cures import Effect
from matrix.diagnosis.workaround.probes import Probe, ProbeRunner
from matrix.failures.status import Outcome, Status
from matrix.runner.history import Trial

METRIC_SAMPLES = 5
NEAR = 0.25
"""The share of the gap between the two sides within which a metric is at one side's level."""


class CureOracle(Protocol):
    """Judges probes."""

    async def effect(self, probe: Probe) -> Effect:
        """What the probe's change does, on little evidence."""

    async def confirm(self, probe: Probe) -> bool:
        """Whether it cures, on as much evidence as a finding's good side needs."""


@dataclass(frozen=True, kw_only=True)
class FailureOracle:
    """A probe is cured if its whole chain passes often enough in a row."""

    probes: ProbeRunner
    failure: Outcome
    """How the bad side fails. None if that changes from run to run."""
    tries: int
    """How many passes in a row show that the failure is not there."""
    firm_tries: int

    async def effect(self, probe: Probe) -> Effect:
        """What the probe's change does to the failure."""
        trials = await passes(self.probes, probe, self.tries)
        if all_pass(trials, self.tries):
            return Effect.CURES
        is_same = not self.failure or (trials and trials[-1].outcome == self.failure)
        return Effect.NONE if is_same else Effect.OTHER_FAILURE

    async def confirm(self, probe: Probe) -> bool:
        """Whether it passes `firm_tries` times, and has never failed."""
        await passes(self.probes, probe, self.firm_tries)
        return all_pass(self.probes.runner.trials(probe.cell, probe.fresh), self.firm_tries)


@dataclass(frozen=True, kw_only=True)
class MetricOracle:
    """A probe is cured if it passes, and its metric is near the good side's or beyond it."""

    probes: ProbeRunner
    name: str
    good: float
    bad: float

    async def effect(self, probe: Probe) -> Effect:
        """The effect that two measurements of three agree on."""

        def agree(trials: list[Trial]) -> bool:
            effects = [self._effect_of([trial]) for trial in trials]
            return len(trials) == 3 or len(set(effects)) < len(effects) or _has_failed(trials)

        return self._effect_of(await self.probes.trials(probe, agree))

    async def confirm(self, probe: Probe) -> bool:
        """Whether the median of several measurements is at the good side's level."""
        trials = await passes(self.probes, probe, METRIC_SAMPLES)
        return len(trials) == METRIC_SAMPLES and self._effect_of(trials) is Effect.CURES

    def _effect_of(self, trials: Sequence[Trial]) -> Effect:
        if (level := level_of(trials, self.probes.stage, self.name)) is None:
            return Effect.OTHER_FAILURE
        share = (level - self.good) / (self.bad - self.good)
        if share <= NEAR:
            return Effect.CURES
        # What is much worse than the bad side may hide a cure behind the cost of other switches.
        return Effect.NONE if share <= 1 + NEAR else Effect.OTHER_FAILURE


async def passes(probes: ProbeRunner, probe: Probe, count: int) -> list[Trial]:
    """So many trials of a probe, or fewer of which the last did not pass."""
    return await probes.trials(probe, lambda seen: len(seen) >= count or _has_failed(seen))


def all_pass(trials: Sequence[Trial], count: int) -> bool:
    """Whether there are at least so many trials, and each has passed."""
    return len(trials) >= count and not _has_failed(trials)


async def in_turns(
    probes: ProbeRunner, sides: Mapping[Probe, int], count: int
) -> list[list[Trial]]:
    """So many trials of each probe, one at a time, so that a slow spell slows them all.

    `sides` gives for each probe how many of its first trials to leave out.
    """
    trials: list[list[Trial]] = []
    for number in range(1, count + 1):
        trials = [(await passes(probes, side, n + number))[n:] for side, n in sides.items()]
    return trials


def level_of(trials: Sequence[Trial], stage: str, name: str) -> float | None:
    """The median of a stage's metric, if every trial has passed and has it."""
    reached = (trial.path[stage].metrics for trial in trials if stage in trial.path)
    numbers = [metrics[name] for metrics in reached if name in metrics]
    return median(numbers) if all_pass(trials, 1) and len(numbers) == len(trials) else None


def _has_failed(trials: Sequence[Trial]) -> bool:
    return any(trial.attempt.status is not Status.PASS for trial in trials)
