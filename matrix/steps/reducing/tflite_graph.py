"""Outline, cut, resize and anonymize the main graph of a TFLite model, with LiteRT's schema.

A tensor is called by its index here, since names may be missing or repeated.
"""

import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Dict, List, Mapping, Optional

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .. import _flatbuffer, _interpreter, _tensors
from .._step import fail, find, need, output, record, skip
from ..tflite_model import examples
from .anonymize import Names, is_structure, random_like
from .graph import Graph, GraphNode, Part
from .resize import Resizer, long_lengths
from .tool import INPUTS, REFERENCE, VALUES, answer, hand_on, locate, serve

MODEL = "model.tflite"
TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def outline(given: SimpleNamespace) -> None:
    """Write the model, and for `record` a copy with every plain tensor as an output."""
    path = find(given.model) or Path(given.model)
    ports, model = _flatbuffer.read(path), _read(path)
    graph, reference = _graph(model), locate(given.model, REFERENCE)
    names = [
        *(port.name for port in ports.outputs),
        *(_tensors.load(reference) if reference else ()),
    ]
    answer(**graph.outline(), outputs=names, objection="")
    batch = examples(ports.inputs, locate(given.model, INPUTS))[0]
    _tensors.save(INPUTS, _interpreter.batches(ports.inputs, batch)[0])
    _save(model, output(MODEL))
    main = model.subgraphs[0]
    written = (at for operator in main.operators for at in _listed(operator.outputs))
    main.outputs = [at for at in written if _dtype(main.tensors[at])]
    model.signatureDefs = None
    _save(model, output("outline.tflite"))


def cut(given: SimpleNamespace) -> None:
    """Write the part of the model that the spans name, with its recorded inputs."""
    if not given.spans:
        value = np.ones([1, 1], np.float32)
        return _write(_trivial(), {"x": value, "y": value}, given)
    whole, ports = _read(need(MODEL)), _flatbuffer.read(need(MODEL))
    with np.load(str(need(VALUES))) as values:
        part = _graph(whole).part(given.spans, values.files, ends_only=given.ends_only)
        if not (
            part.inputs and part.outputs and {*part.inputs, *part.constants} <= {*values.files}
        ):
            skip("the cut reads no input, or goes through a value that is no plain tensor")
        known = {int(at): values[at] for at in (*part.inputs, *part.constants, *part.outputs)}
    own = {port.tensor: port.name for port in (*ports.inputs, *ports.outputs)}
    names: Dict[int, str] = {}
    for at in dict.fromkeys(map(int, [*part.inputs, *part.outputs])):
        name = own.get(at) or _text(whole.subgraphs[0].tensors[at].name)
        names[at] = name if name and name not in names.values() else f"{name}_{at}"
    model = _of_part(whole, part, known, names)
    return _write(model, {name: known[at] for at, name in names.items()}, given)


def resize(given: SimpleNamespace) -> None:
    """Write the model and its inputs with shorter dimensions. `cut` corrects derived shapes."""
    model, resizer = _read(need(given.model)), Resizer(given.lengths)
    main = model.subgraphs[0]
    for tensor in main.tensors:
        values, scales = _constant(model, tensor), tensor.quantization
        if values is not None:
            _set_constant(model, tensor, resizer.constant(values))
        tensor.shape = resizer.shape(_listed(tensor.shape))
        tensor.shapeSignature = resizer.shape(_listed(tensor.shapeSignature)) or None
        for name in ("scale", "zeroPoint", "min", "max") if scales else ():
            numbers = _listed(getattr(scales, name))
            setattr(scales, name, numbers[: resizer.length(len(numbers))] or None)
    for settings in (operator.builtinOptions for operator in main.operators):
        if _listed(getattr(settings, "newShape", None)):
            settings.newShape = resizer.shape(settings.newShape)
    _tensors.save(INPUTS, resizer.inputs(_tensors.load(need(INPUTS))))
    _save(model, output(MODEL))


def anonymize(given: SimpleNamespace) -> None:
    """Write the model and its inputs with new names and values."""
    model, names, random = _read(need(given.model)), Names(), np.random.RandomState(given.seed)
    if len(model.subgraphs) > 1 or any(code.customCode for code in model.operatorCodes):
        fail("the model holds a loop, a branch or a custom operator, which cannot be anonymized")
    (main,) = model.subgraphs
    inputs = _tensors.load(need(INPUTS))
    for tensor in main.tensors:
        tensor.name, values = names.alias("tensor", _text(tensor.name)), _constant(model, tensor)
        if values is None and _has_data(model, tensor):
            fail("the model holds a sparse, packed or text tensor, which cannot be anonymized")
        if values is not None and not is_structure(values):
            _set_constant(model, tensor, random_like(values, random))
    main.name = None
    for signature in _listed(model.signatureDefs):
        signature.signatureKey = "serving_default"
        for entry in (*signature.inputs, *signature.outputs):
            entry.name = names.alias("tensor", _text(entry.name))
    _tensors.save(
        INPUTS, {names.alias("tensor", n): random_like(x, random) for n, x in inputs.items()}
    )
    _save(model, output(MODEL))
    answer(originals=names.originals)


def present(given: SimpleNamespace) -> None:
    hand_on(MODEL, INPUTS, REFERENCE)
    output(MODEL).rename(output(given.name))
    answer(outputs=[port.name for port in _flatbuffer.read(Path(MODEL)).outputs])


def _read(path: Path) -> Any:
    """The model as objects, with the weights that a large file keeps behind its FlatBuffer."""
    content = path.read_bytes()
    model = schema.ModelT.InitFromPackedBuf(content)
    for buffer in _listed(model.buffers):
        if buffer.offset > 1:
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    return model


def _save(model: Any, path: Path) -> None:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    path.write_bytes(builder.Output())


def _graph(model: Any) -> Graph:
    def named(indices: Any) -> List[str]:
        return [str(at) for at in _listed(indices) if at >= 0]

    main, nodes = model.subgraphs[0], []
    for operator in main.operators:
        code = model.operatorCodes[operator.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        kind = _text(code.customCode) or OPERATORS.get(number, str(number))
        name = "".join(_text(main.tensors[at].name) for at in _listed(operator.outputs)[:1])
        nodes.append(GraphNode(kind, name, named(operator.inputs), named(operator.outputs)))
    return Graph(nodes, named(main.inputs), named(main.outputs))


def _of_part(whole: Any, part: Part, values: Mapping[int, Any], names: Mapping[int, str]) -> Any:
    source, model = whole.subgraphs[0], _made(schema.ModelT, version=whole.version)
    operators = [source.operators[at] for at in part.nodes]
    used = (
        at
        for op in operators
        for own in (op.inputs, op.outputs, op.intermediates)
        for at in _listed(own)
    )
    places = {at: place for place, at in enumerate(sorted(set(used) - {-1}))}

    def moved(indices: Any) -> List[int]:
        return [places.get(int(at), -1) for at in _listed(indices)]

    main = _made(schema.SubGraphT, name=source.name, operators=operators)
    main.tensors = [source.tensors[at] for at in places]
    main.inputs, main.outputs = moved(part.inputs), moved(part.outputs)
    for operator in operators:
        operator.inputs, operator.outputs = moved(operator.inputs), moved(operator.outputs)
        operator.intermediates = moved(operator.intermediates) or None
    model.subgraphs = [main, *(whole.subgraphs[1:] if any(map(_has_body, operators)) else ())]
    _keep_what_is_used(model, whole)
    for at, value in values.items():
        tensor = source.tensors[at]
        tensor.shape = list(value.shape)
        if at in names and not whole.signatureDefs:
            tensor.name = names[at]
        if str(at) in part.constants:
            _set_constant(model, tensor, value)
    for signature in [s for s in _listed(whole.signatureDefs) if s.subgraphIndex == 0][:1]:
        signature.inputs, signature.outputs = (
            [
                _made(schema.TensorMapT, name=names[int(at)], tensorIndex=places[int(at)])
                for at in own
            ]
            for own in (part.inputs, part.outputs)
        )
        model.signatureDefs = [signature]
    return model


def _keep_what_is_used(model: Any, whole: Any) -> None:
    """An interpreter refuses an operator's code that it does not know, even if nothing uses it."""
    codes: Dict[int, int] = {}
    model.buffers = [schema.BufferT()]
    for graph in model.subgraphs:
        for operator in _listed(graph.operators):
            operator.opcodeIndex = codes.setdefault(operator.opcodeIndex, len(codes))
        for tensor in _listed(graph.tensors):
            model.buffers.append(copy.copy(whole.buffers[tensor.buffer]))
            tensor.buffer = len(model.buffers) - 1
    model.operatorCodes = [whole.operatorCodes[at] for at in codes]


def _has_body(operator: Any) -> bool:
    settings = (vars(own) for own in (operator.builtinOptions, operator.builtinOptions2) if own)
    return any("subgraph" in name.lower() for fields in settings for name in fields)


def _trivial() -> Any:
    main = _made(schema.SubGraphT, inputs=[0], outputs=[1])
    main.tensors = [_made(schema.TensorT, name=name, shape=[1, 1]) for name in "xy"]
    main.operators = [_made(schema.OperatorT, inputs=[0], outputs=[1])]
    relu = schema.BuiltinOperator.RELU
    codes = [_made(schema.OperatorCodeT, builtinCode=relu, deprecatedBuiltinCode=relu)]
    buffers = [schema.BufferT()]
    return _made(schema.ModelT, version=3, subgraphs=[main], operatorCodes=codes, buffers=buffers)


def _write(model: Any, values: Mapping[str, Any], given: SimpleNamespace) -> None:
    _save(model, output(given.name))
    ports, tensors = _flatbuffer.read(output(given.name)), model.subgraphs[0].tensors
    inputs = {port.name: values[port.name] for port in ports.inputs}
    held = [tensor for tensor in tensors if _has_data(model, tensor)]
    constants = [_constant(model, tensor) for tensor in held]
    answer(
        outputs=[port.name for port in ports.outputs],
        model=given.name,
        has_weights=len(model.subgraphs) > 1
        or not all(x is not None and is_structure(x) for x in constants),
        lengths=long_lengths(
            [*(x.shape for x in inputs.values()), *(_listed(x.shape) for x in held)]
        ),
    )
    record(nodes=len(model.subgraphs[0].operators))
    _tensors.save(INPUTS, inputs)
    if given.has_reference:
        real = {
            port.name: _interpreter.dequantise(port, values[port.name]) for port in ports.outputs
        }
        _tensors.save(REFERENCE, real)


def _dtype(tensor: Any) -> Optional[str]:
    """NumPy's type, if the tensor is a plain array of numbers."""
    name = _tensors.type_of(TYPES.get(tensor.type, ""))
    return None if tensor.sparsity or name == "str" else name


def _has_data(model: Any, tensor: Any) -> bool:
    data = model.buffers[tensor.buffer].data
    return data is not None and len(data) > 0


def _constant(model: Any, tensor: Any) -> Any:
    """The values that the model holds for a plain tensor, or None."""
    if not (_dtype(tensor) and _has_data(model, tensor)):
        return None
    content = bytes(model.buffers[tensor.buffer].data)
    return np.frombuffer(content, _dtype(tensor)).reshape(_listed(tensor.shape))


def _set_constant(model: Any, tensor: Any, values: Any) -> None:
    """Each tensor of a cut has a buffer of its own."""
    model.buffers[tensor.buffer].data = np.frombuffer(values.tobytes(), np.uint8)


def _made(kind: Any, **fields: object) -> Any:
    made = kind()
    vars(made).update(fields)
    return made


def _listed(vector: Any) -> List[Any]:
    """The schema's objects hold a list, an array, or None for an empty one."""
    return [] if vector is None else list(vector)


def _text(name: Optional[bytes]) -> str:
    return (name or b"").decode(errors="replace")


if __name__ == "__main__":
    serve(outline, cut, resize, anonymize, present)
