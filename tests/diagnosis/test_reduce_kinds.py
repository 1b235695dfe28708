"""Reductions of a TFLite model, and of steps in a metric."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from uv import find_uv_bin

MODELS = Path(__file__).with_name("models")
LITERT = "ai-edge-litert==1.2.0"
REFUSES_TANH = """
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter("net.tflite")
interpreter.allocate_tensors()
assert interpreter.get_signature_list()
(details,) = interpreter.get_input_details()
kinds = [op["op_name"] for op in interpreter._get_ops_details()]
assert "TANH" not in kinds or details["shape"][0] < 16, "cannot map it"
"""
# The new side pays much for the If and a little for each other node, and always has an overhead.
COSTS = """
import json, os, onnx
kinds = [node.op_type for node in onnx.load("net.onnx").graph.node]
is_new = onnx.__version__ == "1.17.0"
extra = is_new * sum(50 if kind == "If" else 2 for kind in kinds)
with open(os.environ["MATRIX_METRICS"], "w") as file:
    json.dump({"cost": len(kinds) + extra, "fixed": 1 + is_new}, file)
"""


def write_model(folder, script, package):
    uv = [find_uv_bin(), "run", "--no-project", "--python", sys.executable, f"--with={package}"]
    subprocess.run([*uv, MODELS / script], cwd=folder, check=True)


@pytest.mark.slow
def test_a_tflite_model_is_cut_shortened_and_anonymized(real):
    write_model(real.folder, "buried_tanh.py", LITERT)
    real.write("check.py", REFUSES_TANH)
    flags = ("--sandbox", "process", "--python", "3.11", "--with", LITERT)
    (cell,) = real("run", *flags, "--", "python", "check.py").cells
    result = real("reduce", "--cell", cell["id"], "--anonymize", "--output", "small.tflite")
    assert (result.nodes_before, [node["operator"] for node in result.nodes]) == (40, ["TANH"])
    assert result.lengths == [{"before": 64, "after": 16}, {"before": 32, "after": 4}]
    (tensor,) = np.load(real.folder / "small.inputs.npz").values()
    assert (tensor.shape, tensor.dtype) == ((16, 4), np.int8)
    assert b"secret" not in b"".join((real.folder / name).read_bytes() for name in result.files)


@pytest.mark.slow
def test_a_step_in_a_metric_comes_down_to_the_node_with_most_of_it(real):
    write_model(real.folder, "nested.py", "onnx==1.24.0")
    real.write("check.py", COSTS)
    flags = ("--sandbox", "process", "--python", "3.11")
    ends = ("--good", "onnx==1.16.2", "--bad", "onnx==1.17.0")
    for metric in ("cost", "fixed"):
        found = real("bisect", *flags, *ends, "--metric", metric, "--", "python", "check.py")
        assert [finding["kind"] for finding in found.findings] == ["metric"], found.stderr
    result = real("reduce", 1)
    assert result.nodes == [{"operator": "If", "name": "secret If"}]
    assert (result.metric["before"], result.metric["after"], result.metric["ratio"]) == (1, 51, 51)
    assert real("reduce", 1).executed == 0
    assert "uses the reduced model" in real.plain("repro", 1, "--with-model").stderr
    needless = real.plain("reduce", 2)
    assert needless.code == 1 and "net.onnx is not the cause" in needless.stderr


@pytest.mark.slow
def test_a_real_slowdown_comes_down_to_the_max_of_float16(real):
    write_model(real.folder, "buried_max.py", "onnx==1.24.0")
    ends = ("--good", "onnxruntime==1.19.2", "--bad", "onnxruntime==1.32.0")
    found = real("bisect", "net.onnx", *ends, "--metric", "latency_ms")
    assert found.findings, found.stderr
    result = real("reduce", found.findings[0]["id"])
    assert result.nodes_before == 200 and len(result.nodes) <= 3
    assert {"operator": "Max", "name": "max_120"} in result.nodes
