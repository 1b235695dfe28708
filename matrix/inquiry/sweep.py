"""The search after a sweep: wherever neighbouring cells of one target disagree."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from matrix.inquiry.context import SearchContext
from matrix.inquiry.explain import explain, grouped
from matrix.inquiry.gauge import Gauge
from matrix.inquiry.line import Lead, Line, line_through
from matrix.inquiry.stars import with_neighbours
from matrix.inquiry.survey import Survey
from matrix.inquiry.symptom import evidence
from matrix.plan.cells import Cell
from matrix.records import Finding
from matrix.search.boundaries import Boundary
from matrix.search.observations import Outcome
from matrix.search.trail import CONFIDENCE
from matrix.spec.job import Kind
from matrix.verdicts.status import Status
from matrix.words import short

Row = tuple[str, tuple[Cell, ...]]
"""An axis, and the swept cells that differ in it alone."""
UNFINISHED = "the run ended before it had looked for the cause, and for what else this needs"


async def inquire(
    context: SearchContext, metric: str | None, search: Callable[["Inquiry"], Awaitable[None]]
) -> tuple[list[Finding], list[str]]:
    """Search, and explain what is found. Returns the findings and the notes.

    If stored results turn out to be outdated on the way, the search begins again without them.
    """
    while True:
        inquiry, changes = Inquiry(context, metric), len(context.outside.notes)
        await search(inquiry)
        await context.outside.check()
        if len(context.outside.notes) == changes:
            findings = await explain(context, inquiry.leads)
            await context.outside.check()
            if len(context.outside.notes) == changes:
                return findings, [*context.outside.notes, *inquiry.notes]
        context.log.save_findings([])


def rows_of(cells: Iterable[Cell]) -> list[Row]:
    rows: dict[tuple[str, Cell], list[Cell]] = {}
    for cell in dict.fromkeys(cells):
        for axis in cell.values:
            rows.setdefault((axis, cell.at({axis: ""})), []).append(cell)
    return [(axis, tuple(row)) for (axis, _), row in rows.items() if len(row) > 1]


@dataclass
class Inquiry:
    context: SearchContext
    metric: str | None = None
    is_saved: bool = True
    """Whether what it settles is stored at once, as the run's findings so far."""
    leads: list[Lead] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _known: list[tuple[str, Boundary]] = field(default_factory=list)
    _settled: dict[int, list[Lead]] = field(default_factory=dict)
    """What each search that is still under way has settled so far."""
    _saved: list[Finding] = field(default_factory=list)

    async def after_sweep(self, cells: Sequence[Cell]) -> None:
        if self.context.job.sample:
            cells = await with_neighbours(self.context, cells, for_metric=bool(self.metric))
        if self.metric:
            await self.search([row for row in rows_of(cells) if not self._is_parameter(row[0])])
            if not self.leads:
                await self.search([row for row in rows_of(cells) if self._is_parameter(row[0])])
            return
        await self.try_limits_alone(cells)
        rows = rows_of(await self._reachable(cells))
        # Repeats can turn a cell flaky, and so make further neighbours disagree.
        while disputed := [row for row in rows if len(self._outcomes(row)) > 1]:
            ordered = [row for row in disputed if not self._is_parameter(row[0])]
            # A parameter that a finding requires needs no finding of its own.
            explained = {side for _, found in self._known for side in (found.was, found.now)}
            others = [row for row in disputed if self._outcomes(row) - explained - {None}]
            if not (chosen := ordered or others):
                break
            await self.search(chosen)
            await self._update(cells)
            searched = set(chosen)
            rows = [row for row in rows if row not in searched]

    async def search(self, rows: Sequence[Row]) -> None:
        """Search one row of each group that fails alike, and check its answer on the others."""
        lines = [
            line_through(self.context, r[0], axis, (c.values[axis] for c in r)) for axis, r in rows
        ]
        if self.metric:
            for line in lines:
                await self.follow(line)
            return
        first: dict[object, Line] = {}
        for row, line in zip(rows, lines, strict=True):
            first.setdefault((line.axis, self._outcomes(row)), line)
        await asyncio.gather(*map(self.follow, first.values()))
        known = list(self._known)
        await asyncio.gather(
            *(self._check(line, known) for line in lines if line not in first.values())
        )
        self.leads.sort(key=lambda lead: lines.index(lead.line) if lead.line in lines else -1)

    async def follow(self, line: Line, *, outwards: bool = False) -> None:
        if self.metric:
            gauge = Gauge.of(self.context, self.metric, line.cell(line.start[0]).target)
            if gauge.stage in line.fresh:
                found = await gauge.leads(line)
                self.leads += found
                self._save()
        else:
            await self._narrow(Survey(self.context, line), outwards=outwards)

    async def _narrow(self, survey: Survey, *, outwards: bool = False) -> None:
        def save_settled() -> None:
            sure = (b for b in survey.reportable() if b.confidence >= CONFIDENCE)
            self._settled[id(survey)] = [survey.lead(b) for b in sure if survey.is_confirmed(b)]
            self._save()

        await survey.narrow(save_settled, outwards=outwards)
        del self._settled[id(survey)]
        found, line = survey.boundaries(), survey.line
        self._known += [(line.axis, boundary) for boundary in found]
        for boundary in survey.reportable():
            if survey.is_confirmed(boundary):
                self.leads.append(survey.lead(boundary))
            else:
                place = line.remaining([(boundary.before, boundary.after)]).partition(" ")[0]
                self.notes.append(
                    f"{line.axis}: cannot tell. Stored results differ at {place}, "
                    "but this run could not see both sides end as they did."
                )
        if not found:
            self.notes.append(_nothing_found(survey))
        self._save()

    def _save(self) -> None:
        """Store the boundaries that are settled, so that a run which is cut short keeps them."""
        settled = (lead for leads in self._settled.values() for lead in leads)
        findings = [group[0].finding for group in grouped([*self.leads, *settled])]
        if self.is_saved and findings != self._saved:
            self._saved = findings
            self.context.log.save_findings(
                [replace(f, notes=[*f.notes, UNFINISHED]) for f in findings]
            )

    async def _check(self, line: Line, known: Sequence[tuple[str, Boundary]]) -> None:
        """Two probes for each known boundary, and a whole search if they leave anything open."""
        survey = Survey(self.context, line)
        await survey.look_at(line.start)
        met = {outcome for point in survey.seen().values() for outcome in point.outcomes if outcome}
        likely = {
            (found.before, found.after): found
            for axis, found in known
            if axis == line.axis and met & {found.was, found.now}
            if any(
                low <= found.before and found.after <= high for low, high in survey.disagreements()
            )
        }
        # What could not be tested on the other row may well be testable on this one.
        await survey.look_at(p for before, after in likely for p in range(before, after + 1))
        await survey.recheck(found for found in likely.values() if not survey.runs_that_saw(found))
        await self.context.outside.check()
        seen = survey.seen()

        def holds(gap: tuple[int, int]) -> bool:
            found = likely.get(gap)
            sides = [set(seen[position].outcomes) for position in gap]
            is_alike = found and not found.rate and sides == [{found.was}, {found.now}]
            return bool(found and is_alike and survey.runs_that_saw(found))

        if all(map(holds, survey.disagreements())):
            found = [likely[gap] for gap in survey.disagreements()]
            self.leads += [survey.lead(boundary) for boundary in found if survey.is_news(boundary)]
        else:
            await self._narrow(survey)

    async def try_limits_alone(self, cells: Sequence[Cell]) -> None:
        """A crowd can put a whole row over a limit. Once one cell is over it alone, believe it."""
        confirmed = set()
        for cell in cells:
            result = self.context.runner.results[cell]
            if result.status.is_limit and result.outcome not in confirmed:
                await self.context.runner.run(cell, frozenset([result.stage]))
                confirmed.add(self.context.runner.results[cell].outcome)
        if confirmed:
            await self._update(cells)

    async def _update(self, cells: Sequence[Cell]) -> None:
        """Bring the results up to date with the attempts that were made for other cells."""
        await asyncio.gather(*map(self.context.runner.run, cells))

    async def _reachable(self, cells: Sequence[Cell]) -> list[Cell]:
        """Where a stage cannot be placed, the stage before it is searched in its stead."""
        job, results = self.context.job, self.context.runner.results
        blocked = {
            (c.target, results[c].stage) for c in cells if results[c].status is Status.UNPLACEABLE
        }
        shorter = [
            cell.up_to(job.stages[stage].ancestors[0], job)
            for target, stage in sorted(blocked)
            if job.stages[stage].ancestors
            for cell in cells
            if cell.target == target
        ]
        if any(results[cell].status.is_failure for cell in cells):
            await asyncio.gather(*(self.context.runner.run(cell) for cell in set(shorter)))
            return [*cells, *shorter]
        return list(cells)

    def _outcomes(self, row: Row) -> frozenset[Outcome]:
        """A flaky cell counts as failing, unless it is so at a stage that the whole row shares."""
        fresh = self.context.job.moved_by([row[0]])
        seen = ([trial.outcome for trial in evidence(self.context, cell, fresh)] for cell in row[1])
        return frozenset(next(filter(None, outcomes), None) for outcomes in seen if outcomes)

    def _is_parameter(self, axis: str) -> bool:
        return axis in self.context.axes and self.context.axes[axis].spec.kind is Kind.PARAMETER


def _nothing_found(survey: Survey) -> str:
    line = survey.line
    tested = {
        position: point.outcomes for position, point in survey.seen().items() if point.outcomes
    }
    values = [short(line.values[position]) for position in tested]
    runs = [outcome for outcomes in tested.values() for outcome in outcomes]
    if len(tested) < 2:
        return f"{line.axis}: cannot tell, since fewer than two of its values could be tested."
    if len(set(runs)) == 1:
        result = "fails alike" if runs[0] else "passes"
        return f"{line.axis} is not the cause: every tested value {result} ({', '.join(values)})."
    return (
        f"{line.axis}: cannot tell. From {values[0]} to {values[-1]}, {sum(map(bool, runs))} of "
        f"{len(runs)} runs failed, and no boundary explains that better than chance."
    )
