"""Builds the tasks that judge a stage's outputs, and those that run its model for comparison."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from matrix.cache.files import File, snapshot
from matrix.config import steps
from matrix.config.job import Job, Stage, fill
from matrix.config.judging import JudgingRules
from matrix.config.options import DEFAULT_MEMORY, DEFAULT_TIMEOUT
from matrix.envs.interpreters import request_for
from matrix.envs.lock import Lock, Recipe, is_url
from matrix.errors import Unresolvable
from matrix.executor.devices import ResourceDemand
from matrix.executor.task import Task, TaskSpec, judge_name
from matrix.records import Cell
from matrix.runner.planner import Planner
from matrix.steps._step import BASELINE
from matrix.steps.judging.names import NOISE, OPTIONAL

MODEL_WRITERS = ("onnx", "tf2onnx", "keras", "tflite", "tflite-model")
"""The built-in steps that write a model in a portable format, or its inputs."""
SECONDS = {"noise": 900, "unoptimised": 900, "evaluator": 60}
"""How long each way of running a model may take before it is given up."""


@dataclass(frozen=True, kw_only=True)
class StandIn:
    """The task whose outputs stand in for a missing reference."""

    task: Task
    good: Task | None = None
    """The oldest task that runs the model. Its ONNX Runtime measures the noise floor."""
    source: str = ""
    """The stage whose model and inputs it ran, if it ran the source model."""


def runs_model(stage: Stage) -> bool:
    """Whether the stage is a built-in step that always writes `outputs.npz`."""
    return steps.is_built_in(stage.step) and "rtol" in steps.declaration(stage.step or "").options


def has_onnx(task: Task) -> bool:
    """Whether the task or one before it installs a tool for ONNX, and so may have such a model."""
    locks = (each.spec.lock for each in (task, *task.inputs.values()))
    return any("onnx" in name or name == "ort-nightly" for lock in locks for name in lock.packages)


@dataclass(kw_only=True)
class JudgeTasks:
    """Makes the judging tasks of one job. No axis has a part in their environments."""

    planner: Planner
    _tasks: dict[str, Task] = field(default_factory=dict)
    _snapshots: dict[object, tuple[File, ...]] = field(default_factory=dict)

    @property
    def job(self) -> Job:
        """The job whose stages are judged."""
        return self.planner.layouts.job

    def rules(self, stage: Stage, cell: Cell) -> JudgingRules:
        """The job's rules, with the stage's own tolerance and the cell's values filled in."""
        options = {name: fill(str(value), cell.values) for name, value in stage.options.items()}
        rules = self.job.judging.with_tolerance(options, f'{self.job.place}, stage "{stage.name}"')
        return replace(rules, reference=rules.reference and fill(rules.reference, cell.values))

    async def judge(
        self,
        task: Task,
        stand_in: StandIn | None,
        rules: JudgingRules,
        *,
        answer: bool = False,
        with_noise: bool = True,
    ) -> Task:
        """The task that judges the outputs of a stage's task.

        With `answer` it compares them with the stand-in alone, prints the figures, and passes.
        """
        inputs = {**task.inputs, task.stage: task}
        if stand_in:
            inputs[BASELINE] = stand_in.task
        is_fitted = with_noise and rules.rtol is None and rules.atol is None
        if is_fitted and (noise := await self._noise(task, stand_in)):
            inputs[NOISE] = noise
        same_model = stand_in and self._model_of(stand_in.task) == self._model_of(task)
        # The user's reference wins over one that a later stage writes.
        needs = sorted(task.inputs, key=lambda name: not gives_reference(self.job.stages[name]))
        return await self._judge(
            task,
            rules,
            inputs,
            [*needs, task.stage],
            answer=answer,
            source=stand_in.source if stand_in else "",
            is_due=bool(stand_in and stand_in.task.stage == task.stage),
            is_same_model=bool(same_model),
        )

    async def counting(self, task: Task) -> Task:
        """A judge that compares with nothing, and only tells whether the task wrote outputs."""
        return await self._judge(task, JudgingRules(), {task.stage: task}, [])

    async def running(self, verb: str, model: Mapping[str, Task], good: Task | None) -> Task | None:
        """A task of `steps/judging/model.py` on the model of these stages, nearest first.

        None if its tools cannot be installed. It takes the ONNX Runtime of `good`, if that has one.
        """
        release = good and good.spec.lock.version_of("onnxruntime")
        is_pinned = release and not is_url(release)
        runtime = f"onnxruntime=={release}" if is_pinned else "onnxruntime"
        requirements = ("onnx",) if verb == "evaluator" else ("onnx", runtime)
        python = request_for(good.spec.lock) if good and is_pinned else self._python
        with suppress(Unresolvable):
            lock, nearest = await self._lock(requirements, python), next(iter(model.values()))
            options = {"verb": verb, "seconds": SECONDS[verb]}
            return await self._task(nearest, verb, "model", options, lock, model, list(model), {})
        return None

    async def _judge(
        self,
        task: Task,
        rules: JudgingRules,
        inputs: Mapping[str, Task],
        needs: list[str],
        **facts: object,
    ) -> Task:
        layouts, files, file = self.planner.layouts, dict[str, Path](), None
        if rules.file:
            file = layouts.bring(str(rules.file), files, "--check")
            files |= {str(Path(file).with_name(p.name)): p for p in steps.with_siblings(rules.file)}
        options = {
            **dict.fromkeys(OPTIONAL),
            "stage": task.stage,
            "reference": rules.reference and layouts.bring(rules.reference, files, "--reference"),
            "rtol": rules.rtol,
            "atol": rules.atol,
            "checks": rules.checks,
            "file": file,
            "function": rules.function,
            **facts,
        }
        lock = await self._lock(("numpy", *map(layouts.fixed, rules.packages)), self._python)
        return await self._task(task, "", "judge", options, lock, inputs, needs, files)

    async def _noise(self, task: Task, stand_in: StandIn | None) -> Task | None:
        model = {name: task.inputs[name] for name in self._model_of(task)}
        makers = [self.job.stages[name].step for name in model]
        if not (model and has_onnx(task)) or makers[0] in ("tflite", "tflite-model"):
            return None
        return await self.running("noise", model, stand_in.good if stand_in else None)

    def _model_of(self, task: Task) -> dict[str, str]:
        """The keys of the earlier stages that may have written the model or its inputs."""
        return {
            name: read.key
            for name, read in task.inputs.items()
            for step in [self.job.stages[name].step]
            if step in MODEL_WRITERS or not steps.is_built_in(step)
        }

    @property
    def _python(self) -> str:
        layouts = self.planner.layouts
        return next(iter(layouts.pythons.values()), "") or layouts.axes["python"].swept[-1]

    async def _lock(self, requirements: tuple[str, ...], python: str) -> Lock:
        wanted = tuple(sorted(set(requirements)))
        recipe = Recipe(python=python, requirements=wanted, image="cpu", as_of=None)
        return await self.planner.locks.lock(recipe)

    async def _task(
        self,
        after: Task,
        verb: str,
        module: str,
        options: Mapping[str, object],
        lock: Lock,
        inputs: Mapping[str, Task],
        needs: list[str],
        files: Mapping[str, Path],
    ) -> Task:
        stage, demand = (
            f"{after.stage}.{verb}" if verb else judge_name(after.stage),
            ResourceDemand(),
        )
        spec = TaskSpec(
            command=("python", "-m", f"{steps.PACKAGE}.judging.{module}", json.dumps(options)),
            lock=lock,
            image="cpu",
            files=self._files(module, files),
            tools=(),
            variables={"MATRIX_NEEDS": " ".join(needs)},
            network=False,
            timeout=DEFAULT_TIMEOUT,
            memory=max(after.spec.memory, DEFAULT_MEMORY),
            resources=demand.resources,
        )
        task = Task(
            stage=stage,
            label=stage + after.label.removeprefix(after.stage),
            spec=spec,
            demand=demand,
            system=await self.planner.system("cpu"),
            is_step=True,
            fail_if_log=None,
            inputs=inputs,
        )
        return self._tasks.setdefault(task.key, task)

    def _files(self, module: str, others: Mapping[str, Path]) -> tuple[File, ...]:
        if (name := (module, *others.items())) not in self._snapshots:
            sources = steps.module_sources(steps.FOLDER / "judging" / f"{module}.py")
            self._snapshots[name] = snapshot(
                self.planner.locks.installer.cache, {**sources, **others}
            )
        return self._snapshots[name]


def gives_reference(stage: Stage) -> bool:
    """Whether the stage is a built-in step that was given the user's reference."""
    return steps.is_built_in(stage.step) and bool(stage.options.get("reference"))
