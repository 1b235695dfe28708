"""Inputs, reference outputs and the comparison between them. All are ordered and named."""

import os
import statistics
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable, Dict, Mapping, Optional, Sequence, Union

import numpy as np

from ._step import BASELINE, fail, find, mismatch, need, output, record

Tensors = Dict[str, Any]


def load(path: Union[str, Path]) -> Tensors:
    with np.load(str(path), allow_pickle=False) as archive:
        return {name: archive[name] for name in archive.files}


def save(name: str, tensors: Mapping[str, Any]) -> None:
    np.savez(str(output(name)), **tensors)


def seeded(shape: Sequence[Optional[int]], dtype: Any, seed: int) -> Any:
    """An input that is the same under every NumPy. A dimension that is left open becomes 1."""
    size = [length if length is not None and length > 0 else 1 for length in shape]
    random = np.random.RandomState(seed)
    if np.issubdtype(dtype, np.floating):
        return np.asarray(random.uniform(-1, 1, size), dtype)
    # Integers are usually indices or masks, for which only 0 and 1 are always valid.
    return np.asarray(random.randint(0, 2, size), dtype)


def arrange(tensors: Tensors, names: Sequence[str]) -> Tensors:
    """The tensors under a model's own names: matched by name where all are, else by order."""
    by_name = {_plain(name): tensor for name, tensor in tensors.items()}
    if len(by_name) == len(tensors) and all(_plain(name) in by_name for name in names):
        return {name: by_name[_plain(name)] for name in names}
    if len(tensors) != len(names):
        fail(f"the model has the tensors {list(names)}, but was given {list(tensors)}")
    return dict(zip(names, tensors.values()))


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


def compare(outputs: Tensors, tolerance: SimpleNamespace) -> None:
    """Save the outputs, record their largest error, and end as a mismatch if it is too large."""
    save("outputs.npz", outputs)
    path = find("reference.npz") or Path(os.environ["MATRIX_IN"], BASELINE, "outputs.npz")
    if not path.exists():
        print("There is no reference, so the outputs were compared with nothing.")
        return
    reference = load(path)
    if len(reference) != len(outputs):
        mismatch(f"{len(outputs)} outputs, but the reference has {len(reference)}")
    pairs = [
        (name, np.asarray(got), want)
        for (name, want), got in zip(reference.items(), arrange(outputs, list(reference)).values())
    ]
    for name, got, want in pairs:
        if got.shape != want.shape:
            mismatch(f"output {name} has shape {got.shape}, but the reference has {want.shape}")
    record(max_error=max((_largest_error(got, want) for _, got, want in pairs), default=0))
    for name, got, want in pairs:
        _check_values(name, got, want, tolerance)


def _check_values(name: str, got: Any, want: Any, tolerance: SimpleNamespace) -> None:
    if want.dtype.kind in "SU":
        if not np.array_equal(got.astype(str), want.astype(str)):
            mismatch(f"output {name} holds other text than the reference")
    elif (np.isnan(got) != np.isnan(want)).any():
        mismatch(f"output {name} and the reference have NaN in different places")
    elif not np.allclose(got, want, tolerance.rtol, tolerance.atol, equal_nan=True):
        mismatch(f"output {name} differs from the reference by {_largest_error(got, want):.2e}")


def _largest_error(got: Any, want: Any) -> float:
    if want.dtype.kind in "SU":
        return 0.0
    with np.errstate(invalid="ignore"):
        errors = np.abs(got * 1.0 - want * 1.0).reshape(-1)
    finite = errors[np.isfinite(errors)]
    return float(finite.max()) if finite.size else 0.0


def _plain(name: str) -> str:
    """A tensor's name without what converters add to it."""
    return name.split(":")[0].replace("serving_default_", "")
