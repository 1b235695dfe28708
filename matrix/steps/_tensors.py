"""Inputs and outputs as .npz files of ordered, named tensors.

The first batch is `inputs.npz`, and any others lie beside it as `inputs.2.npz` and so on.
"""

import io
import re
import statistics
import time
import zipfile
from pathlib import Path
from typing import Any, Callable, Dict, List, Mapping, Optional, Sequence, Union

import numpy as np

from ._step import fail, need, output, record, skip

Tensors = Dict[str, Any]
TYPES = {
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128", "bool", "str"),
}

OPEN_LENGTH = 32
"""For an open dimension other than the batch, where 1 is too short for a convolution."""


def type_of(name: str) -> Optional[str]:
    """NumPy's name for a type of ONNX or TensorFlow, if an .npz file can hold it."""
    own = {"float": "float32", "double": "float64", "string": "str"}.get(name.lower(), name.lower())
    return own if own in TYPES else None


def load(path: Union[str, Path]) -> Tensors:
    """Read one .npz file."""
    with np.load(str(path), allow_pickle=False) as archive:
        return {name: archive[name] for name in archive.files}


def load_batches(path: Union[str, Path]) -> List[Tensors]:
    """Read a folder's .npz files in the order of their names, or a file and its numbered others."""
    path = Path(path)
    if path.is_dir():
        files = sorted(path.glob("*.npz"), key=lambda file: _numbers_padded(file.name))
        return [load(file) for file in files] or fail(f"the folder {path} holds no .npz file")
    batches = [load(path)]
    while path.with_name(_batch_name(path.name, len(batches))).exists():
        batches.append(load(path.with_name(_batch_name(path.name, len(batches)))))
    return batches


def save_batches(name: str, batches: Sequence[Mapping[str, Any]]) -> None:
    """Write each batch among the stage's outputs, the first under this very name."""
    for index, batch in enumerate(batches):
        save(_batch_name(name, index), batch)


def split(tensors: Tensors, shapes: Sequence[Optional[Sequence[Optional[int]]]]) -> List[Tensors]:
    """The batches in one file: along an extra first axis, or in rows of the model's fixed batch.

    `shapes` are the model's, in the tensors' order, with None for whatever it leaves open.
    """
    known = [(x, shape) for x, shape in zip(tensors.values(), shapes) if shape is not None]
    if not tensors or len(known) < len(tensors) or not all(x.ndim for x, _ in known):
        return [tensors]
    sizes = {0 if x.ndim > len(shape) else shape[0] or -1 for x, shape in known}
    lengths, extra = {len(x) for x, _ in known}, {x.ndim - len(shape) for x, shape in known}
    if len(sizes) > 1 or len(lengths) > 1 or extra not in ({0}, {1}):
        return [tensors]
    size, length = sizes.pop(), lengths.pop()
    if size < 0 or not length or length % (size or 1):
        return [tensors]
    return [
        {name: np.asarray(x[at : at + size] if size else x[at]) for name, x in tensors.items()}
        for at in range(0, length, size or 1)
    ]


def save(name: str, tensors: Mapping[str, Any]) -> None:
    """Write one .npz file among the stage's outputs."""
    # Not np.savez: it takes the names as keywords, and a tensor may be called "file".
    with zipfile.ZipFile(str(output(name)), "w") as archive:
        for key, tensor in tensors.items():
            content = io.BytesIO()
            np.save(content, as_array(tensor), allow_pickle=False)
            archive.writestr(zipfile.ZipInfo(key + ".npy"), content.getvalue())


def closed(shape: Sequence[Optional[int]]) -> List[int]:
    """The shape with a length for each open dimension. The first is taken to be the batch."""
    return [
        length if length is not None and length > 0 else OPEN_LENGTH if axis else 1
        for axis, length in enumerate(shape)
    ]


def seeded(shape: Sequence[Optional[int]], dtype: Any, seed: int) -> Any:
    """An input that is the same under every NumPy. A dimension that is left open becomes 1."""
    size = [length if length is not None and length > 0 else 1 for length in shape]
    random = np.random.RandomState(seed)
    if np.issubdtype(dtype, np.floating):
        return np.asarray(random.uniform(-1, 1, size), dtype)
    # Integers are usually indices or masks, for which only 0 and 1 are always valid.
    return np.asarray(random.randint(0, 2, size), dtype)


def arrange(tensors: Tensors, names: Sequence[str]) -> Tensors:
    """The tensors under a model's own names: matched by name, and the rest by order."""
    if all(name in tensors for name in names):
        return {name: tensors[name] for name in names}
    by_name = {_plain(name): tensor for name, tensor in tensors.items()}
    distinct = len(by_name) == len(tensors) and len(set(map(_plain, names))) == len(names)
    if distinct and all(_plain(name) in by_name for name in names):
        return {name: by_name[_plain(name)] for name in names}
    if len(tensors) != len(names):
        fail(f"the model has the tensors {list(names)}, but was given {list(tensors)}")
    # Not a numbered name, since one tool counts from 0 and another from 1.
    shared = {name for name in names if name in tensors and not name[-1:].isdigit()}
    rest = (tensor for name, tensor in tensors.items() if name not in shared)
    return {name: tensors[name] if name in shared else next(rest) for name in names}


def input_batches(names: Sequence[str]) -> List[Tensors]:
    """Each batch of an earlier stage's inputs, under a model's own names."""
    return [arrange(batch, names) for batch in load_batches(need("inputs.npz"))]


def require_one_shape(batches: Sequence[Tensors]) -> None:
    """End as a skip unless a model that is compiled for the first batch can take them all."""
    if len({tuple(x.shape for x in batch.values()) for batch in batches}) > 1:
        skip("this step compiles for one shape, and the batches of inputs have several")


def record_latency(infer: Callable[[], object], batches: int = 1) -> None:
    """Record the median of up to 20 calls, or as many as fit in a second. Warm up first.

    A call goes through all the batches, and the latency is that of one.
    """
    times = []
    deadline = time.perf_counter() + 1
    for _ in range(20):
        start = time.perf_counter()
        infer()
        times.append(time.perf_counter() - start)
        if time.perf_counter() > deadline:
            break
    record(latency_ms=1000 * statistics.median(times) / batches)


def as_array(tensor: Any) -> Any:
    """An array that can be stored without pickle. Runtimes give text as Python objects."""
    array = np.asarray(tensor)
    if array.dtype.kind != "O":
        return array
    texts = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in array.flat]
    return np.array(texts, str).reshape(array.shape)


def _batch_name(first: str, index: int) -> str:
    return f"{Path(first).stem}.{index + 1}.npz" if index else first


def _numbers_padded(name: str) -> str:
    """So that `2.npz` comes before `10.npz`, and `inputs.npz` before `inputs.2.npz`."""
    return re.sub(r"\d+", lambda number: number.group().zfill(20), Path(name).stem)


def _plain(name: str) -> str:
    """A tensor's name without what converters add to it or change in it."""
    return re.sub(r"\W", "_", name.split(":")[0].replace("serving_default_", "")).lower()
