"""What a run's cells are compared with: their own earlier results, or else older cells'."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Generic, TypeVar

from packaging.version import InvalidVersion, Version

from matrix.config.job import Axis, Job
from matrix.db.read import Row
from matrix.failures.status import Failure, Outcome, Status
from matrix.records import Cell

T = TypeVar("T")


class EarlierCells(Generic[T]):
    """Something known of earlier cells, and which of it bears on a cell of this run."""

    def __init__(self, axes: Mapping[str, Axis], earlier: Mapping[Cell, T]) -> None:
        self.earlier = earlier
        self._ranks = {
            name: _ranks(axis, {cell.values[name] for cell in earlier if name in cell.values})
            for name, axis in axes.items()
            if axis.spec.is_ordered
        }
        self._groups: dict[Cell, list[Cell]] = {}
        for cell in earlier:
            for free in {*((name,) for name in self._ordered(cell)), self._ordered(cell)}:
                self._groups.setdefault(_blank(cell, free), []).append(cell)

    def of(self, cell: Cell) -> list[T]:
        """What is known of the earlier cells that bear on this one."""
        return [self.earlier[other] for other in self.cells(cell)]

    def cells(self, cell: Cell) -> list[Cell]:
        """The cell itself if it is among the earlier ones, or else its older neighbours."""
        return [cell] if cell in self.earlier else self.neighbours(cell)

    def neighbours(self, cell: Cell) -> list[Cell]:
        """The next older cell on each axis that has an order.

        Where several axes moved at once there is no neighbour, and the newest older cell stands in.
        """
        axes = self._ordered(cell)
        neighbours = [older for name in axes for older in self._newest_older(cell, [name])]
        return neighbours or self._newest_older(cell, axes)

    def _newest_older(self, cell: Cell, free: Sequence[str]) -> list[Cell]:
        def place(other: Cell) -> list[int]:
            return [self._ranks[name].get(other.values[name], -1) for name in free]

        own = place(cell)
        older = [
            other
            for other in self._groups.get(_blank(cell, free), ())
            if other != cell and all(0 <= a <= b for a, b in zip(place(other), own, strict=True))
        ]
        return [max(older, key=place)] if older else []

    def _ordered(self, cell: Cell) -> tuple[str, ...]:
        return tuple(name for name in cell.values if name in self._ranks)


class Baseline:
    """A job's earlier rows, given oldest first. Most runs need none, so they are read late."""

    def __init__(self, job: Job, axes: Mapping[str, Axis], rows: Iterable[Row]) -> None:
        self._job, self._axes, self._given = job, axes, rows

    @cached_property
    def rows(self) -> list[tuple[Cell, Row]]:
        """The rows that have the axes of today's job, each with its cell."""
        shapes = {target: self._job.axes_of(target) for target in self._job.stages}
        return [
            (Cell(row["target"], tuple((name, row["axes"][name]) for name in names)), row)
            for row in self._given
            for names in [shapes.get(row["target"])]
            if names is not None and set(names) == set(row["axes"])
        ]

    @cached_property
    def evidence(self) -> EarlierCells[Row]:
        """Each cell's latest row that is evidence."""
        rows = {cell: row for cell, row in self.rows if Status(row["status"]).is_evidence}
        return EarlierCells(self._axes, rows)

    @cached_property
    def latest(self) -> EarlierCells[Row]:
        """Each cell's latest row that is no `error`."""
        rows = {cell: row for cell, row in self.rows if row["status"] != Status.ERROR}
        return EarlierCells(self._axes, rows)

    def outcomes(self, cell: Cell) -> list[Outcome]:
        """The earlier outcomes with which a cell's is compared."""
        return [outcome_of(row) for row in self.evidence.of(cell)]


def outcome_of(row: Row) -> Outcome:
    """The failure in a row of `results`, or None for a pass."""
    return None if row["signature"] is None else Failure(row["stage"], row["signature"])


def _blank(cell: Cell, free: Iterable[str]) -> Cell:
    return cell.at(dict.fromkeys(free, ""))


def _ranks(axis: Axis, values: set[str]) -> Mapping[str, int]:
    """An earlier run may have swept values that this run's axis does not list."""
    if not values <= axis.position.keys():
        with suppress(InvalidVersion):
            ordered = sorted({*values, *axis.values}, key=Version)
            return {value: rank for rank, value in enumerate(ordered)}
    return axis.position
