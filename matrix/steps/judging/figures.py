"""How far one output is from its reference, and how far it may be."""

from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

RTOL, ATOL = 1e-3, 1e-4
LARGEST_FACTOR, RMS_FACTOR = 4, 3
"""How many times the noise floor's largest and its root-mean-square error are still rounding."""
STEADY_RMS_FACTOR, STEADY_SIZE = 2, 1000
"""The factor for two runs of one model, over so many values that chance hardly moves their mean."""
MOST_RMS = 0.5
"""However noisy the model, an error of this part of the reference's own size is no rounding."""
PRECISION_SHARES = {"float16": 2 * 2.0**-10, "bfloat16": 2 * 2.0**-7}
"""Two units in the last place, as a part of an output's largest magnitude."""
QUANTISED_SHARE, QUANTISED_STEPS = 0.05, 2

Pairs = Sequence[Tuple[Any, Any]]
"""An output and its reference, for each batch."""


class Tolerance(NamedTuple):
    """The errors that one output may have."""

    rtol: float = RTOL
    atol: float = ATOL
    rms: Optional[float] = None
    """A wide `atol` is for a few values, so a measured one comes with a limit on all together."""


class Closeness(NamedTuple):
    """The figures of one output. Each is None where it means nothing."""

    problem: str = ""
    """What no tolerance excuses, such as another shape."""
    is_identical: bool = False
    max_error: Optional[float] = None
    max_relative_error: Optional[float] = None
    share: Optional[float] = None
    cosine: Optional[float] = None
    top1: Optional[float] = None
    rms: Optional[float] = None

    def is_within(self, tolerance: Tolerance) -> bool:
        """Whether the output is close enough."""
        is_spread = tolerance.rms is not None and (self.rms or 0) > tolerance.rms
        return not (self.problem or self.share or is_spread)


def fitted(
    pairs: Pairs, noise: Optional[Dict[str, float]], precision: str, *, is_same_model: bool
) -> Tolerance:
    """The default tolerance of an output, from its model's precision and noise floor.

    Only a reference that may come from before quantisation needs room for quantisation itself.
    """
    kind = pairs[0][0].dtype
    if is_text(pairs[0][0]) or is_text(pairs[0][1]) or kind.kind == "b":
        return Tolerance()
    if kind.kind in "iu":
        # Wider integers are indices and counts, which have no rounding.
        if precision != "int8" or kind.itemsize > 1:
            return Tolerance()
        least = 1.0
    else:
        precision = "float16" if kind == np.float16 and precision == "float32" else precision
        is_requantised = precision == "int8" and not is_same_model
        share = QUANTISED_SHARE if is_requantised else PRECISION_SHARES.get(precision, 0)
        least = max(ATOL, share * peak(pairs))
    if not noise or LARGEST_FACTOR * noise["largest"] <= least:
        return Tolerance(atol=least)
    size = rms([want for _, want in pairs])
    is_steady = is_same_model and sum(want.size for _, want in pairs) >= STEADY_SIZE
    factor = STEADY_RMS_FACTOR if is_steady else RMS_FACTOR
    spread = max(least + RTOL * size, min(factor * noise["rms"], MOST_RMS * size))
    return Tolerance(
        atol=max(least, min(LARGEST_FACTOR * noise["largest"], peak(pairs))), rms=spread
    )


def quantised_atol(pairs: Pairs, step: float) -> float:
    """The default `atol` of a quantised TFLite model's output, whose unit is `step`."""
    return max(QUANTISED_SHARE * peak(pairs), QUANTISED_STEPS * step)


def measure(pairs: Pairs, tolerance: Tolerance) -> Closeness:
    """Compare an output with its reference over all batches. The cosine is the worst batch's."""
    for got, want in pairs:
        if got.shape != want.shape:
            return Closeness(f"has shape {got.shape}, but the reference has {want.shape}")
    if is_text(pairs[0][0]) or is_text(pairs[0][1]):
        other = _flat([got.astype(str) != want.astype(str) for got, want in pairs])
        problem = "holds other text than the reference" if other.any() else ""
        return Closeness(problem, not problem, share=float(other.mean()) if other.size else 0.0)
    got, want = (_flat([wide(pair[side]) for pair in pairs]) for side in (0, 1))
    # In their own types, since float64 cannot tell large integers apart.
    same = _flat([(one == other) | (np.isnan(one) & np.isnan(other)) for one, other in pairs])
    finite = np.isfinite(got) & np.isfinite(want)
    problem = ""
    if (np.isnan(got) != np.isnan(want)).any():
        problem = "and the reference have NaN in different places"
    elif (~finite & ~same).any():
        problem = "and the reference have infinities in different places"
    sizes = np.abs(want[finite])
    errors = np.abs(got[finite] - want[finite])
    beyond = (errors > tolerance.atol + tolerance.rtol * sizes).sum() + (~finite & ~same).sum()
    return Closeness(
        problem=problem,
        is_identical=bool(same.all()),
        max_error=_largest(errors),
        max_relative_error=_largest(errors[sizes > 0] / sizes[sizes > 0]),
        share=float(beyond / max(got.size, 1)),
        cosine=min((_cosine(*pair) for pair in pairs if pair[0].size), default=None),
        top1=_top1(pairs),
        rms=rms([errors]),
    )


def peak(pairs: Pairs) -> float:
    """The largest finite magnitude in the reference."""
    return max(_largest(np.abs(wide(want))) for _, want in pairs)


def rms(tensors: Sequence[Any]) -> float:
    """The root mean square of the finite values."""
    sizes = np.abs(_flat([wide(tensor) for tensor in tensors]))
    sizes = sizes[np.isfinite(sizes)]
    scale = _largest(sizes)
    return scale and scale * float(np.sqrt(np.mean((sizes / scale) ** 2)))


def wide(tensor: Any) -> Any:
    """The same numbers in a type whose differences neither wrap nor overflow."""
    return tensor.astype(np.result_type(tensor.dtype, np.float64))


def is_text(tensor: Any) -> bool:
    """Whether the tensor holds strings."""
    return tensor.dtype.kind in "SU"


def _flat(tensors: List[Any]) -> Any:
    return np.concatenate([np.reshape(tensor, -1) for tensor in tensors])


def _largest(numbers: Any) -> float:
    finite = np.reshape(numbers, -1)
    finite = finite[np.isfinite(finite)]
    return float(finite.max()) if finite.size else 0.0


def _cosine(got: Any, want: Any) -> float:
    got, want = wide(got).reshape(-1), wide(want).reshape(-1)
    finite = np.isfinite(got) & np.isfinite(want)
    got, want = got[finite], want[finite]
    if np.array_equal(got, want):
        return 1.0
    if not (got.any() and want.any()):
        return 0.0
    got, want = got / np.abs(got).max(), want / np.abs(want).max()
    cosine = np.vdot(got, want).real / (np.linalg.norm(got) * np.linalg.norm(want))
    return float(np.clip(cosine, -1, 1))


def _top1(pairs: Pairs) -> Optional[float]:
    """The part of the rows, along the last axis, whose largest value is in the same place."""
    kind = pairs[0][0].dtype
    if not (kind.kind == "f" or (kind.kind in "iu" and kind.itemsize == 1)):
        return None
    rows = [
        got.argmax(-1) == want.argmax(-1)
        for got, want in pairs
        if got.ndim and got.size and got.shape[-1] > 1
    ]
    return float(_flat(rows).mean()) if rows else None
