"""The completed nights of a job."""

import json
from collections.abc import Collection, Iterable

from matrix.db.database import Database, transaction
from matrix.db.read import FORGOTTEN_CELLS, Row, rows
from matrix.failures.status import Failure


def results(db: Database, job: str, *, only_searched: bool = False) -> list[Row]:
    """The latest row of each swept cell and status, oldest first."""
    query = f"""
        SELECT max(cell) AS cell, run, target, axes, status, stage, signature, expected
        FROM results JOIN nights USING (run)
        WHERE job = ? AND origin = 'sweep' AND searched >= ? AND cell NOT IN {FORGOTTEN_CELLS}
        GROUP BY target, axes, status ORDER BY 1
    """
    return list(rows(db, query, [job, only_searched]))


def alarms(db: Database, job: str) -> list[Row]:
    """Each night that raised something: its run, the values that it was to sweep, and what."""
    query = """
        SELECT run, axes, raised FROM nights JOIN runs ON id = run
        WHERE job = ? AND raised != '[]'
    """
    return [
        row | {"raised": {Failure(*pair) for pair in json.loads(row["raised"])}}
        for row in rows(db, query, [job])
    ]


def findings(db: Database, job: str) -> set[tuple[str | None, ...]]:
    """The kind, axis, ends, stage and signature of each finding that a night announced."""
    query = f"""
        SELECT kind, axis, "before", "after", stage, signature
        FROM findings JOIN nights USING (run) WHERE job = ?
        AND before_cell NOT IN {FORGOTTEN_CELLS} AND after_cell NOT IN {FORGOTTEN_CELLS}
    """
    return set(db.execute(query, [job]))


def dates(db: Database, run: int) -> Row:
    """When the run started, and its job's `as_of`."""
    query = "SELECT started_at, json_extract(spec, '$.as_of') AS as_of FROM runs WHERE id = ?"
    return next(rows(db, query, [run]))


def packages(db: Database, cell: int) -> dict[str, dict[str, str]]:
    """The locked versions of each stage of a cell."""
    query = "SELECT stage, packages FROM cell_stages JOIN locks ON digest = lock WHERE cell = ?"
    return {row["stage"]: row["packages"] for row in rows(db, query, [cell])}


def unsent(db: Database, jobs: Collection[str]) -> dict[int, str]:
    """The summaries of these jobs' nights that could not be posted, by run."""
    query = """
        SELECT run, unsent FROM nights JOIN runs ON id = run
        WHERE unsent IS NOT NULL AND job IN (SELECT value FROM json_each(?)) ORDER BY run
    """
    return dict(db.execute(query, [json.dumps(list(jobs))]).fetchall())


def mark_sent(db: Database, run: int) -> None:
    """Record that a night's summary has been posted."""
    with transaction(db):
        db.execute("UPDATE nights SET unsent = NULL WHERE run = ?", [run])


def complete(
    db: Database, run: int, *, searched: bool, raised: Iterable[Failure], unsent: str | None
) -> None:
    """Record that a run is a completed night, with the failures that it raised."""
    with transaction(db):
        values = [run, searched, json.dumps(sorted(raised)), unsent]
        db.execute("INSERT INTO nights VALUES (?, ?, ?, ?)", values)
