"""Reads and writes an ONNX model with its external data, and finds its inputs."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator, List, Optional, Tuple, Union

from . import _tensors
from ._step import fail, skip
from ._tensors import Tensors

WEIGHTS = "weights.bin"


def fed(model: Any) -> List[Any]:
    """The inputs that have no initializer."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def examples(model: Any, path: Union[str, Path, None]) -> Tensors:
    """The user's inputs under the model's names and in its types, or else seeded ones."""
    declared = fed(model)
    for x in declared:
        if not _numpy_type(x):
            skip(f"the input {x.name} is not a tensor of a type that an .npz file can hold")
    if path:
        own = _tensors.arrange(_tensors.load(path), [x.name for x in declared])
        return {x.name: own[x.name].astype(_numpy_type(x)) for x in declared}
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
    return seeded


def _numpy_type(value: Any) -> Optional[str]:
    import onnx

    return _tensors.type_of(onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type))


def parse(path: Path) -> Any:
    """The model without its external data."""
    import onnx
    from google.protobuf.message import DecodeError

    with suppress(DecodeError):
        return onnx.ModelProto.FromString(path.read_bytes())
    return fail(f"{path.name} is not an ONNX model, or it is cut short")


def copy_data(model: Any, path: Path, folder: Path) -> None:
    """Copy the external data of the model at `path`."""
    for location in sorted(set(_external_files(model))):
        if Path(location).is_absolute() or ".." in Path(location).parts:
            fail(f"{path} keeps data in {location}, which is outside its folder")
        source, target = path.parent / location, folder / location
        if not source.is_file():
            fail(f"{path} keeps data in {location}, which is not beside it")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(str(source), str(target))


def unlinked(path: Path) -> Path:
    """The model, or a copy if it has external data: new releases refuse a hard link to that."""
    model = parse(path)
    if not any(_external_files(model)):
        return path
    folder = Path(tempfile.mkdtemp())
    copy_data(model, path, folder)
    return Path(shutil.copyfile(str(path), str(folder / path.name)))


def load(path: Path) -> Any:
    import onnx

    return onnx.load(str(unlinked(path)))


def save(model: Any, path: Path) -> None:
    import onnx

    # Protobuf cannot write a message of 2 GiB.
    if sum(tensor.ByteSize() for tensor in model.graph.initializer) > 2**30:
        onnx.save(model, str(path), save_as_external_data=True, location=WEIGHTS)
    else:
        onnx.save(model, str(path))


def load_with_inputs(path: Path) -> Tuple[Any, Tensors]:
    """The model and its inputs, in the model's order. Open dimensions take the inputs' lengths."""
    model = load(path)
    declared = fed(model)
    inputs = _tensors.inputs([value.name for value in declared])
    for value in declared:
        _fix_shape(value.type.tensor_type, inputs[value.name].shape)
    return model, inputs


def _external_files(message: Any) -> Iterator[str]:
    """Tensors can be anywhere: in initializers, attributes, subgraphs and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        entries = getattr(message, "external_data", [])
        yield from (entry.value for entry in entries if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _external_files(child)


def _fix_shape(tensor_type: Any, shape: Tuple[int, ...]) -> None:
    if not tensor_type.HasField("shape"):
        tensor_type.shape.SetInParent()
        for _ in shape:
            tensor_type.shape.dim.add()
    for dimension, length in zip(tensor_type.shape.dim, shape):
        if dimension.dim_value <= 0:
            dimension.dim_value = length
