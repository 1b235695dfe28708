"""Gets hold of the model that a stage runs, and runs variants of it on two sides."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial

from matrix.config import steps
from matrix.db.read import Row
from matrix.diagnosis.explain.nodes import JUMP, Errors, NodeSearch, Variant, largest
from matrix.diagnosis.explain.probes import ExplainProbes, ProbeFailed, has_tool
from matrix.diagnosis.explain.question import Explanation, NoExplanation, Question
from matrix.diagnosis.workaround.probes import StoredChain
from matrix.executor.task import Task
from matrix.steps._onnx_wire import OnnxNode
from matrix.steps.instruments.names import CAPTURE
from matrix.steps.reducing.tool import INPUTS
from matrix.steps.switches import onnxruntime, tvm

RUNNING_STEPS = ("onnxruntime", "tvm", "iree-run")
"""The built-in steps that run whichever ONNX model they are given."""
ROUNDING = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1, "int8": 5e-2}
"""The relative error that two correct runtimes may have, by the model's coarsest numbers."""
MOST_MODELS = 12
MODEL = "_model"
TOLERANT = ("sh", "-c", '"$@"; exit 0', "sh")
"""Only a stage that passes hands on its outputs, and the recorder's are wanted if it fails."""
REPEAT = {"MATRIX_REPEAT": "2"}


@dataclass(frozen=True, kw_only=True)
class ModelSide:
    """A model with its inputs, and the way in which one side runs it or a variant of it."""

    name: str
    source: Task
    """Writes the model and its inputs."""
    running: Callable[[Task], Task]
    """Given such a task, the one that writes the outputs."""
    again: Task | None = None
    """For a script's own model: `source` from another run of the script."""


@dataclass(frozen=True, kw_only=True)
class StageModel:
    """Where a stage's model comes from: a built-in step's inputs, or a folder of the recorder's."""

    task: Task
    tool: str = ""
    folder: str = ""


@dataclass(frozen=True, kw_only=True)
class WrongNumbers:
    """The way to explain outputs that differ."""

    question: Question
    probes: ExplainProbes
    bad: StoredChain
    good: StoredChain | None
    is_judged: bool
    """Whether a judge has found the difference too large, however small it is."""

    async def nodes(self) -> Explanation:
        """The nodes at which the outputs part, in the last model that the stage runs wrongly."""
        reasons = []
        self.probes.tried.append("finding the model that it runs")
        async for model in self._models(self.bad):
            ours = self._side(self.bad, model)
            try:
                async for theirs in self._baselines(model, ours):
                    try:
                        return await self._search(model.task, ours, theirs)
                    except SameOutputs as why:
                        reasons.append(str(why))
            except ProbeFailed as why:
                reasons.append(str(why))
        raise NoExplanation(
            " ".join([*dict.fromkeys(reasons)][:3])
            or f"no ONNX model was seen to run in {self.question.stage}, so no node can be named."
        )

    async def _search(self, like: Task, ours: ModelSide, theirs: ModelSide) -> Explanation:
        probes, what = self.probes, f"the model's outputs against {theirs.name}"
        probes.tried += [what] * (what not in probes.tried)
        outline = await probes.ask(ours.source)
        if ours.source is not theirs.source:
            given = await self._compare(like, ours.source, theirs.source, INPUTS, in_order=True)
            if largest(given["errors"]):
                raise SameOutputs("Each side gives it other inputs, so they part before it runs.")
        baseline = theirs.running(theirs.source)
        found = await self._compare(like, ours.running(ours.source), baseline, in_order=True)
        error, rounding = largest(found["errors"]), ROUNDING[outline["precision"]]
        rounding = min(rounding, error / JUMP) if self.is_judged else rounding
        if error <= rounding:
            how = f"only by {error:.1g} of their size, as rounding may" if error else "not at all"
            raise SameOutputs(f"the model's outputs differ from those of {theirs.name} {how}.")
        repeated = _repeated(theirs.running(theirs.again or theirs.source))
        noise = largest((await self._compare(like, repeated, baseline, in_order=True))["errors"])
        if noise * JUMP > error:
            raise SameOutputs(f"the outputs of {theirs.name} itself change from run to run.")
        search = NodeSearch(
            nodes=[OnnxNode(*fields) for fields in outline["nodes"]],
            whole=found["errors"],
            rounding=max(rounding, noise * JUMP),
            measure=partial(self._measure, like, (ours, theirs), found["batch"]),
            is_repeatable=not noise,
            is_one_model=ours.source is theirs.source,
        )
        with probes.session.progress.searching(like.stage, "the first node that differs"):
            suspects = await search.run()
        for note in search.notes:
            probes.note(note)
        if not search.is_one_model:
            probes.note(
                "Each side has its own model. Tensors were matched by name, so the fault may "
                "lie in a node just before, whose output the other model lacks."
            )
        return Explanation(
            suspects=suspects,
            unit="relative error",
            sides=[theirs.name, ours.name],
            total={"before": 0.0, "after": float(f"{error:.4g}")},
        )

    async def _measure(
        self, like: Task, sides: tuple[ModelSide, ModelSide], batch: int, variant: Variant
    ) -> Errors | None:
        def varied(side: ModelSide, variant: Variant) -> Task:
            inputs = {"model": side.source}
            if variant.alone is not None:
                inputs["values"] = sides[1].running(varied(sides[1], Variant(end=variant.alone)))
            return self.probes.helper("vary", like, inputs, batch=batch, **asdict(variant))

        with suppress(ProbeFailed):
            models = [varied(side, variant) for side in sides]
            if not (await self.probes.ask(models[0]))["outputs"]:
                return {}
            runs = (side.running(model) for side, model in zip(sides, models, strict=True))
            return dict((await self._compare(like, *runs, in_order=False))["errors"])
        return None

    async def _compare(
        self, like: Task, ours: Task, theirs: Task, file: str = "outputs.npz", *, in_order: bool
    ) -> Row:
        ran = await asyncio.gather(*map(self.probes.run, (ours, theirs)), return_exceptions=True)
        for failure in (one for one in ran if isinstance(one, BaseException)):
            raise failure
        inputs = {"ours": ours, "theirs": theirs}
        return await self.probes.ask(
            self.probes.helper("compare", like, inputs, file=file, in_order=in_order)
        )

    async def _models(self, chain: StoredChain) -> AsyncIterator[StageModel]:
        """Those that the stage runs, the last first, and then those of the stages before it."""
        for task in reversed(chain.tasks):
            step = self.question.steps[task.stage]
            if step in RUNNING_STEPS:
                yield StageModel(task=task)
            elif not steps.is_built_in(step) and has_tool(task, CAPTURE):
                attempt = await self.probes.run(self._capturing(task, chain), chain)
                events = self.probes.events(attempt, "captured")
                if len(events) > MOST_MODELS:
                    self.probes.note(
                        f"Only the last {MOST_MODELS} of {len(events)} models were tried."
                    )
                for event in events[::-1][:MOST_MODELS]:
                    yield StageModel(task=task, tool=event["tool"], folder=event["folder"])

    def _capturing(self, task: Task, chain: StoredChain) -> Task:
        task = self.probes.instrumented(task, CAPTURE, chain.name)
        spec = replace(task.spec, command=(*TOLERANT, *task.spec.command))
        return replace(task, spec=spec, fail_if_log=None)

    def _side(self, chain: StoredChain, model: StageModel) -> ModelSide:
        task, copy = model.task, partial(self.probes.helper, "copy", folder=model.folder)
        if not model.folder:
            source = copy(task, {name: task.inputs[name] for name in _needs(task)})
            return ModelSide(
                name=chain.name, source=source, running=partial(self._step, chain, task)
            )
        capturing = self._capturing(task, chain)
        if model.tool == tvm.NAME:
            module, options = "tvm", steps.for_command("tvm", {}, "")
        else:
            module, options = "explaining.runtimes", {"verb": "captured"}
        return ModelSide(
            name=chain.name,
            source=copy(task, {"captured": capturing}),
            running=partial(self._in_place_of, task, chain.name, module, options),
        )

    async def _baselines(self, model: StageModel, ours: ModelSide) -> AsyncIterator[ModelSide]:
        """The good side on the same model and then on its own; with no good side, stand-ins."""
        if not self.good:
            for side in self._stand_ins(model, ours):
                yield side
            return
        task = next(task for task in self.good.tasks if task.stage == model.task.stage)
        theirs = self._side(self.good, replace(model, task=task))
        yield replace(theirs, source=ours.source)
        theirs = replace(theirs, name=f"{theirs.name} on its own model")
        if model.folder:
            again = {"captured": _repeated(theirs.source.inputs["captured"])}
            yield replace(theirs, again=replace(theirs.source, inputs=again))
        # Two exports may have other weights, and then every node differs.
        elif self.good.tasks[0].key == self.bad.tasks[0].key:
            makers = (
                [t.key for t in _model_makers(each, self.question)] for each in (task, model.task)
            )
            if next(makers) != next(makers):
                yield theirs

    def _stand_ins(self, model: StageModel, ours: ModelSide) -> Iterator[ModelSide]:
        for verb, name, packages in (
            ("unoptimised", "ONNX Runtime with optimisation off", onnxruntime.TOOL.packages),
            ("evaluator", "ONNX's reference evaluator", ("onnx", "onnx-weekly")),
        ):
            tasks = (model.task, *model.task.inputs.values())
            for task in [t for t in tasks if t.spec.lock.packages.keys() & set(packages)][:1]:
                running = partial(
                    self._in_place_of, task, name, "explaining.runtimes", {"verb": verb}
                )
                yield ModelSide(name=name, source=ours.source, running=running)

    def _in_place_of(self, task: Task, side: str, module: str, options: Row, model: Task) -> Task:
        """A module of `steps/` that runs the model with all that a stage has."""
        spec = self.probes.command(module, task.spec, MODEL, **options)
        label = f"{task.stage}, {side}, its model"
        return replace(
            task, spec=spec, inputs={MODEL: model}, label=label, is_step=True, fail_if_log=None
        )

    def _step(self, chain: StoredChain, task: Task, model: Task) -> Task:
        """A built-in step on another model, which IREE must first compile."""
        compilers = [name for name in _needs(task) if self.question.steps[name] == "iree"]
        is_compiled = self.question.steps[task.stage] == "iree-run"
        inputs = {n: self._step(chain, task.inputs[n], model) for n in compilers[:is_compiled]}
        inputs[MODEL] = model
        variables = {**task.spec.variables, "MATRIX_NEEDS": " ".join(inputs)}
        spec = replace(self.probes.limited(task.spec), variables=variables)
        return replace(
            task, spec=spec, inputs=inputs, label=f"{task.stage}, {chain.name}, its model"
        )


class SameOutputs(NoExplanation):
    """One comparison shows no difference to look into. Another may."""


def _needs(task: Task) -> list[str]:
    return task.spec.variables["MATRIX_NEEDS"].split()


def _model_makers(task: Task, question: Question) -> list[Task]:
    return [task.inputs[name] for name in _needs(task) if question.steps[name] != "iree"]


def _repeated(task: Task) -> Task:
    return replace(task, spec=replace(task.spec, variables={**task.spec.variables, **REPEAT}))
