"""The jobs of one `matrix nightly`, each on its own: one that is broken stops no other."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from matrix.bisection.run import JobRun
from matrix.cache import written
from matrix.cache.directory import Cache
from matrix.config.job import Job
from matrix.config.load import build, draft
from matrix.config.options import Options
from matrix.db import nights, read
from matrix.db.database import open_database
from matrix.digest import digest
from matrix.errors import InfrastructureError, InputError, MatrixError
from matrix.nightly.night import run_night
from matrix.nightly.summary import NightSummary
from matrix.nightly.webhook import Webhook
from matrix.progress import Progress
from matrix.report.documents import empty_document, summary_document
from matrix.runner.setup import SETTING_UP, set_up


@dataclass
class NightlyJobs:
    """Runs the jobs of one `matrix nightly`, notifies, and records their nights as completed."""

    db: Path
    locks: ExitStack
    """Keeps each job to this process until its night is recorded."""
    summaries: list[NightSummary] = field(default_factory=list)
    _is_undelivered: bool = False

    def run_each(self, jobs: Sequence[Options], budget: float | None) -> Iterator[NightSummary]:
        """Run each job's night in turn, with an equal share of what is left of the budget."""
        end = budget and time.monotonic() + budget
        for done, options in enumerate(jobs):
            now = time.monotonic()
            deadline = end and now + (end - now) / len(jobs[done:])
            self.summaries.append(self._summary_of(options, deadline))
            yield self.summaries[-1]

    def notify(self, webhook: Webhook) -> list[str]:
        """Post what earlier nights could not, then tonight's summary. Returns what went wrong."""
        try:
            self._post_overdue(webhook)
            webhook.post([summary.text() for summary in self.summaries])
        except InfrastructureError as error:
            self._is_undelivered = True
            return [f"Not notified: {error} Any news is posted with the next night's."]
        return []

    def complete(self) -> None:
        """Record the nights. Call it last: an interruption before it leaves every alarm due."""
        for summary in self.summaries:
            if night := summary.completed:
                unsent = summary.text() if self._is_undelivered and summary.has_changes else None
                run, searched, raised = night.summary.run, night.searched, night.raised
                with open_database(self.db) as db:
                    nights.complete(db, run, searched=searched, raised=raised, unsent=unsent)

    def _summary_of(self, options: Options, deadline: float | None) -> NightSummary:
        name = options.job or "nightly"
        try:
            job = load_nightly(options)
            name = job.name
            self._lock(job)
            return self._run(job, options, deadline)
        except (MatrixError, OSError) as error:
            code = error.exit_code if isinstance(error, MatrixError) else 3
            return NightSummary(job=name, exit_code=code, document=empty_document(str(error)))

    def _lock(self, job: Job) -> None:
        if any(summary.job == job.name for summary in self.summaries):
            raise InputError(f'{job.place}: two jobs are named "{job.name}". Give one a name.')
        # Not beside the database, where a stage would find it among its files.
        path = Cache.default().folder("nights") / digest(str(self.db), job.name)
        try:
            self.locks.enter_context(FileLock(path, blocking=False))
        except Timeout:
            raise InfrastructureError(
                f"another nightly of {job.name} is still running. Wait for it, or give a --budget."
            ) from None

    def _run(self, job: Job, options: Options, deadline: float | None) -> NightSummary:
        progress = Progress()
        with progress.live(), progress.doing(SETTING_UP):
            setup = set_up(job, self.db, progress.notice)
        with open_database(self.db, create=True) as db:
            night = run_night(JobRun(setup, options, db, progress), deadline)
            summary = night.summary
            return NightSummary(
                job=job.name,
                exit_code=summary.exit_code,
                document=summary_document(db, summary.run, summary.executed, summary.reused),
                night=night,
                findings=read.of_runs(db, "findings", [summary.run]),
            )

    def _post_overdue(self, webhook: Webhook) -> None:
        if jobs := [summary.job for summary in self.summaries if summary.night]:
            with open_database(self.db) as db:
                for run, text in nights.unsent(db, jobs).items():
                    webhook.post([f"From an earlier night:\n{text}"])
                    nights.mark_sent(db, run)


@contextmanager
def open_nightly(db: Path) -> Iterator[NightlyJobs]:
    """Give a `NightlyJobs`, and release its jobs' locks at the end."""
    with ExitStack() as locks:
        locks.callback(written.remember, Cache.default(), [db.resolve()])
        yield NightlyJobs(db.resolve(), locks)


def load_nightly(options: Options) -> Job:
    """Load a job that resolves as of now, unless it has a date of its own."""
    raw, file = draft(options)
    return build({"as_of": "now"} | raw, file, options)
