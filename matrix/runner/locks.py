"""The lock of each recipe, resolved once and stored."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import TypeVar

from packaging.version import Version

from matrix import host
from matrix.db.locks import LockRows, PageStates
from matrix.db.store import Store
from matrix.digest import digest
from matrix.envs import cuda, interpreters
from matrix.envs.conda_resolver import CondaResolution, combined
from matrix.envs.installer import Installer
from matrix.envs.lock import Lock, Recipe, is_url
from matrix.envs.releases import ReleaseIndex
from matrix.envs.resolver import Resolution
from matrix.errors import InfrastructureError, NotStored, Unplaceable, Unresolvable
from matrix.executor.devices import ResourceDemand
from matrix.executor.executor import Executor, retried
from matrix.formatting import clip
from matrix.progress import Progress

logger = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(kw_only=True)
class LockResolver:
    """Gives each recipe its lock: the stored one, while the indexes list what they did then."""

    installer: Installer
    index: ReleaseIndex
    executor: Executor
    store: Store
    progress: Progress
    now: datetime
    _locks: dict[Recipe, asyncio.Task[Lock]] = field(default_factory=dict)

    async def lock(self, recipe: Recipe) -> Lock:
        """The recipe's lock. Raises `Unresolvable` if it has none."""
        return await self.begin(recipe)

    def begin(self, recipe: Recipe) -> asyncio.Task[Lock]:
        """Start resolving a recipe, unless that has begun already."""
        if recipe not in self._locks:
            self._locks[recipe] = asyncio.create_task(retried(lambda: self._resolve(recipe)))
            # It is no fault if a stage before it has an obstacle, and nobody asks how it ended.
            self._locks[recipe].add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._locks[recipe]

    @property
    def begun(self) -> list[Recipe]:
        """The recipes that this run has resolved, or is resolving."""
        return list(self._locks)

    def for_device(self, recipe: Recipe, demand: ResourceDemand) -> Recipe:
        """The recipe with conda's `__cuda`: what the driver of the GPU that it gets supports."""
        if not recipe.has_conda:
            return recipe
        supported = ""
        with suppress(Unplaceable):
            if demand.kind == "gpu" and (gpu := self.executor.hardware(demand)):
                supported = cuda.supported_by(gpu.driver)
        return replace(recipe, cuda_driver=cuda.overridden(supported))

    def was_locked_before(self, recipe: Recipe) -> bool:
        """Whether some run has resolved it."""
        if recipe.has_conda:
            return self.store.was_resolved(self._name(recipe))
        is_installed = interpreters.is_installed(self.installer.cache, recipe.python)
        return is_installed and self._was_resolved(recipe)

    async def in_thread(self, call: Callable[[], T]) -> T:
        """Do blocking work, such as reading the index, but never beside a timed attempt."""
        return await self.executor.in_thread(call)

    def python_version(self, request: str) -> str:
        """The version of the interpreter that a request such as "3.11", or a path, gives."""
        return self._interpreter(request).version

    @cached_property
    def _rows(self) -> LockRows:
        return LockRows(self.store.db)

    async def _resolve(self, recipe: Recipe) -> Lock:
        try:
            resolve = self._resolve_with_conda if recipe.has_conda else self._resolve_wheels
            with self.progress.doing(f"resolving {clip(host.redact(str(recipe)), 80)}"):
                return await resolve(recipe)
        except NotStored:
            # The cache may lack what only resolving needs. A bundle's lists can be newer than this.
            if self.installer.indexes.bundle or self.installer.indexes.folders:
                raise
            if lock := self.store.last_lock(await self.in_thread(lambda: self._name(recipe))):
                return lock
            raise

    async def _resolve_wheels(self, recipe: Recipe) -> Lock:
        in_thread = self.executor.in_thread
        python = await in_thread(lambda: self._interpreter(recipe.python))
        resolution = Resolution(recipe, self.installer, self.index, self.now, python)
        name = self._name(recipe)
        stored, pages = self.store.resolution(name), self._rows.pages(name)
        if stored and pages:
            holds = await in_thread(lambda: self._still_holds(resolution, stored, pages))
            how = "reusing its stored lock" if holds else "the indexes changed since it was locked"
            logger.info("%s: %s", recipe, how)
            if holds and isinstance(stored, Unresolvable):
                raise stored
            if holds and isinstance(stored, Lock):
                return stored
        if not self._was_resolved(recipe):
            self.executor.start_nodes()  # A new recipe all but surely means a new attempt.
        logger.info("resolving %s", recipe)
        answer: Lock | Unresolvable
        try:
            answer = self._identified(await in_thread(resolution.lock))
            logger.debug("locked %s as of %s: %s", recipe, answer.as_of, answer.packages)
            until = datetime.fromisoformat(answer.as_of)
            lasting = until < self.now
        except Unresolvable as error:
            answer, until, lasting = error, self.now, error.lasting
        lasting &= not self.installer.indexes.folders  # No page tells when a local file changes.
        asked = sorted(resolution.asked) if lasting else []
        states = await in_thread(lambda: self._states(asked, until, answer))
        self._rows.forget_pages(name)
        self.store.save_resolution(name, answer, lasting=lasting and all(states.values()))
        self._rows.save_pages(name, PageStates(until, states))
        if isinstance(answer, Unresolvable):
            raise answer
        return answer

    async def _resolve_with_conda(self, recipe: Recipe) -> Lock:
        """Solve conda's part in each run: that is as quick as checking a stored solve would be."""
        name = self._name(recipe)
        if not self.store.was_resolved(name):
            self.executor.start_nodes()
        logger.info("solving the conda packages of %s", recipe)
        resolution = CondaResolution(recipe, self.installer, self.index, self.now)
        try:
            lock, rest = await self.executor.in_thread(resolution.lock)
            if rest:
                lock = combined(lock, await self.begin(rest))
        except Unresolvable as error:
            self.store.save_resolution(name, error, lasting=False)
            raise
        logger.debug("locked %s as of %s: %s", recipe, lock.as_of, lock.packages)
        self.store.save_resolution(name, lock, lasting=False)
        return lock

    def _interpreter(self, request: str) -> interpreters.Interpreter:
        return interpreters.interpreter(self.installer.cache, request, self.installer.indexes)

    def _still_holds(
        self, resolution: Resolution, answer: Lock | Unresolvable, pages: PageStates
    ) -> bool:
        if self._states(list(pages.states), pages.until, answer) != pages.states:
            return False
        if isinstance(answer, Unresolvable):
            # What came since may end a conflict, unless the recipe has a date of its own.
            later = self._states(list(pages.states), self.now, answer)
            return bool(resolution.recipe.as_of) or later == pages.states
        with suppress(InfrastructureError):  # Resolving will tell a deleted file from an outage.
            hashes = resolution.hashes(answer.packages, answer.from_source)
            return hashes == answer.hashes
        return False

    def _states(
        self, packages: list[str], until: datetime, answer: Lock | Unresolvable
    ) -> dict[str, str | None]:
        """The state of each package's page. Later yanks count only for a conflict, not a lock."""
        self.index.read(packages)
        yanks = isinstance(answer, Unresolvable)
        return {name: self.index.state(name, until, yanks=yanks) for name in packages}

    def _identified(self, lock: Lock) -> Lock:
        """The lock under the name that its attempts have, if they are from before hashes."""
        uploads = [
            file.upload_time
            for name, version in lock.packages.items()
            if not is_url(version)
            for file in self.index.releases(name)[Version(version)].files
            if file.upload_time and file.filename in (lock.hashes or {})[name]
        ]
        return replace(lock, known_as=self._rows.known_as(lock, max(uploads, default=None)))

    def _was_resolved(self, recipe: Recipe) -> bool:
        if self.store.was_resolved(self._name(recipe)):
            return True
        python = self._interpreter(recipe.python)
        indexes = [*self.installer.indexes.identity, *self.installer.indexes.find_links]
        first = recipe.parts[:9]  # What a recipe had in formats 1 to 3.
        return self.store.was_resolved(
            digest(first, python.identity, indexes, self.installer.platform)
        )

    def _name(self, recipe: Recipe) -> str:
        """No index's address is in it: the pages that are stored with an answer stand for that."""
        if recipe.has_conda:
            return digest(recipe.parts, self.installer.platform)
        python = self._interpreter(recipe.python)
        folders = list(map(str, self.installer.indexes.folders))
        return digest(recipe.parts, python.identity, self.installer.platform, folders)
