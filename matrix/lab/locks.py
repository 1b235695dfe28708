"""The lock of each recipe, resolved once and stored."""

import asyncio
from dataclasses import astuple, dataclass, field
from datetime import datetime

from matrix.cache import interpreters
from matrix.cache.lock import Lock
from matrix.cache.uv import Uv
from matrix.db.store import Store
from matrix.digest import digest
from matrix.errors import Unresolvable
from matrix.lab.retry import retried
from matrix.progress import Progress
from matrix.releases.index import Index
from matrix.releases.recipe import Recipe
from matrix.releases.resolver import resolve
from matrix.scheduler.queue import Queue


@dataclass(kw_only=True)
class Locks:
    uv: Uv
    index: Index
    queue: Queue
    store: Store
    progress: Progress
    now: datetime
    _locks: dict[Recipe, asyncio.Task[Lock]] = field(default_factory=dict)

    async def lock(self, recipe: Recipe) -> Lock:
        if (locking := self.begin(recipe)).done():
            return locking.result()
        with self.progress.waiting("Getting interpreters and resolving locks."):
            return await locking

    def begin(self, recipe: Recipe) -> asyncio.Task[Lock]:
        if recipe not in self._locks:
            self._locks[recipe] = asyncio.create_task(retried(lambda: self._resolve(recipe)))
            # It is no fault if a stage before it has an obstacle, and nobody asks how it ended.
            self._locks[recipe].add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._locks[recipe]

    def is_familiar(self, recipe: Recipe) -> bool:
        """Whether some run has resolved it."""
        is_installed = interpreters.is_installed(self.uv.cache, recipe.python)
        return is_installed and self.store.was_resolved(self._name(recipe))

    def python_version(self, request: str) -> str:
        return interpreters.interpreter(self.uv.cache, request).version

    async def _resolve(self, recipe: Recipe) -> Lock:
        await self.queue.aside(lambda: interpreters.interpreter(self.uv.cache, recipe.python))
        name = self._name(recipe)
        answer = self.store.resolution(name)
        if answer is None:
            if not self.store.was_resolved(name):
                self.queue.warm_up()  # A new recipe all but surely means a new attempt.
            try:
                answer = await self.queue.aside(
                    lambda: resolve(recipe, self.uv, self.index, self.now)
                )
                lasting = datetime.fromisoformat(answer.as_of) < self.now
            except Unresolvable as error:
                answer, lasting = error, error.lasting
            # Files without dates can appear in the past.
            dated = not (self.uv.indexes.find_links or self.index.met_undated)
            self.store.save_resolution(name, answer, lasting=lasting and dated)
        if isinstance(answer, Unresolvable):
            raise answer
        return answer

    def _name(self, recipe: Recipe) -> str:
        python = interpreters.interpreter(self.uv.cache, recipe.python)
        indexes = [*self.uv.indexes.identity, *self.uv.indexes.find_links]
        return digest(astuple(recipe), python.identity, indexes, self.uv.platform)
