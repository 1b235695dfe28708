"""An ONNX model as a compiler wants it: every input with a fixed shape."""

from pathlib import Path
from typing import Any, Tuple

from . import _tensors
from ._tensors import Tensors


def load_with_inputs(path: Path) -> Tuple[Any, Tensors]:
    """The model and its inputs, in the model's order. Open dimensions take the inputs' lengths."""
    import onnx

    model = onnx.load(str(path))
    weights = {tensor.name for tensor in model.graph.initializer}
    declared = [value for value in model.graph.input if value.name not in weights]
    inputs = _tensors.inputs([value.name for value in declared])
    for value in declared:
        _fix_shape(value.type.tensor_type, inputs[value.name].shape)
    return model, inputs


def _fix_shape(tensor_type: Any, shape: Tuple[int, ...]) -> None:
    if not tensor_type.HasField("shape"):
        tensor_type.shape.SetInParent()
        for _ in shape:
            tensor_type.shape.dim.add()
    for dimension, length in zip(tensor_type.shape.dim, shape):
        if dimension.dim_value <= 0:
            dimension.dim_value = length
