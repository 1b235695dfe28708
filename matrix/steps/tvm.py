"""Compile `model.onnx` or `model.tflite` with TVM, run it, and write its outputs."""

import importlib.util
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any, Callable, Dict, List, NamedTuple, Sequence

from . import _cuda, _flatbuffer, _interpreter
from ._step import (
    INFERENCE,
    Option,
    Package,
    Step,
    mismatch,
    need,
    options,
    output,
    record_size,
    skip,
    threads,
    timed,
    unplaceable,
)

CUDA_BUILDS = [f"-cu{version}" for version in (100, 101, 102, 110, 111, 113, 116, 118, 121)]
TVM = Package(
    [
        name + build
        for name in ("apache-tvm", "tvm", "tlcpack", "tlcpack-nightly", "mlc-ai", "mlc-ai-nightly")
        for build in ("", "-cpu", *CUDA_BUILDS)
    ]
)
# Named, because a vendor's build of LLVM may default to the vendor's own processor.
HOST = {"kind": "llvm", "mtriple": "x86_64-linux-gnu"}
TARGETS = {"llvm": HOST, "cuda": {"kind": "cuda", "host": HOST}}
STEP = Step(
    packages=[
        TVM,
        Package(["onnx"]),
        Package(["tflite"]),
        Package(["apache-tvm-ffi"], optional=True),
    ],
    options={
        "target": Option(str, "llvm", choices=list(TARGETS)),
        "frontend": Option(str, "auto", choices=["auto", "relax", "relay"]),
        **INFERENCE,
    },
    chooser="target",
    images={"cuda": "cuda"},
    devices={"cuda": {"gpu": 1}},
)


class TvmInput(NamedTuple):
    """A model in a format that TVM imports, with its inputs."""

    format: str
    graph: Any
    calls: List[List[Dict[str, Any]]]
    """For each batch, the inputs of each call, under the graph's own names and in its order."""
    output_count: int
    save: Callable[[List[List[List[Any]]]], None]
    """Writes the outputs of each call of each batch."""


class Compiled(NamedTuple):
    """A compiled model, and a function that calls it once."""

    library: Any
    infer: Callable[[Dict[str, Any]], List[Any]]


def main() -> None:
    settings = options()
    if settings.target == "cuda":
        _cuda.require_gpu()
        _cuda.require_toolkit()

    os.environ["TVM_NUM_THREADS"] = str(threads())

    import tvm

    from . import _tensors

    if not tvm.runtime.enabled("llvm"):
        skip("this build of TVM has no LLVM")
    device = tvm.cpu() if settings.target == "llvm" else tvm.device("cuda")
    if not device.exist:
        _cuda.require_libraries(Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so")
        unplaceable(
            "this build of TVM cannot use the GPU: it was built without CUDA, or for another"
        )
    path = need("model.onnx", "model.tflite")
    model = _read_onnx(path) if path.suffix == ".onnx" else _read_tflite(path)
    build = _relax if _frontend(settings.frontend, model.format) == "relax" else _relay
    compiled = build(model, tvm.target.Target(TARGETS[settings.target]), device)
    _export(compiled.library)

    def infer() -> List[List[List[Any]]]:
        return [list(map(compiled.infer, feeds)) for feeds in model.calls]

    results = infer()
    if len(results[0][0]) != model.output_count:
        mismatch(f"{len(results[0][0])} outputs, but the model declares {model.output_count}")
    _tensors.record_latency(infer, len(model.calls))
    model.save(results)


def _read_onnx(path: Path) -> TvmInput:
    from . import _tensors
    from ._onnx_graph import load_with_inputs

    graph, batches = load_with_inputs(path)
    names = [value.name for value in graph.graph.output]

    def save(results: List[List[List[Any]]]) -> None:
        _tensors.save_batches("outputs.npz", [dict(zip(names, calls[0])) for calls in results])

    return TvmInput("onnx", graph, [[batch] for batch in batches], len(names), save)


def _read_tflite(path: Path) -> TvmInput:
    import tflite

    from . import _tensors

    interface = _flatbuffer.read(path)
    ports = interface.inputs
    graph = getattr(tflite.Model, "Model", tflite.Model).GetRootAsModel(path.read_bytes(), 0)
    # TVM knows an input by its tensor's name, not by the signature's.
    names = [graph.Subgraphs(0).Tensors(port.tensor).Name().decode() for port in ports]
    calls = [
        [dict(zip(names, feed.values())) for feed in feeds]
        for feeds in _interpreter.calls_of(ports)
    ]
    _tensors.require_one_shape([feeds[0] for feeds in calls])
    save = partial(_interpreter.save_outputs, interface)
    return TvmInput("tflite", graph, calls, len(interface.outputs), save)


def _frontend(wanted: str, format: str) -> str:
    candidates = ["relax", "relay"] if wanted == "auto" else [wanted]
    for name in candidates:
        # Looked for on disk: a front end that is there but cannot be imported is TVM's failure.
        spec = importlib.util.find_spec("tvm")
        for folder in (spec and spec.submodule_search_locations) or []:
            path = Path(folder, name, "frontend", format)
            if path.is_dir() or path.with_suffix(".py").exists():
                print(f"Front end: {name}, from {format}", flush=True)
                return name
    return skip(f"this build of TVM has no {format} front end for {' or '.join(candidates)}")


def _import(frontend: str, model: TvmInput) -> Any:
    module = importlib.import_module(f"tvm.{frontend}.frontend.{model.format}")
    shapes = {name: list(tensor.shape) for name, tensor in model.calls[0][0].items()}
    with timed("import_seconds"):
        return getattr(module, "from_" + model.format)(model.graph, shapes)


def _relax(model: TvmInput, target: Any, device: Any) -> Compiled:
    import tvm
    from tvm import relax

    module = _import("relax", model)
    # The generic pipeline leaves GPU kernels without threads, and not every release avoids it.
    on_gpu = "gpu" in target.keys and hasattr(relax, "get_default_pipeline")
    pipeline = {"relax_pipeline": relax.get_default_pipeline(target)} if on_gpu else {}
    with timed("compile_seconds"):
        if hasattr(tvm, "compile"):
            executable = tvm.compile(module, target, **pipeline)
        else:
            # Early Relax leaves it to the caller to put batch normalisation in inference mode.
            module = relax.transform.DecomposeOpsForInference()(module)
            executable = relax.build(module, target, **pipeline)
    function = relax.VirtualMachine(executable, device)["main"]
    to_device = getattr(tvm.runtime, "tensor", None) or tvm.nd.array

    def infer(feed: Dict[str, Any]) -> List[Any]:
        return _to_numpy(function(*(to_device(tensor, device) for tensor in feed.values())))

    return Compiled(executable, infer)


def _relay(model: TvmInput, target: Any, device: Any) -> Compiled:
    import tvm
    from tvm import relay

    try:
        from tvm.contrib.graph_executor import GraphModule
    except ImportError:
        from tvm.contrib.graph_runtime import GraphModule

    module, weights = _import("relay", model)
    with timed("compile_seconds"), tvm.transform.PassContext(opt_level=3):
        library = relay.build(module, target=target, params=weights)
    executor = GraphModule(library["default"](device))

    def infer(feed: Dict[str, Any]) -> List[Any]:
        for name, tensor in feed.items():
            executor.set_input(name, tensor)
        executor.run()
        return _to_numpy([executor.get_output(n) for n in range(executor.get_num_outputs())])

    return Compiled(library, infer)


def _export(library: Any) -> None:
    """Hand on the object files, weights included. Linking them would need a C compiler."""

    def keep(folder: str, objects: Sequence[str], **_: Any) -> None:
        Path(folder).mkdir()
        for path in objects:
            shutil.copy(path, folder)

    library.export_library(str(output("model.tvm")), fcompile=keep)
    record_size(output("model.tvm"))


def _to_numpy(result: Any) -> List[Any]:
    """The arrays of one output or of several. Copying them waits for the device."""
    import numpy as np

    for method in ("numpy", "asnumpy"):
        if hasattr(result, method):
            return [getattr(result, method)()]
    if np.isscalar(result):
        return [np.array(result)]
    # Relax gives the result of ONNX's Shape as a tuple of integers.
    if type(result).__name__ in ("Shape", "ShapeTuple"):
        return [np.array(list(result), np.int64)]
    return [array for part in result for array in _to_numpy(part)]


if __name__ == "__main__":
    with _cuda.sparing_the_release():
        main()
