"""Start from a TFLite model: a file, or Python that builds one."""

import shutil
from pathlib import Path
from typing import Any

from . import _flatbuffer, _interpreter, _source
from ._step import DATA, Option, Package, Step, fail, options, output, record_size

STEP = Step(packages=[Package(["numpy"])], options={"model": Option(Path, required=True), **DATA})


def main() -> None:
    from . import _tensors

    given = options()
    path, target = Path(given.model), output("model.tflite")
    if path.suffix == ".py":
        kind = "the bytes of a TFLite model"
        kinds = (bytes, bytearray)
        target.write_bytes(_source.build(path, kind, lambda value: isinstance(value, kinds)))
    else:
        shutil.copyfile(str(path), str(target))
    model = _flatbuffer.read(target)
    record_size(target)
    _flatbuffer.record_versions(model)
    if given.inputs:
        names, ports = [port.name for port in model.inputs], model.inputs
        # Rows are left together: the steps that run the model feed them one by one.
        ranks = [[None] * len(port.shape) for port in ports]
        batches = [
            {port.name: _interpreter.quantise(port, batch[port.name]) for port in ports}
            for file in _tensors.load_batches(given.inputs)
            for batch in _tensors.split(_tensors.arrange(file, names), ranks)
        ]
    else:
        batches = [{port.name: _seeded(port, seed) for seed, port in enumerate(model.inputs)}]
    _tensors.save_batches("inputs.npz", batches)
    if given.reference:
        _tensors.save_batches("reference.npz", _tensors.load_batches(given.reference))


def _seeded(port: _flatbuffer.Port, seed: int) -> Any:
    import numpy as np

    from . import _tensors

    if port.dtype == "string":
        fail(f"the input {port.name} is text, so give --inputs")
    shape = _tensors.closed(port.shape)
    print(f"Seeded the input {port.name} with the shape {tuple(shape)}.")
    if not port.scale or "int" not in port.dtype:
        return _tensors.seeded(shape, port.dtype, seed)
    limits = np.iinfo(port.dtype)
    values = np.random.RandomState(seed).randint(limits.min, limits.max + 1, shape)
    return np.asarray(values, port.dtype)


if __name__ == "__main__":
    main()
