"""How a metric differs between two sides that were measured in rounds, and how sure that is.

A round measures each side once, in an order drawn at random. Whatever the machine does meanwhile,
a round's ratio is then as likely to lie above the true one as below it. The intervals rest on
that alone: they are those of a sign test, so they need neither independent nor normal noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from math import log
from statistics import median

Pair = tuple[float, float]
"""What the baseline and the other side gave in one round."""
Interval = tuple[float, float]

RISK = 0.05
"""The chance that any of the intervals, from the first round to the last, misses the truth."""
MAX_ROUNDS = 60
MARGIN = 0.05
"""Sides that are shown to be within this share of each other are the same."""
NARROW = 0.1
"""An interval is narrow if its ends are within this share of each other."""


class MetricVerdict(StrEnum):
    """How a metric stands to the baseline's."""

    SAME = "same"
    LOWER = "lower"
    HIGHER = "higher"
    UNCLEAR = "unclear"


@dataclass(frozen=True, kw_only=True)
class MetricRatio:
    """One metric on two sides: their medians, and the median of the rounds' ratios."""

    baseline: float
    value: float
    ratio: float | None
    """None unless every measurement of the baseline is above zero."""
    interval: Interval | None
    """Of the ratio. None too while the rounds are too few for one."""
    verdict: MetricVerdict

    @property
    def is_settled(self) -> bool:
        """Whether there is a verdict, with an interval that is narrow, or narrow for its size."""
        if self.verdict is MetricVerdict.UNCLEAR:
            return False
        if self.verdict is MetricVerdict.SAME or not self.interval or self.interval[0] <= 0:
            return True
        low, high = map(log, self.interval)
        # A small difference is the likeliest to be luck, and may yet turn out to be "the same".
        is_small = abs((self.ratio or 0) - 1) <= MARGIN
        narrow = log(1 + (MARGIN if is_small else NARROW))
        return high - low <= max(narrow, min(abs(low), abs(high)) / 2)


def compare_pairs(pairs: Sequence[Pair], *, floor: float = 0, risk: float = RISK) -> MetricRatio:
    """Compare two sides by their rounds so far. It may be asked again after every round.

    A relative difference that is shown to be below `floor` is none, however sure it is.
    """
    baseline, value = (median(side) for side in zip(*pairs, strict=True))
    ratios = [b / a for a, b in pairs] if all(a > 0 for a, _ in pairs) else []
    interval = sequential_interval(ratios, risk)
    verdict = MetricVerdict.UNCLEAR
    if differences := sequential_interval([b - a for a, b in pairs], risk):
        low, high = differences
        if low == high == 0 or _is_within(interval, floor):
            verdict = MetricVerdict.SAME
        elif low > 0 or high < 0:
            verdict = MetricVerdict.HIGHER if low > 0 else MetricVerdict.LOWER
        elif _is_within(interval, MARGIN):
            verdict = MetricVerdict.SAME
    ratio = median(ratios) if ratios else None
    return MetricRatio(
        baseline=baseline, value=value, ratio=ratio, interval=interval, verdict=verdict
    )


def compare_exact(baseline: float, value: float) -> MetricRatio:
    """Compare two numbers that have no noise, such as the sizes of two files."""
    return compare_pairs([(baseline, value)] * fewest_rounds())


def sequential_interval(values: Sequence[float], risk: float = RISK) -> Interval | None:
    """An interval for the median that holds however the decision to stop was made."""
    rank = _ranks(risk)[len(values)]
    ordered = sorted(values)
    return (ordered[rank - 1], ordered[-rank]) if rank else None


def fewest_rounds(risk: float = RISK) -> int:
    """How many rounds give the first interval."""
    return _ranks(risk).index(1)


def _is_within(interval: Interval | None, share: float) -> bool:
    return interval is not None and 1 - share <= interval[0] and interval[1] <= 1 + share


@cache
def _ranks(risk: float) -> list[int]:
    """For each number of rounds, which value from either end bounds the interval; 0 for none.

    The lower bound is wrong if fewer than `rank` values fell below the truth, and each does so
    like a fair coin. Half of the risk is spent on that, evenly over the logarithm of the rounds.
    """
    ranks, rank, spent = [0], 0, 0.0
    # The chance of each count of values below the truth, with no wrong bound so far.
    chances = [1.0]
    for rounds in range(1, MAX_ROUNDS + 1):
        chances = [(a + b) / 2 for a, b in zip([0, *chances], [*chances, 0], strict=True)]
        allowed = risk / 2 * log(rounds / 3) / log(MAX_ROUNDS / 3)
        while spent + chances[rank] <= allowed:
            spent += chances[rank]
            chances[rank] = 0
            rank += 1
        ranks.append(rank)
    return ranks
