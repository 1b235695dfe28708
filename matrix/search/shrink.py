"""The few items of a long row that matter, where those tend to lie together."""

import asyncio
from collections.abc import Sequence
from itertools import pairwise

from matrix.search.delta import T, Test, minimise

WAYS = 4
"""Quarters cost as many tests as halves, in half the rounds, and each is half the size."""


async def shrink(items: Sequence[T], matters: Test[T]) -> list[T]:
    """Given that all the items together matter. None of those returned can be dropped.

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
