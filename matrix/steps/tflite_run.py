"""Run a TFLite model in an interpreter, and write its outputs."""

from . import _interpreter
from ._step import INFERENCE, TENSORFLOW, Package, Step, need

STEP = Step(
    packages=[Package(["ai-edge-litert", "tflite-runtime", *TENSORFLOW.names]), Package(["numpy"])],
    options=INFERENCE,
)


def main() -> None:
    _interpreter.run(need("model.tflite"))


if __name__ == "__main__":
    main()
