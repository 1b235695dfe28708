"""What `run` and `bisect` share: set the job up, then print its plan or carry it out."""

import json
from collections.abc import Callable, Sequence

import typer

from matrix.cache import written
from matrix.db.schema import open_database
from matrix.errors import InfrastructureError
from matrix.inquiry.gauge import check_metric
from matrix.lab.setup import Setup, set_up
from matrix.plan.cells import distinct_attempts
from matrix.report import terminal
from matrix.report.document import run_document
from matrix.report.progress import Progress
from matrix.report.words import count
from matrix.run import Run, Summary
from matrix.spec.job import Job
from matrix.spec.options import Options


def carry_out(
    job: Job, options: Options, act: Callable[[Run], Summary], frozen: Sequence[str] = ()
) -> None:
    try:
        _carry_out(job, options, act, frozen)
    except InfrastructureError as error:
        if options.json:
            nothing: dict[str, object] = {
                "run": None,
                "executed": 0,
                "reused": 0,
                "cells": [],
                "findings": [],
            }
            print(json.dumps({**nothing, "notes": [str(error)]}))
        raise


def _carry_out(
    job: Job, options: Options, act: Callable[[Run], Summary], frozen: Sequence[str]
) -> None:
    progress, path = Progress(), options.db.resolve()
    check_metric(job, options.metric or "")
    setup = set_up(job, path, progress.notice, frozen)
    if options.dry_run:
        _print_plan(setup, as_json=options.json)
        return
    try:
        with open_database(path, create=True) as db:
            summary = act(Run(setup, options, db, progress))
            if options.json:
                counts = {
                    "run": summary.run,
                    "executed": summary.executed,
                    "reused": summary.reused,
                }
                print(json.dumps(counts | run_document(db, summary.run)))
            else:
                counted = (
                    f"{count(summary.executed, 'attempt')} executed, {summary.reused:,} reused."
                )
                terminal.show([*terminal.run_report(db, summary.run), counted])
    finally:
        written.remember(setup.cache, [path])
    raise typer.Exit(summary.exit_code)


def _print_plan(setup: Setup, *, as_json: bool) -> None:
    job = setup.job
    cells = [{"target": cell.target, "axes": cell.values} for cell in setup.cells]
    attempts = distinct_attempts(job, setup.cells)
    if as_json:
        print(json.dumps({"cells": cells, "attempts": sum(attempts.values()), "stages": attempts}))
    else:
        unshared = sum(len(job.stages[cell.target].ancestors) + 1 for cell in setup.cells)
        terminal.show(terminal.plan_report(cells, attempts, unshared))
