"""Run an ONNX model as a script's session did, or in a way that stands in for a good side."""

import json
from types import SimpleNamespace
from typing import Any, List

from .. import _tensors
from .._onnx_wire import OnnxGraph
from .._step import need
from ..instruments.names import SETTINGS
from ..onnxruntime import CPU, as_tensors, open_session
from ..reducing.tool import serve


def captured(_: SimpleNamespace) -> None:
    """In ONNX Runtime, with the settings that the recorder saw."""
    import onnxruntime

    settings = json.loads(need(SETTINGS).read_text())
    options = onnxruntime.SessionOptions()
    for name, value in settings["attributes"].items():
        if hasattr(options, name):
            setattr(options, name, type(getattr(options, name))(value))
    for key, value in settings["entries"].items():
        options.add_session_config_entry(key, value)
    arguments = settings["arguments"]
    # JSON has made lists of the pairs of a provider and its options.
    given = [tuple(p) if isinstance(p, list) else p for p in arguments.get("providers", ())]
    if hasattr(onnxruntime.InferenceSession, "_create_inference_session"):
        arguments["providers"] = given or [CPU]
    session = onnxruntime.InferenceSession(str(need("model.onnx")), options, **arguments)
    _run(session, [value.name for value in session.get_outputs()])


def unoptimised(_: SimpleNamespace) -> None:
    """In ONNX Runtime, on the CPU and with optimisation off."""
    session = open_session(CPU, "none", need("model.onnx"))
    _run(session, [value.name for value in session.get_outputs()])


def evaluator(_: SimpleNamespace) -> None:
    """In ONNX's reference evaluator."""
    import onnx
    from onnx.reference import ReferenceEvaluator

    runtime = ReferenceEvaluator(onnx.load(str(need("model.onnx"))))
    _run(runtime, runtime.output_names)


def _run(runtime: Any, outputs: List[str]) -> None:
    feeds = _tensors.input_batches(OnnxGraph(need("model.onnx").read_bytes()).inputs)
    results = [as_tensors(zip(outputs, runtime.run(None, feed))) for feed in feeds]
    _tensors.save_batches("outputs.npz", results)


if __name__ == "__main__":
    serve(captured, unoptimised, evaluator)
