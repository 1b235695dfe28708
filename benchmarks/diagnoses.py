"""The attempts of `workaround`, `upgrade` and `blame`, beside trying one thing after another.

The real algorithms run in seeded, simulated worlds, so no count depends on the machine.
"""

import asyncio
import random
from collections import defaultdict
from itertools import combinations
from statistics import mean

from benchmarks.measuring import Row
from benchmarks.search import FAULT, one_by_one
from benchmarks.worlds import three_breaks
from matrix.bisection.algorithms.commits import last_change, next_commits
from matrix.bisection.algorithms.cures import CureSearch, Effect
from matrix.bisection.algorithms.observations import Observation

SEEDS, SWITCHES, COMMITS, CONFIRMATIONS = 100, 200, 200, 3


def workaround():
    """One by one, each switch is tried in turn, and then each pair."""

    def attempts(seed, size):
        cure, runs = frozenset(random.Random(seed).sample(range(SWITCHES), size)), defaultdict(int)

        async def test(switches):
            runs[switches] += 1
            return Effect.CURES if cure <= switches else Effect.NONE

        async def confirm(switches):
            runs[switches] = CONFIRMATIONS
            return True

        search = CureSearch(test=test, confirm=confirm, setting=lambda switch: switch)
        assert asyncio.run(search.run([[range(SWITCHES)]])) == [cure]
        sets = (some for count in (1, 2) for some in combinations(range(SWITCHES), count))
        tried = next(number for number, some in enumerate(sets, 1) if cure == set(some))
        return sum(runs.values()), tried

    for size, words in ((1, "one switch"), (2, "two switches")):
        pairs = [attempts(seed, size) for seed in range(SEEDS)]
        yield _row(f"`workaround`: {words} of {SWITCHES}", pairs)


def upgrade():
    def attempts(seed):
        world, _ = three_breaks(seed)
        world.upgrade()
        return len(world.runs), one_by_one(world)[1]

    yield _row("`upgrade`: three breaks in 60 packages", list(map(attempts, range(SEEDS))))


def blame():
    """A tenth of the commits do not build, and each costs an attempt. One by one begins at good."""

    def attempts(seed):
        rng, runs, count = random.Random(seed), {0: (None,), COMMITS: (FAULT,)}, 2
        first = rng.randrange(1, COMMITS + 1)
        unbuilt = set(rng.sample(range(1, COMMITS), COMMITS // 10)) - {first - 1, first}

        def seen():
            return {at: Observation(outcomes, spent=not outcomes) for at, outcomes in runs.items()}

        while wanted := next_commits(seen()):
            at, count = wanted[0], count + 1
            outcome = () if at in unbuilt else (FAULT if at >= first else None,)
            runs[at] = runs.get(at, ()) + outcome
        assert last_change(seen()).after == first
        return count, first + 1

    yield _row(f"`blame`: one commit of {COMMITS}", list(map(attempts, range(SEEDS))))


def _row(measure, pairs):
    ours, theirs = map(mean, zip(*pairs, strict=True))
    measured = f"{ours:,.0f} against {theirs:,.0f}"
    return Row(f"{measure}, attempts against one by one", "fewer", measured, ours < theirs)
