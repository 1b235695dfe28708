"""Hand a scikit-learn model on as ONNX, with its inputs and its own predictions as the reference.

The argument is a Python file whose `build()` returns the fitted model and some rows of features.
"""

import os
import runpy
import sys
from pathlib import Path

import numpy as np
from skl2onnx import to_onnx


def main():
    out = Path(os.environ["MATRIX_OUT"])
    model, rows = runpy.run_path(sys.argv[1])["build"]()
    rows = np.asarray(rows, np.float32)
    if hasattr(model, "predict_proba"):
        labels = np.array(model.predict(rows).tolist())  # Text labels come as objects.
        outputs = [labels, model.predict_proba(rows)]
    else:
        outputs = [model.predict(rows).reshape(len(rows), -1)]
    np.savez(out / "inputs.npz", rows)
    np.savez(out / "reference.npz", *outputs)
    (out / "model.onnx").write_bytes(to_onnx(model, rows).SerializeToString())


if __name__ == "__main__":
    main()
