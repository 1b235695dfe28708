"""A cell whose result changed while its axes did not: a line of dates back to an earlier night."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from matrix.db import nights
from matrix.db.connection import Database
from matrix.db.read import Row
from matrix.inquiry.line import Line
from matrix.lab.lab import Session
from matrix.plan.cells import Cell
from matrix.plan.keys import Chain
from matrix.spec.load import end_of_day

Locks = Mapping[str, Mapping[str, str]]
"""The version of each package, by stage."""


@dataclass(frozen=True)
class Drift:
    session: Session
    db: Database
    earlier: Mapping[Cell, Row]

    def moved(self, cell: Cell) -> list[str]:
        """The stages whose locks differ from those of the cell's earlier night."""
        then, now = self._stored(cell), _locks(self.session.runner.results[cell].chain)
        return [stage for stage in now if stage in then and then[stage] != now[stage]]

    async def line(self, cell: Cell) -> Line | None:
        """None if the earlier night's environments cannot be had again."""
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

        stored, again = (
            self._stored(cell),
            _locks(await self.session.runner.plan(beside(first, {}))),
        )
        if any(again.get(stage) != stored[stage] for stage in moved):
            return None
        return Line(
            axis="date",
            values=[first, *days, last],
            cell_at=lambda value: beside(value, {}),
            beside=beside,
            pin=lambda value: f"--as-of {value}" if value in days else f"the locks of {value}",
            fresh=frozenset(s.name for s in job.stages.values() if moved & {s.name, *s.ancestors}),
            start=[0, len(days) + 1],
            packages=frozenset(),
        )

    def _as_of(self, cell: Cell, moment: datetime, keep: Locks) -> Cell:
        """A date alone would not give a stored lock back: releases get yanked, or lack dates."""
        overrides = tuple(
            (stage.name, replace(recipe, as_of=moment.isoformat(), keep=tuple(kept.items())))
            for stage in self.session.job.chain(cell.target)
            for recipe, kept in [
                (self.session.planner.recipe(stage, cell), keep.get(stage.name, {}))
            ]
        )
        return replace(cell, overrides=overrides)

    def _moment(self, run: int) -> datetime:
        """The time as of which a run resolved."""
        dates = nights.dates(self.db, run)
        started = datetime.fromisoformat(dates["started_at"])
        is_fixed = dates["as_of"] not in (None, "now")
        return min(datetime.fromisoformat(dates["as_of"]), started) if is_fixed else started

    def _stored(self, cell: Cell) -> Locks:
        return nights.packages(self.db, self.earlier[cell]["cell"]) if cell in self.earlier else {}


def _locks(chain: Chain) -> Locks:
    return {work.stage: work.spec.lock.packages for work in chain.works}


def dates_between(then: datetime, now: datetime) -> list[str]:
    """The UTC days from one night to another, or their times if the days do not tell them apart."""
    # Midnight stands for the end of the day before it.
    first, last = ((m - timedelta(microseconds=1)).astimezone(UTC).date() for m in (then, now))
    if first < last:
        return [str(first + timedelta(days)) for days in range((last - first).days + 1)]
    times = [f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}" for moment in (then, now)]
    return times if then < now and times[0] != times[1] else ["last night", "tonight"]
