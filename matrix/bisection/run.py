"""Carries out `matrix run` and `matrix bisect`: sweep, search, and store the findings."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import pairwise

from matrix.bisection.bisector import Bisector, run_search
from matrix.bisection.check_ends import NoAnswer
from matrix.bisection.context import SearchContext
from matrix.bisection.file_ends import bisect_files
from matrix.bisection.line import rows_of, tested_results
from matrix.bisection.pinned_ends import bisect_pins, ends_of, first_probes
from matrix.bisection.unrelated_axes import unrelated_axes
from matrix.bisection.yanked import search_swept_dates
from matrix.config.ends import FileEnds, PinnedEnds
from matrix.config.job import Stage
from matrix.config.options import FailOn, Options
from matrix.db import read
from matrix.db.database import Database
from matrix.envs.conda_specs import package_of
from matrix.formatting import describe, short
from matrix.progress import Progress
from matrix.records import Finding
from matrix.runner import exit_code
from matrix.runner.baseline import Baseline
from matrix.runner.session import Session, open_session
from matrix.runner.setup import Setup


@dataclass(frozen=True)
class RunSummary:
    """A run's id, how many attempts it executed and reused, and its exit code."""

    run: int
    executed: int
    reused: int
    exit_code: int

    @classmethod
    def of(cls, session: Session, exit_code: int) -> "RunSummary":
        """The summary of a session so far."""
        attempts = session.attempts
        return cls(session.store.run, attempts.executed, len(attempts.history.reused), exit_code)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C in a run, whose results so far are stored."""

    def __init__(self, summary: RunSummary) -> None:
        self.summary = summary


@dataclass(frozen=True)
class JobRun:
    """A job that is set up, ready to be swept or bisected."""

    setup: Setup
    options: Options
    db: Database
    progress: Progress

    def sweep(self, *, search: bool, fail_on: FailOn | None) -> RunSummary:
        """Run every cell and, if `search`, bisect wherever neighbours disagree."""

        async def investigate(bisector: Bisector) -> None:
            await session.sweep(self.setup.cells)
            await session.outside.check()
            if search:
                await bisector.after_sweep(self.setup.cells)
                await search_swept_dates(bisector, self.setup.cells)
            if search and (metric := bisector.metric) and not bisector.boundaries:
                bisector.notes.append(f"No step in {metric} was found between swept cells.")

        with open_session(self.setup, self.options, self.db, self.progress, "run") as session:
            findings, notes = self._search(session, investigate)
            notes += unrelated_axes(search_context(session), findings)
            baseline = self._baseline(session)
            failures = exit_code.failure_notes(session, baseline, fail_on)
            return _finish(session, baseline, findings, notes, failures)

    def bisect(self, ends: PinnedEnds | FileEnds) -> RunSummary:
        """Search between the ends. With no finding, the notes say why and the exit code is 1."""
        job, axes, cells = self.setup.job, self.setup.axes, self.setup.cells
        pairs = ends_of(job, axes, cells, ends) if isinstance(ends, PinnedEnds) else []
        reasons: list[str] = []

        async def investigate(bisector: Bisector) -> None:
            reasons.clear()
            try:
                if isinstance(ends, FileEnds):
                    await bisect_files(bisector, ends)
                else:
                    both = [p.good for p in pairs if p.good] + [p.bad for p in pairs]
                    with session.prefetcher.meanwhile(first_probes(bisector.context, pairs[0])):
                        await session.sweep(both)
                    await bisect_pins(bisector, pairs, ends)
            except NoAnswer as reason:
                reasons.append(f"No answer: {reason}")

        with open_session(self.setup, self.options, self.db, self.progress, "bisect") as session:
            findings, notes = self._search(session, investigate)
            if not findings:
                reasons = reasons or ["No answer: no boundary could be shown."]
                reasons.append(_not_varied(session))
            return _finish(session, self._baseline(session), findings, notes, reasons)

    def finish(self, session: Session, notes: list[str], refusals: list[str]) -> RunSummary:
        """End a run that has no findings to give. With `refusals` its exit code is 1."""
        return _finish(session, self._baseline(session), [], notes, refusals)

    def _search(
        self, session: Session, investigate: Callable[[Bisector], Awaitable[None]]
    ) -> tuple[list[Finding], list[str]]:
        async def search() -> tuple[list[Finding], list[str]]:
            found = await run_search(search_context(session), self.options.metric, investigate)
            await session.refresh()
            return found

        try:
            with self.progress.live():
                return asyncio.run(search())
        except KeyboardInterrupt:
            session.store.save_notes([*session.outside.notes, *self._unconfirmed(session)])
            raise Interrupted(RunSummary.of(session, 130)) from None

    def _unconfirmed(self, session: Session) -> list[str]:
        """Notes on the neighbouring cells that disagree, and that no finding covers yet."""
        findings = read.of_runs(self.db, "findings", [session.store.run])
        found = {(f["axis"], f["before"], f["after"]) for f in findings}
        tested = tested_results(session.runner)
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
        prefetcher=session.prefetcher,
        outside=session.outside,
        log=session.store,
        progress=session.progress,
        idle_cores=lambda: session.executor.idle,
    )


def _finish(
    session: Session,
    baseline: Baseline,
    findings: list[Finding],
    notes: list[str],
    failures: list[str],
) -> RunSummary:
    faults = exit_code.fault_notes(session, baseline)
    remarks = [*exit_code.unexpected_passes(session), *exit_code.uncompared_passes(session)]
    session.store.finish(findings, list(dict.fromkeys([*notes, *remarks, *failures, *faults])))
    code = exit_code.exit_code_for(is_faulty=bool(faults), has_failed=bool(failures))
    return RunSummary.of(session, code)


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
        f"the system ({session.planner.locks.installer.sandbox.kind}) and the hardware",
    ]
    dated = not (job.as_of or "date" in job.axes) and bool(job.axes)
    hint = " Dependencies were those of each release's own date; --as-of now gives today's." * dated
    return f"Not varied: {', '.join(dict.fromkeys(things))}.{hint}"


def _steady(session: Session, stage: Stage) -> list[str]:
    """A stage's requirements that had one version throughout. Unpinned ones move with dates."""
    tasks = (task for result in session.runner.results.values() for task in result.chain.tasks)
    locks = [task.spec.lock for task in tasks if task.stage == stage.name]
    varied = {package for name in stage.installs for package in session.job.axes[name].packages}
    return [
        line
        for line in stage.requirements
        if package_of(line) not in varied
        if len({lock.packages.get(package_of(line)) for lock in locks}) <= 1
    ]
