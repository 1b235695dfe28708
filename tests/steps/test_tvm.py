import shutil
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow

JOB = """
[axes]
python = ["3.11"]
apache-tvm = ["0.27.0.post1"]

[[stages]]
name = "model"
uses = "onnx"
with = { model = "model.py" }

[[stages]]
name = "compile"
uses = "tvm"
"""

TFLITE_JOB = """
[axes]
python = ["3.11"]
tensorflow = { package = "tensorflow-cpu", versions = ["2.15.1"] }
apache-tvm = ["0.27.0.post1"]
precision = { values = ["float", "int8"] }

[[stages]]
name = "export"
uses = "keras"
with = { model = "cnn.py" }

[[stages]]
name = "convert"
uses = "tflite"
with = { precision = "{precision}" }

[[stages]]
name = "compile"
uses = "tvm"
"""


def write_job(folder, graph, inputs, reference):
    (folder / "job.toml").write_text(JOB)
    text = '<ir_version: 8, opset_import: ["" : 18]>' + graph
    (folder / "model.py").write_text(
        f"import onnx.parser\nmodel = onnx.parser.parse_model({text!r})"
    )
    np.savez(folder / "in.npz", **inputs)
    np.savez(folder / "out.npz", **reference)
    return "run", "job.toml", "--no-bisect", "--inputs", "in.npz", "--reference", "out.npz"


def test_a_model_with_an_open_batch_and_two_outputs_is_compiled_and_measured(real, tmp_path):
    graph = """two (float[N, 2] a, float[N, 2] b) => (float[N, 2] less, int64[2] shape) {
        less = Sub(a, b)
        shape = Shape(a)
    }"""
    a = np.arange(6.0).reshape(3, 2)
    command = write_job(tmp_path, graph, {"b": 3 * a, "a": a}, {"shape": [3, 2], "less": -2 * a})
    [cell] = real(*command).cells
    assert cell["status"] == "pass"
    assert cell["metrics"]["compile.max_error"] == 0
    for metric in ("compile_seconds", "size_bytes", "latency_ms"):
        assert cell["metrics"][f"compile.{metric}"] > 0


def test_a_release_that_computes_nan_without_complaint_is_a_mismatch(real, tmp_path):
    graph = """pool (float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) {
        y = LpPool <p = 3, kernel_shape = [2, 2]> (x)
    }"""
    x, y = -np.ones((1, 1, 2, 2)), np.full((1, 1, 1, 1), np.cbrt(4))
    command = write_job(tmp_path, graph, {"x": x}, {"y": y})
    result = real(*command, "--axis", "apache-tvm=0.25.0,0.27.0.post1")
    old = result.cell(**{"apache-tvm": "0.25.0"})
    assert old["status"] == "mismatch"
    assert "NaN" in old["message"]
    assert result.cell(**{"apache-tvm": "0.27.0.post1"})["status"] == "pass"


def test_a_front_end_that_the_build_lacks_is_skipped_and_not_blamed(real, tmp_path):
    graph = "negate (float[1] x) => (float[1] y) { y = Neg(x) }"
    command = write_job(tmp_path, graph, {"x": [1.0]}, {"y": [-1.0]})
    [cell] = real(*command, "--set", "compile.frontend=relay").cells
    assert cell["status"] == "skip"


def test_float_and_int8_tflite_models_agree_with_keras(real, tmp_path):
    shutil.copy(Path(__file__).parents[2] / "jobs/models/cnn.py", tmp_path)
    (tmp_path / "job.toml").write_text(TFLITE_JOB)
    result = real("run", "job.toml", "--no-bisect")
    assert [cell["status"] for cell in result.cells] == ["pass", "pass"]
    assert result.cell(precision="float")["metrics"]["compile.max_error"] < 1e-5
    assert 1e-5 < result.cell(precision="int8")["metrics"]["compile.max_error"] < 0.02
