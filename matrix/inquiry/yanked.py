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

from matrix.cache.lock import is_url
from matrix.inquiry.context import SearchContext
from matrix.inquiry.line import Lead, Line, line_through
from matrix.inquiry.sweep import Inquiry, rows_of
from matrix.plan.cells import Cell
from matrix.words import error_line, short


async def search_with_yanked(
    inquiry: Inquiry, lines: Sequence[Line], *, outwards: bool = False
) -> list[Lead]:
    """Follow the dated ones of these lines with yanked releases. Returns the leads that are new.

    The inquiry has already searched without them. Its leads get a note if that mattered.
    """
    context = inquiry.context
    added: list[Lead] = []
    for line in lines:
        if not await _may_differ(context, line, outwards=outwards):
            continue
        again = Inquiry(context, inquiry.metric, is_saved=False)
        await again.follow(_with_yanked(context, line), outwards=outwards)
        usual = [lead for lead in inquiry.leads if _is_on(lead, line)]
        for lead in usual:
            if _place(lead) not in map(_place, again.leads):
                lead.finding.notes.extend(await _note(context, lead, found_with=False))
        for lead in again.leads:
            plain = (replace(cell, overrides=()) for cell in (lead.good, lead.bad))
            is_known = _place(lead) in map(_place, [*inquiry.leads, *added])
            if not (is_known or await lead.symptom.parts(*plain)):
                lead.finding.notes.extend(await _note(context, lead, found_with=True))
                added.append(lead)
    return added


async def search_swept_dates(inquiry: Inquiry, cells: Sequence[Cell]) -> None:
    """`search_with_yanked` along a sweep's `date` axis."""
    lines = [
        line_through(inquiry.context, row[0], axis, (cell.values[axis] for cell in row))
        for axis, row in rows_of(cells)
        if axis == "date"
    ]
    inquiry.leads += await search_with_yanked(inquiry, lines)


async def _may_differ(context: SearchContext, line: Line, *, outwards: bool) -> bool:
    """Whether a yanked release is in the lock of an end, or was uploaded between two days."""
    ends = [line.cell(position) for position in line.start]
    if "date" not in ends[0].values and context.job.as_of in (None, "now"):
        return False
    chains = await asyncio.gather(
        *(context.runner.plan(_yanked_cell(context, cell)) for cell in ends)
    )
    if any([await _yanked_in(context, _yanked_cell(context, cell)) for cell in ends]):
        return True
    if line.axis != "date":
        return False
    first, last = (0, -1) if outwards else (line.start[0], line.start[-1])
    since, until = (f"{line.values[p]}T23:59:59.999999+00:00" for p in (first, last))
    locks = [work.spec.lock for chain in chains for work in chain.works]
    names = {name for lock in locks for name, v in lock.packages.items() if not is_url(v)}
    await context.locks.in_thread(lambda: context.locks.index.read(names))
    return any(
        datetime.fromisoformat(since) < file.upload_time <= datetime.fromisoformat(until)
        for name in names
        for release in context.locks.index.releases(name).values()
        for file in release.files
        if file.is_yanked and file.upload_time
    )


def _with_yanked(context: SearchContext, line: Line) -> Line:
    return replace(
        line,
        cell_at=lambda value: _yanked_cell(context, line.cell_at(value)),
        beside=lambda value, others: _yanked_cell(context, line.cell_at(value).at(others)),
    )


def _yanked_cell(context: SearchContext, cell: Cell) -> Cell:
    recipes = (
        (stage.name, context.planner.recipe(stage, cell))
        for stage in context.job.chain(cell.target)
    )
    overrides = tuple((name, replace(r, yanked=bool(r.as_of))) for name, r in recipes)
    return replace(cell, overrides=overrides)


async def _yanked_in(context: SearchContext, cell: Cell) -> list[str]:
    """The releases of which the cell's locks have a yanked file."""
    index, found = context.locks.index, []
    for work in (await context.runner.plan(cell)).works:
        lock = work.spec.lock
        pins = {name: version for name, version in lock.packages.items() if not is_url(version)}
        await context.locks.in_thread(partial(index.read, pins))
        found += [
            f"{name} {version}"
            for name, version in pins.items()
            for file in index.releases(name)[Version(version)].files
            if file.is_yanked and file.filename in (lock.hashes or {}).get(name, ())
        ]
    return found


async def _note(context: SearchContext, lead: Lead, *, found_with: bool) -> list[str]:
    """Which yanked releases the two sides have, and what the sides give in the other view."""
    found = lead.finding
    plain = [replace(cell, overrides=()) for cell in found.cells]
    seeing = [_yanked_cell(context, cell) for cell in plain]
    names = sorted({name for cell in seeing for name in await _yanked_in(context, cell)})
    if not names:
        return []
    results = []
    for value, cell in zip(
        (found.before, found.after), plain if found_with else seeing, strict=True
    ):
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


def _is_on(lead: Lead, line: Line) -> bool:
    return lead.line.axis == line.axis and lead.bad == line.cell_at(lead.bad.values[line.axis])


def _place(lead: Lead) -> tuple[object, ...]:
    found = lead.finding
    return found.kind, found.axis, found.before, found.after, found.stage
