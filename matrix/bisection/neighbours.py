"""Sampled cells have no neighbours, so a search after a sample first gives its failures some.

A star is a failing cell with all the cells that differ from it in one axis. Its arms are rows
like those of a full sweep, and show which values the failure needs.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matrix.bisection.context import SearchContext
from matrix.failures.status import Outcome
from matrix.records import Cell, Result
from matrix.runner.cells import is_excluded


@dataclass(frozen=True)
class Neighbourhood:
    centre: Result
    cells: list[Cell]
    needs: Mapping[str, set[str]]
    """For each axis along which the failure goes away, the values at which it stays."""

    def explains(self, result: Result) -> bool:
        return (
            bool(self.needs)
            and (result.cell.target, result.outcome)
            == (self.centre.cell.target, self.centre.outcome)
            and all(result.cell.values[name] in self.needs[name] for name in self.needs)
        )


async def with_neighbours(
    context: SearchContext, sampled: Sequence[Cell], *, for_metric: bool
) -> list[Cell]:
    """The sample, and a star for each failure in it that no other star explains.

    A step in a metric is looked for on the star of each target's first passing cell.
    """
    results = [
        context.runner.results[cell]
        for cell in sampled
        if context.runner.results[cell].status.is_evidence
    ]
    if for_metric:
        passing = {r.cell.target: r for r in reversed(results) if not r.fault}
        return [
            cell for result in passing.values() for cell in (await _star(context, result)).cells
        ]
    stars: list[Neighbourhood] = []
    failures = [(result, _nearest_unlike(result, results)) for result in results if result.fault]
    for result, unlike in sorted(failures, key=lambda pair: len(_apart(pair[0].cell, pair[1]))):
        # Where no cell is unlike it, one star is enough to show that no axis is the cause.
        is_known = unlike is None and any(s.centre.outcome == result.outcome for s in stars)
        if is_known or any(star.explains(result) for star in stars):
            continue
        stars.append(star := await _star(context, result))
        # With two reasons to fail, no single change helps: walk towards the cell that is unlike.
        for name in _apart(result.cell, unlike):
            step = context.runner.results.get(
                star.centre.cell.at({name: (unlike or result.cell).values[name]})
            )
            if not star.needs and step and step.outcome == result.outcome:
                stars.append(star := await _star(context, step))
    return list(dict.fromkeys([*(cell for star in stars for cell in star.cells), *sampled]))


async def _star(context: SearchContext, centre: Result) -> Neighbourhood:
    arms = {
        name: [
            cell
            for value in context.axes[name].swept
            if not is_excluded(context.job, cell := centre.cell.at({name: value}))
        ]
        for name in centre.cell.values
    }
    cells = [cell for arm in arms.values() for cell in arm]
    await asyncio.gather(*(context.runner.run(cell) for cell in set(cells)))
    needs = {}
    for name, arm in arms.items():
        seen = _outcomes(context, name, arm)
        if len(set(seen.values())) > 1:
            needs[name] = {value for value, outcome in seen.items() if outcome == centre.outcome}
    return Neighbourhood(centre, cells, needs)


def _outcomes(context: SearchContext, name: str, arm: Sequence[Cell]) -> dict[str, Outcome]:
    results = (context.runner.results[cell] for cell in arm)
    return {r.cell.values[name]: r.outcome for r in results if r.status.is_evidence}


def _nearest_unlike(failure: Result, results: Sequence[Result]) -> Cell | None:
    others = [r for r in results if r.cell.target == failure.cell.target]
    unlike = (other.cell for other in others if other.outcome != failure.outcome)
    return min(unlike, key=lambda cell: len(_apart(failure.cell, cell)), default=None)


def _apart(cell: Cell, other: Cell | None) -> list[str]:
    return [name for name, value in cell.axes if other and other.values[name] != value]
