"""Makes and runs the tasks of `steps/reducing`, and reads what they answer."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from matrix.cache.files import File, snapshot
from matrix.config import steps
from matrix.config.options import DEFAULT_MEMORY, DEFAULT_TIMEOUT
from matrix.db import read
from matrix.db.database import Database
from matrix.diagnosis.session import require_result
from matrix.envs.lock import Recipe
from matrix.errors import MatrixError, Unresolvable
from matrix.executor.task import Chain, Task, TaskSpec
from matrix.formatting import error_line
from matrix.records import Cell, Result
from matrix.repro.replay import TaskLoader
from matrix.runner.attempts import AttemptRunner
from matrix.runner.cell_runner import CellRunner
from matrix.runner.locks import LockResolver
from matrix.sandbox.launch import LOG_LIMIT
from matrix.steps.reducing.tool import ANSWER

PREFIX = "reduce-"
"""What the names of these stages begin with."""
FALLBACK_PYTHON = "3.11"


class Irreducible(MatrixError):
    """There is no smaller model to give. The message says why."""

    exit_code = 1


@dataclass(frozen=True, kw_only=True)
class ReductionStages:
    """The stages that a reduction adds to a cell's own, and the means to run them."""

    db: Database
    attempts: AttemptRunner
    locks: LockResolver
    loader: TaskLoader
    as_of: str
    """For a tool that no stage has: the time of the run that is being reduced."""
    chains: dict[Cell, Chain] = field(default_factory=dict)
    """The tasks of each probe, which no job plans."""
    _snapshots: dict[str, tuple[File, ...]] = field(default_factory=dict)

    @cached_property
    def runner(self) -> CellRunner:
        """Runs the cells of `chains`."""

        async def plan(cell: Cell) -> Chain:
            return self.chains[cell]

        return CellRunner(self.attempts, plan)

    async def environment(
        self, packages: Sequence[str], among: Sequence[Task], like: Task
    ) -> TaskSpec:
        """Return the first of these tasks' specs with one of the packages, or else a new one."""
        for task in among:
            if any(map(task.spec.lock.version_of, packages)):
                return task.spec
        python, wanted = like.spec.lock.python, (packages[0],)
        recipe = Recipe(python=python, requirements=wanted, image="cpu", as_of=self.as_of)
        try:
            lock = await self.locks.lock(recipe)
        except Unresolvable:  # LiteRT is younger than many a Python under test.
            lock = await self.locks.lock(replace(recipe, python=FALLBACK_PYTHON))
        return replace(like.spec, lock=lock, image="cpu")

    def task(
        self,
        module: str,
        verb: str,
        like: TaskSpec,
        inputs: Mapping[str, Task],
        files: Sequence[File] = (),
        **options: object,
    ) -> Task:
        """Return a task of `steps/reducing`, which searches its inputs in the order given."""
        name, given = f"{steps.PACKAGE}.reducing.{module}", json.dumps({"verb": verb, **options})
        spec = TaskSpec(
            command=("python", "-m", name, given),
            lock=like.lock,
            image=like.image,
            files=tuple(sorted({*files, *self._sources(module)})),
            tools=(),
            variables={"MATRIX_NEEDS": " ".join(inputs)},
            network=False,
            timeout=DEFAULT_TIMEOUT,
            memory=max(like.memory, DEFAULT_MEMORY),
            resources={"cpu": 1.0},
        )
        return self.loader.task(PREFIX + verb, spec, inputs)

    async def run(self, task: Task, purpose: str) -> Result:
        """Run a task. If it fails, raise `Irreducible` with "cannot <purpose>"."""
        cell = Cell(task.stage, (), candidate=task.key)
        self.chains[cell] = Chain((task,))
        result = require_result(await self.runner.run(cell))
        if result.fault:
            raise Irreducible(f"cannot {purpose}: {self.describe(result)}")
        return result

    async def ask(self, task: Task, purpose: str) -> dict[str, Any]:
        """Run a task, and return its answer."""
        return self.answer(await self.run(task, purpose), task.stage)

    def answer(self, result: Result, stage: str) -> dict[str, Any]:
        """Return the JSON that a stage printed as its answer."""
        answers = re.findall(f"(?m)^{ANSWER}(.*)", self.log(result.attempts[stage].uid))
        return dict(json.loads(answers[-1]))

    def log(self, uid: str) -> str:
        """Return an attempt's whole stored log."""
        return read.attempt_log(self.db, uid, 2 * LOG_LIMIT)

    def describe(self, result: Result) -> str:
        """Say in one line how a probe ended, and how to see more."""
        fault = result.fault
        how = error_line(fault.signature, fault.message) if fault else "it passes"
        return f"{how} (matrix show --cell {self.attempts.store.id_of(result.cell)})"

    def _sources(self, module: str) -> tuple[File, ...]:
        if module not in self._snapshots:
            sources = steps.module_sources(steps.FOLDER / "reducing" / f"{module}.py")
            self._snapshots[module] = snapshot(self.locks.installer.cache, sources)
        return self._snapshots[module]
