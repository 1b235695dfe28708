"""Inputs, reference outputs and the comparison between them. All are ordered and named."""

import io
import os
import re
import statistics
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable, Dict, List, Mapping, Optional, Sequence, Union

import numpy as np

from ._step import BASELINE, fail, find, mismatch, need, output, record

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
    with np.load(str(path), allow_pickle=False) as archive:
        return {name: archive[name] for name in archive.files}


def save(name: str, tensors: Mapping[str, Any]) -> None:
    # Not np.savez: it takes the names as keywords, and a tensor may be called "file".
    with zipfile.ZipFile(str(output(name)), "w") as archive:
        for key, tensor in tensors.items():
            content = io.BytesIO()
            np.save(content, _array(tensor), allow_pickle=False)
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


def inputs(names: Sequence[str]) -> Tensors:
    return arrange(load(need("inputs.npz")), names)


def record_latency(infer: Callable[[], object]) -> None:
    """Record the median of up to 20 calls, or as many as fit in a second. Warm up first."""
    times = []
    deadline = time.perf_counter() + 1
    for _ in range(20):
        start = time.perf_counter()
        infer()
        times.append(time.perf_counter() - start)
        if time.perf_counter() > deadline:
            break
    record(latency_ms=1000 * statistics.median(times))


def reference() -> Optional[Tensors]:
    path = find("reference.npz") or Path(os.environ["MATRIX_IN"], BASELINE, "outputs.npz")
    return load(path) if path.exists() else None


def compare(
    outputs: Tensors, tolerance: SimpleNamespace, atols: Optional[Mapping[str, float]] = None
) -> None:
    """Save the outputs, record their largest error, and end as a mismatch if it is too large.

    `atols` replaces the absolute tolerance of the outputs that it names.
    """
    outputs = {name: _array(tensor) for name, tensor in outputs.items()}
    save("outputs.npz", outputs)
    expected = reference()
    if expected is None:
        print("There is no reference, so the outputs were compared with nothing.")
        return
    if len(expected) != len(outputs):
        mismatch(f"{len(outputs)} outputs, but the reference has {len(expected)}")
    own_names = arrange({name: name for name in outputs}, list(expected))
    pairs = [(name, outputs[own_names[name]], want) for name, want in expected.items()]
    for name, got, want in pairs:
        if got.shape != want.shape:
            mismatch(f"output {name} has shape {got.shape}, but the reference has {want.shape}")
    record(max_error=max((_largest_error(got, want) for _, got, want in pairs), default=0))
    for name, got, want in pairs:
        atol = (atols or {}).get(own_names[name], tolerance.atol)
        _check_values(name, got, want, tolerance.rtol, atol)


def _check_values(name: str, got: Any, want: Any, rtol: float, atol: float) -> None:
    if _is_text(got) or _is_text(want):
        if not np.array_equal(got.astype(str), want.astype(str)):
            mismatch(f"output {name} holds other text than the reference")
    elif (np.isnan(got) != np.isnan(want)).any():
        mismatch(f"output {name} and the reference have NaN in different places")
    elif ((np.isinf(got) | np.isinf(want)) & (got != want)).any():
        mismatch(f"output {name} and the reference have infinities in different places")
    elif not np.allclose(_wide(got), _wide(want), rtol, atol, equal_nan=True):
        mismatch(f"output {name} differs from the reference by {_largest_error(got, want):.2e}")


def _largest_error(got: Any, want: Any) -> float:
    if _is_text(got) or _is_text(want):
        return 0.0
    with np.errstate(invalid="ignore"):
        errors = np.abs(_wide(got) - _wide(want)).reshape(-1)
    finite = errors[np.isfinite(errors)]
    return float(finite.max()) if finite.size else 0.0


def _wide(tensor: Any) -> Any:
    """The same numbers in a type whose differences neither wrap nor overflow."""
    return tensor.astype(np.result_type(tensor.dtype, np.float64))


def _is_text(tensor: Any) -> bool:
    return tensor.dtype.kind in "SU"


def _array(tensor: Any) -> Any:
    """An array that can be stored without pickle. Runtimes give text as Python objects."""
    array = np.asarray(tensor)
    if array.dtype.kind != "O":
        return array
    texts = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in array.flat]
    return np.array(texts, str).reshape(array.shape)


def _plain(name: str) -> str:
    """A tensor's name without what converters add to it or change in it."""
    return re.sub(r"\W", "_", name.split(":")[0].replace("serving_default_", "")).lower()
