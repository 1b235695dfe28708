"""Turns leads into findings: one for each boundary, with what it requires and what caused it."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace

from matrix.inquiry.cause import with_cause
from matrix.inquiry.line import Lead
from matrix.lab.lab import Lab
from matrix.plan.cells import is_excluded
from matrix.records import Finding, FindingKind
from matrix.report.words import short


async def explain(lab: Lab, leads: Iterable[Lead]) -> list[Finding]:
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
    return list(await asyncio.gather(*(_explain(lab, group) for group in groups.values())))


async def _explain(lab: Lab, leads: Sequence[Lead]) -> Finding:
    lead = leads[0]
    with lab.progress.searching(lead.line.axis, f"why {short(lead.finding.after)} differs"):
        return await with_cause(lab, lead, await _with_requires(lab, leads))


async def _with_requires(lab: Lab, leads: Sequence[Lead]) -> Finding:
    """An axis is required once one of its values has been shown to be free of the failure."""
    lead, finding = leads[0], leads[0].finding
    requires, works = dict(finding.requires), list(finding.works)
    for name in lab.job.axes_of(finding.stage):
        if name == finding.axis or name not in lead.bad.values:
            continue
        axis = lab.axes[name]
        needed = {other.bad.values[name] for other in leads}
        cells = {value: lead.bad.at({name: value}) for value in axis.swept if value not in needed}
        cells = {value: cell for value, cell in cells.items() if not is_excluded(lab.job, cell)}
        if finding.metric:
            # Every swept line was searched, so a value with no lead has no step here.
            free = [v for v, c in cells.items() if c in lab.results and not lab.results[c].fault]
        else:
            shown = await asyncio.gather(*map(lead.symptom.shows, cells.values()))
            needed |= {value for value, shows in zip(cells, shown, strict=True) if shows}
            free = [v for v in cells if v not in needed and await lead.symptom.is_absent(cells[v])]
            passing = [value for value in free if not lab.results[cells[value]].fault]
            pin = axis.requirement if axis.spec.kind.installs else f"{name}={{}}".format
            works += map(pin, passing[-1:])
        if free:
            requires[name] = sorted(needed, key=axis.position.__getitem__)
    return replace(finding, requires=requires, works=works)
