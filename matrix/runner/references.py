"""Decides which stages are judged, and against what when nothing gives a reference.

The outputs that stand in are as far upstream as can be, so that a converter or optimiser is never
the measure of the model that it was given.
"""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from matrix.config import steps
from matrix.config.job import Job, Stage
from matrix.config.judging import JudgingRules
from matrix.digest import digest
from matrix.envs.lock import Recipe
from matrix.errors import InfrastructureError, InputError, Unresolvable
from matrix.executor.task import Blocker, Chain, Task
from matrix.failures.judge import untested_fault
from matrix.failures.status import Status
from matrix.records import Attempt, Cell, Result
from matrix.runner.attempts import AttemptRunner
from matrix.runner.judges import JudgeTasks, StandIn, gives_reference, has_onnx, runs_model
from matrix.runner.planner import status_for
from matrix.steps.judging.names import WROTE

logger = logging.getLogger(__name__)
Values = tuple[tuple[str, str], ...]


@dataclass(kw_only=True)
class References:
    """Adds the judges to a cell's chain. It may run other cells, to find outputs that stand in."""

    tasks: JudgeTasks
    attempts: AttemptRunner
    trusts_first: bool
    """Whether the user has said that the first cell is right, as the good end of a bisection."""
    cells: Sequence[Cell] = ()
    """Those whose outputs may stand in, oldest first. Failing a sweep, the first to be planned."""
    follows_locks: bool = False
    """Whether a script's overridden lock may give another model, as in an upgrade."""
    notes: list[str] = field(default_factory=list)
    confirmed: set[str] = field(default_factory=set)
    """The keys of the stand-ins with which a third opinion agrees."""
    _named: dict[tuple[str, str], bool] = field(default_factory=dict)
    _overrides: dict[str, tuple[str, Recipe]] = field(default_factory=dict)
    _chosen: dict[object, asyncio.Task[StandIn | None]] = field(default_factory=dict)

    @property
    def job(self) -> Job:
        """The job whose stages are judged."""
        return self.tasks.job

    async def with_judges(self, cell: Cell, chain: Chain) -> Chain:
        """The chain with a judge after each stage that may write `outputs.npz`."""
        self.cells = self.cells or [cell]
        if not self.judged:
            return chain
        tasks: list[Task] = []
        for task in chain.tasks:
            try:
                judge = await self._judge(cell, task) if task.stage in self.judged else None
            except (Unresolvable, InfrastructureError) as error:
                if isinstance(error, InfrastructureError) or self._must_be_judged(task.stage):
                    fault = untested_fault(f"its outputs cannot be judged: {error}")
                    return Chain(tuple(tasks), Blocker(task.stage, status_for(error), fault))
                judge, note = None, f"If {task.stage} wrote outputs.npz, it was not judged: {error}"
                self.notes += [note] * (note not in self.notes)
            tasks += filter(None, [task, judge])
        return Chain(tuple(tasks), chain.blocker)

    def refuse_unused(self, results: Sequence[Result]) -> None:
        """Raise `InputError` if all cells passed, but none met the user's reference or check."""
        if not results or any(result.status is not Status.PASS for result in results):
            return
        seen = {
            name for r in results for verdict in r.verdicts.values() for name in verdict.metrics
        }
        stages, rules = self.job.stages.values(), self.job.judging
        has_reference = rules.reference or any(map(gives_reference, stages))
        if WROTE in seen or any(map(runs_model, stages)) or not (has_reference or rules.is_given):
            return
        unused = "the reference" if has_reference else "--check, --rtol or --atol"
        raise InputError(
            f"{self.job.place}: nothing used {unused}, since no stage wrote outputs.npz. "
            "Write {out}/outputs.npz with numpy.savez, or leave it out."
        )

    @cached_property
    def judged(self) -> set[str]:
        """The names of the stages that get a judge."""
        return set(filter(self._is_judged, self.job.stages))

    def _must_be_judged(self, name: str) -> bool:
        """A command that nobody asked to have judged runs without, on an index with no NumPy."""
        has_reference = any(map(gives_reference, self.job.chain(name)))
        return runs_model(self.job.stages[name]) or self.job.judging.is_given or has_reference

    def _is_judged(self, name: str) -> bool:
        stage, rules, chain = self.job.stages[name], self.job.judging, self.job.chain(name)
        if steps.is_built_in(stage.step):
            return runs_model(stage)
        if not stage.ancestors:
            # Its outputs are the source's own, and may belong to another model in each cell.
            return bool(rules.reference) or (rules.is_given and name in self.job.targets)
        has_model = any(s.step and "reference" in steps.declaration(s.step).options for s in chain)
        has_reference = any(map(self._writes_reference, chain[:-1]))
        return rules.is_given or has_model or has_reference or any(map(runs_model, chain))

    def _writes_reference(self, stage: Stage) -> bool:
        if stage.step and (steps.declaration(stage.step).makes_reference or gives_reference(stage)):
            return True
        return self._names(stage, "reference.npz")

    def _names(self, stage: Stage, word: str) -> bool:
        """Only running a command tells what it writes. Before that, its own words must."""
        if (stage.name, word) not in self._named:
            is_own, layouts = not steps.is_built_in(stage.step), self.tasks.planner.layouts
            self._named[stage.name, word] = is_own and layouts.names(stage, word)
        return self._named[stage.name, word]

    async def _judge(self, cell: Cell, task: Task) -> Task | None:
        stage, chain = self.job.stages[task.stage], self.job.chain(task.stage)
        rules, stand_in = self.tasks.rules(stage, cell), None
        if not (runs_model(stage) or rules.is_given or self._names(stage, "outputs")):
            # Most such stages convert or check a model, so none is run for their sake.
            return await self.tasks.judge(task, None, rules, with_noise=False)
        if not (rules.reference or any(map(self._writes_reference, chain[:-1]))):
            stand_in = await self._stand_in(cell, stage)
            if stand_in and stand_in.task.key == task.key:
                stand_in = None
            if not (stand_in or rules.function) and all(steps.is_built_in(s.step) for s in chain):
                return None
        return await self.tasks.judge(task, stand_in, rules)

    async def _stand_in(self, cell: Cell, stage: Stage) -> StandIn | None:
        """The source model's own outputs, or else those of this stage's oldest passing cell."""
        root = self.job.chain(stage.name)[0]
        model = self._model_axes(cell, root, stage)
        for wanted in dict.fromkeys([None if stage is not root else stage.name, stage.name]):
            if (name := (root.name, model, wanted)) not in self._chosen:
                choosing = self._oldest(wanted, model) if wanted else self._of_source(root, model)
                self._chosen[name] = asyncio.create_task(choosing)
            if found := await self._chosen[name]:
                return found
        return None

    def _model_axes(self, cell: Cell, root: Stage, stage: Stage) -> Values:
        """The values that another cell must share to have the same model.

        A script may build another model in another environment; a file is the same in all.
        """
        is_own = not steps.is_built_in(root.step)
        if is_own and self.job.judging.is_given and {*self.job.axes_of(stage.name)} <= {*root.axes}:
            return ()  # Nothing would be left to compare, though the user asks for it.
        is_built = is_own or str(root.options.get("model")).endswith(".py")
        values = tuple((n, cell.values[n]) for n in root.axes if is_built or root.mentions(n))
        if self.follows_locks and is_built and stage is not root:
            recipe = self.tasks.planner.recipe(root, cell)
            self._overrides[name := digest(recipe.parts)] = (root.name, recipe)
            values += ((name, ""),)  # No cell has this axis: it stands for the override.
        return values

    async def _of_source(self, root: Stage, model: Values) -> StandIn | None:
        if not (source := await self._first_passing([root.name], model)):
            return None
        if not steps.is_built_in(root.step) and await self._wrote_outputs(source):
            return StandIn(task=source, source=root.name)
        direct = [
            stage
            for stage in self.job.stages.values()
            if root.name in stage.ancestors
            if all(runs_model(self.job.stages[n]) for n in stage.ancestors if n != root.name)
        ]
        runtimes = [stage.name for stage in direct if runs_model(stage)]
        if first := await self._first_passing(runtimes, model):
            oldest = StandIn(task=first, good=first, source=root.name)
            last = self.trusts_first or await self._first_passing(runtimes, model, newest=True)
            return await self._arbitrated(oldest, last) if isinstance(last, Task) else oldest
        plain = has_onnx(source) and await self.tasks.running(
            "unoptimised", {root.name: source}, None
        )
        if plain and await self._wrote_outputs(plain):
            self.notes.append(
                f"The reference is what the model of {root.name} gives in ONNX Runtime "
                f"{plain.spec.lock.packages['onnxruntime']} with optimisation off; "
                "--reference gives yours."
            )
            return StandIn(task=plain, good=plain, source=root.name)
        for stage in (stage for stage in direct if not steps.is_built_in(stage.step)):
            if own := await self._oldest(stage.name, model):
                return replace(own, source=root.name)
        return None

    async def _oldest(self, stage: str, model: Values) -> StandIn | None:
        task = await self._first_passing([stage], model)
        if task and (runs_model(self.job.stages[stage]) or await self._wrote_outputs(task)):
            return StandIn(task=task, good=task)
        return None

    async def _arbitrated(self, oldest: StandIn, last: Task) -> StandIn:
        """The oldest runtime, unless a third opinion sides with the newest against it."""
        first = oldest.task
        if last.key == first.key or await self._agrees(last, oldest) is not False:
            return oldest
        dispute, model = (
            f"{first.label} and {last.label} differ",
            {oldest.source: first.inputs[oldest.source]},
        )
        for verb, name in (
            ("evaluator", "ONNX's reference evaluator"),
            ("unoptimised", "ONNX Runtime with optimisation off"),
        ):
            if not (
                task := await self.tasks.running(
                    verb, model, None if verb == "evaluator" else first
                )
            ):
                continue
            opinion = replace(oldest, task=task)
            agreeing = [side for side in (first, last) if await self._agrees(side, opinion)]
            # A release that agrees with itself shows nothing: the fault may be in a kernel.
            releases = {side.spec.lock.version_of("onnxruntime") for side in agreeing}
            is_own = verb != "evaluator" and task.spec.lock.packages["onnxruntime"] in releases
            if len(agreeing) == 1 and not is_own:
                self.notes.append(
                    f"{dispute}. {name} agrees with {agreeing[0].label}, so that is the reference."
                )
                self.confirmed.add(agreeing[0].key)
                return replace(oldest, task=agreeing[0])
        self.notes.append(
            f"{dispute}, and nothing says which is right. A mismatch only means that a cell "
            "differs from the first of them."
        )
        return oldest

    async def _agrees(self, task: Task, other: StandIn) -> bool | None:
        """By the default tolerance, so that a new one changes no choice. None if it cannot tell."""
        verdict = await self._verdict(await self.tasks.judge(task, other, JudgingRules()))
        if verdict and verdict.status is Status.MISMATCH:
            return False
        return True if verdict and "rtol" in verdict.metrics else None

    async def _wrote_outputs(self, task: Task) -> bool:
        verdict = await self._verdict(await self.tasks.counting(task))
        return bool(verdict and WROTE in verdict.metrics)

    async def _verdict(self, task: Task) -> Attempt | None:
        """The latest attempt of a task, which is made only if there is none."""
        await self.attempts.passes(Chain((task,)))
        return next(reversed(self.attempts.history.of(task.key)), None)

    async def _first_passing(
        self, stages: Sequence[str], model: Values, *, newest: bool = False
    ) -> Task | None:
        cells = list(dict.fromkeys(self._cells_of(stages, model)))
        for cell in reversed(cells) if newest else cells:
            chain = await self.tasks.planner.chain(cell)
            if not chain.blocker and await self.attempts.passes(chain):
                logger.info("%s may stand in for the reference", chain.tasks[-1].label)
                return chain.tasks[-1]
        return None

    def _cells_of(self, stages: Sequence[str], model: Values) -> Iterable[Cell]:
        for cell in self.cells:
            for stage in self.tasks.planner.chains[cell.target]:
                if stage.name in stages:
                    shorter = cell.at(dict(model)).up_to(stage.name, self.job)
                    own = (self._overrides[name] for name, _ in model if name in self._overrides)
                    overrides = dict(cell.overrides) | dict(own)
                    yield replace(shorter, overrides=tuple(overrides.items()))
