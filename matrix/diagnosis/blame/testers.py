"""Runs commits, and tells for each whether it behaves like the good side or like the bad."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median
from typing import Protocol

from matrix.bisection.algorithms.observations import Observation
from matrix.bisection.algorithms.ratios import MetricVerdict, compare_pairs, fewest_rounds
from matrix.bisection.algorithms.transitions import RUNS_TO_RECUR, passes_needed
from matrix.bisection.failure_search import FIRM_PASSES
from matrix.bisection.rounds import is_noisy
from matrix.diagnosis.blame.builds import CommitBuilder
from matrix.diagnosis.blame.package import NoCommit
from matrix.failures.status import Failure, Outcome, Status
from matrix.formatting import count, error_line, short
from matrix.runner.history import Trial

BAD = Failure("", "as the bad side")
"""For the search, all that is like the bad side is one failure, and the good side passes."""
SAMPLES, MAX_ROUNDS = 5, 20
LEAST_SHARE = 0.3
"""Of the step between the releases: a commit that makes less of it is not named."""


class CommitTester(Protocol):
    """Gives the search its observations. Stored trials are taken in the order they were made."""

    async def check_ends(self, good: str, bad: str) -> str | None:
        """How the builds of the two releases differ from their wheels, if they do."""

    async def visit(self, sha: str) -> None:
        """Get one more piece of evidence about a commit."""

    def observation(self, sha: str) -> Observation | None:
        """What is known of a commit. None until it has been visited."""

    async def confirm(self, good: str, bad: str) -> str | None:
        """The evidence that two commits differ as the sides do. None if the search must go on."""


@dataclass(kw_only=True)
class FailureTester:
    """Compares a commit's signature with those of the finding. Any other tells nothing."""

    builder: CommitBuilder
    good: Outcome
    bad: Outcome
    """None if its text changes from run to run."""
    rate: float | None
    _trials: dict[str, list[Trial]] = field(default_factory=dict)
    _spent: set[str] = field(default_factory=set)

    async def check_ends(self, good: str, bad: str) -> str | None:
        for _ in range(max(RUNS_TO_RECUR, passes_needed(self.rate)) if self.rate else FIRM_PASSES):
            await self.visit(bad)
            if BAD in self._outcomes(bad) or not self._outcomes(bad):
                break
        if BAD not in self._outcomes(bad):
            return f"the bad one {self._how(bad)}"
        await self.visit(good)
        return None if self._outcomes(good) == (None,) else f"the good one {self._how(good)}"

    async def visit(self, sha: str) -> None:
        wanted = len(self._trials.setdefault(sha, [])) + 1
        if probe := await self.builder.probe(sha):
            self._trials[sha] = await self.builder.probes.trials(probe, lambda s: len(s) >= wanted)
        if len(self._trials[sha]) < wanted or not self._is_either(self._trials[sha][-1]):
            self._spent.add(sha)
        if probe and not self._outcomes(sha):
            self.builder.untestable[sha] = self._how(sha)

    def observation(self, sha: str) -> Observation | None:
        return Observation(self._outcomes(sha), sha in self._spent) if sha in self._trials else None

    async def confirm(self, good: str, bad: str) -> str | None:
        failures = self._outcomes(bad)
        rate = self.rate or (failures.count(BAD) / len(failures) if None in failures else None)
        needed = max(FIRM_PASSES, passes_needed(rate))
        if BAD in self._outcomes(good):
            raise NoCommit(f"{short(good)} and {short(bad)} both have the failure at times.")
        while len(self._outcomes(good)) < needed:
            if good in self._spent:
                raise NoCommit(f"{short(good)} does not end alike each time.")
            await self.visit(good)
            if BAD in self._outcomes(good):
                return None
        return ", ".join(map(self._tally, (good, bad)))

    def _is_bad(self, trial: Trial) -> bool:
        return trial.outcome == self.bad if self.bad else trial.outcome != self.good

    def _is_either(self, trial: Trial) -> bool:
        is_known = self._is_bad(trial) or trial.outcome == self.good
        return trial.attempt.status.is_evidence and is_known

    def _outcomes(self, sha: str) -> tuple[Outcome, ...]:
        trials = filter(self._is_either, self._trials[sha])
        return tuple(BAD if self._is_bad(trial) else None for trial in trials)

    def _how(self, sha: str) -> str:
        trials = self._trials[sha]
        if trials and self._is_either(trials[-1]):
            return "fails" if trials[-1].outcome else "passes"
        return f"ends otherwise: {_ending(trials)}"

    def _tally(self, sha: str) -> str:
        outcomes = self._outcomes(sha)
        if failed := outcomes.count(BAD):
            return f"{short(sha)} failed {failed} of {len(outcomes)}"
        ended = "failed as before" if self.good else "passed"
        return f"{short(sha)} {ended} {len(outcomes)} of {len(outcomes)}"


@dataclass(kw_only=True)
class MetricTester:
    """Puts a commit with the release whose level its metric is nearer to."""

    builder: CommitBuilder
    name: str
    good: float
    bad: float
    """The levels of the wheels, until `check_ends` has measured those of the builds."""
    _is_exact: bool = False
    _taken: Counter[str] = field(default_factory=Counter)
    _is_bad: dict[str, bool | None] = field(default_factory=dict)
    _confirmed: dict[tuple[str, str], str] = field(default_factory=dict)

    async def check_ends(self, good: str, bad: str) -> str | None:
        pairs = await self._rounds(good, bad, 2)
        self._is_exact = len(pairs) == 2 and pairs[0] == pairs[1] and not is_noisy(self.name)
        if pairs and not self._is_exact:
            pairs += await self._rounds(good, bad, SAMPLES - 2)
        for side, sha in (("good", good), ("bad", bad)):
            if sha in self.builder.untestable:
                return f"the {side} one {self.builder.untestable[sha]}"
        low, high = (median(side) for side in zip(*pairs, strict=True))
        # This machine may be quicker or slower than the one of the finding.
        scale = abs(low / self.good) if low and self.good else 1
        if (high - low) / ((self.bad - self.good) * scale) < 0.5:
            return f"{self.name} is {low:.4g} in the good one and {high:.4g} in the bad one"
        self.good, self.bad = low, high
        self._is_bad |= {good: False, bad: True}
        return None

    async def visit(self, sha: str) -> None:
        shares: list[float] = []
        while len(shares) < SAMPLES and (value := await self._measure(sha)) is not None:
            shares.append((value - self.good) / (self.bad - self.good))
            is_clear = len(shares) > 1 and (max(shares) < 0.25 or min(shares) > 0.75)
            if is_clear or self._is_exact:
                break
        self._is_bad[sha] = None if sha in self.builder.untestable else median(shares) > 0.5

    def observation(self, sha: str) -> Observation | None:
        if sha not in self._is_bad:
            return None
        # The search is to take it as settled: `confirm` has the last word.
        outcomes = () if self._is_bad[sha] is None else (BAD if self._is_bad[sha] else None,)
        return Observation(outcomes * SAMPLES, spent=True)

    async def confirm(self, good: str, bad: str) -> str | None:
        if (good, bad) not in self._confirmed:
            self._confirmed[good, bad] = await self._compare(good, bad)
        return self._confirmed[good, bad]

    async def _compare(self, good: str, bad: str) -> str:
        """Measure two commits afresh, since the measurements that chose them may be outliers."""
        step = self.bad - self.good
        verdict = MetricVerdict.HIGHER if step > 0 else MetricVerdict.LOWER
        pairs: list[tuple[float, float]] = []
        while len(pairs) < MAX_ROUNDS and (more := await self._rounds(good, bad, 1, len(pairs))):
            pairs += more
            found = compare_pairs(pairs * (fewest_rounds() if self._is_exact else 1))
            share = (found.value - found.baseline) / step
            if found.verdict is verdict and share >= LEAST_SHARE:
                part = f", which is {share:.0%} of the releases' step" * (share < 0.75)
                return (
                    f"{self.name} is {found.baseline:.4g} at {short(good)} and {found.value:.4g} "
                    f"at {short(bad)} in {count(len(pairs), 'round')}{part}"
                )
            if found.verdict is not MetricVerdict.UNCLEAR:
                break
        raise NoCommit(
            f"the search ended between {short(good)} and {short(bad)}, but measured again they do "
            "not show the step. It may be spread over many commits, or the machine may be busy."
        )

    async def _rounds(
        self, good: str, bad: str, number: int, start: int = 0
    ) -> list[tuple[float, float]]:
        """So many measurements of both, each going first in turn; fewer if one gives none."""
        pairs = []
        for at in range(start, start + number):
            values = {sha: await self._measure(sha) for sha in (good, bad)[:: -1 if at % 2 else 1]}
            one, other = values[good], values[bad]
            if one is None or other is None:
                break
            pairs.append((one, other))
        return pairs

    async def _measure(self, sha: str) -> float | None:
        """A measurement of a commit that has not been used yet."""
        if not (probe := await self.builder.probe(sha)):
            return None
        self._taken[sha] += 1
        probes, wanted = self.builder.probes, self._taken[sha]
        trials = await probes.trials(probe, lambda seen: len(seen) >= wanted)
        attempt = trials[-1].path.get(probes.stage) if len(trials) == wanted else None
        has_ended = attempt and attempt.status in (Status.PASS, Status.MISMATCH)
        if attempt and has_ended and self.name in attempt.metrics:
            return attempt.metrics[self.name]
        self.builder.untestable[sha] = f"gives no {self.name}: {_ending(trials)}"
        return None


def _ending(trials: list[Trial]) -> str:
    if not trials:
        return "its environment cannot be installed"
    fault = trials[-1].attempt.fault
    return error_line(fault.signature, fault.message) if fault else "it passes"
