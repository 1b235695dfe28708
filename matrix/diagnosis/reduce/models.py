"""Where a failing stage gets its model from, and its chain with another model in that place."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from matrix.cache.files import File
from matrix.config import steps
from matrix.executor import outside_paths
from matrix.executor.task import Task
from matrix.steps import onnx, onnxruntime, tflite_run
from matrix.steps._step import BASELINE, TENSORFLOW
from matrix.steps.judging.names import NOISE
from matrix.steps.reducing.tool import INPUTS, REFERENCE

USUAL_NAMES = ("model.onnx", "model.tflite")
CANDIDATE = "_reduced"
"""The subfolder of MATRIX_IN from which a model is copied over one of a stage's own files."""
SWAP = f'mkdir -p "$0" && cp -RL --no-preserve=mode "$MATRIX_IN/{CANDIDATE}/." "$0" && exec "$@"'


@dataclass(frozen=True, eq=False)
class ModelFormat:
    """A kind of model file that can be cut, and the packages that cutting it takes."""

    name: str
    suffix: str
    module: str
    """The module that cuts it, in `steps/reducing`."""
    packages: Sequence[str]
    """What that module needs: any one of these."""
    runtimes: Sequence[str] = ()
    """What records the values of its tensors, if `outline` cannot."""
    recorder: str = ""
    """The module that does so."""


ONNX = ModelFormat(
    "ONNX",
    ".onnx",
    "onnx_model",
    onnx.STEP.packages[0].names,
    onnxruntime.STEP.packages[0].names,
    "onnx_values",
)
FROZEN = ModelFormat("TensorFlow", ".pb", "frozen_graph", TENSORFLOW.names)
TFLITE = ModelFormat(
    "TFLite",
    ".tflite",
    "tflite_graph",
    ["ai-edge-litert"],
    tflite_run.STEP.packages[0].names,
    "tflite_values",
)
FORMATS = {kind.suffix: kind for kind in (ONNX, FROZEN, TFLITE)}


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """A model that a failing stage may read, and where it comes from."""

    format: ModelFormat
    path: PurePosixPath
    """In the outputs of the first of `stages`, or with none, in a stage's working folder."""
    stages: tuple[str, ...] = ()
    """The stages whose outputs a candidate replaces: the model, its inputs and its reference."""
    files: tuple[File, ...] = ()
    """The model, its inputs and its reference, where they are a stage's own files."""
    beside: tuple[File, ...] = ()
    """All that stage's files, of which any may be the model's external data."""
    has_reference: bool
    has_users_inputs: bool

    def __str__(self) -> str:
        return f"{self.path} of {self.stages[0]}" if self.stages else str(self.path)

    def chain(
        self, last: Task, model: Task, label: str, baseline: Task | None = None
    ) -> list[Task]:
        """Return the tasks up to `last` that depend on the model, changed to read `model`.

        One that was compared with the oldest passing cell is compared with `baseline`, if at all.
        """
        chain: dict[str, Task] = {}
        for task in route(last):
            if task.stage in self.stages:
                continue
            inputs = {name: chain.get(name, read) for name, read in own_inputs(task).items()}
            inputs |= {name: model for name in self.stages if name in inputs}
            spec = task.spec
            if self.files and self.files[0] in spec.files:
                # An outside model is not where the candidate goes.
                copy = {outside_paths.copy_of(self.files[0])}
                words, variables = outside_paths.redirect(spec.command, spec.variables, copy)
                command = ("sh", "-c", SWAP, str(self.path.parent), *words)
                others = tuple(file for file in spec.files if file not in self.files)
                spec = replace(spec, command=command, variables=variables, files=others)
                inputs[CANDIDATE] = model
            if inputs != own_inputs(task):
                inputs |= {BASELINE: baseline} if baseline and task is last else {}
                named = f"{task.stage} {label}"
                chain[task.stage] = replace(task, spec=spec, inputs=inputs, label=named)
        return list(chain.values())


def judge_on(judge: Task, task: Task, baseline: Task | None) -> Task:
    """Return a stored judge, changed to judge a task that reads a candidate.

    The user's reference belongs to the whole model, so the candidate's own takes its place.
    """
    inputs = {**own_inputs(task), task.stage: task}
    if baseline:
        inputs[BASELINE] = baseline
    if noise := judge.inputs.get(NOISE):
        inputs[NOISE] = replace(noise, inputs={name: inputs[name] for name in noise.inputs})
    *words, given = judge.spec.command
    options = json.dumps(json.loads(given) | {"reference": None, "source": None})
    needs = {"MATRIX_NEEDS": f"{CANDIDATE} {judge.spec.variables['MATRIX_NEEDS']}"}
    spec = replace(judge.spec, command=(*words, options), variables=needs)
    label = judge.stage + task.label.removeprefix(task.stage)
    return replace(judge, spec=spec, inputs=inputs, label=label)


def has_users_reference(judge: Task | None) -> bool:
    """Whether a judge was itself given the user's reference, which no stage then wrote."""
    return bool(judge and json.loads(judge.spec.command[-1])["reference"])


def own_inputs(task: Task) -> dict[str, Task]:
    """Return a task's inputs without the baseline, which is another cell's."""
    return {name: read for name, read in task.inputs.items() if name != BASELINE}


def route(last: Task) -> list[Task]:
    """Return a task after its ancestors. Each reads all of its own, so fewer inputs is earlier."""
    return [*sorted(own_inputs(last).values(), key=lambda task: len(own_inputs(task))), last]


def sources(last: Task, written: Mapping[str, Collection[str]]) -> Iterator[ModelSource]:
    """Yield the models that `last` may read: earlier outputs, nearest first, then own files."""
    earlier = route(last)[-2::-1]
    for writer in earlier:
        replaced = _replaced_with(writer, earlier, written)
        for name in sorted(written[writer.stage], key=lambda name: name not in USUAL_NAMES):
            if kind := _format_of(path := PurePosixPath(name)):
                yield ModelSource(
                    format=kind,
                    path=path,
                    stages=tuple(task.stage for task in replaced),
                    has_reference=any(REFERENCE in written[task.stage] for task in replaced),
                    has_users_inputs=any(
                        INPUTS in written[task.stage] and not _makes_inputs(task)
                        for task in replaced
                    ),
                )
    for task in (last, *(task for task in earlier if not task.is_step)):
        found = (source for file in task.spec.files if (source := _own_file(file, task)))
        command = " ".join(task.spec.command)
        command += " ".join(map(outside_paths.name_of, outside_paths.paths_in(task.spec.command)))
        yield from sorted(found, key=lambda source: str(source.path) not in command)


def _replaced_with(
    writer: Task, earlier: Sequence[Task], written: Mapping[str, Collection[str]]
) -> list[Task]:
    """The writer, and the stages before or beside it whose outputs belong to the whole model."""
    replaced: dict[str, Task] = {}
    for task in reversed(earlier):
        names = written[task.stage]
        has_data = INPUTS in names or REFERENCE in names
        leads_to_it = task.stage in writer.inputs and (
            any(map(_format_of, map(PurePosixPath, names))) or replaced.keys() & task.inputs
        )
        if task is not writer and writer.stage not in task.inputs and (has_data or leads_to_it):
            replaced[task.stage] = task
    return [writer, *reversed(replaced.values())]


def _makes_inputs(task: Task) -> bool:
    return task.is_step and not json.loads(task.spec.command[-1]).get("inputs")


def _own_file(file: File, task: Task) -> ModelSource | None:
    path = PurePosixPath(file.path)
    if not file.content:
        return None
    if not (kind := _format_of(path)) or path.name in ("keras_metadata.pb", "fingerprint.pb"):
        return None
    if not (path := path.parent if path.name == "saved_model.pb" else path).name:
        return None
    files = {PurePosixPath(other.path): other for other in task.spec.files}
    data = {n: files[at] for n in (INPUTS, REFERENCE) if (at := path.with_name(n)) in files}
    return ModelSource(
        format=kind,
        path=path,
        files=(file, *data.values(), *(files[at] for at in files if path in at.parents)),
        beside=tuple(files[at] for at in files if at.parts[0] != steps.PACKAGE),
        has_reference=REFERENCE in data,
        has_users_inputs=INPUTS in data,
    )


def _format_of(path: PurePosixPath) -> ModelFormat | None:
    suffix = FROZEN.suffix if path.name == "saved_model" else path.suffix.lower()
    return FORMATS.get(suffix)
