"""Lines of cells that differ in one axis, and the boundaries that are found on them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Protocol

from matrix.bisection.context import SearchContext
from matrix.config.axes.reserved import PythonAxis
from matrix.formatting import error_line, short
from matrix.records import Cell, Finding, Result
from matrix.runner.cell_runner import CellRunner
from matrix.runner.cells import is_excluded

CellRow = tuple[str, tuple[Cell, ...]]
"""An axis, and the swept cells that differ in it alone."""


@dataclass(frozen=True, kw_only=True)
class AxisLine:
    """The cells along one axis, with all else held. A position is an index into `values`."""

    axis: str
    values: Sequence[str]
    cell_at: Callable[[str], Cell]
    pin: Callable[[str], str]
    """A value as the user would paste it."""
    fresh: frozenset[str]
    """The stages that a repeat runs again."""
    start: Sequence[int]
    packages: frozenset[str]
    """The packages that the axis itself sets."""
    beside: Callable[[str, Mapping[str, str]], Cell] | None = None
    """The cell of a value where other axes differ, if `Cell.at` would not give it."""

    def cell(self, position: int) -> Cell:
        """The cell at a position."""
        return self.cell_at(self.values[position])

    def is_confirmed(self, context: SearchContext, sides: Sequence[int], runs: set[int]) -> bool:
        """Whether a finding may rest on these runs, each of which saw both of its sides.

        Only this run will do, unless the finding has been reported since one of the others.
        """
        reported = context.log.last_reported(self.axis, *(self.values[side] for side in sides))
        return any(run == context.log.run or run <= reported for run in runs)

    def remaining(self, gaps: Iterable[tuple[int, int]]) -> str:
        """These gaps between positions, in words for the progress display."""
        return ", ".join(
            f"{short(self.values[low])}..{short(self.values[high])} "
            + (f"({high - low - 1} between)" if high - low > 1 else "(confirming)")
            for low, high in gaps
        )

    def skipped(
        self, context: SearchContext, before: int, after: int
    ) -> tuple[list[str], list[str]]:
        """The values between two positions, and a note on why they leave the finding a range."""
        reasons: dict[str, list[str]] = {}
        for position in range(before + 1, after):
            result = context.runner.results.get(self.cell(position))
            if is_excluded(context.job, self.cell(position)):
                reason = "excluded"
            elif result and result.fault:
                error = error_line(result.fault.signature, result.fault.message)
                reason = f"{result.status}: {error}"
            else:
                reason = "not run"
            reasons.setdefault(reason, []).append(short(self.values[position]))
        why = [f"{', '.join(values)} ({reason})" for reason, values in reasons.items()]
        more = f"; and {len(why) - 3} more" * (len(why) > 3)
        note = f"a range, since these could not be tested: {'; '.join(why[:3])}{more}"
        return list(self.values[before + 1 : after]), [note] if why else []


class Symptom(Protocol):
    """What sets a boundary's bad side apart from its good one: a failure, or a metric's level."""

    async def shows(self, cell: Cell, *, firmly: bool = False) -> bool | None:
        """True if the cell is like the bad side, False if like the good side, else None.

        `firmly` is for an answer that goes into a finding, and costs more runs.
        """

    async def beside(self, cell: Cell, bad: Cell) -> "Symptom":
        """The symptom for a cell that is the bad side with some packages swapped."""

    def suspects(self, bad: Cell, packages: Iterable[str]) -> list[str]:
        """Those of the packages that the bad side points at, the likeliest first."""

    async def tells_apart(self, good: Cell, bad: Cell) -> bool | None:
        """Whether it sets these two cells apart as well; None if that cannot be told."""


@dataclass(frozen=True)
class Boundary:
    """A finding before its cause is known, with the means to look for that."""

    finding: Finding
    line: AxisLine
    symptom: Symptom
    _: KW_ONLY
    bad: Cell
    good: Cell
    good_passes: bool

    def sides_at(self, changes: Mapping[str, str]) -> tuple[Cell, Cell]:
        """The good side and the bad one, with other values for other axes."""
        if not self.line.beside:
            return self.good.at(changes), self.bad.at(changes)
        found = self.finding
        values = {found.cells[0]: found.before, found.cells[1]: found.after}
        good, bad = (self.line.beside(values[side], changes) for side in (self.good, self.bad))
        return good, bad


def pin_text(context: SearchContext, name: str, value: str) -> str:
    """The value as a user would paste it: a requirement, unless another axis has that package."""
    axis = context.axes[name]
    others = {p for a in context.job.axes.values() if a.name != name for p in a.packages}
    if axis.spec.installs and others.isdisjoint(axis.spec.packages):
        return axis.spec.requirement(value)
    return axis.spec.pin(value)


def line_through(context: SearchContext, cell: Cell, name: str, start: Iterable[str]) -> AxisLine:
    """The line along an axis through a cell, whose search starts from these values."""
    axis = context.axes[name]
    return AxisLine(
        axis=name,
        values=axis.values,
        cell_at=lambda value: cell.at({name: value}),
        pin=lambda value: pin_text(context, name, value),
        fresh=context.job.moved_by([name]),
        start=sorted({axis.position[value] for value in start}),
        packages=frozenset(["python"] if isinstance(axis.spec, PythonAxis) else axis.spec.packages),
    )


def line_of(context: SearchContext, row: CellRow) -> AxisLine:
    """The line through a row, whose search starts from the row's cells."""
    axis, cells = row
    return line_through(context, cells[0], axis, (cell.values[axis] for cell in cells))


def tested_results(runner: CellRunner) -> dict[Cell, Result]:
    """The results that are evidence, of cells whose environments are not overridden."""
    return {c: r for c, r in runner.results.items() if r.status.is_evidence and not c.overrides}


def rows_of(cells: Iterable[Cell]) -> list[CellRow]:
    """Each group of two or more cells that differ in one axis alone."""
    rows: dict[tuple[str, Cell], list[Cell]] = {}
    for cell in dict.fromkeys(cells):
        for axis in cell.values:
            rows.setdefault((axis, cell.at({axis: ""})), []).append(cell)
    return [(axis, tuple(row)) for (axis, _), row in rows.items() if len(row) > 1]
