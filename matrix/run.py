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
from matrix.inquiry.freeze import bisect_freezes
from matrix.inquiry.innocence import innocent_axes
from matrix.inquiry.sweep import Inquiry, inquire, rows_of
from matrix.inquiry.yanked import search_swept_dates
from matrix.lab.lab import Lab
from matrix.lab.opening import open_lab
from matrix.lab.setup import Setup
from matrix.progress import Progress
from matrix.records import Finding
from matrix.report.document import run_document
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
    def of(cls, lab: Lab, exit_code: int) -> "Summary":
        return cls(lab.store.run, lab.attempts.executed, len(lab.history.reused), exit_code)

    def document(self, db: Database) -> read.Row:
        counts = {"run": self.run, "executed": self.executed, "reused": self.reused}
        return counts | run_document(db, self.run)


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
            await inquiry.lab.sweep(self.setup.cells)
            await inquiry.lab.outside.check()
            if search:
                await inquiry.after_sweep(self.setup.cells)
                await search_swept_dates(inquiry, self.setup.cells)
            if search and inquiry.metric and not inquiry.leads:
                inquiry.notes.append(f"No step in {inquiry.metric} was found between swept cells.")

        with open_lab(self.setup, self.options, self.db, self.progress, "run") as lab:
            findings, notes = self._inquire(lab, investigate)
            notes += innocent_axes(lab, findings)
            baseline = self._baseline(lab)
            failures = alarms.failures(lab, baseline, fail_on)
            return _finish(lab, baseline, findings, notes, failures)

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
                    await inquiry.lab.sweep(
                        [p.good for p in pairs if p.good] + [p.bad for p in pairs]
                    )
                    await bisect(inquiry, pairs, ends)
            except NoAnswer as reason:
                reasons.append(f"No answer: {reason}")

        with open_lab(self.setup, self.options, self.db, self.progress, "bisect") as lab:
            findings, notes = self._inquire(lab, investigate)
            if not findings:
                reasons = [
                    *(reasons or ["No answer: no boundary could be shown."]),
                    _not_varied(lab),
                ]
            return _finish(lab, self._baseline(lab), findings, notes, reasons)

    def _inquire(
        self, lab: Lab, investigate: Callable[[Inquiry], Awaitable[None]]
    ) -> tuple[list[Finding], list[str]]:
        async def search() -> tuple[list[Finding], list[str]]:
            found = await inquire(lab, self.options.metric, investigate)
            await lab.refresh()
            return found

        try:
            with self.progress.live():
                return asyncio.run(search())
        except KeyboardInterrupt:
            lab.store.save_notes([*lab.outside.notes, *self._unconfirmed(lab)])
            raise Interrupted(Summary.of(lab, 130)) from None

    def _unconfirmed(self, lab: Lab) -> list[str]:
        """Notes on the neighbouring cells that disagree, and that no finding covers yet."""
        findings = read.of_runs(self.db, "findings", [lab.store.run])
        found = {(f["axis"], f["before"], f["after"]) for f in findings}
        tested = {c: r for c, r in lab.results.items() if r.status.is_evidence and not c.overrides}
        notes = {}
        for name, row in rows_of(tested):
            position = lab.axes[name].position
            for one, other in pairwise(sorted(row, key=lambda cell: position[cell.values[name]])):
                place = (name, one.values[name], other.values[name])
                if tested[one].outcome != tested[other].outcome and place not in found:
                    notes[place] = (
                        f"Not yet confirmed: {name} {short(place[1])} ({tested[one].status}) -> "
                        f"{short(place[2])} ({tested[other].status})."
                    )
        return list(notes.values())[:10]

    def _baseline(self, lab: Lab) -> Baseline:
        rows = read.earlier_results(self.db, lab.job.name, lab.store.run)
        return Baseline(lab.job, lab.axes, rows)


def _finish(
    lab: Lab, baseline: Baseline, findings: list[Finding], notes: list[str], failures: list[str]
) -> Summary:
    faults = alarms.faults(lab, baseline)
    remarks = [*alarms.unexpected_passes(lab), *alarms.hollow_passes(lab)]
    lab.store.finish(findings, list(dict.fromkeys([*notes, *remarks, *failures, *faults])))
    return Summary.of(lab, alarms.exit_code(is_faulty=bool(faults), has_failed=bool(failures)))


def _not_varied(lab: Lab) -> str:
    """Where else the difference between the user's two machines or days may lie."""
    job = lab.job
    held = {name: axis.swept[0] for name, axis in lab.axes.items() if len(axis.swept) == 1}
    things = [
        *(f"Python {python}" for python in lab.planner.layouts.pythons.values()),
        *(describe({name: value}) for name, value in held.items() if len(job.axes[name].ends) != 1),
        *(line for stage in job.stages.values() for line in _steady(lab, stage)),
        "the command and its files",
        "environment variables",
        f"the system ({lab.locks.uv.sandbox.kind}) and the hardware",
    ]
    dated = not (job.as_of or "date" in job.axes) and bool(job.axes)
    hint = " Dependencies were those of each release's own date; --as-of now gives today's." * dated
    return f"Not varied: {', '.join(dict.fromkeys(things))}.{hint}"


def _steady(lab: Lab, stage: Stage) -> list[str]:
    """Its requirements that had one version throughout. One that is not pinned moves with dates."""
    locks = [w.spec.lock for c in lab.chains.values() for w in c.works if w.stage == stage.name]
    return [
        line
        for line in stage.requirements
        if len({lock.packages.get(Requirement(line).name) for lock in locks}) <= 1
    ]
