"""Where a failing stage gets its model from, and its chain with another model in that place."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from matrix.cache.files import File
from matrix.plan.keys import Work
from matrix.steps import onnx, onnxruntime
from matrix.steps._step import BASELINE, TENSORFLOW
from matrix.steps.reducing.tool import INPUTS, REFERENCE

STAND_IN = "_reduced"
"""The subfolder of MATRIX_IN from which a model is copied over one of a stage's own files."""
SWAP = f'mkdir -p "$0" && cp -RL "$MATRIX_IN/{STAND_IN}/." "$0" && exec "$@"'


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    suffix: str
    module: str
    """Its stages, in `steps/reducing`."""
    packages: Sequence[str]
    """What they need: any one of these."""
    runtimes: Sequence[str] = ()
    """What records the values of its tensors, if `outline` cannot."""


ONNX = Format(
    "ONNX", ".onnx", "onnx_model", onnx.STEP.packages[0].names, onnxruntime.STEP.packages[0].names
)
FROZEN = Format("TensorFlow", ".pb", "frozen_graph", TENSORFLOW.names)


@dataclass(frozen=True, kw_only=True)
class Source:
    format: Format
    path: PurePosixPath
    """In the outputs of the first of `stages`, or with none, in a stage's working folder."""
    stages: tuple[str, ...] = ()
    """Those whose outputs a candidate stands in for: the model, its inputs and its reference."""
    files: tuple[File, ...] = ()
    """The same, where they are a stage's own."""
    has_reference: bool

    def __str__(self) -> str:
        return f"{self.path} of {self.stages[0]}" if self.stages else str(self.path)

    def chain(
        self, last: Work, model: Work, label: str, baseline: Work | None = None
    ) -> list[Work]:
        """The stages up to `last` that depend on the model, reading the outputs of `model`.

        One that was compared with the oldest passing cell is compared with `baseline`, if at all.
        """
        chain: dict[str, Work] = {}
        for work in route(last):
            if work.stage in self.stages:
                continue
            inputs = {name: chain.get(name, read) for name, read in own_inputs(work).items()}
            inputs |= {name: model for name in self.stages if name in inputs}
            spec = work.spec
            if kept := self._without_model(spec.files):
                command = ("sh", "-c", SWAP, str(self.path.parent), *spec.command)
                spec, inputs[STAND_IN] = replace(spec, command=command, files=kept[0]), model
            if inputs != own_inputs(work):
                inputs |= {BASELINE: baseline} if baseline and work is last else {}
                named = f"{work.stage} {label}"
                chain[work.stage] = replace(work, spec=spec, inputs=inputs, label=named)
        return list(chain.values())

    def _without_model(self, files: tuple[File, ...]) -> list[tuple[File, ...]]:
        others = tuple(file for file in files if file not in self.files)
        return [others] if self.files and self.files[0] in files else []


def own_inputs(work: Work) -> dict[str, Work]:
    return {name: read for name, read in work.inputs.items() if name != BASELINE}


def route(last: Work) -> list[Work]:
    """A stage's inputs are all its ancestors, so the fewer it has, the earlier it comes."""
    return [*sorted(own_inputs(last).values(), key=lambda work: len(own_inputs(work))), last]


def sources(last: Work, written: Mapping[str, Collection[str]]) -> Iterator[Source]:
    """The likeliest first: what earlier stages wrote, the nearest first; then stages' own files."""
    earlier = route(last)[-2::-1]
    for work in earlier:
        feeders = [
            other.stage
            for other in earlier
            if other.stage in work.inputs
            or (work.stage not in other.inputs and {INPUTS, REFERENCE} & {*written[other.stage]})
        ]
        stages = tuple(dict.fromkeys([work.stage, *feeders]))
        has_reference = any(REFERENCE in written[stage] for stage in stages)
        for path in map(
            PurePosixPath, sorted(written[work.stage], key=lambda n: n != "model.onnx")
        ):
            if kind := FROZEN if path.name == "saved_model" else _format_of(path):
                yield Source(format=kind, path=path, stages=stages, has_reference=has_reference)
    for work in (last, *(work for work in earlier if not work.is_step)):
        found = (source for file in work.spec.files if (source := _own_file(file, work)))
        command = " ".join(work.spec.command)
        yield from sorted(found, key=lambda source: str(source.path) not in command)


def _own_file(file: File, work: Work) -> Source | None:
    path = PurePosixPath(file.path)
    if not (kind := _format_of(path)):
        return None
    path = path.parent if path.name == "saved_model.pb" else path
    if not path.name or path.name in ("keras_metadata.pb", "fingerprint.pb"):
        return None
    beside = {path.with_name(name) for name in (INPUTS, REFERENCE)}
    companions = [
        other
        for other in work.spec.files
        for at in [PurePosixPath(other.path)]
        if at in beside or path in at.parents or (at.parent, at.stem) == (path.parent, path.name)
    ]
    has_reference = any(other.path.endswith(REFERENCE) for other in companions)
    return Source(format=kind, path=path, files=(file, *companions), has_reference=has_reference)


def _format_of(path: PurePosixPath) -> Format | None:
    return next((kind for kind in (ONNX, FROZEN) if path.suffix.lower() == kind.suffix), None)
