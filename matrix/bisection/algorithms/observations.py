"""What has been seen along a line: the values of one axis, with all else held."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from matrix.failures.status import VARYING, Outcome


@dataclass(frozen=True)
class Observation:
    """The outcomes seen at one position."""

    outcomes: tuple[Outcome, ...] = ()
    """Independent runs. With none, the position is untestable."""
    spent: bool = False
    """Whether running it again would give no further evidence."""
    key: str | None = None
    """Positions with one key share their runs, which then count once."""


Observations = Mapping[int, Observation]


@dataclass(frozen=True)
class Segment:
    """A position with evidence, or several in a row that are one and the same attempt."""

    first: int
    last: int
    point: Observation


def segments(seen: Observations) -> list[Segment]:
    """The positions with evidence, in order, with neighbours that share a key merged."""
    found: list[Segment] = []
    for position, point in sorted(_merge_varying(seen).items()):
        if found and point.key and point.key == found[-1].point.key:
            found[-1] = replace(found[-1], last=position)
        elif point.outcomes:
            found.append(Segment(position, position, point))
    return found


def untested(seen: Observations, low: int, high: int) -> list[int]:
    """The positions strictly between two that have not been visited."""
    return [position for position in range(low + 1, high) if position not in seen]


def spread(positions: list[int], count: int) -> list[int]:
    """Up to `count` of the positions, cutting them into equal parts."""
    count = min(count, len(positions))
    return [positions[(len(positions) + 1) * (n + 1) // (count + 1) - 1] for n in range(count)]


def _merge_varying(seen: Observations) -> Observations:
    """Once a position has failed three times and never alike, one-off texts are one failure."""
    distinct = {point.key or position: point for position, point in seen.items()}
    counts = Counter(o for point in distinct.values() for o in point.outcomes if o)
    once = {failure for failure, count in counts.items() if count == 1}
    if all(len(once.intersection(point.outcomes)) < 3 for point in seen.values()):
        return seen
    return {
        position: replace(p, outcomes=tuple(VARYING if o in once else o for o in p.outcomes))
        for position, p in seen.items()
    }
