"""What `workaround`, `explain` and `blame` answered about findings and cells.

The answers of `upgrade` and `bounds` are about their own run.
"""

import json
from typing import Any

from matrix.db import read
from matrix.db.database import Database, transaction
from matrix.db.read import Row
from matrix.digest import digest
from matrix.executor.task import JUDGE
from matrix.steps.switches import TOOLS

FIELDS = {"workaround": "workarounds", "explain": "explanation", "blame": "blame"}
"""The field of a finding that holds each command's answer."""


def subject_of_cell(db: Database, cell: int) -> str:
    """A name that is equal for a cell and its repeats in later runs."""
    query = "SELECT key FROM cell_stages WHERE cell = ? ORDER BY position"
    return digest(db.execute(query, [cell]).fetchall())


def subject_of_finding(db: Database, finding: Row) -> str:
    """A name that is equal for a finding and its repeats in later runs."""
    cells = [subject_of_cell(db, finding[f"{end}_cell"]) for end in ("before", "after")]
    return digest(cells, finding["stage"], finding["metric"] and finding["metric"]["name"])


def save(db: Database, run: int, subject: str, answer: Any, *, is_found: bool) -> None:
    """Store the answer of a run. Without `is_found` it only says what was tried."""
    values = [run, subject, is_found, json.dumps(answer)]
    with transaction(db):
        db.execute("INSERT INTO answers VALUES (?, ?, ?, ?)", values)


def of_run(db: Database, run: int) -> Row | None:
    """What a run of `upgrade` or `bounds` answered, if it is one and has an answer."""
    query = "SELECT answer FROM answers WHERE run = ? AND subject IN ('upgrade', 'bounds')"
    return next((json.loads(answer) for (answer,) in db.execute(query, [run]).fetchall()), None)


def latest(db: Database, subject: str) -> Row:
    """Each command's last answer under its name in `FIELDS`, or None if it was never asked.

    A search that found nothing, as it may with other flags, does not hide an earlier answer.
    """
    query = """
        SELECT r.verb, a.answer FROM answers a JOIN runs r ON r.id = a.run
        WHERE a.subject = ? ORDER BY a.is_found, a.run
    """
    stored = {FIELDS[verb]: json.loads(answer) for verb, answer in db.execute(query, [subject])}
    return dict.fromkeys(FIELDS.values()) | stored


def has_any(db: Database, verb: str) -> bool:
    """Whether this command has ever found an answer."""
    query = "SELECT 1 FROM answers a JOIN runs r ON r.id = a.run WHERE r.verb = ? AND a.is_found"
    return db.execute(query, [verb]).fetchone() is not None


def with_answers(db: Database, finding: Row) -> Row:
    """The finding with its `latest` answers, and with `has_switches`: whether any could apply."""
    query = """
        SELECT p.key FROM cell_stages s JOIN locks l ON l.digest = s.lock, json_each(l.packages) p
        WHERE s.cell = ? AND s.key NOT NULL AND s.stage NOT LIKE '%' || ?
    """
    cell = finding["before_cell" if finding["kind"] == "fix" else "after_cell"]
    packages = {name for (name,) in db.execute(query, [cell, JUDGE])}
    has_switches = any(packages.intersection(tool.packages) for tool in TOOLS.values())
    return finding | latest(db, subject_of_finding(db, finding)) | {"has_switches": has_switches}


def findings_of_run(db: Database, run: int) -> list[Row]:
    """A run's findings, each `with_answers`."""
    return [with_answers(db, finding) for finding in read.of_runs(db, "findings", [run])]
