"""Write `reference.npz` with ONNX Runtime, for an ONNX model that came without one.

The argument is the stage that wrote the model. Every release is then judged against another
tool's outputs, so that a fault which they all share shows too.
"""

import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime


def main():
    folder = Path(os.environ["MATRIX_IN"], sys.argv[1])
    if (folder / "reference.npz").exists():
        return
    session = onnxruntime.InferenceSession(
        str(folder / "model.onnx"), providers=["CPUExecutionProvider"]
    )
    names = [output.name for output in session.get_outputs()]
    for batch in folder.glob("inputs*.npz"):
        results = session.run(None, dict(np.load(batch)))
        path = Path(os.environ["MATRIX_OUT"], batch.name.replace("inputs", "reference"))
        np.savez(path, **dict(zip(names, results)))


if __name__ == "__main__":
    main()
