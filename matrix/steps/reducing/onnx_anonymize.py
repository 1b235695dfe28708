"""Replaces, in place, all that an ONNX model says beyond its operators, their settings and shapes.

Fields are cleared unless they are known, so that a later version of the format leaks nothing.
"""

from typing import Any, Dict, Mapping, Set

import numpy as np
import onnx
import onnx.numpy_helper

from .._step import fail
from .anonymize import LONGEST_SHAPE, Names, is_structure, random_like

KEPT = {
    "ModelProto": "ir_version opset_import graph functions",
    "GraphProto": "node name initializer input output value_info",
    "FunctionProto": "name domain input output attribute node opset_import",
    "NodeProto": "input output name op_type domain attribute",
    "AttributeProto": "name ref_attr_name type f i s t g tp floats ints strings tensors graphs",
    "ValueInfoProto": "name type",
    "TypeProto": "tensor_type sequence_type map_type optional_type",
    "Dimension": "dim_value dim_param",
}
SETTINGS = ("scales", "activation_alpha", "activation_beta", "activations", "nodes_modes")
"""The lists of numbers or words that configure an operator. Any other may have been learned."""
SCALED = ("Resize", "Upsample", "Range")
"""Their further operands are floats that decide a shape."""
QUANTISED = ("QLinear", "Quantize", "Dequantize", "QGemm", "QAttention")
LONGEST_SETTING = 64


class OnnxAnonymizer:
    """Replaces the names, weights and inputs of an ONNX model."""

    def __init__(self, seed: int) -> None:
        self.names = Names()
        self._random = np.random.RandomState(seed)
        self._own_domains: Set[str] = set()
        self._used_domains = {"", "ai.onnx"}
        self._scales: Set[str] = set()
        self._biases: Set[str] = set()

    def model(self, model: Any) -> None:
        """Give the model new names and random weights, in place."""
        self._own_domains = {function.domain for function in getattr(model, "functions", ())}
        model.DiscardUnknownFields()
        self._note_uses(model)
        for owner in (model, *getattr(model, "functions", ())):
            for unused in [x for x in owner.opset_import if x.domain not in self._used_domains]:
                owner.opset_import.remove(unused)
        self._visit(model)

    def inputs(self, tensors: Mapping[str, Any]) -> Dict[str, Any]:
        """Random inputs like these, under their new names."""
        return {self._tensor(name): random_like(x, self._random) for name, x in tensors.items()}

    def _note_uses(self, message: Any) -> None:
        if isinstance(message, onnx.NodeProto):
            self._used_domains.add(message.domain)
            if message.op_type in SCALED:
                self._scales.update(message.input[message.op_type != "Range" :])
            if message.op_type.startswith(QUANTISED):
                self._biases.update(message.input)
        for child in _children(message):
            self._note_uses(child)

    def _visit(self, message: Any) -> None:
        kind = message.DESCRIPTOR.name
        for field, _ in message.ListFields() if kind in KEPT else ():
            if "sparse" in field.name:
                fail("a sparse tensor cannot be anonymized")
            if field.name not in KEPT[kind].split():
                message.ClearField(field.name)
        getattr(self, "_" + kind.replace("Proto", "").lower() + "_of", lambda _: None)(message)
        for child in _children(message):
            self._visit(child)

    def _graph_of(self, graph: Any) -> None:
        graph.name = self.names.alias("graph", graph.name)
        for tensor in graph.initializer:
            self._replace(tensor, tensor.name)

    def _function_of(self, function: Any) -> None:
        function.name = self.names.alias("function", function.name)
        function.attribute[:] = [self.names.alias("setting", name) for name in function.attribute]
        self._operatorsetid_of(function)
        self._rename_ends(function)

    def _operatorsetid_of(self, owner: Any) -> None:
        if owner.domain in self._own_domains:
            owner.domain = self.names.alias("domain", owner.domain)

    def _node_of(self, node: Any) -> None:
        for attribute in node.attribute:
            self._replace_attribute(attribute, node)
            if attribute.ref_attr_name:
                attribute.ref_attr_name = self.names.alias("setting", attribute.ref_attr_name)
            if node.domain in self._own_domains:
                attribute.name = self.names.alias("setting", attribute.name)
        if node.domain in self._own_domains:
            node.op_type = self.names.alias("function", node.op_type)
        node.name = self.names.alias("node", node.name)
        self._operatorsetid_of(node)
        self._rename_ends(node)

    def _valueinfo_of(self, value: Any) -> None:
        value.name = self._tensor(value.name)

    def _dimension_of(self, dimension: Any) -> None:
        if dimension.dim_param:
            dimension.dim_param = self.names.alias("length", dimension.dim_param)

    def _rename_ends(self, owner: Any) -> None:
        owner.input[:] = [self._tensor(name) for name in owner.input]
        owner.output[:] = [self._tensor(name) for name in owner.output]

    def _replace_attribute(self, attribute: Any, node: Any) -> None:
        for tensor in [attribute.t] * attribute.HasField("t") + list(attribute.tensors):
            self._replace(tensor, node.output[0])
        if attribute.name in SETTINGS:
            return
        if len(attribute.s) > LONGEST_SETTING:
            fail(f"{node.op_type} holds a long text in {attribute.name}, which may be anything")
        if attribute.name.endswith("_string"):
            attribute.s = b"text"
        if attribute.name == "value_float" and node.output[0] not in self._scales:
            attribute.f = float(random_like(np.array(attribute.f), self._random))
        if attribute.floats and node.output[0] not in self._scales:
            attribute.floats[:] = random_like(np.array(attribute.floats), self._random).tolist()
        if attribute.name.endswith("_int64s"):
            attribute.ints[:] = range(len(attribute.ints))
        elif len(attribute.ints) > LONGEST_SHAPE:
            fail(f"{node.op_type} holds a table in {attribute.name}, which cannot be anonymized")
        attribute.strings[:] = [b"text%d" % number for number in range(len(attribute.strings))]

    def _replace(self, tensor: Any, read_as: str) -> None:
        values = onnx.numpy_helper.to_array(tensor)
        if read_as not in self._scales and (read_as in self._biases or not is_structure(values)):
            values = random_like(values, self._random)
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, self._tensor(tensor.name)))

    def _tensor(self, name: str) -> str:
        return self.names.alias("tensor", name)


def _children(message: Any) -> Any:
    """The messages within it. A tensor is dealt with whole."""
    return [
        child
        for field, value in message.ListFields()
        if field.message_type is not None and field.message_type.name != "TensorProto"
        for child in ([value] if hasattr(value, "ListFields") else value)
    ]
