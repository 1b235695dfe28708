"""Hand a PyTorch model on as ONNX, with its inputs and its own outputs as the reference.

The argument is a Python file whose `build()` returns the model and a tuple of example inputs.
"""

import os
import runpy
import sys
from pathlib import Path

import numpy as np
import torch


def main():
    out = Path(os.environ["MATRIX_OUT"])
    torch.manual_seed(0)
    model, inputs = runpy.run_path(sys.argv[1])["build"]()
    with torch.no_grad():
        results = model.eval()(*inputs)
    outputs = [results] if isinstance(results, torch.Tensor) else results
    np.savez(out / "inputs.npz", *(tensor.numpy() for tensor in inputs))
    np.savez(out / "reference.npz", *(tensor.numpy() for tensor in outputs))
    torch.onnx.export(model, inputs, str(out / "model.onnx"))


if __name__ == "__main__":
    main()
