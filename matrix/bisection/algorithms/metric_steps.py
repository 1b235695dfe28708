"""The search for a step in a metric, through noise. Like that for failures, it has no state.

Two positions differ when a rank test says so, which assumes nothing about the noise and shrugs
off a slow outlier.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import sqrt
from statistics import NormalDist, median

Samples = Mapping[int, Sequence[float]]
"""A position with no samples is untestable."""

FEWEST, MOST = 3, 24
SURE, LIKELY, HOPELESS = 0.004, 0.1, 0.25
"""Chances that noise alone would part two positions this clearly."""
SHARE = 0.3
"""The part of the difference between the ends that makes a step, and not a drift."""


@dataclass(frozen=True)
class MetricStep:
    """Two positions between which a metric's median changes by more than noise."""

    before: int
    after: int
    was: float
    now: float
    confidence: float


def next_samples(samples: Samples, *, floor: float = 0) -> list[int]:
    """The positions to measure next. A relative change below `floor` is no step."""
    tested = sorted(position for position, values in samples.items() if values)
    if few := [position for position in tested if len(samples[position]) < FEWEST]:
        return few
    if len(tested) < 2:
        return []
    if _p_value(samples, tested[0], tested[-1]) > SURE:
        return _repeats(samples, tested[0], tested[-1])
    for low, high in _candidates(samples, floor):
        between = [position for position in range(low + 1, high) if position not in samples]
        unsure = _p_value(samples, low, high) > (LIKELY if between else SURE)
        if probes := _repeats(samples, low, high) if unsure else between[len(between) // 2 :][:1]:
            return probes
    return []


def steps(samples: Samples, *, floor: float = 0) -> list[MetricStep]:
    """The steps that are certain, and have no unvisited position inside."""
    return [
        MetricStep(low, high, median(samples[low]), median(samples[high]), 1 - p_value)
        for low, high in sorted(_candidates(samples, floor))
        if (p_value := _p_value(samples, low, high)) <= SURE
        and all(position in samples for position in range(low, high))
    ]


def ends_differ(samples: Samples, *, floor: float = 0) -> bool:
    """Whether the outermost tested positions differ by more than noise and `floor`."""
    tested = sorted(position for position, values in samples.items() if values)
    if len(tested) < 2 or _p_value(samples, tested[0], tested[-1]) > SURE:
        return False
    first, last = median(samples[tested[0]]), median(samples[tested[-1]])
    return abs(last - first) > floor * abs(first)


def is_exact(values: Sequence[float]) -> bool:
    """Whether there are enough samples, all equal, to say that the metric never varies."""
    return len(values) >= FEWEST and len(set(values)) == 1


def _candidates(samples: Samples, floor: float) -> list[tuple[int, int]]:
    """Neighbours between which much of the ends' difference lies, the largest share first."""
    if not ends_differ(samples, floor=floor):
        return []
    levels = {position: median(values) for position, values in sorted(samples.items()) if values}
    whole = levels[max(levels)] - levels[min(levels)]
    shares = {(low, high): (levels[high] - levels[low]) / whole for low, high in pairwise(levels)}
    return sorted((pair for pair in shares if shares[pair] >= SHARE), key=lambda p: -shares[p])


def _repeats(samples: Samples, low: int, high: int) -> list[int]:
    """Which of two positions to measure again: both in turn, so that a slow spell slows both."""
    fewest = min(len(samples[low]), len(samples[high]))
    hopeless = fewest >= MOST // 3 and _p_value(samples, low, high) > HOPELESS
    if fewest >= MOST or hopeless or (is_exact(samples[low]) and is_exact(samples[high])):
        return []
    return [position for position in (low, high) if len(samples[position]) == fewest]


def _p_value(samples: Samples, low: int, high: int) -> float:
    """The two-sided p-value of the Mann-Whitney test, by its normal approximation."""
    first, second = samples[low], samples[high]
    if is_exact(first) and is_exact(second):
        return 1.0 if first[0] == second[0] else 0.001
    pairs = len(first) * len(second)
    above = sum((b > a) + (b == a) / 2 for a in first for b in second)
    deviation = sqrt(pairs * (len(first) + len(second) + 1) / 12)
    return 2 * NormalDist().cdf(-abs(above - pairs / 2) / deviation)
