"""Shortens the long dimensions of tensors. All dimensions of one length change together."""

from typing import Any, Dict, Iterable, List, Mapping, Sequence, Tuple

import numpy as np

from .anonymize import LONGEST_SHAPE, is_structure

MOST_LENGTHS = 6


def long_lengths(shapes: Iterable[Sequence[int]]) -> List[int]:
    """The few longest lengths of these shapes, if they are worth shortening."""
    lengths = {int(length) for shape in shapes for length in shape if length > LONGEST_SHAPE}
    return sorted(lengths)[-MOST_LENGTHS:]


class Resizer:
    """Gives lengths, shapes and tensors their new sizes."""

    def __init__(self, pairs: Iterable[Tuple[int, int]]) -> None:
        self._lengths = dict(pairs)

    def length(self, length: int) -> int:
        """The new length, or the same."""
        return self._lengths.get(int(length), int(length))

    def shape(self, shape: Iterable[int]) -> List[int]:
        """The shape with its new lengths."""
        return [self.length(length) for length in shape]

    def constant(self, tensor: Any) -> Any:
        """The leading corner of a weight. A constant that looks like a shape gets the lengths."""
        if is_structure(tensor) and tensor.dtype != bool:
            return np.array(self.shape(tensor.flat), tensor.dtype).reshape(tensor.shape)
        return np.array(tensor[tuple(map(slice, self.shape(tensor.shape)))])

    def inputs(self, tensors: Mapping[str, Any]) -> Dict[str, Any]:
        """The leading corner of each. What may be indices stays within the shortened table."""
        resized = {}
        for name, whole in tensors.items():
            tensor = np.array(whole[tuple(map(slice, self.shape(whole.shape)))])
            if tensor.dtype.name in ("int32", "int64") and tensor.size and tensor.min() >= 0:
                tables = [new for old, new in self._lengths.items() if whole.max() < old]
                tensor = np.asarray(tensor % min(tables), tensor.dtype) if tables else tensor
            resized[name] = tensor
        return resized
