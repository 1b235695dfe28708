"""Gives a task the start-up hook of `steps/switches`, and the switches that it is to apply."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement

from matrix.diagnosis.hook_wheel import hook_wheel
from matrix.diagnosis.workaround.candidates import Candidate
from matrix.envs.interpreters import request_for
from matrix.envs.lock import Lock, Recipe
from matrix.executor.task import TaskSpec
from matrix.runner.locks import LockResolver
from matrix.steps import switches
from matrix.steps.switches import variables
from matrix.steps.switches._switch import REQUEST

DISTRIBUTION = "matrix-switches"


@dataclass(frozen=True, kw_only=True)
class HookInstaller:
    """Adds the hook to locks as a local wheel, so that keys cover it and nodes are sent it."""

    locks: LockResolver
    as_of: str
    """For a package that a switch needs."""

    async def switched(
        self, spec: TaskSpec, candidates: Collection[Candidate], *, discover: bool
    ) -> TaskSpec:
        """The spec with the hook and these switches. Raises `Unresolvable` for a need."""
        lock, wanted = spec.lock, sorted(candidate.switch for candidate in candidates)
        for requirement in sorted({candidate.needs for candidate in candidates} - {""}):
            lock = await self._with_requirement(lock, requirement, spec.image)
        # An environment without packages has no tool, and lets an image's own Python be used.
        if lock.packages.keys() - {"setuptools"}:
            lock = replace(lock, packages={**lock.packages, DISTRIBUTION: self._url}, known_as="")
        self.locks.store.save_lock(lock)
        own = {switch.name: switch.value for switch in wanted if switch.tool == variables.NAME}
        request = json.dumps({"discover": discover, "switches": wanted})
        return replace(spec, lock=lock, variables={**spec.variables, **own, REQUEST: request})

    async def _with_requirement(self, lock: Lock, requirement: str, image: str) -> Lock:
        """The lock with one more package, and no other change."""
        if lock.version_of(name := Requirement(requirement).name):
            return lock
        other = await self.locks.lock(
            Recipe(
                python=request_for(lock), requirements=(requirement,), image=image, as_of=self.as_of
            )
        )
        return replace(
            lock,
            packages={**lock.packages, name: other.packages[name]},
            hashes=lock.hashes and other.hashes and {**lock.hashes, name: other.hashes[name]},
            known_as="",
        )

    @cached_property
    def _url(self) -> str:
        modules = sorted(Path(switches.__file__).parent.glob("*.py"))
        return hook_wheel(
            self.locks.installer.cache,
            DISTRIBUTION,
            {path.name: path for path in modules},
            start="_startup",
            request=REQUEST,
        )
