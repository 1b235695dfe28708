"""The search for a step in a metric, through noise. Like that for failures, it has no state.

Two positions are compared only by the rounds that measured both. Measurements from different
times never meet, so a slow spell of the machine cannot pass for a slow release.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise
from statistics import median

from matrix.bisection.algorithms.ratios import (
    MAX_ROUNDS,
    MetricRatio,
    MetricVerdict,
    Pair,
    compare_pairs,
    fewest_rounds,
)

Gap = tuple[int, int]
APART = (MetricVerdict.LOWER, MetricVerdict.HIGHER)

STEP_RISK = 0.004
"""The chance that noise alone ever parts two positions, over all the looks at their rounds."""
SHARE = 0.3
"""The part of the difference between the ends that makes a step, and not a drift."""
LEAD_TO_SPLIT, LEAD_TO_CLEAR = 2, 4
"""By how many rounds those that see a step in a gap must lead, or trail, those that do not."""
MAX_ROUNDS_TO_SPLIT = 8
"""A gap that is still in doubt after these is split anyway."""
MIN_DISSENT, DISSENT_SHARE = 5, 1 / 3
"""With this many rounds against the majority, and this share, two positions are given up."""


class Trend(Enum):
    """What lies between two ends that have no step."""

    NOISE = auto()
    """No difference was shown."""
    SMALL = auto()
    """If they differ, it is by less than the floor."""
    DRIFT = auto()
    """They differ, and no part of the way holds enough of that for a step."""
    UNLOCATED = auto()
    """They differ, and the noise hides where."""


@dataclass(frozen=True)
class MetricStep:
    """Two positions, with none between them that can be tested, whose metrics differ."""

    before: int
    after: int
    change: MetricRatio
    difference: float
    """The median of the rounds' differences."""
    rounds: int
    confidence: float = 1 - STEP_RISK


@dataclass(frozen=True, kw_only=True)
class MetricRounds:
    """All that has been measured between two ends, and what follows from it."""

    ends: Gap
    rounds: Sequence[Mapping[int, float]] = ()
    """Each has the value of some positions, measured one after another in random order."""
    untestable: Set[int] = frozenset()
    floor: float = 0
    """Ends that differ by less than this share have no step between them."""

    def next_round(self) -> list[int]:
        """The positions to measure next, in any order; none once the search is over."""
        if not self.untestable.isdisjoint(self.ends):
            return []
        if self._is_open(self.ends) and not self._are_ends_close():
            return list(self.ends)
        if not self._ends_differ():
            return []
        found = sum(self._share((step.before, step.after)) for step in self.steps())
        for gap in sorted(self._gaps(), key=self._share, reverse=True):
            lead = self._lead(gap)
            # A gap that shows no step is worth another look only while one may still be missing.
            if self._share(gap) < SHARE and (found > 1 - SHARE or lead <= -LEAD_TO_CLEAR):
                continue
            if between := self._between(gap):
                is_due = lead >= LEAD_TO_SPLIT or len(self.pairs(gap)) >= MAX_ROUNDS_TO_SPLIT
                return [*gap, between[len(between) // 2]] if is_due else list(gap)
            if self._is_open(gap):
                return list(gap)
        return []

    def steps(self) -> list[MetricStep]:
        """The steps that have been shown, in order."""
        return [
            MetricStep(*gap, compare_pairs(pairs), median(b - a for a, b in pairs), len(pairs))
            for gap in (self._gaps() if self._ends_differ() else ())
            if not self._between(gap) and self._share(gap) >= SHARE and self._is_parted(gap)
            for pairs in [self.pairs(gap)]
        ]

    def trend(self) -> Trend:
        """Why a search that is over has no step."""
        if not self._ends_differ():
            pairs = self.pairs(self.ends)
            is_apart = pairs and compare_pairs(pairs).verdict in APART
            is_small = self._is_parted(self.ends) or (is_apart and self._are_ends_close())
            return Trend.SMALL if is_small else Trend.NOISE
        is_spread = all(self._lead(gap) <= -LEAD_TO_CLEAR for gap in self._gaps())
        return Trend.DRIFT if is_spread else Trend.UNLOCATED

    def pairs(self, gap: Gap) -> list[Pair]:
        """The values of two positions in each round that has both."""
        low, high = gap
        both = [(r[low], r[high]) for r in self.rounds if low in r and high in r]
        return both[:MAX_ROUNDS]

    def _gaps(self) -> list[Gap]:
        tested = {position for values in self.rounds for position in values} - self.untestable
        return list(pairwise(sorted(tested)))

    def _between(self, gap: Gap) -> list[int]:
        return [
            position for position in range(gap[0] + 1, gap[1]) if position not in self.untestable
        ]

    def _shares(self, gap: Gap) -> list[float]:
        whole = median(b - a for a, b in self.pairs(self.ends))
        return [(b - a) / whole for a, b in self.pairs(gap)]

    def _share(self, gap: Gap) -> float:
        return median(self._shares(gap) or [0])

    def _lead(self, gap: Gap) -> int:
        return sum(1 if share >= SHARE else -1 for share in self._shares(gap))

    def _is_parted(self, gap: Gap) -> bool:
        pairs = self.pairs(gap)
        return bool(pairs) and compare_pairs(pairs, risk=STEP_RISK).verdict in APART

    def _ends_differ(self) -> bool:
        if not self._is_parted(self.ends):
            return False
        ratio = compare_pairs(self.pairs(self.ends)).ratio
        return ratio is None or abs(ratio - 1) > self.floor

    def _are_ends_close(self) -> bool:
        """Whether they are shown to be within the floor of each other."""
        pairs = self.pairs(self.ends)
        interval = compare_pairs(pairs).interval if pairs else None
        return interval is not None and max(abs(end - 1) for end in interval) < self.floor

    def _is_open(self, gap: Gap) -> bool:
        """Whether more rounds may yet show that two positions differ."""
        if len(pairs := self.pairs(gap)) < fewest_rounds():
            return True
        dissent = len(pairs) - max(sum(b > a for a, b in pairs), sum(b < a for a, b in pairs))
        is_hopeless = dissent >= max(MIN_DISSENT, DISSENT_SHARE * len(pairs))
        return not (self._is_parted(gap) or is_hopeless or len(pairs) == MAX_ROUNDS)
