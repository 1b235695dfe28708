"""Start from an ONNX model: a file, or Python that builds one."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator

from . import _source
from ._step import DATA, Option, Package, Step, fail, options, output, record_size

STEP = Step(
    packages=[
        Package(["onnx", "onnx-weekly"]),
        Package(["numpy"], optional=True),
        Package(["protobuf"], optional=True),
    ],
    options={"model": Option(Path, required=True), "check": Option(bool, False), **DATA},
)


def main() -> None:
    given = options()

    import onnx

    from . import _onnx_graph, _tensors

    path, target = Path(given.model), output("model.onnx")
    if path.suffix == ".py":
        kinds = (onnx.ModelProto, bytes)
        built = _source.build(path, "an onnx.ModelProto", lambda value: isinstance(value, kinds))
        target.write_bytes(built if isinstance(built, bytes) else built.SerializeToString())
    else:
        # Copied, not saved again, so that later stages get the user's own bytes.
        shutil.copyfile(str(path), str(target))
    model = _parse(target)
    _copy_data(model, path, target.parent)
    record_size(target.parent)
    if given.check:
        onnx.checker.check_model(str(target))

    _tensors.save_batches("inputs.npz", _onnx_graph.examples(model, given.inputs))
    if given.reference:
        _tensors.save_batches("reference.npz", _tensors.load_batches(given.reference))


def _parse(path: Path) -> Any:
    """The model without its external data."""
    import onnx
    from google.protobuf.message import DecodeError

    with suppress(DecodeError):
        return onnx.ModelProto.FromString(path.read_bytes())
    return fail(f"{path.name} is not an ONNX model, or it is cut short")


def _copy_data(model: Any, path: Path, folder: Path) -> None:
    """Copy the external data of the model at `path`."""
    for location in sorted(set(_external_files(model))):
        if Path(location).is_absolute() or ".." in Path(location).parts:
            fail(f"{path} keeps data in {location}, which is outside its folder")
        source, target = path.parent / location, folder / location
        if not source.is_file():
            fail(f"{path} keeps data in {location}, which is not beside it")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(str(source), str(target))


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


if __name__ == "__main__":
    main()
