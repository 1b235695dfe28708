"""A night's search: bisect what has changed, along the axes or by date where locks moved."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import pairwise

from matrix.bisection.bisector import Bisector, run_search
from matrix.bisection.line import AxisLine, rows_of
from matrix.bisection.run import search_context
from matrix.config.load import end_of_day
from matrix.db import nights
from matrix.db.database import Database
from matrix.db.read import Row
from matrix.executor.task import Chain
from matrix.failures.status import Status
from matrix.nightly.changes import PastNights
from matrix.records import Cell, Finding
from matrix.runner import exit_code
from matrix.runner.baseline import outcome_of
from matrix.runner.cells import is_excluded
from matrix.runner.session import Session

StageVersions = Mapping[str, Mapping[str, str]]
"""The version of each package, by stage."""


@dataclass(frozen=True)
class SearchResult:
    """What a night's search found."""

    findings: list[Finding]
    notes: list[str]
    is_cut: bool = False
    """Whether the budget ran out before the search did."""


@dataclass(frozen=True)
class NightSearch:
    """Looks for the causes of the changes in tonight's swept cells."""

    session: Session
    db: Database
    past: PastNights

    async def run(self) -> SearchResult:
        """Search from the cells that have been swept so far."""
        return SearchResult(*await run_search(search_context(self.session), None, self._search))

    async def _search(self, bisector: Bisector) -> None:
        await self.session.outside.check()
        swept = [result.cell for result in self.session.swept_results()]
        await bisector.try_limits_alone(list(filter(self._has_changed, swept)))
        between = [
            step
            for cell in filter(self._has_changed, swept)
            for step in self._path_from_dropped(cell)
        ]
        cells = list(dict.fromkeys([*swept, *between]))
        for cell in between:
            await self.session.runner.run(cell)
        drifted = await self._follow_dates(bisector, list(filter(self._has_changed, cells)))
        changed = set(filter(self._has_changed, cells)) - drifted
        await bisector.after_sweep(self._with_neighbours(changed, cells))

    def _has_changed(self, cell: Cell) -> bool:
        result, before = self.session.runner.results[cell], self.past.searched.outcomes(cell)
        differs = result.status.is_evidence and result.outcome not in before
        return (differs or not before) and not self.past.was_raised(result)

    def _path_from_dropped(self, cell: Cell) -> Iterator[Cell]:
        """The cells that lead here from one which a moving `latest:N` no longer sweeps."""
        axes = self.session.axes
        for step in self.past.searched.evidence.cells(cell):
            if all(value in axes[name].position for name, value in step.axes):
                for name, value in cell.axes:
                    if step != cell and not is_excluded(self.session.job, step):
                        yield step
                    step = step.at({name: value})

    async def _follow_dates(self, bisector: Bisector, cells: Sequence[Cell]) -> set[Cell]:
        """Search one of each group of cells that changed alike. Returns those so explained."""
        earlier = self.past.searched.evidence.earlier
        drift = LockDrift(self.session, self.db, earlier)
        groups: dict[object, list[Cell]] = {}
        for cell in sorted(cells, key=self._positions):
            if cell in earlier and "date" not in cell.values:
                change = (outcome_of(earlier[cell]), self.session.runner.results[cell].outcome)
                groups.setdefault((change, bool(drift.moved(cell))), []).append(cell)
        explained = set()
        for group in groups.values():
            cell, known = group[-1], len(bisector.boundaries)
            name = exit_code.cell_name(self.session.runner.results[cell])
            if not drift.moved(cell):
                bisector.notes.append(f"No dependency of {name} moved; {self._other_reason(cell)}.")
            elif line := await drift.line(cell):
                await bisector.follow(line)
            else:
                bisector.notes.append(f"The earlier locks of {name} can no longer be installed.")
            if bisector.boundaries[known:]:
                explained.update(group)
        return explained

    def _other_reason(self, cell: Cell) -> str:
        if self.session.runner.results[cell].status is Status.FLAKY:
            return "its attempts disagree"
        return "the job, its files or the machine changed"

    def _with_neighbours(self, changed: set[Cell], cells: Sequence[Cell]) -> list[Cell]:
        """The changed cells, and the nearest on each axis that disagree with them."""
        results, ordered = self.session.runner.results, sorted(cells, key=self._positions)
        # An unplaceable cell has still been through the stages before the one that it lacks.
        tried = (
            cell
            for cell in ordered
            if results[cell].status.is_evidence or results[cell].status is Status.UNPLACEABLE
        )
        chosen = set(changed)
        for _, row in rows_of(tried):
            for one, other in pairwise(row):
                if changed & {one, other} and results[one].outcome != results[other].outcome:
                    chosen |= {one, other}
        return [cell for cell in ordered if cell in chosen]

    def _positions(self, cell: Cell) -> list[int]:
        return [self.session.axes[name].position[value] for name, value in cell.axes]


@dataclass(frozen=True)
class LockDrift:
    """Explains a cell that changed while its axes did not, by the locks of an earlier night."""

    session: Session
    db: Database
    earlier: Mapping[Cell, Row]

    def moved(self, cell: Cell) -> list[str]:
        """Return the stages whose locks differ from those of the cell's earlier night."""
        then, now = self._stored(cell), _locks(self.session.runner.results[cell].chain)
        return [stage for stage in now if stage in then and then[stage] != now[stage]]

    async def line(self, cell: Cell) -> AxisLine | None:
        """Return the line of dates since that night; None if its locks cannot be had again."""
        then, now = self._moment(self.earlier[cell]["run"]), self._moment(self.session.store.run)
        first, *days, last = dates_between(then, now)
        moved, job = set(self.moved(cell)), self.session.job
        days = days if job.as_of else []

        def beside(value: str, changes: Mapping[str, str]) -> Cell:
            other = cell.at(changes)
            if value == last:
                return other
            if value == first:
                return self._as_of(other, then, self._stored(other))
            return self._as_of(other, end_of_day(datetime.fromisoformat(value).date()), {})

        again = _locks(await self.session.runner.plan(beside(first, {})))
        stored = self._stored(cell)
        if any(again.get(stage) != stored[stage] for stage in moved):
            return None
        return AxisLine(
            axis="date",
            values=[first, *days, last],
            cell_at=lambda value: beside(value, {}),
            beside=beside,
            pin=lambda value: f"--as-of {value}" if value in days else f"the locks of {value}",
            fresh=frozenset(s.name for s in job.stages.values() if moved & {s.name, *s.ancestors}),
            start=[0, len(days) + 1],
            packages=frozenset(),
        )

    def _as_of(self, cell: Cell, moment: datetime, keep: StageVersions) -> Cell:
        """The cell at a moment. `keep` pins a stored lock: releases get yanked, or lack dates."""
        overrides = []
        for stage in self.session.job.chain(cell.target):
            recipe, kept = self.session.planner.recipe(stage, cell), keep.get(stage.name, {})
            dated = replace(recipe, as_of=moment.isoformat(), keep=tuple(kept.items()))
            overrides.append((stage.name, dated))
        return replace(cell, overrides=tuple(overrides))

    def _moment(self, run: int) -> datetime:
        """The time as of which a run resolved."""
        dates = nights.dates(self.db, run)
        started = datetime.fromisoformat(dates["started_at"])
        is_fixed = dates["as_of"] not in (None, "now")
        return min(datetime.fromisoformat(dates["as_of"]), started) if is_fixed else started

    def _stored(self, cell: Cell) -> StageVersions:
        return nights.packages(self.db, self.earlier[cell]["cell"]) if cell in self.earlier else {}


def dates_between(then: datetime, now: datetime) -> list[str]:
    """The UTC days from one night to another, or their times if the days do not tell them apart."""
    # Midnight stands for the end of the day before it.
    first, last = ((m - timedelta(microseconds=1)).astimezone(UTC).date() for m in (then, now))
    if first < last:
        return [str(first + timedelta(days)) for days in range((last - first).days + 1)]
    times = [f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}" for moment in (then, now)]
    return times if then < now and times[0] != times[1] else ["last night", "tonight"]


def _locks(chain: Chain) -> StageVersions:
    return {task.stage: task.spec.lock.packages for task in chain.tasks}
