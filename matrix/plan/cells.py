"""The cells of a job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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

    @cached_property
    def values(self) -> dict[str, str]:
        return dict(self.axes)

    def at(self, changes: Mapping[str, str]) -> Self:
        """The cell with other values for those of these axes that it has."""
        return replace(self, axes=tuple((name, changes.get(name, v)) for name, v in self.axes))

    def up_to(self, stage: str, job: Job) -> "Cell":
        """The cell that stops at an earlier stage."""
        return Cell(stage, tuple((name, self.values[name]) for name in job.axes_of(stage)))


def is_excluded(job: Job, cell: Cell) -> bool:
    return any(matches(entry, cell.values) for entry in job.excludes)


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


def distinct_attempts(job: Job, cells: Sequence[Cell]) -> dict[str, int]:
    """How many attempts each stage needs when the cells share all that they can."""
    chains = {target: job.chain(target) for target in job.targets}
    axes = {name: job.axes_of(name) for name in job.stages}
    seen: dict[str, set[tuple[str, ...]]] = {name: set() for name in job.stages}
    for cell in cells:
        for stage in chains[cell.target]:
            seen[stage.name].add(tuple(cell.values[name] for name in axes[stage.name]))
    return {name: len(combinations) for name, combinations in seen.items()}
