"""Searches by date once more, with the releases that have been yanked since.

An install got such a release until the day of its yank, which no index tells. So neither view of
a day is known to be the true one, and a finding that holds in only one of them says so.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial

from packaging.version import Version

from matrix.bisection.bisector import Bisector
from matrix.bisection.context import SearchContext
from matrix.bisection.line import AxisLine, Boundary, line_of, rows_of
from matrix.envs.lock import is_url
from matrix.formatting import error_line, short
from matrix.records import Cell


async def search_with_yanked(
    bisector: Bisector, lines: Sequence[AxisLine], *, outwards: bool = False
) -> list[Boundary]:
    """Search the dated ones of these lines with yanked releases, and return the new boundaries.

    The bisector has already searched without them. Its boundaries get a note if that mattered.
    """
    context = bisector.context
    added: list[Boundary] = []
    for line in lines:
        if not await _may_differ(context, line, outwards=outwards):
            continue
        again = Bisector(context, bisector.metric, is_saved=False)
        await again.follow(_with_yanked(context, line), outwards=outwards)
        usual = [boundary for boundary in bisector.boundaries if _is_on(boundary, line)]
        for boundary in usual:
            if _identity(boundary) not in map(_identity, again.boundaries):
                boundary.finding.notes.extend(await _note(context, boundary, found_with=False))
        for boundary in again.boundaries:
            plain = (replace(cell, overrides=()) for cell in (boundary.good, boundary.bad))
            is_known = _identity(boundary) in map(_identity, [*bisector.boundaries, *added])
            if not (is_known or await boundary.symptom.tells_apart(*plain)):
                boundary.finding.notes.extend(await _note(context, boundary, found_with=True))
                added.append(boundary)
    return added


async def search_swept_dates(bisector: Bisector, cells: Sequence[Cell]) -> None:
    """`search_with_yanked` along a sweep's `date` axis."""
    lines = [line_of(bisector.context, row) for row in rows_of(cells) if row[0] == "date"]
    bisector.boundaries += await search_with_yanked(bisector, lines)


async def _may_differ(context: SearchContext, line: AxisLine, *, outwards: bool) -> bool:
    """Whether a yanked release is in the lock of an end, or was uploaded between two days."""
    ends = [line.cell(position) for position in line.start]
    if "date" not in ends[0].values and context.job.as_of in (None, "now"):
        return False
    with_yanked = [_yanked_cell(context, cell) for cell in ends]
    chains = await asyncio.gather(*map(context.runner.plan, with_yanked))
    if any([await _yanked_in(context, cell) for cell in with_yanked]):
        return True
    if line.axis != "date":
        return False
    first, last = (0, -1) if outwards else (line.start[0], line.start[-1])
    since, until = (f"{line.values[p]}T23:59:59.999999+00:00" for p in (first, last))
    locks = [task.spec.lock for chain in chains for task in chain.tasks]
    names = {name for lock in locks for name, v in lock.pypi_packages.items() if not is_url(v)}
    await context.locks.in_thread(lambda: context.locks.index.read(names))
    return any(
        datetime.fromisoformat(since) < file.upload_time <= datetime.fromisoformat(until)
        for name in names
        for release in context.locks.index.releases(name).values()
        for file in release.files
        if file.is_yanked and file.upload_time
    )


def _with_yanked(context: SearchContext, line: AxisLine) -> AxisLine:
    return replace(
        line,
        cell_at=lambda value: _yanked_cell(context, line.cell_at(value)),
        beside=lambda value, others: _yanked_cell(context, line.cell_at(value).at(others)),
    )


def _yanked_cell(context: SearchContext, cell: Cell) -> Cell:
    recipes = ((s.name, context.planner.recipe(s, cell)) for s in context.job.chain(cell.target))
    overrides = tuple((name, replace(r, yanked=bool(r.as_of))) for name, r in recipes)
    return replace(cell, overrides=overrides)


async def _yanked_in(context: SearchContext, cell: Cell) -> list[str]:
    """The releases of which the cell's locks have a yanked file."""
    index, found = context.locks.index, []
    for task in (await context.runner.plan(cell)).tasks:
        lock = task.spec.lock
        pins = {
            name: version for name, version in lock.pypi_packages.items() if not is_url(version)
        }
        await context.locks.in_thread(partial(index.read, pins))
        found += [
            f"{name} {version}"
            for name, version in pins.items()
            for file in index.releases(name)[Version(version)].files
            if file.is_yanked and file.filename in (lock.hashes or {}).get(name, ())
        ]
    return found


async def _note(context: SearchContext, boundary: Boundary, *, found_with: bool) -> list[str]:
    """Which yanked releases the two sides have, and what the sides give in the other view."""
    found = boundary.finding
    plain = [replace(cell, overrides=()) for cell in found.cells]
    with_yanked = [_yanked_cell(context, cell) for cell in plain]
    names = sorted({name for cell in with_yanked for name in await _yanked_in(context, cell)})
    if not names:
        return []
    results, cells = [], plain if found_with else with_yanked
    for value, cell in zip((found.before, found.after), cells, strict=True):
        result = await context.runner.run(cell)
        error = result.fault and error_line(result.fault.signature, result.fault.message)
        how = f"gives {result.status} ({error})" if error else "passes"
        if found.metric and not result.fault:
            how = f"gives {result.metrics.get(found.metric.name, 'no value')}"
        results.append(f"{short(value)} {how}")
    this, other = ("before", "without") if found_with else ("after", "with")
    return [
        f"{' and '.join(names)} {'were' if names[1:] else 'was'} yanked, on a day that is unknown. "
        f"This holds for an install {this} the yank; "
        f"{other} {'them' if names[1:] else 'it'}, {' and '.join(results)}"
    ]


def _is_on(boundary: Boundary, line: AxisLine) -> bool:
    bad = boundary.bad
    return boundary.line.axis == line.axis and bad == line.cell_at(bad.values[line.axis])


def _identity(boundary: Boundary) -> tuple[object, ...]:
    found = boundary.finding
    return found.kind, found.axis, found.before, found.after, found.stage
