"""The swept cells of each target as a table, and the key to its marks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from matrix.db.database import Database
from matrix.db.order import axis_values, has_own_order
from matrix.db.read import Row
from matrix.failures.status import Status
from matrix.formatting import count, describe, error_of, printable, short, tally
from matrix.report.figures import CellFigures, column_title

MOST_ROWS, MOST_COLUMNS, MOST_MARKS = 60, 8, 12
Marks = dict[tuple[str, str], tuple[int, Row]]
"""For each stage and signature, its number and the first cell that shows it."""


@dataclass(frozen=True, kw_only=True)
class Grid:
    """One target's cells, with one axis across and the others down."""

    target: str
    cells: list[Row]
    held: dict[str, str]
    """The axes that have one value only."""
    down: list[str]
    across: str | None
    columns: list[str]
    rows: dict[tuple[str, ...], list[Row | None]]

    def figures(self, figures: CellFigures) -> tuple[str | None, list[str]]:
        """The metric that goes beside each status, or else those that get columns of their own."""
        metrics = figures.metrics(self.cells)
        return (next(iter(metrics), None), []) if self.across else (None, metrics)

    def caption(self, figures: CellFigures) -> str:
        """What the figures are, and how far they can be trusted."""
        if len(self.rows) > MOST_ROWS:
            return figures.span(self.cells)
        beside, columns = self.figures(figures)
        metrics = [beside] if beside else columns
        counts = [len(figures.values(cell, name)) for cell in self.cells for name in metrics[:1]]
        parts = [f"The figures are {beside}."] if beside else []
        if counts.count(1) > 1:
            parts.append("One run's time is rough: `matrix compare` tells what is slower.")
        return " ".join(parts)


def grids(
    cells: Sequence[Row], axes: Mapping[str, list[str]], figures: CellFigures
) -> Iterator[RenderableType]:
    """Yield a table for each target, and then the key to the failures' numbers."""
    marks = marks_of(cells, axes)
    for grid in lay_out(cells, axes):
        yield Text.assemble((grid.target, "bold"), f"  {describe(grid.held)}" if grid.held else "")
        is_long = len(grid.rows) > MOST_ROWS
        yield Text(tally_marks(grid, marks)) if is_long else _table(grid, marks, figures)
        if caption := grid.caption(figures):
            yield Text(printable(f"  {caption}"), "dim")
        yield ""
    yield from failure_key(marks)


def failure_key(marks: Marks) -> Iterator[RenderableType]:
    """Yield each numbered failure, with the way to its log."""
    for (stage, _), (number, cell) in list(marks.items())[:MOST_MARKS]:
        expected = f" (expected: {cell['expected']})" if cell["expected"] else ""
        yield Text(printable(f"[{number}] at {stage}{expected}: {error_of(cell)}"))
        yield Text(f"    more: matrix show --cell {cell['cell']}", "dim")
    if len(marks) > MOST_MARKS:
        yield f"and {count(len(marks) - MOST_MARKS, 'more failure')}: see `matrix results --json`"
    if marks:
        yield ""


def lay_out(cells: Sequence[Row], axes: Mapping[str, list[str]]) -> Iterator[Grid]:
    """Arrange the cells in a grid for each target."""
    ordered = sorted(cells, key=lambda cell: _sort_key(cell, axes))
    for target, group in groupby(ordered, key=lambda cell: cell["target"]):
        yield _grid(target, list(group), axes)


def marks_of(cells: Sequence[Row], axes: Mapping[str, list[str]]) -> Marks:
    """Number the distinct failures, the swept cells' first, so that all reports agree."""
    marks: Marks = {}
    for cell in sorted(cells, key=lambda cell: (cell["origin"] != "sweep", _sort_key(cell, axes))):
        if cell["signature"] is not None:
            marks.setdefault((cell["stage"], cell["signature"]), (len(marks) + 1, cell))
    return marks


def mark(cell: Row, marks: Marks) -> str:
    """Return what a grid shows for a cell, such as `fail [2]`."""
    if cell["signature"] is None:
        return str(cell["status"])
    rate = f" {cell['rate']:.0%}" if cell["rate"] else ""
    return f"{cell['status']}{rate} [{marks[cell['stage'], cell['signature']][0]}]"


def tally_marks(grid: Grid, marks: Marks) -> str:
    """Count a grid's marks, in place of a grid that is too long to read."""
    return tally((mark(cell, marks) for cell in grid.cells), MOST_MARKS)


def newest_passing(db: Database, run: Row, cells: Sequence[Row]) -> list[Row]:
    """Return each swept target's newest passing cell. The first axis counts most.

    A search's cells count too, except for a commit, whose place among the others is not stored.
    """

    def counts(cell: Row) -> bool:
        is_placed = (
            value in run["axes"].get(name, ()) or has_own_order([value], parameter=False)
            for name, value in cell["axes"].items()
        )
        return cell["origin"] != "probe" and cell["target"] in targets and all(is_placed)

    targets = {cell["target"] for cell in cells if cell["origin"] == "sweep"}
    passing = [c for c in cells if c["status"] == Status.PASS and c["axes"] and counts(c)]
    axes = axis_values(db, run, passing)
    passing.sort(key=lambda cell: _sort_key(cell, axes))
    return list({cell["target"]: cell for cell in passing}.values())


def _grid(target: str, cells: list[Row], axes: Mapping[str, list[str]]) -> Grid:
    names = list(dict.fromkeys(name for cell in cells for name in cell["axes"]))
    values = {name: list(dict.fromkeys(c["axes"].get(name, "") for c in cells)) for name in names}
    varied = [name for name in names if len(values[name]) > 1]
    narrow = [name for name in varied if len(values[name]) <= MOST_COLUMNS]
    across = max(narrow, key=lambda name: len(values[name])) if narrow and varied[1:] else None
    down = [name for name in varied if name != across]
    columns = [""]
    if across:
        columns = sorted(values[across], key=lambda v: _positions({across: v}, axes))
    rows: dict[tuple[str, ...], list[Row | None]] = {}
    for cell in cells:
        key = tuple(cell["axes"].get(name, "") for name in down)
        row = rows.setdefault(key, [None] * len(columns))
        row[columns.index(cell["axes"].get(across, ""))] = cell
    held = {name: values[name][0] for name in names if name not in varied}
    return Grid(
        target=target, cells=cells, held=held, down=down, across=across, columns=columns, rows=rows
    )


def _table(grid: Grid, marks: Marks, figures: CellFigures) -> Table:
    table = Table(box=None, padding=(0, 0, 0, 2))
    titles = (f"{grid.across}\n{short(v)}" if grid.across else "status" for v in grid.columns)
    beside, columns = grid.figures(figures)
    for header in (*grid.down, *titles, *(column_title(n, grid.target) for n in columns)):
        table.add_column(Text(printable(header)), overflow="fold")

    def square(cell: Row) -> Text:
        figure = figures.text(cell, beside) if beside else ""
        return Text.assemble((mark(cell, marks), _colour(cell)), f" {figure}".rstrip())

    for key, row in grid.rows.items():
        shown = [square(cell) if cell else Text() for cell in row]
        shown += [Text(figures.text(cell, name)) for cell in filter(None, row) for name in columns]
        table.add_row(*(Text(short(value)) for value in key), *shown)
    return table


def _colour(cell: Row) -> str:
    status = Status(cell["status"])
    if status is Status.PASS:
        return "green"
    return "red" if status.is_failure and not cell["expected"] else "yellow"


def _sort_key(cell: Row, axes: Mapping[str, list[str]]) -> tuple[str, list[int]]:
    return cell["target"], _positions(cell["axes"], axes)


def _positions(values: Mapping[str, str], axes: Mapping[str, list[str]]) -> list[int]:
    return [axes[name].index(v) for name, v in values.items() if v in axes.get(name, ())]
