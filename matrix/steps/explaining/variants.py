"""Write a variant of an ONNX model with its inputs, or compare what two sides made of one."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Dict, List, Optional

import numpy as np

from .. import _tensors
from .._onnx_wire import OnnxGraph, external_files
from .._step import need, output, skip
from ..instruments.names import SETTINGS
from ..judging.figures import is_text, wide
from ..reducing.tool import INPUTS, answer, serve

MODEL = "model.onnx"


def copy(given: SimpleNamespace) -> None:
    """Take the model from earlier stages, or from a folder that the recorder wrote."""
    path = need(str(Path(given.folder, MODEL)))
    content = path.read_bytes()
    try:
        graph = OnnxGraph(content)
    except ValueError as error:
        skip(str(error))
    _write(content, path.parent)
    batches = _tensors.load_batches(need(str(Path(given.folder, INPUTS))))
    _tensors.save_batches(INPUTS, [_tensors.arrange(batch, graph.inputs) for batch in batches])
    answer(nodes=graph.nodes, outputs=graph.outputs, precision=graph.precision())


def vary(given: SimpleNamespace) -> None:
    """Write the model for one batch, with other outputs.

    These are every tensor; or with `end`, what the nodes before that place hand on, and `also`;
    or with `alone`, that node's outputs, computed from the tensors of the input `values`.
    """
    content = (_folder("model") / MODEL).read_bytes()
    graph = OnnxGraph(content)
    known = _tensors.load_batches(_folder("model") / INPUTS)[given.batch]
    variables = graph.variables()
    if given.alone is not None:
        outputs = graph.nodes[given.alone].outputs
        values = _tensors.load(_folder("values") / "outputs.npz")
        known.update((n, x) for n, x in values.items() if n in variables and n not in outputs)
    elif given.end is not None:
        later = {name for node in graph.nodes[given.end :] for name in node.inputs}
        wanted = variables & {*later, *graph.outputs, *given.also}
        outputs = [n for node in graph.nodes[: given.end] for n in node.outputs if n in wanted]
    else:
        nodes = (node for node in graph.nodes if node.operator != "Constant")
        inner = [name for node in nodes for name in node.outputs]
        outputs = list(dict.fromkeys(graph.outputs + inner))
    answer(outputs=len(outputs))
    model, inputs = graph.part(outputs, known)
    _write(model, _folder("model"))
    _tensors.save(INPUTS, {name: known[name] for name in inputs})


def compare(given: SimpleNamespace) -> None:
    """Answer with the error of each tensor in a file of both sides, in the worst batch."""
    sides = (_tensors.load_batches(_folder(name) / given.file) for name in ("ours", "theirs"))
    batches = []
    for ours, theirs in zip(*sides):
        if given.in_order and len(ours) == len(theirs):
            theirs = _tensors.arrange(theirs, list(ours))
        batches.append({n: error_of(x, theirs[n]) for n, x in ours.items() if n in theirs})
    worst = [max((error["relative"] for error in one.values()), default=0) for one in batches]
    batch = worst.index(max(worst))
    answer(batch=batch, errors=batches[batch])


def error_of(got: Any, want: Any) -> Dict[str, Any]:
    """The largest difference of two tensors, and the largest as a part of the values' size.

    A value below the tensor's median size counts as that large, or rounding near zero would
    dominate. Neither the peak nor the mean would do, since a mask may hold -1e38.
    """
    if got.shape != want.shape:
        return _error(1, None, f"shape {got.shape} against {want.shape}", is_reshaped=True)
    if is_text(got) or is_text(want):
        return _error(1, None, "other text") if (got != want).any() else _error(0, 0)
    if np.array_equal(got, want):
        return _error(0, 0)
    got, want = wide(got).ravel(), wide(want).ravel()
    finite = np.isfinite(got) & np.isfinite(want)
    odd = ~finite & (got != want) & ~(np.isnan(got) & np.isnan(want))
    if odd.any():
        return _error(1, None, f"NaN or infinity differs in {odd.sum()} of {odd.size} values")
    with np.errstate(over="ignore"):
        errors = np.abs(got[finite] - want[finite])
    if not errors.any():
        return _error(0, 0)
    sizes = np.maximum(np.abs(got[finite]), np.abs(want[finite]))
    relative = errors / np.maximum(sizes, np.median(sizes[sizes > 0]))
    return _error(min(float(relative.max()), 1), min(float(errors.max()), np.finfo(float).max))


def _error(
    relative: float, absolute: Optional[float], problem: str = "", is_reshaped: bool = False
) -> Dict[str, Any]:
    return {
        "relative": relative,
        "absolute": absolute,
        "problem": problem,
        "is_reshaped": is_reshaped,
    }


def _folder(name: str) -> Path:
    return Path(os.environ["MATRIX_IN"], name)


def _write(model: bytes, beside: Path) -> None:
    """Write a model, with the external data and the settings that are in `beside`."""
    output(MODEL).write_bytes(model)
    names: List[str] = [SETTINGS, *external_files(model)]
    for name in names:
        if ".." not in Path(name).parts and name[0] != "/" and (beside / name).is_file():
            output(name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(str(beside / name), str(output(name)))


if __name__ == "__main__":
    serve(copy, vary, compare)
