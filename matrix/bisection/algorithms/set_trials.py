"""Decides whether a set of versions passes, where a test may fail now and then.

One run is believed until some set has gone both ways. Its failure is then either noise, which the
start has too, or an intermittent break. Runs are asked for by number, so a search that is begun
again asks the same.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from math import ceil, comb, log
from typing import NamedTuple

from matrix.bisection.algorithms.transitions import CONFIDENCE, passes_needed
from matrix.failures.status import Failure

MAX_ROUNDS_TO_CLASSIFY = 40
"""A failure that so many runs cannot tell from the start's counts as noise."""
RUNS_UNDER_NOISE = range(5, 21)


class StagePackage(NamedTuple):
    """A package in the environment of one stage."""

    stage: str
    name: str


class Untestable(NamedTuple):
    """Why a set of versions says nothing, such as a release that will not install."""

    reason: str


VersionSet = Mapping[StagePackage, str]
SetKey = frozenset[tuple[StagePackage, str]]
SetOutcome = Failure | Untestable | None
"""None is a pass."""
RunSet = Callable[[VersionSet, int], Awaitable[SetOutcome]]
"""Gives the outcome of a set's nth run, counted from 0."""


def key_of(versions: VersionSet) -> SetKey:
    """A set of versions as a key of a dictionary."""
    return frozenset(versions.items())


def changed(before: VersionSet, after: VersionSet) -> list[StagePackage]:
    """The packages that both sets have, at different versions."""
    return sorted(p for p, version in after.items() if before.get(p, version) != version)


class SetTrials:
    """The runs of each set of versions, and what they add up to."""

    def __init__(self, run: RunSet) -> None:
        self.noise: set[Failure] = set()
        """The failures that come and go whatever the versions."""
        self.intermittent: set[Failure] = set()
        """Those that come and go, but only with some versions."""
        self._run = run
        self._seen: defaultdict[SetKey, list[SetOutcome]] = defaultdict(list)
        self._turns: defaultdict[SetKey, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._passes_needed = self._runs_under_noise = 1

    def clear(self) -> None:
        """Forget the runs so far, for when what a run means has changed."""
        self._seen.clear()

    def seen(self, versions: VersionSet) -> list[SetOutcome]:
        """The outcomes of the set's runs so far."""
        return self._seen.get(key_of(versions), [])

    def failures(self) -> Iterator[tuple[VersionSet, Failure]]:
        """Each set that has never passed, with its first failure, in a fixed order."""
        for key in sorted(self._seen, key=sorted):
            seen = self._seen[key]
            if seen and None not in seen and isinstance(seen[0], Failure):
                yield dict(key), seen[0]

    def passes(self) -> Iterator[VersionSet]:
        """Each set that has passed."""
        return (dict(key) for key, seen in self._seen.items() if None in seen)

    async def outcome(
        self, versions: VersionSet, *, passes: int = 1, failures: int = 1
    ) -> SetOutcome:
        """How the set ends, once it has passed or has failed at least so often."""
        async with self._turns[key := key_of(versions)]:
            seen = self._seen[key]
            while True:
                failed = [o for o in seen if isinstance(o, Failure)]
                real = [failure for failure in failed if failure not in self.noise]
                if real and (None in seen or len(real) >= failures):
                    return Counter(real).most_common(1)[0][0]
                if not real and seen.count(None) >= passes + self._passes_needed - 1:
                    return None
                if None not in seen and len(failed) >= max(failures, self._runs_under_noise):
                    return Counter(failed).most_common(1)[0][0]
                untested = [o for o in seen if isinstance(o, Untestable)]
                if 2 * len(untested) > len(seen):
                    return untested[0]
                seen.append(await self._run(versions, len(seen)))

    async def can_start(self, versions: VersionSet, runs: int) -> bool:
        """Whether the set passes in any of so many runs. What else it does is then noise."""
        await self.outcome(versions, failures=runs)
        return None in self.seen(versions)

    async def learn(self, start: VersionSet) -> bool:
        """Classify each failure of a set that has also passed. Returns whether any was new."""
        new = {
            outcome: dict(key)
            for key in sorted(self._seen, key=lambda key: (key == key_of(start), sorted(key)))
            if None in self._seen[key]
            for outcome in self._seen[key]
            if isinstance(outcome, Failure) and outcome not in self.noise | self.intermittent
        }
        for failure, versions in new.items():
            is_break = await self._sets_apart(failure, versions, start)
            (self.intermittent if is_break else self.noise).add(failure)
        self.noise.update(o for o in self.seen(start) if isinstance(o, Failure))
        if self.intermittent:
            self._passes_needed = max(passes_needed(self._rate([f])) for f in self.intermittent)
        if self.noise:
            runs = ceil(log((1 - CONFIDENCE) / 10) / log(self._rate(self.noise)))
            self._runs_under_noise = min(max(runs, RUNS_UNDER_NOISE[0]), RUNS_UNDER_NOISE[-1])
        return bool(new)

    async def _sets_apart(self, failure: Failure, versions: VersionSet, start: VersionSet) -> bool:
        """Whether the start is free of the failure beyond chance, by Fisher's exact test."""
        here, there = self._seen[key_of(versions)], self._seen[key_of(start)]
        while failure not in there and len(here) < MAX_ROUNDS_TO_CLASSIFY:
            # The first hit is why this set was picked, and so is no evidence.
            runs, hits = len(here) - 1, here.count(failure) - 1
            if comb(runs, hits) / comb(runs + len(there), hits) < 1 - CONFIDENCE:
                # Asking after every round is too eager, and a false break is worse than delay.
                while failure not in there and len(there) < MAX_ROUNDS_TO_CLASSIFY:
                    there.append(await self._run(start, len(there)))
                return failure not in there
            more = await asyncio.gather(
                self._run(versions, len(here)), self._run(start, len(there))
            )
            here.append(more[0])
            there.append(more[1])
        return False

    def _rate(self, failures: Iterable[Failure]) -> float:
        """The share of runs with these failures, among the sets that went both ways."""
        wanted = set(failures)
        mixed = [s for s in self._seen.values() if None in s and not wanted.isdisjoint(s)]
        hits = sum(outcome in wanted for seen in mixed for outcome in seen)
        return (hits + 1) / (sum(map(len, mixed)) + 2)
