"""A pandas column of strings that order as versions.

An ordered Categorical would refuse `>= "1.15"` unless 1.15 were among its values.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.extensions import ExtensionArray, ExtensionDtype, take
from pandas.api.indexers import check_array_indexer
from pandas.api.types import is_list_like

from matrix.db.order import is_version, version_key
from matrix.errors import InputError

Comparison = Callable[[Any, Any], bool]


def _by_version(compare: Comparison) -> Comparison:
    def method(self: str, other: object) -> Any:
        if not isinstance(other, str):
            return NotImplemented
        return compare(version_key(self), version_key(other))

    return method


class VersionText(str):
    """A string that orders as a version. pandas compares single values too, as in `apply`."""

    __slots__ = ()
    __lt__, __le__ = _by_version(operator.lt), _by_version(operator.le)
    __gt__, __ge__ = _by_version(operator.gt), _by_version(operator.ge)


class VersionDtype(ExtensionDtype):
    """The dtype of a `VersionArray`."""

    name = "version"
    type = str

    @classmethod
    def construct_array_type(cls) -> Any:
        return VersionArray

    def __repr__(self) -> str:
        return self.name

    def __str__(self) -> str:
        """Parquet records this as the column's type, and must open where matrix is unknown."""
        return "object"


def _columnwise(compare: Comparison) -> Callable[["VersionArray", Any], Any]:
    def method(self: "VersionArray", other: Any) -> Any:
        if isinstance(other, pd.Series | pd.Index | pd.DataFrame):
            return NotImplemented
        if is_list_like(other):
            pairs = zip(self.items, VersionArray.of(other).items, strict=True)
            return np.array([pd.notna(a) and pd.notna(b) and compare(a, b) for a, b in pairs], bool)
        codes, values = pd.factorize(self.items)
        if not isinstance(other, str) or (not is_version(other) and all(map(is_version, values))):
            raise InputError(f'{other!r} is no version. Write one in quotes, such as "1.10".')
        return np.array([*(compare(value, other) for value in values), False])[codes]

    return method


class VersionArray(ExtensionArray):
    """A pandas array of strings that compare and sort as versions."""

    dtype = VersionDtype()
    __lt__, __le__ = _columnwise(operator.lt), _columnwise(operator.le)
    __gt__, __ge__ = _columnwise(operator.gt), _columnwise(operator.ge)

    def __init__(self, items: NDArray[np.object_]) -> None:
        self.items = items
        """A `VersionText` each, or NaN."""

    @classmethod
    def of(cls, texts: Iterable[object]) -> Self:
        codes, values = pd.factorize(np.asarray(texts, dtype=object))
        if not all(isinstance(value, str) for value in values):
            raise TypeError("a version column holds strings only")
        return cls(np.array([*map(VersionText, values), np.nan], dtype=object)[codes])

    @classmethod
    def _from_sequence(cls, scalars: Any, *, dtype: object = None, copy: bool = False) -> Self:
        return cls.of(scalars)

    @classmethod
    def _from_factorized(cls, values: Any, original: object) -> Self:
        return cls.of(values)

    @classmethod
    def _concat_same_type(cls, to_concat: Sequence[Self]) -> Self:
        return cls(np.concatenate([array.items for array in to_concat]))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, key: Any) -> Any:
        found = self.items[check_array_indexer(self, key)]
        return type(self)(found) if isinstance(found, np.ndarray) else found

    def __setitem__(self, key: Any, value: Any) -> None:
        new = self.of(value).items if is_list_like(value) else self.of([value]).items[0]
        self.items[check_array_indexer(self, key)] = new

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.items, dtype=dtype, copy=bool(copy))

    def __arrow_array__(self, type: object = None) -> Any:
        return import_module("pyarrow").array(self.items, type or "string", from_pandas=True)

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, pd.Series | pd.Index | pd.DataFrame):
            return NotImplemented
        return self.items == np.asarray(other, dtype=object)

    def __add__(self, other: Any) -> Any:
        return self._plain() + other

    def __radd__(self, other: Any) -> Any:
        return other + self._plain()

    def __getattr__(self, name: str) -> Any:
        """The `.str` methods are those of plain strings."""
        if not name.startswith("_str_"):
            raise AttributeError(name)
        return getattr(self._plain(), name)

    @property
    def nbytes(self) -> int:
        return self.items.nbytes

    def isna(self) -> NDArray[np.bool_]:
        return pd.isna(self.items)

    def copy(self) -> Self:
        return type(self)(self.items.copy())

    def take(self, indexer: Any, *, allow_fill: bool = False, fill_value: Any = None) -> Self:
        filler = self.of([fill_value]).items[0]
        taken = take(self.items, indexer, allow_fill=allow_fill, fill_value=filler)
        return type(self)(np.asarray(taken))

    def value_counts(self, dropna: bool = True) -> "pd.Series[int]":
        counts = pd.Series(self.items, dtype=object).value_counts(sort=False, dropna=dropna)
        return counts.set_axis(pd.Index(self.of(counts.index)))

    def _values_for_argsort(self) -> NDArray[np.intp]:
        codes, values = pd.factorize(self.items)
        return np.append(np.argsort(np.argsort(values)), -1)[codes]

    def _reduce(self, name: str, *, skipna: bool = True, keepdims: bool = False, **_: Any) -> Any:
        if name not in ("min", "max"):
            raise TypeError(f"versions have no {name}")
        values = pd.unique(self.items[~self.isna()])
        found = (min if name == "min" else max)(values, default=np.nan)
        found = found if skipna or not self.isna().any() else np.nan
        return self.of([found]) if keepdims else found

    def _plain(self) -> Any:
        return pd.arrays.NumpyExtensionArray(self.items)
