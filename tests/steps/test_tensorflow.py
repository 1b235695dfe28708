import subprocess
import sys

import numpy as np
import pytest
import uv

pytestmark = pytest.mark.slow

JOB = """
[axes]
python = ["3.11"]
tensorflow = { package = "tensorflow-cpu", versions = ["2.15.1"] }
tf2onnx = ["1.16.1"]
route = { values = ["saved_model", "from_keras"] }
onnxruntime = ["1.20.1"]

[[stages]]
name = "export"
uses = "keras"
with = { model = "model.py" }

[[stages]]
name = "convert"
uses = "tf2onnx"
with = { route = "{route}" }

[[stages]]
name = "infer"
uses = "onnxruntime"
"""

TFLITE = """
[[stages]]
name = "quantise"
uses = "tflite"
needs = ["export"]
with = { precision = "int8" }

[[stages]]
name = "interpret"
uses = "tflite-run"
"""

# Inputs and outputs of equal shapes, out of alphabetical order: any that are swapped mismatch.
BRANCHED = """
from tensorflow import keras

left, right = keras.Input((4,), name="Z"), keras.Input((4,), name="a")
words = keras.Input((None,), dtype="int32", name="words")
meaning = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(5, 2)(words))
joined = keras.layers.Concatenate()([left, keras.layers.Dense(4)(right), meaning])
model = keras.Model([left, right, words], [keras.layers.Dense(2, name=n)(joined) for n in "yxw"])
"""

UNEXPORTABLE = """
from tensorflow import keras

def build():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    model._trackable_children = lambda *args, **kwargs: {}["planted fault"]
    return model
"""

TWO_SIGNATURES = """
import tensorflow as tf

module = tf.Module()
spec = [tf.TensorSpec([None, 3], name="x")]
module.double = tf.function(lambda x: {"y": 2 * x}, input_signature=spec)
module.square = tf.function(lambda x: {"y": x * x}, input_signature=spec)
tf.saved_model.save(module, "mine", {"double": module.double, "square": module.square})
"""


def run(real, folder, model, *flags, job=JOB):
    (folder / "job.toml").write_text(job)
    (folder / "model.py").write_text(model)
    return real("run", "job.toml", "--no-bisect", *flags)


@pytest.mark.parametrize(
    ("tensorflow", "routes"), [("2.15.1", "saved_model,from_keras"), ("2.17.1", "saved_model")]
)
def test_several_inputs_and_outputs_keep_their_places_on_every_route(
    real, tmp_path, tensorflow, routes
):
    axes = ["--axis", f"tensorflow={tensorflow}", "--param", f"route={routes}"]
    result = run(real, tmp_path, BRANCHED, *axes, job=JOB + TFLITE)
    assert {cell["target"] for cell in result.cells} == {"infer", "interpret"}
    for cell in result.cells:
        assert cell["status"] == "pass", cell
        assert cell["metrics"][f"{cell['target']}.max_error"] < 0.05


def test_a_format_that_cannot_be_written_fails_only_the_route_that_needs_it(real, tmp_path):
    result = run(real, tmp_path, UNEXPORTABLE)
    assert result.cell(route="from_keras")["status"] == "pass"
    assert "planted fault" in result.cell(route="saved_model")["message"]


def test_the_chosen_signature_of_a_saved_model_is_the_one_converted(real, tmp_path):
    tensorflow = ["--with", "tensorflow-cpu>=2.15.1", "--resolution", "lowest-direct"]
    command = [uv.find_uv_bin(), "run", "--no-project", "--python", sys.executable, *tensorflow]
    subprocess.run([*command, "python", "-c", TWO_SIGNATURES], cwd=tmp_path, check=True)
    np.savez(tmp_path / "in.npz", x=[[3.0, 4.0, 5.0]])
    np.savez(tmp_path / "out.npz", y=[[9.0, 16.0, 25.0]])
    choice = ["--set", "export.model=mine", "--set", "export.signature=square"]
    result = run(real, tmp_path, "", *choice, "--inputs", "in.npz", "--reference", "out.npz")
    assert result.cell(route="saved_model")["status"] == "pass"
    assert result.cell(route="from_keras")["status"] == "skip"


def test_an_invalid_model_fails_although_tf2onnx_exits_0(real):
    result = real("run", "tf2onnx-opset11", "--no-bisect", "--axis", "tf2onnx=1.5.3")
    assert result.cell(opset="10")["status"] == "pass"
    assert "has input size 2 not in range" in result.cell(opset="11")["message"]


def test_keras_3_0_which_opens_models_for_writing_fails_only_as_it_does_for_its_users(real):
    narrow = ["--param", "route=from_keras", "--param", "opset=13", "--axis", "onnxruntime=1.20.1"]
    result = real("run", "tf-onnx", "--axis", "tensorflow=2.16.1", *narrow)
    assert "output_names" in result.cell()["signature"]
