"""The search for the oldest release of each direct dependency with which a set still passes.

Each round halves the releases of every package side by side, and then lowers them together. An old
release may need the others to be old too, so rounds go on until none gains anything. Only passing
against not passing counts: a change from one failure to another is not looked for.
"""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Protocol

from matrix.bisection.algorithms.holds import (
    MAX_UNTESTABLE_SKIPPED,
    HoldReason,
    PassingSet,
    along,
    first_hold,
    in_conflict,
    settled,
)
from matrix.bisection.algorithms.set_trials import SetTrials, StagePackage, VersionSet
from matrix.failures.status import Failure

DeclaredBounds = Mapping[StagePackage, str | None]
"""Each direct dependency, with the oldest release that the project allows if it names a bound."""


class OlderSource(Protocol):
    """The older releases that exist, and the sets of them that can be installed together."""

    async def earlier(self, package: StagePackage, version: str) -> Sequence[str]:
        """The releases before this one that may be taken, oldest first."""

    async def lower(self, base: VersionSet, pins: VersionSet) -> VersionSet | None:
        """The set with these versions, in which other direct dependencies fall if they must."""


async def lowest_set(
    source: OlderSource, trials: SetTrials, start: VersionSet, declared: DeclaredBounds
) -> PassingSet:
    """Search downwards from a set that has passed. Raises `Unsettled` if no answer holds.

    It does not prove that every release between a bound and the start passes.
    """
    return await settled(trials, start, lambda: BoundsSearch(source, trials, start, declared).run())


class BoundsSearch:
    """One search from the start, which believes its trials."""

    def __init__(
        self, source: OlderSource, trials: SetTrials, start: VersionSet, declared: DeclaredBounds
    ) -> None:
        self._source, self._trials, self._good, self._declared = source, trials, start, declared

    async def run(self) -> PassingSet:
        """Lower the set as far as it goes, and explain what stops each package."""
        bounds = self._declared.items()
        await self._adopt({p: v for p, v in bounds if v and v in await self._earlier(p)})
        is_first = True
        while (gains := await self._round(is_first=is_first)) or is_first:
            is_first = False
            if not await self._adopt(gains):
                for package, release in gains.items():
                    if release in await self._earlier(package):
                        await self._adopt({package: release})
        earlier = {package: await self._earlier(package) for package in self._declared}
        holds = await asyncio.gather(
            *(
                first_hold(self._trials, self._good, package, releases[::-1], self._lowered)
                for package, releases in earlier.items()
                if releases
            )
        )
        others = [h for h in holds if self._declared.keys().isdisjoint(along(h))]
        alone = {hold.package for hold in others if hold.reason is not HoldReason.CONFLICT}
        return PassingSet(self._good, [in_conflict(hold, alone) or hold for hold in holds])

    async def _round(self, *, is_first: bool) -> dict[StagePackage, str]:
        found = await asyncio.gather(*(self._lowest(p, is_first=is_first) for p in self._declared))
        return {p: release for p, release in zip(self._declared, found, strict=True) if release}

    async def _lowest(self, package: StagePackage, *, is_first: bool) -> str | None:
        """The oldest release that passes with the others as they are, if any older one does."""
        left, found, skipped = list(await self._earlier(package)), None, 0
        while left:
            if not (is_first or found):
                at = len(left) - 1
            elif (declared := self._declared[package]) and declared in left:
                at = left.index(declared)
            else:
                at = len(left) // 2
            versions = await self._lowered({package: left[at]})
            outcome = await self._trials.outcome(versions) if versions else None
            if versions and not outcome:
                found, left = left[at], left[:at]
            elif isinstance(outcome, Failure) or skipped >= MAX_UNTESTABLE_SKIPPED:
                left = left[at + 1 :]
            else:
                skipped += 1
                del left[at]
        return found

    async def _earlier(self, package: StagePackage) -> Sequence[str]:
        return await self._source.earlier(package, self._good[package])

    async def _lowered(self, pins: VersionSet) -> VersionSet | None:
        return await self._source.lower(self._good, pins)

    async def _adopt(self, pins: VersionSet) -> bool:
        versions = await self._lowered(pins) if pins else None
        if not versions or await self._trials.outcome(versions):
            return False
        self._good = versions
        return True
