"""What the commands that run jobs share: print a job's plan, or carry it out and print that."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

import typer

from matrix.cache import written
from matrix.db.schema import open_database
from matrix.errors import InfrastructureError
from matrix.inquiry.gauge import check_metric
from matrix.lab.estimate import estimate
from matrix.lab.setup import set_up
from matrix.plan.cells import distinct_attempts
from matrix.progress import Progress
from matrix.report import terminal
from matrix.report.document import empty_document, summary_document
from matrix.report.plan import plan_report
from matrix.run import Interrupted, Run, Summary
from matrix.spec.job import Job
from matrix.spec.options import Options
from matrix.words import count

if TYPE_CHECKING:
    from matrix.nightly.webhook import Webhook


def carry_out(
    job: Job, options: Options, act: Callable[[Run], Summary], frozen: Sequence[str] = ()
) -> None:
    check_metric(job, options.metric or "")
    with faults_as_json(options):
        if options.dry_run:
            print_plan(job, options, frozen)
        else:
            _carry_out(job, options, act, frozen)


@contextmanager
def faults_as_json(options: Options) -> Iterator[None]:
    try:
        yield
    except InfrastructureError as error:
        if options.json:
            print(json.dumps(empty_document(str(error))))
        raise


def carry_out_nights(
    jobs: Sequence[Options], budget: float | None, webhook: "Webhook | None"
) -> NoReturn:
    from matrix.nightly import entry
    from matrix.nightly.shift import open_shift

    as_json = jobs[0].json
    with open_shift(jobs[0].db) as shift:
        for done in shift.work(jobs, budget):
            if not done.night:
                print("error:", *done.document["notes"], file=sys.stderr)
            elif not as_json:
                terminal.show([*done.lines(), ""])
        code = entry.exit_code(shift.entries)
        problems = shift.notify(webhook) if webhook else []
        for problem in problems:
            print(problem, file=sys.stderr)
        if as_json and code != 2:
            print(json.dumps(entry.document(shift.entries, problems)), flush=True)
        shift.complete()
    raise typer.Exit(code)


def print_plan(job: Job, options: Options, frozen: Sequence[str] = ()) -> None:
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


def _carry_out(
    job: Job, options: Options, act: Callable[[Run], Summary], frozen: Sequence[str]
) -> None:
    progress, path = Progress(), options.db.resolve()
    setup = set_up(job, path, progress.notice, frozen)
    try:
        with open_database(path, create=True) as db:
            try:
                summary = act(Run(setup, options, db, progress))
            except Interrupted as interruption:
                summary = interruption.summary
            if options.json:
                print(
                    json.dumps(summary_document(db, summary.run, summary.executed, summary.reused))
                )
            else:
                counted = (
                    f"{count(summary.executed, 'attempt')} executed, {summary.reused:,} reused."
                )
                terminal.show([*terminal.run_report(db, summary.run), counted])
    finally:
        written.remember(setup.cache, [path])
    raise typer.Exit(summary.exit_code)
