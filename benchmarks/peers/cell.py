"""One cell as a tox user would write it: export, convert, infer and compare, in one process."""

import runpy
import sys
import tempfile

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from tf2onnx import convert

opset = sys.argv[1]
model = runpy.run_path("cnn.py")["build"]()
image = np.random.RandomState(0).rand(1, 16, 16, 3).astype("float32")
with tempfile.TemporaryDirectory() as folder:
    tf.saved_model.save(model, folder)
    target = folder + "/model.onnx"
    sys.argv[1:] = ["--saved-model", folder, "--output", target, "--opset", opset]
    convert.main()
    onnx.checker.check_model(onnx.load(target))
    session = onnxruntime.InferenceSession(target, providers=["CPUExecutionProvider"])
    (result,) = session.run(None, {session.get_inputs()[0].name: image})
np.testing.assert_allclose(result, model(image), rtol=1e-3, atol=1e-4)
