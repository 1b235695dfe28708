"""How often the search is right, and what it costs, on simulated histories of 64 releases.

Run it with `make bench-search`. It exits 1 if a goal is missed.
"""

import random
import sys
from collections import defaultdict
from statistics import mean

from benchmarks.worlds import World, numbers, three_breaks
from matrix.bisection.algorithms.observations import Observation
from matrix.bisection.algorithms.transitions import (
    CONFIDENCE,
    RUNS_TO_RECUR,
    next_probes,
    transitions,
)
from matrix.failures.status import Failure

RELEASES, HISTORIES, UPGRADES = 64, 1000, 200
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


def one_by_one(world):
    """The attempts to raise each package in turn: its newest release, and if that fails, halving.

    Nothing is repeated, so it is not safe from a flaky test, and has no proof in its final set.
    """
    good, attempts = dict.fromkeys(world.sizes, 0), 1
    for name, size in world.sizes.items():
        failing, release = size, size - 1
        while release > good[name]:
            attempts += 1
            if world.fault(good | {name: release}):
                failing = release
            else:
                good[name] = release
            release = (good[name] + failing) // 2
    return good, attempts


def upgrades():
    """Print the rows of `matrix upgrade`, and return whether its goals are met."""

    def unbroken(_):
        sizes = {f"p{number:02}": 8 for number in range(60)}
        return World(sizes), [dict.fromkeys(sizes, 7)]

    rows = [
        ("upgrade: no break", unbroken, 4),
        ("upgrade: three breaks", three_breaks, 80),
        ("the same, failing alike", lambda seed: three_breaks(seed, alike=True), 80),
    ]
    print(f"\n{'world':30}{'exact':>8}{'mean':>8}{'most':>8}{'one by one: exact':>20}{'mean':>8}")
    met = []
    for name, plant, most in rows:
        worlds = [plant(seed) for seed in range(UPGRADES)]
        exact = mean(numbers(world.upgrade().versions) in answers for world, answers in worlds)
        costs = [len(world.runs) for world, _ in worlds]
        plain = [(*one_by_one(world), answers) for world, answers in worlds]
        met.append(exact == 1 and max(costs) <= most)
        print(
            f"{name:30}{exact:8.1%}{mean(costs):8.1f}{max(costs):8}"
            f"{mean(found in answers for found, _, answers in plain):20.1%}"
            f"{mean(attempts for _, attempts, _ in plain):8.1f}{'' if met[-1] else '  MISSED'}"
        )
    return all(met)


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
    return 0 if upgrades() and all(met) and mean(confident) >= 0.98 else 1


if __name__ == "__main__":
    sys.exit(main())
