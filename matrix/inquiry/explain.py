"""Turns leads into findings: one for each boundary, with what it requires and what caused it."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace

from matrix.inquiry.cause import with_cause
from matrix.inquiry.line import Lead, pin
from matrix.lab.lab import Lab
from matrix.plan.cells import is_excluded
from matrix.records import Finding, FindingKind
from matrix.words import short


async def explain(lab: Lab, leads: Iterable[Lead]) -> list[Finding]:
    """The finding of each group of leads, with what it requires and what caused it."""
    return list(await asyncio.gather(*(_explain(lab, group) for group in grouped(leads))))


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


async def _explain(lab: Lab, leads: Sequence[Lead]) -> Finding:
    lead = leads[0]
    with lab.progress.searching(lead.line.axis, f"why {short(lead.finding.after)} differs"):
        return await with_cause(lab, lead, await _with_requires(lab, leads))


async def _with_requires(lab: Lab, leads: Sequence[Lead]) -> Finding:
    """An axis is required once the boundary has been shown not to hold at one of its values."""
    lead, finding = leads[0], leads[0].finding
    requires, works = dict(finding.requires), list(finding.works)
    for name in lab.job.axes_of(finding.stage):
        if name == finding.axis or name not in lead.bad.values:
            continue
        axis = lab.axes[name]
        holds: dict[str, bool | None] = {other.bad.values[name]: True for other in leads}
        pairs = {
            value: cells
            for value in axis.swept
            for cells in [lead.sides_at({name: value})]
            if value not in holds and not any(is_excluded(lab.job, cell) for cell in cells)
        }
        answers = await asyncio.gather(*(lead.symptom.parts(*cells) for cells in pairs.values()))
        holds.update(zip(pairs, answers, strict=True))
        if free := [value for value in pairs if holds[value] is False]:
            requires[name] = sorted(filter(holds.get, holds), key=axis.position.__getitem__)
            passing = [value for value in free if not lab.results[pairs[value][1]].fault]
            works += [pin(lab, name, value) for value in passing[-1:]]
    return replace(finding, requires=requires, works=works)
