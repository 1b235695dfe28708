"""Run an ONNX model apart from the releases under test: for its noise floor, or its outputs.

A model that cannot be run here fails no cell. The task then passes, and writes nothing.
"""

import json
import multiprocessing
from pathlib import Path
from typing import Any, Dict, Iterator, List

import numpy as np

from .. import _tensors
from .._step import find, options, output
from .._tensors import Tensors
from ..onnxruntime import CPU, as_tensors, open_session
from . import figures
from .names import NOISE_FILE

DRAWS = 3
MOST_BATCHES = 8
"""The noise floor is measured on no more than these, spread over all."""
COARSE_UNIT = 2.0**-10
"""Float16's unit in the last place. In a quantised model a smaller move may flip no rounding."""
QUANTISED_OPERATORS = (
    "Quantize",
    "Dequantize",
    "QLinear",
    "Integer",
    "NBits",
    "QGemm",
    "QAttention",
)
PRECISIONS = {10: "float16", 16: "bfloat16"}
"""By their numbers in ONNX's TensorProto."""


def main() -> None:
    given = options()
    path = find("model.onnx", "model.tflite")
    if not (path and path.suffix == ".onnx" and find("inputs.npz")):
        print("No earlier stage wrote an ONNX model and its inputs.")
        return
    work = {"noise": noise, "unoptimised": unoptimised, "evaluator": evaluator}[given.verb]
    # In a child, since a runtime may crash, and the evaluator's Python loops may take hours.
    child = multiprocessing.get_context("fork").Process(target=work, args=[path], daemon=True)
    child.start()
    child.join(given.seconds)
    if child.exitcode != 0:
        print(f"It gave no result within {given.seconds:g} seconds.")
        for partial in output("").glob("outputs*.npz"):
            partial.unlink()


def unoptimised(path: Path) -> None:
    """Write the outputs of ONNX Runtime with optimisation off."""
    _tensors.save_batches("outputs.npz", _run(open_session(CPU, "none", path), None))


def evaluator(path: Path) -> None:
    """Write the outputs of ONNX's reference evaluator."""
    import onnx
    from onnx.reference import ReferenceEvaluator

    runtime = ReferenceEvaluator(onnx.load(str(path)))
    weights = {tensor.name for tensor in runtime.proto_.graph.initializer}
    feeds = _tensors.input_batches([name for name in runtime.input_names if name not in weights])
    batches = [as_tensors(zip(runtime.output_names, runtime.run(None, feed))) for feed in feeds]
    _tensors.save_batches("outputs.npz", batches)


def noise(path: Path) -> None:
    """Write the model's precision, and how far each output moves with its weights and inputs."""
    import onnx

    from .. import _onnx_graph

    precision = precision_of(onnx.load(str(path), load_external_data=False))
    moves: Dict[str, Dict[str, float]] = {}
    found = {"precision": precision, "outputs": moves}
    output(NOISE_FILE).write_text(json.dumps(found))
    session = open_session(CPU, "none", path)
    feeds = _tensors.input_batches([x.name for x in session.get_inputs()])
    feeds = feeds[:: -(-len(feeds) // MOST_BATCHES)]
    exact = _run(session, feeds)
    del session
    for seed in range(DRAWS):
        random, model = np.random.RandomState(seed), onnx.load(str(path))
        for tensor in _weights(model):
            if tensor.data_type in (tensor.FLOAT, tensor.FLOAT16, tensor.DOUBLE):
                values = nudged(onnx.numpy_helper.to_array(tensor), random, precision == "int8")
                tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        moved_model = Path(f"nudged-{seed}", "model.onnx")
        moved_model.parent.mkdir()
        _onnx_graph.save(model, moved_model)
        del model
        is_coarse = precision != "float32"
        others = [{n: nudged(x, random, is_coarse) for n, x in feed.items()} for feed in feeds]
        moved = _run(open_session(CPU, "none", moved_model), others)
        for file in moved_model.parent.iterdir():
            file.unlink()
        for name in exact[0]:
            pairs = [(one[name], other[name]) for one, other in zip(moved, exact)]
            move, most = figures.measure(pairs, figures.Tolerance()), moves.get(name, {})
            moves[name] = {
                "largest": max(move.max_error or 0, most.get("largest", 0)),
                "rms": max(move.rms or 0, most.get("rms", 0)),
            }
        output(NOISE_FILE).write_text(json.dumps(found))
    print(json.dumps(found))


def nudged(tensor: Any, random: Any, is_coarse: bool) -> Any:
    """Move each float up or down by a unit in the last place: its own, or float16's.

    Round numbers stay. They have no rounding error, and may be exponents, scales or indices.
    """
    if tensor.dtype.kind != "f":
        return tensor
    signs = (random.randint(0, 2, tensor.shape, np.int8) * 2 - 1).astype(tensor.dtype)
    with np.errstate(all="ignore"):
        if is_coarse and tensor.dtype != np.float16:
            moved = tensor * (1 + signs * COARSE_UNIT)
        else:
            moved = np.nextafter(tensor, np.asarray(signs * np.inf, tensor.dtype))
        scaled = tensor.astype(np.result_type(tensor.dtype, np.float32)) * 16
        is_round = (scaled == np.floor(scaled)) | ~np.isfinite(moved)
    return np.where(is_round, tensor, moved).astype(tensor.dtype)


def precision_of(model: Any) -> str:
    """The coarsest type in which the model computes."""
    nodes = list(_nodes(model))
    if any(word in node.op_type for node in nodes for word in QUANTISED_OPERATORS):
        return "int8"
    types = {tensor.data_type for tensor in _weights(model)}
    types |= {value.type.tensor_type.elem_type for value in model.graph.input}
    types |= {a.i for n in nodes if n.op_type == "Cast" for a in n.attribute if a.name == "to"}
    return PRECISIONS.get(max(types.intersection(PRECISIONS), default=0), "float32")


def _run(session: Any, feeds: Any) -> List[Tensors]:
    feeds = feeds or _tensors.input_batches([x.name for x in session.get_inputs()])
    names = [x.name for x in session.get_outputs()]
    results = (as_tensors(zip(names, session.run(None, feed))) for feed in feeds)
    return [{name: _tensors.as_array(x) for name, x in batch.items()} for batch in results]


def _nodes(owner: Any) -> Iterator[Any]:
    """The nodes of a model, a function or a graph, with those of its branches and loops."""
    if hasattr(owner, "graph"):
        for part in (owner.graph, *getattr(owner, "functions", ())):
            yield from _nodes(part)
        return
    for node in owner.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes(attribute.g)


def _weights(model: Any) -> Iterator[Any]:
    yield from model.graph.initializer
    for attribute in (attribute for node in _nodes(model) for attribute in node.attribute):
        yield from attribute.g.initializer
        if attribute.HasField("t"):
            yield attribute.t


if __name__ == "__main__":
    main()
