import numpy as np
import pytest

JOB = """
[axes]
python = ["3.11"]
onnx = ["1.16.2"]
onnxruntime = ["1.18.1", "1.20.1"]

[[stages]]
name = "export"
uses = "onnx"
with = { model = "model.py" }

[[stages]]
name = "infer"
uses = "onnxruntime"
"""

MODEL = """
import numpy as np
from onnx import TensorProto, helper, numpy_helper

def build():
    graph = helper.make_graph(
        [helper.make_node("Mul", ["x", "two"], ["y"])],
        "double",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 3])],
        [numpy_helper.from_array(np.full(3, 2, np.float32), "two")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
"""


def run(real, folder, *flags, model=MODEL, job=JOB):
    (folder / "job.toml").write_text(job)
    (folder / "model.py").write_text(model)
    return real("run", "job.toml", "--no-bisect", *flags)


@pytest.mark.slow
def test_a_model_without_a_reference_is_compared_with_the_oldest_runtime(real, tmp_path):
    result = run(real, tmp_path)
    assert [cell["status"] for cell in result.cells] == ["pass", "pass"]
    metrics = result.cell(onnxruntime="1.20.1")["metrics"]
    assert metrics["infer.max_error"] == 0
    assert metrics["infer.latency_ms"] > 0
    assert "onnxruntime=1.18.1 ran without error" in result.notes[0]
    assert "The other cells were compared with them" in result.notes[0]


def test_the_users_reference_decides_within_the_users_tolerance(real, tmp_path):
    inputs = np.arange(6.0).reshape(2, 3)
    np.savez(tmp_path / "in.npz", inputs)
    np.savez(tmp_path / "out.npz", 2 * inputs + 0.25)
    data = ["--inputs", "in.npz", "--reference", "out.npz"]
    strict = run(real, tmp_path, *data).cell(onnxruntime="1.20.1")
    assert (strict["status"], strict["metrics"]["infer.max_error"]) == ("mismatch", 0.25)
    lenient = run(real, tmp_path, *data, "--atol", "0.3").cell(onnxruntime="1.20.1")
    assert lenient["status"] == "pass"


@pytest.mark.slow
def test_external_data_reaches_the_runtime_and_onnx_itself(real, tmp_path):
    save = """
import os, onnx
onnx.save(build(), "big.onnx", save_as_external_data=True, location="big.data", size_threshold=0)
assert os.path.getsize("big.data") == 12
del build
model = onnx.load("big.onnx", load_external_data=False)
"""
    (tmp_path / "load.py").write_text(
        'import onnx, os; onnx.load(os.environ["MATRIX_IN"] + "/export/model.onnx")'
    )
    # This release refuses external data that is a hard link, as inputs otherwise are.
    load = '[[stages]]\nname = "load"\nrun = "python load.py"\npackages = ["onnx==1.24.0"]'
    result = run(real, tmp_path, model=MODEL + save, job=JOB + load)
    assert [cell["status"] for cell in result.cells] == ["pass", "pass"]


def test_a_provider_that_the_build_lacks_does_not_pass_on_the_cpu(real, tmp_path):
    cell = run(real, tmp_path, "--set", "infer.provider=openvino").cell(onnxruntime="1.20.1")
    assert cell["status"] == "unplaceable"
    assert "no provider openvino" in cell["message"]


def test_a_provider_that_starts_but_runs_no_node_has_not_passed(real, tmp_path):
    # Every CPU build has Azure's provider, which takes no ordinary operator.
    flags = ("--set", "infer.provider=azure", "--axis", "onnxruntime=1.20.1")
    [cell] = run(real, tmp_path, *flags).cells
    assert cell["status"] == "fail"
    assert "every node on the CPU" in cell["message"]
    assert cell["metrics"]["infer.nodes_on_cpu"] == 1


def test_a_file_that_builds_no_model_is_told_what_to_define(real, tmp_path):
    cell = run(real, tmp_path, model="answer = 42").cell(onnxruntime="1.20.1")
    assert (cell["status"], cell["stage"]) == ("fail", "export")
    assert "must define `build()`" in cell["message"]


def test_a_file_that_is_no_model_is_called_so(real, tmp_path):
    pointer = "model = b'version https://git-lfs.github.com/spec/v1'"
    cell = run(real, tmp_path, model=pointer).cell(onnxruntime="1.20.1")
    assert "model.onnx is not an ONNX model" in cell["message"]
