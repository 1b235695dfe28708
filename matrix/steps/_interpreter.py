"""Runs a .tflite model in whichever TFLite interpreter the environment holds."""

import importlib
import importlib.util
import inspect
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Dict, List, Mapping, Sequence

from . import _flatbuffer
from ._flatbuffer import Port
from ._step import TOLERANCE, Option, timed

OPTIONS = {"rtol": TOLERANCE["rtol"], "atol": Option(float)}
"""The default of `atol` depends on whether the model is quantised."""

QUANTISED_SHARE = 0.05
QUANTISED_STEPS = 2


def runtime() -> Any:
    """Something with `Interpreter` and `load_delegate`."""
    for package in ("ai_edge_litert", "tflite_runtime"):
        if importlib.util.find_spec(package):
            return importlib.import_module(package + ".interpreter")
    return importlib.import_module("tensorflow.lite.python.interpreter")


def run(path: Path, tolerance: SimpleNamespace, delegates: Sequence[Any] = ()) -> None:
    """Run the model on the inputs, record its latency and compare its outputs."""
    from . import _tensors

    model = _flatbuffer.read(path)
    given = _tensors.inputs([port.name for port in model.inputs])
    feeds = batches(model.inputs, {p.name: quantise(p, given[p.name]) for p in model.inputs})
    interpreter = _load(path, model.inputs, feeds[0], delegates)

    def infer() -> List[List[Any]]:
        results = []
        for feed in feeds:
            for port in model.inputs:
                interpreter.set_tensor(port.tensor, feed[port.name])
            interpreter.invoke()
            results.append([interpreter.get_tensor(port.tensor) for port in model.outputs])
        return results

    results = infer()
    _tensors.record_latency(infer)
    compare(model, [joined(parts) for parts in zip(*results)], tolerance)


def quantise(port: Port, tensor: Any) -> Any:
    """The tensor in the port's type. Integers are taken to be quantised already."""
    import numpy as np

    if port.dtype == "string":
        return tensor
    if _is_quantised(port) and tensor.dtype.kind == "f":
        limits = np.iinfo(port.dtype)
        tensor = np.clip(np.round(tensor / port.scale) + port.zero_point, limits.min, limits.max)
    return np.asarray(tensor, port.dtype)


def batches(ports: Sequence[Port], feed: Mapping[str, Any]) -> List[Dict[str, Any]]:
    """The feed, cut into rows if the converter fixed the model's batch at 1."""
    sizes = {feed[port.name].shape[:1] for port in ports}
    if len(sizes) == 1 and sizes != {()} and all(port.shape[:1] == [1] for port in ports):
        rows = range(sizes.pop()[0])
        return [{name: x[row : row + 1] for name, x in feed.items()} for row in rows]
    return [dict(feed)]


def _load(
    path: Path, ports: Sequence[Port], feed: Mapping[str, Any], delegates: Sequence[Any]
) -> Any:
    interpreter_class = runtime().Interpreter
    settings: Dict[str, Any] = {"experimental_delegates": list(delegates)} if delegates else {}
    if "num_threads" in inspect.signature(interpreter_class).parameters:
        settings["num_threads"] = int(os.environ.get("OMP_NUM_THREADS", "1"))
    with timed("compile_seconds"):
        interpreter = interpreter_class(model_path=str(path), **settings)
        for port, details in zip(ports, interpreter.get_input_details()):
            shape = list(feed[port.name].shape)
            if list(details["shape"]) != shape:
                interpreter.resize_tensor_input(port.tensor, shape)
        interpreter.allocate_tensors()
    return interpreter


def joined(parts: Sequence[Any]) -> Any:
    import numpy as np

    return parts[0] if len(parts) == 1 else np.concatenate([np.atleast_1d(x) for x in parts])


def compare(model: _flatbuffer.Model, results: Sequence[Any], tolerance: SimpleNamespace) -> None:
    import numpy as np

    from . import _tensors

    expected = _tensors.reference()
    raw = expected is not None and all(x.dtype.kind != "f" for x in expected.values())
    outputs, atols = {}, {}
    for port, result in zip(model.outputs, results):
        step = 0.0
        if _is_quantised(port):
            step = 1.0 if raw else port.scale
            result = result if raw else (result.astype(np.float32) - port.zero_point) * port.scale
        outputs[port.name] = result
        if model.quantised and tolerance.atol is None and (step or result.dtype.kind == "f"):
            peak = np.abs(result[np.isfinite(result)] * 1.0).max(initial=0)
            atols[port.name] = max(QUANTISED_SHARE * float(peak), QUANTISED_STEPS * step)
    atol = TOLERANCE["atol"].default if tolerance.atol is None else tolerance.atol
    _tensors.compare(outputs, SimpleNamespace(rtol=tolerance.rtol, atol=atol), atols)


def _is_quantised(port: Port) -> bool:
    return port.scale > 0 and "int" in port.dtype
