"""Faults of the infrastructure are tried again, after a pause that grows."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from matrix.errors import InfrastructureError

PAUSES = (1, 3, 9)
T = TypeVar("T")


async def retried(work: Callable[[], Awaitable[T]]) -> T:
    for pause in PAUSES:
        try:
            return await work()
        except InfrastructureError as error:
            if not error.may_pass:
                raise
            await asyncio.sleep(pause)
    return await work()
