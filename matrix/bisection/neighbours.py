"""Runs the neighbours of a sample's failures, so that a search has rows as after a full sweep."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matrix.bisection.context import SearchContext
from matrix.failures.status import Outcome
from matrix.records import Cell, Result
from matrix.runner.cells import is_excluded


@dataclass(frozen=True)
class Neighbourhood:
    """A cell, and all that differ from it in one axis. They show what a failure needs."""

    centre: Result
    cells: list[Cell]
    needs: Mapping[str, set[str]]
    """For each axis along which the failure goes away, the values at which it stays."""

    def explains(self, result: Result) -> bool:
        cell, centre = result.cell, self.centre
        is_alike = (cell.target, result.outcome) == (centre.cell.target, centre.outcome)
        needs = self.needs
        return bool(needs) and is_alike and all(cell.values[n] in needs[n] for n in needs)


async def with_neighbours(
    context: SearchContext, sampled: Sequence[Cell], *, for_metric: bool
) -> list[Cell]:
    """The sample, and the neighbourhood of each failure in it that no other one explains.

    A step in a metric is looked for around each target's first passing cell.
    """
    known = context.runner.results
    results = [known[cell] for cell in sampled if known[cell].status.is_evidence]
    if for_metric:
        passing = {r.cell.target: r for r in reversed(results) if not r.fault}
        return [c for r in passing.values() for c in (await _neighbourhood(context, r)).cells]
    found: list[Neighbourhood] = []
    failures = [(result, _nearest_unlike(result, results)) for result in results if result.fault]
    for result, unlike in sorted(
        failures, key=lambda pair: len(_differing_axes(pair[0].cell, pair[1]))
    ):
        # Where no cell is unlike it, one of them shows that no axis is the cause.
        is_known = unlike is None and any(s.centre.outcome == result.outcome for s in found)
        if is_known or any(around.explains(result) for around in found):
            continue
        found.append(around := await _neighbourhood(context, result))
        # With two reasons to fail, no single change helps: walk towards the cell that is unlike.
        for name in _differing_axes(result.cell, unlike):
            step = known.get(around.centre.cell.at({name: (unlike or result.cell).values[name]}))
            if not around.needs and step and step.outcome == result.outcome:
                found.append(around := await _neighbourhood(context, step))
    return list(dict.fromkeys([*(cell for around in found for cell in around.cells), *sampled]))


async def _neighbourhood(context: SearchContext, centre: Result) -> Neighbourhood:
    rows = {
        name: [
            cell
            for value in context.axes[name].swept
            if not is_excluded(context.job, cell := centre.cell.at({name: value}))
        ]
        for name in centre.cell.values
    }
    cells = [cell for row in rows.values() for cell in row]
    await asyncio.gather(*(context.runner.run(cell) for cell in set(cells)))
    needs = {}
    for name, row in rows.items():
        seen = _outcomes(context, name, row)
        if len(set(seen.values())) > 1:
            needs[name] = {value for value, outcome in seen.items() if outcome == centre.outcome}
    return Neighbourhood(centre, cells, needs)


def _outcomes(context: SearchContext, name: str, row: Sequence[Cell]) -> dict[str, Outcome]:
    results = (context.runner.results[cell] for cell in row)
    return {r.cell.values[name]: r.outcome for r in results if r.status.is_evidence}


def _nearest_unlike(failure: Result, results: Sequence[Result]) -> Cell | None:
    others = [r for r in results if r.cell.target == failure.cell.target]
    unlike = (other.cell for other in others if other.outcome != failure.outcome)
    return min(unlike, key=lambda cell: len(_differing_axes(failure.cell, cell)), default=None)


def _differing_axes(cell: Cell, other: Cell | None) -> list[str]:
    return [name for name, value in cell.axes if other and other.values[name] != value]
