"""The search for where failures begin and end along a line, and what to run to become sure.

It is a function of what has been seen, so resuming it and probing in parallel need no code of their
own.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import ceil, log, log2, prod

from matrix.bisection.algorithms.observations import (
    Observations,
    Segment,
    segments,
    spread,
    untested,
)
from matrix.bisection.algorithms.posterior import Posterior, Tally, posterior_of
from matrix.failures.status import Failure, Outcome

CONFIDENCE = 0.99
RUNS_TO_RECUR = 14
"""Runs before a failure that does not show is given up on. At a rate of 30% it hides from 0.7%."""
RUNS_AT_ONE_POSITION = 60
RUNS_ON_ONE_LINE = 300
"""Repeats stop here, and what is not settled by then is reported as such."""
LEAST_CONFIDENCE = 0.9


@dataclass(frozen=True)
class Transition:
    """Two tested positions with different results, and nothing testable between them."""

    before: int
    after: int
    was: Outcome
    now: Outcome
    confidence: float
    rate: float | None
    """How often the failure shows, if not always."""


def next_probes(seen: Observations, *, count: int = 1) -> list[int]:
    """The positions whose results would narrow the transitions most; none once they are settled."""
    ranges = _ranges(seen)
    probes = [position for r in ranges for position in r.narrowing(count)]
    repeats = sum(len(point.outcomes) - 1 for point in seen.values() if point.outcomes)
    if not probes and repeats < RUNS_ON_ONE_LINE:
        probes = [position for r in ranges for position in r.confirming(count)]
    return list(dict.fromkeys(probes))[:count]


def likely_probes(seen: Observations, running: Sequence[int], *, count: int = 1) -> list[int]:
    """The positions that come next for some result of the running probes, widest range first."""
    line = segments(seen)
    parts = [
        untested(seen, low, high)
        for left, right in pairwise(line)
        if {*left.point.outcomes} != {*right.point.outcomes}
        if (inside := sorted(p for p in running if left.last < p < right.first))
        for low, high in pairwise([left.last, *inside, right.first])
    ]
    return [p for part in sorted(parts, key=len, reverse=True) for p in spread(part, count)]


def outward_probes(seen: Observations, start: int, size: int) -> list[int]:
    """Stride away from a failure, twice as far each time, until a pass on each side."""
    probes = []
    for step, end in ((-1, 0), (1, size - 1)):
        side = sorted((p for p in seen if (p - start) * step >= 0), key=lambda p: p * step)
        edge = [p for p in side if seen[p].outcomes][-1]
        if not any(seen[edge].outcomes):
            continue
        if side[-1] != end:
            probes.append(min(max(2 * side[-1] - start + step, 0), size - 1))
        elif edge != end:
            # The strides ran into releases that cannot be tested: look for the last that can.
            probes += spread(untested(seen, *sorted((edge, side[side.index(edge) + 1]))), 1)
    return probes


def transitions(seen: Observations) -> list[Transition]:
    """The places where the result surely changes. It may also change where no probe looked."""
    line, ranges = segments(seen), _ranges(seen)
    found = []
    for gap in sorted({gap for r in ranges for gap in r.edges}):
        sure = [r for r in ranges if gap in r.edges and r.confidence(gap) >= LEAST_CONFIDENCE]
        if not sure:
            continue
        sides = [next((r for r in sure if r.is_at[i]), None) for i in (gap, gap + 1)]
        usual = [_usual(line[i].point.outcomes) for i in (gap, gap + 1)]
        was, now = (r.failure if r else other for r, other in zip(sides, usual, strict=True))
        confidence = prod(r.confidence(gap) for r in sides if r)
        rate = next(r for r in reversed(sides) if r).rate
        if was != now:
            before, after = line[gap].last, line[gap + 1].first
            found.append(Transition(before, after, was, now, confidence, rate))
    return found


def passes_needed(rate: float | None) -> int:
    """How many passes in a row show that a failure of this rate is not there."""
    # A rate measured on few runs may well be too high.
    return 1 if rate is None else min(ceil(log(1 - CONFIDENCE) / log(1 - 0.75 * rate)), 30)


class FailureRange:
    """Where one failure is along a line. Gap `i` lies between the segments `i` and `i + 1`."""

    def __init__(self, failure: Failure, tested: Sequence[Segment], seen: Observations) -> None:
        self.failure = failure
        self._segments = tested
        self._seen = seen
        hits = [(s, s.point.outcomes.count(failure)) for s in tested]
        self._tallies = tuple(Tally(s.first, n, len(s.point.outcomes) - n) for s, n in hits)
        self.hits = sum(tally.hits for tally in self._tallies)
        self.is_intermittent = any(tally.hits and tally.misses for tally in self._tallies)

    @cached_property
    def posterior(self) -> Posterior:
        return posterior_of(self._tallies)

    @cached_property
    def is_at(self) -> list[bool]:
        """Whether each segment has the failure. No pass counts as luck until one goes both ways."""
        if self.is_intermittent:
            return [chance > 0.5 for chance in self.posterior.faulty]
        return [tally.hits > 0 for tally in self._tallies]

    @cached_property
    def edges(self) -> list[int]:
        return [i for i in range(len(self._segments) - 1) if self.is_at[i] != self.is_at[i + 1]]

    @property
    def rate(self) -> float | None:
        """The share of runs that fail where the fault is, if some do not."""
        faulty = [tally for tally, at in zip(self._tallies, self.is_at, strict=True) if at]
        misses = sum(tally.misses for tally in faulty)
        return 1 - misses / sum(t.hits + t.misses for t in faulty) if misses else None

    def confidence(self, gap: int) -> float:
        """The chance that the failure begins or ends in this gap; 0 until it failed twice alike."""
        confirmed = self._tallies[self._failing_side(gap)].hits >= 2
        return self.posterior.flips[gap] if confirmed and not self._untested(gap) else 0.0

    def narrowing(self, count: int) -> list[int]:
        """Untested positions in which a steady failure begins or ends."""
        if self.is_intermittent:
            return []
        untried = {gap: self._untested(gap) for gap in self.edges}
        gaps = [left for gap, left in untried.items() if left and not self._is_vague(gap)]
        return [p for gap in gaps for p in spread(gap, max(1, count // len(gaps)))]

    def confirming(self, count: int) -> list[int]:
        """The runs that would do most to settle what is still in doubt."""
        if self.hits == 1:
            lone = next(i for i, tally in enumerate(self._tallies) if tally.hits)
            first = self._segments[lone].point.outcomes.index(self.failure)
            return self._repeatable([lone], limit=first + RUNS_TO_RECUR)
        doubtful = [gap for gap in self.edges if self.confidence(gap) < CONFIDENCE]
        if not self.is_intermittent:
            return [position for gap in doubtful for position in self._best_sides(gap)]
        if not doubtful and (self.edges or self.posterior.uniform >= CONFIDENCE):
            return []
        likely = [g for g in doubtful if self.posterior.flips[g] > 0.5 and not self._untested(g)]
        return [p for gap in likely for p in self._best_sides(gap)] or self._most_informative(count)

    def _untested(self, gap: int) -> list[int]:
        return untested(self._seen, self._segments[gap].last, self._segments[gap + 1].first)

    def _failing_side(self, gap: int) -> int:
        return gap if self.is_at[gap] else gap + 1

    def _is_vague(self, gap: int) -> bool:
        """Two one-off texts side by side may be one failure with noise in it: repeat first."""
        sides = [self._segments[i].point for i in (gap, gap + 1)]
        everywhere = [outcome for segment in self._segments for outcome in segment.point.outcomes]
        once = [all(o and everywhere.count(o) == 1 for o in side.outcomes) for side in sides]
        return all(once) and not any(side.spent for side in sides)

    def _repeatable(self, indices: Sequence[int], limit: int = RUNS_AT_ONE_POSITION) -> list[int]:
        chosen = (self._segments[i] for i in indices)
        return [s.first for s in chosen if not s.point.spent and len(s.point.outcomes) < limit]

    def _best_sides(self, gap: int) -> list[int]:
        """The two sides, first the one whose repeat should add more if the transition is here."""
        failing = self._failing_side(gap)
        passing = 2 * gap + 1 - failing
        if self._tallies[failing].hits < 2:
            return self._repeatable([failing]) and self._repeatable([failing, passing])
        rate = self.rate or 1
        on_failing = rate * self._odds_after(gap, failing, hit=True)
        if rate < 1:
            on_failing += (1 - rate) * self._odds_after(gap, failing, hit=False)
        is_better = on_failing > self._odds_after(gap, passing, hit=False)
        return self._repeatable([failing, passing] if is_better else [passing, failing])

    def _odds_after(self, gap: int, side: int, *, hit: bool) -> float:
        """The log odds of a transition in this gap, were one more run to go this way."""
        position, hits, misses = self._tallies[side]
        repeated = Tally(position, hits + hit, misses + (not hit))
        tallies = (*self._tallies[:side], repeated, *self._tallies[side + 1 :])
        chance = posterior_of(tallies).flips[gap]
        return log2(max(chance, 1e-300) / max(1 - chance, 1e-300))

    def _most_informative(self, count: int) -> list[int]:
        """The positions where one run says most about whether they have the fault."""
        faulty, rate = self.posterior.faulty, self.posterior.rate
        chances = {p: faulty[i] for i in range(len(self._segments)) for p in self._repeatable([i])}
        for gap in range(len(self._segments) - 1):
            low, high = self._segments[gap].last, self._segments[gap + 1].first
            slope = (faulty[gap + 1] - faulty[gap]) / (high - low)
            chances |= {p: faulty[gap] + slope * (p - low) for p in self._untested(gap)}
        gains = {p: _entropy(u * rate) - u * _entropy(rate) for p, u in chances.items()}
        return sorted(gains, key=gains.__getitem__, reverse=True)[:count]


def _entropy(chance: float) -> float:
    return -sum(p * log2(p) for p in (chance, 1 - chance) if p > 0)


def _ranges(seen: Observations) -> list[FailureRange]:
    line = segments(seen)
    failures = dict.fromkeys(o for segment in line for o in segment.point.outcomes if o)
    return [FailureRange(failure, line, seen) for failure in failures] if len(line) > 1 else []


def _usual(outcomes: tuple[Outcome, ...]) -> Outcome:
    return None if None in outcomes else Counter(outcomes).most_common(1)[0][0]
