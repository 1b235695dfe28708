"""Run an ONNX model in ONNX Runtime and compare its outputs with the reference."""

import inspect
import os
from typing import Any, Dict, Iterable, Tuple

from ._step import TOLERANCE, Option, Package, Step, fail, need, options, timed, unplaceable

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
        **TOLERANCE,
    },
    chooser="provider",
    images={"cuda": "cuda", "tensorrt": "cuda"},
    devices={"cuda": {"gpu": 1}, "tensorrt": {"gpu": 1}},
)


def main() -> None:
    given = options()

    import onnxruntime

    from . import _tensors

    provider = _provider(given.provider)
    settings = onnxruntime.SessionOptions()
    if hasattr(settings, "intra_op_num_threads"):
        # Left alone, it starts a thread for each core of the host, whatever the stage was given.
        settings.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "0"))
    if given.optimization and hasattr(onnxruntime, "GraphOptimizationLevel"):
        levels = onnxruntime.GraphOptimizationLevel
        settings.graph_optimization_level = getattr(levels, LEVELS[given.optimization])
    with timed("compile_seconds"):
        session = _session(settings, provider)
    feed = _tensors.inputs([x.name for x in session.get_inputs()])
    results = zip((x.name for x in session.get_outputs()), session.run(None, feed))
    _tensors.record_latency(lambda: session.run(None, feed))
    _tensors.compare(_as_tensors(results), given)


def _provider(wanted: str) -> str:
    """The provider's full name: `cuda` is CUDAExecutionProvider."""
    import onnxruntime

    available = getattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])()
    spellings = (wanted.lower(), wanted.lower() + "executionprovider")
    matches = [name for name in available if name.lower() in spellings]
    if not matches:
        unplaceable(
            f"this build of ONNX Runtime has no provider {wanted}, only {', '.join(available)}. "
            "CUDA and TensorRT come with the package onnxruntime-gpu"
        )
    return str(matches[0])


def _session(settings: Any, provider: str) -> Any:
    import onnxruntime

    model = str(need("model.onnx"))
    if "providers" not in inspect.signature(onnxruntime.InferenceSession).parameters:
        session = onnxruntime.InferenceSession(model, settings)
        if not hasattr(session, "set_providers"):
            return session
        session.set_providers([provider])
    else:
        if provider.startswith(("CUDA", "Tensorrt")) and hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()  # Finds CUDA's libraries in NVIDIA's wheels.
        session = onnxruntime.InferenceSession(model, settings, providers=[provider])
    if provider not in session.get_providers():
        fail(f"ONNX Runtime fell back from {provider} to {session.get_providers()[0]}")
    if hasattr(session, "disable_fallback"):
        session.disable_fallback()
    return session


def _as_tensors(results: Iterable[Tuple[str, Any]]) -> Dict[str, Any]:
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
    main()
