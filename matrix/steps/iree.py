"""Compile `model.onnx` with IREE into `model.vmfb`, which the step `iree-run` executes."""

import importlib.util
import json
import shlex
import sys
from pathlib import Path
from typing import Any

from ._children import call
from ._iree import BACKEND, COMPILER, release
from ._step import Option, Package, Step, need, options, output, record_size, skip, timed

STEP = Step(
    packages=[Package(COMPILER), Package(["onnx"])],
    options={"backend": BACKEND, "flags": Option(str, ""), "opset": Option(int)},
)
IMPORTER = "iree.compiler.tools.import_onnx"


def main() -> None:
    from iree.compiler.tools.binaries import find_tool
    from onnx.version_converter import convert_version

    from ._onnx_graph import load_with_inputs, save

    settings = options()
    if importlib.util.find_spec(IMPORTER) is None:
        skip("this release of IREE has no ONNX importer")
    model, batches = load_with_inputs(need("model.onnx"))
    module = output("model.vmfb")
    # The binary itself: the script of the same name turns a crash into an exit code.
    compiler = [find_tool("iree-compile"), "--iree-hal-target-backends=" + settings.backend]
    if any(_type(value) == "DOUBLE" for value in [*model.graph.input, *model.graph.output]):
        # By default IREE narrows the computation but not the interface, and reads garbage.
        compiler.append("--iree-input-demote-f64-to-f32=false")
    # A copy, since the importer writes beside its input. Diagnostics quote this folder's name.
    folder = Path("_iree")
    folder.mkdir(exist_ok=True)
    source, imported = folder / "model.onnx", folder / "model.mlir"
    if settings.opset is not None:
        model = convert_version(model, settings.opset)
    save(model, source)
    with timed("import_seconds"):
        call([sys.executable, "-m", IMPORTER, source, "-o", imported])
    with timed("compile_seconds"):
        call([*compiler, *shlex.split(settings.flags), imported, "-o", module])
    record_size(module)
    interface = {
        "backend": settings.backend,
        "compiler": release(COMPILER),
        "inputs": list(batches[0]),
        "outputs": [value.name for value in model.graph.output],
        "unsigned": [value.name for value in model.graph.output if "UINT" in _type(value)],
    }
    output("model.vmfb.json").write_text(json.dumps(interface))


def _type(value: Any) -> str:
    import onnx

    return str(onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type))


if __name__ == "__main__":
    main()
