"""Carries out `matrix upgrade` and `matrix bounds`: find a start, search, and store the answer."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from matrix.bisection.algorithms.holds import PassingSet, Unsettled
from matrix.bisection.algorithms.lowest_set import lowest_set
from matrix.bisection.algorithms.newest_set import newest_set
from matrix.bisection.algorithms.set_trials import SetTrials, StagePackage, VersionSet, key_of
from matrix.bisection.check_ends import NoAnswer
from matrix.bisection.run import Interrupted, JobRun, RunSummary, search_context
from matrix.db import answers, read
from matrix.db.read import Row
from matrix.diagnosis.upgrade.answer import AnswerWriter
from matrix.diagnosis.upgrade.bounds import BoundsResolver
from matrix.diagnosis.upgrade.environments import SetResolver
from matrix.diagnosis.upgrade.output import LockWriter
from matrix.diagnosis.upgrade.probes import SetRunner
from matrix.diagnosis.upgrade.start import RUNS_OF_THE_START, StartFinder
from matrix.diagnosis.upgrade.subject import (
    Subject,
    earlier_python,
    start_recipes,
    without_version_axes,
)
from matrix.records import Finding
from matrix.runner.exit_code import uncompared_passes
from matrix.runner.session import Session, open_session

UNSETTLED = (
    "the same versions pass and fail too irregularly for any set to be confirmed. "
    "Leave the flaky tests out of the command."
)


def upgrade(run: JobRun, subject: Subject, outputs: Mapping[str, Path]) -> RunSummary:
    """Find the newest set that passes, and write each stage's lock to its file in `outputs`."""

    async def search(work: SetSearch) -> Row:
        async def newest(start: VersionSet) -> PassingSet:
            return await newest_set(work.resolver, work.trials, start)

        writer = await work.search(newest, is_older=False)
        document = await writer.upgrade(work.before)
        for stage, path in outputs.items():
            if stage in work.resolver.needs:
                own = document if subject.is_command else document["stages"][stage]
                lock = work.resolver.lock(writer.answer.versions, stage)
                LockWriter(subject, run.setup).write(path, lock, own)
                work.notes.append(f"Wrote {path}.")
        return document

    return _carry_out(run, subject, "upgrade", search)[0]


def bounds(run: JobRun, subject: Subject, *, fails_if_too_low: bool) -> RunSummary:
    """Find the oldest release of each direct dependency that passes."""
    sources = []

    async def search(work: SetSearch) -> Row:
        async def lowest(start: VersionSet) -> PassingSet:
            sources.append(source := await BoundsResolver.of(subject, work.resolver, start))
            declared = {package: await source.oldest_declared(package) for package in source.direct}
            return await lowest_set(source, work.trials, start, declared)

        return await (await work.search(lowest, is_older=True)).bounds(sources[-1])

    summary, document = _carry_out(run, subject, "bounds", search)
    is_too_low = any(row["verdict"] == "too low" for row in document.get("bounds", ()))
    return replace(summary, exit_code=1) if fails_if_too_low and is_too_low else summary


def _carry_out(
    run: JobRun,
    subject: Subject,
    verb: str,
    search: Callable[["SetSearch"], Coroutine[None, None, Row]],
) -> tuple[RunSummary, Row]:
    setup = without_version_axes(run.setup)
    with open_session(setup, run.options, run.db, run.progress, verb) as session:
        as_of = setup.job.as_of
        until = datetime.fromisoformat(as_of) if as_of and as_of != "now" else setup.now
        tools = {package for axis in subject.job.axes.values() for package in axis.packages}
        locks = session.planner.locks
        resolver = SetResolver(locks=locks, until=until, pre=setup.job.pre, tools=tools)
        runner = SetRunner(context=search_context(session), resolver=resolver, cells=setup.cells)
        work = SetSearch(run, subject, session, resolver, runner, SetTrials(runner.run))
        document: Row = {}
        try:
            with run.progress.live():
                document = asyncio.run(search(work))
        except (NoAnswer, Unsettled) as reason:
            work.notes.append(f"No answer: {str(reason) or UNSETTLED}")
        except KeyboardInterrupt:
            raise Interrupted(RunSummary.of(session, 130)) from None
        notes = [*session.outside.notes, *work.notes, *uncompared_passes(session)]
        if document:
            answers.save(run.db, session.store.run, verb, document, is_found=True)
        session.store.finish(work.findings, list(dict.fromkeys(notes)))
        return RunSummary.of(session, 0 if document else 1), document


@dataclass
class SetSearch:
    """What the two commands share: a start, a search that outside changes restart, and findings."""

    run: JobRun
    subject: Subject
    session: Session
    resolver: SetResolver
    runner: SetRunner
    trials: SetTrials
    before: VersionSet = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    async def search(
        self, algorithm: Callable[[VersionSet], Awaitable[PassingSet]], *, is_older: bool
    ) -> AnswerWriter:
        """Run the algorithm from a start that passes, and store the findings of its answer."""
        outside = self.session.outside
        while True:
            changes, start = len(outside.notes), await self._start()
            if not is_older:
                self.runner.narrow()
            answer = await algorithm(start)
            while await self.runner.widen(answer.versions):
                self.trials = SetTrials(self.runner.run)
                await self.trials.can_start(start, RUNS_OF_THE_START)
                answer = await algorithm(start)
            is_seen = await self.runner.recheck(answer)
            await outside.check()
            if len(outside.notes) == changes:
                break
            self.runner = self.runner.anew()
            self.trials = SetTrials(self.runner.run)
        if not is_seen:
            raise Unsettled
        await self.runner.results(answer.versions, "lowest" if is_older else "upgraded")
        self.notes += [
            f"This failure is flaky whatever the versions, and counted against none: {signature}"
            for _, signature in sorted(self.trials.noise)
        ]
        ids = await self._save_findings(answer, is_older=is_older)
        return AnswerWriter(
            subject=self.subject,
            resolver=self.resolver,
            runner=self.runner,
            answer=answer,
            findings=ids,
        )

    async def _start(self) -> VersionSet:
        finder = StartFinder(
            subject=self.subject,
            resolver=self.resolver,
            runner=self.runner,
            trials=self.trials,
            earlier_python=await self.resolver.locks.in_thread(
                lambda: earlier_python(self.subject, self.run.setup, self.run.options.python)
            ),
        )
        starts = finder.with_files(start_recipes(self.run.setup))
        references = self.session.references
        references.follows_locks = True
        references.cells = [
            replace(cell, overrides=tuple(start.items()))
            for start in starts
            for cell in self.runner.cells
        ]
        self.notes = finder.notes
        start = await finder.find(starts)
        self.before = finder.before
        return start

    async def _save_findings(
        self, answer: PassingSet, *, is_older: bool
    ) -> dict[StagePackage, int]:
        """One finding for each set that failed, which packages that move together share."""
        proved = {hold.package: key_of(hold.proof.versions) for hold in answer.holds if hold.proof}
        first = {proved[h.package]: h for h in reversed(answer.holds) if h.proof}
        holds = sorted(first.values(), key=lambda hold: hold.package)
        self.findings = [
            await self.runner.finding(answer.versions, h, is_older=is_older) for h in holds
        ]
        self.session.store.save_findings(self.findings)
        rows = read.of_runs(self.run.db, "findings", [self.session.store.run])
        ids = dict(
            zip((proved[h.package] for h in holds), sorted(row["id"] for row in rows), strict=True)
        )
        return {package: ids[key] for package, key in proved.items()}
