"""Record the value of every tensor of an outlined TFLite model, by its index."""

from .. import _flatbuffer, _interpreter, _tensors
from .._step import need
from .tool import INPUTS, VALUES


def main() -> None:
    path, runtime = need("outline.tflite"), _interpreter.runtime()
    model, inputs = _flatbuffer.read(path), _tensors.load(need(INPUTS))
    # A delegate may be what is wrong.
    kinds = getattr(runtime, "OpResolverType", None)
    plain = kinds and {"experimental_op_resolver_type": kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES}
    interpreter = runtime.Interpreter(model_path=str(path), **(plain or {}))
    values = {str(port.tensor): x for port, x in zip(model.inputs, inputs.values())}
    for port in model.inputs:
        interpreter.resize_tensor_input(port.tensor, list(values[str(port.tensor)].shape))
    interpreter.allocate_tensors()
    for port in model.inputs:
        interpreter.set_tensor(port.tensor, values[str(port.tensor)])
    interpreter.invoke()
    for port in model.outputs:
        values.setdefault(str(port.tensor), interpreter.get_tensor(port.tensor))
    _tensors.save(VALUES, values)


if __name__ == "__main__":
    main()
