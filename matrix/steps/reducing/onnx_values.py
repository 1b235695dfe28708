"""Record the value of every tensor of an outlined ONNX model, with ONNX Runtime on the CPU."""

import os

import numpy as np
import onnxruntime

from .. import _tensors
from .._step import need
from .tool import INPUTS, VALUES


def main() -> None:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    # An optimizer may itself be what is wrong.
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = str(need("model.onnx"))
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    inputs = _tensors.load(need(INPUTS))
    names = [value.name for value in session.get_outputs() if value.type.startswith("tensor")]
    results = zip(names, session.run(names, inputs))
    _tensors.save(VALUES, {**inputs, **{n: x for n, x in results if isinstance(x, np.ndarray)}})


if __name__ == "__main__":
    main()
