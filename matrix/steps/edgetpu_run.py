"""Run a compiled model on an Edge TPU, and write its outputs."""

import ctypes
from pathlib import Path
from typing import Any, Dict

from . import _flatbuffer, _interpreter
from ._step import INFERENCE, TENSORFLOW, Package, Step, fail, granted, need, unplaceable

STEP = Step(
    packages=[Package(["tflite-runtime", "ai-edge-litert", *TENSORFLOW.names]), Package(["numpy"])],
    options=INFERENCE,
    devices={"": {"edgetpu": 1}},
)

LIBRARY = "libedgetpu.so.1"
COMPILED_OPERATOR = "edgetpu-custom-op"


def main() -> None:
    path = need("model_edgetpu.tflite", "model.tflite")
    if COMPILED_OPERATOR not in _flatbuffer.read(path).versions:
        fail(f"no part of {path.name} is compiled for the Edge TPU, so it would run on the CPU")
    _interpreter.run(path, [_delegate()])


def _delegate() -> Any:
    runtime = _interpreter.runtime()
    try:
        ctypes.CDLL(LIBRARY)
    except OSError as error:
        unplaceable(
            f"{error}. Run `matrix images build edgetpu` and give this stage "
            '`image = "edgetpu"`, or install libedgetpu1-std'
        )
    try:
        return runtime.load_delegate(LIBRARY, _choice())
    except ValueError:
        pass
    return unplaceable(f"{LIBRARY} could open no Edge TPU at /dev/apex_N or under /dev/bus/usb")


def _choice() -> Dict[str, str]:
    """A plain process sees every device, and must take the one that it holds."""
    cards = sorted(map(str, Path("/dev").glob("apex_*")))
    for name in granted():
        if name.startswith("/dev/"):
            return {"device": f"pci:{cards.index(name)}" if name in cards else "usb"}
    return {}


if __name__ == "__main__":
    main()
