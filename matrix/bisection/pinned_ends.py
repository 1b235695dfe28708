"""`matrix bisect` between two sets of axis values, or outwards from one."""

import asyncio
from collections.abc import Sequence

from matrix.bisection.algorithms.delta_debugging import minimise
from matrix.bisection.algorithms.observations import spread, untested
from matrix.bisection.bisector import Bisector
from matrix.bisection.check_ends import Ends, NoAnswer, check_ends, no_step, symptom_of
from matrix.bisection.context import SearchContext
from matrix.bisection.line import Boundary, line_through
from matrix.bisection.python_ends import bisect_across, needs_bridge
from matrix.bisection.yanked import search_with_yanked
from matrix.config.ends import PinnedEnds
from matrix.config.job import Axis, Job
from matrix.errors import InputError
from matrix.records import Cell, FindingKind


def ends_of(job: Job, axes: dict[str, Axis], cells: Sequence[Cell], pins: PinnedEnds) -> list[Ends]:
    """The two ends under every combination of the axes that they leave open."""
    good, bad = ({n: axes[n].chosen[v] for n, v in side.items()} for side in (pins.good, pins.bad))
    varied = [name for name in bad if good.get(name) != bad[name]]
    if not varied:
        raise InputError("--good and --bad are the same cell. Give one name two different values.")
    known = set(cells)
    pairs = [
        Ends(cell.at(good) if good else None, cell, job.moved_by(varied))
        for cell in cells
        if cell == cell.at(bad) and set(varied) & set(cell.values) and cell.at(good) in known
    ]
    if not pairs:
        raise InputError(f"{job.place}: an [[exclude]] covers one of the ends. Choose another.")
    return pairs


def first_probes(context: SearchContext, pair: Ends) -> list[Cell]:
    """The cells that come next if the ends disagree, where they differ in one axis alone."""
    if not pair.good or len(names := _varied(pair)) != 1:
        return []
    line = line_through(
        context, pair.bad, names[0], (c.values[names[0]] for c in (pair.good, pair.bad))
    )
    between = untested({}, line.start[0], line.start[-1])
    return list(map(line.cell, spread(between, max(1, context.idle_cores()))))


async def bisect_pins(bisector: Bisector, pairs: Sequence[Ends], pins: PinnedEnds) -> None:
    """Search between the ends, and if they are dated, once more with yanked releases."""
    context, refusal, said = bisector.context, None, len(bisector.notes)
    try:
        await _search(bisector, pairs, pins)
    except NoAnswer as reason:
        refusal = reason
    lines = [
        line_through(context, pair.bad, name, [c.values[name] for c in (pair.good, pair.bad) if c])
        for pair in pairs
        for name in (_varied(pair) if pins.good else pins.bad.keys() & pair.bad.values.keys())
    ]
    if yanked := await search_with_yanked(bisector, lines, outwards=not pins.good):
        if not bisector.boundaries:
            del bisector.notes[said:]  # They say that nothing was found.
        bisector.boundaries[:0] = yanked
    elif refusal:
        raise refusal


async def _search(bisector: Bisector, pairs: Sequence[Ends], pins: PinnedEnds) -> None:
    context = bisector.context
    valid = list(pairs) if bisector.metric else await check_ends(context, pairs)
    # Pairs that fail alike are searched once, unless a single axis makes checking them cheap.
    distinct = {context.runner.results[pair.bad].outcome: pair for pair in valid[::-1]}.values()
    if not pins.good:
        for bad in (pair.bad for pair in distinct):
            names = [name for name in pins.bad if name in bad.values]
            lines = [line_through(context, bad, name, [bad.values[name]]) for name in names]
            await asyncio.gather(*(bisector.follow(line, outwards=True) for line in lines))
    elif all(len(_varied(pair)) == 1 for pair in valid):
        await bisector.search([(_varied(p)[0], (p.good, p.bad)) for p in valid if p.good])
    else:
        for pair in distinct:
            await _search_several_axes(bisector, pair)
    if bisector.metric and not bisector.boundaries:
        raise NoAnswer(no_step(context, pairs[0], bisector.metric))
    values = {name: value for pair in valid[::-1] for name, value in pair.bad.axes}
    bisector.boundaries.sort(key=lambda boundary: _remoteness(boundary, values))


async def _search_several_axes(bisector: Bisector, pair: Ends) -> None:
    """Find the changes that make the good end bad, then search along each with the others made."""
    assert pair.good, "only two ends can differ in several axes"
    good, bad = pair.good, pair.bad
    if await needs_bridge(bisector.context, pair):
        await bisect_across(bisector, good, bad)
        return
    symptom = await symptom_of(bisector.context, pair, bisector.metric)

    def making(changes: frozenset[str]) -> Cell:
        return good.at({name: bad.values[name] for name in changes})

    async def matters(changes: frozenset[str]) -> bool:
        return bool(changes) and bool(await symptom.shows(making(changes)))

    left = _varied(pair)
    while await matters(frozenset(left)):
        culprits = await minimise(left, matters)
        left = [name for name in left if name not in culprits]
        cell = making(frozenset(culprits))
        for name in culprits:
            ends = [good.values[name], bad.values[name]]
            await bisector.follow(line_through(bisector.context, cell, name, ends))


def _varied(pair: Ends) -> list[str]:
    return [n for n, value in pair.bad.axes if pair.good and pair.good.values[n] != value]


def _remoteness(boundary: Boundary, bad: dict[str, str]) -> tuple[bool, int]:
    """The answer comes first: the break or fix that is nearest to the bad end."""
    axis, position = boundary.line.axis, boundary.line.values.index
    distance = abs(position(bad[axis]) - position(boundary.bad.values[axis]))
    return boundary.finding.kind is FindingKind.CHANGE, distance
