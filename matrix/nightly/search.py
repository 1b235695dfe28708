"""Searches for what changed since the last night, and for nothing that was known before it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from matrix import alarms
from matrix.baseline import outcome_of
from matrix.db.connection import Database
from matrix.inquiry.sweep import Inquiry, inquire, rows_of
from matrix.lab.lab import Session
from matrix.nightly.drift import Drift
from matrix.nightly.past import Past
from matrix.plan.cells import Cell, is_excluded
from matrix.records import Finding
from matrix.run import search_context
from matrix.verdicts.status import Status


@dataclass(frozen=True)
class Found:
    findings: list[Finding]
    notes: list[str]
    is_cut: bool = False
    """Whether the budget ran out before the search did."""


@dataclass(frozen=True)
class Search:
    session: Session
    db: Database
    past: Past

    async def run(self) -> Found:
        return Found(*await inquire(search_context(self.session), None, self._search))

    async def _search(self, inquiry: Inquiry) -> None:
        await self.session.outside.check()
        swept = [result.cell for result in self.session.swept_results()]
        await inquiry.try_limits_alone(list(filter(self._is_news, swept)))
        bridges = [step for cell in filter(self._is_news, swept) for step in self._bridge(cell)]
        cells = list(dict.fromkeys([*swept, *bridges]))
        for cell in bridges:
            await self.session.runner.run(cell)
        drifted = await self._follow_dates(inquiry, list(filter(self._is_news, cells)))
        news = set(filter(self._is_news, cells)) - drifted
        await inquiry.after_sweep(self._with_neighbours(news, cells))

    def _is_news(self, cell: Cell) -> bool:
        result, before = self.session.runner.results[cell], self.past.searched.outcomes(cell)
        differs = result.status.is_evidence and result.outcome not in before
        return (differs or not before) and not self.past.was_raised(result)

    def _bridge(self, cell: Cell) -> Iterator[Cell]:
        """The cells that lead here from one which a moving `latest:N` no longer sweeps."""
        axes = self.session.axes
        for step in self.past.searched.evidence.cells(cell):
            if all(value in axes[name].position for name, value in step.axes):
                for name, value in cell.axes:
                    if step != cell and not is_excluded(self.session.job, step):
                        yield step
                    step = step.at({name: value})

    async def _follow_dates(self, inquiry: Inquiry, cells: Sequence[Cell]) -> set[Cell]:
        """Search one of each group of cells that changed alike. Returns those so explained."""
        earlier = self.past.searched.evidence.earlier
        drift = Drift(self.session, self.db, earlier)
        groups: dict[object, list[Cell]] = {}
        for cell in sorted(cells, key=self._place):
            if cell in earlier and "date" not in cell.values:
                change = (outcome_of(earlier[cell]), self.session.runner.results[cell].outcome)
                groups.setdefault((change, bool(drift.moved(cell))), []).append(cell)
        explained = set()
        for group in groups.values():
            cell, known = group[-1], len(inquiry.leads)
            name = alarms.name(self.session.runner.results[cell])
            if not drift.moved(cell):
                inquiry.notes.append(f"No dependency of {name} moved; {self._what_else(cell)}.")
            elif line := await drift.line(cell):
                await inquiry.follow(line)
            else:
                inquiry.notes.append(f"The earlier locks of {name} can no longer be installed.")
            if inquiry.leads[known:]:
                explained.update(group)
        return explained

    def _what_else(self, cell: Cell) -> str:
        if self.session.runner.results[cell].status is Status.FLAKY:
            return "its attempts disagree"
        return "the job, its files or the machine changed"

    def _with_neighbours(self, news: set[Cell], cells: Sequence[Cell]) -> list[Cell]:
        """The news, and the nearest cells on each axis that disagree with it."""
        results, ordered = self.session.runner.results, sorted(cells, key=self._place)
        # An unplaceable cell has still been through the stages before the one that it lacks.
        tried = (
            cell
            for cell in ordered
            if results[cell].status.is_evidence or results[cell].status is Status.UNPLACEABLE
        )
        chosen = set(news)
        for _, row in rows_of(tried):
            for one, other in pairwise(row):
                if news & {one, other} and results[one].outcome != results[other].outcome:
                    chosen |= {one, other}
        return [cell for cell in ordered if cell in chosen]

    def _place(self, cell: Cell) -> list[int]:
        return [self.session.axes[name].position[value] for name, value in cell.axes]
