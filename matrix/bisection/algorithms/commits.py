"""Which commits to try next, where whole stretches of them may not build.

Releases that cannot be tested are few and cheap to meet. Each such commit costs a build.
"""

from itertools import groupby, pairwise

from matrix.bisection.algorithms.observations import Observation, Observations, segments, untested
from matrix.bisection.algorithms.transitions import Transition, next_probes, transitions

MAX_UNTESTABLE = 32
"""A gap with so many commits that say nothing is given up, and stays a range."""


def next_commits(seen: Observations, *, count: int = 1) -> list[int]:
    """`next_probes`, but it finds the ends of an untestable stretch before it looks inside."""
    seen = _given_up(seen)
    chosen = []
    for position in next_probes(seen, count=count):
        low, high = (position, position) if position in seen else _gap(seen, position)
        left = untested(seen, low, high)
        if len(left) < high - low - 1:
            runs = [
                [p for _, p in run] for _, run in groupby(enumerate(left), lambda e: e[1] - e[0])
            ]
            run = max(runs, key=lambda run: (run[0] == low + 1 or run[-1] == high - 1, len(run)))
            position = run[len(run) // 2]
        chosen.append(position)
    return list(dict.fromkeys(chosen))


def last_change(seen: Observations) -> Transition | None:
    """The last place at which the result surely changes. Its effect is the one that lasted."""
    return next(reversed(transitions(_given_up(seen))), None)


def _gap(seen: Observations, position: int) -> tuple[int, int]:
    """The nearest positions with evidence on each side of one that has not been visited."""
    tested = [p for p, point in seen.items() if point.outcomes]
    return max(p for p in tested if p < position), min(p for p in tested if p > position)


def _given_up(seen: Observations) -> Observations:
    """The observations, with what is left of each hopeless gap counted as untestable."""
    line, hopeless = segments(seen), dict[int, Observation]()
    for one, other in pairwise(line):
        left = untested(seen, one.last, other.first)
        if other.first - one.last - 1 - len(left) >= MAX_UNTESTABLE:
            hopeless |= dict.fromkeys(left, Observation())
    return {**seen, **hopeless}
