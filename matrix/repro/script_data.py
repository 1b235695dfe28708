"""The model, inputs and expected outputs of a bug report's script, as Python expressions.

They come from the outputs of the failing cell's stages.
"""

import base64
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path, PurePosixPath

import numpy as np

from matrix.cache.directory import Cache
from matrix.config.steps import PACKAGE
from matrix.db.tasks import StoredTask
from matrix.errors import MatrixError
from matrix.repro.case import Side
from matrix.repro.reduced import ReducedCase
from matrix.repro.replay import Lineage, Replay
from matrix.steps import _tensors
from matrix.steps._step import BASELINE
from matrix.steps._tensors import Tensors
from matrix.steps.judging.names import NOISE

INLINE_BYTES, INLINE_NUMBERS, COMPARED = 3000, 64, 4
BUILT_IN = re.compile(rf"{PACKAGE}\.([a-z][\w.]*)")


def step_of(task: StoredTask) -> str | None:
    """The module of the built-in step that a task runs, such as `tflite_run`."""
    found = BUILT_IN.fullmatch(task.spec.command[2]) if task.spec.command[2:] else None
    return found[1] if found and task.is_step else None


def options_of(task: StoredTask) -> dict[str, str]:
    """The options that a step was given."""
    return dict(json.loads(task.spec.command[-1]))


@dataclass(frozen=True, kw_only=True)
class Deviation:
    """Where an output is furthest from its reference."""

    batch: int
    output: int
    shape: tuple[int, ...]
    """The reference's."""
    indexes: list[int]
    """Into the flat output. None are given if the shapes differ."""
    expected: str
    tolerance: float | None
    """Half of the largest error. None for text."""
    error: float


@dataclass(kw_only=True)
class ScriptData:
    """Finds the files that the bad side's stages read, and lists those that a reader needs."""

    replay: Replay
    small: ReducedCase | None
    attachments: list[str] = field(default_factory=list)
    preamble: list[str] = field(default_factory=list)
    """Statements that write a tiny model out."""

    @property
    def side(self) -> Side:
        """The side that fails."""
        return self.replay.case.bad

    @property
    def cache(self) -> Cache:
        """Where its outputs and the user's files are kept."""
        return self.replay.cache

    @cached_property
    def _lineage(self) -> Lineage:
        """An artefact of all that led up to the fault. What the cache has lost is made again."""
        case = self.replay.case
        inputs = (task for name, task in case.last_task(self.side).inputs.items() if name != NOISE)
        wanted = {key: task for read in inputs for key, task in read.route.items()}
        try:
            return self.replay.artefacts(wanted, self.side.attempts.values())
        except MatrixError as error:
            self.replay.notice(f"The report has no script for a built-in step: {error}")
            return {}

    @property
    def export_folder(self) -> str:
        """Where `matrix export --cell` writes the side's outputs."""
        return f"export-cell-{self.side.cell['cell']}"

    def find(self, task: StoredTask, *names: str) -> tuple[StoredTask, Path] | None:
        """The nearest earlier stage that wrote one of these files, as a step would find it."""
        for stage in task.spec.variables.get("MATRIX_NEEDS", "").split():
            for name in names if stage in task.inputs else ():
                if path := self.output(task.inputs[stage], name):
                    return task.inputs[stage], path
        return None

    def output(self, task: StoredTask, name: str) -> Path | None:
        """A file that a task wrote, if it did."""
        uid = self._lineage.get(task.key)
        path = self.cache.root / "artefacts" / (uid or "") / name
        return path if uid and path.exists() else None

    def model(self, writer: StoredTask, path: Path) -> str:
        """The path at which a script finds this model: the user's own if it is the same."""
        given = options_of(writer).get("model", "") if step_of(writer) else ""
        is_reduced = self.small and (step_of(writer) or "").startswith("reducing.")
        if self.small and is_reduced and Path(self.small.files[0]).suffix == path.suffix != "":
            is_alone = not path.with_name("weights.bin").exists()
            if self.small.shareable and is_alone and path.stat().st_size <= INLINE_BYTES:
                text, name = base64.b64encode(path.read_bytes()).decode(), f"tiny{path.suffix}"
                self.preamble.append(
                    f'pathlib.Path("{name}").write_bytes(base64.b64decode("{text}"))'
                )
                return name
            return self._attached(self._shown(self.small.files[0]))
        is_same = PurePosixPath(given).suffix == path.suffix and not given.endswith(".pb")
        if given and is_same:
            return self._attached(_own_path(given))
        return self._attached(f"{self.export_folder}/{writer.stage}/{path.name}")

    def batches(self, task: StoredTask) -> list[Tensors]:
        """The batches of inputs that a task read."""
        found = self.find(task, "inputs.npz")
        return _tensors.load_batches(found[1]) if found else []

    def inputs(self, task: StoredTask, batch: int, names: list[str] | None = None) -> str:
        """An expression for a batch: a dict with the model's inputs, or `names`, in their order."""
        found = self.find(task, "inputs.npz")
        assert found, "a step that runs a model has inputs"
        tensors = self.batches(task)[batch]
        own = _tensors.arrange({name: name for name in tensors}, names or list(tensors))
        is_public = bool(self.small and self.small.shareable)
        written = {
            name: _seeded(x, seed) or (is_public and x.size <= INLINE_NUMBERS and _literal(x))
            for seed, (name, x) in enumerate(tensors.items())
        }
        if all(written.values()):
            lines = (f"    {json.dumps(name)}: {written[key]},\n" for name, key in own.items())
            return f"{{\n{''.join(lines)}}}"
        loaded = f"np.load({json.dumps(self._inputs_file(*found, batch))})"
        if list(own.items()) == [(name, name) for name in tensors]:
            return f"dict({loaded})"
        return f"{{name: {loaded}[key] for name, key in {json.dumps(own)}.items()}}"

    def deviation(self, task: StoredTask, judge: StoredTask) -> Deviation | None:
        """Where the task's outputs are furthest from what its judge compared them with."""
        outputs, reference = self.output(task, "outputs.npz"), self._reference(judge)
        if not (outputs and reference):
            return None
        pairs = zip(_tensors.load_batches(outputs), reference, strict=False)
        found = [one for at, pair in enumerate(pairs) for one in _deviations(at, *pair)]
        return max(found, key=lambda one: one.error, default=None)

    def _reference(self, judge: StoredTask) -> list[Tensors]:
        if given := options_of(judge).get("reference"):
            files = (f for f in judge.spec.files if given in (f.path, str(Path(f.path).parent)))
            paths = [self.cache.root / "files" / file.content for file in files if file.content]
            return [_tensors.load(path) for path in paths if path.exists()]
        found = self.find(judge, "reference.npz")
        stand_in = BASELINE in judge.inputs and self.output(judge.inputs[BASELINE], "outputs.npz")
        path = found[1] if found else stand_in
        return _tensors.load_batches(path) if path else []

    def _inputs_file(self, writer: StoredTask, path: Path, batch: int) -> str:
        """The user's own file if it has these very arrays, and else the exported one."""
        name = f"inputs.{batch + 1}.npz" if batch else "inputs.npz"
        is_reduced = (step_of(writer) or "").startswith("reducing.")
        for file in self.small.files if self.small and is_reduced else ():
            if file.endswith(f".{name}"):
                return self._attached(self._shown(file))
        given = options_of(writer).get("inputs") if step_of(writer) else None
        for stored in (
            self.cache.root / "files" / f.content for f in writer.spec.files if f.path == given
        ):
            if given and stored.is_file():
                ours, theirs = _tensors.load(path.with_name(name)), _tensors.load(stored)
                if _layout(ours) == _layout(theirs):
                    return self._attached(_own_path(given))
        return self._attached(f"{self.export_folder}/{writer.stage}/{name}")

    def _shown(self, file: str) -> str:
        path = Path(file)
        return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name

    def _attached(self, path: str) -> str:
        self.attachments += [path] * (path not in self.attachments)
        return path


def _own_path(path: str) -> str:
    """A file from outside the job's folder has lost its own folder."""
    return re.sub(r"^outside-\d+/", "", path)


def _layout(tensors: Tensors) -> list[object]:
    return [(name, x.shape, x.dtype) for name, x in tensors.items()]


def _seeded(tensor: np.ndarray, seed: int) -> str | None:
    """The expression that gives an input again, if it is one that matrix made up."""
    if tensor.dtype.kind not in "fiub" or not tensor.size:
        return None
    if not np.array_equal(tensor, _tensors.seeded(tensor.shape, tensor.dtype, seed)):
        return None
    draw = "uniform(-1, 1" if tensor.dtype.kind == "f" else "randint(0, 2"
    return f'np.random.RandomState({seed}).{draw}, {tensor.shape}).astype("{tensor.dtype}")'


def _literal(tensor: np.ndarray) -> str:
    kind = "str" if tensor.dtype.kind == "U" else tensor.dtype
    return f'np.array({_values(tensor.ravel())}, "{kind}").reshape({tensor.shape})'


def _values(flat: np.ndarray) -> str:
    if flat.dtype.kind != "f":
        return repr(flat.tolist())
    return "[" + ", ".join(re.sub("nan|inf", r"np.\g<0>", str(x)) for x in flat) + "]"


def _deviations(batch: int, outputs: Tensors, reference: Tensors) -> Iterator[Deviation]:
    if len(outputs) != len(reference):
        return
    own = _tensors.arrange({name: name for name in outputs}, list(reference))
    for name, want in reference.items():
        got, at = outputs[own[name]], list(outputs).index(own[name])
        place = partial(Deviation, batch=batch, output=at, shape=want.shape)
        if got.shape != want.shape:
            yield place(indexes=[], expected="", tolerance=None, error=np.inf)
            continue
        got, want, is_text = got.ravel(), want.ravel(), "U" in (got.dtype.kind, want.dtype.kind)
        with np.errstate(all="ignore"):
            errors = (got != want) * 1.0 if is_text else abs(got.astype(complex) - want)
        errors[(got == want) | ((got != got) & (want != want))] = 0
        errors[np.isnan(errors)] = np.inf
        worst = [int(i) for i in np.argsort(-errors, kind="stable")[:COMPARED] if errors[i]]
        if worst:
            finite = [] if is_text else abs(want[np.isfinite(want)].astype(complex))
            scale, error = float(np.max(finite, initial=0)) or 1.0, float(errors[worst[0]])
            worst = [i for i in worst if errors[i] >= error * 0.75]
            tolerance = None if is_text else error / 2 if error < np.inf else scale / 100
            yield place(
                indexes=worst,
                expected=_values(want[worst]),
                tolerance=tolerance,
                error=error / scale,
            )
