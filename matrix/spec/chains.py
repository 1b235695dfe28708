"""The usual chain for a model file, for `matrix run MODEL`."""

from pathlib import Path

from matrix.spec import steps
from matrix.spec.axes import EDGETPU_COMPILER
from matrix.spec.flags import Raw
from matrix.spec.job import find_axis

FIRST_STEPS = {
    **dict.fromkeys([".keras", ".h5", ".pb"], "keras"),
    ".onnx": "onnx",
    ".tflite": "tflite-model",
}


def is_model(path: Path) -> bool:
    return path.suffix.lower() in FIRST_STEPS or (path / "saved_model.pb").is_file()


def usual_chain(model: Path, axes: list[str]) -> Raw:
    """A job for the model, with a branch for each back end that one of these axes names."""
    first = FIRST_STEPS.get(model.suffix.lower(), "keras")
    stages: list[Raw] = [{"name": "export", "uses": first, "with": {"model": str(model)}}]
    if first == "keras":
        stages.append({"name": "convert", "uses": "tf2onnx"})
    source = [stages[-1]["name"]]
    stages.append(
        {"name": "infer", "uses": "tflite-run" if first == "tflite-model" else "onnxruntime"}
    )
    if _is_asked_for("tvm", axes):
        stages.append({"name": "tvm", "uses": "tvm", "needs": source})
    if _is_asked_for("iree", axes) or _is_asked_for("iree-run", axes):
        stages.append({"name": "iree", "uses": "iree", "needs": source})
        stages.append({"name": "iree-run", "uses": "iree-run"})
    if first == "tflite-model" and find_axis(EDGETPU_COMPILER, axes):
        stages.append({"name": "edgetpu", "uses": "edgetpu", "needs": source})
    return {"name": model.name, "stages": stages}


def _is_asked_for(step: str, axes: list[str]) -> bool:
    tool = steps.declaration(step).packages[0]
    return any(find_axis(name, axes) for name in tool.names)
