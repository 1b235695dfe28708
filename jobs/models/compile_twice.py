"""Load one Keras model twice in one process, and convert, compile and run each copy with TVM."""

import argparse
import json
import os
import runpy
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf2onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx


def load(path):
    if path.endswith(".py"):
        return runpy.run_path(path)["build"]()
    return tf.keras.models.load_model(path, compile=False)


def examples(model):
    random = np.random.RandomState(0)
    return [
        random.uniform(-1, 1, [length or 1 for length in x.shape]).astype(x.dtype.as_numpy_dtype)
        for x in model.inputs
    ]


def run_with_tvm(graph, shapes, inputs):
    executable = tvm.compile(from_onnx(graph, shapes), "llvm")
    function = relax.VirtualMachine(executable, tvm.cpu())["main"]
    results = function(*map(tvm.runtime.tensor, inputs))
    return [result.numpy() for result in (results if len(graph.graph.output) > 1 else [results])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a .keras or .h5 file, or a Python file with build()")
    parser.add_argument(
        "--names",
        choices=["own", "first"],
        help="whether TVM gets the input shapes under each copy's own names, or the first copy's",
    )
    arguments = parser.parse_args()
    metrics, first_names = {}, None
    for copy in ("first", "second"):
        model = load(arguments.model)
        first_names = first_names or model.input_names
        names = first_names if arguments.names == "first" else model.input_names
        print(f"The {copy} copy has the inputs {model.input_names}; TVM gets shapes for {names}.")
        metrics["renamed"] = int(model.input_names != first_names)
        inputs = examples(model)
        expected = tf.nest.flatten(model(inputs, training=False))
        graph, _ = tf2onnx.convert.from_keras(model, opset=17)
        start = time.perf_counter()
        results = run_with_tvm(graph, {n: list(x.shape) for n, x in zip(names, inputs)}, inputs)
        metrics[f"{copy}_seconds"] = time.perf_counter() - start
        Path(os.environ["MATRIX_METRICS"]).write_text(json.dumps(metrics))
        assert len(results) == len(expected), f"the {copy} copy has {len(results)} outputs"
        for got, want in zip(results, expected):
            assert got.shape == want.shape, f"the {copy} copy gives the shape {got.shape}"
            assert np.allclose(got, want, 1e-3, 1e-4), f"the {copy} copy differs from Keras"


if __name__ == "__main__":
    main()
