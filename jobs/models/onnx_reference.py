"""Write `reference.npz` with ONNX Runtime, for an ONNX model that came without one.

The argument is the stage that wrote the model. Otherwise a release would be compared with the
oldest one that runs, and a wrong answer there would make the release that fixed it look broken.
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
    results = session.run(None, dict(np.load(folder / "inputs.npz")))
    names = [output.name for output in session.get_outputs()]
    np.savez(Path(os.environ["MATRIX_OUT"], "reference.npz"), **dict(zip(names, results)))


if __name__ == "__main__":
    main()
