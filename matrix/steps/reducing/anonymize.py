"""Names and numbers that say nothing of those they replace."""

from collections import Counter
from typing import Any, Dict

import numpy as np

LONGEST_SHAPE = 16


class Names:
    """Gives each name one alias, such as `tensor3`."""

    def __init__(self) -> None:
        self.originals: Dict[str, str] = {}
        self._aliases: Dict[Any, str] = {}
        self._counts: Dict[str, int] = Counter()

    def alias(self, kind: str, name: str) -> str:
        """The new name for a name of this kind. An empty name stays empty."""
        if name and (kind, name) not in self._aliases:
            self._counts[kind] += 1
            self._aliases[kind, name] = alias = f"{kind}{self._counts[kind]}"
            self.originals[alias] = name
        return name and self._aliases[kind, name]


def is_structure(tensor: Any) -> bool:
    """Whether a constant looks like a shape, axes or a switch, which a graph cannot do without."""
    return tensor.dtype.name in ("int32", "int64", "bool") and tensor.size <= LONGEST_SHAPE


def random_like(tensor: Any, random: Any) -> Any:
    """Other values of the same type and shape, that the same operators will accept.

    Of the original they keep the sign, if all have one, and the largest to a power of two.
    Integers stay within their range, since they may be indices.
    """
    kind, shape = tensor.dtype.kind, tensor.shape
    if kind in "OSU":
        return np.array([f"text{n}" for n in range(tensor.size)], object).reshape(shape)
    if kind == "b" or not tensor.size:
        return np.asarray(random.randint(0, 2, shape), tensor.dtype)
    if kind in "iu":
        least, most = int(tensor.min()), int(tensor.max())
        return np.asarray(random.randint(least, most + 1, shape, tensor.dtype.type), tensor.dtype)
    wide = np.real(tensor).astype(np.float64).reshape(-1)
    finite = wide[np.isfinite(wide)]
    scale = 2.0 ** np.floor(np.log2(np.abs(finite).max(initial=0) or 1))
    low, high = (0.25, 1) if (wide >= 0).all() else (-1, -0.25) if (wide < 0).all() else (-1, 1)
    return np.asarray(scale * random.uniform(low, high, shape)).astype(tensor.dtype)
