"""Turns leads into findings: one for each boundary, with what it requires and what caused it."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace

from matrix.inquiry.cause import with_cause
from matrix.inquiry.context import SearchContext
from matrix.inquiry.line import Lead, pin
from matrix.plan.cells import is_excluded
from matrix.records import Finding, FindingKind
from matrix.words import short


async def explain(context: SearchContext, leads: Iterable[Lead]) -> list[Finding]:
    """The finding of each group of leads, with what it requires and what caused it."""
    return list(await asyncio.gather(*(_explain(context, group) for group in grouped(leads))))


def grouped(leads: Iterable[Lead]) -> list[list[Lead]]:
    """Leads that differ only in the other axes, or in the target, are one finding."""
    groups: dict[object, list[Lead]] = {}
    # A failing stage that one target sees as a break, another may see as a change.
    for lead in sorted(leads, key=lambda lead: lead.finding.kind is FindingKind.CHANGE):
        found = lead.finding
        fault = found.attempt and found.attempt.fault
        what = (fault and fault.signature) or (found.metric and found.metric.direction)
        groups.setdefault((found.axis, found.before, found.after, found.stage, what), []).append(
            lead
        )
    return list(groups.values())


async def _explain(context: SearchContext, leads: Sequence[Lead]) -> Finding:
    lead = leads[0]
    with context.progress.searching(lead.line.axis, f"why {short(lead.finding.after)} differs"):
        return await with_cause(context, lead, await _with_requires(context, leads))


async def _with_requires(context: SearchContext, leads: Sequence[Lead]) -> Finding:
    """An axis is required once the boundary has been shown not to hold at one of its values."""
    lead, finding = leads[0], leads[0].finding
    requires, works = dict(finding.requires), list(finding.works)
    for name in context.job.axes_of(finding.stage):
        if name == finding.axis or name not in lead.bad.values:
            continue
        axis = context.axes[name]
        holds: dict[str, bool | None] = {other.bad.values[name]: True for other in leads}
        pairs = {
            value: cells
            for value in axis.swept
            for cells in [lead.sides_at({name: value})]
            if value not in holds and not any(is_excluded(context.job, cell) for cell in cells)
        }
        answers = await asyncio.gather(*(lead.symptom.parts(*cells) for cells in pairs.values()))
        holds.update(zip(pairs, answers, strict=True))
        if free := [value for value in pairs if holds[value] is False]:
            requires[name] = sorted(filter(holds.get, holds), key=axis.position.__getitem__)
            passing = [value for value in free if not context.runner.results[pairs[value][1]].fault]
            works += [pin(context, name, value) for value in passing[-1:]]
    return replace(finding, requires=requires, works=works)
