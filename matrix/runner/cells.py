"""Lists a job's cells: every combination of its axes, or a sample that covers every pair."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations, product
from math import prod

from matrix.config.job import Job, Pattern
from matrix.config.patterns import matches
from matrix.errors import InputError
from matrix.records import Cell

CELL_LIMIT, PAIR_LIMIT = 1_000_000, 20_000
Values = tuple[str, ...]
"""The values of the axes that a stage and its ancestors use."""


def is_excluded(job: Job, cell: Cell) -> bool:
    """Whether an `[[exclude]]` of the job covers the cell."""
    return bool(job.excludes) and any(matches(pattern, cell.values) for pattern in job.excludes)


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
    return _at_least_one(job, [cell for cell in every if not is_excluded(job, cell)])


def _at_least_one(job: Job, cells: list[Cell]) -> list[Cell]:
    if cells:
        return cells
    raise InputError(f"{job.place}: every cell is excluded. Loosen an [[exclude]].")


def distinct_attempts(job: Job, cells: Sequence[Cell]) -> dict[str, set[Values]]:
    """The attempts that each stage needs when the cells share all that they can."""
    seen: dict[str, set[Values]] = {name: set() for name in job.stages}
    for _, stage, values in _stages_of(job, cells):
        seen[stage].add(values)
    return seen


def widest_first(job: Job, cells: Sequence[Cell]) -> list[Cell]:
    """Order the cells by the earliest stage that each is the first to need.

    Only so many cells are under way at once. As neighbours, all would wait for one export.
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


def sample(job: Job, swept: Mapping[str, Sequence[str]]) -> list[Cell]:
    """Cells that cover every pair of values. They are the same each time, and so are reused."""
    cells = []
    for target in job.targets:
        axes = {name: list(swept[name]) for name in job.axes_of(target)}
        rows = sorted([row[name] for name in axes] for row in _rows(job, axes))
        cells += [Cell(target, tuple(zip(axes, row, strict=True))) for row in rows]
    return _at_least_one(job, [cell for cell in cells if not is_excluded(job, cell)])


def _rows(job: Job, axes: dict[str, list[str]]) -> list[dict[str, str]]:
    import covertable

    if len(axes) < 2:
        return [{name: value} for name in axes for value in axes[name]] or [{}]
    pairs = sum(len(one) * len(other) for one, other in combinations(axes.values(), 2))
    if pairs > PAIR_LIMIT:
        raise InputError(
            f"{job.place}: {pairs:,} pairs of values are more than the limit of {PAIR_LIMIT:,}. "
            "Sweep fewer values: a search finds the releases between them."
        )
    constraints = [
        {"operator": "fn", "requires": list(pattern.axes), "evaluate": partial(_allows, pattern)}
        for pattern in job.excludes
        if pattern.axes.keys() <= axes.keys()
    ]
    return list(covertable.make(axes, constraints=constraints))


def _allows(pattern: Pattern, row: Mapping[str, str]) -> bool:
    return not matches(pattern, row)
