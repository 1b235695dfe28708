"""The cells of a job."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import product
from math import prod
from typing import Self

from matrix.errors import InputError
from matrix.releases.recipe import Recipe
from matrix.spec.job import Job
from matrix.spec.patterns import matches

CELL_LIMIT = 1_000_000
Values = tuple[str, ...]
"""Of the axes that a stage and its ancestors use."""


class Origin(StrEnum):
    SWEEP = "sweep"
    SEARCH = "search"
    PROBE = "probe"


@dataclass(frozen=True)
class Cell:
    target: str
    axes: tuple[tuple[str, str], ...]
    overrides: tuple[tuple[str, Recipe], ...] = ()
    """Stages whose environments are not the ones that the axes would give."""
    candidate: str = ""
    """In a reduction, what stands in for the model."""

    @cached_property
    def values(self) -> dict[str, str]:
        return dict(self.axes)

    def at(self, changes: Mapping[str, str]) -> Self:
        """The cell with other values for those of these axes that it has."""
        axes = tuple([(name, changes.get(name, value)) for name, value in self.axes])
        return type(self)(self.target, axes, self.overrides, self.candidate)

    def up_to(self, stage: str, job: Job) -> "Cell":
        """The cell that stops at an earlier stage."""
        return Cell(stage, tuple((name, self.values[name]) for name in job.axes_of(stage)))


def is_excluded(job: Job, cell: Cell) -> bool:
    return bool(job.excludes) and any(matches(entry, cell.values) for entry in job.excludes)


def sweep(job: Job, swept: Mapping[str, Sequence[str]]) -> list[Cell]:
    """Each target with every combination of the axes that it uses."""
    choices = {
        target: [[(name, value) for value in swept[name]] for name in job.axes_of(target)]
        for target in job.targets
    }
    count = sum(prod(map(len, axes)) for axes in choices.values())
    if count > CELL_LIMIT:
        raise InputError(
            f"{job.place}: {count:,} cells are more than the limit of {CELL_LIMIT:,}. "
            "Sweep fewer values: a search finds the releases between them."
        )
    every = (Cell(target, axes) for target in choices for axes in product(*choices[target]))
    return refuse_none(job, [cell for cell in every if not is_excluded(job, cell)])


def refuse_none(job: Job, cells: list[Cell]) -> list[Cell]:
    if cells:
        return cells
    raise InputError(f"{job.place}: every cell is excluded. Loosen an [[exclude]].")


def distinct_attempts(job: Job, cells: Sequence[Cell]) -> dict[str, set[Values]]:
    """The attempts that each stage needs when the cells share all that they can."""
    seen: dict[str, set[Values]] = {name: set() for name in job.stages}
    for _, stage, values in _stages_of(job, cells):
        seen[stage].add(values)
    return seen


def pioneers_first(job: Job, cells: Sequence[Cell]) -> list[Cell]:
    """Only so many cells are under way at once. As neighbours, all would wait for one export.

    So a cell comes the sooner, the earlier the stage that it is the first to need.
    """
    seen: set[tuple[str, Values]] = set()
    depths: dict[Cell, int] = {}
    for cell, stage, values in _stages_of(job, cells):
        if (stage, values) not in seen:
            seen.add((stage, values))
            depths.setdefault(cell, len(job.stages[stage].ancestors))
    return sorted(cells, key=lambda cell: depths.get(cell, len(job.stages)))


def _stages_of(job: Job, cells: Sequence[Cell]) -> Iterator[tuple[Cell, str, Values]]:
    axes = {name: job.axes_of(name) for name in job.stages}
    chains = {name: [stage.name for stage in job.chain(name)] for name in job.stages}
    for cell in cells:
        values = dict(cell.axes)
        for stage in chains[cell.target]:
            yield cell, stage, tuple([values.get(name, "") for name in axes[stage]])
