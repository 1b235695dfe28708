"""Builds the environments of the probes that a search may want next, while the present ones run."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from matrix.errors import MatrixError
from matrix.records import Cell
from matrix.runner.cells import is_excluded
from matrix.runner.planner import Planner

POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Prefetcher:
    """Builds one environment at a time, and only while the executor has nothing else to build."""

    planner: Planner
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    _tasks: set[asyncio.Task[None]] = field(default_factory=set)

    @contextmanager
    def meanwhile(self, cells: Iterable[Cell]) -> Iterator[None]:
        """Prefetch for these cells, in order. Nothing new is begun once the block has ended."""
        # Not cancelled, since a probe may by now be waiting for the same lock.
        task = asyncio.create_task(self._prefetch(cells, ended := asyncio.Event()))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)
        try:
            yield
        finally:
            ended.set()

    async def _prefetch(self, cells: Iterable[Cell], ended: asyncio.Event) -> None:
        executor = self.planner.executor

        async def may_go_on() -> bool:
            while not (ended.is_set() or executor.may_prefetch()):
                await asyncio.sleep(POLL_SECONDS)
            return not ended.is_set()

        async with self._turn:
            for cell in cells:
                if not await may_go_on():
                    return
                with suppress(MatrixError):  # If the probe comes, it meets the fault itself.
                    if self._is_cheap(cell):
                        for task in (await self.planner.chain(cell)).tasks:
                            if not task.spec.lock.from_source and await may_go_on():
                                await executor.prefetch(task)

    def _is_cheap(self, cell: Cell) -> bool:
        """Whether it can be locked without building a commit, which may take hours."""
        if is_excluded(self.planner.layouts.job, cell):
            return False
        recipes = (self.planner.recipe(stage, cell) for stage in self.planner.chains[cell.target])
        return not any("git+" in line for recipe in recipes for line in recipe.requirements)
