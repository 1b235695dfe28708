"""Record the value of every tensor of an outlined ONNX model, with ONNX Runtime on the CPU."""

from .. import _tensors
from .._step import need
from ..onnxruntime import CPU, open_session
from .tool import INPUTS, VALUES


def main() -> None:
    session = open_session(CPU, "none", need("model.onnx"))  # An optimizer may be what is wrong.
    inputs = _tensors.load(need(INPUTS))
    kinds = {value.name: value.type[len("tensor(") : -1] for value in session.get_outputs()}
    names = [name for name, kind in kinds.items() if _tensors.type_of(kind)]
    _tensors.save(VALUES, {**inputs, **dict(zip(names, session.run(names, inputs)))})


if __name__ == "__main__":
    main()
