"""Delta debugging: out of many changes, a few that matter and of which none can be dropped."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from itertools import pairwise
from typing import TypeVar

T = TypeVar("T")
Test = Callable[[frozenset[T]], Awaitable[bool]]
WAYS = 4
"""Quarters cost as many tests as halves, in half the rounds, and each is half the size."""
MAX_GUESSES = 3
FARTHEST = 8
SHORTEST = 4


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
    *,
    guesses: Sequence[Collection[T]] = (),
    screen: Callable[[list[frozenset[T]]], Awaitable[Collection[frozenset[T]]]] | None = None,
) -> list[T]:
    """`minimise`, where making a change can force others along; `moved` gives all that it moves.

    A change that matters only through what it forces gives way to that. Of two that force each
    other, the later gives way to an earlier one that `is_ranked`.

    To save tests, the first few `guesses` are tried before any halving, and of the sets that might
    replace an answer only those are tried that `screen` leaves.
    """

    def is_earlier(option: frozenset[T]) -> bool:
        places = [sum(map(changes.index, chosen)) for chosen in (option, found)]
        return all(map(is_ranked, option.difference(found))) and places[0] < places[1]

    start = changes
    for guess in guesses[:MAX_GUESSES]:
        if len(guess) < len(changes) and await matters(frozenset(guess)):
            start = [change for change in changes if change in guess]
            break
    found = await minimise(start, matters)
    while True:
        reach = await moved(frozenset(found))
        options = [
            swapped
            for forced in changes
            if forced in reach and forced not in found
            for replaced in found
            for swapped in [frozenset(found) - {replaced} | {forced}]
        ]
        reaches = dict(zip(options, await asyncio.gather(*map(moved, options)), strict=True))
        better = [
            option
            for option, smaller in sorted(reaches.items(), key=lambda pair: len(pair[1]))
            if option <= smaller and (smaller < reach or (smaller == reach and is_earlier(option)))
        ]
        left = await screen(better) if screen else better
        for option in better:
            if option in left and await matters(option):
                found = await minimise([change for change in changes if change in option], matters)
                break
        else:
            return found


async def shrink(items: Sequence[T], weigh: Callable[[frozenset[T]], Awaitable[float]]) -> list[T]:
    """`minimise`, testing parts in parallel first. All the items together must matter.

    `weigh` tells how much a set matters, with 0 for not at all, and the weightiest part is kept.
    What it asks depends on the answers alone, so a search that is begun again asks the same.
    """

    async def matters(some: frozenset[T]) -> bool:
        return await weigh(some) > 0

    while (ways := min(WAYS, len(items))) > 1:
        edges = [len(items) * number // ways for number in range(ways + 1)]
        parts = [items[start:stop] for start, stop in pairwise(edges)]
        weights = await asyncio.gather(*(weigh(frozenset(part)) for part in parts))
        if not any(weights):
            break
        items = parts[weights.index(max(weights))]
    return await minimise(items, matters)


def neighbourhoods(start: int, feeders: Sequence[Collection[int]]) -> Iterator[frozenset[int]]:
    """Ever larger sets of a graph's nodes around one.

    It comes alone, with its feeders, and then with all within 1, 2, 4 and 8 edges. A fault shows
    at a fusion's last node, so feeders come first.
    """
    adjacent = [set(own) for own in feeders]
    for node, own in enumerate(feeders):
        for feeder in own:
            adjacent[feeder].add(node)
    near = frozenset([start])
    found = [near, near.union(feeders[start])]
    for edges in range(1, FARTHEST + 1):
        near = near.union(*(adjacent[node] for node in near))
        found += [near] * (edges.bit_count() == 1)
    return iter(dict.fromkeys(found))


async def shorten(
    lengths: Collection[int], matters: Callable[[dict[int, int]], Awaitable[bool]]
) -> dict[int, int]:
    """For those of the lengths that allow it, a shorter one that still matters.

    Each is halved as often as can be, down to `SHORTEST`. All at once is tried first.
    """
    halves = {
        length: [
            n for times in range(length.bit_length(), 0, -1) if (n := length >> times) >= SHORTEST
        ]
        for length in sorted(lengths, reverse=True)
        if length >= 2 * SHORTEST
    }
    shortest = {length: options[0] for length, options in halves.items()}
    if not shortest or await matters(shortest):
        return shortest
    chosen: dict[int, int] = {}
    for length, options in halves.items():
        low, high = 0, len(options)
        while low < high:
            middle = (low + high) // 2
            if await matters(chosen | {length: options[middle]}):
                high = middle
            else:
                low = middle + 1
        if high < len(options):
            chosen[length] = options[high]
    return chosen
