"""Start from a TFLite model: a file, or Python that builds one."""

import shutil
from pathlib import Path
from typing import Any, Dict, List, Sequence, Union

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
    _tensors.save_batches("inputs.npz", examples(model.inputs, given.inputs))
    if given.reference:
        _tensors.save_batches("reference.npz", _tensors.load_batches(given.reference))


def examples(
    ports: Sequence[_flatbuffer.Port], path: Union[str, Path, None]
) -> List[Dict[str, Any]]:
    """The user's batches under the model's names and in its types, or else one seeded batch."""
    from . import _tensors

    if not path:
        return [{port.name: _seeded(port, seed) for seed, port in enumerate(ports)}]
    # Rows are left together: the steps that run the model feed them one by one.
    names, ranks = [port.name for port in ports], [[None] * len(port.shape) for port in ports]
    return [
        {port.name: _interpreter.quantise(port, batch[port.name]) for port in ports}
        for file in _tensors.load_batches(path)
        for batch in _tensors.split(_tensors.arrange(file, names), ranks)
    ]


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
