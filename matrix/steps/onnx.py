"""Start from an ONNX model: a file, or Python that builds one."""

import shutil
from pathlib import Path
from typing import Any, Dict, Iterator, List, Optional, Sequence

from . import _source
from ._step import DATA, Option, Package, Step, fail, options, output, record_size, skip

STEP = Step(
    packages=[
        Package(["onnx", "onnx-weekly"]),
        Package(["numpy"], optional=True),
        Package(["protobuf"], optional=True),
    ],
    options={"model": Option(Path, required=True), "check": Option(bool, False), **DATA},
)

NUMPY_TYPES = {
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128", "bool", "str"),
}


def main() -> None:
    given = options()

    import onnx

    from . import _tensors

    path, target = Path(given.model), output("model.onnx")
    if path.suffix == ".py":
        kinds = (onnx.ModelProto, bytes)
        built = _source.build(path, "an onnx.ModelProto", lambda value: isinstance(value, kinds))
        target.write_bytes(built if isinstance(built, bytes) else built.SerializeToString())
    else:
        # Copied, not saved again, so that later stages get the user's own bytes.
        shutil.copyfile(str(path), str(target))
    model = onnx.ModelProto()
    model.ParseFromString(target.read_bytes())
    for location in sorted(set(_external_files(model))):
        _copy_external(path, location)
    record_size(target.parent)
    if given.check:
        onnx.checker.check_model(str(target))

    weights = {tensor.name for tensor in model.graph.initializer}
    declared = [x for x in model.graph.input if x.name not in weights]
    _tensors.save("inputs.npz", _examples(declared, given.inputs))
    if given.reference:
        _tensors.save("reference.npz", _tensors.load(given.reference))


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


def _copy_external(model: Path, location: str) -> None:
    if Path(location).is_absolute() or ".." in Path(location).parts:
        fail(f"{model} keeps data in {location}, which is outside its folder")
    source, target = model.parent / location, output(location)
    if not source.is_file():
        fail(f"{model} keeps data in {location}, which is not beside it")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(str(source), str(target))


def _examples(declared: Sequence[Any], path: Optional[str]) -> Dict[str, Any]:
    """The user's inputs under the model's names and in its types, or else seeded ones."""
    from . import _tensors

    if path:
        own = _tensors.arrange(_tensors.load(path), [x.name for x in declared])
        return {x.name: own[x.name].astype(_dtype(x)) for x in declared}
    # A symbol has one length everywhere, and one that leads a shape is taken to be the batch.
    batches = {dim.dim_param for x in declared for dim in x.type.tensor_type.shape.dim[:1]} - {""}
    examples = {}
    for seed, x in enumerate(declared):
        dtype = _dtype(x)
        if not x.type.tensor_type.HasField("shape"):
            fail(f"the input {x.name} has no known rank, so give --inputs")
        dims = x.type.tensor_type.shape.dim
        shape: List[int] = [1 if dim.dim_param in batches else dim.dim_value for dim in dims]
        examples[x.name] = _tensors.seeded(_tensors.closed(shape), dtype, seed)
        print(f"Seeded the input {x.name} with the shape {examples[x.name].shape}.")
    return examples


def _dtype(declared: Any) -> Any:
    import onnx

    code = declared.type.tensor_type.elem_type
    name = onnx.TensorProto.DataType.Name(code).lower()
    dtype = {"float": "float32", "double": "float64", "string": "str"}.get(name, name)
    if dtype not in NUMPY_TYPES:
        skip(f"the input {declared.name} is not a tensor of a type that an .npz file can hold")
    return dtype


if __name__ == "__main__":
    main()
