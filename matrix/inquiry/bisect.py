"""`matrix bisect` between two sets of axis values, or outwards from one."""

import asyncio
from collections.abc import Sequence

from matrix.errors import InputError
from matrix.inquiry.bridge import bisect_across, needs_bridge
from matrix.inquiry.claims import NoAnswer, Pair, failing_pairs, no_step, symptom_of
from matrix.inquiry.line import Lead, line_through
from matrix.inquiry.sweep import Inquiry
from matrix.inquiry.yanked import search_with_yanked
from matrix.plan.cells import Cell
from matrix.records import FindingKind
from matrix.releases.axis import Axis
from matrix.search.delta import minimise
from matrix.spec.ends import Pins
from matrix.spec.job import Job


def pairs_of(job: Job, axes: dict[str, Axis], cells: Sequence[Cell], pins: Pins) -> list[Pair]:
    """The two ends under every combination of the axes that they leave open."""
    good, bad = ({n: axes[n].chosen[v] for n, v in side.items()} for side in (pins.good, pins.bad))
    varied = [name for name in bad if good.get(name) != bad[name]]
    if not varied:
        raise InputError("--good and --bad are the same cell. Give one name two different values.")
    known = set(cells)
    pairs = [
        Pair(cell.at(good) if good else None, cell, job.moved_by(varied))
        for cell in cells
        if cell == cell.at(bad) and set(varied) & set(cell.values) and cell.at(good) in known
    ]
    if not pairs:
        raise InputError(f"{job.place}: an [[exclude]] covers one of the ends. Choose another.")
    return pairs


async def bisect(inquiry: Inquiry, pairs: Sequence[Pair], pins: Pins) -> None:
    """Search between the ends, and if they are dated, once more with yanked releases."""
    context, refusal, said = inquiry.context, None, len(inquiry.notes)
    try:
        await _search(inquiry, pairs, pins)
    except NoAnswer as reason:
        refusal = reason
    lines = [
        line_through(
            context, pair.bad, name, [end.values[name] for end in (pair.good, pair.bad) if end]
        )
        for pair in pairs
        for name in (_varied(pair) if pins.good else pins.bad.keys() & pair.bad.values.keys())
    ]
    if yanked := await search_with_yanked(inquiry, lines, outwards=not pins.good):
        if not inquiry.leads:
            del inquiry.notes[said:]  # They say that nothing was found.
        inquiry.leads[:0] = yanked
    elif refusal:
        raise refusal


async def _search(inquiry: Inquiry, pairs: Sequence[Pair], pins: Pins) -> None:
    context = inquiry.context
    valid = list(pairs) if inquiry.metric else await failing_pairs(context, pairs)
    # Pairs that fail alike are searched once, unless a single axis makes checking them cheap.
    distinct = {context.runner.results[pair.bad].outcome: pair for pair in valid[::-1]}.values()
    if not pins.good:
        for bad in (pair.bad for pair in distinct):
            lines = [
                line_through(context, bad, n, [bad.values[n]]) for n in pins.bad if n in bad.values
            ]
            await asyncio.gather(*(inquiry.follow(line, outwards=True) for line in lines))
    elif all(len(_varied(pair)) == 1 for pair in valid):
        await inquiry.search([(_varied(p)[0], (p.good, p.bad)) for p in valid if p.good])
    else:
        for pair in distinct:
            await _several(inquiry, pair)
    if inquiry.metric and not inquiry.leads:
        raise NoAnswer(no_step(context, pairs[0], inquiry.metric))
    values = {name: value for pair in valid[::-1] for name, value in pair.bad.axes}
    inquiry.leads.sort(key=lambda lead: _remoteness(lead, values))


async def _several(inquiry: Inquiry, pair: Pair) -> None:
    """Find the changes that make the good end bad, then search along each with the others made."""
    assert pair.good, "only two ends can differ in several axes"
    good, bad = pair.good, pair.bad
    if await needs_bridge(inquiry.context, pair):
        await bisect_across(inquiry, good, bad)
        return
    symptom = await symptom_of(inquiry.context, pair, inquiry.metric)

    def making(changes: frozenset[str]) -> Cell:
        return good.at({name: bad.values[name] for name in changes})

    async def matters(changes: frozenset[str]) -> bool:
        return bool(changes) and bool(await symptom.shows(making(changes)))

    left = _varied(pair)
    while await matters(frozenset(left)):
        members = await minimise(left, matters)
        left = [name for name in left if name not in members]
        for name in members:
            ends = [good.values[name], bad.values[name]]
            await inquiry.follow(
                line_through(inquiry.context, making(frozenset(members)), name, ends)
            )


def _varied(pair: Pair) -> list[str]:
    return [n for n, value in pair.bad.axes if pair.good and pair.good.values[n] != value]


def _remoteness(lead: Lead, bad: dict[str, str]) -> tuple[bool, int]:
    """The answer comes first: the break or fix that is nearest to the bad end."""
    place = lead.line.values.index
    distance = abs(place(bad[lead.line.axis]) - place(lead.bad.values[lead.line.axis]))
    return lead.finding.kind is FindingKind.CHANGE, distance
