"""Delta debugging: out of many changes, a few that matter and of which none can be dropped."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import pairwise
from typing import TypeVar

T = TypeVar("T")
Test = Callable[[frozenset[T]], Awaitable[bool]]
WAYS = 4
"""Quarters cost as many tests as halves, in half the rounds, and each is half the size."""


async def minimise(changes: Sequence[T], matters: Test[T]) -> list[T]:
    """A minimal subset of the changes that still matters, given that all of them together do.

    Others may exist. One culprit in n costs about 1.5 log2(n) tests.
    """

    async def within(group: Sequence[T], held: frozenset[T]) -> list[T]:
        if len(group) < 2:
            return list(group)
        left, right = group[: len(group) // 2], group[len(group) // 2 :]
        for half in (left, right):
            if await matters(held.union(half)):
                return await within(half, held)
        needed = await within(left, held.union(right))
        return needed + await within(right, held.union(needed))

    found = await within(changes, frozenset())
    # Halving assumes that more changes never matter less. They can: so check.
    while len(found) > 1:
        for change in found:
            if await matters(frozenset(found) - {change}):
                found.remove(change)
                break
        else:
            break
    return found


async def isolate(
    changes: Sequence[T],
    matters: Test[T],
    moved: Callable[[frozenset[T]], Awaitable[frozenset[T]]],
    is_ranked: Callable[[T], bool] = lambda _: False,
) -> list[T]:
    """`minimise`, where making a change can force others along; `moved` gives all that it moves.

    A change that matters only through what it forces gives way to that. Of two that force each
    other, the later gives way to an earlier one that `is_ranked`.
    """

    def is_earlier(option: frozenset[T]) -> bool:
        places = [sum(map(changes.index, chosen)) for chosen in (option, found)]
        return all(map(is_ranked, option.difference(found))) and places[0] < places[1]

    found = await minimise(changes, matters)
    while True:
        reach = await moved(frozenset(found))
        options = [
            swapped
            for forced in changes
            if forced in reach and forced not in found
            for replaced in found
            for swapped in [frozenset(found) - {replaced} | {forced}]
        ]
        reaches = [(await moved(option), option) for option in options]
        for smaller, option in sorted(reaches, key=lambda pair: len(pair[0])):
            is_better = smaller < reach or (smaller == reach and is_earlier(option))
            if option <= smaller and is_better and await matters(option):
                found = await minimise([change for change in changes if change in option], matters)
                break
        else:
            return found


async def shrink(items: Sequence[T], matters: Test[T]) -> list[T]:
    """`minimise`, testing parts in parallel first. All the items together must matter.

    What it asks depends on the answers alone, so a search that is begun again asks the same.
    """
    while len(items) > WAYS:
        edges = [len(items) * number // WAYS for number in range(WAYS + 1)]
        parts = [items[start:stop] for start, stop in pairwise(edges)]
        answers = await asyncio.gather(*(matters(frozenset(part)) for part in parts))
        if not any(answers):
            break
        items = parts[answers.index(True)]
    return await minimise(items, matters)
