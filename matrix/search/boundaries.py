"""The search for failures. It is a function of what has been seen, so resuming it and probing in
parallel need no code of their own."""

from collections import Counter
from dataclasses import dataclass
from math import ceil, log, prod

from matrix.search.observations import Outcome, Seen, spread, stretches, untested
from matrix.search.trail import CONFIDENCE, Trail

RUNS_ON_ONE_LINE = 300
"""Repeats stop here, and what is not settled by then is reported as such."""
LEAST_CONFIDENCE = 0.9


@dataclass(frozen=True)
class Boundary:
    """Two tested positions with different results, and nothing testable between them."""

    before: int
    after: int
    was: Outcome
    now: Outcome
    confidence: float
    rate: float | None
    """How often the failure shows, if not always."""


def next_probes(seen: Seen, *, count: int = 1) -> list[int]:
    """The positions whose results would narrow the boundaries most; none once they are settled."""
    trails = _trails(seen)
    probes = [position for trail in trails for position in trail.narrowing(count)]
    repeats = sum(len(point.outcomes) - 1 for point in seen.values() if point.outcomes)
    if not probes and repeats < RUNS_ON_ONE_LINE:
        probes = [position for trail in trails for position in trail.confirming(count)]
    return list(dict.fromkeys(probes))[:count]


def outward_probes(seen: Seen, start: int, size: int) -> list[int]:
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


def boundaries(seen: Seen) -> list[Boundary]:
    """Each says that the result changes there, and nothing about changes that no probe met."""
    line, trails = stretches(seen), _trails(seen)
    found = []
    for gap in sorted({gap for trail in trails for gap in trail.edges}):
        sure = [t for t in trails if gap in t.edges and t.confidence(gap) >= LEAST_CONFIDENCE]
        if not sure:
            continue
        sides = [next((t for t in sure if t.is_at[i]), None) for i in (gap, gap + 1)]
        was, now = (
            trail.failure if trail else _usual(line[i].point.outcomes)
            for i, trail in enumerate(sides, gap)
        )
        confidence = prod(trail.confidence(gap) for trail in sides if trail)
        rate = next(trail for trail in reversed(sides) if trail).rate
        if was != now:
            found.append(Boundary(line[gap].last, line[gap + 1].first, was, now, confidence, rate))
    return found


def passes_needed(rate: float | None) -> int:
    """How many passes in a row show that a failure of this rate is not there."""
    # A rate measured on few runs may well be too high.
    return 1 if rate is None else min(ceil(log(1 - CONFIDENCE) / log(1 - 0.75 * rate)), 30)


def _trails(seen: Seen) -> list[Trail]:
    line = stretches(seen)
    failures = dict.fromkeys(o for stretch in line for o in stretch.point.outcomes if o)
    return [Trail(failure, line, seen) for failure in failures] if len(line) > 1 else []


def _usual(outcomes: tuple[Outcome, ...]) -> Outcome:
    return None if None in outcomes else Counter(outcomes).most_common(1)[0][0]
