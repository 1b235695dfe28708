"""The swept cells of each target as a table, and the key to its marks."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from matrix.db.read import Row
from matrix.report.words import count, describe, printable, short
from matrix.verdicts.status import Status

MOST_ROWS, MOST_COLUMNS, MOST_MARKS = 60, 8, 12
Marks = dict[tuple[str, str], tuple[str, Row]]


def grids(cells: Sequence[Row], axes: Mapping[str, list[str]]) -> Iterator[RenderableType]:
    cells = sorted(cells, key=lambda cell: _place(cell, axes))
    marks: Marks = {}
    for cell in cells:
        if cell["signature"] is not None:
            marks.setdefault((cell["stage"], cell["signature"]), (f"[{len(marks) + 1}]", cell))
    for target, group in groupby(cells, key=lambda cell: cell["target"]):
        yield from _grid(target, list(group), marks)
        yield ""
    for (stage, signature), (mark, cell) in list(marks.items())[:MOST_MARKS]:
        expected = f" (expected: {cell['expected']})" if cell["expected"] else ""
        yield Text(printable(f"{mark} at {stage}{expected}: {signature}"))
        yield Text(f"    more: matrix show --cell {cell['cell']}", "dim")
    if len(marks) > MOST_MARKS:
        yield f"and {count(len(marks) - MOST_MARKS, 'more failure')}: see `matrix results --json`"
    if marks:
        yield ""


def _grid(target: str, cells: list[Row], marks: Marks) -> Iterator[RenderableType]:
    names = list(dict.fromkeys(name for cell in cells for name in cell["axes"]))
    values = {name: list(dict.fromkeys(cell["axes"][name] for cell in cells)) for name in names}
    varied = [name for name in names if len(values[name]) > 1]
    held = describe({name: values[name][0] for name in names if name not in varied})
    narrow = [name for name in varied if len(values[name]) <= MOST_COLUMNS]
    across = max(narrow, key=lambda name: len(values[name])) if narrow and varied[1:] else None
    down = [name for name in varied if name != across]
    rows: dict[tuple[str, ...], dict[str, Row]] = {}
    for cell in cells:
        rows.setdefault(tuple(cell["axes"][n] for n in down), {})[cell["axes"].get(across, "")] = (
            cell
        )
    yield Text.assemble((target, "bold"), f"  {held}" if held else "")
    if len(rows) > MOST_ROWS:
        counts = Counter(_mark(cell, marks).plain for cell in cells)
        yield Text(
            ", ".join(f"{number:,} {mark}" for mark, number in counts.most_common(MOST_MARKS))
        )
        return
    columns = values[across] if across else [""]
    headers = [*down, *(f"{across}\n{short(v)}" if across else "status" for v in columns)]
    table = Table(box=None, padding=(0, 0, 0, 2))
    for header in headers:
        table.add_column(Text(header), overflow="fold")
    for key, row in rows.items():
        shown = (_mark(row[column], marks) if column in row else Text("") for column in columns)
        table.add_row(*(Text(short(value)) for value in key), *shown)
    yield table


def _mark(cell: Row, marks: Marks) -> Text:
    status = Status(cell["status"])
    if status is Status.PASS:
        return Text("pass", "green")
    rate = f" {cell['rate']:.0%}" if cell["rate"] else ""
    colour = "red" if status.is_failure and not cell["expected"] else "yellow"
    return Text(f"{status}{rate} {marks[cell['stage'], cell['signature']][0]}", colour)


def _place(cell: Row, axes: Mapping[str, list[str]]) -> tuple[str, list[int]]:
    return cell["target"], [
        axes[n].index(v) for n, v in cell["axes"].items() if v in axes.get(n, ())
    ]


def newest_passing(cells: Sequence[Row], axes: Mapping[str, list[str]]) -> list[Row]:
    """For each target, by the order of the axes: the first one counts most."""
    passing = sorted(
        (c for c in cells if c["status"] == Status.PASS), key=lambda c: _place(c, axes)
    )
    return list({cell["target"]: cell for cell in passing}.values())
