"""How often the search is right, and what it costs, on simulated histories of 64 releases.

Run it with `make bench-search`. It exits 1 if a goal is missed.
"""

import random
import sys
from collections import defaultdict
from statistics import mean

from matrix.bisection.algorithms.observations import Observation
from matrix.bisection.algorithms.transitions import (
    CONFIDENCE,
    RUNS_TO_RECUR,
    next_probes,
    transitions,
)
from matrix.failures.status import Failure

RELEASES, HISTORIES = 64, 1000
FAULT = Failure("check", "the planted fault")


def search_failure(rng, releases, first_bad, rate):
    """The boundaries found and the attempts spent, with the ends checked as `bisect` does."""
    runs = defaultdict(list)

    def run(position):
        runs[position].append(FAULT if position >= first_bad and rng.random() < rate else None)

    def seen():
        return {position: Observation(tuple(outcomes)) for position, outcomes in runs.items()}

    run(0)
    while FAULT not in runs[releases - 1] and len(runs[releases - 1]) < RUNS_TO_RECUR:
        run(releases - 1)
    if FAULT not in runs[0]:
        while probes := next_probes(seen()):
            run(probes[0])
    return transitions(seen()), sum(map(len, runs.values()))


def simulate(search, size, *, planted, releases=RELEASES, histories=HISTORIES):
    """For each seeded history: the planted boundary if any, what was found, and the attempts."""
    for seed in range(histories):
        rng = random.Random(seed)
        first = rng.randrange(1, releases) if planted else 0
        found, attempts = search(rng, releases, first, size)
        yield [first] * planted, found, attempts


def main():
    # A name, the histories, the least share that must be right, and the most attempts allowed.
    rows = [
        ("always failing", simulate(search_failure, 1, planted=True), 1.0, 14),
        ("failing in 70% of runs", simulate(search_failure, 0.7, planted=True), 0.97, 30),
        ("failing in 30% of runs", simulate(search_failure, 0.3, planted=True), 0.95, 75),
        ("all 64 failing in 50%", simulate(search_failure, 0.5, planted=False), 0.98, None),
        (
            "all 4 failing in 50%",
            simulate(search_failure, 0.5, planted=False, releases=4),
            0.98,
            None,
        ),
    ]
    met, confident = [], []
    print(f"{'history':30}{'right':>8}{'wrong':>8}{'mean attempts':>15}")
    for name, histories, least, most in rows:
        results = list(histories)
        right = mean([b.after for b in found] == truth for truth, found, _ in results)
        wrong = mean(any(b.after not in truth for b in found) for truth, found, _ in results)
        cost = mean(attempts for _, _, attempts in results)
        confident += [
            b.after in truth
            for truth, found, _ in results
            for b in found
            if b.confidence >= CONFIDENCE
        ]
        met.append(right >= least and cost <= (most or cost))
        print(f"{name:30}{right:8.1%}{wrong:8.1%}{cost:15.1f}{'' if met[-1] else '  MISSED'}")
    print(
        f"Of {len(confident)} findings stated at 99% confidence, {mean(confident):.1%} are right."
    )
    return 0 if all(met) and mean(confident) >= 0.98 else 1


if __name__ == "__main__":
    sys.exit(main())
