"""The search for small sets of switches that cure a failure, among switches that can also harm.

It asks about groups, and halves one that cures. What it asks depends on the answers alone, so a
search that is begun again asks the same.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import combinations, pairwise
from typing import Generic, TypeVar

from matrix.bisection.algorithms.delta_debugging import WAYS, minimise

T = TypeVar("T", bound=Hashable)
MAX_CURES_OF_A_GROUP = 3
MAX_VALUES_ONCE_CURED = 4
MAX_PARTS = 8
MAX_HARMFUL_RETRIED = 16


class Effect(Enum):
    """What a set of switches does to a failure."""

    CURES = auto()
    NONE = auto()
    OTHER_FAILURE = auto()
    """It does harm, or uncovers the next fault. Either way it may hold a cure."""


@dataclass(kw_only=True)
class CureSearch(Generic[T]):
    """Finds sets of switches that cure, and from which none can be dropped.

    To find none does not prove that there is none: it tries far fewer sets than there are.
    """

    test: Callable[[frozenset[T]], Awaitable[Effect]]
    confirm: Callable[[frozenset[T]], Awaitable[bool]]
    """A stricter test, for a set that is about to be called a cure."""
    setting: Callable[[T], Hashable]
    """Equal for the switches that cannot be applied together."""
    _order: dict[T, int] = field(default_factory=dict)
    _tests: dict[frozenset[T], "asyncio.Future[Effect]"] = field(default_factory=dict)
    _cures: list[frozenset[T]] = field(default_factory=list)
    _idle: list[Sequence[T]] = field(default_factory=list)
    """The groups that had no effect."""
    _harmful: set[T] = field(default_factory=set)

    async def run(
        self, tiers: Sequence[Sequence[Sequence[T]]], unknown: Sequence[T] = ()
    ) -> list[frozenset[T]]:
        """The cures among tiers of groups, of which the earlier hold the narrower switches.

        `unknown` are the switches that may do anything. If they are few, each pair is tried.
        """
        every = (switch for tier in tiers for group in tier for switch in group)
        self._order = {switch: number for number, switch in enumerate(every)}
        for tier in tiers:
            most = MAX_VALUES_ONCE_CURED if self._cures else None
            # Beside a narrower cure, a group is worth its tests only if it needs no halving.
            groups = [
                group
                for group in tier
                if not self._cures or len(self._layers(group)[0]) == 1 or {*group} & {*unknown}
            ]
            await asyncio.gather(*(self._search_values(group, most) for group in groups))
            await self._unless_cured(self._layers(self._idle_switches))
        # A switch that brings the same failure about hides a cure in its own group.
        await self._unless_cured(part for g in self._idle for part in _parts(g, MAX_PARTS))
        pairs = combinations(unknown if len(unknown) <= MAX_PARTS else (), 2)
        await self._unless_cured(pair for pair in pairs if len(self._layers(pair)) == 1)
        harmful = self._sorted(self._harmful)[:MAX_HARMFUL_RETRIED]
        await self._unless_cured(self._layers([one, *self._idle_switches])[0] for one in harmful)
        cures = {cure for cure in self._cures if not any(other < cure for other in self._cures)}
        return sorted(cures, key=lambda cure: sorted(map(self._order.__getitem__, cure)))

    @property
    def _idle_switches(self) -> list[T]:
        return self._sorted({switch for group in self._idle for switch in group})

    def _sorted(self, switches: Iterable[T]) -> list[T]:
        return sorted(switches, key=self._order.__getitem__)

    def _layers(self, switches: Sequence[T]) -> list[list[T]]:
        """Sets that can be applied: the nth has each setting's nth value, or else its last."""
        values: dict[Hashable, list[T]] = {}
        for switch in switches:
            values.setdefault(self.setting(switch), []).append(switch)
        depth = max(Counter(map(self.setting, switches)).values(), default=0)
        return [[own[min(n, len(own) - 1)] for own in values.values()] for n in range(depth)]

    async def _effect(self, switches: Iterable[T]) -> Effect:
        if (key := frozenset(switches)) not in self._tests:
            self._tests[key] = asyncio.ensure_future(self.test(key))
        return await self._tests[key]

    async def _is_cure(self, switches: Iterable[T]) -> bool:
        return await self._effect(switches) is Effect.CURES

    async def _search_values(self, group: Sequence[T], most: int | None) -> None:
        """Try the settings' values in order. A setting that has cured needs no further value."""
        done: set[T] = set()
        cured: set[Hashable] = set()
        for layer in self._layers(group)[:most]:
            new = [s for s in layer if s not in done and self.setting(s) not in cured]
            done.update(new)
            cured.update(self.setting(s) for cure in await self._search(new) for s in cure)

    async def _search(self, group: Sequence[T]) -> list[frozenset[T]]:
        found: list[frozenset[T]] = []
        for _ in range(MAX_CURES_OF_A_GROUP):
            if not group:
                break
            effect = await self._effect(group)
            if effect is Effect.CURES:
                cure = await self._minimal(group)
                found += [cure] * await self._accept(cure)
                group = [switch for switch in group if switch not in cure]
                continue
            if effect is Effect.NONE:
                self._idle.append(group)
            elif len(group) == 1:
                self._harmful.update(group)
            else:
                for cures in await asyncio.gather(*map(self._search, _parts(group, WAYS))):
                    found += cures
            break
        return found

    async def _unless_cured(self, groups: Iterable[Sequence[T]]) -> None:
        if not self._cures:
            groups = sorted(map(self._sorted, groups), key=lambda g: [self._order[s] for s in g])
            answers = await asyncio.gather(*map(self._is_cure, groups))
            for group, cures in zip(groups, answers, strict=True):
                if cures and not self._cures:
                    await self._accept(await self._minimal(group))

    async def _minimal(self, group: Sequence[T]) -> frozenset[T]:
        cure = frozenset(await minimise(group, self._is_cure))
        # Halving can go astray among switches that harm, or that need each other.
        cure = cure if await self._is_cure(cure) else frozenset(group)
        while len(cure) > 1:
            for switch in self._sorted(cure):
                if await self._is_cure(cure - {switch}):
                    cure -= {switch}
                    break
            else:
                break
        return cure

    async def _accept(self, cure: frozenset[T]) -> bool:
        if is_confirmed := await self.confirm(cure):
            self._cures.append(cure)
        return is_confirmed


def _parts(items: Sequence[T], most: int) -> list[Sequence[T]]:
    count = min(most, len(items))
    edges = [len(items) * number // count for number in range(count + 1)]
    return [items[start:stop] for start, stop in pairwise(edges)]


async def first_cured(
    items: Sequence[T], is_cured: Callable[[T], Awaitable[bool | None]]
) -> T | None:
    """The first item that is cured, by growing steps and then by halving. None is untestable.

    The testable item before it, if any, was seen not to be cured. Earlier ones may be passed over.
    """
    left, step, found = list(items), 1, None
    while left:
        at = len(left) // 2 if found is not None else min(max(step // 2, 1), len(left)) - 1
        answer = await is_cured(left[at])
        if answer is None:
            del left[at]
        elif answer:
            found, left = left[at], left[:at]
        else:
            left, step = left[at + 1 :], step * 2
    return found
