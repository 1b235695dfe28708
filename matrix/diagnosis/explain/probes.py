"""Builds and runs the probes of an explanation: stages with an instrument, and tasks on models."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from matrix.cache.files import File, snapshot
from matrix.config import steps
from matrix.config.options import DEFAULT_MEMORY, DEFAULT_TIMEOUT
from matrix.db import read, workarounds
from matrix.db.read import Row
from matrix.diagnosis.explain.question import NoExplanation
from matrix.diagnosis.hook_wheel import hook_wheel
from matrix.diagnosis.session import DiagnosisSession, require_result
from matrix.diagnosis.workaround.probes import StoredChain
from matrix.executor.task import Chain, Task, TaskSpec
from matrix.formatting import error_line
from matrix.records import Attempt, Cell, Result
from matrix.runner.cell_runner import CellRunner
from matrix.sandbox import images
from matrix.sandbox.launch import LOG_LIMIT
from matrix.steps.instruments.names import REQUEST
from matrix.steps.instruments.startup import TOOLS
from matrix.steps.reducing.tool import ANSWER

DISTRIBUTION = "matrix-instruments"
HOOK_MODULES = (
    "__init__.py",
    "_iree.py",
    "_onnx_wire.py",
    "_step.py",
    "_tensors.py",
    "switches/*.py",
    "instruments/*.py",
)


class ProbeFailed(NoExplanation):
    """A probe did not pass."""


@dataclass(kw_only=True)
class ExplainProbes:
    """Runs probes as ordinary cells, and keeps the words for what was tried."""

    session: DiagnosisSession
    timeout: float | None
    tried: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _chains: dict[Cell, Chain] = field(default_factory=dict)
    _sources: dict[str, tuple[File, ...]] = field(default_factory=dict)

    @cached_property
    def runner(self) -> CellRunner:
        """Runs the cells of the probes."""

        async def plan(cell: Cell) -> Chain:
            return self._chains[cell]

        return CellRunner(self.session.attempts, plan)

    def instrumented(self, task: Task, instrument: str, side: str) -> Task:
        """The task with the start-up hook in its environment, and one instrument turned on."""
        spec, lock = task.spec, task.spec.lock
        # With no packages, a user's own image may bring its Python, which a lock cannot reach.
        if lock.packages.keys() - {"setuptools"} or images.is_ours(spec.image):
            lock = replace(lock, packages={**lock.packages, DISTRIBUTION: self._hook}, known_as="")
            self.session.store.save_lock(lock)
        spec = replace(spec, lock=lock, variables={**spec.variables, REQUEST: instrument})
        return replace(task, spec=self.limited(spec), label=f"{task.stage}, {side}, {instrument}")

    def limited(self, spec: TaskSpec) -> TaskSpec:
        """The spec with the time limit that the user gave, if any."""
        return replace(spec, timeout=self.timeout or spec.timeout)

    def command(self, module: str, like: TaskSpec, *needs: str, **options: object) -> TaskSpec:
        """The spec, running a module of `steps/` in place of its own command."""
        if module not in self._sources:
            found = steps.module_sources(steps.FOLDER / f"{module.replace('.', '/')}.py")
            self._sources[module] = snapshot(self.session.locks.installer.cache, found)
        return replace(
            self.limited(like),
            command=("python", "-m", f"{steps.PACKAGE}.{module}", json.dumps(options)),
            files=self._sources[module],
            variables={**like.variables, "MATRIX_NEEDS": " ".join(needs)},
        )

    def helper(self, verb: str, like: Task, inputs: Mapping[str, Task], **options: object) -> Task:
        """A task of `steps/explaining/variants.py`, with a task's packages and no device."""
        plain = TaskSpec(
            command=(),
            lock=like.spec.lock,
            image=like.spec.image,
            files=(),
            tools=(),
            variables={},
            network=False,
            timeout=DEFAULT_TIMEOUT,
            memory=max(like.spec.memory, DEFAULT_MEMORY),
            resources={"cpu": 1.0},
        )
        spec = self.command("explaining.variants", plain, *inputs, verb=verb, **options)
        return self.session.loader.task(f"explain-{verb}", spec, inputs)

    def cell(self, task: Task, side: StoredChain | None = None) -> Cell:
        """The cell that runs a task after all that it reads."""
        cell = Cell(task.stage, side.axes if side else (), candidate=task.key)
        self._chains[cell] = Chain((task,))
        return cell

    async def run(self, task: Task, side: StoredChain | None = None) -> Attempt:
        """A passing attempt of the task. Raises `ProbeFailed` for it, or for one that it reads."""
        for earlier in task.upstream.values():
            if not self.session.attempts.history.has_passed(earlier.key):
                await self.run(earlier, side)
        result = require_result(await self.runner.run(self.cell(task, side)))
        passed = (a for a in reversed(self.session.attempts.history.of(task.key)) if not a.fault)
        if not (attempt := next(passed, None)):
            raise self.failure(task, result)
        return attempt

    def failure(self, task: Task, result: Result) -> ProbeFailed:
        """The error that says how a probe ended, and how to see more."""
        how = error_line(result.fault.signature, result.fault.message) if result.fault else ""
        hint = " Give a longer --timeout." * (result.status == "timeout")
        more = f"matrix show --cell {self.session.store.id_of(result.cell)}"
        return ProbeFailed(
            f'the probe "{task.label}" ends as {result.status}: {how} ({more}).{hint}'
        )

    async def ask(self, task: Task) -> dict[str, Any]:
        """Run a `helper`, and return its answer."""
        log = read.attempt_log(self.session.store.db, (await self.run(task)).uid, 2 * LOG_LIMIT)
        return dict(json.loads(re.findall(f"(?m)^{ANSWER}(.*)", log)[-1]))

    def events(self, attempt: Attempt, kind: str) -> list[Row]:
        """What an instrument recorded in an attempt. What it could not do becomes a note."""
        events = workarounds.events(self.session.store.db, attempt.uid)
        for event in (event for event in events if event["event"] == "unsupported"):
            self.note(f"An instrument for {event['tool']} failed: {event['reason']}")
        return [event for event in events if event["event"] == kind]

    def note(self, text: str) -> None:
        """Add a note to the answer, once."""
        self.notes += [text] * (text not in self.notes)

    @cached_property
    def _hook(self) -> str:
        paths = (path for pattern in HOOK_MODULES for path in sorted(steps.FOLDER.glob(pattern)))
        return hook_wheel(
            self.session.locks.installer.cache,
            DISTRIBUTION,
            {str(path.relative_to(steps.FOLDER)): path for path in paths},
            start="instruments.startup",
            request=REQUEST,
        )


def has_tool(task: Task, instrument: str) -> bool:
    """Whether a task's environment has a runtime that the instrument can get into."""
    return any(
        task.spec.lock.version_of(name) for tool in TOOLS[instrument] for name in tool.packages
    )
