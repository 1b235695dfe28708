"""Plans a cell: one task for each of its stages, with its lock and its key."""

import asyncio
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from matrix.config import steps
from matrix.config.job import Stage
from matrix.envs import cuda
from matrix.envs.conda_specs import is_conda, without_build
from matrix.envs.lock import Lock, Recipe
from matrix.errors import InfrastructureError, MatrixError, Unplaceable, Unresolvable
from matrix.executor.devices import Device
from matrix.executor.executor import Executor, retried
from matrix.executor.task import Blocker, Chain, Task, TaskSpec
from matrix.failures.judge import untested_fault
from matrix.failures.status import Status
from matrix.formatting import describe
from matrix.records import Cell
from matrix.runner.layout import StageLayouts
from matrix.runner.locks import LockResolver
from matrix.sandbox.launch import DISK_LIMIT


def status_for(error: MatrixError) -> Status:
    """The status of a stage that this error kept from running."""
    if isinstance(error, Unresolvable):
        return Status.UNRESOLVABLE
    return Status.UNPLACEABLE if isinstance(error, Unplaceable) else Status.ERROR


def compares(stage: Stage) -> bool:
    """Whether the stage is a step that runs a model, so that its outputs are judged."""
    return bool(stage.step and "rtol" in steps.declaration(stage.step).options)


def _check_driver(lock: Lock, gpu: Device) -> None:
    if reason := cuda.gpu_mismatch(lock.packages, gpu.driver, gpu.capability):
        raise Unplaceable(f"{reason}. The GPU that suits it best is {gpu}.")


@dataclass(kw_only=True)
class Planner:
    """Turns cells into chains of tasks. Cells that share a stage get the same task for it."""

    layouts: StageLayouts
    locks: LockResolver
    executor: Executor
    _tasks: dict[Hashable, Task | Blocker] = field(default_factory=dict)
    _systems: dict[str, asyncio.Task[str]] = field(default_factory=dict)

    async def chain(self, cell: Cell) -> Chain:
        """The tasks of the cell's stages, without their judges."""
        stages = self.chains[cell.target]
        names = [self._name_of(stage, cell) for stage in stages]
        new = [stage for stage, name in zip(stages, names, strict=True) if name not in self._tasks]
        if self.executor.is_autoscaled:  # A key names the device, so its node must be here first.
            demands = [self.layouts.layout(stage, cell.values).demand for stage in new]
            await asyncio.gather(*map(self.executor.wait_for_node, demands))
        for stage in new[1:]:  # So that they resolve side by side.
            with suppress(InfrastructureError):
                self.executor.hardware(self.layouts.layout(stage, cell.values).demand)
                self.locks.begin(self.recipe(stage, cell))
        tasks: dict[str, Task] = {}
        for stage, name in zip(stages, names, strict=True):
            if name not in self._tasks:
                inputs = {ancestor: tasks[ancestor] for ancestor in stage.ancestors}
                self._tasks.setdefault(name, await self._task(stage, cell, inputs))
            if isinstance(task := self._tasks[name], Blocker):
                return Chain(tuple(tasks.values()), task)
            tasks[stage.name] = task
        return Chain(tuple(tasks.values()))

    def recipe(self, stage: Stage, cell: Cell) -> Recipe:
        """The recipe of a stage in this cell: its override, or else what the axes give."""
        recipe = dict(cell.overrides).get(stage.name) or self.layouts.recipe(stage, cell.values)
        return self.locks.for_device(recipe, self.layouts.layout(stage, cell.values).demand)

    def was_locked_before(self, cell: Cell) -> bool:
        """Whether some run has locked this cell before, and so may have left attempts."""
        recipes = [self.recipe(stage, cell) for stage in self.layouts.job.chain(cell.target)]
        return all(map(self.locks.was_locked_before, recipes))

    @cached_property
    def chains(self) -> dict[str, list[Stage]]:
        """For each stage, its ancestors and then itself."""
        return {name: self.layouts.job.chain(name) for name in self.layouts.job.stages}

    @cached_property
    def _unused(self) -> dict[str, set[str]]:
        job = self.layouts.job
        return {name: set(job.axes).difference(job.axes_of(name)) for name in job.stages}

    def _name_of(self, stage: Stage, cell: Cell) -> Hashable:
        """A name that is equal for all the cells that share this stage's task."""
        return stage.name, self._used(stage, cell), cell.overrides

    def _used(self, stage: Stage, cell: Cell) -> tuple[tuple[str, str], ...]:
        unused = self._unused[stage.name]
        return tuple(axis for axis in cell.axes if axis[0] not in unused) if unused else cell.axes

    async def _task(self, stage: Stage, cell: Cell, inputs: dict[str, Task]) -> Task | Blocker:
        layout = self.layouts.layout(stage, cell.values)
        try:
            device = self.executor.hardware(layout.demand)
            is_first = layout.image not in self._systems
            system = await self.system(layout.image)
            if is_first and not self.locks.was_locked_before(self.recipe(stage, cell)):
                self.executor.provide_image_ahead(layout.image)
            lock = await self.locks.lock(self.recipe(stage, cell))
            if device and layout.demand.kind == "gpu":
                _check_driver(lock, device)
        except (Unresolvable, InfrastructureError) as error:
            return Blocker(stage.name, status_for(error), untested_fault(str(error)))
        demand = replace(layout.demand, hardware=str(device.hardware)) if device else layout.demand
        variables = self.layouts.variables(stage, cell.values)
        for variable, package in stage.version_variables.items():
            version = lock.packages.get(package, lock.python)
            variables[variable] = without_build(version) if is_conda(package) else version
        spec = TaskSpec(
            command=layout.command,
            lock=lock,
            image=layout.image,
            files=layout.files,
            tools=tuple(self.layouts.folder(name, cell.values[name]) for name in stage.tools),
            variables=variables,
            network=stage.network,
            timeout=stage.timeout,
            memory=stage.memory,
            resources=demand.resources,
            hardware=demand.hardware,
            disk=int(stage.resources.get("disk", DISK_LIMIT)),
        )
        values = describe(dict(self._used(stage, cell)))
        return Task(
            stage=stage.name,
            label=f"{stage.name} {values}".strip() + " (probe)" * bool(cell.overrides),
            spec=spec,
            demand=demand,
            system=system,
            is_step=stage.step is not None,
            fail_if_log=stage.fail_if_log,
            inputs=inputs,
            reserved_memory=stage.memory * stage.reserves_memory,
        )

    async def system(self, image: str) -> tuple[str, str]:
        """The kind of sandbox, and the image's recipe or id."""
        if image not in self._systems:
            identify = partial(self.locks.installer.identify, image)
            asking = retried(lambda: self.executor.in_thread(identify))
            self._systems[image] = asyncio.create_task(asking)
        return self.locks.installer.sandbox.kind, await self._systems[image]
