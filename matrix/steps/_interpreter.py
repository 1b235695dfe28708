"""Runs a .tflite model in whichever TFLite interpreter the environment holds."""

import importlib
import importlib.util
import inspect
import json
from pathlib import Path
from typing import Any, Dict, List, Mapping, Sequence

from . import _flatbuffer
from ._flatbuffer import Port
from ._step import QUANTISATION, find, output, threads, timed


def runtime() -> Any:
    """The module with `Interpreter` and `load_delegate`."""
    for package in ("ai_edge_litert", "tflite_runtime"):
        if importlib.util.find_spec(package):
            return importlib.import_module(package + ".interpreter")
    return importlib.import_module("tensorflow.lite.python.interpreter")


def run(path: Path, delegates: Sequence[Any] = ()) -> None:
    """Run the model on the inputs, record its latency and write its outputs."""
    from . import _tensors

    model = _flatbuffer.read(path)
    calls = calls_of(model.inputs)
    interpreter = _load(path, model.inputs, calls[0][0], delegates)
    shapes = _shapes(calls[0][0])

    def infer(feed: Mapping[str, Any]) -> List[Any]:
        nonlocal shapes
        if _shapes(feed) != shapes:
            shapes = _shapes(feed)
            _resize(interpreter, model.inputs, feed)
        for port in model.inputs:
            interpreter.set_tensor(port.tensor, feed[port.name])
        interpreter.invoke()
        return [interpreter.get_tensor(port.tensor) for port in model.outputs]

    def infer_all() -> List[List[List[Any]]]:
        return [list(map(infer, feeds)) for feeds in calls]

    results = infer_all()
    _tensors.record_latency(infer_all, len(calls))
    save_outputs(model, results)


def calls_of(ports: Sequence[Port]) -> List[List[Dict[str, Any]]]:
    """For each batch of the inputs, what to feed the model in each of its calls."""
    from . import _tensors

    return [
        batches(ports, {port.name: quantise(port, given[port.name]) for port in ports})
        for given in _tensors.input_batches([port.name for port in ports])
    ]


def quantise(port: Port, tensor: Any) -> Any:
    """The tensor in the port's type. Integers are taken to be quantised already."""
    import numpy as np

    if port.dtype == "string":
        return tensor
    if _is_quantised(port) and tensor.dtype.kind == "f":
        limits = np.iinfo(port.dtype)
        tensor = np.clip(np.round(tensor / port.scale) + port.zero_point, limits.min, limits.max)
    return np.asarray(tensor, port.dtype)


def dequantise(port: Port, tensor: Any) -> Any:
    """The real numbers that a port's tensor stands for."""
    is_quantised = _is_quantised(port)
    return (tensor.astype("float32") - port.zero_point) * port.scale if is_quantised else tensor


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
        settings["num_threads"] = threads()
    with timed("compile_seconds"):
        interpreter = interpreter_class(model_path=str(path), **settings)
        _resize(interpreter, ports, feed)
    return interpreter


def _resize(interpreter: Any, ports: Sequence[Port], feed: Mapping[str, Any]) -> None:
    for port, details in zip(ports, interpreter.get_input_details()):
        shape = list(feed[port.name].shape)
        if list(details["shape"]) != shape:
            interpreter.resize_tensor_input(port.tensor, shape)
    interpreter.allocate_tensors()


def _shapes(feed: Mapping[str, Any]) -> List[Any]:
    return [tensor.shape for tensor in feed.values()]


def save_outputs(model: _flatbuffer.Model, results: Sequence[Sequence[Sequence[Any]]]) -> None:
    """Write the outputs of each call of each batch, and the size of a quantised one's step.

    They are dequantised, unless the reference holds only integers.
    """
    import numpy as np

    from . import _tensors

    reference = find("reference.npz")
    expected = _tensors.load(reference).values() if reference else None
    raw = expected is not None and all(x.dtype.kind != "f" for x in expected)
    written: List[Dict[str, Any]] = [{} for _ in results]
    steps = {}
    for outputs, calls in zip(written, results):
        for port, parts in zip(model.outputs, zip(*calls)):
            result = parts[0] if len(parts) == 1 else np.concatenate(np.atleast_1d(*parts))
            outputs[port.name] = result = result if raw else dequantise(port, result)
            if _is_quantised(port) or result.dtype.kind == "f":
                steps[port.name] = (1.0 if raw else port.scale) if _is_quantised(port) else 0.0
    _tensors.save_batches("outputs.npz", written)
    if model.quantised:
        output(QUANTISATION).write_text(json.dumps(steps))


def _is_quantised(port: Port) -> bool:
    return port.scale > 0 and "int" in port.dtype
