"""From a cell to its chain of keyed work."""

import asyncio
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from matrix.cache.lock import Lock
from matrix.devices.device import Device
from matrix.errors import InfrastructureError, MatrixError, Unplaceable, Unresolvable
from matrix.lab.layout import Layouts
from matrix.lab.locks import Locks
from matrix.lab.retry import retried
from matrix.plan.cells import Cell
from matrix.plan.keys import Chain, Obstacle, Work
from matrix.releases import cuda
from matrix.releases.recipe import Recipe
from matrix.sandbox.launch import DISK_LIMIT
from matrix.scheduler.queue import Queue
from matrix.spec import steps
from matrix.spec.job import Stage
from matrix.steps._step import BASELINE
from matrix.verdicts.judge import obstacle
from matrix.verdicts.status import Status
from matrix.words import describe
from matrix.worker.execute import Spec


def status_for(error: MatrixError) -> Status:
    if isinstance(error, Unresolvable):
        return Status.UNRESOLVABLE
    return Status.UNPLACEABLE if isinstance(error, Unplaceable) else Status.ERROR


def compares(stage: Stage) -> bool:
    return bool(stage.step and "rtol" in steps.declaration(stage.step).options)


def _check_driver(lock: Lock, gpu: Device) -> None:
    if reason := cuda.unsuited(lock.packages, gpu.driver, gpu.capability):
        raise Unplaceable(f"{reason}. The GPU that suits it best is {gpu}.")


@dataclass(kw_only=True)
class Planner:
    layouts: Layouts
    locks: Locks
    queue: Queue
    _works: dict[Hashable, Work | Obstacle] = field(default_factory=dict)
    _systems: dict[str, asyncio.Task[str]] = field(default_factory=dict)

    async def chain(self, cell: Cell, baseline: Work | None = None) -> Chain:
        """`baseline` is the work whose outputs stand in for a missing reference."""
        stages = self.chains[cell.target]
        names = [self._name_of(stage, cell, baseline) for stage in stages]
        new = [stage for stage, name in zip(stages, names, strict=True) if name not in self._works]
        for stage in new[1:]:  # So that they resolve side by side.
            with suppress(InfrastructureError):
                self.queue.hardware(self.layouts.layout(stage, cell.values).demand)
                self.locks.begin(self.recipe(stage, cell))
        works: dict[str, Work] = {}
        for stage, name in zip(stages, names, strict=True):
            if name not in self._works:
                inputs = {ancestor: works[ancestor] for ancestor in stage.ancestors}
                inputs |= {BASELINE: baseline} if baseline and compares(stage) else {}
                self._works.setdefault(name, await self._work(stage, cell, inputs))
            if isinstance(work := self._works[name], Obstacle):
                return Chain(tuple(works.values()), work)
            works[stage.name] = work
        return Chain(tuple(works.values()))

    def recipe(self, stage: Stage, cell: Cell) -> Recipe:
        return dict(cell.overrides).get(stage.name) or self.layouts.recipe(stage, cell.values)

    def is_familiar(self, cell: Cell) -> bool:
        """Whether some run has locked this cell before, and so may have left attempts."""
        recipes = [self.recipe(stage, cell) for stage in self.layouts.job.chain(cell.target)]
        return all(map(self.locks.is_familiar, recipes))

    @cached_property
    def chains(self) -> dict[str, list[Stage]]:
        return {name: self.layouts.job.chain(name) for name in self.layouts.job.stages}

    @cached_property
    def _unused(self) -> dict[str, set[str]]:
        job = self.layouts.job
        return {name: set(job.axes).difference(job.axes_of(name)) for name in job.stages}

    def _name_of(self, stage: Stage, cell: Cell, baseline: Work | None) -> Hashable:
        """Equal for all the cells that share this stage's work."""
        return stage.name, self._used(stage, cell), cell.overrides, baseline

    def _used(self, stage: Stage, cell: Cell) -> tuple[tuple[str, str], ...]:
        unused = self._unused[stage.name]
        return tuple(axis for axis in cell.axes if axis[0] not in unused) if unused else cell.axes

    async def _work(self, stage: Stage, cell: Cell, inputs: dict[str, Work]) -> Work | Obstacle:
        layout = self.layouts.layout(stage, cell.values)
        try:
            device = self.queue.hardware(layout.demand)
            system = await self._system(layout.image)
            lock = await self.locks.lock(self.recipe(stage, cell))
            if device and layout.demand.kind == "gpu":
                _check_driver(lock, device)
        except (Unresolvable, InfrastructureError) as error:
            return Obstacle(stage.name, status_for(error), obstacle(str(error)))
        demand = replace(layout.demand, hardware=str(device.hardware)) if device else layout.demand
        spec = Spec(
            command=layout.command,
            lock=lock,
            image=layout.image,
            files=layout.files,
            tools=tuple(self.layouts.folder(name, cell.values[name]) for name in stage.tools),
            variables=self.layouts.variables(stage, cell.values),
            network=stage.network,
            timeout=stage.timeout,
            memory=stage.memory,
            resources=demand.resources,
            hardware=demand.hardware,
            disk=int(stage.resources.get("disk", DISK_LIMIT)),
        )
        values = describe(dict(self._used(stage, cell)))
        return Work(
            stage=stage.name,
            label=f"{stage.name} {values}".strip() + " (probe)" * bool(cell.overrides),
            spec=spec,
            demand=demand,
            system=(self.locks.uv.sandbox.kind, system),
            is_step=stage.step is not None,
            fail_if_log=stage.fail_if_log,
            inputs=inputs,
        )

    async def _system(self, image: str) -> str:
        if image not in self._systems:
            asking = retried(
                lambda: self.queue.aside(lambda: self.locks.uv.sandbox.identify(image))
            )
            self._systems[image] = asyncio.create_task(asking)
        return await self._systems[image]
