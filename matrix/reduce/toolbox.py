"""Makes the works of a reduction's own stages, and reads what they answer."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from matrix.cache.files import File, snapshot
from matrix.db import logs
from matrix.db.connection import Database
from matrix.errors import InfrastructureError, MatrixError
from matrix.lab.attempts import Attempts
from matrix.lab.locks import Locks
from matrix.lab.rig import CellRunner
from matrix.plan.cells import Cell
from matrix.plan.keys import Chain, Work
from matrix.records import Result
from matrix.reduce.revival import Revival
from matrix.releases.recipe import Recipe
from matrix.sandbox.launch import LOG_LIMIT
from matrix.spec import steps
from matrix.spec.options import DEFAULT_MEMORY, DEFAULT_TIMEOUT
from matrix.steps.reducing.tool import ANSWER
from matrix.verdicts.status import Status
from matrix.words import error_line
from matrix.worker.execute import Spec

PREFIX = "reduce-"
"""Of these stages' names."""


class Irreducible(MatrixError):
    """Why there is no smaller model to give."""

    exit_code = 1


@dataclass(frozen=True, kw_only=True)
class Toolbox:
    db: Database
    attempts: Attempts
    locks: Locks
    revival: Revival
    as_of: str
    """For a tool that no stage has: the time of the run that is being reduced."""
    chains: dict[Cell, Chain] = field(default_factory=dict)
    """The tasks of each probe, which no job plans."""

    @cached_property
    def runner(self) -> CellRunner:
        """Runs the cells of `chains`."""

        async def plan(cell: Cell) -> Chain:
            return self.chains[cell]

        return CellRunner(self.attempts, plan)

    async def host(self, packages: Sequence[str], among: Sequence[Work], like: Work) -> Spec:
        """The first of these works' environments with one of the packages, or else a new one."""
        for work in among:
            if not work.spec.lock.packages.keys().isdisjoint(packages):
                return work.spec
        python, wanted = like.spec.lock.python, (packages[0],)
        recipe = Recipe(python=python, requirements=wanted, image="cpu", as_of=self.as_of)
        return replace(like.spec, lock=await self.locks.lock(recipe), image="cpu")

    def work(
        self,
        module: str,
        verb: str,
        host: Spec,
        inputs: Mapping[str, Work],
        files: Sequence[File] = (),
        **options: object,
    ) -> Work:
        """One of `steps/reducing`, which looks through its inputs in the order given."""
        name, given = f"{steps.PACKAGE}.reducing.{module}", json.dumps({"verb": verb, **options})
        spec = Spec(
            command=("python", "-m", name, given),
            lock=host.lock,
            image=host.image,
            files=tuple(sorted({*files, *self._sources})),
            tools=(),
            variables={"MATRIX_NEEDS": " ".join(inputs)},
            network=False,
            timeout=DEFAULT_TIMEOUT,
            memory=max(host.memory, DEFAULT_MEMORY),
            resources={"cpu": 1.0},
        )
        return self.revival.work(PREFIX + verb, spec, inputs)

    async def run(self, work: Work, purpose: str) -> Result:
        """It must pass."""
        cell = Cell(work.stage, (), candidate=work.key)
        self.chains[cell] = Chain((work,))
        result = sound(await self.runner.run(cell))
        if result.fault:
            raise Irreducible(f"cannot {purpose}: {self.described(result)}")
        return result

    async def ask(self, work: Work, purpose: str) -> dict[str, Any]:
        return self.answer(await self.run(work, purpose), work.stage)

    def answer(self, result: Result, stage: str) -> dict[str, Any]:
        facts: dict[str, Any] = json.loads(
            re.findall(f"(?m)^{ANSWER}(.*)", self.log(result.attempts[stage].uid))[-1]
        )
        return facts

    def log(self, uid: str) -> str:
        return logs.of_attempt(self.db, uid, 2 * LOG_LIMIT)

    def described(self, result: Result) -> str:
        fault = result.fault
        how = error_line(fault.signature, fault.message) if fault else "it passes"
        return f"{how} (matrix show --cell {self.attempts.store.id_of(result.cell)})"

    @cached_property
    def _sources(self) -> tuple[File, ...]:
        paths = [*steps.sources("onnxruntime").values(), *steps.FOLDER.glob("reducing/*.py")]
        named = {f"{steps.PACKAGE}/{path.relative_to(steps.FOLDER)}": path for path in paths}
        return snapshot(self.locks.uv.cache, named)


def sound(result: Result) -> Result:
    """A fault of the machine says nothing about a candidate, and must not steer the search."""
    if result.fault and result.status in (Status.ERROR, Status.UNPLACEABLE):
        raise InfrastructureError(f"{result.stage} has no result: {result.fault.message}")
    return result
