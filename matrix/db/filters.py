"""`--where`: which cells to keep."""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from matrix.db.order import is_number, is_version, version_key
from matrix.db.read import Row
from matrix.errors import InputError, suggestion
from matrix.failures.status import Status
from matrix.records import Origin

ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
FIELDS = ("status", "target", "stage", "origin")
CHOICES: dict[str, list[str]] = {"status": list(Status), "origin": list(Origin)}


@dataclass(frozen=True)
class Condition:
    """One `--where`: a name, a relation, and the values that are wanted."""

    text: str
    name: str
    relation: str
    wanted: list[str]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a condition such as `status=fail,crash` or `onnx>=1.15`."""
        parts = re.fullmatch(r"\s*([\w.-]+)\s*(==|!=|<=|>=|=|<|>)\s*(\S.*)", text)
        if not parts:
            raise InputError(f'--where "{text}": write one such as status=fail or "onnx>=1.15".')
        name, relation, values = parts.groups()
        if relation in ORDERS and "," in values:
            raise InputError(f'--where "{text}": give each bound a --where of its own.')
        return cls(text, name, relation, [value.strip() for value in values.split(",")])

    def met_by(self, cells: Sequence[Row]) -> list[bool]:
        """Whether each cell, given as its named values, meets it. One without the name does not."""
        known = {cell[self.name] for cell in cells if self.name in cell}
        if cells and not known:
            names = {name for cell in cells for name in cell}
            raise self._error(f'no cell has "{self.name}". {suggestion(self.name, names)}')
        self._check(known)
        meets = {value for value in known if self._is_met(value, known)}
        return [cell.get(self.name) in meets for cell in cells]

    def _check(self, known: set[Any]) -> None:
        is_metric = any(not isinstance(value, str) for value in known)
        orders_versions = self.relation in ORDERS and not is_metric and all(map(is_version, known))
        for text in self.wanted:
            if text not in (choices := CHOICES.get(self.name, [text])):
                raise self._error(f'"{text}" is no {self.name}. {suggestion(text, choices)}')
            if is_metric and not is_number(text):
                raise self._error(f'{self.name} is a metric, and "{text}" is no number.')
            if orders_versions and known and not is_version(text):
                raise self._error(f'"{text}" is no version. Write one such as 1.15.')

    def _is_met(self, value: str | float, known: set[Any]) -> bool:
        key: Callable[[Any], object] = version_key if isinstance(value, str) else float
        if self.relation in ORDERS:
            return ORDERS[self.relation](key(value), key(self.wanted[0]))
        return any(_is_named(value, text, known) for text in self.wanted) != (self.relation == "!=")

    def _error(self, message: str) -> InputError:
        return InputError(f'--where "{self.text}": {message}')


def select(cells: Sequence[Row], conditions: Sequence[str]) -> list[Row]:
    """The rows of `results` that meet all of these `--where` conditions."""
    values = [_values(cell) for cell in cells]
    answers = [Condition.parse(text).met_by(values) for text in conditions]
    return [cell for cell, *met in zip(cells, *answers, strict=True) if all(met)]


def _values(cell: Row) -> Row:
    """An axis named like a field has the prefix `axis.`, as in pandas."""
    axes = {f"axis.{name}" if name in FIELDS else name: v for name, v in cell["axes"].items()}
    return {**cell["metrics"], **axes, **{name: cell[name] for name in FIELDS}}


def _is_named(value: str | float, text: str, known: set[Any]) -> bool:
    """`2.15` is the series 2.15.x, unless a value is named exactly so."""
    if not isinstance(value, str):
        return value == float(text)
    return value == text if text in known else value.startswith(f"{text}.")
