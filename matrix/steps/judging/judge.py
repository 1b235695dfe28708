"""Judge a stage's `outputs.npz` against its reference, and end as a mismatch if they differ."""

import json
import operator
import os
import traceback
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Dict, List, NamedTuple, Optional

import numpy as np

from .. import _source, _tensors
from .._step import BASELINE, QUANTISATION, find, mismatch, options, record, skip
from .._tensors import Tensors
from . import figures
from .figures import Closeness, Pairs, Tolerance
from .names import ANSWER, FIGURES, NOISE, NOISE_FILE, WROTE

OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
OPERATORS["=="] = operator.eq
HIGHER_IS_CLOSER = ("cosine", "top1")
LISTED = 8


class JudgedOutput(NamedTuple):
    """One output with its figures, its tolerance, and why it fails, if it does."""

    name: str
    closeness: Closeness
    tolerance: Tolerance
    objection: str


def main() -> None:
    given = options()
    path = _folder(given.stage) / "outputs.npz"
    if not path.exists():
        if given.is_due:
            mismatch("it wrote no outputs.npz, but the reference did")
        print("The stage wrote no outputs.npz, so there is nothing to judge.")
        return
    outputs = _readable(path, mismatch)
    record(**{WROTE: len(outputs[0])})
    expected = _reference(given)
    if expected is None:
        print("There is no reference, so the outputs were compared with nothing.")
        objection = given.function and _call_function(given, outputs, outputs)
        if objection:
            mismatch(objection)
        return
    with np.errstate(all="ignore"):
        judged = judge(given, outputs, expected)
    if given.answer:
        print("\n" + ANSWER + json.dumps([_answer(output) for output in judged]))
    else:
        _conclude(judged)


def judge(
    given: SimpleNamespace, outputs: List[Tensors], expected: List[Tensors]
) -> List[JudgedOutput]:
    """Judge each output of the reference. Both lists have an entry for each batch."""
    counts = {len(batch) for batch in (*outputs, *expected)}
    if len(counts) > 1:
        counts.discard(len(expected[0]))
        return _refused(
            expected, f"{counts.pop()} outputs, but the reference has {len(expected[0])}"
        )
    names = list(expected[0])
    own = _tensors.arrange({name: name for name in outputs[0]}, names)
    outputs = [_tensors.arrange(batch, names) for batch in outputs]
    expected = _cut_like([_tensors.arrange(batch, names) for batch in expected], outputs)
    if len(outputs) != len(expected):
        if min(len(outputs), len(expected)) > 1:
            problem = f"{len(outputs)} batches, but the reference has {len(expected)}"
            return _refused(expected, problem)
        print(f"Only the first of {max(len(outputs), len(expected))} batches has both sides.")
    if max(len(outputs), len(expected)) > 1:
        record(batches=min(len(outputs), len(expected)))
    objection = given.function and _call_function(given, outputs, expected)
    judged = []
    for name in names:
        pairs = [(got[name], want[name]) for got, want in zip(outputs, expected)]
        tolerance = _tolerance(given, pairs, own[name], list(own.values()))
        closeness = figures.measure(pairs, tolerance)
        reason = objection or _objection(given, name, closeness, tolerance)
        judged.append(JudgedOutput(name, closeness, tolerance, reason))
    return judged


def _folder(name: str) -> Path:
    return Path(os.environ["MATRIX_IN"], name)


def _readable(path: Path, end: Any) -> List[Tensors]:
    try:
        return _tensors.load_batches(path)
    except Exception as error:  # NumPy raises many kinds for a file that is no archive.
        raise end(f"{path.name} cannot be read as arrays: {error}") from None


def _reference(given: SimpleNamespace) -> Optional[List[Tensors]]:
    """The user's, else an earlier stage's, else the outputs that stand in for one."""
    if given.reference:
        return _readable(Path(given.reference), skip)
    path = None if given.answer else find("reference.npz")
    if path is None and _has_source_inputs(given):
        path = _folder(BASELINE) / "outputs.npz"
    return _readable(path, skip) if path and path.exists() else None


def _has_source_inputs(given: SimpleNamespace) -> bool:
    """The source model's outputs say nothing about a stage that was given other inputs."""
    own, source = find("inputs.npz"), _folder(given.source or BASELINE) / "inputs.npz"
    if not (given.source and own and source.exists()) or own == source:
        return True
    ours, theirs = (
        sorted((figures.rms([x]), x.size) for x in _tensors.load(p).values() if x.dtype.kind != "U")
        for p in (own, source)
    )
    # By their sizes, since a converter may rename, transpose or narrow the very same inputs.
    if len(ours) == len(theirs) and np.allclose(ours, theirs, 1e-3, 0):
        return True
    print(f"The stage was given other inputs than {given.source} wrote.")
    return False


def _cut_like(expected: List[Tensors], outputs: List[Tensors]) -> List[Tensors]:
    """Cut a reference that holds all batches in one array, stacked or end to end."""
    if len(expected) > 1 or len(outputs) == 1:
        return expected
    parts = {}
    for name, whole in expected[0].items():
        shapes = [batch[name].shape for batch in outputs]
        rows = [shape[0] if shape else 0 for shape in shapes]
        if whole.shape == (len(outputs), *shapes[0]):
            parts[name] = list(map(np.asarray, whole))
        elif all(shapes) and whole.shape == (sum(rows), *shapes[0][1:]):
            parts[name] = np.split(whole, np.cumsum(rows)[:-1])
        else:
            return expected
    return [dict(zip(parts, batch)) for batch in zip(*parts.values())]


def _refused(expected: List[Tensors], problem: str) -> List[JudgedOutput]:
    names = list(expected[0]) or [""]
    return [JudgedOutput(name, Closeness(problem), Tolerance(), problem) for name in names]


def _tolerance(given: SimpleNamespace, pairs: Pairs, name: str, names: List[str]) -> Tolerance:
    """Any tolerance of the user's turns fitting off, or the other half could undo it."""
    rtol = figures.RTOL if given.rtol is None else given.rtol
    if given.atol is not None:
        return Tolerance(rtol, given.atol)
    steps = _read_json(_folder(given.stage) / QUANTISATION)
    if name in steps and not figures.is_text(pairs[0][1]):
        return Tolerance(rtol, figures.quantised_atol(pairs, steps[name]))
    if given.rtol is not None:
        return Tolerance(rtol)
    measured = _read_json(_folder(NOISE) / NOISE_FILE)
    noise = measured.get("outputs", {})
    if name not in noise and len(noise) == len(names):
        noise = _tensors.arrange(noise, names)
    precision = measured.get("precision", "float32")
    return figures.fitted(pairs, noise.get(name), precision, is_same_model=given.is_same_model)


def _read_json(path: Path) -> Dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def _objection(given: SimpleNamespace, name: str, found: Closeness, tolerance: Tolerance) -> str:
    if given.function and not given.checks:
        return ""
    if found.problem:
        return f"output {name} {found.problem}"
    checks = [check for check in given.checks if getattr(found, check[0]) is not None]
    for figure, sign, limit in checks:
        value = getattr(found, figure)
        if not OPERATORS[sign](value, limit):
            return f"output {name} has {figure} {value:#.7g}, which fails {figure}{sign}{limit}"
    # An output of which the checks say nothing, as top1 of one number, keeps its tolerance.
    if checks or found.is_within(tolerance):
        return ""
    return f"output {name} differs from the reference by {found.max_error:.2e}"


def _call_function(given: SimpleNamespace, outputs: List[Tensors], expected: List[Tensors]) -> str:
    """The objection of the user's function. A fault in the function itself blames no release."""
    name = f"{Path(given.file).name}:{given.function}"
    try:
        function = _source.execute(Path(given.file))[given.function]
        for got, want in zip(outputs, expected):
            try:
                verdict = function(dict(got), dict(want))
            except AssertionError as error:
                return f"{name} rejects the outputs\n  " + " ".join(str(error).split())[:500]
            if verdict is not None and np.asarray(verdict).dtype != bool:
                raise TypeError(f"it returned {verdict!r:.80}, and not True or False")
            if verdict is not None and not np.all(verdict):
                return f"{name} rejects the outputs"
    except Exception as error:
        traceback.print_exc()
        reason = " ".join(str(error).split())
        skip(f"the check {name}(outputs, reference) raised {type(error).__name__}: {reason}")
    return ""


def _answer(output: JudgedOutput) -> Dict[str, Any]:
    closeness = output.closeness
    verdict = (
        "identical" if closeness.is_identical else "different" if output.objection else "close"
    )
    return {"name": output.name, "verdict": verdict, **{f: getattr(closeness, f) for f in FIGURES}}


def _conclude(judged: List[JudgedOutput]) -> None:
    """Record the worst of each figure, and list the outputs with those that fail first."""
    for figure in FIGURES:
        values = [getattr(output.closeness, figure) for output in judged]
        values = [value for value in values if value is not None]
        if values:
            record(**{figure: min(values) if figure in HIGHER_IS_CLOSER else max(values)})
    failed = [output for output in judged if output.objection]
    tolerances = [output.tolerance for output in judged] or [Tolerance()]
    record(rtol=max(t.rtol for t in tolerances), atol=max(t.atol for t in tolerances))
    ordered = [*failed, *(output for output in judged if not output.objection)]
    lines = [_described(output) for output in ordered if output.closeness.share is not None]
    if not failed:
        print("\n".join(lines))
        return
    print("\n".join(lines[LISTED:]), flush=True)
    mismatch("\n".join([failed[0].objection, *lines[:LISTED]]))


def _described(output: JudgedOutput) -> str:
    found, tolerance = output.closeness, output.tolerance
    parts = [
        ("max error {:.3g}", found.max_error),
        ("relative {:.3g}", found.max_relative_error),
        ("{:.3g}% beyond tolerance", None if found.share is None else 100 * found.share),
        ("cosine {:.6g}", found.cosine),
        ("top-1 {:.4g}%", None if found.top1 is None else 100 * found.top1),
        ("rms error {:.3g}", None if tolerance.rms is None else found.rms),
    ]
    limits = [("rtol {:.3g}", tolerance.rtol), ("atol {:.3g}", tolerance.atol)]
    limits += [("rms {:.3g}", tolerance.rms)] if tolerance.rms else []
    said, allowed = (
        ", ".join(text.format(value) for text, value in some if value is not None)
        for some in (parts, limits)
    )
    return f"  {output.name}: {said} ({allowed})"


if __name__ == "__main__":
    main()
