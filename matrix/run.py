"""The one loop: job -> cells -> keys -> attempts -> verdicts -> database, with the search feeding
new cells in at the top."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import pairwise

from packaging.requirements import Requirement

from matrix import alarms
from matrix.baseline import Baseline
from matrix.db import read
from matrix.db.connection import Database
from matrix.inquiry.bisect import bisect, pairs_of
from matrix.inquiry.claims import NoAnswer
from matrix.inquiry.context import SearchContext
from matrix.inquiry.freeze import bisect_freezes
from matrix.inquiry.innocence import innocent_axes
from matrix.inquiry.sweep import Inquiry, inquire, rows_of
from matrix.inquiry.yanked import search_swept_dates
from matrix.lab.lab import Session, open_session
from matrix.lab.setup import Setup
from matrix.progress import Progress
from matrix.records import Finding
from matrix.spec.ends import Freezes, Pins
from matrix.spec.job import Stage
from matrix.spec.options import FailOn, Options
from matrix.words import describe, short


@dataclass(frozen=True)
class Summary:
    run: int
    executed: int
    reused: int
    exit_code: int

    @classmethod
    def of(cls, session: Session, exit_code: int) -> "Summary":
        return cls(
            session.store.run,
            session.attempts.executed,
            len(session.attempts.history.reused),
            exit_code,
        )


class Interrupted(KeyboardInterrupt):
    """Ctrl-C in a run, whose results so far are stored."""

    def __init__(self, summary: Summary) -> None:
        self.summary = summary


@dataclass(frozen=True)
class Run:
    setup: Setup
    options: Options
    db: Database
    progress: Progress

    def sweep(self, *, search: bool, fail_on: FailOn | None) -> Summary:
        async def investigate(inquiry: Inquiry) -> None:
            await session.sweep(self.setup.cells)
            await session.outside.check()
            if search:
                await inquiry.after_sweep(self.setup.cells)
                await search_swept_dates(inquiry, self.setup.cells)
            if search and inquiry.metric and not inquiry.leads:
                inquiry.notes.append(f"No step in {inquiry.metric} was found between swept cells.")

        with open_session(self.setup, self.options, self.db, self.progress, "run") as session:
            findings, notes = self._inquire(session, investigate)
            notes += innocent_axes(search_context(session), findings)
            baseline = self._baseline(session)
            failures = alarms.failures(session, baseline, fail_on)
            return _finish(session, baseline, findings, notes, failures)

    def bisect(self, ends: Pins | Freezes) -> Summary:
        setup = self.setup
        pairs = pairs_of(setup.job, setup.axes, setup.cells, ends) if isinstance(ends, Pins) else []
        reasons: list[str] = []

        async def investigate(inquiry: Inquiry) -> None:
            reasons.clear()
            try:
                if isinstance(ends, Freezes):
                    await bisect_freezes(inquiry, ends)
                else:
                    await session.sweep([p.good for p in pairs if p.good] + [p.bad for p in pairs])
                    await bisect(inquiry, pairs, ends)
            except NoAnswer as reason:
                reasons.append(f"No answer: {reason}")

        with open_session(self.setup, self.options, self.db, self.progress, "bisect") as session:
            findings, notes = self._inquire(session, investigate)
            if not findings:
                reasons = [
                    *(reasons or ["No answer: no boundary could be shown."]),
                    _not_varied(session),
                ]
            return _finish(session, self._baseline(session), findings, notes, reasons)

    def _inquire(
        self, session: Session, investigate: Callable[[Inquiry], Awaitable[None]]
    ) -> tuple[list[Finding], list[str]]:
        async def search() -> tuple[list[Finding], list[str]]:
            found = await inquire(search_context(session), self.options.metric, investigate)
            await session.refresh()
            return found

        try:
            with self.progress.live():
                return asyncio.run(search())
        except KeyboardInterrupt:
            session.store.save_notes([*session.outside.notes, *self._unconfirmed(session)])
            raise Interrupted(Summary.of(session, 130)) from None

    def _unconfirmed(self, session: Session) -> list[str]:
        """Notes on the neighbouring cells that disagree, and that no finding covers yet."""
        findings = read.of_runs(self.db, "findings", [session.store.run])
        found = {(f["axis"], f["before"], f["after"]) for f in findings}
        tested = {
            c: r
            for c, r in session.runner.results.items()
            if r.status.is_evidence and not c.overrides
        }
        notes = {}
        for name, row in rows_of(tested):
            position = session.axes[name].position
            for one, other in pairwise(sorted(row, key=lambda cell: position[cell.values[name]])):
                place = (name, one.values[name], other.values[name])
                if tested[one].outcome != tested[other].outcome and place not in found:
                    notes[place] = (
                        f"Not yet confirmed: {name} {short(place[1])} ({tested[one].status}) -> "
                        f"{short(place[2])} ({tested[other].status})."
                    )
        return list(notes.values())[:10]

    def _baseline(self, session: Session) -> Baseline:
        rows = read.earlier_results(self.db, session.job.name, session.store.run)
        return Baseline(session.job, session.axes, rows)


def search_context(session: Session) -> SearchContext:
    """The part of a session that a search may use."""
    return SearchContext(
        job=session.job,
        axes=session.axes,
        runner=session.runner,
        planner=session.planner,
        outside=session.outside,
        log=session.store,
        progress=session.progress,
        idle_cores=lambda: session.queue.idle,
    )


def _finish(
    session: Session,
    baseline: Baseline,
    findings: list[Finding],
    notes: list[str],
    failures: list[str],
) -> Summary:
    faults = alarms.faults(session, baseline)
    remarks = [*alarms.unexpected_passes(session), *alarms.hollow_passes(session)]
    session.store.finish(findings, list(dict.fromkeys([*notes, *remarks, *failures, *faults])))
    return Summary.of(session, alarms.exit_code(is_faulty=bool(faults), has_failed=bool(failures)))


def _not_varied(session: Session) -> str:
    """Where else the difference between the user's two machines or days may lie."""
    job = session.job
    held = {name: axis.swept[0] for name, axis in session.axes.items() if len(axis.swept) == 1}
    things = [
        *(f"Python {python}" for python in session.planner.layouts.pythons.values()),
        *(describe({name: value}) for name, value in held.items() if len(job.axes[name].ends) != 1),
        *(line for stage in job.stages.values() for line in _steady(session, stage)),
        "the command and its files",
        "environment variables",
        f"the system ({session.planner.locks.uv.sandbox.kind}) and the hardware",
    ]
    dated = not (job.as_of or "date" in job.axes) and bool(job.axes)
    hint = " Dependencies were those of each release's own date; --as-of now gives today's." * dated
    return f"Not varied: {', '.join(dict.fromkeys(things))}.{hint}"


def _steady(session: Session, stage: Stage) -> list[str]:
    """Its requirements that had one version throughout. One that is not pinned moves with dates."""
    locks = [
        w.spec.lock
        for r in session.runner.results.values()
        for w in r.chain.works
        if w.stage == stage.name
    ]
    return [
        line
        for line in stage.requirements
        if len({lock.packages.get(Requirement(line).name) for lock in locks}) <= 1
    ]
