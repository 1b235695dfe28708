import numpy as np
import pytest

pytestmark = pytest.mark.slow

JOB = """
[axes]
python = ["3.11"]
iree-base-compiler = ["3.6.0"]
backend = { values = ["llvm-cpu"] }

[[stages]]
name = "model"
uses = "onnx"
with = { model = "model.py" }

[[stages]]
name = "compile"
uses = "iree"
with = { backend = "{backend}" }

[[stages]]
name = "infer"
uses = "iree-run"
with = { backend = "{backend}" }
"""

SUBTRACT = "less (float[N, 2] a, float[N, 2] b) => (float[N, 2] y) { y = Sub(a, b) }"
ROWS = np.arange(6.0).reshape(3, 2)


def write_job(folder, graph, inputs, reference):
    (folder / "job.toml").write_text(JOB)
    text = '<ir_version: 8, opset_import: ["" : 17]>' + graph
    (folder / "model.py").write_text(
        f"import onnx.parser\nmodel = onnx.parser.parse_model({text!r})"
    )
    np.savez(folder / "in.npz", **inputs)
    np.savez(folder / "out.npz", **reference)
    return "run", "job.toml", "--no-bisect", "--inputs", "in.npz", "--reference", "out.npz"


def test_old_and_new_releases_run_on_the_cpu_and_on_vulkan(real, tmp_path):
    command = write_job(tmp_path, SUBTRACT, {"b": 3 * ROWS, "a": ROWS}, {"y": -2 * ROWS})
    releases, backends = "iree-base-compiler=3.6.0,3.14.0", "backend=llvm-cpu,vulkan-spirv"
    result = real(*command, "--axis", releases, "--param", backends)
    assert [cell["status"] for cell in result.cells] == ["pass"] * 4
    for cell in result.cells:
        assert cell["metrics"]["infer.max_error"] == 0
        for metric in ("compile.compile_seconds", "compile.size_bytes", "infer.latency_ms"):
            assert cell["metrics"][metric] > 0


def test_unsigned_and_double_outputs_keep_their_values(real, tmp_path):
    graph = """twice (uint8[2] u, double[2] d) => (uint8[2] uu, double[2] dd) {
        uu = Add(u, u)
        dd = Add(d, d)
    }"""
    inputs, reference = {"u": [1, 100], "d": [1.0, 2.0]}, {"uu": [2, 200], "dd": [2.0, 4.0]}
    [cell] = real(*write_job(tmp_path, graph, inputs, reference)).cells
    assert cell["status"] == "pass"


def test_a_refusal_to_compile_is_reported_in_the_compilers_words(real, tmp_path):
    graph = """pool (float[1, 11, 56, 56] x) => (float[1, 11, 56, 56] y) {
        y = AveragePool <kernel_shape = [3, 3], strides = [1, 1], pads = [1, 1, 1, 1]> (x)
    }"""
    ones = np.ones((1, 11, 56, 56))
    command = write_job(tmp_path, graph, {"x": ones}, {"y": ones})
    [cell] = real(*command, "--param", "backend=vulkan-spirv").cells
    assert (cell["status"], cell["stage"]) == ("fail", "compile")
    assert "vector." in cell["message"]


def test_a_runtime_of_another_release_that_refuses_the_module_fails_only_on_request(real, tmp_path):
    command = write_job(tmp_path, SUBTRACT, {"a": ROWS, "b": ROWS}, {"y": 0 * ROWS})
    command += ("--axis", "iree-base-runtime=3.14.0")
    [cell] = real(*command).cells
    assert cell["status"] == "skip"
    [cell] = real(*command, "--set", "infer.unpaired=fail").cells
    assert (cell["status"], cell["stage"]) == ("fail", "infer")
    assert "bytecode version mismatch" in cell["message"]
