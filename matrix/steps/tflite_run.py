"""Run a TFLite model in an interpreter and compare its outputs with the reference."""

from . import _interpreter
from ._step import TENSORFLOW, Package, Step, need, options

STEP = Step(
    packages=[Package(["ai-edge-litert", "tflite-runtime", *TENSORFLOW.names]), Package(["numpy"])],
    options=_interpreter.OPTIONS,
)


def main() -> None:
    _interpreter.run(need("model.tflite"), options())


if __name__ == "__main__":
    main()
