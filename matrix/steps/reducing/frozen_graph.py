"""Outline, cut, resize and anonymize a TensorFlow model, through its frozen graph."""

import json
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Dict, List, Mapping

import numpy as np
import tensorflow as tf

from .. import _frozen, _tensorflow, _tensors
from .._step import find, need, output, record, skip
from .anonymize import is_structure
from .frozen_anonymize import FrozenAnonymizer
from .graph import Graph, GraphNode, Part
from .resize import Resizer, long_lengths
from .tool import INPUTS, REFERENCE, VALUES, answer, hand_on, locate, serve

MODEL, WIRING = "model.pb", "wiring.json"
NO_NODES = ("Const", "Placeholder", "NoOp")


def outline(given: SimpleNamespace) -> None:
    """Freeze the model, and record the value of every tensor."""
    path = find(given.model) or Path(given.model)
    if path.is_dir():
        choice = path.with_name(_tensorflow.SIGNATURE)
        frozen, inputs, outputs = _frozen.freeze(
            path, choice.read_text() if choice.exists() else ""
        )
    else:
        frozen = _frozen.read(path)
        inputs, outputs = _frozen.ends(frozen)
    imported = _frozen.imported(frozen)
    nodes = [
        GraphNode(op.type, op.name, [x.name for x in op.inputs], [x.name for x in op.outputs])
        for op in imported.get_operations()
        if op.type not in NO_NODES
    ]
    graph = Graph(nodes, [*inputs.values()], [*outputs.values()])
    reference = locate(given.model, REFERENCE)
    answer(
        **graph.outline(),
        outputs=[*outputs, *(_tensors.load(reference) if reference else ())],
        objection="",
    )
    fed = {key: name for key, name in inputs.items() if _has(frozen, name)}
    declared = {key: imported.get_tensor_by_name(name) for key, name in fed.items()}
    examples = _tensorflow.examples(declared, locate(given.model, INPUTS))[0]
    feed = {fed[key]: example for key, example in examples.items()}
    _tensors.save(VALUES, {**feed, **_evaluate(imported, nodes, feed)})
    output(MODEL).write_bytes(frozen.SerializeToString())
    output(WIRING).write_text(json.dumps([nodes, graph.inputs, graph.outputs]))


def cut(given: SimpleNamespace) -> None:
    """Write the part of the graph that the spans name, with its recorded inputs."""
    whole, (nodes, inputs, outputs) = (
        _frozen.read(need(MODEL)),
        json.loads(need(WIRING).read_text()),
    )
    graph = Graph([GraphNode(*node) for node in nodes], inputs, outputs)
    with np.load(str(need(VALUES))) as values:
        part = graph.part(given.spans, values.files, ends_only=given.ends_only)
        if not given.spans:
            part, known = Part([], ["x:0"], [], [], ["x:0"]), {"x:0": np.ones(1, np.float32)}
        elif not part.inputs:
            skip("these nodes read no input, and a SavedModel must have one")
        elif part.outputs and {*part.inputs, *part.constants} <= {*values.files}:
            known = {name: values[name] for name in (*part.inputs, *part.constants, *part.outputs)}
        else:
            skip("the cut goes through a value that is no plain tensor")
    frozen = _of_part(whole, graph, part, known)
    fed, shown = _frozen.ends(frozen)
    shapes = [x.shape for x in (*map(known.__getitem__, part.inputs), *_constants(frozen))]
    has_weights, lengths = _has_weights(frozen), long_lengths(shapes)
    answer(outputs=list(shown), model=MODEL, has_weights=has_weights, lengths=lengths)
    record(nodes=len(part.nodes))
    results = {f"{name}:0": known[source] for name, source in _output_names(graph, part).items()}
    results.update((f"{_stand_in(name)}:0", known[name]) for name in part.inputs)
    _tensors.save(INPUTS, {key: results[name] for key, name in fed.items()})
    if given.has_reference:
        _tensors.save(REFERENCE, {key: results[name] for key, name in shown.items()})
    _write(frozen, given.name)


def resize(given: SimpleNamespace) -> None:
    """Write the graph and its inputs with shorter dimensions."""
    frozen, resizer = _frozen.read(need(MODEL)), Resizer(given.lengths)
    for node in frozen.node:
        if "_output_shapes" in node.attr:
            del node.attr["_output_shapes"]
        if node.op == "Const":
            tensor = node.attr["value"].tensor
            values = resizer.constant(tf.make_ndarray(tensor))
            tensor.CopyFrom(tf.compat.v1.make_tensor_proto(values, tensor.dtype))
        elif node.op == "Placeholder" and "shape" in node.attr:
            for dimension in node.attr["shape"].shape.dim:
                dimension.size = resizer.length(dimension.size)
    output(MODEL).write_bytes(frozen.SerializeToString())
    _tensors.save(INPUTS, resizer.inputs(_tensors.load(need(INPUTS))))


def anonymize(given: SimpleNamespace) -> None:
    """Write the graph and its inputs with new names and values."""
    frozen, anonymizer = _frozen.read(need(MODEL)), FrozenAnonymizer(given.seed)
    examples, fed = _tensors.load(need(INPUTS)), _frozen.ends(frozen)[0]
    output(MODEL).write_bytes(anonymizer.graph(frozen).SerializeToString())
    _tensors.save(INPUTS, anonymizer.inputs({fed[key]: x for key, x in examples.items()}))
    answer(originals=anonymizer.names.originals)


def present(given: SimpleNamespace) -> None:
    hand_on(INPUTS, REFERENCE)
    frozen = _frozen.read(Path(MODEL))
    _write(frozen, given.name)
    answer(outputs=list(_frozen.ends(frozen)[1]))


def _has(frozen: Any, tensor: str) -> bool:
    return any(node.name == tensor.split(":")[0] for node in frozen.node)


def _evaluate(imported: Any, nodes: List[GraphNode], feed: Mapping[str, Any]) -> Dict[str, Any]:
    tensors = [imported.get_tensor_by_name(name) for node in nodes for name in node.outputs]
    names = [x.name for x in tensors if _tensors.type_of(x.dtype.name)]
    with tf.compat.v1.Session(graph=imported) as session:
        if not any(node.kind == "Switch" for node in nodes):
            return dict(zip(names, session.run(names, feed)))
        # One at a time, since a tensor in a loop, or on a branch not taken, has no value.
        values = {}
        for name in names:
            with suppress(tf.errors.OpError):
                values[name] = session.run(name, feed)
        return values


def _of_part(whole: Any, graph: Graph, part: Part, values: Mapping[str, Any]) -> Any:
    kept = {graph.nodes[at].name for at in part.nodes}
    kept.update(name.split(":")[0] for name in part.weights)
    kept.update(name.split(":")[0] for name in part.inputs if name in graph.inputs)
    added = [name for name in (*part.inputs, *part.constants) if name.split(":")[0] not in kept]
    with tf.Graph().as_default() as border:
        for name in added:
            value = values[name]
            if name in part.constants:
                tf.constant(value, name=_stand_in(name))
            else:
                tf.compat.v1.placeholder(_dtype(value), value.shape, _stand_in(name))
    frozen = border.as_graph_def()
    frozen.versions.CopyFrom(whole.versions)
    for node in (node for node in whole.node if node.name in kept):
        copy = frozen.node.add()
        copy.CopyFrom(node)
        if "_class" in copy.attr:  # It names another node, to be placed with.
            del copy.attr["_class"]
        sources = (s for s in node.input if not s.startswith("^") or s[1:] in kept)
        copy.input[:] = [_stand_in(s) if _frozen.tensor_of(s) in added else s for s in sources]
    for name, source in _output_names(graph, part).items():
        if name != source.split(":")[0]:
            node = frozen.node.add(name=name, op="Identity", input=[_source(source)])
            node.attr["T"].type = _dtype(values[source]).as_datatype_enum
    if any(attribute.HasField("func") for node in frozen.node for attribute in node.attr.values()):
        frozen.library.CopyFrom(whole.library)
    return frozen


def _constants(frozen: Any) -> List[Any]:
    return [
        tf.make_ndarray(node.attr["value"].tensor) for node in frozen.node if node.op == "Const"
    ]


def _has_weights(frozen: Any) -> bool:
    return bool(frozen.library.function) or not all(map(is_structure, _constants(frozen)))


def _output_names(graph: Graph, part: Part) -> Dict[str, str]:
    """A frozen graph marks no outputs, so each is an Identity that nothing reads."""
    nodes = [graph.nodes[at] for at in part.nodes]
    read = {name for node in nodes for name in node.inputs}
    marked = {node.outputs[0] for node in nodes if node.kind == "Identity"} - read
    return {_stand_in(name) + "_out" * (name not in marked): name for name in part.outputs}


def _stand_in(tensor: str) -> str:
    """The node that takes the place of a tensor. It has the name of the node that made it."""
    return _source(tensor).replace(":", "_port")


def _source(tensor: str) -> str:
    return tensor[: -len(":0")] if tensor.endswith(":0") else tensor


def _dtype(value: Any) -> Any:
    return tf.string if value.dtype.kind in "SU" else tf.as_dtype(value.dtype)


def _write(frozen: Any, name: str) -> None:
    """TensorFlow refuses to import a graph that is invalid."""
    _frozen.imported(frozen)
    for file in {MODEL, name if name.endswith(".pb") else MODEL}:
        output(file).write_bytes(frozen.SerializeToString())
    if not name.endswith(".pb"):
        _frozen.write_saved_model(frozen, output(name))


if __name__ == "__main__":
    serve(outline, cut, resize, anonymize, present)
