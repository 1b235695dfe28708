"""Rows and columns as CSV, as JSON and as aligned text."""

import csv
import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from typing import Any, Self

from rich.cells import cell_len

from matrix.db.order import is_number
from matrix.db.read import Row
from matrix.errors import InputError
from matrix.formatting import printable

FORMULA = tuple("=+-@")
"""What a spreadsheet takes for the start of a formula."""
WIDEST_PADDED = 80


class OutputFormat(Enum):
    """What `--json` and `--csv` choose between."""

    TEXT = auto()
    JSON = auto()
    CSV = auto()

    @classmethod
    def chosen(cls, *, json: bool, csv: bool) -> "OutputFormat":
        if json and csv:
            raise InputError("give --json or --csv, not both.")
        return cls.JSON if json else cls.CSV if csv else cls.TEXT


@dataclass(frozen=True)
class TextTable:
    """Rows under named columns."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]

    @classmethod
    def flattened(cls, rows: Sequence[Row], columns: Iterable[str]) -> Self:
        """Make a table with a column for each axis and metric, as `matrix.results()` has."""
        fixed = [name for name in columns if name not in ("axes", "metrics")]
        inner = [
            (group, name)
            for group in ("axes", "metrics")
            for name in dict.fromkeys(name for row in rows for name in row.get(group, ()))
        ]
        return cls(
            [*fixed, *(f"axis.{name}" if name in fixed else name for _, name in inner)],
            [[*map(row.get, fixed), *(row[group].get(n) for group, n in inner)] for row in rows],
        )

    def written(self, form: OutputFormat) -> str:
        """Return the table in a format."""
        if form is OutputFormat.TEXT:
            return "\n".join(self._lines())
        return self.json() if form is OutputFormat.JSON else self.csv()

    def csv(self) -> str:
        """Return CSV in which a spreadsheet finds no formula."""
        text = io.StringIO()
        # Quoted throughout, or a spreadsheet that splits at semicolons could still find a formula.
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows(map(_spreadsheet_safe, row) for row in (self.columns, *self.rows))
        return text.getvalue().removesuffix("\n")

    def json(self) -> str:
        """Return a JSON list with an object for each row."""
        names = _distinct(self.columns)
        return json.dumps([dict(zip(names, map(_plain, row), strict=True)) for row in self.rows])

    def _lines(self) -> Iterator[str]:
        header, *rows = ([_one_line(value) for value in row] for row in (self.columns, *self.rows))
        columns = zip(header, *rows, strict=True)
        widths = [min(max(map(cell_len, column)), WIDEST_PADDED) for column in columns]
        for row in (header, ["-" * width for width in widths], *rows):
            padded = (t + " " * (width - cell_len(t)) for t, width in zip(row, widths, strict=True))
            yield "  ".join(padded).rstrip()


def _plain(value: object) -> object:
    """What JSON cannot hold becomes text."""
    if isinstance(value, bytes):
        return value.hex()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _spreadsheet_safe(value: object) -> object:
    if not isinstance(value, str):
        return _plain(value)
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(FORMULA) and not is_number(text) else text


def _one_line(value: object) -> str:
    return "" if value is None else printable(str(_plain(value))).expandtabs().replace("\n", "\\n")


def _distinct(columns: Sequence[str]) -> list[str]:
    """A join can give two columns one name, and an object cannot hold both."""
    names: list[str] = []
    for column in columns:
        others = (f"{column}_{n}" for n in count(2) if f"{column}_{n}" not in (*names, *columns))
        names.append(next(others) if column in names else column)
    return names
