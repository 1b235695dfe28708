"""Run an ONNX model in ONNX Runtime, and write its outputs."""

import inspect
import json
import os
from pathlib import Path
from typing import Any, Dict, Iterable, Optional, Tuple

from . import _cuda
from ._step import (
    INFERENCE,
    Option,
    Package,
    Step,
    fail,
    need,
    options,
    record,
    threads,
    timed,
    unplaceable,
)

CPU = "CPUExecutionProvider"
LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}

STEP = Step(
    packages=[
        Package(["onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino", "ort-nightly"]),
        Package(["numpy"]),
    ],
    options={
        "provider": Option(str, "cpu"),
        "optimization": Option(str, choices=list(LEVELS)),
        **INFERENCE,
    },
    chooser="provider",
    images={"cuda": "cuda", "tensorrt": "cuda"},
    devices={"cuda": {"gpu": 1}, "tensorrt": {"gpu": 1}},
)


def main() -> None:
    given = options()
    choice = STEP.choice(vars(given))
    if choice in STEP.devices:
        _cuda.require_gpu()
        # TensorFloat-32 keeps 10 bits, so every release would differ from a CPU's reference.
        os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")

    from . import _tensors

    provider = _provider(given.provider)
    _require_libraries(choice)
    with timed("compile_seconds"):
        session = open_session(provider, given.optimization, need("model.onnx"))
    feeds = _tensors.input_batches([x.name for x in session.get_inputs()])
    names = [x.name for x in session.get_outputs()]
    results = [as_tensors(zip(names, session.run(None, feed))) for feed in feeds]
    if provider != CPU:
        _check_placement(Path(session.end_profiling()), provider)
    _tensors.record_latency(lambda: [session.run(None, feed) for feed in feeds], len(feeds))
    _tensors.save_batches("outputs.npz", results)


def _provider(wanted: str) -> str:
    """The provider's full name: `cuda` is CUDAExecutionProvider."""
    import onnxruntime

    available = getattr(onnxruntime, "get_available_providers", lambda: [CPU])()
    spellings = (wanted.lower(), wanted.lower() + "executionprovider")
    matches = [name for name in available if name.lower() in spellings]
    if not matches:
        unplaceable(
            f"this build of ONNX Runtime has no provider {wanted}, only {', '.join(available)}. "
            "CUDA and TensorRT come with the package onnxruntime-gpu"
        )
    return str(matches[0])


def _require_libraries(choice: str) -> None:
    import onnxruntime

    # Old releases link against nothing: they open the libraries on import, and leave this note.
    if os.environ.get(f"ORT_{choice.upper()}_UNAVAILABLE"):
        unplaceable(f"ONNX Runtime did not find the libraries of its provider {choice}")
    binaries = Path(onnxruntime.__file__).with_name("capi")
    _cuda.require_libraries(binaries / f"libonnxruntime_providers_{choice}.so")


def open_session(provider: str, optimization: Optional[str], path: Path) -> Any:
    """Load a model on exactly this provider, in any release of ONNX Runtime."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.enable_profiling = provider != CPU
    if hasattr(settings, "intra_op_num_threads"):
        # Left alone, it starts a thread for each core of the host, whatever the stage was given.
        settings.intra_op_num_threads = threads()
    if optimization and hasattr(onnxruntime, "GraphOptimizationLevel"):
        levels = onnxruntime.GraphOptimizationLevel
        settings.graph_optimization_level = getattr(levels, LEVELS[optimization])
    model = str(path)
    parameters = inspect.signature(onnxruntime.InferenceSession).parameters
    if "providers" not in parameters:
        session = onnxruntime.InferenceSession(model, settings)
        if not hasattr(session, "set_providers"):
            return session
        session.set_providers([provider])
    else:
        # Left alone, it prints why the provider did not start, and goes on with the CPU.
        strict = {"enable_fallback": 0} if "kwargs" in parameters else {}
        session = onnxruntime.InferenceSession(model, settings, providers=[provider], **strict)
    if provider not in session.get_providers():
        fail(f"ONNX Runtime fell back from {provider} to {session.get_providers()[0]}")
    if hasattr(session, "disable_fallback"):
        session.disable_fallback()
    return session


def _check_placement(profile: Path, provider: str) -> None:
    """A provider that started may still have left every node to the CPU."""
    kernels = [
        event["args"]["provider"]
        for event in json.loads(profile.read_text())
        if event["name"].endswith("_kernel_time")
        and not event["args"]["op_name"].startswith("Memcpy")
    ]
    on_cpu = kernels.count(CPU)
    record(nodes_on_cpu=on_cpu, nodes_on_provider=len(kernels) - on_cpu)
    if kernels and on_cpu == len(kernels):
        fail(f"ONNX Runtime ran every node on the CPU, and none on {provider}")


def as_tensors(results: Iterable[Tuple[str, Any]]) -> Dict[str, Any]:
    """Sequences become a tensor for each member, and a classifier's maps one of probabilities."""
    tensors = {}
    for name, result in results:
        if not isinstance(result, list):
            tensors[name] = result
        elif result and isinstance(result[0], dict):
            tensors[name] = [[row[label] for label in sorted(row)] for row in result]
        else:
            tensors.update((f"{name}_{index}", member) for index, member in enumerate(result))
    return tensors


if __name__ == "__main__":
    with _cuda.sparing_the_release():
        main()
