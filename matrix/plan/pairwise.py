"""A few cells among which every pair of values that the exclusions allow occurs."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations

from matrix.errors import InputError
from matrix.plan.cells import Cell, is_excluded, refuse_none
from matrix.spec.job import Job, Pattern
from matrix.spec.patterns import matches

PAIR_LIMIT = 20_000


def sample(job: Job, swept: Mapping[str, Sequence[str]]) -> list[Cell]:
    """The same job gives the same cells, so that a repeat reuses them."""
    cells = []
    for target in job.targets:
        axes = {name: list(swept[name]) for name in job.axes_of(target)}
        rows = sorted([row[name] for name in axes] for row in _rows(job, axes))
        cells += [Cell(target, tuple(zip(axes, row, strict=True))) for row in rows]
    return refuse_none(job, [cell for cell in cells if not is_excluded(job, cell)])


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
        {"operator": "fn", "requires": list(entry.axes), "evaluate": partial(_allows, entry)}
        for entry in job.excludes
        if entry.axes.keys() <= axes.keys()
    ]
    return list(covertable.make(axes, constraints=constraints))


def _allows(entry: Pattern, row: Mapping[str, str]) -> bool:
    return not matches(entry, row)
