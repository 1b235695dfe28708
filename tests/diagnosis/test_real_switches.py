"""Faults of real releases, and the switches that cure them."""

import pytest

PAD = """
<ir_version: 8, opset_import: ["" : 17]>
pool (float[1, 1, 4, 4] x) => (float[1, 1, 4, 4] y) <int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}> {
    padded = Pad (x, pads)
    y = AveragePool <kernel_shape = [3, 3], pads = [0, 0, 0, 0]> (padded)
}
"""
BATCH_NORM = """
<ir_version: 8, opset_import: ["" : 17]>
dense (float[2, 2, 2] x) => (float[2, 2, 2] y)
<float[2, 2] w = {1, 2, 3, 4}, float[2] one = {1, 1}, float[2] two = {2, 2},
 float[2] bias = {3, 3}, float[2] mean = {4, 4}> {
    product = MatMul (x, w)
    y = BatchNormalization (product, one, bias, mean, two)
}
"""
BUILD = "import onnx.parser\n\ndef build():\n    return onnx.parser.parse_model({text!r})\n"
CHECK = """
import numpy as np, onnxruntime
from onnx.reference import ReferenceEvaluator
from model import build

model = build()
shape = [d.dim_value for d in model.graph.input[0].type.tensor_type.shape.dim]
feed = {"x": -np.ones(shape, np.float32)}
session = onnxruntime.InferenceSession(model.SerializeToString())
assert np.allclose(session.run(None, feed), ReferenceEvaluator(model).run(None, feed), atol=1e-3)
"""
IN_A_CHILD = """
import subprocess, sys
code = "import sys; sys.path.insert(0, '.'); import check"
sys.exit(subprocess.call([sys.executable, "-I", "-c", code], env={}))
"""
FAULTS = {
    "Pad_Fusion": (PAD, "1.18.1", "1.19.0", "1.21.0"),
    "MatMul_BatchNormalization_Fusion": (BATCH_NORM, "1.16.3", "1.17.0", "1.21.0"),
}
TVM = """
import numpy as np, onnx.parser, tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

model = onnx.parser.parse_model('''
    <ir_version: 8, opset_import: ["" : 18]>
    twice (float[4] x) => (float[4] y) { y = Add (x, x) }
''')

@tvm.transform.module_pass(opt_level=0, name="Planted")
def planted(module, context):
    raise ValueError("this pass is broken")

with tvm.transform.PassContext(opt_level=2):
    machine = relax.VirtualMachine(tvm.compile(planted(from_onnx(model)), "llvm"), tvm.cpu())
assert machine["main"](tvm.runtime.tensor(np.ones(4, np.float32))).numpy().sum() == 8
"""
KERAS = """
import tensorflow as tf, tf2onnx

model = tf.keras.Sequential([tf.keras.layers.Input((3,)), tf.keras.layers.Dense(2)])
tf2onnx.convert.from_keras(model, input_signature=[tf.TensorSpec((1, 3))])
"""


def best_of(real, *arguments):
    found = real("workaround", *arguments)
    assert found.code == 0, found.stderr
    return found, found.workarounds[0]


def check_cure(real, rule):
    found, best = best_of(real, 1)
    assert best["switches"] == [
        {"tool": "onnxruntime", "name": "disabled_optimizers", "value": rule}
    ]
    assert f'InferenceSession(model, disabled_optimizers=["{rule}"])' in best["snippet"]
    assert best["fixed_in"] == FAULTS[rule][3] and best["time_ratio"] > 0
    assert found.workarounds[-1]["switches"][0]["value"] == "ORT_DISABLE_ALL"
    assert len(found.tried) > 50 and found.unconfirmed == []


@pytest.mark.parametrize(
    "rule", ["Pad_Fusion", pytest.param("MatMul_BatchNormalization_Fusion", marks=pytest.mark.slow)]
)
def test_one_rule_is_turned_off_in_an_isolated_child_of_an_unchanged_script(real, rule):
    text, good, bad, _ = FAULTS[rule]
    real.write("model.py", BUILD.format(text=text))
    real.write("check.py", CHECK)
    real.write("parent.py", IN_A_CHILD)
    ends = ("--good", f"onnxruntime=={good}", "--bad", f"onnxruntime=={bad}")
    flags = ("--python", "3.11", "--sandbox", "process", "--with", "onnx==1.15.0")
    found = real.plain("bisect", *ends, *flags, "--", "python", "parent.py")
    assert "matrix workaround 1" in found.stdout, found.stderr
    check_cure(real, rule)


@pytest.mark.slow
@pytest.mark.parametrize("rule", FAULTS)
def test_one_rule_is_turned_off_for_a_model(real, rule):
    text, good, bad, _ = FAULTS[rule]
    real.write("model.py", BUILD.format(text=text))
    real.write(
        "job.toml",
        f"""
        python = "3.11"
        axes.onnxruntime = ["{good}", "{bad}"]
        stages = [
            {{ name = "model", uses = "onnx", with = {{ model = "model.py" }} }},
            {{ name = "infer", uses = "onnxruntime" }},
        ]
        """,
    )
    assert real("run", "job.toml").boundaries == [("break", "onnxruntime", good, bad)]
    check_cure(real, rule)


def failing_cell(real, script, *packages):
    real.write("check.py", script)
    wanted = [word for package in packages for word in ("--with", package)]
    (cell,) = real("run", "--python", "3.11", *wanted, "--", "python", "check.py").swept
    assert cell["status"] == "fail"
    return cell["id"]


@pytest.mark.slow
def test_a_pass_of_tvm_is_skipped_inside_the_scripts_own_context(real):
    _, best = best_of(real, "--cell", failing_cell(real, TVM, "apache-tvm==0.27.0", "onnx"))
    assert best["switches"] == [{"tool": "tvm", "name": "skipped_passes", "value": "Planted"}]


@pytest.mark.slow
def test_legacy_keras_comes_with_the_package_that_it_needs(real):
    cell = failing_cell(real, KERAS, "tensorflow-cpu==2.16.2", "tf2onnx==1.16.1")
    _, best = best_of(real, "--cell", cell)
    assert best["switches"] == [{"tool": "env", "name": "TF_USE_LEGACY_KERAS", "value": "1"}]
    assert "tf-keras==2.16.*" in best["snippet"]
