"""Outline, cut, resize and anonymize an ONNX model."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any, Iterator, List, Mapping

import numpy as np
import onnx
import onnx.numpy_helper
import onnx.shape_inference

from .. import _onnx_graph, _tensors
from .._step import fail, find, need, output, record, skip
from . import onnx_anonymize
from .anonymize import is_structure
from .graph import Graph, GraphNode, Part
from .resize import Resizer, long_lengths
from .tool import INPUTS, REFERENCE, VALUES, answer, hand_on, locate, serve

MODEL = "model.onnx"


def outline(given: SimpleNamespace) -> None:
    """Write the model with every tensor as an output, for `record`. Those added have no type."""
    path = find(given.model) or Path(given.model)
    model = onnx.load(str(path))
    graph, reference = _graph(model), locate(given.model, REFERENCE)
    answer(
        **graph.outline(),
        outputs=[*graph.outputs, *(_tensors.load(reference) if reference else ())],
        objection=_objection(path),
    )
    inputs = _onnx_graph.examples(model, locate(given.model, INPUTS))[0]
    _tensors.save(INPUTS, inputs)
    for name in (name for node in graph.nodes for name in node.outputs):
        if name not in graph.outputs:
            model.graph.output.add(name=name)
    _onnx_graph.save(model, output(MODEL))


def cut(given: SimpleNamespace) -> None:
    """Write the part of the model that the spans name, with its recorded inputs."""
    whole = onnx.load(str(need(MODEL)))
    with np.load(str(need(VALUES))) as values:
        graph = _graph(whole)
        declared = [value.name for value in whole.graph.output if value.HasField("type")]
        part = graph.part(given.spans, {*values.files, *declared}, ends_only=given.ends_only)
        if not given.spans:
            _write_trivial(whole, given)
        elif part.outputs and {*part.inputs, *part.constants} <= {*values.files}:
            known = {name: values[name] for name in _border(part) if name in values.files}
            _write(_of_part(whole, part, known), known, given)
        else:
            skip("the cut goes through a value that is no plain tensor")


def resize(given: SimpleNamespace) -> None:
    """Write the model and its inputs with shorter dimensions."""
    model, resizer = onnx.load(str(need(given.model))), Resizer(given.lengths)
    graph = model.graph
    for tensor in _constants(graph):
        values = resizer.constant(onnx.numpy_helper.to_array(tensor))
        tensor.CopyFrom(_constant(tensor.name, values))
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.name in ("group", "hidden_size"):
            attribute.i = resizer.length(attribute.i)
    for dim in (dim for value in graph.input for dim in value.type.tensor_type.shape.dim):
        if dim.dim_value:
            dim.dim_value = resizer.length(dim.dim_value)
    for dim in (dim for value in graph.output for dim in value.type.tensor_type.shape.dim):
        dim.ClearField("dim_value")
    del graph.value_info[:]
    _tensors.save(INPUTS, resizer.inputs(_tensors.load(need(INPUTS))))
    _onnx_graph.save(onnx.shape_inference.infer_shapes(model), output(MODEL))


def anonymize(given: SimpleNamespace) -> None:
    """Write the model and its inputs with new names and values."""
    model, inputs = onnx.load(str(need(given.model))), _tensors.load(need(INPUTS))
    anonymizer = onnx_anonymize.OnnxAnonymizer(given.seed)
    anonymizer.model(model)
    _tensors.save(INPUTS, anonymizer.inputs(inputs))
    _onnx_graph.save(model, output(MODEL))
    answer(originals=anonymizer.names.originals)


def present(given: SimpleNamespace) -> None:
    hand_on(MODEL, _onnx_graph.WEIGHTS, INPUTS, REFERENCE)
    output(MODEL).rename(output(given.name))
    answer(outputs=_graph(onnx.load(MODEL)).outputs)


def _graph(model: Any) -> Graph:
    graph = model.graph
    outputs = [value.name for value in graph.output if value.HasField("type")]
    inputs = [value.name for value in _onnx_graph.fed(model)]
    nodes = [
        GraphNode(node.op_type, node.name, list(_read_by(node)), list(filter(None, node.output)))
        for node in graph.node
    ]
    return Graph(nodes, inputs, outputs)


def _read_by(node: Any) -> Iterator[str]:
    """With whatever its branches and loop bodies take from around them."""
    yield from filter(None, node.input)
    for body in _bodies(node):
        own = {value.name for value in (*body.input, *body.initializer)}
        own.update(name for inner in body.node for name in inner.output)
        read = [name for inner in body.node for name in _read_by(inner)]
        yield from (name for name in (*read, *(x.name for x in body.output)) if name not in own)


def _bodies(node: Any) -> List[Any]:
    single = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return single + [body for attribute in node.attribute for body in attribute.graphs]


def _constants(graph: Any) -> List[Any]:
    held = (attribute for node in graph.node for attribute in node.attribute)
    return [*graph.initializer, *(attribute.t for attribute in held if attribute.HasField("t"))]


def _border(part: Part) -> List[str]:
    return [*part.inputs, *part.constants, *part.outputs]


def _of_part(whole: Any, part: Part, values: Mapping[str, Any]) -> Any:
    source, model = whole.graph, _shell(whole)
    graph = model.graph
    declared = {x.name: x for x in (*source.input, *source.output) if x.HasField("type")}

    def declaration(name: str) -> Any:
        return declared.get(name) or _declaration(name, values[name])

    graph.node.extend(source.node[at] for at in part.nodes)
    graph.initializer.extend(tensor for tensor in source.initializer if tensor.name in part.weights)
    graph.initializer.extend(_constant(name, values[name]) for name in part.constants)
    for sparse in getattr(source, "sparse_initializer", ()):
        graph.sparse_initializer.extend([sparse] * (sparse.values.name in part.weights))
    # Before version 4 of the format, every initializer had to be an input too.
    listed = [name for name in part.weights if name in declared]
    listed += part.constants * (whole.ir_version < 4)
    graph.input.extend(map(declaration, [*part.inputs, *listed]))
    graph.output.extend(map(declaration, part.outputs))
    inner = {name for node in graph.node for name in node.output} - {*part.outputs}
    graph.value_info.extend(value for value in source.value_info if value.name in inner)
    _add_functions(model, getattr(whole, "functions", []), graph.node)
    return model


def _shell(whole: Any) -> Any:
    """A model with no nodes, and the same versions and metadata."""
    model = onnx.ModelProto()
    for field, value in whole.ListFields():
        if field.name in ("opset_import", "metadata_props"):
            getattr(model, field.name).extend(value)
        elif field.message_type is None:
            setattr(model, field.name, value)
    model.graph.name = whole.graph.name
    return model


def _add_functions(model: Any, functions: Any, nodes: Any) -> None:
    """Those that these nodes call, directly or not."""
    for node in nodes:
        for function in functions:
            is_called = (function.domain, function.name) == (node.domain, node.op_type)
            if is_called and function not in model.functions:
                model.functions.append(function)
                _add_functions(model, functions, function.node)
        for body in _bodies(node):
            _add_functions(model, functions, body.node)


def _has_weights(model: Any) -> bool:
    """In doubt, it has: a tensor or a list in an attribute, a branch or a function may be one."""
    kinds = onnx.AttributeProto
    plain = (kinds.INT, kinds.INTS, kinds.FLOAT, kinds.STRING)
    graph = model.graph
    return (
        any(node.domain or node.op_type == "Constant" for node in graph.node)
        or any(attribute.type not in plain for node in graph.node for attribute in node.attribute)
        or bool(getattr(graph, "sparse_initializer", ()))
        or not all(is_structure(onnx.numpy_helper.to_array(x)) for x in graph.initializer)
    )


def _constant(name: str, value: Any) -> Any:
    is_text = value.dtype.kind == "U"
    return onnx.numpy_helper.from_array(value.astype(object) if is_text else value, name)


def _declaration(name: str, value: Any) -> Any:
    kind = _constant(name, np.zeros(0, value.dtype)).data_type
    return onnx.helper.make_tensor_value_info(name, kind, value.shape)


def _write_trivial(whole: Any, given: SimpleNamespace) -> None:
    model, value = _shell(whole), np.ones(1, np.float32)
    model.graph.node.add(op_type="Identity", input=["x"], output=["y"])
    model.graph.input.extend([_declaration("x", value)])
    model.graph.output.extend([_declaration("y", value)])
    _write(model, {"x": value, "y": value}, given)


def _write(model: Any, values: Mapping[str, Any], given: SimpleNamespace) -> None:
    outputs = [value.name for value in model.graph.output]
    inputs = {value.name: values[value.name] for value in _onnx_graph.fed(model)}
    shapes = [*(x.shape for x in inputs.values()), *(x.dims for x in _constants(model.graph))]
    has_weights, lengths = _has_weights(model), long_lengths(shapes)
    answer(outputs=outputs, model=given.name, has_weights=has_weights, lengths=lengths)
    record(nodes=len(model.graph.node))
    _tensors.save(INPUTS, inputs)
    if given.has_reference:
        if not {*outputs} <= values.keys():
            skip("an output is no plain tensor, so there is no reference for it")
        _tensors.save(REFERENCE, {name: values[name] for name in outputs})
    _onnx_graph.save(model, output(given.name))
    objection = given.is_checked and _objection(output(given.name))
    if objection:
        fail("the candidate is invalid: " + objection)


def _objection(path: Path) -> str:
    try:
        onnx.checker.check_model(str(path))
    except onnx.checker.ValidationError as error:
        return str(error).strip().splitlines()[0]
    return ""


if __name__ == "__main__":
    serve(outline, cut, resize, anonymize, present)
