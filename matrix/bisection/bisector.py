"""Chooses the lines to search, wherever neighbouring cells disagree, and collects boundaries."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import starmap

from matrix.bisection.algorithms.transitions import CONFIDENCE, Transition
from matrix.bisection.builds import build_line
from matrix.bisection.cause import grouped, make_finding
from matrix.bisection.context import SearchContext
from matrix.bisection.failure_search import FailureSearch, evidence
from matrix.bisection.line import AxisLine, Boundary, CellRow, line_of, rows_of
from matrix.bisection.metric_search import MetricSearch
from matrix.bisection.neighbours import with_neighbours
from matrix.failures.status import Outcome, Status
from matrix.formatting import error_line, short
from matrix.records import Cell, Finding

UNFINISHED = "the run ended before it had looked for the cause, and for what else this needs"
MAX_METRIC_NOTES = 12
"""The figures of so many lines without a step are told. The grid has those of all."""


async def run_search(
    context: SearchContext, metric: str | None, investigate: Callable[["Bisector"], Awaitable[None]]
) -> tuple[list[Finding], list[str]]:
    """Search, and explain what is found. Returns the findings and the notes.

    If stored results turn out to be outdated on the way, the search begins again without them.
    """
    while True:
        bisector, changes = Bisector(context, metric), len(context.outside.notes)
        await investigate(bisector)
        await bisector.search_builds()
        await context.outside.check()
        if len(context.outside.notes) == changes:
            findings = await bisector.find_causes()
            await context.outside.check()
            if len(context.outside.notes) == changes:
                return findings, [*context.outside.notes, *bisector.notes]
        bisector.withdraw()


@dataclass
class Bisector:
    """Searches lines for failures, or for steps in `metric`, and collects boundaries and notes."""

    context: SearchContext
    metric: str | None = None
    is_saved: bool = True
    """Whether what it settles is stored at once, as the run's findings so far."""
    boundaries: list[Boundary] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _known: list[tuple[str, Transition]] = field(default_factory=list)
    _settled: dict[int, list[Boundary]] = field(default_factory=dict)
    """What each search that is still under way has settled so far."""
    _saved: list[Finding] = field(default_factory=list)

    async def after_sweep(self, cells: Sequence[Cell]) -> None:
        """Search the rows of the swept cells whose results disagree."""
        if self.context.job.sample:
            cells = await with_neighbours(self.context, cells, for_metric=bool(self.metric))
        if self.metric:
            await self.search([row for row in rows_of(cells) if not self._is_parameter(row[0])])
            if not self.boundaries:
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

    async def search(self, rows: Sequence[CellRow]) -> None:
        """Search one row of each group that fails alike, and check its answer on the others."""
        lines = [line_of(self.context, row) for row in rows]
        if self.metric:
            for line in lines:
                await self.follow(line)
            return
        first: dict[object, AxisLine] = {}
        for row, line in zip(rows, lines, strict=True):
            first.setdefault((line.axis, self._outcomes(row)), line)
        await asyncio.gather(*map(self.follow, first.values()))
        known = list(self._known)
        others = (line for line in lines if line not in first.values())
        await asyncio.gather(*(self._check(line, known) for line in others))
        self.boundaries.sort(key=lambda b: lines.index(b.line) if b.line in lines else -1)

    async def follow(self, line: AxisLine, *, outwards: bool = False) -> None:
        """Search one line: between its starting positions, or `outwards` from the only one."""
        if self.metric:
            search = MetricSearch.of(self.context, self.metric, line.cell(line.start[0]).target)
            if search.stage in line.fresh:
                found, note = await search.boundaries(line)
                self.boundaries += found
                self.notes += [note] if note and len(self.notes) < MAX_METRIC_NOTES else []
                self._save()
        else:
            await self._narrow(FailureSearch(self.context, line), outwards=outwards)

    async def search_builds(self) -> None:
        """Narrow each boundary between conda's releases to two builds, if a rebuild brought it."""
        narrowed = []
        for boundary in self.boundaries:
            again = Bisector(self.context, self.metric, is_saved=False)
            if builds := await build_line(self.context, boundary):
                await again.follow(builds.line)
                again.boundaries = list(map(builds.named, again.boundaries))
            for found in again.boundaries:
                found.finding.requires.update(boundary.finding.requires)
            narrowed += again.boundaries or [boundary]
        self.boundaries = narrowed

    async def find_causes(self) -> list[Finding]:
        """The findings, each of which is stored and printed as soon as its cause is known."""
        groups = grouped(self.boundaries)
        self._save()
        findings = [_unfinished(group[0].finding) for group in groups]

        async def finish(number: int, group: list[Boundary]) -> None:
            found = findings[number] = await make_finding(self.context, group)
            self.context.log.save_findings(findings)
            changes = (
                f"{d.package} {short(d.before or 'absent')} -> {short(d.after or 'absent')}"
                for d in found.cause
            )
            cause = ", ".join(dict.fromkeys(changes)) or "not isolated in the locks"
            self.context.progress.announce("cause", f"{_place(found)}: {cause}")

        await asyncio.gather(*starmap(finish, enumerate(groups)))
        return findings

    def withdraw(self) -> None:
        """Take back all that has been stored and printed."""
        self.boundaries.clear()
        self._save()
        self.context.log.save_findings([])

    async def _narrow(self, search: FailureSearch, *, outwards: bool = False) -> None:
        def save_settled() -> None:
            sure = (t for t in search.reportable() if t.confidence >= CONFIDENCE)
            self._settled[id(search)] = [search.boundary(t) for t in sure if search.is_confirmed(t)]
            self._save()

        await search.narrow(save_settled, outwards=outwards)
        del self._settled[id(search)]
        found, line = search.transitions(), search.line
        self._known += [(line.axis, transition) for transition in found]
        for transition in search.reportable():
            if search.is_confirmed(transition):
                self.boundaries.append(search.boundary(transition))
            else:
                place = line.remaining([(transition.before, transition.after)]).partition(" ")[0]
                self.notes.append(
                    f"{line.axis}: cannot tell. Stored results differ at {place}, "
                    "but this run could not see both sides end as they did."
                )
        if not found:
            self.notes.append(_nothing_found(search))
        self._save()

    def _save(self) -> None:
        """Print and store the settled boundaries, so that a run which is cut short keeps them."""
        settled = (boundary for boundaries in self._settled.values() for boundary in boundaries)
        findings = [group[0].finding for group in grouped([*self.boundaries, *settled])]
        if self.is_saved and findings != self._saved:
            before, now = ({_place(f): f for f in some} for some in (self._saved, findings))
            self._saved = findings
            self.context.log.save_findings(list(map(_unfinished, findings)))
            for place in (place for place in before if place not in now):
                self.context.progress.announce("withdrawn", f"{place}, after further runs")
            for place in (place for place in now if place not in before):
                self.context.progress.announce("found", f"{place}{_symptom(now[place])}")

    async def _check(self, line: AxisLine, known: Sequence[tuple[str, Transition]]) -> None:
        """Two probes for each known boundary, and a whole search if they leave anything open."""
        search = FailureSearch(self.context, line)
        await search.look_at(line.start)
        met = {outcome for point in search.seen().values() for outcome in point.outcomes if outcome}
        gaps = search.disagreements()
        likely = {
            (found.before, found.after): found
            for axis, found in known
            if axis == line.axis and met & {found.was, found.now}
            if any(low <= found.before and found.after <= high for low, high in gaps)
        }
        # What could not be tested on the other row may well be testable on this one.
        await search.look_at(p for before, after in likely for p in range(before, after + 1))

        def is_alike(gap: tuple[int, int]) -> bool:
            found, seen = likely.get(gap), search.seen()
            sides = [set(seen[position].outcomes) for position in gap]
            return bool(found and not found.rate and sides == [{found.was}, {found.now}])

        # Where this row ends otherwise, no recheck could ever see the other row's outcomes.
        alike = [likely[gap] for gap in likely if is_alike(gap)]
        await search.recheck(found for found in alike if not search.runs_that_saw(found))
        await self.context.outside.check()

        gaps = search.disagreements()
        if all(is_alike(gap) and search.runs_that_saw(likely[gap]) for gap in gaps):
            reportable = filter(search.is_reportable, (likely[gap] for gap in gaps))
            self.boundaries += map(search.boundary, reportable)
        else:
            await self._narrow(search)

    async def try_limits_alone(self, cells: Sequence[Cell]) -> None:
        """Repeat a timeout or OOM alone, since load can cause one. One repeat confirms its like."""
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
        found = (results[cell] for cell in cells)
        blocked = {(r.cell.target, r.stage) for r in found if r.status is Status.UNPLACEABLE}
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

    def _outcomes(self, row: CellRow) -> frozenset[Outcome]:
        """A row's outcomes. A flaky cell fails, unless at a stage that the whole row shares."""
        fresh = self.context.job.moved_by([row[0]])
        seen = ([trial.outcome for trial in evidence(self.context, cell, fresh)] for cell in row[1])
        return frozenset(next(filter(None, outcomes), None) for outcomes in seen if outcomes)

    def _is_parameter(self, axis: str) -> bool:
        return axis in self.context.axes and not self.context.axes[axis].spec.is_ordered


def _unfinished(finding: Finding) -> Finding:
    return replace(finding, notes=[*finding.notes, UNFINISHED])


def _place(finding: Finding) -> str:
    values = f"{short(finding.before)} -> {short(finding.after)}"
    return f"{finding.kind.upper()} {finding.axis} {values} at {finding.stage}"


def _symptom(finding: Finding) -> str:
    if finding.metric:
        return f": {finding.metric.name} goes {finding.metric.direction}"
    fault = finding.attempt and finding.attempt.fault
    return f": {error_line(fault.signature, fault.message)}" if fault else ""


def _nothing_found(search: FailureSearch) -> str:
    line = search.line
    tested = {p: seen.outcomes for p, seen in search.seen().items() if seen.outcomes}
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
