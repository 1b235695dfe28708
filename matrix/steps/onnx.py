"""Start from an ONNX model: a file, or Python that builds one."""

import shutil
from pathlib import Path

from . import _source
from ._step import DATA, Option, Package, Step, options, output, record_size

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
    model = _onnx_graph.parse(target)
    _onnx_graph.copy_data(model, path, target.parent)
    record_size(target.parent)
    if given.check:
        onnx.checker.check_model(str(target))

    _tensors.save("inputs.npz", _onnx_graph.examples(model, given.inputs))
    if given.reference:
        _tensors.save("reference.npz", _tensors.load(given.reference))


if __name__ == "__main__":
    main()
