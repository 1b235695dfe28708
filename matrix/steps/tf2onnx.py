"""Convert a TensorFlow model to ONNX, and have onnx.checker judge the result."""

import sys
from pathlib import Path
from typing import Any, Optional

from . import _source, _tensorflow
from ._step import (
    TENSORFLOW,
    Option,
    Package,
    Step,
    find,
    options,
    output,
    record_size,
    skip,
    timed,
)

STEP = Step(
    packages=[
        TENSORFLOW,
        Package(["tf2onnx"]),
        Package(["onnx"], optional=True),
        *_tensorflow.COMPANIONS,
    ],
    options={
        "route": Option(str, "saved_model", choices=["saved_model", "from_keras"]),
        "opset": Option(int),
    },
)

KERAS_FILES = ("model.keras", "model.h5")


def main() -> None:
    given = options()
    target = output("model.onnx")
    convert = _from_keras if given.route == "from_keras" else _from_saved_model
    convert(target, given.opset)
    record_size(target)

    import onnx

    # tf2onnx exits 0 after writing an invalid model, and old runtimes even run it.
    onnx.checker.check_model(onnx.load(str(target)))


def _from_saved_model(target: Path, opset: Optional[int]) -> None:
    folder, signature = _tensorflow.saved_model()

    from tf2onnx import convert

    # The command line is the only way in that every release has.
    sys.argv = ["tf2onnx", "--saved-model", str(folder), "--output", str(target)]
    if opset is not None:
        sys.argv += ["--opset", str(opset)]
    if signature is not None:
        sys.argv += ["--signature_def", signature]
    with timed("compile_seconds"):
        convert.main()


def _from_keras(target: Path, opset: Optional[int]) -> None:
    if find(*KERAS_FILES, *(name + _tensorflow.ERROR for name in KERAS_FILES)) is None:
        skip("the route from_keras needs a Keras model, and no earlier stage wrote one")

    from tf2onnx import convert

    from . import _tensors

    if not hasattr(convert, "from_keras"):
        skip("this tf2onnx has no from_keras")
    model = _keras_model()
    specs = _tensorflow.input_specs(model, _tensors.load(_tensorflow.written("inputs.npz")))
    argument = _tensorflow.as_argument(model, specs)
    with timed("compile_seconds"):
        convert.from_keras(model, input_signature=[argument], opset=opset, output_path=str(target))


def _keras_model() -> Any:
    source = find(_tensorflow.OWN_CODE)
    if source is None:
        return _tensorflow.load_keras(_tensorflow.written(*KERAS_FILES))
    # A user would convert the model in the process that built it. That it must pass through a
    # file is this step's need, so a failure to do so is no release's fault.
    reason = "the model has code of its own, and cannot be handed over in a Keras file"
    path = find(*KERAS_FILES)
    if path is None:
        skip(reason)
    try:
        return _tensorflow.load_keras(path, _source.execute(source))
    except Exception as error:
        print(error)
        skip(reason)


if __name__ == "__main__":
    main()
