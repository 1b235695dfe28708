"""The releases after the bad one: the first that needs no switch, and whether a cure lasts."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from matrix.bisection.algorithms.cures import Effect, first_cured
from matrix.config.job import mentioned
from matrix.db.order import is_version
from matrix.db.read import Row
from matrix.diagnosis.workaround.candidates import Candidate
from matrix.diagnosis.workaround.oracle import CureOracle
from matrix.diagnosis.workaround.probes import Probe, ProbeRunner, StoredChain
from matrix.diagnosis.workaround.problem import PACKAGE_KINDS
from matrix.envs import cuda
from matrix.envs.conda_specs import is_conda, without_build
from matrix.envs.lock import Lock, Recipe, is_url, pin
from matrix.errors import Unresolvable
from matrix.executor.task import Task, TaskSpec
from matrix.repro.requirements import python_of
from matrix.runner.locks import LockResolver
from matrix.sandbox.images import is_ours

MAX_OTHER_FAILURES = 6


@dataclass(frozen=True, kw_only=True)
class LaterReleases:
    """Runs the bad side's chain with later releases on one axis."""

    probes: ProbeRunner
    oracle: CureOracle
    locks: LockResolver
    job: Row
    bad: StoredChain
    axis: str
    hooked: frozenset[str]
    """The stages that must have the hook, so that their figures can be compared."""

    async def first_fixed(self, stored: Mapping[str, bool]) -> str | None:
        """The release, if there is one and the axis has releases.

        `stored` tells of the values that have passed, or have failed as the bad one does.
        """
        values = await self._values()
        others: list[str] = []

        async def is_cured(value: str) -> bool | None:
            if not (probe := await self._probe(value, is_stored=value in stored)):
                return None
            if (effect := await self.oracle.effect(probe)) is Effect.CURES:
                return await self.oracle.confirm(probe)
            # Another failure says nothing of the releases before it. But if many end so, it is
            # likely the same fault in other words.
            if effect is Effect.OTHER_FAILURE and len(others) < MAX_OTHER_FAILURES:
                others.append(value)
                return None
            return False

        known = next((value for value in values if stored.get(value)), None)
        known = known if known and await is_cured(known) else None
        values = values[: values.index(known)] if known else values
        failed = [at for at, value in enumerate(values) if stored.get(value) is False]
        if failed and await is_cured(values[failed[-1]]) is False:
            values = values[failed[-1] + 1 :]
        return await first_cured(values, is_cured) or known

    async def last_failing(self, failed: Collection[str], fixed_in: str | None) -> str | None:
        """The newest of these releases that is after the bad one and before the fix."""
        values = takewhile(lambda value: value != fixed_in, await self._values())
        return next((value for value in reversed(list(values)) if value in failed), None)

    async def is_cured_by(self, value: str, cure: Collection[Candidate]) -> bool | None:
        """Whether a release passes with these switches. None if it cannot have them."""
        probe = await self._probe(value, cure, is_stored=False)
        return await self.oracle.confirm(probe) if probe else None

    @property
    def _package(self) -> str:
        """Between two environment files, a finding's axis is a package and no axis of the job."""
        axis = self.job["axes"].get(self.axis, {"kind": "package", "packages": [self.axis]})
        return axis["packages"][0] if axis["kind"] in PACKAGE_KINDS else ""

    @property
    def _installing(self) -> list[Task]:
        stages, is_axis = self.job["stages"], self.axis in self.job["axes"]
        return [
            task
            for task in self.bad.tasks
            if task.stage in stages and self._package in task.spec.lock.packages
            if self.axis in stages[task.stage]["installs"] or not is_axis
        ]

    async def _values(self) -> list[str]:
        """None where a stage's own words depend on the value, since only the job can fill it in."""
        texts = (
            text
            for stage in self.job["stages"].values()
            for text in (*stage["command"], *stage["options"].values(), *stage["env"].values())
        )
        if not self._installing or canonicalize_name(self.axis) in mentioned(texts):
            return []
        lock = self._installing[0].spec.lock
        if is_conda(self._package):
            return await self.locks.in_thread(lambda: self._later_on_conda(lock))
        if not is_version(current := lock.packages[self._package]):
            return []
        releases = await self.locks.in_thread(lambda: self.locks.index.releases(self._package))
        return [
            str(version)
            for version, release in releases.items()
            if version > Version(current) and release.file_for(python_of(lock))
            if not (release.is_yanked or (version.is_prerelease and not self.job["pre"]))
        ]

    def _later_on_conda(self, lock: Lock) -> list[str]:
        releases = self.locks.index.conda.releases(self._package)
        current = without_build(lock.packages[self._package])
        return [
            version
            for version in list(dropwhile(current.__ne__, releases))[1:]
            if releases[version].file_for(python_of(lock))
            if self.job["pre"] or not releases[version].is_prerelease
        ]

    async def _probe(
        self, value: str, cure: Collection[Candidate] = (), *, is_stored: bool
    ) -> Probe | None:
        variable = "MATRIX_AXIS_" + re.sub(r"\W", "_", self.axis).upper()
        specs: dict[str, TaskSpec] = {
            task.stage: replace(task.spec, variables={**task.spec.variables, variable: value})
            for task in self.bad.tasks
            if variable in task.spec.variables
        }
        try:
            for task in self._installing:
                lock = await self._lock(task, value)
                specs[task.stage] = replace(specs.get(task.stage, task.spec), lock=lock)
            chain = replace(
                self.bad.with_specs(specs),
                name=f"{self.axis} {value}",
                axes=tuple((dict(self.bad.axes) | {self.axis: value}).items()),
            )
            # Another time limit would give a stored cell other keys.
            return await self.probes.probe(
                chain, cure, hooked=self.hooked, changed=() if is_stored else specs
            )
        except Unresolvable:
            return None

    async def _lock(self, task: Task, value: str) -> Lock:
        """The lock that the job would give; or the task's own with one change, if it has no job."""
        lock = task.spec.lock
        if self.axis in self.job["axes"]:
            return await self.locks.lock(
                self.locks.for_device(self._recipe(task, value), task.demand)
            )
        wanted = {n: pin(n, v) if is_url(v) else n for n, v in lock.packages.items()}
        wanted[self._package] = pin(self._package, value)
        recipe = Recipe(
            python=lock.python,
            requirements=tuple(sorted(wanted.values())),
            image=task.spec.image,
            as_of="now",
            keep=tuple(item for item in lock.packages.items() if not is_url(item[1])),
        )
        return await self.locks.lock(self.locks.for_device(recipe, task.demand))

    def _recipe(self, task: Task, value: str) -> Recipe:
        """As the planner makes it, so that its stored lock and attempts are reused."""
        stage, lock = self.job["stages"][task.stage], task.spec.lock
        values = dict(self.bad.axes) | {self.axis: value}
        pins = (self._requirement(name, values[name], x) for name, x in stage["installs"].items())
        written = {*pins, *stage["requirements"]}
        lines = set(filter(is_conda, written))
        for requirement in map(Requirement, written - lines):
            requirement.name = canonicalize_name(requirement.name)
            # A branch or a folder is what it was in the bad cell.
            requirement.url = requirement.url and lock.packages.get(requirement.name)
            lines.add(str(requirement))
        on_gpu = "gpu" in task.spec.resources
        day = values.get("date")
        return Recipe(
            python=lock.python,
            requirements=tuple(
                sorted(map(cuda.gpu_build, lines) if on_gpu and stage["step"] else lines)
            ),
            image=task.spec.image,
            as_of=f"{day}T23:59:59.999999+00:00" if day else self.job["as_of"],
            cuda=on_gpu and is_ours(task.spec.image),
            constraints=tuple(stage.get("constraints", ())),
        )

    def _requirement(self, name: str, value: str, extras: list[str]) -> str:
        axis = self.job["axes"][name]
        if axis["kind"] not in (*PACKAGE_KINDS, "git"):
            return value
        wanted = ",".join(sorted({*axis["extras"], *extras}))
        package = axis["packages"][0] + f"[{wanted}]" * bool(wanted)
        return f"{package} @ git+{axis['url']}" if axis["url"] else f"{package}=={value}"
