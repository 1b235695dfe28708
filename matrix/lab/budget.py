"""A limit on the time in which work may start. What is under way is never cut off."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager


class OutOfTime(Exception):
    """A cell needs an attempt, and the budget is spent."""


class Budget:
    def __init__(self, *, deadline: float, width: int, has_progressed: Callable[[], bool]) -> None:
        """Until a run `has_progressed` nothing is refused, or a small budget would never end."""
        self.deadline = deadline
        """On the monotonic clock."""
        self.width = width
        self._has_progressed = has_progressed
        # Work waits here and not in Ray's queue, from which it could not be held back.
        self._turns = asyncio.Semaphore(width)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        async with self._turns:
            if time.monotonic() >= self.deadline and self._has_progressed():
                raise OutOfTime
            yield

    async def settle(self) -> None:
        """Wait for the work that is under way."""
        async with AsyncExitStack() as stack:
            for _ in range(self.width):
                await stack.enter_async_context(self._turns)
