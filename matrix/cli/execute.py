"""What the commands that run jobs share: print a job's plan, or run it and print the result."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

import typer

from matrix.bisection.metric_search import check_metric
from matrix.bisection.run import Interrupted, JobRun, RunSummary
from matrix.cache import written
from matrix.config.job import Job
from matrix.config.options import Options
from matrix.db.database import open_database
from matrix.errors import InfrastructureError
from matrix.formatting import count
from matrix.progress import Progress
from matrix.report import terminal
from matrix.report.documents import empty_document, summary_document
from matrix.report.plan import plan_report
from matrix.report.upgrade_markdown import pull_request
from matrix.runner.cells import distinct_attempts
from matrix.runner.estimate import estimate
from matrix.runner.setup import SETTING_UP, set_up

if TYPE_CHECKING:
    from matrix.nightly.webhook import Webhook


def execute_job(
    job: Job,
    options: Options,
    act: Callable[[JobRun], RunSummary],
    frozen: Sequence[str] = (),
    *,
    as_markdown: bool = False,
) -> None:
    """Print the plan for `--dry-run`; or else `act` on the job, print the run and exit.

    `as_markdown` prints an upgrade as the text of a pull request.
    """
    check_metric(job, options.metric or "")
    with faults_as_json(options):
        if options.dry_run:
            print_plan(job, options, frozen)
        else:
            _run_and_print(job, options, act, frozen, as_markdown)


@contextmanager
def faults_as_json(options: Options) -> Iterator[None]:
    """With `--json`, print a document even if an infrastructure error ends the block."""
    try:
        yield
    except InfrastructureError as error:
        if options.json:
            print(json.dumps(empty_document(str(error))))
        raise


def execute_nights(
    jobs: Sequence[Options], budget: float | None, webhook: "Webhook | None"
) -> NoReturn:
    """Run a night of each job, print and post the summary, and exit."""
    from matrix.nightly import summary
    from matrix.nightly.jobs import open_nightly

    as_json = jobs[0].json
    with open_nightly(jobs[0].db) as nightly:
        for done in nightly.run_each(jobs, budget):
            if not done.night:
                print("error:", *done.document["notes"], file=sys.stderr)
            elif not as_json:
                terminal.show([*done.lines(), ""])
        code = summary.exit_code(nightly.summaries)
        problems = nightly.notify(webhook) if webhook else []
        for problem in problems:
            print(problem, file=sys.stderr)
        if as_json and code != 2:
            print(json.dumps(summary.document(nightly.summaries, problems)), flush=True)
        nightly.complete()
    raise typer.Exit(code)


def print_plan(job: Job, options: Options, frozen: Sequence[str] = ()) -> None:
    """Print a job's cells, attempts and estimate, without running anything."""
    setup = set_up(job, options.db.resolve(), Progress().notice, frozen)
    planned = distinct_attempts(job, setup.cells)
    attempts = {stage: len(values) for stage, values in planned.items()}
    likely = estimate(setup, planned, options.db.resolve(), rerun=options.rerun)
    if options.json:
        cells = [{"target": cell.target, "axes": dict(cell.axes)} for cell in setup.cells]
        counts = {"attempts": sum(attempts.values()), "stages": attempts}
        print(json.dumps({"cells": cells, **counts, "estimate": likely.document()}))
    else:
        terminal.show(plan_report(job, setup.cells, attempts, likely))


def _run_and_print(
    job: Job,
    options: Options,
    act: Callable[[JobRun], RunSummary],
    frozen: Sequence[str],
    as_markdown: bool,
) -> None:
    progress, path = Progress(), options.db.resolve()
    with progress.live(), progress.doing(SETTING_UP):
        setup = set_up(job, path, progress.notice, frozen)
    try:
        with open_database(path, create=True) as db:
            try:
                summary = act(JobRun(setup, options, db, progress))
            except Interrupted as interruption:
                summary = interruption.summary
            run, executed, reused = summary.run, summary.executed, summary.reused
            text = {"markdown": pull_request(db, run)} if as_markdown else {}
            if options.json:
                print(json.dumps(summary_document(db, run, executed, reused) | text))
            elif as_markdown:
                print(text["markdown"], end="")
            else:
                counted = f"{count(executed, 'attempt')} executed, {reused:,} reused."
                terminal.show([*terminal.run_report(db, run), counted])
    finally:
        written.remember(setup.cache, [path])
    raise typer.Exit(summary.exit_code)
