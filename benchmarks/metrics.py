"""How often comparisons and metric searches are right, on simulated machines.

Run it with `make bench-search`. It exits 1 if a goal is missed. The statistics and the rules for
stopping are the product's own; only the measurements are made up.
"""

import random
import sys
from collections import Counter
from dataclasses import dataclass, replace
from math import exp
from statistics import mean

from matrix.bisection.algorithms.metric_steps import MetricRounds, Trend
from matrix.bisection.algorithms.ratios import MARGIN, MAX_ROUNDS, RISK, compare_pairs

RELEASES, HISTORIES = 64, 1000


@dataclass(frozen=True)
class Machine:
    """Every machine has 3% of noise in each attempt. Times are counted in attempts."""

    outliers: float = 0
    """The share of attempts that are half as slow again."""
    spell: float = 0
    """The mean length of a spell at 1.55 times. The quiet between two is twice as long."""
    drift: float = 0
    """How much slower each attempt is than the one before."""
    second: float = 0
    """How much slower every second attempt is."""

    def slowness(self, rng):
        """The factor of each attempt in turn."""
        is_slow = self.spell and rng.random() < 1 / 3
        for attempt in range(sys.maxsize):
            if self.spell and rng.random() < 1 / (self.spell * (1 if is_slow else 2)):
                is_slow = not is_slow
            factor = rng.gauss(1, 0.03) * (1.5 if rng.random() < self.outliers else 1)
            factor *= exp(self.drift * attempt) * (1 + self.second * (attempt % 2))
            yield factor * (1.55 if is_slow else 1)


MACHINES = {
    "quiet": Machine(),
    "outliers": Machine(outliers=0.05),
    "long spells": Machine(spell=20),
    "short spells": Machine(spell=4),
    "slowing down": Machine(drift=0.01),
    "alternating": Machine(second=0.2),
}


def measure(rng, slowness, levels):
    """One round: each side once, in random order."""
    return {side: levels[side] * next(slowness) for side in rng.sample([*levels], len(levels))}


def compare(rng, machine, ratio):
    """What `matrix compare` says of two sides, and after how many rounds."""
    slowness, pairs = machine.slowness(rng), []
    while True:
        values = measure(rng, slowness, {0: 1, 1: ratio})
        pairs.append((values[0], values[1]))
        found = compare_pairs(pairs, floor=MARGIN)
        if found.is_settled or len(pairs) == MAX_ROUNDS:
            return found, len(pairs)


def search(rng, machine, levels):
    """The finished search of releases with these levels."""
    slowness, seen = machine.slowness(rng), MetricRounds(ends=(0, len(levels) - 1), floor=MARGIN)
    while positions := seen.next_round():
        values = measure(rng, slowness, {position: levels[position] for position in positions})
        seen = replace(seen, rounds=[*seen.rounds, values])
    return seen


def comparisons(machine, ratio, histories=HISTORIES):
    """The share of intervals that cover the ratio, that of each verdict, and the mean rounds."""
    results = [compare(random.Random(seed), machine, ratio) for seed in range(histories)]
    covered = mean(found.interval[0] <= ratio <= found.interval[1] for found, _ in results)
    verdicts = Counter(found.verdict for found, _ in results)
    shares = Counter({verdict: count / histories for verdict, count in verdicts.items()})
    return covered, shares, mean(rounds for _, rounds in results)


def searches(machine, history, histories=HISTORIES):
    """The shares of right answers and of wrong ones, and the mean attempts.

    `history` is "same", "step" (of 20%) or "drift" (of 40% in all).
    """
    right, wrong, attempts = [], [], []
    for seed in range(histories):
        rng = random.Random(seed)
        first = rng.randrange(1, RELEASES)
        levels, truth = {
            "same": ([1] * RELEASES, Trend.NOISE),
            "step": ([1 + 0.2 * (at >= first) for at in range(RELEASES)], [first]),
            "drift": ([1 + 0.4 * at / (RELEASES - 1) for at in range(RELEASES)], Trend.DRIFT),
        }[history]
        seen = search(rng, machine, levels)
        answer = [step.after for step in seen.steps()] or seen.trend()
        answer = Trend.NOISE if answer is Trend.SMALL else answer
        right.append(answer == truth)
        # The other answers claim nothing but their interval.
        wrong.append(answer != truth and (answer is Trend.DRIFT or bool(seen.steps())))
        attempts.append(sum(map(len, seen.rounds)))
    return mean(right), mean(wrong), mean(attempts)


def main():
    met = []
    print("| machine | true ratio | covered | same | slower | faster | cannot tell | rounds |")
    for name, machine in MACHINES.items():
        for ratio in (1, 1.1):
            covered, shares, rounds = comparisons(machine, ratio)
            is_easy = ratio > 1 and name in ("quiet", "outliers", "long spells")
            met.append(covered >= 1 - RISK and (shares["higher"] >= 0.98 or not is_easy))
            verdicts = (shares[verdict] for verdict in ("same", "higher", "lower", "unclear"))
            figures = " | ".join(f"{share:.1%}" for share in (covered, *verdicts))
            print(f"| {name} | {ratio} | {figures} | {rounds:.0f} |{'' if met[-1] else ' MISSED'}")
    print("\n| machine | history | right | wrong | attempts |")
    for name in ("outliers", "long spells", "short spells"):
        for history in ("same", "step", "drift"):
            right, wrong, attempts = searches(MACHINES[name], history)
            met.append(wrong <= 0.01 and (right >= 0.95 or history != "step" or "short" in name))
            figures = f"{right:.1%} | {wrong:.1%} | {attempts:.0f}"
            print(f"| {name} | {history} | {figures} |{'' if met[-1] else ' MISSED'}", flush=True)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
