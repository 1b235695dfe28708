"""Run a compiled model on an Edge TPU, and write its outputs."""

import ctypes
import importlib
import re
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
    try:
        _interpreter.run(path, [_delegate()])
    except RuntimeError as error:
        if "Unsupported data type in custom op handler" in str(error):
            unplaceable(f"{LIBRARY} was built for another TFLite than this one: {error}")
        raise


def why_unpaired(library: str, package: str, version: str) -> str:
    """Why an interpreter would crash in the libedgetpu with this build label, or "".

    The two share structures that changed. Google's builds, all of 2021 or before, are told from
    others' later ones by their GCC, since both call themselves runtime 14.
    """
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    is_later = package == "ai_edge_litert" or release >= (2, 10)
    if not (is_later and re.search(r"COMPILER=[56]\.", library)):
        return ""
    return (
        f"Google's {LIBRARY} needs TFLite 2.5 to 2.9, not {package} {version}. Give this stage "
        'packages = ["tflite-runtime"], or a libedgetpu that was built for its interpreter'
    )


def _delegate() -> Any:
    runtime = _interpreter.runtime()
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError as error:
        unplaceable(
            f"{error}. Run `matrix images build edgetpu` and give this stage "
            '`image = "edgetpu"`, or install libedgetpu1-std'
        )
    if hasattr(library, "edgetpu_version"):
        library.edgetpu_version.restype = ctypes.c_char_p
        package = runtime.__name__.partition(".")[0]
        version = getattr(importlib.import_module(package), "__version__", "")
        reason = why_unpaired(library.edgetpu_version().decode(), package, version)
        if reason:
            unplaceable(reason)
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
