"""What the stages that read an ONNX model need of it: its inputs, and a way to save it."""

from pathlib import Path
from typing import Any, List, Optional, Tuple, Union

from . import _tensors
from ._step import fail, skip
from ._tensors import Tensors

WEIGHTS = "weights.bin"


def fed(model: Any) -> List[Any]:
    """The inputs that have no initializer."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def examples(model: Any, path: Union[str, Path, None]) -> List[Tensors]:
    """The user's batches under the model's names and in its types, or else one seeded batch."""
    declared = fed(model)
    for x in declared:
        if not _numpy_type(x):
            skip(f"the input {x.name} is not a tensor of a type that an .npz file can hold")
    if path:
        names, shapes = [x.name for x in declared], [_shape(x) for x in declared]
        return [
            {x.name: batch[x.name].astype(_numpy_type(x)) for x in declared}
            for file in _tensors.load_batches(path)
            for batch in _tensors.split(_tensors.arrange(file, names), shapes)
        ]
    # A symbol has one length everywhere, and one that leads a shape is taken to be the batch.
    batches = {dim.dim_param for x in declared for dim in x.type.tensor_type.shape.dim[:1]} - {""}
    seeded = {}
    for seed, x in enumerate(declared):
        if not x.type.tensor_type.HasField("shape"):
            fail(f"the input {x.name} has no known rank, so give --inputs")
        dims = x.type.tensor_type.shape.dim
        shape = [1 if dim.dim_param in batches else dim.dim_value for dim in dims]
        seeded[x.name] = _tensors.seeded(_tensors.closed(shape), _numpy_type(x), seed)
        print(f"Seeded the input {x.name} with the shape {seeded[x.name].shape}.")
    return [seeded]


def _shape(value: Any) -> Optional[List[Optional[int]]]:
    kind = value.type.tensor_type
    return [dim.dim_value or None for dim in kind.shape.dim] if kind.HasField("shape") else None


def _numpy_type(value: Any) -> Optional[str]:
    import onnx

    return _tensors.type_of(onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type))


def save(model: Any, path: Path) -> None:
    """Write the model, with its weights beside it if they are too large for one file."""
    import onnx

    # Protobuf cannot write a message of 2 GiB.
    if sum(tensor.ByteSize() for tensor in model.graph.initializer) > 2**30:
        onnx.save(model, str(path), save_as_external_data=True, location=WEIGHTS)
    else:
        onnx.save(model, str(path))


def load_with_inputs(path: Path) -> Tuple[Any, List[Tensors]]:
    """The model and its batches, in the model's order. Open dimensions take their lengths."""
    import onnx

    model = onnx.load(str(path))
    declared = fed(model)
    batches = _tensors.input_batches([value.name for value in declared])
    _tensors.require_one_shape(batches)
    for value in declared:
        _fix_shape(value.type.tensor_type, batches[0][value.name].shape)
    return model, batches


def _fix_shape(tensor_type: Any, shape: Tuple[int, ...]) -> None:
    if not tensor_type.HasField("shape"):
        tensor_type.shape.SetInParent()
        for _ in shape:
            tensor_type.shape.dim.add()
    for dimension, length in zip(tensor_type.shape.dim, shape):
        if dimension.dim_value <= 0:
            dimension.dim_value = length
